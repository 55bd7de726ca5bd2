"""Make a new edition of a packaged prior, from BSDS `train` alone.

BSDS images are JPEG files. A model of them alone would rely on the block grid and the smoothed
chroma, and do badly on other photographs. So each image is also used in altered versions.
"""

import argparse
import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from skimage.filters import gaussian

import hipjax as hj
from hipjax import priors

BLOCK = 16
"""The side of a JPEG file's blocks of chroma."""

CONFIGS = {
    "natural-grey": hj.Config(
        levels=5, labels=4, components=16, radius=1, neighbours=6, gates=(112, 64), blocks=True
    ),
    "natural-colour": hj.Config(
        levels=5, labels=4, components=16, radius=1, neighbours=4, gates=(112, 64), blocks=False
    ),
}

# For each prior: the versions of every image, the side to which they are cropped, and the updates.
RECIPES = {
    "natural-grey": (["aligned"] * 4 + ["plain", "reduced", "reduced", "softened"], 256, 3500),
    "natural-colour": (
        ["aligned", "plain", "noisy", "reduced", "reduced", "softened"] * 2,
        128,
        1800,
    ),
}


def altered(rng, pixels, version, side):
    """An 8-bit version of `[H, W, C]` pixels, turned and flipped. One stays on the block grid."""
    if version != "aligned":
        pixels = pixels[rng.integers(BLOCK) :, rng.integers(BLOCK) :].astype(np.float32)
    if version == "reduced":  # Leaves no trace of blocks, and brings chroma up to full sharpness.
        size = tuple((rng.uniform(0.4, 0.8) * np.array(pixels.shape[1::-1])).astype(int))
        method = rng.choice(
            [Image.Resampling.BOX, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS]
        )
        planes = [
            Image.fromarray(plane).resize(size, method) for plane in np.moveaxis(pixels, -1, 0)
        ]
        pixels = np.stack(planes, -1)
    elif version == "softened":  # As from a sensor that outresolves its lens.
        pixels = gaussian(pixels, rng.uniform(0.5, 1.2), channel_axis=-1)
    if version not in ("aligned", "plain"):
        # Demosaicing makes a camera's noise partly common to the channels, and partly smooth.
        own = gaussian(rng.normal(size=pixels.shape), rng.uniform(0, 1), channel_axis=-1)
        common = rng.normal(size=(*pixels.shape[:2], 1))
        least, usual = {"reduced": (0, 0.4), "softened": (0, 1), "noisy": (0.4, 0.8)}[version]
        grain = (least + rng.exponential(usual)) * own / own.std() + rng.exponential(usual) * common
        pixels = rng.uniform(0.6, 1.2) * (pixels - 110) + 110 + grain
    top, left = (BLOCK * rng.integers(max(n - side, 0) // BLOCK + 1) for n in pixels.shape[:2])
    pixels = pixels[top : top + side, left : left + side]
    pixels = pixels[:, ::-1] if rng.integers(2) else pixels
    return np.rot90(pixels, rng.integers(4)).round().clip(0, 255).astype(np.uint8).squeeze()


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


def next_edition(name):
    """A new file: compressed streams need the old ones."""
    last = max((int(path.suffixes[0][1:]) for path in priors.editions(name)), default=0)
    return priors.FOLDER / f"{name}.{last + 1}.npz"


def train(name, folder):
    (versions, side, updates), rng = RECIPES[name], np.random.default_rng(0)
    config = dataclasses.replace(CONFIGS[name], position=False, atoms=0)
    mode, paths = "L" if name == "natural-grey" else "RGB", sorted(folder.glob("*.jpg"))
    originals = [np.atleast_3d(Image.open(path).convert(mode)) for path in paths]
    images = [altered(rng, image, version, side) for image in originals for version in versions]
    phases = [hj.EarlyStopping(shifts=False, steps=32, updates=updates, rate=5e-3)]
    return compressible(hj.fit(jax.random.key(0), images, config, phases=phases)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("bsds", type=Path, help="a folder that holds train/")
    arguments = parser.parse_args()
    hj.save(next_edition(arguments.name), train(arguments.name, arguments.bsds / "train"))
