"""A uniform random sample of a stream, in one pass and bounded memory."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np


def draw(rng: np.random.Generator, parts: Iterable[Any], capacity: int) -> tuple[Any, int]:
    """At most `capacity` rows of NumPy pytrees, in random order, and how many there were."""
    sample, seen = None, 0
    for part in parts:
        if sample is None:
            sample = jax.tree.map(lambda x: np.empty((capacity, *x.shape[1:]), x.dtype), part)
        numbers = seen + np.arange(len(jax.tree.leaves(part)[0]))
        slots = np.where(numbers < capacity, numbers, rng.integers(numbers + 1))
        taken = np.flatnonzero(slots < capacity)
        for kept, rows in zip(jax.tree.leaves(sample), jax.tree.leaves(part), strict=True):
            kept[slots[taken]] = rows[taken]
        seen += len(numbers)
    order = rng.permutation(min(seen, capacity))
    return jax.tree.map(lambda x: x[order], sample), seen
