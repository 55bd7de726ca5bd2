"""What a command does before it computes or writes."""

import collections
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from hipjax.cli import say

CACHE_BYTES = 2**30


def start(seed: int = 0) -> Any:
    """Turn on the compilation cache, and return the key for `seed`."""
    import jax

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("hipjax", appauthor=False) / "compiled"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds machine code.
        except OSError as error:
            say(f"compiling with no cache: {error}")
        else:
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    return jax.random.key(seed)


def check_output(path: Path, force: bool) -> None:
    """Raise now, and not after the work, if `path` cannot or should not be written."""
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if os.path.lexists(path) and not force:
        raise FileExistsError(f"{path} exists. Choose another name, or overwrite it with --force.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {path.parent} is read-only")


def save_figure(path: Path, figure: Any) -> None:
    from hipjax._core.atomic import replacing

    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:] or "png", dpi=110)


class Overlays:
    """A folder of pictures, one for each input, whose names neither clash nor overwrite."""

    def __init__(
        self, folder: Path | None, paths: Sequence[Path], force: bool, kind: str = "overlay"
    ):
        self.force, self.targets = force, {}
        if folder is None:
            return
        folder.mkdir(parents=True, exist_ok=True)
        seen: collections.Counter[str] = collections.Counter()
        for path in paths:
            seen[path.name.lower()] += 1
            again = "" if (times := seen[path.name.lower()]) == 1 else f".{times}"
            self.targets[path] = folder / f"{path.name}{again}.{kind}.png"
            check_output(self.targets[path], force)

    def target(self, path: Path, frame: int) -> Path:
        target = self.targets[path].with_suffix(f".{frame}.png" if frame else ".png")
        check_output(target, self.force)
        return target

    def save(self, path: Path, frame: int, figure: Any) -> None:
        save_figure(self.target(path, frame), figure)
