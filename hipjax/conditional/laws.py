"""Laws of one real feature. Each is a pytree whose fields broadcast against the values."""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hipjax._core.aliases import renamed


class Law(Protocol):
    def log_prob(self, values: Array) -> Array: ...


@renamed(spread="std")
class Normal(NamedTuple):
    mean: ArrayLike
    std: ArrayLike

    @classmethod
    def of(cls, values: Array) -> Normal:
        """The law with the mean and std of `values` over their first axis."""
        return cls(values.mean(0), values.std(0))

    def log_prob(self, values: Array) -> Array:
        values, mean, std = jnp.broadcast_arrays(values, *self)
        return -0.5 * ((values - mean) / std) ** 2 - jnp.log(std * math.sqrt(2 * math.pi))


class Smoothed(NamedTuple):
    """Any law, from `samples` along the first axis: a Gaussian of this `width` around each."""

    samples: Array
    width: ArrayLike

    @classmethod
    def of(cls, values: Array) -> Smoothed:
        """With Silverman's width."""
        return cls(values, 1.06 * values.std(0) * len(values) ** -0.2)

    def log_prob(self, values: Array) -> Array:
        each = jax.vmap(lambda centre: Normal(centre, self.width).log_prob(values))(self.samples)
        return jax.nn.logsumexp(each, 0) - math.log(len(self.samples))


class Histogram(NamedTuple):
    """The law of which bin a value is in. Bins start at `low`, and the outer two have no end."""

    low: Array
    width: Array
    probabilities: Array

    def bins(self, values: Array) -> Array:
        places = jnp.floor((values - self.low) / self.width)
        return jnp.clip(places, 0, len(self.probabilities) - 1).astype(jnp.int32)

    def log_prob(self, values: Array) -> Array:
        return jnp.log(self.probabilities).at[self.bins(values)].get(mode="clip")


class Correlation(NamedTuple):
    """The law on [-1, 1] that is proportional to `(1 - c^2)^((dimension - 3) / 2) exp(tilt c)`.

    With no tilt it is the exact law of a template's correlation with `dimension + 1` pixels of
    white noise, and has variance `1 / dimension`. With `dimension=3` it is the slides' exponential.
    """

    dimension: ArrayLike
    tilt: ArrayLike = 0.0

    @classmethod
    def of(cls, values: Array) -> Correlation:
        """The untilted law with the mean square of `values` over their first axis."""
        return cls(1 / jnp.clip((values**2).mean(0), 1e-9, 0.5))

    def log_prob(self, values: Array) -> Array:
        c, dimension, tilt = jnp.broadcast_arrays(values, *self)
        shape = jax.scipy.special.xlog1py((dimension - 3) / 2, -(c**2))
        log_mass = jnp.broadcast_to(self.log_mass(), c.shape)
        return jnp.where(abs(c) <= 1, shape + tilt * c - log_mass, -jnp.inf)

    def log_mass(self) -> Array:
        """The log of the integral of the unnormalised density."""
        return jax.nn.logsumexp(self.quadrature()[1], 0)

    def mean(self) -> Array:
        nodes, log_weights = self.quadrature()
        return (nodes * jax.nn.softmax(log_weights, 0)).sum(0)

    def sample(self, key: Array) -> Array:
        """One value for each law, by inverting the distribution function on a fine grid."""
        nodes, log_weights = self.quadrature(1024)
        weights = jax.nn.softmax(log_weights, 0)
        below = (jnp.cumsum(weights, 0) - weights / 2).reshape(len(nodes), -1)
        uniform = jax.random.uniform(key, below.shape[1:], nodes.dtype)
        values = jax.vmap(jnp.interp, (0, 1, 1))(uniform, below, nodes.reshape(below.shape))
        return values.reshape(nodes.shape[1:])

    def quadrature(self, count: int = 32) -> tuple[Array, Array]:
        """Nodes and the logs of unnormalised weights, each `[count, ...]`.

        In `z = atanh(c)` the density is smooth with one peak, whose place and width are known. The
        trapezoid rule on nodes that thin out away from it serves any dimension from 2, at any tilt.
        """
        power, tilt = jnp.broadcast_arrays(jnp.asarray(self.dimension) - 1.0, self.tilt)
        peak = lax.stop_gradient(0.5 * jnp.arcsinh(2 * tilt / power))
        width = lax.stop_gradient(lax.rsqrt(power * (1 + jnp.tanh(peak) ** 2)))
        u = np.linspace(-2.6, 2.6, count).reshape(-1, *[1] * power.ndim)
        offsets, log_steps = 2.5 * np.sinh(u), np.log(2.5 * np.cosh(u) * 5.2 / (count - 1))
        z = peak[None] + width[None] * offsets.astype(power.dtype)
        c = jnp.tanh(z)
        # Near zero, where the dimension can be large, the first form keeps its precision.
        is_near = abs(z) < 1
        near = -0.5 * jnp.log1p(-(jnp.where(is_near, c, 0) ** 2))
        log_cosh = jnp.where(is_near, near, abs(z) - jnp.log1p(abs(c)))
        log_weights = tilt[None] * c - power[None] * log_cosh + jnp.log(width)[None]
        return c, log_weights + log_steps.astype(power.dtype)
