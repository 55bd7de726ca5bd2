"""Invertible image pyramids, on any height and width.

A level of `H x W` splits into a coarse image and three detail bands, each `ceil(H/2) x ceil(W/2)`.
The bands hold differences along rows, along columns, and along both. On an odd edge some details
do not exist: they are zero, and `present` says which.

>>> import jax.numpy as jnp
>>> image = jnp.arange(15.0).reshape(3, 5)
>>> pyramid, log_det = decompose(image, levels=2, lifting="cdf53")
>>> [d.shape for d in pyramid.details], pyramid.coarsest.shape
([(3, 2, 3), (3, 1, 2)], (1, 2))
>>> bool(jnp.allclose(reconstruct(pyramid, image.shape, "cdf53"), image))
True
"""

from hipjax.pyramid.lifting import CDF53, CDF97, GAUSSIAN, HAAR, Lifting, Step
from hipjax.pyramid.transform import (
    BANDS,
    Pyramid,
    decompose,
    level_shape,
    merge,
    present,
    reconstruct,
    split,
)

__all__ = [
    "BANDS",
    "CDF53",
    "CDF97",
    "GAUSSIAN",
    "HAAR",
    "Lifting",
    "Pyramid",
    "Step",
    "decompose",
    "level_shape",
    "merge",
    "present",
    "reconstruct",
    "split",
]
