"""`hipjax fit`, and its checkpoint."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import hipjax as hj
from hipjax.cli import options as o
from hipjax.cli import runtime, say


def fit(
    folders: Annotated[list[Path], Argument(metavar="FOLDER...", help="Folders or image files.")],
    output: o.Output,
    paper: Annotated[
        bool, Option("--paper", help="The paper's plain tree: faster, weaker.")
    ] = False,
    levels: Annotated[
        int | None, Option(help="Pyramid levels. By default, to suit the images.")
    ] = None,
    labels: Annotated[int | None, Option(help="Hidden labels on each level.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Stop after this many steps.")] = None,
    *,
    reading: o.Preparing,
    seed: o.Seed = 0,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> int:
    """Train a model on all images in and below a folder.

    The preparation chosen here is stored with the model and applied whenever it is used. If the
    command is interrupted or killed, run it again and it resumes from OUTPUT.checkpoint.
    """
    runtime.check_output(output, force)
    given = {"levels": levels, "labels": labels}
    shape: dict[str, Any] = {name: count for name, count in given.items() if count is not None}
    files = hj.io.open_folder(*folders, **vars(reading), progress=not quiet)
    bands = files.preparation.bands
    config = (hj.Config.paper if paper else hj.Config)(
        **shape, channels=None if bands == 1 else bands
    )
    checkpoint = Checkpoint(output, files, (paper, {"levels": 5} | shape, seed))
    key, (start, history) = runtime.start(seed), checkpoint.read(force)
    done = 0 if history is None else len(history.objective)
    if not quiet:
        say(f"{f'resuming after step {done}' if done else 'training'} on {len(files.paths)} files")
    try:
        model, history = hj.fit(
            key,
            files,
            config,
            None if steps is None else max(steps - done, 0),
            start=start,
            history=history,
            progress=not quiet,
            callback=checkpoint.write,
        )
    except KeyboardInterrupt:
        say("interrupted. Run the same command again to resume.")
        return 130
    runtime.check_output(output, force)
    hj.save(output, hj.io.Prepared(model, files.preparation))
    checkpoint.path.unlink(missing_ok=True)
    if not quiet:
        say(f"wrote {output} after {len(history.objective)} steps")
    return 0


class Checkpoint:
    """The model and history after the last whole step, and a digest of what they came from."""

    def __init__(self, output: Path, files: hj.io.Files, settings: Any):
        self.path = output.with_name(f"{output.name}.checkpoint")
        digest = hashlib.sha256(ascii((hj.__version__, settings, files.preparation)).encode())
        for path in files.paths:
            status = path.stat()
            digest.update(ascii((path.name, status.st_size, status.st_mtime_ns)).encode())
        self.digest = digest.hexdigest()

    def write(self, model: hj.Model, history: hj.History) -> None:
        hj.save(self.path, {"digest": self.digest, "model": model, "history": history})

    def read(self, force: bool) -> tuple[Any, Any]:
        if not self.path.exists():
            return None, None
        try:
            saved = hj.load(self.path)
            if not isinstance(saved, dict) or saved.get("digest") != self.digest:
                raise ValueError(f"{self.path} is from other files or options")
        except ValueError as error:
            if force:
                return None, None
            raise ValueError(f"{error}. To start afresh, use --force.") from None
        return saved["model"], saved["history"]
