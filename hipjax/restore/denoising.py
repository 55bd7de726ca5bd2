"""Denoising."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from hipjax.hip.model import Model
from hipjax.restore import noise as kinds
from hipjax.restore.denoiser import Denoiser, copies, correction, over_planes, resolve
from hipjax.restore.inputs import planes_of, shaped_like


def denoise(
    image: Any,
    sigma: Any = None,
    *,
    prior: Denoiser | Model | None = None,
    noise: kinds.Kind = "gaussian",
) -> Array:
    """An estimate of the clean image, as floats in the same shape and units.

    Args:
        image: `[H, W]` or `[H, W, C]`.
        sigma: the noise's level. By default it is estimated.
        prior: from `restore.fit` or `restore.fit_noisy`, or a `Model` of clean images in these
            units. By default, the packaged one for photographs.
        noise: its deviation at a clean value `x` is `sigma` for "gaussian", `sigma * sqrt(x)` for
            "poisson" and `sigma * x` for "speckle". So photon counts have `sigma=1`, and radar
            intensities have one over the root of the number of looks.
    """
    planes = planes_of(image)
    given = kinds.level(planes, sigma, noise)
    sigma = jnp.where(given > 0, given, 1)
    if isinstance(prior, Model) and noise != "gaussian":
        raise ValueError(f"prior: {noise} noise needs one from restore.fit or restore.fit_noisy")
    denoiser = resolve(prior, sigma, sigma)
    gain = copies(planes)

    def change(white: Array) -> Array:
        return over_planes(lambda plane: gain * correction(denoiser, plane / gain), white)

    white = kinds.whitened(planes, sigma, noise)
    if noise == "gaussian":
        return shaped_like(planes + given * change(white), image)
    white += change(white)
    if noise == "poisson":
        clean = kinds.mean_count(white) * sigma**2
    else:
        white *= jnp.sqrt(jnp.expm1(sigma**2))
        if denoiser.cascade is not None:  # One that saw the noisy logs already allows for the tail.
            white = kinds.speckle_about(planes, white, sigma)
            white = (white + change(white)) * sigma
        clean = jnp.exp(white)
    return shaped_like(jnp.where(given > 0, clean, planes), image)
