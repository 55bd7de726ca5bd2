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
import optax
from PIL import Image
from skimage.filters import gaussian

import hipjax as hj
from hipjax import priors
from hipjax.hip.config import WITHOUT_EXTRAS

CONFIGS = {
    "natural-grey": hj.Config(
        radius=2,
        neighbours=10,
        labels=12,
        components=48,
        scales=2,
        gates=(128, 64),
        levels=5,
        **WITHOUT_EXTRAS,
    ),
    "natural-colour": hj.Config(
        channels=3,
        neighbours=6,
        labels=8,
        components=28,
        scales=2,
        gates=(128, 48),
        levels=5,
        **WITHOUT_EXTRAS,
    ),
}
SETTLING = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.adam(optax.warmup_cosine_decay_schedule(0, 2e-3, 100, 6000), b2=0.99),
)
# Each stage lists the versions of every image that it trains on, and its phases.
STAGES = {
    "natural-grey": [
        (
            ["plain"] * 3 + ["reduced", "softened"],
            [hj.StepwiseEM(steps=2), hj.Gradient(steps=24, updates=1150)],
        ),
        (["plain"] * 4 + ["reduced"], [hj.Gradient(SETTLING, steps=10, updates=600)]),
    ],
    "natural-colour": [
        (
            ["noisy", "reduced", "reduced", "softened"],
            [hj.StepwiseEM(steps=2), hj.Gradient(steps=24, updates=1400, batch=2**16)],
        ),
    ],
}


def altered(rng, pixels, version):
    """An 8-bit version of `[H, W, C]` pixels, turned, flipped and moved off the block grid."""
    pixels = pixels[rng.integers(8) :, rng.integers(8) :].astype(np.float32)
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
    if version != "plain":
        # Demosaicing makes a camera's noise partly common to the channels, and partly smooth.
        own = gaussian(rng.normal(size=pixels.shape), rng.uniform(0, 1), channel_axis=-1)
        common = rng.normal(size=(*pixels.shape[:2], 1))
        least, usual = {"reduced": (0, 0.4), "softened": (0, 1), "noisy": (0.4, 0.8)}[version]
        grain = (least + rng.exponential(usual)) * own / own.std() + rng.exponential(usual) * common
        pixels = rng.uniform(0.6, 1.2) * (pixels - 110) + 110 + grain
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


def train(name, folder, stage, start):
    config, (versions, phases), rng = (
        CONFIGS[name],
        STAGES[name][stage],
        np.random.default_rng(stage),
    )
    mode, paths = "RGB" if config.channels else "L", sorted(folder.glob("*.jpg"))
    originals = [np.atleast_3d(Image.open(path).convert(mode)) for path in paths]
    images = [altered(rng, image, version) for image in originals for version in versions]
    return compressible(
        hj.fit(jax.random.key(stage), images, config, phases=phases, start=start)[0]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CONFIGS)
    parser.add_argument("bsds", type=Path, help="a folder that holds train/")
    arguments = parser.parse_args()
    model = None
    for stage in range(len(STAGES[arguments.name])):
        model = train(arguments.name, arguments.bsds / "train", stage, model)
    hj.save(next_edition(arguments.name), model)
