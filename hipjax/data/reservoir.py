"""A uniform random sample of a stream, in one pass and bounded memory, over any number of hosts.

Each row draws a priority that depends only on the seed and on the row's name, and the lowest
win. So the sample does not depend on how the rows are batched or shared out.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from hipjax._core import devices
from hipjax._core.compiling import program
from hipjax._core.numerics import power_of_two

NEVER = np.iinfo(np.uint64).max


def priorities(seed: int, *names: np.ndarray) -> np.ndarray:
    """Random integers for rows that are named by these broadcasting arrays of integers."""
    x = np.array([seed], np.uint64)
    for name in (np.zeros(1), *names):  # SplitMix64's finaliser.
        x = x + (name.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
        x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
        x = (x ^ (x >> 27)) * 0x94D049BB133111EB
        x ^= x >> 31
    return x


def draw[Tree](
    parts: Iterable[tuple[np.ndarray, Tree]],
    capacity: int,
    mesh: Mesh | None = None,
    padded: bool = False,
) -> tuple[Tree, int]:
    """At most `capacity` rows of pytrees, in the order of their priorities; and how many came.

    Rows of priority `NEVER` do not count. Rows of zeros follow, up to a power of two, or to the
    capacity if `padded`. The choice is made on the host, and the rows stay on the device.
    """
    sample, held, seen = None, np.full(capacity, NEVER), 0
    for drawn, part in parts:
        order = np.argsort(np.concatenate([held, drawn]), kind="stable")
        winners, losers = order[:capacity], order[capacity:]
        taken, slots = winners[winners >= capacity] - capacity, losers[losers < capacity][::-1]
        held[slots], places = drawn[taken], np.full(len(drawn), capacity, np.int32)
        places[taken] = slots
        sample = _kept(_room(capacity, part) if sample is None else sample, part, places)
        seen += int((drawn != NEVER).sum())

    # Every host learns all priorities and counts, and gives its winners.
    host, _ = devices.hosts(mesh)
    table = devices.from_all_hosts(mesh, np.append(held, np.uint64(seen)))
    seen = int(table[:, -1].sum())
    owners, slots = np.divmod(np.argsort(table[:, :-1], None)[: min(seen, capacity)], capacity)
    places = np.full(capacity if padded else power_of_two(len(slots)), capacity, np.int32)
    places[: len(slots)] = np.where(owners == host, slots, capacity)
    return jax.device_put(devices.over_hosts(mesh, take(sample, places))), seen


@program()
def take[Tree](rows: Tree, indices: Array) -> Tree:
    """Zeros for an index beyond the last."""
    return jax.tree.map(lambda x: x.at[indices].get(mode="fill", fill_value=0), rows)


@program(0)
def _room[Tree](capacity: int, part: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.zeros_like(x, shape=(capacity, *x.shape[1:])), part)


@program(donate=0)
def _kept[Tree](sample: Tree, part: Tree, places: Array) -> Tree:
    return jax.tree.map(
        lambda x, rows: x.at[places].set(rows.astype(x.dtype), mode="drop"), sample, part
    )
