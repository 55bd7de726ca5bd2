"""A monotone map of pixel values that spreads out atoms: single values that many pixels share.

A black background, a saturated sky or the levels of a mask are spikes in the density of a pixel.
Gaussians on pyramid details cannot describe those. The warp stretches each atom's interval until
its dequantisation noise is a wide bell, and squeezes the empty gaps between the levels of an image
that has few. Elsewhere its slope is one. Its Jacobian is part of the density, which stays exact.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float


class Warp(NamedTuple):
    """In standardised units. Each atom has two knots, and spare ones repeat the last.

    Attributes:
        knots: the ends of the atoms' intervals, in rising order.
        images: what the warp makes of them. Between atoms it is linear.
        reach: an atom's interval becomes a Gaussian that is cut off at so many deviations.
    """

    knots: Float[Array, "channels knots"]
    images: Float[Array, "channels knots"]
    reach: Float[Array, "channels atoms"]


class _Piece(NamedTuple):
    """The part of a warp in which some values lie: its starts, its lengths and its `reach`."""

    knot: Array
    image: Array
    run: Array
    rise: Array
    reach: Array
    is_atom: Array


def identity(channels: int, atoms: int, dtype: np.dtype) -> Warp:
    knots = jnp.zeros((channels, 2 * atoms), dtype)
    return Warp(knots, knots, jnp.ones((channels, atoms), dtype))


def forward(warp: Warp, x: Float[Array, "channels ..."]) -> tuple[Array, Array]:
    """The warped values, and the logs of the slopes there."""
    piece = _pieces(warp, warp.knots, x)
    along, mass = (x - piece.knot) / piece.run, lax.erf(piece.reach)
    bell = lax.erf_inv(jnp.where(piece.is_atom, 2 * along - 1, 0) * mass)
    along = jnp.where(piece.is_atom, (1 + bell / piece.reach) / 2, along)
    bend = jnp.log(mass / piece.reach * (math.sqrt(math.pi) / 2)) + bell**2
    log_slope = jnp.log(piece.rise / piece.run) + jnp.where(piece.is_atom, bend, 0)
    return piece.image + piece.rise * along, log_slope


def inverse(warp: Warp, z: Float[Array, "channels ..."]) -> Array:
    piece = _pieces(warp, warp.images, z)
    along = (z - piece.image) / piece.rise
    flat = (1 + lax.erf((2 * along - 1) * piece.reach) / lax.erf(piece.reach)) / 2
    return piece.knot + piece.run * jnp.where(piece.is_atom, flat, along)


def of_means(warp: Warp, x: Float[Array, "channels ..."]) -> Array:
    """About the mean of warped pixels, given their own mean. One in a gap mixes two levels."""
    piece, centres = _pieces(warp, warp.knots, x), lambda x: (x[:, ::2] + x[:, 1::2]) / 2
    mixed = jax.vmap(jnp.interp)(x, centres(warp.knots), centres(warp.images))
    return jnp.where(piece.rise < piece.run / 2, mixed, forward(warp, x)[0])


def _pieces(warp: Warp, ends: Array, values: Array) -> _Piece:
    def of_channel(own: Warp, ends: Array, values: Array) -> _Piece:
        after = jnp.searchsorted(ends, values, "right", method="scan_unrolled")
        before = jnp.maximum(after - 1, 0)
        # Beyond the first and last knots, the slope is one.
        run, rise = (jnp.pad(jnp.diff(x), 1, constant_values=1)[after] for x in own[:2])
        reach = own.reach[before // 2] / math.sqrt(2)
        return _Piece(own.knots[before], own.images[before], run, rise, reach, after % 2 == 1)

    return jax.vmap(of_channel)(lax.stop_gradient(warp), ends, values)
