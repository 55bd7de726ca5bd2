"""Records that print on one screen."""

import jax
import numpy as np


def summary(value: object) -> str:
    """An array's type and shape, or its values if it has few. Inner records give their size."""
    if isinstance(value, jax.Array | np.ndarray) and value.size > 4:
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if len(text := repr(value)) <= 400 or not (leaves := jax.tree.leaves(value)):
        return text
    return f"{type(value).__name__}({sum(map(np.size, leaves)):,} numbers)"


def concise[Record: type](record: Record) -> Record:
    """Give a named tuple or a dataclass a `repr` with one short line for each field."""

    def text(self: object) -> str:
        names = getattr(self, "_fields", None) or vars(self)
        lines = "".join(f"    {name}={summary(getattr(self, name))},\n" for name in names)
        return f"{type(self).__name__}(\n{lines})"

    record.__repr__ = text  # type: ignore[method-assign, assignment]
    return record
