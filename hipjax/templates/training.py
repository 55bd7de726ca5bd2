"""`fit` for template mixtures, on the one training loop."""

import dataclasses
from typing import Any

import jax
from jax import Array
from jaxtyping import PyTree

from hipjax._core.poses import Poses
from hipjax._core.status import Info
from hipjax.data.inputs import Field, ImagesLike
from hipjax.hip.model import Model
from hipjax.templates import em, inputs, nulls
from hipjax.templates.mixture import Law, Mixture
from hipjax.templates.start import init
from hipjax.train.loop import Callback, History, resumed, train
from hipjax.train.phases import EM, Problem


@dataclasses.dataclass(frozen=True)
class _Patches(Problem):
    data: PyTree
    tolerance: float

    def em_step(self, mix: Mixture, previous: float) -> tuple[Mixture, Info]:
        # Without its null patches, this is the program that `init` has compiled.
        new, info, _ = em.step(
            dataclasses.replace(mix, background=None), *self.data, previous, float(self.tolerance)
        )
        return dataclasses.replace(new, background=mix.background), info


def fit(
    key: Array,
    patches: ImagesLike,
    count: int = 16,
    shape: tuple[int, int] = (10, 10),
    background: inputs.Background | Model = None,
    *,
    poses: Poses | None = None,
    law: Law = "tilt",
    coarse: int = 1,
    fine: int = 1,
    steps: int = 20,
    weights: Field = None,
    tolerance: float = 1e-6,
    start: Mixture | None = None,
    history: History | None = None,
    progress: bool = True,
    callback: Callback | None = None,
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
            `background` is used of the arguments that describe the mixture, and only if given.
    """
    pixels, counts = inputs.with_weights(patches, weights)
    if isinstance(background, Model):
        background = nulls.from_model(key, background, pixels.shape[1:])
    options: dict[str, Any] = {"poses": poses, "law": law, "coarse": coarse, "fine": fine}
    mix = resumed(
        start,
        history,
        lambda: init(key, pixels, count, shape, background, weights=counts, **options),
    )
    mix = mix if background is None else inputs.recorded(mix, background)
    problem = _Patches(
        (pixels, counts, *jax.device_put(inputs.null_of(mix, background))), tolerance
    )
    return train([EM()], mix, problem, steps, history=history, progress=progress, callback=callback)
