"""Questions to a template mixture about given patches."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hipjax import chunks
from hipjax.batch import as_array, grid_shape, to_float
from hipjax.templates import mixture
from hipjax.templates.mixture import Mixture, Terms


def log_ratio(mix: Mixture, patches: ArrayLike) -> Array:
    """`log P(patch) / P_null(patch)` of `[..., H, W]`, whatever their brightness and contrast."""
    return ask(_log_ratio, *checked(mix, patches))


def posterior(mix: Mixture, patches: ArrayLike) -> Array:
    """Pr(template, pose | patch), `[..., count, poses]`, for the rows of `mix.poses.table()`."""
    return ask(_posterior, *checked(mix, patches))


def correlations(mix: Mixture, patches: ArrayLike) -> Array:
    """`[..., count, poses]`, each within [-1, 1]; 0 where the patch is flat."""
    return ask(_correlations, *checked(mix, patches))


def checked(mix: Mixture, patches: Any, name: str = "patches") -> tuple[Mixture, Any]:
    mixture.check_mixture(mix)
    patches = as_array(patches)
    grid_shape(patches.shape, None, name)
    return mix, patches


@functools.partial(jax.jit, static_argnums=0)
def ask(question: Callable[[Terms, Array], Array], mix: Mixture, patches: Array) -> Array:
    """`question` takes the terms and correlations `[poses, count, N]` to an answer `[N, ...]`."""

    def of_batch(mix: Mixture, patches: Array) -> Array:
        laid = mixture.posed(mix.filters, mix.poses, mix.frame(patches.shape), mix.design.fine)
        terms = mixture.weighted_terms(mix, laid)

        def chunk(patches: Array) -> tuple[None, Array]:
            pixels = mixture.as_columns(patches, mix.design.coarse)
            return None, question(terms, mixture.correlations(laid, pixels))

        return chunks.map_items(chunk, (patches,), terms.linear.size)[1]

    mix, flat = mixture.in_common_type(mix, to_float(patches).reshape(-1, *patches.shape[-2:]))
    answer = chunks.folding_vmap(of_batch)(mix, flat)
    return answer.reshape(patches.shape[:-2] + answer.shape[1:])


def _log_ratio(terms: Terms, c: Array) -> Array:
    return mixture.softmax(terms.at(c))[1]


def _posterior(terms: Terms, c: Array) -> Array:
    return mixture.softmax(terms.at(c))[0].T


def _correlations(_: Terms, c: Array) -> Array:
    return jnp.transpose(c)
