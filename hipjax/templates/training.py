"""`fit` for template mixtures, on the one training loop."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
from jax import Array

from hipjax.hip.model import Model
from hipjax.poses import Poses
from hipjax.status import Info
from hipjax.templates import em, inputs, nulls
from hipjax.templates.mixture import Mixture
from hipjax.templates.start import init
from hipjax.training.loop import History, Turn, train


@dataclasses.dataclass(frozen=True)
class _EM:
    name: ClassVar[str] = "em"
    tolerance: float
    steps: None = None

    def step(self, mix: Mixture, data: Any, turn: Turn) -> tuple[Mixture, Info, Mixture]:
        new, info, _ = em.step(mix, *data, 1.0, turn.previous, self.tolerance)
        return new, info, mix


def fit(
    key: Array,
    patches: Any,
    count: int = 16,
    shape: tuple[int, int] = (10, 10),
    background: Any = None,
    *,
    poses: Poses | None = None,
    law: Literal["tilt", "slides", "naive"] = "tilt",
    coarse: int = 1,
    fine: int = 1,
    steps: int = 20,
    weights: Any = None,
    tolerance: float = 1e-6,
    start: Mixture | None = None,
    history: History | None = None,
    progress: bool = True,
    callback: Callable[[Mixture, History], object] | None = None,
) -> tuple[Mixture, History]:
    """Learn a mixture of templates by EM. Inside `jit` or `vmap`, use `init` and `em_step`.

    Args:
        key: seeds the start.
        patches: grey `[N, H, W]`, each of which holds one of the things to learn, near its centre.
        count: how many templates.
        shape: their height and width, at most the patches'.
        background: the null. Patches of the same size (see `nulls`), a grey HIP model, "white" for
            white noise, or by default noise with the spectrum of photographs.
        poses: by default, every shift that fits, at three scales; and three angles if there are
            few shifts.
        law, coarse, fine: see `Design`.
        steps: the most steps to take. It stops sooner if one gains less than `tolerance` nats
            for each pixel.
        weights, start, history, progress, callback: as in `hipjax.fit`. With `start`, only
            `background` is used of the arguments that describe the mixture.
    """
    patches = jax.device_put(inputs.as_patches(patches))
    if isinstance(background, Model):
        background = nulls.from_model(key, background, patches.shape[1:])
    null = jax.device_put(inputs.as_background(background, patches.shape[1:]))
    weights = inputs.as_patch_weights(weights, len(patches))
    if start is None:
        options: dict[str, Any] = {"poses": poses, "law": law, "coarse": coarse, "fine": fine}
        start = init(key, patches, count, shape, background, weights=weights, **options)
    data = patches, weights, null
    return train(
        [_EM(tolerance)], start, data, steps, history=history, progress=progress, callback=callback
    )
