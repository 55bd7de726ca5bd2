"""Reading many image files as one data set."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hipjax._core.limits import MAX_PIXELS
from hipjax._core.progress import progress_bar
from hipjax.data.pictures import is_grey
from hipjax.io.preparation import Preparation, kind_of
from hipjax.io.reading import Location, Options, format_of, opened

# Formats that hipjax cannot read are here too, so that such files are named and not passed over.
_IMAGE_SUFFIX = re.compile(
    r"\.(a?png|jpe?g|jpe|jfif|tiff?|btf|bmp|dib|webp|gif|p[bgpna]m|npy|\d{3}"
    r"|hei[cf]|avif|jxl|jp2|j2k|tga|psd|exr|hdr|pfm|dcm|fits?|dng|cr[23]|nef|arw|raw)",
    re.IGNORECASE,
)
_LITTER = re.compile(r"\..*|__MACOSX|@eaDir|\$RECYCLE\.BIN")

PART_VALUES = 2**21
"""About how many values a stream holds at a time."""

WHOLE_PIXELS, WINDOW_SIDE = 2**22, 1024
"""A stream cuts an image of more than this many pixels into windows of this side."""


def find(*places: Location) -> list[Path]:
    """The files named, and all image files in or below the folders named, these in sorted order.

    Hidden files are passed over, as are those that are images by neither name nor content.
    """
    paths = []
    for place in map(Path, places):
        if not place.exists():
            raise FileNotFoundError(f"there is no file or folder {place}")
        found = list(_walk(place, frozenset())) if place.is_dir() else [place]
        if not found:
            raise ValueError(f"there are no images in {place}")
        paths += found
    return list(dict.fromkeys(paths))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link back to a parent.
        return
    for path in _entries(folder):
        if path.is_dir():
            yield from _walk(path, above | {real})
        elif _IMAGE_SUFFIX.fullmatch(path.suffix) or (path.is_file() and _has_signature(path)):
            yield path


def _entries(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if not _LITTER.fullmatch(name)]


def _has_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return format_of(file) is not None


@dataclasses.dataclass(frozen=True)
class Files:
    """Image files, read when they are needed. `fit` takes this as a stream.

    Iterating yields short lists of prepared images, with very large images cut into windows.
    """

    paths: Sequence[Path]
    preparation: Preparation
    max_pixels: int = MAX_PIXELS

    def frames(self, path: Location, *, cut: bool = False) -> Iterator[np.ndarray]:
        """The prepared images of one file; with `cut`, large ones as windows."""
        prepare = self.preparation
        options = Options(pages=prepare.pages, no_data=prepare.no_data, max_pixels=self.max_pixels)
        with opened(path, options) as file:
            height, width = file.header.size
            if not cut:  # The caller keeps all the frames.
                file.refuse_huge(file.inside(np.s_[:, :]), file.header.frames)
            # A crop, gain or log needs to see the whole image.
            is_local = not (prepare.crop or prepare.gain or prepare.magnitude == "log")
            cut = cut and is_local and height * width > WHOLE_PIXELS
            for frame, window in file.windows(WINDOW_SIDE if cut else max(height, width)):
                pixels = file.load(frame, window)
                if cut and np.ma.getmaskarray(pixels).all():
                    continue
                try:
                    yield prepare(pixels)
                except ValueError as error:
                    raise ValueError(f"cannot use {path}: {error}") from None

    def images(self) -> list[np.ndarray]:
        """All frames of all files, whole and in order."""
        return [image for path in self.paths for image in self.frames(path)]

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        images = (image for path in self.paths for image in self.frames(path, cut=True))
        return in_parts(images, np.size)

    def surveyed(self, progress: bool = False) -> Files:
        """Read every file once, and fix the bit depth and bands that all will be held to."""
        depths: dict[str, Path] = {}
        bands: dict[int, Path] = {}
        # Raw values are wanted, but the steps that can fail must run.
        plain = dataclasses.replace(self.preparation, gain=False, magnitude=None)
        files = dataclasses.replace(self, preparation=plain)
        for path in progress_bar(self.paths, progress, unit="file", leave=False):
            for image in files.frames(path, cut=True):
                depths.setdefault(kind_of(image.dtype), path)
                bands.setdefault(1 if image.ndim == 2 or is_grey(image) else image.shape[-1], path)
        if not depths:
            raise ValueError("the files hold no data")
        if len(depths) > 1 and not self.preparation.gain:
            can_shrink = set(depths) == {"uint8", "uint16"}
            raise ValueError(
                f"the files differ in bit depth, and so in units: {_examples(depths)}. "
                + ("Shrink them with eight_bit (--eight-bit)." if can_shrink else "Convert them.")
            )
        if len(bands) > 1 and set(bands) != {1, 3}:
            raise ValueError(f"the files differ in their number of bands: {_examples(bands)}")
        dtype = None if self.preparation.gain else next(iter(depths))
        settled = dataclasses.replace(
            self.preparation, dtype=dtype, bands=self.preparation.bands or max(bands)
        )
        return dataclasses.replace(self, preparation=settled)


def in_parts(items: Iterable[Any], size: Any) -> Iterator[list[Any]]:
    """Consecutive items in lists of about `PART_VALUES` values."""
    part, values = [], 0
    for item in items:
        part.append(item)
        if (values := values + max(size(item), 1024)) >= PART_VALUES:
            yield part
            part, values = [], 0
    if part:
        yield part


def _examples(found: dict[Any, Path]) -> str:
    return ", ".join(f"{path} has {what}" for what, path in found.items())


def open_folder(
    *places: Location, max_pixels: int = MAX_PIXELS, progress: bool = False, **preparation: Any
) -> Files:
    """The images that `find` finds, as a stream that never holds more than a few in memory.

    Each file is read once now, so that an unreadable one is named at once. Grey files among colour
    ones become colour. Other keywords are those of `Preparation`.
    """
    return Files(find(*places), Preparation(**preparation), max_pixels).surveyed(progress)


def read_folder(*places: Location, **options: Any) -> list[np.ndarray]:
    """`open_folder`'s images as a list, in the order of `find`."""
    return open_folder(*places, **options).images()


def normal_part(folder: Location) -> Path:
    """The folder of normal images: `train/good` in MVTec's layout, or else this one.

    A folder that also seems to hold defects or their masks is refused.
    """
    root = Path(folder, "train", "good") if Path(folder, "train", "good").is_dir() else Path(folder)
    below = {path.relative_to(root).parts[:-1] for path in find(root)}
    names = {name.lower() for parts in below for name in parts}
    beside_good = {parts[:1] for parts in below} - {("good",)} if ("good",) in below else None
    if beside_good or "ground_truth" in names or names >= {"train", "test"}:
        shown = ", ".join(sorted("/".join(parts) or "." for parts in below)[:6])
        raise ValueError(
            f"{folder} seems to hold more than normal images, in the subfolders {shown}. Name the "
            "one that holds those alone, such as train/good."
        )
    return root


def scored_part(place: Location) -> Path:
    """`test` in MVTec's layout, whose other folders hold training images and masks."""
    is_mvtec = all(Path(place, name).is_dir() for name in ("train/good", "test"))
    return Path(place, "test") if is_mvtec else Path(place)


class Classes(NamedTuple):
    """Labelled images.

    Attributes:
        images: a list.
        labels: for each image, its class's place in `names`.
        names: the subfolders' names, sorted.
        files: the files, with the preparation that they were given.
    """

    images: list[np.ndarray]
    labels: np.ndarray
    names: list[str]
    files: Files


def read_classes(folder: Location, **options: Any) -> Classes:
    """A folder with one subfolder a class. The options are those of `open_folder`."""
    files = open_folder(folder, **options)
    subfolders = [path for path in _entries(Path(folder)) if path.is_dir()]
    if {"train", "test"} <= {x.name for x in subfolders} and any(
        map(Path.is_dir, _entries(Path(folder, "train")))
    ):
        raise ValueError(
            f"{folder} holds the subfolders train and test. Name the one with the classes."
        )
    if loose := [path for path in files.paths if path.parent == Path(folder)]:
        raise ValueError(f"expected one subfolder a class in {folder}, but {loose[0]} is in none")
    pairs = [
        (image, label)
        for label, subfolder in enumerate(subfolders)
        for path in find(subfolder)
        for image in files.frames(path)
    ]
    labels = np.array([label for _, label in pairs])
    return Classes([image for image, _ in pairs], labels, [s.name for s in subfolders], files)
