"""Denoisers for one's own kind of images, from clean ones or from noisy ones alone."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from hipjax import optimising
from hipjax.batch import looks_like_colour
from hipjax.fitting import plan
from hipjax.fitting.phases import Gradient
from hipjax.hip.analysis import margin_of
from hipjax.hip.free import Free, constrain, unconstrain
from hipjax.hip.model import Model
from hipjax.noise import generator
from hipjax.restore import noise as kinds
from hipjax.restore import scores
from hipjax.restore.denoiser import Cascade, Denoiser, correction, packaged, principal_axes
from hipjax.restore.inputs import planes_of
from hipjax.status import Info, report
from hipjax.training.loop import History, Turn, train

SIDE, CROPS, UPDATES = 64, 2, 25
"""A crop's side, the crops in an update, and the updates in a step."""

_BATCH = 2**14
_ADAM = optimising.clipped(optax.scale_by_adam(b2=0.99), 0.3)


def fit(
    key: Array,
    images: Sequence[Any],
    *,
    sigmas: tuple[float, float] | None = None,
    steps: int = 20,
    rate: float = 1e-3,
    start: Denoiser | None = None,
    progress: bool = True,
) -> tuple[Denoiser, History]:
    """Adapt the packaged denoiser to clean images, by adding noise and learning to remove it.

    Args:
        key: seeds the crops and the noise.
        images: `[N, H, W(, C)]` or a list of single images, in the same units.
        sigmas: the least and the most noise to prepare for. By default, a tenth of the images'
            deviation to all of it.
        steps: each makes 25 updates. `history.objective` is minus the RMS error over the noise's.
        rate: the learning rate.
        start: a denoiser with a cascade, to adapt instead.
        progress: whether to show a bar.
    """
    start, crops = start or packaged(), Crops(key, images, sigmas)
    if start.cascade is None:
        raise ValueError("start: expected a denoiser with a cascade, such as `fit` returns")
    if steps < 1:
        raise ValueError(f"steps: expected at least 1, got {steps}")
    model, _ = _adapted(
        key, start.model, crops.noisy(min(50 * steps, 4000)), 10 * steps, rate, False
    )
    cascade, history = train([Descent(steps, rate)], start.cascade, crops, None, progress=progress)
    return Denoiser(model, cascade), history


def fit_noisy(
    key: Array,
    images: Sequence[Any],
    sigma: float | None = None,
    *,
    noise: kinds.Kind = "gaussian",
    progress: bool = True,
) -> tuple[Denoiser, History]:
    """Learn a denoiser from noisy images alone: their own density is all that Tweedie needs.

    The packaged density is the start. `images` is `[N, H, W(, C)]` or a list of single images, and
    `sigma` and `noise` are as for `denoise`; by default each image's level is estimated.
    """
    planes: list[np.ndarray] = []
    for number, image in enumerate(_listed(images)):
        if not (level := kinds.level(image, sigma, noise)) > 0:
            raise ValueError(f"images: image {number} has no noise to learn from")
        white = np.asarray(kinds.whitened(image, level, noise))
        planes += list(
            np.moveaxis((white - white.mean((0, 1))) @ np.asarray(principal_axes(white)).T, -1, 0)
        )
    # A few passes over the data: more would learn this noise by heart, and then keep it.
    updates = min(max(3 * sum(x.size for x in planes) // _BATCH, 10), 4000)
    model, history = _adapted(key, packaged().model, planes, updates, 1e-3, progress)
    return Denoiser(model), history


def _adapted(
    key: Array, model: Model, noisy: Any, updates: int, rate: float, progress: bool
) -> tuple[Model, History]:
    optimiser, steps = _adam(rate, updates), 1 + updates // 500
    phases = [Gradient(optimiser, steps, updates // steps, _BATCH, frozen=("coarsest",))]
    return plan.fit(key, noisy, start=model, phases=phases, progress=progress)


@functools.cache  # The same object again, so that a second fit compiles nothing.
def _adam(rate: float, updates: int) -> optax.GradientTransformation:
    falling = optax.adam(optax.warmup_cosine_decay_schedule(0, rate, 5, updates + 5), b2=0.99)
    return optimising.clipped(falling, 1.0)


def _listed(images: Sequence[Any]) -> list[Array]:
    if not len(images) or (getattr(images, "ndim", 0) == 3 and looks_like_colour(np.shape(images))):
        raise ValueError("images: expected one or more images. For one, pass [image].")
    return [planes_of(image, f"images[{number}]") for number, image in enumerate(images)]


class Crops:
    """Random pieces of the planes that `over_planes` gives a denoiser, in units of their noise."""

    def __init__(self, key: Array, images: Sequence[Any], sigmas: tuple[float, float] | None):
        self.key, self.images = key, [np.asarray(image) for image in _listed(images)]
        self.axes = [
            np.asarray(principal_axes(x)) if x.shape[2] > 1 else np.ones((1, 1))
            for x in self.images
        ]
        spread = float(np.mean([image.std() for image in self.images]))
        self.sigmas = (spread / 10, spread) if sigmas is None else sigmas
        if not 0 < self.sigmas[0] <= self.sigmas[1] < math.inf:
            raise ValueError(
                f"sigmas: expected two rising numbers above 0, got {self.sigmas}. Are images flat?"
            )

    def draw(self, count: int, *purpose: int) -> tuple[np.ndarray, np.ndarray]:
        """Clean crops `[count, SIDE, SIDE, 1]`, and standard noise for them."""
        random, crops = generator(self.key, *purpose), []
        for index in random.integers(len(self.images), size=count):
            *grid, channels = (image := self.images[index]).shape
            y, x = (random.integers(max(n - SIDE, 0) + 1) for n in grid)
            # Brightness has most of the error, so it is drawn more often.
            row = self.axes[index][random.integers(channels) * random.integers(2)]
            crop = image[y : y + SIDE, x : x + SIDE] @ row
            crop = np.pad(crop, [(0, SIDE - n) for n in crop.shape], "reflect")
            crops.append((crop - crop.mean()) / np.exp(random.uniform(*np.log(self.sigmas))))
        clean = np.stack(crops, dtype=np.float32)[..., None]
        return clean, random.standard_normal(clean.shape, np.float32)

    def noisy(self, count: int) -> np.ndarray:
        """`[count, SIDE, SIDE]`, flipped and turned in all ways."""
        crops = np.add(*self.draw(count, 0))[..., 0]
        return np.stack([np.rot90(x.T if n & 4 else x, n) for n, x in enumerate(crops)])


@dataclasses.dataclass(frozen=True)
class Descent:
    """Adam on a cascade's error, at a rate that rises and then falls to zero."""

    name: ClassVar[str] = "cascade"
    steps: int
    rate: float

    def step(self, cascade: Cascade, crops: Crops, turn: Turn) -> tuple[Cascade, Info, Any]:
        free, moving, state = turn.memory or _start(cascade)
        total, errors = self.steps * UPDATES, []
        for update in range(turn.number * UPDATES, (turn.number + 1) * UPDATES):
            rate = self.rate * min((update + 1) / 30, 1, 1.5 * (1 - update / total))
            moving, state, error = _update(free, moving, state, *crops.draw(CROPS, 1, update), rate)
            errors.append(float(error))
        info = report(np.float32(-np.mean(errors)), np.isfinite(errors).all())
        return _cascade(free, moving), info, (free, moving, state)


@jax.jit
def _start(cascade: Cascade) -> tuple[Free, Any, Any]:
    free = jax.vmap(functools.partial(unconstrain, frozen="coarsest"))(cascade.models)
    moving = free.parameters, cascade[1:]
    return free, moving, _ADAM.init(moving)


@jax.jit
def _cascade(free: Free, moving: Any) -> Cascade:
    return Cascade(jax.vmap(constrain)(free._replace(parameters=moving[0])), *moving[1])


@jax.jit
def _update(
    free: Free, moving: Any, state: Any, clean: Array, grain: Array, rate: Array
) -> tuple[Any, Any, Array]:
    def error(moving: Any) -> Array:
        cascade = _cascade(free, moving)
        left = grain + correction(Denoiser(cascade.models, cascade), clean + grain, _score)
        return jnp.sqrt((left**2).mean((1, 2, 3)) + 0.01).mean()

    value, gradient = jax.value_and_grad(error)(moving)
    steps, state = optimising.steps(_ADAM, gradient, state)
    return jax.tree.map(lambda x, step: x - rate * step, moving, steps), state, value


def _periodic(model: Model, crops: Array, number: Array, turn: Array) -> Array:
    """Crops that wrap round have no border, so that every pixel is a fair example."""
    moved, margin = jnp.roll(crops, scores.shift_of(number), (1, 2)), (margin_of(model),) * 2
    return scores.log_density(model, jnp.pad(moved, [(0, 0), margin, margin, (0, 0)], "wrap"), turn)


@jax.custom_vjp
def _score(model: Model, crops: Array, number: Array, turn: Array) -> Array:
    return jax.grad(_periodic, 1)(model, crops, number, turn)


def _pull_back(given: tuple[Any, ...], direction: Array) -> tuple[Any, ...]:
    """By a central difference, which is twice as fast as a second derivative."""
    model, crops, *pose = given
    step = 0.03 * lax.rsqrt((direction**2).mean() + 1e-30)
    both = lax.map(
        lambda sign: jax.grad(_periodic, (0, 1))(model, crops + sign * step * direction, *pose),
        jnp.array([1, -1], crops.dtype),
    )
    return *jax.tree.map(lambda x: (x[0] - x[1]) / (2 * step), both), None, None


_score.defvjp(lambda *given: (_score(*given), given), _pull_back)
