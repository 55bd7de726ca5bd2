"""A mixture to start EM from."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core import loops
from hipjax._core.compiling import loop, program
from hipjax._core.devices import automatic
from hipjax._core.filtering import blur
from hipjax._core.numerics import contract, select, to_float
from hipjax._core.poses import Poses, source, warp
from hipjax.data.inputs import Field, ImagesLike
from hipjax.templates import em, inputs, mixture
from hipjax.templates.mixture import Design, Law, Mixture

SCALES, ANGLES = (0.87, 1.0, 1.15), (-10.0, 0.0, 10.0)
MOST_SHIFTS = 11
CANDIDATES, VALIDATION = 256, 256
WHITE_STEPS = 4


def usual_poses(frame: tuple[int, ...], shape: tuple[int, ...]) -> Poses:
    """Each shift that keeps a template in the frame, and at least one each way; three scales.

    More than `MOST_SHIFTS` are thinned out. Angles are added if they are affordable.
    """
    shifts = []
    for room in np.subtract(frame, shape).clip(0).tolist():
        low, high = min(-(room // 2), -1), max(room - room // 2, 1)
        stride = math.ceil((high - low) / MOST_SHIFTS)
        shifts.append([shift for shift in range(low, high + 1) if shift % stride == 0])
    few = len(shifts[0]) * len(shifts[1]) <= 25
    return Poses(shifts[0], shifts[1], SCALES, ANGLES if few else (0.0,))


@automatic
def init(
    key: Array,
    patches: ImagesLike,
    count: int = 16,
    shape: tuple[int, int] = (10, 10),
    background: inputs.Background = None,
    *,
    poses: Poses | None = None,
    law: Law = "tilt",
    coarse: int = 1,
    fine: int = 1,
    weights: Field = None,
) -> Mixture:
    """A starting mixture for patches `[N, H, W]`. It is traceable, and takes what `fit` does.

    The templates begin as the windows of the patches that best explain the others. A few steps of
    EM average them, first against white noise. EM cannot move a template that has locked on off
    centre, so moves of one pixel are then tried.
    """
    patches, weights = inputs.with_weights(patches, weights)
    if count not in range(1, 4097):
        raise ValueError(f"count: expected 1 to 4096, got {count!r}")
    design = Design(patches.shape[1:], poses or Poses(), law, coarse, fine)
    frame = tuple(n // coarse for n in design.patch)
    if len(shape) != 2 or not all(
        fine <= m <= fine * n and m % fine == 0 for m, n in zip(shape, frame, strict=True)
    ):
        raise ValueError(
            f"shape: expected a height and width of at most {tuple(fine * n for n in frame)}, "
            f"in multiples of {fine}, for patches of {design.patch}, got {shape}"
        )
    if poses is None:
        design = dataclasses.replace(
            design, poses=usual_poses(frame, tuple(m // fine for m in shape))
        )
    mixture.skeleton(design, count, *shape)
    sharp = _sharpened(patches)
    first = _exemplars(count, tuple(shape), key, sharp, weights, design)
    null = jax.device_put(inputs.as_background(background, design.patch))

    def settle(mix: Mixture, steps: int, is_used: np.bool_ = np.True_) -> tuple[Mixture, Array]:
        def step(state: tuple[Mixture, Array], _: Array) -> tuple[Mixture, Array]:
            seen = patches if is_used else sharp
            return em.step(state[0], seen, weights, null, is_used, -math.inf, 0.0)[::2]

        return loop(step, (mix, mix.weights), np.arange(steps))

    def centred(mix: Mixture, axis: Array) -> Mixture:
        return _better(*settle(mix, 1), *settle(_nudged(mix, axis), 3))

    mix = settle(_against(settle(first, WHITE_STEPS, np.False_)[0], null), 3)[0]
    mix = settle(loop(centred, mix, np.array([0, 1, 0, 1])), 1)[0]
    return inputs.recorded(mix, background)


@program(0, 1)
def _exemplars(
    count: int, shape: tuple[int, ...], key: Array, patches: Array, weights: Array, design: Design
) -> Mixture:
    """Greedily, the windows that most improve on the others' best correlation so far."""
    patches = to_float(patches)
    candidates, dtype, table = max(CANDIDATES, 2 * count), patches.dtype, design.poses.table()
    keys = jax.random.split(key)
    picks = (
        jax.random.choice(
            keys[0], len(patches), (candidates + VALIDATION,), p=weights.astype(dtype)
        ),
        jax.random.randint(keys[1], (candidates,), 0, len(table)),
    )
    pixels = mixture.as_columns(patches[picks[0]], design.coarse)
    frame = tuple(n // design.coarse for n in design.patch)
    seen = tuple(m // design.fine for m in shape)
    corners = (table[:, :2].round() + np.subtract(frame, seen) // 2).clip(
        0, np.subtract(frame, seen)
    )

    def window(image: Array, corner: Array) -> Array:
        return lax.dynamic_slice(image.reshape(frame), corner, seen)

    places = jnp.asarray(corners, jnp.int32)[picks[1]]
    windows = mixture.normalised(jax.vmap(window, (1, 0))(pixels[:, :candidates], places))

    def best_at(best: Array, corner: Array) -> tuple[Array, None]:
        others = mixture.normalised(jax.vmap(window, (1, None))(pixels[:, candidates:], corner))
        return jnp.maximum(best, contract("kij,nij->kn", windows, others)), None

    every = jnp.asarray(np.unique(corners, axis=0), jnp.int32)
    c = loops.scan(best_at, jnp.zeros((candidates, VALIDATION), dtype), every)[0]
    gains = -jnp.log1p(-0.98 * c**2)
    gains = jnp.where(picks[0][:candidates, None] == picks[0][None, candidates:], 0, gains)

    def choose(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        best, free = state
        chosen = jnp.where(free, jnp.maximum(gains, best[None]).sum(1), -1).argmax()
        return (jnp.maximum(best, gains[chosen]), free.at[chosen].set(False)), chosen

    start = jnp.zeros(VALIDATION, dtype), jnp.ones(candidates, bool)
    templates = windows[loops.scan(choose, start, length=count)[1]]
    templates = templates.repeat(design.fine, 1).repeat(design.fine, 2)
    # A faint ramp gives the window of a flat patch a direction.
    templates += 1e-4 * np.linspace(-1, 1, math.prod(shape), dtype=dtype).reshape(1, *shape)
    ones = jnp.ones(count, dtype)
    return Mixture(
        design,
        filters=mixture.normalised(templates),
        templates=mixture.normalised(templates),
        weights=ones / count,
        strengths=ones * (0.3 if design.law == "tilt" else 3),
        inflation=jnp.ones((count, len(design.poses.unshifted())), dtype),
        centres=jnp.zeros((count, 4), dtype),
    )


def _offsets(mix: Mixture) -> Array:
    return (mix.centres - mix.poses.table().mean(0, keepdims=True).astype(mix.centres.dtype))[:, :2]


@program()
def _nudged(mix: Mixture, axis: Array) -> Mixture:
    """Each filter moved one pixel along an axis, the way that it was mostly found to be shifted."""
    moves = jnp.where(jnp.arange(2)[None] == axis, mix.design.fine * jnp.sign(_offsets(mix)), 0)
    places = source(
        jnp.pad(moves, [(0, 0), (0, 2)]).at[:, 2].set(1),
        mix.filters.shape[1:],
        mix.filters.shape[1:],
    )
    moved = jax.vmap(warp, (0, 1))(mix.filters[..., None], places)[..., 0]
    return dataclasses.replace(mix, filters=mixture.normalised(moved))


@program()
def _better(
    mix: Mixture, expected_log_ratio: Array, trial: Mixture, trial_log_ratio: Array
) -> Mixture:
    """For each template, the trial if it explains more, or is clearly nearer the middle."""
    nearer = (abs(_offsets(mix)) - abs(_offsets(trial))).sum(1) > 0.25
    is_better = (trial_log_ratio > expected_log_ratio) | (
        nearer & (trial_log_ratio > 0.6 * expected_log_ratio)
    )
    mix = jax.vmap(select)(is_better, trial, mix)
    return dataclasses.replace(mix, weights=mix.weights / mix.weights.sum())


@program()
def _against(mix: Mixture, background: Array | None) -> Mixture:
    """The same laws of the correlation, as near as can be, against another null."""
    new = em.with_null(mix, background, True)
    factor = new.inflation.mean(1) if mix.design.law == "tilt" else 1
    return dataclasses.replace(new, strengths=mix.strengths / factor)


@program()
def _sharpened(patches: Array) -> Array:
    """Without most of the shading, which would otherwise decide the first matches."""
    return to_float(patches) - 0.8 * blur(patches, 1.4)
