"""Denoising."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from hipjax import chunks
from hipjax.hip.model import Model
from hipjax.numerics import divide
from hipjax.restore import noise as kinds
from hipjax.restore.denoiser import Denoiser, copies, correction, over_planes, packaged, resolve
from hipjax.restore.inputs import masked_like, opened

_PROBE = 0.1


def denoise(
    image: Any,
    sigma: Any = None,
    *,
    prior: Denoiser | Model | None = None,
    noise: kinds.Kind = "gaussian",
    channel_axis: bool = False,
) -> Any:
    """An estimate of the clean image, as floats in the same shape and units.

    Args:
        image: `[H, W]` or `[H, W, C]`. Pixels masked in any channel stay masked, in all.
        sigma: the noise's level. By default it is estimated.
        prior: from `restore.fit` or `restore.fit_noisy`, or a `Model` of clean images in these
            units. By default, the packaged one for photographs.
        noise: its deviation at a clean value `x` is `sigma` for "gaussian", `sigma * sqrt(x)` for
            "poisson" and `sigma * x` for "speckle". So photon counts have `sigma=1`, and radar
            intensities have one over the root of the number of looks.
        channel_axis: that the last of three axes holds channels, though it is as long as a width.
    """
    planes, missing = opened(image, None, channel_axis)
    given = kinds.level(planes, sigma, noise, missing)
    sigma = jnp.where(given > 0, given, 1)
    if isinstance(prior, Model) and noise != "gaussian":
        raise ValueError(f"prior: {noise} noise needs one from restore.fit or restore.fit_noisy")
    denoiser = resolve(prior, sigma, sigma)
    gain = copies(planes)

    def change(white: Array) -> Array:
        return over_planes(lambda plane: gain * _correction(denoiser, plane / gain), white)

    white = kinds.whitened(planes, sigma, noise)
    if noise == "gaussian":
        return masked_like(planes + given * change(white), image)
    white += change(white)
    if noise == "poisson":
        clean = kinds.mean_count(white) * sigma**2
    else:
        white *= jnp.sqrt(jnp.expm1(sigma**2))
        white = kinds.speckle_about(planes, white, sigma)
        clean = jnp.exp((white + change(white)) * sigma)
    return masked_like(jnp.where(given > 0, clean, planes), image)


def _correction(denoiser: Denoiser, noisy: Array) -> Array:
    """A density learned from little data is noisy, so it is blended with the packaged cascade.

    The blend minimises Stein's unbiased estimate of the error, with one random probe for the
    divergence. So a prior counts as far as it helps on this image.
    """
    if denoiser.cascade is not None:
        return correction(denoiser, noisy)

    def both(image: Array) -> tuple[Array, Array]:
        return (usual := correction(packaged(), image)), correction(denoiser, image) - usual

    probe = _PROBE * jax.random.normal(jax.random.key(0), noisy.shape, noisy.dtype)
    (usual, _), (apart, moved) = chunks.each(both, jnp.stack([noisy, noisy + probe]))
    divergence = ((moved - apart) * probe).mean() / _PROBE**2
    share = divide(-(usual * apart).mean() - divergence, (apart**2).mean())
    return usual + jnp.clip(share, 0, 1) * apart
