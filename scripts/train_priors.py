"""Rebuild a packaged prior from BSDS `train` alone.

BSDS images are JPEG files. A model of them as they are would learn the block grid and the smoothed
chroma, and do badly on other photographs. So each image is used in several altered versions.
"""

import argparse
import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageFilter

import hipjax as hj

RECIPES = {
    "natural-grey": {
        "mode": "L",
        "versions": ["plain", "plain", "plain", "reduced", "softened"],
        "config": hj.Config(radius=2, neighbours=10, labels=12, components=48, gates=(96, 64)),
        "gradient": hj.Gradient(steps=20, updates=1200),
    },
    "natural-colour": {
        "mode": "RGB",
        "versions": ["noisy", "reduced", "reduced", "softened"],
        "config": hj.Config(neighbours=6, labels=8, components=24, scales=2, gates=(96, 48)),
        "gradient": hj.Gradient(steps=20, updates=1100, batch=2**16),
    },
}


def altered(rng, image, version):
    """An 8-bit version of a Pillow image, turned, flipped and moved off the block grid."""
    noise = 0.0
    if version == "reduced":  # Leaves no trace of blocks, and brings chroma up to full sharpness.
        size = (rng.uniform(0.4, 0.8) * np.array(image.size)).astype(int)
        filters = Image.Resampling.BOX, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS
        image, noise = image.resize(tuple(size), filters[rng.integers(3)]), rng.exponential(0.5)
    elif version == "softened":  # As from a sensor that outresolves its lens.
        image, noise = (
            image.filter(ImageFilter.GaussianBlur(rng.uniform(0.4, 1.2))),
            rng.exponential(1),
        )
    elif version == "noisy":
        noise = 0.3 + rng.exponential(0.7)
    pixels = np.asarray(image, float)[rng.integers(8) :, rng.integers(8) :]
    if version != "plain":
        grain = rng.normal(size=pixels.shape)
        if pixels.ndim == 3:  # Demosaicing makes a camera's noise partly common to the channels.
            grain += rng.uniform(0, 2) * rng.normal(size=(*pixels.shape[:2], 1))
        # A change of contrast would otherwise leave gaps in the histogram.
        pixels += rng.uniform(-0.5, 0.5, pixels.shape)
        pixels = rng.uniform(0.6, 1.2) * (pixels - 110) + 110 + noise * grain
    pixels = pixels[:, ::-1] if rng.integers(2) else pixels
    return np.rot90(pixels, rng.integers(4)).round().clip(0, 255).astype(np.uint8)


def compressible(model):
    """Round the large arrays to 11 significant bits, so that the file compresses to half."""

    def rounded(x):
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)

    # The larger diagonal keeps the rounded moments positive definite.
    moments = model.prior.moments * (1 + 0.005 * jnp.eye(model.prior.moments.shape[-1]))
    return dataclasses.replace(
        model,
        emissions=jax.tree.map(rounded, model.emissions),
        gates=jax.tree.map(rounded, model.gates)._replace(whitening=model.gates.whitening),
        prior=model.prior._replace(moments=rounded(moments)),
    )


def train(name, folder):
    recipe, rng = RECIPES[name], np.random.default_rng(0)
    originals = [Image.open(path).convert(recipe["mode"]) for path in sorted(folder.glob("*.jpg"))]
    images = [altered(rng, image, version) for image in originals for version in recipe["versions"]]
    config = dataclasses.replace(recipe["config"], grow=None)
    phases = [hj.StepwiseEM(steps=2), recipe["gradient"]]
    return compressible(hj.fit(jax.random.key(0), images, config, phases=phases)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("bsds", type=Path, help="a folder that holds train/")
    arguments = parser.parse_args()
    target = Path(__file__).parents[1] / "hipjax" / "priors" / f"{arguments.name}.npz"
    hj.save(target, train(arguments.name, arguments.bsds / "train"))
