"""A Gaussian for each class over the means of an image's feature maps.

The classes share the shape of their covariance, and each has its own size.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.compiling import Static
from hipjax._core.numerics import contract, divide, widened
from hipjax.data.batch import Map, Planes
from hipjax.features.extractor import Extractor, Sites, coarser, maps

WINDOW = 64
"""The side of the largest windows whose means are taken."""


class Gaussians(NamedTuple):
    """Those of the classes, and last that of all of them together.

    Attributes:
        centre, whitening: `[depth]` and `[depth, depth]`, which take a vector to unit covariance.
        means, variances: `[classes + 1, depth]` and `[classes + 1]`, of whitened vectors.
        pixels: the area of the images that those variances are for. Smaller ones vary more.
    """

    centre: Array
    whitening: Array
    means: Array
    variances: Array
    pixels: Array


class Pooled(NamedTuple):
    """Class densities on features."""

    extractor: Extractor
    gaussians: Gaussians


def cells(extractor: Extractor, planes: Planes, side: int) -> Sites:
    """The means of all the maps over blocks of `side` pixels, side by side."""
    found = [
        x if x.stride > side else coarser(x, side // x.stride)
        for x in maps(extractor, planes, "texture")
    ]
    height, width = (-(-n // side) for n in planes.pixels.shape[2:])

    def on_grid(x: Array, stride: int) -> Array:
        return x.repeat(stride // side, 1).repeat(stride // side, 2)[:, :height, :width]

    values = jnp.concatenate([on_grid(x.values, x.stride) for x in found], -1)
    return Sites(values, on_grid(found[0].weights, found[0].stride), side)


def windows(given: tuple[Extractor, Static], planes: Planes) -> tuple[Map, Map]:
    """Each window's means, and the pixels that they are over."""
    values, weights, side = cells(given[0], planes, given[1].value)
    return Map(values, side), Map(weights * side**2, side)


def sums(extractor: Extractor, planes: Planes) -> tuple[Array, Array]:
    """The features' sum over pixels, and the number of those."""
    values, weights, side = cells(extractor, planes, WINDOW)
    pixels = jnp.where(planes.in_core(side), weights * side**2, 0)
    return contract("nyxd,nyx->nd", values, pixels), pixels.sum((1, 2))


def distances(gaussians: Gaussians, vectors: Array) -> Array:
    """`[..., classes + 1]`: each whitened vector's mean squared distance from each mean."""
    own = widened(gaussians, vectors.dtype)
    white = contract(
        "nd,de->ne", vectors.reshape(-1, len(own.centre)) - own.centre[None], own.whitening
    )
    squares = (white**2).sum(1)[:, None] + (own.means**2).sum(1)[None]
    found = jnp.maximum(squares - 2 * contract("nd,cd->nc", white, own.means), 0)
    return found.reshape(*vectors.shape[:-1], len(own.means)) / len(own.centre)


def log_probs(gaussians: Gaussians, distances: Array, pixels: Array) -> tuple[Array, Array]:
    """Log-densities `[N, classes + 1]`, and those distances over what is usual for each class."""
    inflation = jnp.maximum(divide(gaussians.pixels, pixels), 1)[:, None]
    variances = gaussians.variances[None] * inflation
    relative = jnp.where(pixels[:, None] > 0, distances / variances, 0)
    own = -len(gaussians.centre) / 2 * (relative + jnp.log(2 * math.pi * variances))
    log_det = jnp.log(jnp.diagonal(gaussians.whitening)).sum()
    return jnp.where(pixels[:, None] > 0, own + log_det, 0), relative


def fit(vectors: np.ndarray, pixels: np.ndarray, labels: np.ndarray, classes: int) -> Gaussians:
    """From windows, in NumPy. The variances are left at 1, for held-out images to set."""
    vectors, weights = vectors.astype(float), pixels.astype(float) / pixels.max()
    members = (labels == np.arange(classes)[:, None]) * weights
    centre = weights @ vectors / weights.sum()
    means = members @ (vectors - centre) / np.maximum(members.sum(1, keepdims=True), 1e-9)
    away = (vectors - centre - means[labels]) * np.sqrt(weights)[:, None]
    freedom, depth = max(weights.sum() - classes, 1), len(centre)
    covariance = away.T @ away / freedom
    # A feature that is constant within the classes still gets some of its spread between them.
    variances = np.diag(covariance) + (1e-3 + 0.1 / freedom) * means.var(0)
    variances += 1e-4 * variances.mean() + 1e-12 * np.mean(centre**2) + 1e-30
    shrinkage = max(depth / (depth + 4 * freedom), 0.02)
    factor = np.linalg.cholesky((1 - shrinkage) * covariance + shrinkage * np.diag(variances))
    whitening = np.linalg.inv(factor).T
    means = np.vstack([means, means.mean(0)]) @ whitening
    return Gaussians(centre, whitening, means, np.ones(classes + 1), np.ones(()))  # type: ignore[arg-type]
