"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Around imports: if one is absent, say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with hipjax's `{extra}` extra: "
            f'in a clone of hipjax, run  pip install ".[{extra}]"'
        ) from error
