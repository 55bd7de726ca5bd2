"""Training data as batches of bounded size, which can be read any number of times."""

from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import PyTree

from hipjax._core.progress import progress_bar
from hipjax.data import engine, histograms, sentinels, shapes
from hipjax.data.batch import Batch
from hipjax.data.buckets import Halo
from hipjax.data.inputs import Images, batches_in, is_stream, prepare
from hipjax.data.tiling import Tiles

KEPT_VALUES = 2**27
"""Arrays and lists of up to this many values are prepared once and stay on the device."""


class TrainingSet:
    """Checked, dequantised tiles on the device, with only one batch of a stream held at a time.

    Sentinels count as missing.
    """

    def __init__(
        self,
        key: Array,
        data: Batch,
        channels: int | None,
        halo: Halo,
        mesh: Mesh | None,
        progress: bool,
    ):
        self.key, self.data, self.channels = key, data, channels
        self.halo, self.mesh, self.progress = halo, mesh, progress
        self.is_stream = is_stream(data.images)
        self.count: int | None = None
        self.kept: list[tuple[np.ndarray, Tiles]] | None = None
        if not self.is_stream:
            self.images = prepare(data.images, channels, *data[1:], finite=True)
        self.fences = sentinels.fences((x for _, x in self._checked()), channels, mesh)
        if not self.is_stream:
            self.images = sentinels.marked(self.images, self.fences)
            if sum(part.images.size for part in self.images.parts) <= KEPT_VALUES:
                self.kept = list(self._read())

    def __iter__(self) -> Iterator[tuple[np.ndarray, Tiles]]:
        """Each batch, after the numbers in the data of the images that its tiles are from."""
        batches = self._read() if self.kept is None else self.kept
        yield from progress_bar(batches, self.progress, unit="batch", leave=False)

    def total(self, function: engine.Pure, parameters: PyTree) -> PyTree:
        """As `engine.total`."""
        tiles = (tiles for _, tiles in self)
        return engine.add_up(function, parameters, tiles, self.channels, self.mesh)

    def commonest(self) -> tuple[list[np.ndarray], float]:
        """As `histograms.commonest`."""
        return histograms.commonest((x for _, x in self._marked()), self.channels, self.mesh)

    def _read(self) -> Iterator[tuple[np.ndarray, Tiles]]:
        for seen, images in self._marked():
            each = len(images) // len(images.parts)
            for tiles, pieces in engine.batches(images, self.halo, self.key, self.mesh):
                numbers = np.zeros(len(tiles.batch.images), int)
                for number, some, slots, *_ in pieces:
                    numbers[slots] = seen + number * each + np.arange(some.start, some.stop)
                # Waiting here keeps the reader from running ahead of the device without bound.
                yield numbers, jax.block_until_ready(jax.device_put(tiles))

    def _marked(self) -> Iterator[tuple[int, Images]]:
        for seen, images in self._checked():
            yield seen, sentinels.marked(images, self.fences) if self.is_stream else images

    def _checked(self) -> Iterator[tuple[int, Images]]:
        """Each batch of a stream, or else all the images, after the number of those before."""
        seen = 0
        for part in batches_in(self.data.images) if self.is_stream else [None]:
            images = (
                self.images
                if part is None
                else prepare(part, self.channels, finite=True, first=seen)
            )
            shapes.one_batch(images.leading + images.shapes[0], self.channels)
            yield seen, images
            seen += len(images)
        if self.count not in (None, seen) or seen == 0:
            raise ValueError(
                f"images: the stream gave {seen} images on reading it again. It must give the same "
                "images every time; pass a function that starts it afresh."
            )
        self.count = seen


def first_images(data: Batch) -> object:
    """The images, or the first of a stream that can be read again."""
    if not is_stream(data.images):
        return data.images
    if isinstance(data.images, Iterator):
        raise TypeError(
            "images: training reads a stream many times, but an iterator or generator can be "
            "read only once. Pass a function that returns one."
        )
    if any(field is not None for field in data[1:]):
        raise ValueError(
            "a stream's weights, sizes and missing go in the hipjax.Batch that it yields"
        )
    for part in batches_in(data.images):
        return part
    raise ValueError("images: the stream is empty")
