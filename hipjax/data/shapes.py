"""Which shapes are images, and the errors for those that are more likely mistakes."""

from collections.abc import Sequence

import chex
import numpy as np

PICTURE_SIDE = 16
"""An array whose two axes before a last one of 3 or 4 are this long looks like a colour picture."""

MANY_CHANNELS = 16


def grid_shape(
    shape: tuple[int, ...], channels: int | None, name: str = "images"
) -> tuple[int, ...]:
    """The `[..., H, W]` part of the images' shape."""
    if channels is not None and (len(shape) < 3 or shape[-1] != channels):
        raise ValueError(f"{name}: expected shape [..., H, W, {channels}], got {shape}")
    if channels is None and len(shape) < 2:
        raise ValueError(f"{name}: expected shape [..., H, W], got {shape}")
    if channels is None and looks_like_colour(shape):
        raise ValueError(
            f"{name}: expected grey images [..., H, W], got {shape}, which looks like one colour "
            f"image [H, W, {shape[-1]}]. Convert it to grey, or where colour is taken, pass a list."
        )
    grid = shape if channels is None else shape[:-1]
    if 0 in grid[-2:]:
        raise ValueError(f"{name}: expected at least one pixel, got shape {shape}")
    return grid


def one_image(shape: tuple[int, ...], channels: int | None, name: str = "image") -> None:
    if len(grid_shape(shape, channels, name)) != 2:
        expected = "[H, W]" if channels is None else f"[H, W, {channels}]"
        raise ValueError(f"{name}: expected one image {expected}, got {shape}, which is a batch")


def one_batch(grid: tuple[int, ...], channels: int | None, name: str = "images") -> None:
    if len(grid) != 3:
        expected, got = (
            ("[N, H, W]", grid)
            if channels is None
            else (f"[N, H, W, {channels}]", (*grid, channels))
        )
        raise ValueError(f"{name}: expected a batch {expected}, got {got}")


def channels_of_one(shape: tuple[int, ...], channel_axis: bool, name: str = "image") -> int | None:
    """Those of one image `[H, W]` or `[H, W, C]`, where no model says how many there are."""
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"{name}: expected one image [H, W] or [H, W, C], got shape {shape}")
    if len(shape) == 3 and not channel_axis and looks_like_batch(shape):
        raise ValueError(
            f"{name}: expected one image [H, W] or [H, W, C], got {shape}, which looks like a "
            "batch or has its channels first. Map over a batch with jax.vmap, or if the last axis "
            "does hold channels, pass channel_axis=True."
        )
    return shape[2] if len(shape) == 3 else None


def channels_of_batch(shape: tuple[int, ...], stated: int | None, is_list: bool) -> int | None:
    """Those of training images `[N, H, W]` or `[N, H, W, C]`."""
    got = f"a list of {shape[1:]}" if is_list else str(shape)
    if len(shape) == 3 and stated in (None, 1):
        return None
    if len(shape) != 4 or stated not in (None, shape[-1]):
        expected = "[N, H, W] or [N, H, W, C]" if stated is None else f"[N, H, W, {stated}]"
        raise ValueError(
            f"images: expected {expected}, or a list of single images, got {got}. "
            "For one image, pass [image]."
        )
    if stated is None and looks_like_batch(shape[1:]):
        raise ValueError(
            f"images: expected [N, H, W, C], or a list of single images, got {got}, which looks "
            f"like channels first or a list of batches. If it has {shape[-1]} channels, say so "
            f"with Config(channels={shape[-1]})."
        )
    return shape[-1]


def looks_like_colour(shape: tuple[int, ...]) -> bool:
    # The last axis comes first, since a batch's length may be symbolic.
    if len(shape) < 3 or not (shape[-1] in (3, 4) or (shape[-1] == 1 and len(shape) > 3)):
        return False
    return all(isinstance(n, int) and n >= PICTURE_SIDE for n in shape[-3:-1])


def looks_like_batch(shape: tuple[int, ...]) -> bool:
    """Whether `[H, W, C]` may well be a batch of grey images, or have its channels first."""
    height, width, channels = shape
    if channels < MANY_CHANNELS:
        return channels > 4 * height
    return channels == width or channels > 2 * height


def check_shape(name: str, array: chex.Array, shape: tuple[int | None, ...]) -> None:
    """None stands for any length."""
    message = f"{name}: expected shape {shape}, got {array.shape}"
    chex.assert_shape(
        array,
        shape,
        custom_message=message,
        include_default_message=False,
        exception_type=ValueError,
    )


def check_counts(**counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, int | np.integer) or value < 1:
            raise ValueError(f"{name}: expected a positive integer, got {value!r}")


def count_of(shape: int | Sequence[int], each: tuple[int, ...]) -> tuple[int, ...]:
    """The leading axes of a sample, given a count or the whole shape of the result."""
    if isinstance(shape, int | np.integer):
        return (int(shape),)
    if (shape := tuple(shape))[len(shape) - len(each) :] != each:
        raise ValueError(f"count: expected a number, or a shape that ends in {each}, got {shape}")
    return shape[: len(shape) - len(each)]


def check_type(name: str, value: object, kind: type, known_as: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name}: expected a {known_as}, got {type(value).__name__}")
