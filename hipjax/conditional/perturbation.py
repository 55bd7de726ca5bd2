"""Perturbing a null: `P(y) = P0(y) p(f(y)) / p0(f(y))`, where `p0` is the law of `f` under `P0`.

Of all distributions under which the feature `f` has the law `p`, this is the nearest to `P0` in
KL divergence. `P0(y)` has no parameters, so the ratio is a true likelihood for `p` and `f` alike.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from hipjax.conditional.laws import Law, Smoothed


def log_ratio(values: Array, wanted: Law, null: Law) -> Array:
    """`log P(y) / P0(y)`, given the feature's values and its two laws."""
    return wanted.log_prob(values) - null.log_prob(values)


def feature_log_ratio(
    feature: Callable[[Array], Array],
    wanted: Law,
    data: Array,
    null_samples: Array,
    estimate: Callable[[Array], Law] = Smoothed.of,
) -> Array:
    """`log_ratio` of each item of `data`, with the null law estimated from `null_samples`.

    The estimate moves with the feature. So the gradient of this by whatever `feature` closes over
    learns the feature, which maximising `wanted.log_prob` alone does not.

    Args:
        feature: takes one item to a number, or to a vector with one for each mixture component.
        wanted: the law to give it.
        data, null_samples: items along the first axis.
        estimate: makes a law from values, such as `Normal.of`.
    """
    null = estimate(jax.vmap(feature)(null_samples))
    return jax.vmap(lambda item: log_ratio(feature(item), wanted, null))(data)


def mixture_log_ratio(log_ratios: Array, weights: Array) -> Array:
    """The log-ratio of a mixture of perturbations, given each one's along the last axis."""
    return jax.nn.logsumexp(log_ratios, -1, jnp.broadcast_to(weights, log_ratios.shape))


def mixture_posterior(log_ratios: Array, weights: Array) -> Array:
    """Pr(component | y). Its mean over the data is EM's update of the weights."""
    return jax.nn.softmax(log_ratios + jnp.broadcast_to(jnp.log(weights), log_ratios.shape), -1)


def resample(key: Array, null_samples: Array, log_ratios: Array, count: int) -> Array:
    """Draw from `P`, by choosing among samples of `P0` in proportion to their ratios.

    It is exact in the limit of many samples, and poor where `p` has mass that they do not reach.
    """
    return jax.random.choice(key, null_samples, (count,), p=jax.nn.softmax(log_ratios))
