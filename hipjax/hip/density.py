"""Questions to a model about given images: how probable they are, where, and under which labels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from hipjax import chunks, devices
from hipjax.batch import Batch, check, flatten, is_integer
from hipjax.canvases import Canvases
from hipjax.collate import is_list, per_image
from hipjax.hip import questions, tiling
from hipjax.hip.model import Model, check_model, promoted
from hipjax.noise import dequantised

Images: TypeAlias = ArrayLike | Sequence[Any]


def log_prob(
    model: Model,
    images: Images,
    *,
    sizes: Any = None,
    missing: Any = None,
    mesh: Mesh | None = None,
) -> Array:
    """The exact, normalised log-density of each image, in nats and in the images' own units.

    Args:
        model: from `fit`, `init` or `load`.
        images: `[..., H, W]`, `[..., H, W, C]` for a model with channels, or a list of single
            images of any sizes. An integer is read at the centre of its interval. A NumPy image
            of over 16 megapixels, which may be memory-mapped, is read in tiles.
        sizes: `[..., 2]`, the true heights and widths of padded images. The result is exact.
        missing: booleans `[..., H, W]`, true at no-data pixels. Sites that depend on one drop out,
            which approximates the density of the rest.
        mesh: from `jax.make_mesh`. The images are shared among this host's devices in it.

    Returns:
        `[...]`.
    """
    data = Batch(images, sizes, missing)
    if tiling.has_huge(model, images):
        return tiling.totals(model, data, None, mesh)[0]
    return per_image(
        functools.partial(_ask, questions.log_prob, mesh, model), data, model.config.channels
    )


def bits_per_dim(
    key: Array,
    model: Model,
    images: Images,
    *,
    sizes: Any = None,
    missing: Any = None,
    mesh: Mesh | None = None,
) -> Array:
    """Bits for each value of integer images, `[...]`: in expectation, a bound on the code length.

    The images are dequantised with `key`. The other arguments are those of `log_prob`.
    """
    listed: Any = images if is_list(images) else [images]
    for image in listed:
        if not is_integer(image := image if hasattr(image, "dtype") else np.asarray(image)):
            raise TypeError(
                f"images: bits_per_dim expected integers, got {image.dtype}. "
                "Use log_prob for continuous values."
            )
    return bits_of(key, model, Batch(images, sizes, missing), mesh)


def posterior(
    model: Model,
    images: ArrayLike,
    *,
    sizes: Any = None,
    missing: Any = None,
    mesh: Mesh | None = None,
) -> tuple[Array, ...]:
    """Pr(label | image), `[..., h, w, labels]` for each level, finest first; zero in padding."""
    return _maps(questions.posterior, model, Batch(images, sizes, missing), mesh)


def most_probable_labels(
    model: Model,
    images: ArrayLike,
    *,
    sizes: Any = None,
    missing: Any = None,
    mesh: Mesh | None = None,
) -> tuple[Array, ...]:
    """The jointly most probable labels, `[..., h, w]` a level, finest first; -1 in padding."""
    return _maps(questions.most_probable_labels, model, Batch(images, sizes, missing), mesh)


def site_log_prob(
    model: Model,
    images: ArrayLike,
    *,
    sizes: Any = None,
    missing: Any = None,
    mesh: Mesh | None = None,
) -> tuple[Array, ...]:
    """`log_prob` site by site: `[..., h, w]` for each level, finest first, that add up to it.

    A finest site holds the log-density of its details. A coarser one holds what its details, and
    tying its children together, add to that. The last level includes the coarsest image.
    """
    return _maps(questions.site_log_prob, model, Batch(images, sizes, missing), mesh)


def pixel_log_prob(
    model: Model,
    images: ArrayLike,
    *,
    sizes: Any = None,
    missing: Any = None,
    mesh: Mesh | None = None,
    out: np.ndarray | None = None,
) -> Any:
    """A map `[..., H, W]` that adds up to `log_prob`: each site's term, shared among its pixels.

    With `out`, such as a memory-mapped array of floats, NumPy images are read in tiles and the map
    is written there and returned. Images of over 16 megapixels get a new NumPy array by default.
    """
    data = Batch(images, sizes, missing)
    if out is None and (is_list(images) or not tiling.has_huge(model, images)):
        return _maps(questions.pixel_log_prob, model, data, mesh)
    return tiling.pixel_log_prob(model, data, mesh, out)


def bits_of(
    key: Array,
    model: Model,
    data: Batch,
    mesh: Mesh | None = None,
    canvases: Canvases | None = None,
) -> Array:
    """`bits_per_dim`. For floats, it is their density in the same unit."""
    if tiling.has_huge(model, data.images):
        nats, values = tiling.totals(model, data, key, mesh)
        return -nats / (math.log(2) * values)

    def bits(batch: Batch) -> Array:
        return _ask(questions.bits, mesh, model, dequantised(key, batch, model.config.channels))

    return per_image(bits, data, model.config.channels, canvases)


def with_values(model: Model, batch: Batch) -> tuple[Array, Array]:
    """`log_prob` of a checked batch, and how many values of each image it covers."""
    return _ask(questions.with_values, None, model, batch)


def _maps(
    question: Callable[[Model, Batch], Any], model: Model, data: Batch, mesh: Mesh | None
) -> Any:
    check_model(model)
    if is_list(data.images) and len({np.shape(image) for image in data.images}) > 1:
        raise ValueError("images: maps need one shape. Stack mixed sizes with hipjax.pad.")
    return _ask(question, mesh, model, check(data, model.config.channels))


def _ask(
    question: Callable[[Any, Batch], Any], mesh: Mesh | None, model: Model, batch: Batch
) -> Any:
    devices.check_mesh(mesh)
    return _compiled(question, mesh, model, batch)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(
    question: Callable[[Model, Batch], Any], mesh: Mesh | None, model: Model, batch: Batch
) -> Any:
    """Put a question about flattened batches to a batch with any leading axes."""

    def run(model: Model, batch: Batch) -> Any:
        flat, leading = flatten(batch, model.config.channels)
        folding = chunks.folding_vmap(question, scalar=question is questions.log_prob)
        answer = devices.split(mesh, folding)(promoted(model, flat.images.dtype), flat)
        return jax.tree.map(lambda x: x[: len(flat.images)].reshape(leading + x.shape[1:]), answer)

    return devices.within(mesh, run)(model, batch)
