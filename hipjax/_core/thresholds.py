"""Thresholds that normal cases pass at a chosen rate."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hipjax._core.compiling import is_tracer, program


def exceeded_at(
    scores: ArrayLike, rate: float, name: str = "rate", least_slope: ArrayLike = 0.0
) -> float | Array:
    """The level that a new score, drawn as the held-out `scores` were, exceeds at this rate.

    A new score is equally likely to take any rank among them. Past the largest, an exponential
    tail is assumed, with the slope of the top quarter or the `least_slope`.
    """
    if not 0 < rate < 1:
        raise ValueError(f"{name}: expected a number between 0 and 1, got {rate}")
    level = _exceeded_at(scores, float(rate), least_slope)
    return level if is_tracer(level) else float(level)


@program(1)
def _exceeded_at(scores: ArrayLike, rate: float, least_slope: ArrayLike) -> Array:
    ordered = jnp.sort(scores, descending=True)
    if (rank := rate * (len(ordered) + 1)) >= 1:
        low, high = (ordered[min(n, len(ordered)) - 1] for n in (math.floor(rank), math.ceil(rank)))
        return low + rank % 1 * (high - low)
    top = ordered[: max(len(ordered) // 4, 1) + 1]
    slope = (top[:-1] - top[-1]).mean() if len(top) > 1 else 1.0
    return ordered[0] - jnp.maximum(slope, least_slope) * math.log(rank)
