"""A HIP model in fixed point, and in the order in which a decoder meets the values.

It approximates `log_prob` in three ways: a site's label is predicted from its ancestors' details
and not also from its cousins', a Gaussian's scales are merged, and the mixture is summed up in a
`Forecast`. Arrays are `[..., sites]`. The powers of two are chosen so that the promise of `fixed`
holds for any model and any image.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from hipjax.codec import fixed
from hipjax.codec.fixed import LEAST_LOG, NAT, clamp, look_up
from hipjax.hip import context, gates
from hipjax.hip.model import Model, at_level, check_model, log_scales
from hipjax.pyramid import BANDS, lifting

UNIT_BITS = 22
"""A site's vector counts in standardised units over two to this power."""

LARGEST, LONGEST = 2**26, 512
"""The limits on a value of that vector, and on its length and that of any layer of the gates."""

CERTAIN = 2**12
"""What probabilities add up to."""

_WEIGHT_BITS, _ACTIVATION_BITS, _DISTANCE_STEPS = 11, 10, 32
_HALF_SQUARES = (np.arange(256.0) * (np.arange(256.0) + 1)) * NAT // (2 * _DISTANCE_STEPS**2)


class Forecast(NamedTuple):
    """A mixture over one detail, summed up in the units of the site's vector.

    Attributes:
        log_std: as `fixed.logarithm` gives it.
        variety: how far that is above the mean of the components' own, so how heavy the tails are.
    """

    mean: np.ndarray
    log_std: np.ndarray
    variety: np.ndarray


class FixedLevel:
    """One level of a model from `checked_prior`."""

    def __init__(self, model: Any, level: int):
        config, channels = model.config, model.channels
        components = np.flatnonzero(model.active[level] > 0)
        labels, parents = _labels(model, level), _labels(model, level + 1)
        mixing = np.eye(model.active.shape[1]) if model.mixing is None else model.mixing[level]
        self.transitions = _table(model.transitions[level][np.ix_(parents, labels)])
        self.mixing = _table(mixing[np.ix_(labels, components)])
        self.labels, self.details = len(labels), BANDS * channels
        self.first = 1 + model.config.positional + channels

        self.is_finest = level == 0
        self.bounds = None
        if model.bounds is not None:
            bounds = model.bounds.context[level, ..., None].astype(float) * 2**UNIT_BITS
            self.bounds = np.rint(clamp(bounds, -LARGEST, LARGEST))

        coefficients, log_std = (x[level, components].swapaxes(0, 1) for x in model.emissions)
        size = coefficients.shape[-1]
        earlier = np.tri(self.details, size, size - self.details - 1)[:, None]
        self.coefficients = np.rint(clamp(coefficients * earlier * 2**14, -(2**18), 2**18)) / 2**14
        log_std = clamp(np.rint(log_std.astype(float) * NAT), LEAST_LOG, -LEAST_LOG)
        if model.scale_weights is not None:
            scales = _table(model.scale_weights[level, components])
            log_std += scales @ np.rint(np.array(log_scales(scales.shape[1])) * NAT) // 2**16
        self.log_std = log_std[..., None] - LEAST_LOG

        # The heads' rows: labels, components, the components' stds, and the details'.
        self.ends = np.cumsum([len(labels), len(components), len(components)]).tolist()
        self.network = None
        if model.gates is not None:
            groups = np.arange(self.details) * config.groups // self.details
            own = at_level(model.gates, level)
            self.network = _Network(own, labels, components, groups, model.prior.log_std[level])

    def code(
        self, x: np.ndarray, parents: np.ndarray, coder: Callable[[int, Forecast], np.ndarray]
    ) -> np.ndarray:
        """Forecast the details of sites one by one, and return the posterior of their labels.

        On the finest level nothing needs that, and it is empty.

        Args:
            x: the vectors of `regression`. Each detail is filled in once it is known.
            parents: the posterior of the parents' labels.
            coder: takes a detail's number and forecast, and returns its value.
        """
        labels, components, stds = self.ends
        if self.bounds is not None:
            np.clip(x[1 : -self.details], *self.bounds, out=x[1 : -self.details])
        shifts = np.zeros(self.details)
        if self.network is None:
            outputs = np.zeros((stds + self.details, x.shape[1]))
        else:
            outputs, shifts = self.network(x[1 : self.first], x[self.first : -self.details])
            clamp(outputs[components:], -gates.MAX_LOG_STD * NAT, gates.MAX_LOG_STD * NAT)
        prior = _choose(parents, self.transitions, outputs[:labels])[0]
        prior, given, odds = _choose(prior, self.mixing, outputs[labels:components])
        log_stds = self.log_std + outputs[components:stds] + outputs[stds:, None]
        widths = look_up(fixed.exponentials(UNIT_BITS), log_stds) + 1

        weights, cost = prior, np.zeros_like(prior)
        for detail, (log_std, width) in enumerate(zip(log_stds, widths, strict=True)):
            means = clamp(np.floor(self.coefficients[detail] @ x), -LARGEST, LARGEST)
            total = weights.sum(0)
            mean = np.floor(_dot(weights, means) / total)
            std = _dot(weights, np.maximum(width, abs(means - mean))) / total
            own = fixed.logarithm(np.floor(std), UNIT_BITS)
            variety = own - np.floor(_dot(weights, log_std) / total)
            value = coder(detail, Forecast(mean + shifts[detail], own, variety)) - shifts[detail]
            x[detail - self.details] = clamp(value, -LARGEST, LARGEST)
            if self.is_finest and detail == self.details - 1:
                return prior[:0]
            cost += log_std
            cost += look_up(_HALF_SQUARES, abs(means - value) * _DISTANCE_STEPS / width)
            likelihood = look_up(fixed.decays(_WEIGHT_BITS), cost - cost.min(0))
            weights = prior * likelihood
        posterior = np.floor(given * (self.mixing @ (odds * likelihood)) / 2**20) + 1
        return np.floor(posterior * CERTAIN / posterior.sum(0))


class _Network:
    """`gates.evaluate`, with all heads in one matrix and their outputs in steps of `1 / NAT`."""

    def __init__(self, own: Any, labels: Any, components: Any, groups: Any, log_units: Any):
        self.whitening = fixed.significant(own.whitening, 17) / 2 ** (UNIT_BITS - 12)
        self.hidden = [_layer(weight, bias) for weight, bias in own.hidden]
        silent = jax.tree.map(np.zeros_like, own.stds)
        heads = own.labels, own.components or silent, own.stds, own.details
        rows = labels, components, components, groups
        weight, bias, slope = (
            np.concatenate([part[chosen] for part, chosen in zip(parts, rows, strict=True)])
            for parts in zip(*heads, strict=True)
        )
        self.heads = _layer(np.column_stack([weight, slope]), bias, NAT / 2**_ACTIVATION_BITS)
        self.means = own.means and _layer(np.column_stack(own.means[::2]), own.means.bias)
        log_units = np.rint(log_units.astype(float) * NAT) - LEAST_LOG
        self.units = look_up(fixed.exponentials(UNIT_BITS - 4), log_units)[:, None]

    def __call__(self, brightness: np.ndarray, contrast: np.ndarray) -> tuple[np.ndarray, ...]:
        """The heads' outputs, and the gated means in the units of a site's vector."""
        one = 2**_ACTIVATION_BITS
        white = clamp(np.floor(self.whitening @ contrast), -(2**21), 2**21)
        least = int(gates.LEAST_ENERGY * 2**24)
        rms = np.floor(np.sqrt(np.floor(_dot(white, white) / max(len(white), 1)) + least))
        log_energy = (fixed.logarithm(rms, 12)[None] + (LEAST_LOG + NAT)) * (one / NAT)
        brightness = clamp(brightness * (one / 2**UNIT_BITS), -4 * one, 4 * one)
        x = np.floor(np.concatenate([white * one / rms, brightness, log_energy]))
        for weight, bias in self.hidden:
            x = np.floor(clamp(weight @ x + bias, 0, 2**20))
        x = np.concatenate([x, log_energy])

        def read(weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
            return np.floor(clamp(weight @ x + bias, -(2**20), 2**20))

        if self.means is None:
            return read(*self.heads), np.zeros_like(self.units)
        units = np.floor(self.units * rms / 2**12)  # Below 2**33, so the product is exact.
        means = np.floor(read(*self.means) * units * (2**4 / one))
        return read(*self.heads), clamp(means, -LARGEST, LARGEST)


def _layer(weight: np.ndarray, bias: np.ndarray, gain: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """On one grid, so that their sum is exact."""
    both = fixed.significant(np.column_stack([weight, bias]), 17) * gain
    return np.ascontiguousarray(both[:, :-1]), both[:, -1:] * 2**_ACTIVATION_BITS


def _choose(given: np.ndarray, table: np.ndarray, log_odds: np.ndarray) -> tuple[np.ndarray, ...]:
    """The probabilities of a gated choice, and the two factors that its posterior needs."""
    odds = look_up(fixed.decays(_WEIGHT_BITS), log_odds.max(0) - log_odds)
    given = np.floor(given * 2**28 / (table @ odds))
    return np.floor(odds * (table.T @ given) / 2**28) + 1, given, odds


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("kn,kn->n", a, b)


def _table(rows: np.ndarray) -> np.ndarray:
    """Rows that add up to about 2**16, with no zero."""
    counts = np.floor(np.clip(rows, 0, 1).astype(float) * 2**24) + 1
    return counts * 2**16 // counts.sum(-1, keepdims=True) + 1


def _labels(model: Model, level: int) -> np.ndarray:
    """Those in use. Above the roots there is one."""
    if level == model.config.depth:
        return np.arange(1)
    if model.mixing is None:
        return np.flatnonzero(model.active[level] > 0)
    return np.arange(model.config.label_counts[level])


def checked_prior(prior: Model) -> Model:
    """A model that the codec can use, in float32 NumPy arrays, as any machine would load it."""
    check_model(prior, "prior")
    config = prior.config
    if config.pyramid != lifting.HAAR or config.context is not context.neighbourhood:
        raise ValueError("prior: the codec needs the default pyramid and context function")
    if (size := max((prior.emissions.coefficients.shape[-1], *config.widths))) > LONGEST:
        raise ValueError(f"prior: the codec takes up to {LONGEST} regressors or units, got {size}")
    prior = jax.tree.map(lambda x: np.asarray(x, np.float32), prior)
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(prior)) or not prior.scale.all():
        raise ValueError("prior: it holds NaN or infinity, or a scale of zero")
    return prior


def identity(prior: Model) -> bytes:
    """Eight bytes that depend on all that the codec reads of a model from `checked_prior`."""
    config = prior.config
    digest = hashlib.sha256(bytes([config.depth, config.radius, config.neighbours or 0]))
    # Streams name their prior by this, so these arrays and their order can never change.
    parts = [prior.offset, prior.scale, prior.emissions.coefficients, prior.emissions.log_std]
    parts_too = [prior.transitions, prior.mixing, prior.scale_weights]
    if (own := prior.gates) is not None:
        parts_too += [
            own.whitening,
            *(x for layer in own.hidden for x in (layer.weight, layer.bias)),
        ]
        heads = filter(None, (own.labels, own.components, own.stds, own.details))
        parts_too += [x for head in heads for x in (head.weight, head.bias, head.slope)]
    later = [prior.bounds and prior.bounds.context, config.atoms or None]
    if own is not None and own.means is not None:
        later += [*own.means, prior.prior.log_std]
    later += [config.blocks or None]
    for part in (*parts, *parts_too, prior.active, config.label_counts, *later):
        digest.update(b"" if part is None else np.asarray(part, "<f4").tobytes())
    return digest.digest()[:8]
