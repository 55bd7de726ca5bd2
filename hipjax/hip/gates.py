"""Gates: a small network that reads a site's context and adjusts its labels' odds and Gaussians.

The context is known before the site is generated, so any function of it keeps inference exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from hipjax._core.aliases import renamed
from hipjax._core.numerics import contract, exp
from hipjax._core.printing import concise

LEAST_ENERGY = 1e-4
"""Added to the context's mean square, whose average over the training images is one."""

MAX_LOG_STD = 4.0
"""A head changes a log-std by at most this, however strange the context."""

CONTRAST_SLOPE = 0.9

PRECISION, FEW_SITES = 50.0, 20_000.0
"""The network's weights have a zero-mean Gaussian prior. It tightens on levels with few sites."""


class Layer(NamedTuple):
    """`weight @ input + bias`."""

    weight: Array
    bias: Array


class Head(NamedTuple):
    """A `Layer` that also has a `slope` on the log of the context's energy."""

    weight: Array
    bias: Array
    slope: Array


@concise
@renamed(spreads="stds")
class Gates(NamedTuple):
    """A network for each level. All arrays have the levels as their first axis.

    Attributes:
        whitening: decorrelates the context, less its first values, which are taken as position
            and brightness. It is measured, not trained.
        hidden: rectified linear layers.
        labels, components: each one's log-odds. `components` is None where they are the labels.
        stds: what to add to all log-stds of each Gaussian.
        details: what to add, in all Gaussians, to those of each group of details.
        means: what to add to each detail's mean, in proportion to the context's contrast; None if
            the means are not gated.
    """

    whitening: Array
    hidden: tuple[Layer, ...]
    labels: Head
    components: Head | None
    stds: Head
    details: Head
    means: Head | None = None

    @property
    def heads(self) -> list[Head]:
        found = self.labels, self.components, self.stds, self.details, self.means
        return [head for head in found if head is not None]


class GateOutputs(NamedTuple):
    """The outputs of the heads of `Gates`, each `[count, sites]`."""

    labels: Array
    components: Array | None
    stds: Array
    details: Array
    means: Array | None


class Tilt(NamedTuple):
    """A gated choice: Pr(a | b, site) = `table[b, a] * weight[a] / normaliser[b]`."""

    weight: Float[Array, "choices sites"]
    log_weight: Float[Array, "choices sites"]
    normaliser: Float[Array, "given sites"]


def closed(
    whitening: Array,
    channels: int,
    widths: tuple[int, ...],
    labels: int,
    components: int | None,
    groups: int,
    means: int | None,
) -> Gates:
    """Gates that change nothing, given `whitening` of shape `[levels, size, size]`."""

    def zeros(*shape: int) -> Array:
        return jnp.zeros((len(whitening), *shape), whitening.dtype)

    def head(count: int) -> Head:
        return Head(zeros(count, sizes[-1]), zeros(count), zeros(count))

    sizes = [whitening.shape[-1] + channels + 1, *widths]
    hidden = tuple(Layer(zeros(n, m), zeros(n)) for m, n in zip(sizes, widths, strict=False))
    own = head(components) if components else None
    stds, shifts = head(components or labels), head(means) if means else None
    return Gates(whitening, hidden, head(labels), own, stds, head(groups), shifts)


@jax.jit
def are_closed(gates: Gates) -> Array:
    """Whether they change nothing."""
    return ~jnp.stack([part.any() for part in jax.tree.leaves(gates.heads)]).any()


def randomised(key: Array, gates: Gates) -> Gates:
    """Random hidden layers. The heads stay at zero, so the density is unchanged."""
    hidden = []
    for index, (weight, bias) in enumerate(gates.hidden):
        bound = (3 / weight.shape[-1]) ** 0.5
        own = jax.random.fold_in(key, index)
        hidden.append(Layer(jax.random.uniform(own, weight.shape, bias.dtype, -bound, bound), bias))
    return gates._replace(hidden=tuple(hidden))


def following_contrast(gates: Gates) -> Gates:
    """Closed gates, but with all stds following the context's contrast, as in most images.

    A model of a few calm images is otherwise far too sure of itself on busier ones.
    """
    slope = jnp.full_like(gates.stds.slope, CONTRAST_SLOPE)
    return gates._replace(stds=gates.stds._replace(slope=slope))


def evaluate(gates: Gates, context: Float[Array, "context sites"]) -> GateOutputs:
    """One level's gates.

    Contrast varies over orders of magnitude within an image. So the network sees the context's
    shape and the log of its energy apart, and what it learns at one contrast holds at the others.
    """
    brightness, contrast = jnp.split(context, [len(context) - len(gates.whitening)])
    white = contract("ij,jn->in", gates.whitening, contrast)
    energy = (white * white).sum(0, keepdims=True) / max(len(white), 1) + LEAST_ENERGY
    log_energy = 0.5 * jnp.log(energy) + 1
    x = jnp.concatenate([white * lax.rsqrt(energy), jnp.clip(brightness, -4, 4), log_energy])
    for weight, bias in gates.hidden:
        x = jax.nn.relu(contract("ij,jn->in", weight, x) + bias[:, None])
    # In the product, the bias and the slope cost the gradient no reductions of their own.
    x = jnp.concatenate([x, jnp.ones_like(log_energy), log_energy])
    # One product for all heads reads `x` once.
    rows = jnp.concatenate([jnp.column_stack(head) for head in gates.heads])
    ends = np.cumsum([len(head.bias) for head in gates.heads[:-1]])
    outputs = iter(jnp.split(contract("ij,jn->in", rows, x), ends))
    return GateOutputs(
        next(outputs),
        None if gates.components is None else next(outputs),
        jnp.clip(next(outputs), -MAX_LOG_STD, MAX_LOG_STD),
        jnp.clip(next(outputs), -MAX_LOG_STD, MAX_LOG_STD),
        None if gates.means is None else next(outputs) * jnp.sqrt(energy),
    )


def tilt(table: Array, log_odds: Array) -> Tilt:
    """Apply a gate's `log_odds` to a floored table, whose unused columns are zero."""
    log_odds = jnp.where(table[0, :, None] > 0, log_odds, -jnp.inf)
    log_weight = log_odds - lax.stop_gradient(log_odds).max(0, keepdims=True)
    weight = exp(log_weight)
    return Tilt(weight, log_weight, contract("ba,an->bn", table, weight))


def exposure(tilt: Tilt, given: Array) -> Array:
    """`[given, choices]`: times the table, how often each choice would be made a priori.

    It is summed over sites whose posteriors are `given`.
    """
    return contract("bn,an->ba", given / tilt.normaliser, tilt.weight)


def log_prior(gates: Gates, sites: Float[Array, " levels"]) -> Array:
    """The penalty on the weights, given how many sites each level is trained on."""
    heads = gates.heads
    weights = [layer.weight for layer in gates.hidden] + [head.weight for head in heads]
    # Slopes are few and matter most, so they are held loosely.
    weights += [0.1 * head.slope[..., None] for head in heads]
    squares = jnp.stack([jnp.square(weight).sum((1, 2)) for weight in weights]).sum(0)
    return -0.5 * (PRECISION * (1 + FEW_SITES / sites) * squares).sum()
