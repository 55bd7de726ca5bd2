"""Degraded images, and the peers' answers, made without hipjax."""

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import restoration

SHIFTS = np.array([[0, 0], [0, 0.5], [0.5, 0], [0.5, 0.5]])


def psnr(estimate, clean, border=0):
    inside = np.s_[border : clean.shape[0] - border, border : clean.shape[1] - border]
    return -10 * np.log10(np.mean((np.clip(estimate, 0, 255) - clean)[inside] ** 2) / 255**2)


def bicubic(image, scale):
    size = [round(n * scale) for n in image.shape[::-1]]
    return np.asarray(Image.fromarray(np.float32(image)).resize(size, Image.Resampling.BICUBIC))


def kernels():
    """A Gaussian of 1.6 pixels, and a diagonal streak of 11."""
    bell = np.exp(-0.5 * (np.arange(-7, 8) / 1.6) ** 2)
    return {"Gaussian": np.outer(bell, bell) / bell.sum() ** 2, "motion": np.eye(11) / 11}


def blurred(rng, clean, kernel, sigma):
    """With wrap-around, as the Wiener filter assumes."""
    return ndimage.convolve(clean, kernel, mode="wrap") + sigma * rng.normal(size=clean.shape)


def best_wiener(image, kernel, clean):
    trials = (restoration.wiener(image, kernel, b, clip=False) for b in np.geomspace(1e-4, 1, 17))
    return max(trials, key=lambda trial: psnr(trial, clean))


def frames(rng, clean, sigma):
    """Four frames of half the size, which are means over 2x2 pixels at each offset."""
    height, width = clean.shape
    wide = np.pad(clean, (0, 1), "edge")
    moved = np.stack([wide[y : y + height, x : x + width] for y, x in (2 * SHIFTS).astype(int)])
    small = moved.reshape(4, height // 2, 2, width // 2, 2).mean((2, 4))
    return small + sigma * rng.normal(size=small.shape)


def shift_and_add(frames):
    large = frames.repeat(2, 1).repeat(2, 2)
    moved = [ndimage.shift(x, 2 * s, mode="nearest") for x, s in zip(large, SHIFTS, strict=True)]
    return np.mean(moved, 0)
