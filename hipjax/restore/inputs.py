"""What restoration is given, and how its results are handed back.

Outside `jit` an image is padded with zeros to one of a few shapes, and keeps its true `size`.
Every step gives what it would without that padding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hipjax._core.compiling import concrete, program
from hipjax.data import engine, pictures
from hipjax.data.buckets import rounded
from hipjax.data.inputs import Field, ImageLike, Images, namespace, prepare_one
from hipjax.data.masks import with_holes
from hipjax.data.noise import in_corners
from hipjax.restore.operators import Size, cropped, filled

MOST_CHANNELS = 4096

type Draw = Callable[..., Array]


class Opened(NamedTuple):
    """Checked images.

    Attributes:
        planes: floats `[..., H, W, C]`, with zeros in the holes.
        missing: `[..., H, W]`, or None.
        size: the true height and width.
        given: as they were before any padding.
        is_masked: whether the holes came with the image, and so go with the result.
    """

    planes: Array
    missing: Array | None
    size: Size
    given: Images
    is_masked: bool = False

    @property
    def filled(self) -> Array:
        """One image's `planes`, smoothly filled in the holes."""
        return self.planes if self.missing is None else fill(self.planes, self.missing, self.size)

    def result(self, planes: Array, factor: int = 1, corner: Size = (0, 0)) -> Any:
        """A result that is `factor` times as large, in the form of the image."""
        window = (slice(x, x + factor * n) for x, n in zip(corner, self.size, strict=True))
        found = namespace(planes).asarray(planes)[
            *window, slice(None) if self.given.channels else 0
        ]
        if not self.is_masked:
            return jax.device_put(found)
        holes = np.asarray(self.given.parts[0].missing)
        return with_holes(np.array(found), holes.repeat(factor, 0).repeat(factor, 1))


def opened(image: ImageLike, missing: Field, channel_axis: bool, name: str = "image") -> Opened:
    found = of_images(prepare_one(image, missing, channel_axis=channel_axis, name=name), name)
    is_masked = np.ma.is_masked(image) or (pictures.is_picture(image) and missing is None)
    return found._replace(is_masked=is_masked and found.missing is not None)


def of_images(images: Images, name: str) -> Opened:
    if (images.channels or 1) > MOST_CHANNELS:
        raise ValueError(
            f"{name}: expected at most {MOST_CHANNELS} channels, got {images.channels}"
        )
    masks = [part.missing for part in images.parts]
    if all(x is not None and concrete(namespace(x).all(x)) for x in masks):
        raise ValueError("missing: it is true everywhere, so there is nothing to go on")
    pixels, _, missing, _ = engine.one_padded(images, lambda *size: list(map(rounded, size)))
    pixels = pixels if images.channels else pixels[..., None]
    pixels = (
        pixels
        if missing is None
        else namespace((pixels, missing)).where(missing[..., None], 0, pixels)
    )
    return Opened(jax.device_put(pixels), jax.device_put(missing), images.shapes[0], images)


def as_sigma(sigma: ArrayLike, like: Array) -> Array:
    known = concrete(sigma)
    if np.ndim(sigma) or (known is not None and not 0 <= known < np.inf):
        raise ValueError(f"sigma: expected one finite number, at least 0, got {sigma}")
    return jnp.asarray(sigma, like.dtype)


@program(0)
def random_like(draw: Draw, key: Array, like: Array, size: Size | None) -> Array:
    """What `draw` gives for `[..., H, W, C]` at its true size; None if it has no padding."""
    if size is None:
        return draw(key, like.shape, like.dtype)
    true = jnp.array([*like.shape[:-3], *size, like.shape[-1]], jnp.int32)
    (drawn,) = in_corners(draw, key, 1, [like.shape], [true], like.dtype)
    return cropped(drawn.reshape(like.shape), size)


@program()
def fill(planes: Array, missing: Array, size: Size) -> Array:
    return filled(planes, cropped((~missing[..., None]).astype(planes.dtype), size), size)
