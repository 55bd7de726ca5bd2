"""How probable given images are under a model, where, and under which labels."""

from typing import Any

import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial

from hipjax._core.compiling import is_traced
from hipjax._core.numerics import is_integer
from hipjax.data import buckets, engine
from hipjax.data.batch import grid_of
from hipjax.data.inputs import Field, Images, ImagesLike, prepare
from hipjax.hip import inference
from hipjax.hip.analysis import halo_of
from hipjax.hip.model import Model, check_model


def log_prob(
    model: Model,
    images: ImagesLike,
    *,
    sizes: Field = None,
    missing: Field = None,
    mesh: Mesh | None = None,
) -> Array:
    """The exact, normalised log-density of each image, in nats and in the images' own units.

    Args:
        model: from `fit`, `init` or `load`.
        images: `[..., H, W]`, `[..., H, W, C]` for a model with channels, or a list of single
            images of any sizes. An integer is read at the centre of its interval. A large image is
            read in tiles, so it may be memory-mapped.
        sizes: `[..., 2]`, the true heights and widths of padded images. The result is exact.
        missing: booleans `[..., H, W]`, true at no-data pixels. Sites that depend on one drop out,
            which approximates the density of the rest.
        mesh: from `jax.make_mesh`. The images are shared among this host's devices in it.

    Returns:
        `[...]`.
    """
    return _apply(inference.log_prob, model, _prepared(model, images, sizes, missing), mesh=mesh)


def bits_per_dim(
    key: Array,
    model: Model,
    images: ImagesLike,
    *,
    sizes: Field = None,
    missing: Field = None,
    mesh: Mesh | None = None,
) -> Array:
    """Bits for each value of integer images, `[...]`: in expectation, a bound on the code length.

    The images are dequantised with `key`. The other arguments are those of `log_prob`.
    """
    prepared = _prepared(model, images, sizes, missing)
    if floats := [
        x.images.dtype
        for x in prepared.parts
        if 0 not in prepared.leading and not is_integer(x.images)
    ]:
        raise TypeError(
            f"images: bits_per_dim expected integers, got {floats[0]}. "
            "Use log_prob for continuous values."
        )
    return bits_of(key, model, prepared, mesh)


def posterior(
    model: Model,
    images: ImagesLike,
    *,
    sizes: Field = None,
    missing: Field = None,
    mesh: Mesh | None = None,
) -> tuple[Array, ...]:
    """Pr(label | image), `[..., h, w, labels]` for each level, finest first; zero in padding.

    For a list of mixed sizes, this and the other maps give a list with each image's result.
    """
    return _maps(inference.posterior, model, _prepared(model, images, sizes, missing), mesh)


def most_probable_labels(
    model: Model,
    images: ImagesLike,
    *,
    sizes: Field = None,
    missing: Field = None,
    mesh: Mesh | None = None,
) -> tuple[Array, ...]:
    """The jointly most probable labels, `[..., h, w]` a level, finest first; -1 in padding."""
    return _maps(
        inference.most_probable_labels, model, _prepared(model, images, sizes, missing), mesh
    )


def site_log_prob(
    model: Model,
    images: ImagesLike,
    *,
    sizes: Field = None,
    missing: Field = None,
    mesh: Mesh | None = None,
) -> tuple[Array, ...]:
    """`log_prob` site by site: `[..., h, w]` for each level, finest first, that add up to it.

    A finest site holds the log-density of its details. A coarser one holds what its details, and
    tying its children together, add to that. The last level includes the coarsest image.
    """
    return _maps(inference.site_log_prob, model, _prepared(model, images, sizes, missing), mesh)


def pixel_log_prob(
    model: Model,
    images: ImagesLike,
    *,
    sizes: Field = None,
    missing: Field = None,
    mesh: Mesh | None = None,
    out: np.ndarray | None = None,
) -> Any:
    """A map `[..., H, W]` that adds up to `log_prob`: each site's term, shared among its pixels.

    With `out`, such as a memory-mapped array of floats, the map is written there and returned.
    Images of over 16 megapixels get a new NumPy array by default.
    """
    prepared = _prepared(model, images, sizes, missing)
    if out is None:
        is_huge = np.prod(prepared.shapes, 1).max() > buckets.LARGEST
        return _apply(inference.pixel_log_prob, model, prepared, mesh=mesh, as_numpy=is_huge)
    grid, pixels = grid_of(whole := prepared.stacked(), prepared.channels), whole.images
    if not isinstance(out, np.ndarray) or out.shape != grid or out.dtype.kind != "f":
        raise ValueError(f"out: expected NumPy floats of shape {grid}, got {np.shape(out)}")
    if is_traced(model, whole):
        raise ValueError("out: it cannot be written under a JAX transformation")
    if isinstance(pixels, np.ndarray) and np.may_share_memory(out, pixels):
        raise ValueError("out: it overlaps the images, which would be overwritten")
    flat, prepared = out.reshape(-1, *grid[-2:]), Images([whole], prepared.channels, grid[:-2])
    _apply(inference.pixel_log_prob, model, prepared, mesh=mesh, as_numpy=True, out=flat)
    if not np.may_share_memory(flat, out):
        out[...] = flat.reshape(grid)
    return out


def bits_of(key: Array, model: Model, images: Images, mesh: Mesh | None = None) -> Array:
    """`bits_per_dim`. For floats, it is their density in the same unit."""
    return _apply(
        inference.with_values, model, images, key=key, mesh=mesh, finish=Partial(inference.bits)
    )


def _prepared(model: Model, images: ImagesLike, *fields: Field) -> Images:
    check_model(model)
    return prepare(images, model.config.channels, *fields)


def _apply(function: engine.Pure, model: Model, images: Images, **options: Any) -> Any:
    return engine.apply(function, model, images, halo_of(model.config), **options)


def _maps(function: engine.Pure, model: Model, images: Images, mesh: Mesh | None) -> Any:
    """A map for each level; for a list of mixed sizes, those of each image."""
    levels = _apply(function, model, images, mesh=mesh)
    return list(zip(*levels, strict=True)) if isinstance(levels[0], list) else levels
