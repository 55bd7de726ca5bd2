"""Images too large to hold, window by window.

A window is a block of whole trees with a margin that holds all their context, so its trees' terms
are those of the whole image.
"""

import dataclasses
import functools
import itertools
import mmap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from hipjax import chunks, devices, lifting, pyramid
from hipjax.batch import Batch, as_sizes, check, flatten, grid_shape
from hipjax.collate import is_list
from hipjax.hip import questions
from hipjax.hip.analysis import Analysis, analyse, margin_of
from hipjax.hip.model import Model, check_model, promoted
from hipjax.noise import dequantised
from hipjax.numerics import ceil_div, on_host

HUGE, SIDE = 2**24, 1024
"""A NumPy image of more pixels than this is tiled, in blocks of this side."""


class Window(NamedTuple):
    """A batch of one image, padded to a fixed shape; its block there, and in the whole image."""

    batch: Batch
    inner: tuple[slice, ...]
    outer: tuple[slice, ...]


def has_huge(model: Model, images: Any) -> bool:
    check_model(model)
    listed = images if is_list(images) else [images]
    if not any(_is_huge(x, model.config.channels) for x in listed):
        return False
    # Tiles are summed on the host, which no transformation can follow.
    return not chunks.is_staging() and all(on_host(x) is not None for x in jax.tree.leaves(model))


def totals(model: Model, data: Batch, key: Array | None, mesh: Mesh | None) -> tuple[Array, Array]:
    """`log_prob` and the number of values, added up in float64."""
    side, totals = 2**model.config.levels, {}
    for index, image, holes in _singly(model, data):
        totals[index] = np.zeros(2)
        for window, answers in _answers(_trees_of_window, model, image, holes, key, mesh):
            trees = tuple(slice(x.start // side, ceil_div(x.stop, side)) for x in window.inner)
            totals[index] += [x[trees].sum(dtype=float) for x in answers]
    both = np.reshape(list(totals.values()), (*np.add(max(totals), 1).astype(int), 2))
    return jnp.asarray(both[..., 0], model.dtype), jnp.asarray(both[..., 1], model.dtype)


def pixel_log_prob(
    model: Model, data: Batch, mesh: Mesh | None, out: np.ndarray | None
) -> np.ndarray:
    check_model(model)
    grid = grid_shape(np.shape(data.images), model.config.channels)
    out = np.zeros(grid, model.dtype) if out is None else out
    if not isinstance(out, np.ndarray) or out.shape != grid or out.dtype.kind != "f":
        raise ValueError(f"out: expected NumPy floats of shape {grid}, got {np.shape(out)}")
    if isinstance(data.images, np.ndarray) and np.may_share_memory(out, data.images):
        raise ValueError("out: it overlaps the images, which would be overwritten")
    for index, image, holes in _singly(model, data):
        out[index][len(image) :], out[index][:, image.shape[1] :] = 0, 0
        for window, (terms, _) in _answers(_pixels_of_window, model, image, holes, None, mesh, out):
            out[index][window.outer] = terms[window.inner]
    return out


def _singly(model: Model, data: Batch) -> Iterator[tuple[tuple[int, ...], Any, Any]]:
    """Each image's index, its true pixels and its mask, as views that read nothing yet."""
    if is_list(data.images):
        for number, image in enumerate(data.images):
            own = (None if x is None else x[number] for x in (data.sizes, data.missing))
            for _, pixels, holes in _singly(model, Batch(image, *own)):
                yield (number,), pixels, holes
        return
    images = np.asanyarray(data.images)
    grid = grid_shape(images.shape, model.config.channels)
    sizes = np.broadcast_to(
        grid[-2:] if data.sizes is None else as_sizes(data.sizes, grid), (*grid[:-2], 2)
    )
    missing = None if data.missing is None else np.asanyarray(data.missing)
    if missing is not None and np.shape(missing) != images.shape:
        if np.shape(missing)[-2:] != grid[-2:]:
            raise ValueError(f"missing: expected shape {grid}, got {np.shape(missing)}")
        missing = np.broadcast_to(missing, grid, subok=True)
    for index in np.ndindex(grid[:-2]):
        true = (*index, slice(sizes[index][0]), slice(sizes[index][1]))
        yield index, images[true], None if missing is None else missing[true]


def _answers(
    question: Callable[..., Any],
    model: Model,
    image: Any,
    missing: Any,
    key: Array | None,
    mesh: Mesh | None,
    out: Any = None,
) -> Iterator[tuple[Window, Any]]:
    """Each window with its answers, for as many at a time as this host has devices."""
    devices.check_mesh(mesh)
    count, share = len(mesh.local_devices) if mesh else 1, _log_det_share(model, image.shape[:2])
    windows = _windows(model, image, missing, out)
    while group := list(itertools.islice(windows, count)):
        batches = [window.batch for window in group + group[:1] * (count - len(group))]
        batch = jax.tree.map(lambda *fields: np.stack(fields), *batches)
        if key is not None:
            batch = dequantised(key, batch, model.config.channels)
        answers = jax.device_get(_of_windows(question, mesh, model, batch, share))
        yield from zip(group, zip(*answers, strict=True), strict=False)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_windows(
    question: Callable[..., Any], mesh: Mesh | None, model: Model, batch: Batch, share: Array
) -> Any:
    def answer(shared: tuple[Model, Array], batch: Batch) -> Any:
        flat, _ = flatten(batch, model.config.channels)
        own = promoted(shared[0], flat.images.dtype)
        analysis = analyse(own, flat)
        log_det = jnp.where(analysis.coarsest_present, shared[1], 0).astype(own.dtype)
        return question(own, flat, dataclasses.replace(analysis, log_det=log_det))

    return devices.within(mesh, devices.split(mesh, answer))((model, share), batch)


def _trees_of_window(model: Model, _: Batch, analysis: Analysis) -> tuple[Array, Array]:
    return questions.by_tree(model, analysis), analysis.values_by_tree()


def _pixels_of_window(model: Model, flat: Batch, analysis: Analysis) -> tuple[Array, Array]:
    terms = questions.site_terms(model, analysis)
    return questions.shared_out(model, flat, terms), analysis.values()


def _is_huge(images: Any, channels: int | None) -> bool:
    """Whether `images` is a NumPy array of images that are each too large to take whole."""
    grid = np.shape(images)[: -1 if channels else None] if isinstance(images, np.ndarray) else ()
    return len(grid) >= 2 and grid[-2] * grid[-1] > HUGE


def _windows(model: Model, image: np.ndarray, missing: Any, *also: Any) -> Iterator[Window]:
    """After each row of them, the pages of memory-mapped arrays, and of `also`, are let go."""
    margin, shape = margin_of(model), image.shape[:2]
    canvas = [min(SIDE + 2 * margin, 64 * ceil_div(n, 64)) for n in shape]
    for top in range(0, shape[0], SIDE):
        for left in range(0, shape[1], SIDE):
            outer = tuple(
                slice(x, min(x + SIDE, n)) for x, n in zip((top, left), shape, strict=True)
            )
            read = tuple(slice(max(x.start - margin, 0), x.stop + margin) for x in outer)
            inner = tuple(
                slice(x.start - y.start, x.stop - y.start) for x, y in zip(outer, read, strict=True)
            )
            part = Batch(image[read], missing=None if missing is None else missing[read])
            pixels, _, holes, _ = check(part, model.config.channels)
            widths = [(0, n - m) for n, m in zip(canvas, pixels.shape, strict=False)]
            if holes is None and np.ma.isMaskedArray(image):  # One compilation for all.
                holes = np.zeros(pixels.shape[:2], bool)
            batch = Batch(
                np.pad(pixels, widths + [(0, 0)] * (pixels.ndim - 2)),
                np.array(pixels.shape[:2], np.int32),
                None if holes is None else np.pad(holes, widths),
            )
            yield Window(batch, inner, outer)
        for array in (image, missing, *also):
            _release(array)


def _log_det_share(model: Model, shape: tuple[int, ...]) -> float:
    """The whole image's log-determinant for each tree. A window's own would be another."""
    wavelet, total = lifting.resolve(model.config.pyramid), 0.0
    for level in range(model.config.levels):
        height, width = pyramid.level_shape(shape, level)
        total += width * float(lifting.log_det(wavelet, height))
        total += height * float(lifting.log_det(wavelet, width))
    return model.channels * total / np.prod(pyramid.level_shape(shape, model.config.levels))


def _release(array: Any) -> None:
    """Pages of a file count as memory in use until then. Those of a private copy must stay."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.mode != "c" and isinstance(array.base, mmap.mmap):
            if hasattr(mmap, "MADV_DONTNEED"):  # Not on Windows.
                array.base.madvise(mmap.MADV_DONTNEED)
            return
        array = array.base
