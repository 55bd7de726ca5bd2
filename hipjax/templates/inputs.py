"""Patches and nulls as training takes them."""

import dataclasses

import jax
import numpy as np
from jax.typing import ArrayLike

from hipjax._core.compiling import concrete, is_traced
from hipjax._core.numerics import to_float
from hipjax.data.buckets import rounded
from hipjax.data.inputs import AnyArray, Field, Images, ImagesLike, namespace, padded, prepare
from hipjax.data.tiling import float_type
from hipjax.templates import nulls
from hipjax.templates.mixture import Mixture

type Background = ImagesLike | str | None


def checked(
    patches: ImagesLike, name: str = "patches", weights: Field = None, finite: bool = False
) -> Images:
    """Grey patches of one size, with no holes."""
    found = prepare(patches, None, weights=weights, name=name, finite=finite)
    if any(part.missing is not None for part in found.parts):
        raise ValueError(f"{name}: a correlation cannot leave out masked pixels. Fill them first.")
    if len(sizes := set(found.shapes)) > 1:
        raise ValueError(f"{name}: this function needs one size, got {sorted(sizes)[:3]}")
    return found


def as_patches(
    patches: ImagesLike, name: str = "patches", shape: tuple[int, ...] | None = None
) -> AnyArray:
    """Finite `[N, H, W]`, of a given `shape` if there is one."""
    return _stacked(checked(patches, name, finite=True), name, shape)[0]


def with_weights(patches: ImagesLike, weights: Field) -> tuple[AnyArray, AnyArray]:
    """`as_patches`. Outside `jit`, patches of weight zero make up a round number."""
    pixels, own = _stacked(checked(patches, "patches", weights, finite=True), "patches", None)
    own = namespace(own).broadcast_to(np.float32(1) if own is None else own, pixels.shape[:1])
    if (known := concrete(own)) is not None and not known.any():
        raise ValueError("weights: all are zero")
    if is_traced(pixels, own):
        return pixels, own
    pixels = pixels.astype(float_type(pixels))
    return jax.device_put(tuple(padded(x, [rounded(len(x))]) for x in (pixels, own)))


def as_background(background: Background, shape: tuple[int, ...]) -> AnyArray | None:
    """Null patches, or None for white noise."""
    if background is None:
        return nulls.scale_free(*shape)
    if not isinstance(background, str):
        return as_patches(background, "background", shape)
    if background != "white":
        raise ValueError(f"background: expected patches, 'white' or None, got {background!r}")
    return None


def null_of(mix: Mixture, background: Background) -> tuple[AnyArray | None, ArrayLike]:
    """`as_background`, by default the mixture's own; and false if white noise stands in for it."""
    own = mix.background if background is None else background
    share = np.True_ if own is not None else (mix.inflation != 1).any()
    return as_background(own, mix.design.patch), share


def recorded(mix: Mixture, background: Background) -> Mixture:
    """The mixture, holding its null patches if they are a user's."""
    if background is None or isinstance(background, str):
        return dataclasses.replace(mix, background=None)
    return dataclasses.replace(mix, background=to_float(as_patches(background, "background")))


def _stacked(
    found: Images, name: str, shape: tuple[int, ...] | None
) -> tuple[AnyArray, AnyArray | None]:
    pixels, _, _, weights = found.stacked()
    if pixels.ndim != 3 or shape not in (None, pixels.shape[1:]) or 0 in pixels.shape[:1]:
        height, width = shape or "HW"
        raise ValueError(f"{name}: expected grey [N, {height}, {width}], got {pixels.shape}")
    return pixels, weights
