"""Questions to a model about given images: how probable they are, where, and under which labels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hipjax import chunks
from hipjax.batch import Batch, check, flatten, is_integer, observed
from hipjax.collate import is_list, per_image
from hipjax.hip import likelihood
from hipjax.hip.analysis import Analysis, analyse
from hipjax.hip.forest import Sites, map_trees
from hipjax.hip.model import Model, check_model, promoted, tables
from hipjax.noise import dequantised
from hipjax.numerics import ceil_div, divide, pad_to
from hipjax.tree import layout, recursions

Images: TypeAlias = ArrayLike | Sequence[Any]


def log_prob(model: Model, images: Images, *, sizes: Any = None, missing: Any = None) -> Array:
    """The exact, normalised log-density of each image, in nats and in the images' own units.

    Args:
        model: from `fit`, `init` or `load`.
        images: `[..., H, W]`, `[..., H, W, C]` for a model with channels, or a list of single
            images of any sizes. An integer is read at the centre of its interval.
        sizes: `[..., 2]`, the true heights and widths of padded images. The result is exact.
        missing: booleans `[..., H, W]`, true at no-data pixels. Sites that depend on one drop out,
            which approximates the density of the rest.

    Returns:
        `[...]`.
    """
    return _per_image(
        functools.partial(_ask, _log_prob, model), model, Batch(images, sizes, missing)
    )


def bits_per_dim(
    key: Array, model: Model, images: Images, *, sizes: Any = None, missing: Any = None
) -> Array:
    """Bits for each value of integer images, `[...]`: in expectation, a bound on the code length.

    The images are dequantised with `key`. The other arguments are those of `log_prob`.
    """

    def bits(batch: Batch) -> Array:
        if not is_integer(batch.images):
            raise TypeError(
                f"images: bits_per_dim expected integers, got {batch.images.dtype}. "
                "Use log_prob for continuous values."
            )
        return bits_of(key, model, batch)

    return _per_image(bits, model, Batch(images, sizes, missing))


def posterior(
    model: Model, images: ArrayLike, *, sizes: Any = None, missing: Any = None
) -> tuple[Array, ...]:
    """Pr(label | image), `[..., h, w, labels]` for each level, finest first; zero in padding."""
    return _maps(_posterior, model, Batch(images, sizes, missing))


def most_probable_labels(
    model: Model, images: ArrayLike, *, sizes: Any = None, missing: Any = None
) -> tuple[Array, ...]:
    """The jointly most probable labels, `[..., h, w]` a level, finest first; -1 in padding."""
    return _maps(_most_probable_labels, model, Batch(images, sizes, missing))


def site_log_prob(
    model: Model, images: ArrayLike, *, sizes: Any = None, missing: Any = None
) -> tuple[Array, ...]:
    """`log_prob` site by site: `[..., h, w]` for each level, finest first, that add up to it.

    A finest site holds the log-density of its details. A coarser one holds what its details, and
    tying its children together, add to that. The last level includes the coarsest image.
    """
    return _maps(_site_log_prob, model, Batch(images, sizes, missing))


def pixel_log_prob(
    model: Model, images: ArrayLike, *, sizes: Any = None, missing: Any = None
) -> Array:
    """A map `[..., H, W]` that adds up to `log_prob`: each site's term, shared among its pixels."""
    return _maps(_pixel_log_prob, model, Batch(images, sizes, missing))


def bits_of(key: Array, model: Model, batch: Batch) -> Array:
    """`bits_per_dim` of a checked batch. For floats, it is their density in the same unit."""
    return _ask(_bits, model, dequantised(key, batch, model.config.channels))


def with_values(model: Model, batch: Batch) -> tuple[Array, Array]:
    """`log_prob` of a checked batch, and how many values of each image it covers."""
    return _ask(_with_values, model, batch)


def _per_image(question: Callable[[Batch], Array], model: Model, data: Batch) -> Array:
    check_model(model)
    return per_image(question, data, model.config.channels)


def _maps(question: Callable[[Model, Batch], Any], model: Model, data: Batch) -> Any:
    check_model(model)
    if is_list(data.images) and len({np.shape(image) for image in data.images}) > 1:
        raise ValueError("images: maps need one shape. Stack mixed sizes with hipjax.pad.")
    return _ask(question, model, check(data, model.config.channels))


@functools.partial(jax.jit, static_argnums=0)
def _ask(question: Callable[[Model, Batch], Any], model: Model, batch: Batch) -> Any:
    """Put a question about flattened batches to a batch with any leading axes."""
    flat, leading = flatten(batch, model.config.channels)
    folding = chunks.folding_vmap(question, scalar=question is _log_prob)
    answer = folding(promoted(model, flat.images.dtype), flat)
    return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]) if leading else x[0], answer)


def _over_trees(
    recursion: Callable[[list[Array], Array, list[Sites]], Any], model: Model, analysis: Analysis
) -> Any:
    """Run `recursion(log-potentials, transitions, sites)` on all trees of a batch."""

    def chunk(model: Model, levels: list[Sites], _: Array) -> tuple[None, Any]:
        potentials = likelihood.log_potentials(model, levels)
        return None, recursion(potentials, tables(model).transitions, levels)

    return map_trees(chunk, model, analysis, likelihood.floats_per_site(model))[1]


def _grids(
    recursion: Callable[..., list[Array]], model: Model, analysis: Analysis, padding: int
) -> list[Array]:
    """A recursion's results, `[K, sites]` on each level, as `[N, h, w, K]`."""
    levels = _over_trees(recursion, model, analysis)
    grids = []
    for level, sites, side in zip(analysis.levels, levels, layout.sides(len(levels)), strict=True):
        *_, height, width = level.real.shape
        grid = layout.unpack(sites, side, (height, width))
        grids.append(jnp.where(level.real[:, 0, :, :, None], grid, padding))
    return grids


def _log_prob(model: Model, flat: Batch) -> Array:
    return log_prob_of(model, analyse(model, flat))


def log_prob_of(model: Model, analysis: Analysis) -> Array:
    def recursion(potentials: list[Array], transitions: Array, _: list[Sites]) -> Array:
        return recursions.log_partition(recursions.upward(potentials, transitions))

    by_tree = _over_trees(recursion, model, analysis)
    roots = likelihood.root_terms(model, analysis)
    trees = jnp.where(analysis.levels[-1].real[:, 0], by_tree.reshape(roots.shape), 0)
    return (roots + trees).sum((1, 2))


def _with_values(model: Model, flat: Batch) -> tuple[Array, Array]:
    analysis = analyse(model, flat)
    return log_prob_of(model, analysis), analysis.values()


def _bits(model: Model, flat: Batch) -> Array:
    nats, values = _with_values(model, flat)
    return -nats / (math.log(2) * values)


def _posterior(model: Model, flat: Batch) -> tuple[Array, ...]:
    def recursion(potentials: list[Array], transitions: Array, _: list[Sites]) -> list[Array]:
        downs = recursions.downward(recursions.upward(potentials, transitions), transitions)
        return [
            down.posterior[:n] for down, n in zip(downs, model.config.label_counts, strict=True)
        ]

    return tuple(_grids(recursion, model, analyse(model, flat), padding=0))


def _most_probable_labels(model: Model, flat: Batch) -> tuple[Array, ...]:
    def recursion(potentials: list[Array], transitions: Array, levels: list[Sites]) -> list[Array]:
        real = [sites.real for sites in levels]
        return [labels[None] for labels in recursions.most_probable(potentials, transitions, real)]

    return tuple(
        grid[..., 0] for grid in _grids(recursion, model, analyse(model, flat), padding=-1)
    )


def _site_log_prob(model: Model, flat: Batch) -> tuple[Array, ...]:
    def recursion(potentials: list[Array], transitions: Array, _: list[Sites]) -> list[Array]:
        ups = recursions.upward(potentials, transitions)
        return [terms[None] for terms in recursions.site_terms(ups, transitions)]

    analysis = analyse(model, flat)
    *finer, top = (grid[..., 0] for grid in _grids(recursion, model, analysis, padding=0))
    return (*finer, top + likelihood.root_terms(model, analysis))


def _pixel_log_prob(model: Model, flat: Batch) -> Array:
    def blocks(x: Array) -> Array:
        _, height, width = x.shape
        x = pad_to(x, (2 * ceil_div(height, 2), 2 * ceil_div(width, 2)))
        return x[:, ::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, ::2] + x[:, 1::2, 1::2]

    pixels = [observed(flat).astype(model.dtype)]
    for _ in range(model.config.levels):
        pixels.append(blocks(pixels[-1]))
    share = jnp.zeros_like(pixels[-1])
    for level, terms in reversed(list(enumerate(_site_log_prob(model, flat)))):
        _, height, width = pixels[level].shape
        share += divide(terms, pixels[level + 1])
        share = share.repeat(2, 1).repeat(2, 2)[:, :height, :width]
    return share * pixels[0]
