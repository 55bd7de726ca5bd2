"""Exactness and speed on JAX's default device: `python -m benchmarks.accelerator`.

It needs no data, and stops starting new timings once `--minutes` are up. It fails if any model
disagrees with the same computation in float64 on the CPU.
"""

import argparse
import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import hipjax as hj
from benchmarks import textbook
from benchmarks.timing import describe_machine, race
from hipjax.cli.workload import CONFIG, images
from hipjax.compose import Child, Composition

SIDE, TOLERANCE = 128, 1e-3
KEY = functools.partial(jax.random.key, 0)


def fitted():
    """Small models of every kind, trained on the default device."""
    small, options = images(8, 64), {"progress": False}
    small[4:] = small[4:].mT / 2
    poses, labels = hj.templates.Poses(down=(-1, 0, 1)), np.arange(8) // 4
    mixture = hj.templates.fit(
        KEY(), small[:, :8].reshape(-1, 8, 8), 4, (6, 6), poses=poses, steps=2
    )[0]
    pair = Composition([["spot", Child("spot", (-4, 4), (8, 16))]])
    return {
        "paper": hj.fit(KEY(), images(16, SIDE), CONFIG, steps=3, **options)[0],
        "pretrained": hj.pretrained("natural-grey"),
        "mixture": mixture,
        "textures": hj.classify.fit(KEY(), small, labels, kind="textures", **options),
        "objects": hj.classify.fit(KEY(), small, labels, kind="objects", **options),
        "detector": hj.anomaly.fit(KEY(), small[:4], **options),
        "denoiser": hj.restore.packaged(),
        "hierarchy": hj.compose.declare({"spot": mixture, "pair": pair}, scales=(1, 1)),
    }


def after_em(model, x):
    return hj.log_prob(hj.em_step(model, x)[0], x)


CHECKS = {
    "log_prob": ("paper", hj.log_prob),
    "log_prob after em_step": ("paper", after_em),
    "gradient by the images": ("paper", jax.grad(lambda *x: hj.log_prob(*x).sum(), 1)),
    "pixel_log_prob, pretrained": ("pretrained", hj.pixel_log_prob),
    "templates.scan": ("mixture", lambda mix, x: hj.templates.scan(mix, x).log_ratio),
    "class_log_prob, textures": ("textures", hj.classify.class_log_prob),
    "class_log_prob, objects": ("objects", hj.classify.class_log_prob),
    "anomaly.score_map": ("detector", hj.anomaly.score_map),
    "denoise": ("denoiser", lambda prior, x: hj.restore.denoise(x[0], 10.0, prior=prior) - x[0]),
    "compose.parse": (
        "hierarchy",
        lambda h, x: hj.compose.parse(h, x[0], count=1, threshold=-np.inf).score,
    ),
}


def check(models):
    """The RMS error of each, over the RMS of the float64 answer."""
    print("\n| against float64 | relative error |\n|---|---|")
    errors = []
    for name, (kind, call) in CHECKS.items():
        given = jax.device_get((models[kind], images(4, 64)))
        found = np.asarray(call(*jax.device_put(given)), float)
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            exact = np.asarray(call(*jax.tree.map(lambda x: jnp.asarray(x, float), given)))
        errors.append(np.linalg.norm(found - exact) / np.linalg.norm(exact))
        print(f"| {name} | {errors[-1]:.1e} |", flush=True)
    return all(error < TOLERANCE for error in errors)


def rates():
    side = 2048 if jax.default_backend() == "cpu" else 8192
    matrix, block = jnp.ones((side, side)), jnp.ones((side, 8 * side))
    product = jax.jit(functools.partial(jnp.matmul, precision="highest"))
    negated = jax.jit(jnp.negative, donate_argnums=0)  # New memory would time the page faults.

    def copy():
        nonlocal block
        return (block := negated(block))

    times = race({"product": lambda: product(matrix, matrix), "copy": copy}, 3)[1]
    print(f"\nA float32 matrix product reaches {2e-9 * side**3 / times['product']:,.0f} GFLOP/s.")
    print(f"A copy reads and writes {2e-9 * block.nbytes / times['copy']:,.0f} GB/s.")


def pairs(models, count):
    """For each function, hipjax's call and the textbook's, on images that are on the device."""
    model, batch = models["paper"], jax.device_put(images(count, SIDE))
    levels, plain = list(hj.paper_parameters(model)), (batch - model.offset) / model.scale
    state, theirs = hj.init_optimiser(model), textbook.ADAM.init(levels)
    denoise = jax.jit(
        jax.vmap(lambda prior, x: hj.restore.denoise(x, 10.0, prior=prior), (None, 0))
    )
    sample = jax.jit(textbook.sample, static_argnums=2)
    calls = {
        "log_prob": ((hj.log_prob, model, batch), (jax.jit(textbook.log_prob), levels, plain)),
        "em_step": ((hj.em_step, model, batch), (jax.jit(textbook.em_step), levels, plain)),
        "gradient_step": (
            (hj.gradient_step, model, state, batch),
            (jax.jit(textbook.gradient_step), levels, theirs, plain),
        ),
        "sample": ((hj.sample, KEY(), model, batch.shape), (sample, KEY(), levels, batch.shape)),
        "denoise": (
            (denoise, models["denoiser"], batch),
            (jax.jit(textbook.denoise), levels, plain),
        ),
    }
    return {name: [functools.partial(*call) for call in both] for name, both in calls.items()}


def speeds(models, end):
    print(
        f"\n| on images of {SIDE} x {SIDE} | batch | first call, s | megapixels a second ", end=""
    )
    print("| over the textbook's |\n|---|---|---|---|---|")
    for count in (1, 8, 64) if jax.default_backend() == "cpu" else (1, 32, 1024):
        for name, (ours, theirs) in pairs(models, count).items():
            if time.monotonic() > end:
                return print("Out of time: the remaining rows are left out.")
            with jax.default_matmul_precision("highest"):
                first, times = race({"ours": ours, "theirs": theirs}, rounds=3)
            speed, ratio = 1e-6 * count * SIDE**2 / times["ours"], times["theirs"] / times["ours"]
            print(
                f"| {name} | {count} | {first['ours']:.1f} | {speed:.3g} | {ratio:.2g} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5.5)
    start, minutes = time.monotonic(), parser.parse_args().minutes
    print(describe_machine())
    is_exact = check(models := fitted())
    rates()
    speeds(models, start + 60 * minutes)
    print(f"\nDone in {time.monotonic() - start:.0f} s.")
    return 0 if is_exact else "This device's results disagree with float64."


if __name__ == "__main__":
    sys.exit(main())
