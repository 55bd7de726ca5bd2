"""Running independent calls of compiled programs at the same time.

XLA shares each operation of a program among a CPU's cores, which gains little on chunks that fit in
cache. Calls from different Python threads run side by side, and each keeps a core busy.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
from jax.sharding import Mesh

from hipjax._core.compiling import is_traced

MOST = 8
"""Each call in progress holds its own scratch memory."""


def each[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], mesh: Mesh | None = None
) -> Iterator[Result]:
    """`map`, with a few calls begun before the last result has been taken.

    The items are made in the caller's thread. Work on a `mesh` stays there too, since its
    collectives must start in one order.
    """
    items, count = iter(items), min(os.process_cpu_count() or 1, MOST)
    head = list(itertools.islice(items, 2))
    items = itertools.chain(head, items)
    if len(head) > 1 and count > 1 and mesh is None and jax.default_backend() == "cpu":
        with ThreadPoolExecutor(count) as pool:
            # A setting such as `with jax.enable_x64()` holds only in the caller's thread.
            if not is_traced(head) and pool.submit(_settings).result() == _settings():
                first = function(next(items))  # Only one thread should compile.
                rest = pool.map(
                    lambda item: jax.block_until_ready(function(item)), items, buffersize=2 * count
                )
                yield from itertools.chain([first], rest)
                return
    # An accelerator works on the next item while the host takes in the last.
    waiting: list[Result] = []
    for item in items:
        waiting.append(function(item))
        if len(waiting) > 1:
            yield waiting.pop(0)
    yield from waiting


def _settings() -> object:
    return jax.config.values, jax.sharding.get_abstract_mesh()
