"""Thresholds that normal cases pass at a chosen rate."""

import math

import numpy as np
from jax.typing import ArrayLike


def exceeded_at(scores: ArrayLike, rate: float, name: str = "rate") -> float:
    """The level that a new score, drawn as the held-out `scores` were, exceeds at this rate.

    A new score is equally likely to take any rank among them. Past the largest, an exponential
    tail is assumed, with the slope of the top quarter.
    """
    if not 0 < rate < 1:
        raise ValueError(f"{name}: expected a number between 0 and 1, got {rate}")
    ordered = np.sort(np.asarray(scores, float))[::-1]
    rank = rate * (len(ordered) + 1)
    if rank >= 1:
        return float(np.interp(rank - 1, np.arange(len(ordered)), ordered))
    top = ordered[: max(len(ordered) // 4, 1) + 1]
    slope = (top[:-1] - top[-1]).mean() if len(top) > 1 else 1.0
    return float(ordered[0] - slope * math.log(rank))
