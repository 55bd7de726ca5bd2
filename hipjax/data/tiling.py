"""The one tiler: checked images cut into batches of few shapes, and their results put together."""

import math
import mmap
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from hipjax._core.numerics import ceil_div, is_integer
from hipjax.data import buckets
from hipjax.data.batch import Batch, Map, Window
from hipjax.data.buckets import Bucket, Reach
from hipjax.data.inputs import AnyArray, Images, namespace, rows


class Piece(NamedTuple):
    """The same window of some images of one part, in consecutive slots of a batch."""

    part: int
    images: slice
    slots: slice
    origin: tuple[int, ...]
    start: tuple[int, ...]
    stop: tuple[int, ...]


class Tiles(NamedTuple):
    """A batch in the shape of a bucket. Spare slots have weight zero."""

    batch: Batch
    window: Window | None


def cut(
    images: Images, reach: Reach, devices: int = 1, bucket: Bucket | None = None
) -> Iterator[tuple[Tiles, list[Piece]]]:
    """Each batch, and what it holds. The pixels are floats, and are read only when it is made."""
    parts = [rows(part, images.channels) for part in images.parts]
    like = Batch(
        *(next((x for x in field if x is not None), None) for field in zip(*parts, strict=True))
    )
    dtype = np.result_type(*{float_type(part.images) for part in parts})
    counts, has_sizes = [len(part.images) for part in parts], like.sizes is not None
    if bucket is None:
        chosen = buckets.choose(images.shapes, counts, images.channels or 1, reach, has_sizes)
    else:
        chosen = {bucket: list(range(len(parts)))}
    for bucket, members in chosen.items():
        bucket = bucket._replace(length=bucket.length * devices)
        for pieces in _packed(parts, members, bucket, reach):
            yield _filled(parts, pieces, bucket, like, dtype), pieces
            _release(parts[pieces[0].part])


def float_type(x: AnyArray) -> np.dtype:
    """What `to_float` makes of `x`."""
    own = float if is_integer(x) else x.dtype if x.dtype.itemsize >= 4 else np.float32
    return jax.dtypes.canonicalize_dtype(own)


def _packed(
    parts: list[Batch], members: list[int], bucket: Bucket, reach: Reach
) -> Iterator[list[Piece]]:
    pieces, used = [], 0
    for number in members:
        count, *shape = parts[number].images.shape[:3]
        down, across = (buckets.spans(*x, reach) for x in zip(shape, bucket.shape, strict=True))
        for span in ((row, column) for row in down for column in across):
            first = 0
            while taken := min(count - first, bucket.length - used):
                some, slots = slice(first, first + taken), slice(used, used + taken)
                pieces.append(Piece(number, some, slots, *zip(*span, strict=True)))
                first, used = first + taken, (used + taken) % bucket.length
                if not used:
                    yield pieces
                    pieces = []
    if pieces:
        yield pieces


def _filled(
    parts: list[Batch], pieces: list[Piece], bucket: Bucket, like: Batch, dtype: np.dtype
) -> Tiles:
    xp, shape = namespace([parts[x.part] for x in pieces]), (bucket.length, *bucket.shape)
    pixels = _zeros(xp, shape + like.images.shape[3:], dtype)
    missing = None if like.missing is None else xp.zeros(shape, bool)
    weights, places = np.zeros(bucket.length, dtype), np.zeros((4, bucket.length, 2), np.int32)
    for number, some, slots, origin, start, stop in pieces:
        part = parts[number]
        source = (some, *(slice(x, x + n) for x, n in zip(origin, bucket.shape, strict=True)))
        seen = part.images[source]
        target = (slots, *map(slice, seen.shape[1:3]))
        pixels = put(pixels, target, seen)
        if part.missing is not None:
            missing = put(missing, target, part.missing[source])
        weights[slots] = 1 if part.weights is None else part.weights[some]
        places[:3, slots] = np.array([origin, start, stop])[:, None]
        places[3, slots] = part.images.shape[1:3] if part.sizes is None else part.sizes[some]
    if bucket.full:
        return Tiles(Batch(pixels, None, missing, weights), None)
    return Tiles(Batch(pixels, places[3] - places[0], missing, weights), Window(*places))


def _zeros(xp: ModuleType, shape: tuple[int, ...], dtype: DTypeLike) -> AnyArray:
    """On a CPU, JAX takes an array that starts on a multiple of 64 bytes without copying it."""
    if xp is not np:
        return xp.zeros(shape, dtype)
    spare = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, spare, -spare.ctypes.data % 64)


def put(array: Any, index: tuple[slice, ...], values: AnyArray) -> Any:
    if isinstance(array, jax.Array):
        return array.at[index].set(values.astype(array.dtype))
    array[index] = values
    return array


class Collector:
    """One leaf of a function's result, for all parts.

    A `Map` is pasted together from the tiles' cores. Anything else is added up over each image's
    tiles. `out` receives the map of a lone part.
    """

    def __init__(self, images: Images, first: Map | jax.Array, out: np.ndarray | None = None):
        self.stride = first.stride if isinstance(first, Map) else None
        self.like = first.values if isinstance(first, Map) else first
        self.images, self.xp = images, namespace(images.parts)
        self.each = len(images) // len(images.parts)
        if self.stride is None:  # A huge image has thousands of tiles.
            is_sum = self.xp is np and self.like.ndim < 3 and self.like.dtype.kind == "f"
            shapes, dtype = [self.like.shape[1:]], float if is_sum else self.like.dtype
        else:
            grids = (tuple(ceil_div(n, self.stride) for n in shape) for shape in images.shapes)
            shapes, dtype = [grid + self.like.shape[3:] for grid in grids], self.like.dtype
        self.is_mixed = self.stride is not None and len(set(images.shapes)) > 1
        counts = [1] * len(shapes) if self.is_mixed else [len(images)]
        self.arrays = [
            _zeros(self.xp, (count, *shape), dtype) if out is None else out
            for count, shape in zip(counts, shapes, strict=False)
        ]

    def add(self, result: Map | jax.Array, pieces: list[Piece]) -> None:
        values = self.xp.asarray(result.values if isinstance(result, Map) else result)
        for part, some, slots, origin, start, stop in pieces:
            number, first = (part, 0) if self.is_mixed else (0, part * self.each)
            array, index = self.arrays[number], (slice(first + some.start, first + some.stop),)
            if self.stride is None:
                self.arrays[number] = put(array, index, array[index] + values[slots])
                continue
            core = [
                range(a // self.stride, ceil_div(b, self.stride))
                for a, b in zip(start, stop, strict=True)
            ]
            found = values[slots, *(slice(x.start, x.stop) for x in core)]
            corner = [x // self.stride + own.start for x, own in zip(origin, core, strict=True)]
            index += tuple(slice(x, x + n) for x, n in zip(corner, found.shape[1:], strict=False))
            self.arrays[number] = put(array, index, found)
        _release([self.arrays[0]])

    def result(self) -> AnyArray | list[AnyArray]:
        """An array with the images' leading axes; for a map of mixed sizes, a list."""
        if self.is_mixed:
            return [array[0] for array in self.arrays]
        (array,) = self.arrays
        array = array.astype(self.like.dtype, copy=False) if self.stride is None else array
        return array.reshape(self.images.leading + array.shape[1:])


def _release(arrays: Any) -> None:
    """Pages of a file count as memory in use until then. Those of a private copy must stay."""
    for array in arrays:
        if not isinstance(array, np.ndarray) or math.prod(array.shape) <= buckets.LARGEST:
            continue
        while isinstance(array.base, np.ndarray):
            array = array.base
        is_shared = isinstance(array, np.memmap) and array.mode != "c"
        if is_shared and isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            array.base.madvise(mmap.MADV_DONTNEED)  # Windows lacks it.
