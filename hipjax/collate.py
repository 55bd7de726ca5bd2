"""From a user's images to batches of few distinct shapes, since each shape costs a compilation."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hipjax.batch import (
    Batch,
    as_array,
    as_weights,
    check,
    grid_shape,
    is_integer,
    looks_like_batch,
)
from hipjax.canvases import Canvases, canvas
from hipjax.masks import unmasked, with_holes
from hipjax.noise import generator
from hipjax.numerics import ceil_div, on_host


def collate(
    data: Batch, channels: int | None, canvases: Canvases | None = None
) -> Iterator[tuple[Sequence[int], Batch]]:
    """Checked batches, each with its images' places in `data`. An array stays whole.

    A list of equal images keeps their shape, unless `canvases` chooses, as when more lists follow.
    """
    if not is_list(data.images):
        batch = check(data, channels)
        yield range(math.prod(grid_shape(batch.images.shape, channels)[:-2])), batch
        return
    singles = _singles(data, channels)
    groups = collections.defaultdict(list)
    alike = canvases is None and len({single.images.shape for single in singles}) == 1
    shapes = [single.images.shape[:2] for single in singles]
    for index in () if alike else sorted(range(len(shapes)), key=lambda i: -max(shapes[i])):
        shapes[index] = (canvases or canvas)(*shapes[index])
    for index, single in enumerate(singles):
        groups[shapes[index], is_integer(single.images)].append(index)
    for (shape, _), members in groups.items():
        count = batch_length(shape, channels, len(members) if alike else None)
        for start in range(0, len(members), count):
            indices = members[start : start + count]
            batch = _assemble([singles[i] for i in indices], count, shape, data)
            if batch.sizes is None and not alike:  # A full canvas is not worth a compilation.
                batch = batch._replace(sizes=np.tile(shape, (count, 1)))
            yield indices, batch


def per_image(
    question: Callable[[Batch], Any],
    data: Batch,
    channels: int | None,
    canvases: Canvases | None = None,
) -> Any:
    """The answers, in the images' order, to a question put to each of `collate`'s batches."""
    parts = [(indices, question(batch)) for indices, batch in collate(data, channels, canvases)]
    if not is_list(data.images):
        return parts[0][1]
    order = np.argsort([i for indices, _ in parts for i in indices])

    def joined(*answers: Any) -> Any:
        # On the host where possible, since each new length would compile a slice.
        xp: Any = jnp if on_host(answers[0]) is None else np
        pairs = zip(parts, answers, strict=True)
        return jax.device_put(
            xp.concatenate([xp.asarray(x)[: len(i)] for (i, _), x in pairs])[order]
        )

    return jax.tree.map(joined, *(answer for _, answer in parts))


def as_singles(key: Any, images: Any, stated: int | None = None) -> tuple[list[Any], int | None]:
    """Training images as a list of finite, dequantised NumPy images, and their channels.

    Masked arrays keep their masks.
    """
    channels, random = infer_channels(images, stated), generator(key, 2)
    singles = []
    for index, single in enumerate(_singles(Batch(list(images)), channels)):
        image = np.asarray(single.images)
        noise = random.uniform(-0.5, 0.5, image.shape) if is_integer(image) else 0
        image = (image + noise).astype(jax.dtypes.canonicalize_dtype(float))
        if single.missing is not None:
            image = with_holes(image, single.missing)
        if not np.isfinite(np.ma.filled(image, 0)).all():
            raise ValueError(f"images: image {index} holds NaN or infinity. Mask such pixels.")
        singles.append(image)
    return singles, channels


def pad(images: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Stack `[H, W]` or `[H, W, C]` images of any sizes; return the array and its `sizes`.

    >>> padded, sizes = pad([np.ones((2, 5)), np.ones((3, 4))])
    >>> padded.shape, sizes.tolist()
    ((2, 3, 5), [[2, 5], [3, 4]])
    """
    data = Batch(list(images))
    _refuse_empty(data.images)
    singles = _singles(data, np.shape(images[0])[-1] if np.ndim(images[0]) == 3 else None)
    sizes = np.array([single.images.shape[:2] for single in singles], np.int32)
    padded, _, missing, _ = _assemble(singles, len(singles), tuple(sizes.max(0)), data)
    if missing is not None:
        padded = with_holes(padded, missing)
    return padded, sizes


def batch_length(shape: tuple[int, ...], channels: int | None, images: int | None) -> int:
    """Images in a batch: an even split of `images`, or a number that depends on the shape alone."""
    values = 2**18 if jax.default_backend() == "cpu" else 2**22
    each = max(shape[0], 32) * max(shape[1], 32) * (channels or 1)  # Small images fill whole trees.
    if images is None:
        return max(values // each, 1)
    return ceil_div(images, ceil_div(images, max(8 * values // each, 1)))


def infer_channels(images: Any, stated: int | None) -> int | None:
    """The channels of training images, `[N, H, W(, C)]` or a list; None for no channel axis."""
    if is_list(images):
        _refuse_empty(images)
    shape = (
        (len(images), *np.shape(images[0])) if is_list(images) else as_array(unmasked(images)).shape
    )
    got = f"a list of {shape[1:]}" if is_list(images) else str(shape)
    if len(shape) == 3 and stated in (None, 1):
        return None
    if len(shape) != 4 or stated not in (None, shape[-1]):
        expected = "[N, H, W] or [N, H, W, C]" if stated is None else f"[N, H, W, {stated}]"
        raise ValueError(
            f"images: expected {expected}, or a list of single images, got {got}. "
            "For one image, pass [image]."
        )
    channels = shape[-1]
    if stated is None and looks_like_batch(shape[1:]):
        raise ValueError(
            f"images: expected [N, H, W, C], or a list of single images, got {got}, which looks "
            f"like channels first or a list of batches. If it has {channels} channels, say so "
            f"with Config(channels={channels})."
        )
    return channels


def is_list(images: Any) -> bool:
    return isinstance(images, list | tuple)


def _refuse_empty(images: Sequence[Any]) -> None:
    if not images:
        raise ValueError("images: expected at least one image, got an empty list")


def _singles(data: Batch, channels: int | None) -> list[Batch]:
    """A list's images, checked one by one."""
    _refuse_empty(data.images)
    count = len(data.images)
    if data.sizes is not None:
        raise ValueError("sizes: only for a padded array; images in a list have their own sizes")
    masks = [None] * count if data.missing is None else data.missing
    if len(masks) != count:
        raise ValueError(f"missing: expected a mask or None for {count} images, got {len(masks)}")
    weights = as_weights(data.weights, (count,))
    singles = []
    for index, (image, mask) in enumerate(zip(data.images, masks, strict=True)):
        try:
            single = check(Batch(image, missing=mask), channels)
            if len(grid_shape(single.images.shape, channels)) != 2:
                expected = "[H, W]" if channels is None else f"[H, W, {channels}]"
                raise ValueError(f"expected one image {expected}, got {single.images.shape}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"image {index} of the list: {error}") from None
        weight = 1.0 if weights is None else weights[index] if weights.ndim else weights
        singles.append(single._replace(weights=weight))
    return singles


def _assemble(singles: list[Batch], count: int, shape: tuple[int, ...], data: Batch) -> Batch:
    """Pad images to `shape` and their number to `count`, with images of size zero."""
    traced = any(on_host(x) is None for x in jax.tree.leaves(singles))
    xp: Any = jnp if traced else np

    def stack(arrays: list[Any], shape: tuple[int, ...] = ()) -> Any:
        def widths(x: Any) -> list[tuple[int, int]]:
            return [(0, shape[a] - n if a < len(shape) else 0) for a, n in enumerate(x.shape)]

        arrays = [xp.pad(xp.asarray(x), widths(x)) if shape else xp.asarray(x) for x in arrays]
        return xp.stack(arrays + [xp.zeros_like(arrays[0])] * (count - len(arrays)))

    sizes = [single.images.shape[:2] for single in singles]
    masks = [
        np.zeros(n, bool) if s.missing is None else s.missing
        for s, n in zip(singles, sizes, strict=True)
    ]
    return Batch(
        stack([single.images for single in singles], shape),
        None if sizes == [shape] * count else stack(sizes),
        None if all(single.missing is None for single in singles) else stack(masks, shape),
        None if data.weights is None else stack([single.weights for single in singles]),
    )
