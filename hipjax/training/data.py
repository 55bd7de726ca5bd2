"""Training data as batches of bounded size, which can be read any number of times."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from hipjax.batch import Batch, check, grid_shape, refuse_non_finite
from hipjax.canvases import canvas
from hipjax.collate import batch_length, collate, is_list
from hipjax.noise import dequantised
from hipjax.progress import progress_bar

KEPT_VALUES = 2**27
"""Arrays and lists of up to this many values are prepared once and stay on the device."""


class Source:
    """A user's `images` argument: an array, a list, or a stream of either or of `Batch`es."""

    def __init__(self, data: Batch):
        if isinstance(data.images, Batch) and all(field is None for field in data[1:]):
            data = data.images
        self.data, images = data, data.images
        self.is_stream = not (is_list(images) or hasattr(images, "__array__"))
        if not self.is_stream:
            return
        if isinstance(images, Iterator):
            raise TypeError(
                "images: training reads a stream many times, but an iterator or generator can be "
                "read only once. Pass a function that returns one."
            )
        if isinstance(images, str | bytes) or not (
            callable(images) or isinstance(images, Iterable)
        ):
            raise TypeError(
                f"images: expected an array, a list or a stream, got {type(images).__name__}"
            )
        if any(field is not None for field in data[1:]):
            raise ValueError(
                "a stream's weights, sizes and missing go in the hipjax.Batch that it yields"
            )

    def __iter__(self) -> Iterator[Batch]:
        if not self.is_stream:
            return iter([self.data])
        stream = self.data.images() if callable(self.data.images) else self.data.images
        return (part if isinstance(part, Batch) else Batch(part) for part in stream)

    def first_images(self) -> Any:
        for part in self:
            return part.images
        raise ValueError("images: the stream is empty")


class Batches:
    """Iterates over checked, dequantised batches, holding only one of a stream's at a time."""

    def __init__(self, key: Array, source: Source, channels: int | None, progress: bool):
        self.key, self.source, self.channels, self.progress = key, source, channels, progress
        self.kept: list[tuple[list[int], Batch]] | None = None
        self.count: int | None = None
        self.usual_shape: tuple[int, ...] | None = None
        images = source.data.images
        if (
            not source.is_stream
            and sum(map(np.size, images if is_list(images) else [images])) <= KEPT_VALUES
        ):
            self.kept = list(self._read())

    def __iter__(self) -> Iterator[Batch]:
        return (batch for _, batch in self.numbered())

    def numbered(self) -> Iterator[tuple[list[int], Batch]]:
        """Each batch with its images' places in the data."""
        batches = self._read() if self.kept is None else self.kept
        yield from progress_bar(batches, self.progress, unit="batch", leave=False)

    def _read(self) -> Iterator[tuple[list[int], Batch]]:
        seen = 0
        for part in self.source:
            pieces = (
                collate(part, self.channels, canvas if self.source.is_stream else None)
                if is_list(part.images)
                else self._slices(part)
            )
            for indices, batch in pieces:
                refuse_non_finite(batch, self.channels, numbers := [seen + i for i in indices])
                # Waiting here keeps the reader from running ahead of the device without bound.
                yield numbers, jax.block_until_ready(dequantised(self.key, batch, self.channels))
            seen += len(part.images)
        if self.count not in (None, seen) or seen == 0:
            raise ValueError(
                f"images: the stream gave {seen} images on reading it again. It must give the same "
                "images every time; pass a function that starts it afresh."
            )
        self.count = seen

    def _slices(self, part: Batch) -> Iterator[tuple[range, Batch]]:
        """An array in equal slices. A stream's arrays of unusual shapes are padded to a canvas."""
        part = check(part, self.channels)
        *leading, height, width = grid_shape(part.images.shape, self.channels)
        if len(leading) != 1:
            expected = "[N, H, W]" if self.channels is None else f"[N, H, W, {self.channels}]"
            raise ValueError(f"images: expected a batch {expected}, got {part.images.shape}")
        count = leading[0]
        self.usual_shape = self.usual_shape or (count, height, width)
        if (height, width) == self.usual_shape[1:]:
            shape = (height, width)
            length = batch_length(shape, self.channels, self.usual_shape[0])
        else:
            shape = canvas(height, width)
            length = batch_length(shape, self.channels, None)
        if shape != (height, width) and part.sizes is None:
            part = part._replace(sizes=np.array([height, width]))
        if count % length and part.weights is None:
            part = part._replace(weights=np.ones(count))
        if (length, *shape) == (count, height, width):
            yield range(count), part
            return
        tails = Batch(shape + part.images.shape[3:], (2,), shape, ())
        for start in range(0, count, length):
            fields = (
                _slice(x, tail, count, start, length) for x, tail in zip(part, tails, strict=True)
            )
            yield range(start, start + length), Batch(*fields)


def _slice(x: Any, tail: tuple[int, ...], count: int, start: int, length: int) -> np.ndarray | None:
    """Rows of one field of a batch of `count` images, padded with zeros to `(length, *tail)`."""
    if x is None:
        return None
    rows = np.broadcast_to(x, (count, *x.shape[x.ndim - len(tail) :]))[start : start + length]
    return np.pad(
        rows, [(0, new - old) for new, old in zip((length, *tail), rows.shape, strict=True)]
    )
