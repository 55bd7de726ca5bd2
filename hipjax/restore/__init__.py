"""Denoising, inpainting, upscaling, deblurring and fusion, by the gradient of a HIP density."""

from hipjax.restore.denoiser import Denoiser, from_model, packaged
from hipjax.restore.denoising import denoise
from hipjax.restore.noise import estimate_sigma
from hipjax.restore.problems import deblur, fuse, inpaint, upscale
from hipjax.restore.solver import Uncertain, solve, uncertainty
from hipjax.restore.training import fit, fit_noisy

__all__ = [
    "Denoiser",
    "Uncertain",
    "deblur",
    "denoise",
    "estimate_sigma",
    "fit",
    "fit_noisy",
    "from_model",
    "fuse",
    "inpaint",
    "packaged",
    "solve",
    "uncertainty",
    "upscale",
]
