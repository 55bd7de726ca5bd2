"""Denoising."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hipjax._core.compiling import each
from hipjax._core.devices import automatic
from hipjax._core.numerics import divide
from hipjax.data.inputs import Field, ImageLike
from hipjax.hip.model import Model
from hipjax.restore import noise as kinds
from hipjax.restore.denoiser import Denoiser, copies, correction, over_planes, packaged, resolve
from hipjax.restore.inputs import opened, random_like
from hipjax.restore.operators import Size

_PROBE = 0.1


@automatic
def denoise(
    image: ImageLike,
    sigma: ArrayLike | None = None,
    *,
    prior: Denoiser | Model | None = None,
    noise: kinds.Kind = "gaussian",
    missing: Field = None,
    key: Array | None = None,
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
        missing: booleans `[H, W]`, true at no-data pixels. They get a smooth fill.
        key: seeds the probe by which a prior without a cascade is weighed.
        channel_axis: that the last of three axes holds channels, though it is as long as a width.
    """
    found = opened(image, missing, channel_axis)
    planes, size, key = found.filled, found.size, jax.random.key(0) if key is None else key
    given = kinds.level(planes, found.missing, size, sigma, noise)
    sigma = jnp.where(given > 0, given, 1)
    if isinstance(prior, Model) and noise != "gaussian":
        raise ValueError(f"prior: {noise} noise needs one from restore.fit or restore.fit_noisy")
    denoiser = resolve(prior, sigma, sigma)
    gain = copies(planes)

    def change(white: Array) -> Array:
        return over_planes(
            lambda _, x: gain * _correction(key, denoiser, x / gain, size), size, white
        )

    white = kinds.whitened(planes, sigma, noise)
    if noise == "gaussian":
        return found.result(planes + given * change(white))
    white += change(white)
    if noise == "poisson":
        clean = kinds.mean_count(white) * sigma**2
    else:
        white *= jnp.sqrt(jnp.expm1(sigma**2))
        white = kinds.speckle_about(planes, white, sigma)
        clean = jnp.exp((white + change(white)) * sigma)
    return found.result(jnp.where(given > 0, clean, planes))


def _correction(key: Array, denoiser: Denoiser, noisy: Array, size: Size) -> Array:
    """A density learned from little data is noisy, so it is blended with the packaged cascade.

    The blend minimises Stein's unbiased estimate of the error, with one random probe for the
    divergence. So a prior counts as far as it helps on this image.
    """
    if denoiser.cascade is not None:
        return correction(denoiser, noisy, size)

    def both(image: Array) -> tuple[Array, Array]:
        return (usual := correction(packaged(), image, size)), correction(
            denoiser, image, size
        ) - usual

    probe = _PROBE * random_like(jax.random.normal, key, noisy, size)
    (usual, _), (apart, moved) = each(both, jnp.stack([noisy, noisy + probe]))
    divergence = ((moved - apart) * probe).mean() / _PROBE**2
    share = divide(-(usual * apart).mean() - divergence, (apart**2).mean())
    return usual + jnp.clip(share, 0, 1) * apart
