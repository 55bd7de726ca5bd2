"""A fitted file, and the images that a command puts to it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import hipjax as hj
from hipjax._core.limits import MAX_PIXELS
from hipjax._core.progress import progress_bar
from hipjax.cli import say

FAR = 30
"""An image whose median is this many typical deviations from the model's mean is suspect."""


def load(name: str, *kinds: type, features: str | None = None) -> hj.io.Prepared:
    """A model file, or the packaged model of that name if there is no such file."""
    from hipjax.priors import NAMES

    if name in NAMES and not Path(name).exists():
        prepared = hj.io.Prepared(hj.pretrained(name), hj.io.Preparation(dtype="uint8"))
    elif not Path(name).is_file():
        raise FileNotFoundError(f"there is no model file {name}")
    else:
        prepared = hj.io.load_prepared(name, features=features)
    if kinds and not isinstance(prepared.fitted, kinds):
        found = type(prepared.fitted).__name__
        raise ValueError(f"this command needs a {kinds[0].__name__}, but {name} holds a {found}")
    return prepared


def prior(name: str | None, may_denoise: bool = True) -> Any:
    """What --prior names, if anything. It must describe files as they are."""
    if name is None:
        return None
    fitted, preparation = load(name)
    kinds = (hj.Model, hj.restore.Denoiser) if may_denoise else hj.Model
    if preparation.changes_units or not isinstance(fitted, kinds):
        raise ValueError(f"--prior: {name} is not a model of images in their own units")
    return fitted


def one_image(path: Path, **options: Any) -> Any:
    if (frames := hj.io.read_header(path, **options).frames) > 1:
        raise ValueError(f"this command takes one image, but {path} holds {frames}")
    return hj.io.read(path, **options)


def files_for(
    preparation: hj.io.Preparation,
    places: Sequence[Path],
    max_pixels: int = MAX_PIXELS,
    **given: Any,
) -> hj.io.Files:
    """The files, under the stored preparation and whatever options were given now."""
    changes = {
        name: value for name, value in given.items() if value is not None and value is not False
    }
    return hj.io.Files(hj.io.find(*places), dataclasses.replace(preparation, **changes), max_pixels)


def alike(files: hj.io.Files) -> Any:
    """All images as one float array. A file of another size, or with holes, is an error."""
    import numpy as np

    images: list[Any] = []
    for path in files.paths:
        for image in files.frames(path):
            if np.ma.is_masked(image):
                raise ValueError(f"cannot use {path}: it has transparent or no-data pixels")
            if images and image.shape != images[0].shape:
                raise ValueError(
                    f"expected one size, but {files.paths[0]} is {images[0].shape} and {path} is "
                    f"{image.shape}. Use --crop."
                )
            images.append(image)
    return np.stack(images, dtype=np.float32)


def units_check(
    offset: Any, scale: Any, preparation: hj.io.Preparation, any_units: bool
) -> Callable[[Any], None]:
    """Refuses what is plainly in other units than a model's, if its file does not settle them."""
    import numpy as np

    if any_units or preparation.gain or preparation.dtype not in (None, "float"):
        return lambda _: None
    return functools.partial(_check_units, float(np.mean(offset)), float(np.max(np.abs(scale))))


def _check_units(mean: float, std: float, image: Any) -> None:
    import numpy as np

    values = np.ma.compressed(image)
    low, middle, high = np.percentile(values, [0, 50, 100])
    top = {"uint8": 255, "uint16": 65535}.get(values.dtype.name, math.inf)
    if values.dtype.kind == "f" and 0 <= low < high <= 1:
        top = 1
    is_too_deep = top == 65535 and 0 < mean + std < 255 < middle
    if abs(middle - mean) > FAR * std or mean > top or std > top or is_too_deep:
        raise ValueError(
            f"its {values.dtype} values, {low:g} to {high:g}, seem to be in other units than the "
            f"model's, {mean:.3g} +- {std:.3g}. Convert it (--eight-bit), or use --any-units."
        )


class Reader:
    """Goes through files, naming each that cannot be used and carrying on with the rest."""

    def __init__(self, files: hj.io.Files, quiet: bool, check: Callable[[Any], None] | None = None):
        self.files, self.quiet, self.check, self.failures = files, quiet, check, 0

    def __iter__(self) -> Iterator[tuple[Path, list[Any]]]:
        for path in progress_bar(self.files.paths, not self.quiet, unit="file", leave=False):
            try:
                frames = list(self.files.frames(path))
            except (ValueError, OSError) as error:
                self.fail(str(error))
                continue
            try:
                for frame in frames if self.check else ():
                    self.check(frame)  # type: ignore[misc]
            except ValueError as error:
                self.fail(f"cannot use {path}: {error}")
            else:
                yield path, frames

    def answers(
        self, function: Callable[[list[Any]], Any]
    ) -> Iterator[tuple[Path, list[Any], Any]]:
        """Each file with its frames and their answers, found for many images at a time."""
        from hipjax.io.folders import in_parts

        for part in in_parts(self, lambda item: sum(frame.size for frame in item[1])):
            answers = iter(function([frame for _, frames in part for frame in frames]))
            for path, frames in part:
                yield path, frames, [next(answers) for _ in frames]

    def each(self, function: Callable[[Any], Any]) -> Iterator[tuple[Path, int, Any, Any]]:
        """Each frame's file, number, image and answer, found for one image at a time."""
        for path, frames in self:
            for number, image in enumerate(frames):
                try:
                    answer = function(image)
                except ValueError as error:
                    self.fail(f"cannot use {path}: {error}")
                else:
                    yield path, number, image, answer

    def fail(self, message: str) -> None:
        self.failures += 1
        say(f"error: {message}")

    @property
    def status(self) -> int:
        return int(self.failures > 0)
