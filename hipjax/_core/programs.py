"""The compiled programs that are kept, of which the least recently used are let go.

JAX itself would hold thousands. On a CPU each takes up to a thousand memory maps, and a process on
Linux crashes once it has about 65,000.
"""

import collections
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

MOST_EACH = 48
"""Programs of one function."""

MOST_MAPS = 24_000
"""Memory maps of all programs together. The rest are left for the user's own."""


class _Program(NamedTuple):
    call: Callable[..., Any]
    maps: int


_kept = collections.OrderedDict[tuple[Hashable, Hashable], _Program]()
_lock = threading.Lock()


def run[Result](
    function: Hashable,
    signature: Hashable,
    make: Callable[[], Callable[..., Result]],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Result:
    """Call the function's program for this signature, which `make` gives if it is not kept."""
    key = function, signature
    with _lock:
        if found := _kept.get(key):
            _kept.move_to_end(key)
    if found:
        return found.call(*arguments, **keywords)
    before, call = memory_maps(), make()
    result = call(*arguments, **keywords)
    with _lock:
        _kept[key] = _Program(call, max(memory_maps() - before, 0))
        _evict(function)
    return result


def memory_maps() -> int:
    """How many this process has, on Linux. Other systems have no such limit."""
    listing = Path("/proc/self/maps")
    return listing.read_bytes().count(b"\n") if listing.exists() else 0


def _evict(function: Hashable) -> None:
    for key in [key for key in _kept if key[0] is function][:-MOST_EACH]:
        del _kept[key]
    held = sum(program.maps for program in _kept.values())
    while held > MOST_MAPS and len(_kept) > 1:
        held -= _kept.popitem(last=False)[1].maps
