"""The one way in: whatever a user passes as images is checked here, once, and nowhere below."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hipjax._core.compiling import concrete, is_tracer
from hipjax._core.numerics import is_integer
from hipjax.data import pictures, shapes
from hipjax.data.batch import Batch, grid_of
from hipjax.data.masks import with_holes

if TYPE_CHECKING:
    from PIL.Image import Image

type ImageLike = ArrayLike | Image
type ImagesLike = ImageLike | Iterable[Any] | Callable[[], Iterable[Any]]
"""An array `[..., H, W(, C)]`, which may be masked; a Pillow image; a list of single images of any
sizes; or a stream of such arrays or lists."""

type Field = ArrayLike | Sequence[Any] | None
"""`sizes`, `missing` or `weights`: an array, or for a list of images a list."""

type AnyArray = Array | np.ndarray


@dataclasses.dataclass(frozen=True)
class Images:
    """Checked images.

    Attributes:
        parts: one batch for an array, or one for each image of a list.
        channels: None for grey images, which have no channel axis.
        leading: the shape of a result that has one number for each image.
    """

    parts: list[Batch]
    channels: int | None
    leading: tuple[int, ...]

    def __len__(self) -> int:
        return math.prod(self.leading)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Each part's height and width."""
        return [grid_of(part, self.channels)[-2:] for part in self.parts]

    def stacked(self) -> Batch:
        """One batch. A list's images are padded to the largest."""
        if grid_of(self.parts[0], self.channels)[:-2] == self.leading:
            return self.parts[0]
        xp = namespace(self.parts)
        shape, parts = tuple(np.max(self.shapes, 0).tolist()), self.parts

        def stack(arrays: list[AnyArray]) -> AnyArray:
            return xp.stack([padded(xp.asarray(x), shape) for x in arrays])

        masks = [np.zeros((1, 1), bool) if x.missing is None else x.missing for x in parts]
        return Batch(
            stack([part.images for part in parts]),
            None if len(set(self.shapes)) == 1 else np.array(self.shapes, np.int32),
            None if all(part.missing is None for part in parts) else stack(masks),
            None if parts[0].weights is None else xp.stack([part.weights for part in parts]),
        )

    def singles(self) -> list[np.ndarray]:
        """Each image at its true size, on the host, and masked if it has missing pixels."""
        found = []
        for part in (rows(jax.device_get(part), self.channels) for part in self.parts):
            for number, image in enumerate(part.images):
                if part.missing is not None and part.missing[number].any():
                    image = with_holes(image, part.missing[number])
                found.append(
                    image if part.sizes is None else image[*map(slice, part.sizes[number])]
                )
        return found


def prepare(
    images: ImagesLike,
    channels: int | None,
    sizes: Field = None,
    missing: Field = None,
    weights: Field = None,
    *,
    name: str = "images",
    finite: bool = False,
    first: int = 0,
) -> Images:
    """Check images and what is known of them. No pixel goes to or from a device.

    With `finite`, a pixel that counts may not be NaN or infinite, unless it is being traced. The
    error numbers the images from `first`.
    """
    if is_stream(images):
        images = [x for part in batches_in(images) for x in prepare(part, channels).singles()]
    if isinstance(images, Batch):
        if any(field is not None for field in (sizes, missing, weights)):
            raise ValueError(f"{name}: a Batch brings its own sizes, missing and weights")
        images, sizes, missing, weights = images
    if not isinstance(images, list | tuple):
        part = _checked(Batch(images, sizes, missing, weights), channels, name)
        result = Images([part], channels, grid_of(part, channels)[:-2])
    elif not images:
        result = prepare(np.zeros((0, 1, 1, channels or 1)[: 3 + bool(channels)], "f"), channels)
    else:
        parts = _listed(Batch(images, sizes, missing, weights), channels, name)
        result = Images(parts, channels, (len(parts),))
    for number, part in enumerate(result.parts if finite else ()):
        _refuse_non_finite(part, channels, name, first + number if result.leading else None)
    return result


def prepare_training(
    images: ImagesLike,
    stated: int | None = None,
    *fields: Field,
    name: str = "images",
    strict: bool = True,
) -> Images:
    """`prepare` for `[N, H, W(, C)]` or a list, whose channels are `stated` or else evident."""
    if is_stream(images):
        parts = (prepare(x, infer_channels(x, stated, strict)) for x in batches_in(images))
        images = [image for part in parts for image in part.singles()]
    return prepare(images, infer_channels(images, stated, strict), *fields, name=name, finite=True)


def prepare_one(
    image: ImageLike, missing: Field = None, *, channel_axis: bool = False, name: str = "image"
) -> Images:
    """`prepare` for one finite image `[H, W]` or `[H, W, C]`, of any channels."""
    image = _opened(image, None, may_be_colour=True)
    image = as_array(image, name) if isinstance(image, list | tuple) else image
    channels = shapes.channels_of_one(np.shape(image), channel_axis, name)
    return prepare(image, channels, missing=missing, name=name, finite=True)


def is_stream(images: object) -> bool:
    """Whether this is a function that returns an iterator of batches, or an iterable of them."""
    if isinstance(images, list | tuple | str | bytes) or hasattr(images, "__array__"):
        return False
    return callable(images) or isinstance(images, Iterable)


def batches_in(stream: Any) -> Iterator[Batch]:
    """Those that hold any image."""
    parts = (
        x if isinstance(x, Batch) else Batch(x) for x in (stream() if callable(stream) else stream)
    )
    return (x for x in parts if not isinstance(x.images, Sized) or len(x.images))


def infer_channels(images: Any, stated: int | None, strict: bool = True) -> int | None:
    """Those of a batch or a list. Unless `strict`, the last of four axes may have any length."""
    images = images.images if isinstance(images, Batch) else images
    if not isinstance(images, list | tuple):
        shape = np.shape(_real(np.ma.getdata(x) if np.ma.isMA(x := _opened(images)) else x))
    elif all(map(pictures.is_picture, images)) and stated in (None, 1):
        # Grey pictures among colour ones become colour.
        colour = (x for x in map(_opened, images) if np.ndim(x) == 3)
        shape = (len(images), *np.shape(next(colour, np.zeros((1, 1)))))
    else:
        shape = (len(images), *np.shape(_opened(images[0], stated))) if images else (0,)
    if shape[:1] == (0,):
        raise ValueError("images: expected at least one image, got none")
    stated = stated if strict or len(shape) != 4 else shape[-1]
    return shapes.channels_of_batch(shape, stated, isinstance(images, list | tuple))


def as_array(value: ImageLike | Sequence[Any], name: str = "images", for_jax: bool = True) -> Any:
    """Real numbers with no mask; `for_jax`, only ones that JAX would not wrap."""
    listed = [
        _opened(x, may_be_colour=True)
        for x in (value if isinstance(value, list | tuple) else [value])
    ]
    if any(map(np.ma.is_masked, listed)):
        raise ValueError(f"{name}: this function cannot leave out masked pixels. Fill them first.")
    if len(sizes := set(map(np.shape, listed))) > 1:
        raise ValueError(f"{name}: this function needs one size, got {sorted(sizes)[:3]}")
    whole = namespace(listed).asarray(listed) if isinstance(value, list | tuple) else listed[0]
    return _real(whole, name, for_jax)


def pad(images: Sequence[ImageLike]) -> tuple[np.ndarray, np.ndarray]:
    """Stack `[H, W]` or `[H, W, C]` images of any sizes; return the array and its `sizes`.

    >>> padded, sizes = pad([np.ones((2, 5)), np.ones((3, 4))])
    >>> padded.shape, sizes.tolist()
    ((2, 3, 5), [[2, 5], [3, 4]])
    """
    prepared = prepare(images := list(images), infer_channels(images, None, strict=False))
    pixels, _, missing, _ = prepared.stacked()
    return pixels if missing is None else with_holes(pixels, missing), np.array(
        prepared.shapes, np.int32
    )


def padded(x: AnyArray, shape: Sequence[int]) -> Any:
    """`x` with zeros after its first axes, up to these lengths."""
    widths = [(0, new - old) for new, old in zip(shape, x.shape, strict=False)]
    return namespace(x).pad(x, widths + [(0, 0)] * (x.ndim - len(shape)))


def rows(part: Batch, channels: int | None) -> Batch:
    """A checked batch with one leading axis on every field, and on the host if that is free."""
    xp, (*leading, height, width) = namespace(part), grid_of(part, channels)
    tails = part.images.shape[len(leading) :], (2,), (height, width), ()

    def flat(x: AnyArray, tail: tuple[int, ...]) -> AnyArray:
        x = x if x.shape == (*leading, *tail) else xp.broadcast_to(x, (*leading, *tail))
        return xp.asarray(x).reshape(math.prod(leading), *tail)

    return Batch(*(None if x is None else flat(x, n) for x, n in zip(part, tails, strict=True)))


def namespace(tree: object) -> Any:
    """NumPy, which compiles nothing, unless an array is being traced or lies on an accelerator."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, Array))
    return jnp if any(is_tracer(x) or not _in_host_memory(x) for x in arrays) else np


def as_sizes(sizes: Field, grid: tuple[int, ...]) -> Any:
    if sizes is None:
        return None
    sizes = _as_field("sizes", sizes, (*grid[:-2], 2), least_rank=1)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"sizes: expected integers, got {sizes.dtype}")
    if (known := concrete(sizes)) is not None:
        wrong = known[((known < 0) | (known > grid[-2:])).any(-1)]
        if wrong.size:
            raise ValueError(f"sizes: expected (0, 0) to {grid[-2:]}, got {wrong[0].tolist()}")
    return sizes


def _in_host_memory(x: Array) -> bool:
    return x.is_fully_addressable and next(iter(x.devices())).platform == "cpu"


def _opened(image: Any, channels: int | None = None, may_be_colour: bool = False) -> Any:
    """A Pillow image's pixels, in these channels if they can be had without loss."""
    if not pictures.is_picture(image):
        return image
    pixels = np.ma.atleast_3d(pictures.pixels_of(image))
    if channels in (None, 1) and not (may_be_colour and image.mode == "RGB"):
        pixels = pixels[..., :1] if pictures.is_grey(pixels) else pixels
    if (channels, pixels.shape[-1]) == (3, 1):
        pixels = pixels.repeat(3, -1)
    pixels = pixels[..., 0] if channels is None and pixels.shape[-1] == 1 else pixels
    return pixels if np.ma.is_masked(pixels) else pixels.data


def _real(value: Any, name: str = "images", for_jax: bool = True) -> AnyArray:
    array = value if isinstance(value, Array) else np.asarray(value)
    if not (is_integer(array) or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(
            f"{name}: expected an array of real numbers, got {type(value).__name__} "
            f"of dtype {array.dtype}"
        )
    if isinstance(array, Array):
        return array
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if for_jax and is_integer(array) and narrow != array.dtype and array.size:
        low, high = array.min(), array.max()
        if low < np.iinfo(narrow).min or high > np.iinfo(narrow).max:
            raise ValueError(
                f"{name}: integers from {low} to {high} do not fit in {narrow}. "
                "Convert them to floats, or turn on jax_enable_x64."
            )
    return array


def _checked(batch: Batch, channels: int | None, name: str) -> Batch:
    given = _opened(batch.images, channels)
    images = _real(given.data if np.ma.isMA(given) else given, name)
    grid = shapes.grid_shape(images.shape, channels, name)
    missing = None if batch.missing is None else _as_missing(batch.missing, images.shape, grid)
    if np.ma.is_masked(given):
        masked = _as_missing(given.mask, images.shape, grid)
        missing = (
            masked if missing is None else namespace(missing).broadcast_to(missing, grid) | masked
        )
    return Batch(
        images, as_sizes(batch.sizes, grid), missing, _as_weights(batch.weights, grid[:-2])
    )


def _listed(data: Batch, channels: int | None, name: str) -> list[Batch]:
    count = len(data.images)
    masks = [None] * count if data.missing is None else data.missing
    if getattr(masks, "ndim", None) == 2:
        masks = [masks] * count
    if len(masks) != count:
        raise ValueError(f"missing: expected a mask or None for {count} images, got {len(masks)}")
    weights, parts = _as_weights(data.weights, (count,)), []
    for index, (image, mask) in enumerate(zip(data.images, masks, strict=True)):
        try:
            part = _checked(Batch(image, missing=mask), channels, name)
            shapes.one_image(part.images.shape, channels, name)
        except (TypeError, ValueError) as error:
            raise type(error)(f"image {index} of the list: {error}") from None
        parts.append(part._replace(weights=weights[index] if np.ndim(weights) else weights))
    if data.sizes is None:
        return parts
    if len({part.images.shape for part in parts}) > 1:
        raise ValueError("sizes: only for padded images; those of this list have their own sizes")
    whole = Images(parts, channels, (count,)).stacked()
    return [whole._replace(sizes=as_sizes(data.sizes, grid_of(whole, channels)))]


def _refuse_non_finite(part: Batch, channels: int | None, name: str, first: int | None) -> None:
    images = part.images
    if is_integer(images) or any(map(is_tracer, part)) or not images.size:
        return
    with jax.ensure_compile_time_eval():
        xp, largest = namespace(images), np.finfo(jax.dtypes.canonicalize_dtype(float)).max
        if all(abs(float(end(xp.asarray(images)))) <= float(largest) for end in (xp.min, xp.max)):
            return
    singles = Images([part], channels, ()).singles()
    weights = rows(jax.device_get(part), channels).weights
    for number, image in enumerate(singles):
        counts = weights is None or weights[number]
        if counts and not (abs(np.ma.compressed(image).astype(float)) <= largest).all():
            if name in ("patches", "background"):
                raise ValueError(f"{name}: patch {(first or 0) + number} holds NaN or infinity")
            which = "it" if first is None else f"image {first + number}"
            raise ValueError(
                f"{name}: {which} holds NaN or infinity. Mark such pixels with `missing=`."
            )


def _as_weights(weights: Field, leading: tuple[int, ...]) -> Any:
    if weights is None:
        return None
    weights = _as_field("weights", weights, leading, least_rank=0)
    if (known := concrete(weights)) is None:
        return weights
    if (wrong := known[~(np.isfinite(known) & (known >= 0))]).size:
        raise ValueError(f"weights: expected finite numbers, none negative, got {wrong[0]}")
    return known.astype(float)


def _as_missing(missing: Field, shape: tuple[int, ...], grid: tuple[int, ...]) -> AnyArray:
    by_channel = shape != grid and np.shape(missing) == shape  # type: ignore[arg-type]
    mask = _as_field("missing", missing, shape if by_channel else grid, least_rank=2)
    if mask.dtype != bool:
        raise TypeError(f"missing: expected booleans, true at no-data pixels, got {mask.dtype}")
    return namespace(mask).asarray(mask).any(-1) if by_channel else mask


def _as_field(name: str, value: Field, shape: tuple[int, ...], least_rank: int) -> AnyArray:
    """`value` as an array of `shape`, less any leading axes over which it is shared."""
    array = value if isinstance(value, Array) else namespace(value).asarray(value)
    if (
        not least_rank <= array.ndim <= len(shape)
        or array.shape != shape[len(shape) - array.ndim :]
    ):
        raise ValueError(f"{name}: expected shape {shape} to match the images, got {array.shape}")
    return array
