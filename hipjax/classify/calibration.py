"""From log-densities to probabilities and memberships that hold on images not trained on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax._core.aliases import renamed
from hipjax._core.compiling import program
from hipjax._core.numerics import divide
from hipjax._core.printing import concise
from hipjax.data.inputs import AnyArray
from hipjax.features.pooled import Pooled
from hipjax.hip.model import Model
from hipjax.train.loop import Phase
from hipjax.views.model import Views

ORDINARY = 1.5


class Measured(NamedTuple):
    """What is needed of images to judge them.

    Attributes:
        log_probs: `[..., classes]`.
        background, values: `[...]`, the background's log-density, and the number of values.
        roughness: `[...]`, the log of the mean size of the finest details. It shows up a blank
            image, whose density a texture with calm parts finds quite usual. 0 for objects.
        distances: `[..., classes]`, for Gaussians on features: each over the usual for its class.
    """

    log_probs: AnyArray
    background: AnyArray
    values: AnyArray
    roughness: AnyArray
    distances: AnyArray | None = None


class HeldOut(NamedTuple):
    """Images measured by densities that had not seen them, and their classes."""

    measured: Measured
    labels: np.ndarray


class Fitted(NamedTuple):
    """What training either kind of density gives.

    Attributes:
        ordinary: see `Calibration`.
    """

    densities: Model | Views | None
    background: Model | Views | None
    bias: np.ndarray
    held_out: HeldOut
    ordinary: float = ORDINARY
    pooled: Pooled | None = None


@concise
@renamed(heat="temperature_slope", usual="mean", spread="std")
class Calibration(NamedTuple):
    """What was measured on held-out images.

    Attributes:
        temperature_slope: an image of `n` values has the temperature `1 + slope * n`. Errors that a
            model makes about a whole image do not average out, so its evidence must not grow.
        bias: `[classes]`, added to the log-densities.
        mean, std: `[3, classes]`, of each class's own `_statistics`.
        ordinary: a log-density within this many stds of the mean is not held to be atypical.
        memberships: those of held-out images in their own classes.
    """

    temperature_slope: Array
    bias: Array
    mean: Array
    std: Array
    ordinary: Array
    memberships: Array


class Plan(NamedTuple):
    """How to train either kind: the arguments of `train`, and what makes `Fitted` of its result."""

    phases: list[Phase]
    state: PyTree
    problem: object
    finish: Callable[[PyTree], Fitted]


def measured(
    log_probs: Array, values: Array, details: tuple[Array, Array] | None = None
) -> Measured:
    """From `[..., classes + 1]`, the background last, and the finest details' sum and count."""
    roughness = jnp.zeros_like(values) if details is None else jnp.log(divide(*details) + 0.01)
    return Measured(log_probs[..., :-1], log_probs[..., -1], values, roughness)


def logits(calibration: Calibration, measured: Measured) -> Array:
    """The peak is taken off first, since float32 would lose a bias beside it."""
    relative = measured.log_probs - jax.lax.stop_gradient(measured.log_probs).max(-1, keepdims=True)
    temperature = 1 + calibration.temperature_slope * measured.values[..., None]
    return (relative + jnp.broadcast_to(calibration.bias, relative.shape)) / temperature


@program()
def memberships(calibration: Calibration, measured: Measured) -> Array:
    """A high ratio earns little, so that it cannot outweigh atypicality."""
    found = _statistics(measured)
    mean, std = (jnp.broadcast_to(x, found.shape) for x in (calibration.mean, calibration.std))
    own, ratio, roughness = jnp.unstack((found - mean) / std, axis=-2)
    # A plain image has a high density of pixels, but nothing is wrong with being near a mean.
    away = jnp.maximum(abs(own), abs(roughness) - 1) if measured.distances is None else -own
    atypicality = jnp.maximum(away - calibration.ordinary, 0)
    return jnp.where(ratio > 0, jnp.tanh(ratio), ratio) - 2 * atypicality


@program()
def _statistics(measured: Measured) -> Array:
    """`[..., 3, classes]`: the log-density for each value, it less its rivals', and roughness."""
    values = jnp.maximum(measured.values, 1)[..., None]
    own, background = measured.log_probs / values, measured.background[..., None] / values
    best, second = jnp.split(jax.lax.top_k(own, 2)[0], 2, -1)
    ratio = own - 0.5 * jnp.where(own == best, second, best) - 0.3 * background
    if measured.distances is not None:  # Distances are skewed, and their logs are not.
        own = -jnp.log(measured.distances + 0.1)
        ratio = jnp.arcsinh(ratio)
    return jnp.stack([own, ratio, jnp.broadcast_to(measured.roughness[..., None], own.shape)], -2)


def accuracy(held_out: HeldOut) -> float:
    """The mean over the classes of the share that their own class's density wins."""
    measured, labels = held_out
    is_right, counts = np.argmax(measured.log_probs, 1) == labels, np.bincount(labels)
    return float(np.mean(np.bincount(labels, is_right)[counts > 0] / counts[counts > 0]))


def calibrated(fitted: Fitted) -> Calibration:
    bias, ordinary = fitted.bias, fitted.ordinary
    measured, labels = jax.device_get(fitted.held_out)
    rows, values = np.arange(len(labels)), measured.values
    own = np.asarray(_statistics(measured), float)[rows, :, labels].T
    for label in np.unique(labels):  # One badly fitted image must not set its class's range.
        middle = np.median(mine := own[:, labels == label], 1, keepdims=True)
        reach = 6 * np.median(abs(mine - middle), 1, keepdims=True)
        own[:, labels == label] = mine.clip(middle - reach, middle + reach)
    members = (labels[:, None] == np.arange(len(bias))).astype(float)
    mean = (own @ members + 1e-6 * own.mean(1, keepdims=True)) / (members.sum(0) + 1e-6)
    squares, freedom = (own - mean[:, labels]) ** 2 @ members, (members.sum(0) - 1).clip(0)
    # Each class's std leans on all classes', and on what chance alone would give.
    pooled = (squares.sum(1, keepdims=True) + 0.01) / (freedom.sum() + 1)
    std = np.sqrt((squares + 4 * pooled) / (freedom + 4) + 1 / values.mean())
    # An image helped to set its class's means, as a new one will not have.
    stretch = np.sqrt((freedom + 2) / np.maximum(freedom, 1))
    temperature_slope = _temperature_slope(measured.log_probs + bias, labels, values)
    fields: Any = temperature_slope, bias, mean, std, ordinary, 0
    result = Calibration(*(jax.device_put(np.asarray(x, values.dtype)) for x in fields))
    strict = result._replace(std=jax.device_put((std / stretch).astype(values.dtype)))
    found = np.asarray(memberships(strict, measured))[rows, labels]
    return result._replace(memberships=jax.device_put(found))


def _temperature_slope(scores: np.ndarray, labels: np.ndarray, values: np.ndarray) -> float:
    """The one of least cross-entropy. A perfect record of `N` counts as `N + 1` out of `N + 2`."""
    weights = 1 / np.bincount(labels)[labels]
    scores = scores.astype(float) - scores.max(1, keepdims=True)
    rows, rivals = np.arange(len(labels)), scores.copy()
    rivals[rows, labels] = -np.inf
    doubt = 1 / (len(labels) + 2)
    targets = (1 - doubt) * scores[rows, labels] + doubt * rivals.max(1)

    def loss(temperature_slope: float) -> float:
        temperatures = 1 + temperature_slope * values
        totals = np.log(np.exp(scores / temperatures[:, None]).sum(1))
        # One wild image must not flatten all probabilities.
        return float(weights @ np.minimum(totals - targets / temperatures, 12))

    return min(np.geomspace(1e-6, 1e2, 100), key=loss)
