"""How well a template mixture explains given patches."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from hipjax._core import chunks
from hipjax._core.compiling import Static
from hipjax.data import engine
from hipjax.data.batch import Planes
from hipjax.data.inputs import ImagesLike
from hipjax.templates import inputs, mixture
from hipjax.templates.mixture import Mixture, Quadratic


def log_ratio(mix: Mixture, patches: ImagesLike) -> Array:
    """`log P(patch) / P_null(patch)` of `[..., H, W]`, whatever their brightness and contrast."""
    return _apply(_log_ratio, mix, patches)


def posterior(mix: Mixture, patches: ImagesLike) -> Array:
    """Pr(template, pose | patch), `[..., count, poses]`, for the rows of `mix.poses.table()`."""
    return _apply(_posterior, mix, patches)


def correlations(mix: Mixture, patches: ImagesLike) -> Array:
    """`[..., count, poses]`, each within [-1, 1]; 0 where the patch is flat."""
    return _apply(_correlations, mix, patches)


def _apply(
    function: Callable[[Quadratic, Array], Array], mix: Mixture, patches: ImagesLike
) -> Array:
    """`function` takes the terms and correlations `[poses, count, N]` to a result `[N, ...]`."""
    mixture.check_mixture(mix)
    return engine.apply(_of_batch, (Static(function), mix), inputs.checked(patches), "fixed")


def _of_batch(given: tuple[Static, Mixture], planes: Planes) -> Array:
    mix, patches = mixture.in_common_type(given[1], planes.pixels[:, 0])
    laid = mixture.posed(mix.filters, mix.poses, mix.frame(patches.shape), mix.design.fine)
    terms = mixture.weighted_terms(mix, laid)

    def chunk(patches: Array) -> tuple[None, Array]:
        pixels = mixture.as_columns(patches, mix.design.coarse)
        return None, given[0].value(terms, mixture.correlations(laid, pixels))

    return chunks.map_items(chunk, (patches,), terms.linear.size)[1]


def _log_ratio(terms: Quadratic, c: Array) -> Array:
    return mixture.softmax(terms.at(c))[1]


def _posterior(terms: Quadratic, c: Array) -> Array:
    return mixture.softmax(terms.at(c))[0].T


def _correlations(_: Quadratic, c: Array) -> Array:
    return jnp.transpose(c)
