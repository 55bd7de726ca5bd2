"""Lifting: an invertible split of one axis into a low-pass and a high-pass half.

Each step adds a filtered copy of the even samples to the odd ones, or the reverse. Subtracting the
same copy undoes it, so any steps at all are invertible, with a Jacobian of one, on any length.
"""

import dataclasses
import math
import operator
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from hipjax._core.numerics import ceil_div

type Length = int | Array
"""The true length of a padded axis. An array has the data's rank and broadcasts against it."""

MOST_TAPS = MOST_STEPS = 32


@dataclasses.dataclass(frozen=True)
class Step:
    """`target[i] += sum_k weights[k] * source[i + start + k]`, the source being the other half.

    Taps beyond an edge read the edge sample. Where no tap is inside, the step adds nothing.
    """

    target: Literal["even", "odd"]
    weights: tuple[float, ...]
    start: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", tuple(map(float, self.weights)))
        if self.target not in ("even", "odd"):
            raise ValueError(f"target: expected 'even' or 'odd', got {self.target!r}")
        if not self.weights or not all(map(math.isfinite, self.weights)):
            raise ValueError(f"weights: expected one or more finite numbers, got {self.weights}")
        if not -MOST_TAPS <= operator.index(self.start) <= MOST_TAPS - len(self.weights):
            raise ValueError(f"start: expected all taps within {MOST_TAPS} samples of the target")


@dataclasses.dataclass(frozen=True)
class Lifting:
    """A wavelet: after `steps`, even samples times `gain` are low-pass, odd ones over it high-pass.

    The built-in ones keep the local mean, so every level of a pyramid is in the image's units.
    """

    steps: tuple[Step, ...]
    gain: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", tuple(self.steps))
        object.__setattr__(self, "gain", float(self.gain))
        if len(self.steps) > MOST_STEPS or not all(isinstance(s, Step) for s in self.steps):
            raise ValueError(f"steps: expected at most {MOST_STEPS} of type Step")
        if not 0 < self.gain < math.inf:
            raise ValueError(f"gain: expected a positive number, got {self.gain}")

    def reach(self) -> Lifting:
        """A lifting that takes a 0/1 mask to positive values wherever this one reads a 1."""
        return Lifting(
            tuple(
                Step(s.target, tuple(float(w != 0) for w in s.weights), s.start) for s in self.steps
            )
        )


def predict(weight: float) -> Step:
    """Add `weight` times both neighbours to every odd sample."""
    return Step("odd", (weight, weight), start=0)


def update(weight: float) -> Step:
    """Add `weight` times both neighbours to every even sample."""
    return Step("even", (weight, weight), start=-1)


HAAR = Lifting((Step("odd", (-1.0,)), Step("even", (0.5,))))
# The first two steps give the binomial low-pass (1 4 6 4 1) / 16; the third removes the mean from
# what is left.
GAUSSIAN = Lifting((predict(1 / 4), update(1.0), predict(-3 / 16)), gain=1 / 4)
CDF53 = Lifting((predict(-1 / 2), update(1 / 4)))
CDF97 = Lifting(
    (
        predict(-1.586134342059924),
        update(-0.052980118572961),
        predict(0.882911075530934),
        update(0.443506852043971),
    ),
    gain=1 / 1.230174104914001,
)
BUILT_IN = {"haar": HAAR, "gaussian": GAUSSIAN, "cdf53": CDF53, "cdf97": CDF97}


def resolve(lifting: Lifting | str) -> Lifting:
    """A `Lifting` as it is, or the built-in one of that name."""
    if isinstance(lifting, Lifting):
        return lifting
    if lifting not in BUILT_IN:
        raise ValueError(f"lifting: expected a Lifting or one of {list(BUILT_IN)}, got {lifting!r}")
    return BUILT_IN[lifting]


def forward(x: Array, lifting: Lifting, length: Length, axis: int) -> tuple[Array, Array]:
    """The equally long low and high halves of an axis. All three are zero beyond their lengths."""
    x = _pad(x, 0, x.shape[axis] % 2, axis)
    halves = {
        "even": lax.slice_in_dim(x, 0, None, 2, axis),
        "odd": lax.slice_in_dim(x, 1, None, 2, axis),
    }
    lengths = {"even": ceil_div(length, 2), "odd": length // 2}
    for step in lifting.steps:
        halves[step.target] += _increment(step, halves, lengths, axis)
    low, high = halves["even"], halves["odd"]
    if lifting != HAAR:  # It has no gain, and its low half leaks nothing into the padding.
        gain = _gain(lifting, length, x)
        low, high = crop(low * gain, lengths["even"], axis), high / gain
    return low, crop(high, lengths["odd"], axis)


def inverse(low: Array, high: Array, lifting: Lifting, length: Length, axis: int) -> Array:
    """Undo `forward`. The result is twice as long as a half, and zero beyond `length`."""
    gain = _gain(lifting, length, low)
    halves = {"even": low / gain, "odd": high * gain}
    lengths = {"even": ceil_div(length, 2), "odd": length // 2}
    for step in reversed(lifting.steps):
        halves[step.target] -= _increment(step, halves, lengths, axis)
    axis %= low.ndim
    pairs = jnp.stack([halves["even"], halves["odd"]], axis + 1)
    return crop(lax.collapse(pairs, axis, axis + 2), length, axis)


def crop(x: Array, length: Length, axis: int) -> Array:
    """Zero an axis beyond its true length."""
    if isinstance(length, int) and length >= x.shape[axis]:
        return x
    return jnp.where(_positions(x, axis) < length, x, jnp.zeros_like(x))


def extend(x: Array, length: Length, before: int, after: int, axis: int) -> Array:
    """Lengthen an axis at both ends, repeating its first and its last true sample."""
    if isinstance(length, int):
        after += x.shape[axis] - max(length, 1)
        x = lax.slice_in_dim(x, 0, max(length, 1), axis=axis)
    else:
        last = jnp.take_along_axis(x, jnp.maximum(length - 1, 0), axis, mode="clip")
        x = jnp.where(_positions(x, axis) < length, x, last)
    return _pad(x, before, after, axis)


def _increment(
    step: Step, halves: dict[str, Array], lengths: dict[str, Length], axis: int
) -> Array:
    source = "odd" if step.target == "even" else "even"
    x, length = halves[source], lengths[source]
    size, first, last = x.shape[axis], step.start, step.start + len(step.weights) - 1
    if first == last == 0:  # Haar's steps see no neighbour, and are much faster for not extending.
        return step.weights[0] * crop(x, length, axis)
    before = max(-first, 0)
    wide = extend(x, length, before, max(last, 0), axis)
    taps = [
        weight * lax.slice_in_dim(wide, offset, offset + size, axis=axis)
        for offset, weight in enumerate(step.weights, before + first)
    ]
    position = _positions(x, axis)
    inside = (jnp.maximum(position + first, 0) < length) & (position + last >= 0)
    return jnp.where(inside, sum(taps[1:], taps[0]), 0)


def _gain(lifting: Lifting, length: Length, like: Array) -> Array:
    # A single sample is its own mean, and no step has touched it.
    return jnp.where(length > 1, lifting.gain, 1.0).astype(like.dtype)


def _positions(x: Array, axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim)


def _pad(x: Array, before: int, after: int, axis: int) -> Array:
    """`jnp.pad` in its "edge" mode, whose gradient wastes passes on the other axes."""
    first, last = (lax.index_in_dim(x, end, axis) for end in (0, -1))
    head, tail = (
        [jnp.concatenate([end] * n, axis)] if n else []
        for end, n in [(first, before), (last, after)]
    )
    return jnp.concatenate([*head, x, *tail], axis)
