"""The workload of `hipjax bench`. Any change to what it computes needs a new `WORKLOAD` number."""

import importlib.metadata
import os
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import hipjax as hj
from hipjax._core.progress import progress_bar

WORKLOAD = 1
CONFIG = hj.Config.paper(levels=5, labels=16, pyramid="haar", radius=1, prior=4.0, floor=3e-3)
SWEEP = ((1, 64), (16, 128), (128, 128), (32, 512), (64, 1024), (64, 2048))
"""Numbers of images, and their sides."""

WARM_UP_SECONDS = 0.3
TOLERANCE = 1e-5


def images(count: int, side: int) -> np.ndarray:
    """Blocky noise at six scales, whose contrast varies from place to place."""
    random = np.random.RandomState(WORKLOAD)  # NumPy promises that this stream never changes.

    def blocks(size: int) -> np.ndarray:
        noise = random.standard_normal((count, side // size, side // size)).astype(np.float32)
        return noise.repeat(size, 1).repeat(size, 2)

    contrast = np.exp(0.7 * blocks(16))
    layers = (2 * size**0.5 * contrast * blocks(size) for size in (1, 2, 4, 8, 16, 32))
    return sum(layers, np.full_like(contrast, 128))


def run(
    device: str | None = None,
    sweep: Sequence[tuple[int, int]] = SWEEP[:4],
    repeats: int = 11,
    progress: bool = False,
) -> dict[str, Any]:
    """Time `log_prob` and `em_step`. The report holds only what JSON can."""
    target = find_device(device)
    with jax.default_device(jax.devices("cpu")[0]):
        model = hj.init(jax.random.key(WORKLOAD), images(16, 128), CONFIG)
    results = []
    for count, side in progress_bar(sweep, progress, unit="size", leave=False):
        arguments = jax.device_put((model, images(count, side)), target)
        for function in (hj.log_prob, hj.em_step):
            timing = _time(function, arguments, repeats)
            speed = count * side**2 / timing["median_s"] / 1e6
            shape = {"function": function.__name__, "images": count, "side": side}
            results.append({**shape, **timing, "mpx_per_s": speed})
    packages = ("jax", "jaxlib", "numpy")
    return {
        "workload": WORKLOAD,
        "device": {
            "platform": target.platform,
            "kind": target.device_kind,
            "id": target.id,
            "host": platform.machine(),
            "host_cores": os.cpu_count(),
        },
        "versions": {
            "hipjax": hj.__version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in packages},
        },
        "precision": "float32, with matrix products at full precision",
        "repeats": repeats,
        "results": results,
        "check": _check(model, target),
    }


def find_device(name: str | None) -> Any:
    """The device called "gpu" or "gpu:1", say, or JAX's default. One that is absent is an error."""
    kind, _, number = (name or "").partition(":")
    try:
        return jax.devices(kind or None)[abs(int(number or 0))]
    except RuntimeError, IndexError, ValueError:
        present = ", ".join(f"{d.platform}:{i}" for i, d in enumerate(jax.devices()))
        raise ValueError(f"there is no device {name}. JAX finds {present}.") from None


def _time(function: Callable[..., Any], arguments: Any, repeats: int) -> dict[str, float]:
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - start

    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        return time.perf_counter() - start

    warm = once()
    while warm < WARM_UP_SECONDS:
        warm += once()
    low, median, high = np.percentile([once() for _ in range(repeats)], [25, 50, 75]).tolist()
    return {"compile_s": compile_seconds, "median_s": median, "spread_s": high - low}


def _check(model: hj.Model, target: Any) -> dict[str, Any]:
    """Log-densities after a step of EM, against the same in float64 on the CPU."""

    def after_a_step(device: Any, dtype: type) -> np.ndarray:
        given = jax.tree.map(lambda x: np.asarray(x, dtype), (model, images(*SWEEP[1])))
        start, data = jax.device_put(given, device)
        return np.asarray(hj.log_prob(hj.em_step(start, data)[0], data), float)

    found = after_a_step(target, np.float32)
    with jax.enable_x64():
        expected = after_a_step(jax.devices("cpu")[0], np.float64)
    error = float(np.nan_to_num(np.abs(found / expected - 1), nan=1).max())
    return {"relative_error": error, "tolerance": TOLERANCE, "passed": error <= TOLERANCE}
