"""The `hipjax` command. Nothing here imports JAX until a command runs, so that help is instant."""

import sys
from collections.abc import Sequence

from hipjax._core.extras import needs


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake gets one line."""
    try:
        with needs("cli"):
            from hipjax.cli.app import run
        return run(sys.argv[1:] if arguments is None else arguments)
    except (ValueError, OSError, FloatingPointError, MemoryError, ModuleNotFoundError) as error:
        say(f"error: {error}")
        return 1


def say(message: str) -> None:
    """One line on standard error."""
    print(f"hipjax: {printable(message)}", file=sys.stderr)


def printable(text: str) -> str:
    """With escapes for line breaks, terminal codes and undecodable bytes, as in some file names."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
