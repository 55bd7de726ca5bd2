"""A uniform random sample of a stream, in one pass and bounded memory, over any number of hosts.

Each row draws a lot that depends only on the seed and on the row's name, and the lowest lots win.
So the sample does not depend on how the rows are batched or shared out.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from hipjax import devices

_NEVER = np.iinfo(np.uint64).max


def lots(seed: int, *names: np.ndarray) -> np.ndarray:
    """Random integers for rows that are named by these broadcasting arrays of integers."""
    x = np.array([seed], np.uint64)
    for name in (np.zeros(1), *names):  # SplitMix64's finaliser.
        x = x + (name.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
        x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
        x = (x ^ (x >> 27)) * 0x94D049BB133111EB
        x ^= x >> 31
    return x


def draw(
    parts: Iterable[tuple[np.ndarray, Any]], capacity: int, mesh: Mesh | None = None
) -> tuple[Any, int]:
    """At most `capacity` rows of NumPy pytrees, in the order of their lots; and how many came."""
    sample, held, seen = None, np.full(capacity, _NEVER), 0
    for drawn, part in parts:
        if sample is None:
            sample = jax.tree.map(lambda x: np.empty((capacity, *x.shape[1:]), x.dtype), part)
        order = np.argsort(np.concatenate([held, drawn]), kind="stable")
        winners, losers = order[:capacity], order[capacity:]
        taken, slots = winners[winners >= capacity] - capacity, losers[losers < capacity][::-1]
        for kept, rows in zip(
            [held, *jax.tree.leaves(sample)], [drawn, *jax.tree.leaves(part)], strict=True
        ):
            kept[slots] = rows[taken]
        seen += len(drawn)

    # Every host learns all lots and counts, as pairs of 32-bit words, and fills in its own winners.
    host, hosts = devices.hosts(mesh)
    table = np.zeros((hosts, capacity + 1), np.uint64)
    table[host] = *held, seen
    table = np.array(devices.over_hosts(mesh, table.view(np.uint32))).view(np.uint64)
    seen = int(table[:, -1].sum())
    owners, slots = np.divmod(np.argsort(table[:, :-1], None)[: min(seen, capacity)], capacity)

    def own_rows(x: np.ndarray) -> np.ndarray:
        rows = x[slots]
        rows[owners != host] = 0
        return rows

    return devices.over_hosts(mesh, jax.tree.map(own_rows, sample)), seen
