"""What a site is told of its place: in the whole image, or within a block of the pixel grid."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from hipjax.hip.config import BLOCK, WAVES, Config


def coordinates(config: Config, at: Array, whole: Array, dtype: np.dtype) -> Array | None:
    """Those of the sites `at` some places on a level of `whole` sites; None if none are read."""
    if config.position:
        return fractions(at, whole, dtype)
    return (at % BLOCK).astype(dtype) - (BLOCK - 1) / 2 if config.blocks else None


def features(config: Config, found: Float[Array, "2 sites"]) -> Float[Array, "features sites"]:
    """The start of the context, from `coordinates`. Those of a block are Walsh functions."""
    if config.position:
        return waves(found)
    half, edge = jnp.sign(found), 2 * abs(found) - 2
    return jnp.concatenate([half, edge, half * edge])


def fractions(at: Array, whole: Array, dtype: np.dtype) -> Array:
    """How far along a level of `whole` sites the centres of those `at` some places lie, 0 to 1."""
    return (at.astype(dtype) + 0.5) / jnp.maximum(whole, 1).astype(dtype)


def waves(fractions: Float[Array, "2 sites"]) -> Float[Array, "features sites"]:
    """A cosine basis on each axis, with triangle waves, which the codec can compute exactly."""
    phases = fractions[:, None] * jnp.arange(1, WAVES + 1, dtype=fractions.dtype)[None, :, None]
    return lax.collapse(2 * abs(phases % 2 - 1) - 1, 0, 2)
