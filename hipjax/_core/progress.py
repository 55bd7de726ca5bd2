"""Progress bars, on standard error."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

QUIET_SECONDS = 8
"""Work shorter than this, which covers compiling, shows no progress bar."""


def progress_bar(items: Iterable[Any], shown: bool, **options: Any) -> tqdm:
    return tqdm(items, delay=QUIET_SECONDS, disable=not shown, **options)
