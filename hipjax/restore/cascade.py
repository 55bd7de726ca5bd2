"""Training a cascade on its final error."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from hipjax._core.compiling import program
from hipjax.data.noise import generator
from hipjax.hip.analysis import halo_of
from hipjax.hip.free import Free, constrain, unconstrain
from hipjax.hip.model import Model
from hipjax.restore import scores
from hipjax.restore.denoiser import Cascade, Denoiser, correction, principal_axes
from hipjax.restore.inputs import opened
from hipjax.train.descent import Descent, Optimiser, adam
from hipjax.train.phases import Gradient, Problem

SIDE, CROPS, UPDATES = 64, 2, 25
"""A crop's side, the crops in an update, and the updates in a step."""


class Crops:
    """Random pieces of the planes that `over_planes` gives a denoiser, in units of their noise."""

    def __init__(
        self, key: Array, images: Sequence[np.ndarray], sigmas: tuple[float, float] | None
    ):
        self.key, self.images, self.axes = (
            key,
            [np.ma.atleast_3d(x).astype(np.float32) for x in images],
            [],
        )
        for image in self.images:
            found = opened(image, None, channel_axis=True)
            self.axes.append(np.asarray(principal_axes(found.filled, found.size)))
        std = float(np.mean([image.std() for image in self.images]))
        self.sigmas = (std / 10, std) if sigmas is None else sigmas
        if not 0 < self.sigmas[0] <= self.sigmas[1] < math.inf:
            raise ValueError(
                f"sigmas: expected two rising numbers above 0, got {self.sigmas}. Are images flat?"
            )

    def draw(self, count: int, *purpose: int) -> tuple[np.ndarray, np.ndarray]:
        """Clean crops `[count, SIDE, SIDE, 1]`, and standard noise for them."""
        random, crops = generator(self.key, *purpose), []
        for index in random.integers(len(self.images), size=200 * count):
            *grid, channels = (image := self.images[index]).shape
            y, x = (random.integers(max(n - SIDE, 0) + 1) for n in grid)
            # Brightness has most of the error, so it is drawn more often.
            row = self.axes[index][random.integers(channels) * random.integers(2)]
            if np.ma.is_masked(square := image[y : y + SIDE, x : x + SIDE]):
                continue
            crop = np.ma.getdata(square) @ row
            crop = np.pad(crop, [(0, SIDE - n) for n in crop.shape], "reflect")
            crops.append((crop - crop.mean()) / np.exp(random.uniform(*np.log(self.sigmas))))
            if len(crops) == count:
                clean = np.stack(crops, dtype=np.float32)[..., None]
                return clean, random.standard_normal(clean.shape, np.float32)
        raise ValueError(f"images: too few squares of {SIDE} pixels are free of missing ones")

    def noisy(self, count: int) -> np.ndarray:
        """`[count, SIDE, SIDE]`, flipped and turned in all ways."""
        crops = np.add(*self.draw(count, 0))[..., 0]
        return np.stack([np.rot90(x.T if n & 4 else x, n) for n, x in enumerate(crops)])


@dataclasses.dataclass(frozen=True)
class CascadeError(Problem):
    """What is left of the noise in crops after a denoiser's whole cascade."""

    crops: Crops
    rate: float

    def descent(self, phase: Gradient, number: int) -> Descent:
        updates = phase.updates or UPDATES
        data = self.crops.draw(updates * CROPS, 1, number)
        return Descent(_error, (), data, updates, _cascade_optimiser(self.rate))

    def unconstrain(self, denoiser: Denoiser, frozen: Sequence[str]) -> tuple[PyTree, PyTree]:
        return _parameters(denoiser)

    def constrain(self, parameters: PyTree, fixed: PyTree) -> Denoiser:
        return _denoiser(parameters, fixed)


@functools.cache
def _cascade_optimiser(rate: float) -> Optimiser:
    def schedule(done: Array, progress: Array) -> Array:
        return rate * jnp.minimum(jnp.minimum((done + 1) / 30, 1), 1.5 * (1 - progress))

    return functools.partial(adam, schedule, clip=0.3)


@program()
def _parameters(denoiser: Denoiser) -> tuple[PyTree, PyTree]:
    cascade = denoiser.cascade
    assert cascade is not None
    free = jax.vmap(functools.partial(unconstrain, frozen="coarsest"))(cascade.models)
    return (free.parameters, cascade.log_gain, cascade.rate, cascade.keep), (
        free.fixed,
        denoiser.model,
    )


@program()
def _denoiser(parameters: PyTree, fixed: PyTree) -> Denoiser:
    return Denoiser(
        fixed[1], Cascade(jax.vmap(constrain)(Free(parameters[0], fixed[0])), *parameters[1:])
    )


def _error(parameters: PyTree, fixed: PyTree, data: PyTree, index: Array) -> Array:
    clean, grain = (lax.dynamic_slice_in_dim(x, CROPS * index, CROPS) for x in data)
    left = grain + correction(
        _denoiser(parameters, fixed), clean + grain, (), lambda m, x, _, *pose: _score(m, x, *pose)
    )
    return jnp.sqrt((left**2).mean((1, 2, 3)) + 0.01).mean()


def _periodic(model: Model, crops: Array, number: Array, turn: Array) -> Array:
    """Crops that wrap round have no border, so that every pixel is a fair example."""
    moved, margin = (
        jnp.roll(crops, scores.shift_of(number), (1, 2)),
        (halo_of(model.config).margin,) * 2,
    )
    return scores.log_density(model, jnp.pad(moved, [(0, 0), margin, margin, (0, 0)], "wrap"), turn)


@jax.custom_vjp
def _score(model: Model, crops: Array, number: Array, turn: Array) -> Array:
    return jax.grad(_periodic, 1)(model, crops, number, turn)


def _pull_back(given: PyTree, direction: Array) -> PyTree:
    """By a central difference, which is twice as fast as a second derivative."""
    model, crops, *pose = given
    step = 0.03 * lax.rsqrt((direction**2).mean() + 1e-30)
    both = lax.map(
        lambda sign: jax.grad(_periodic, (0, 1))(model, crops + sign * step * direction, *pose),
        jnp.array([1, -1], crops.dtype),
    )
    return *jax.tree.map(lambda x: (x[0] - x[1]) / (2 * step), both), None, None


_score.defvjp(lambda *given: (_score(*given), given), _pull_back)
