"""Make a new edition of a packaged prior, by training the first one further on BSDS `train` alone.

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
from hipjax.hip.model import blank

BLOCK = 16
"""The side of a JPEG file's blocks of chroma."""

# For each prior: the versions of every image, the side to which they are cropped, and the updates.
RECIPES = {
    "natural-grey": (["aligned"] * 4 + ["plain", "reduced", "reduced", "softened"], 256, 4000),
    "natural-colour": (
        ["aligned", "plain", "noisy", "reduced", "reduced", "softened"] * 2,
        128,
        2500,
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


def extended(old):
    """The same details, with gated means, bounds and coarsest neighbours to be learned."""
    extras = {"gated_means": True, "bounded": True, "coarsest_neighbours": 10}
    new = blank(dataclasses.replace(old.config, **extras), old.offset, old.scale)
    return dataclasses.replace(
        old,
        config=new.config,
        gates=old.gates._replace(means=new.gates.means),
        bounds=jax.tree.map(jnp.zeros_like, new.bounds),
        coarsest=new.coarsest,
        prior=old.prior._replace(coarsest=new.prior.coarsest),
    )


def with_blocks(old):
    """The same density, with each site's place in its block as regressors that nothing reads."""
    config = dataclasses.replace(old.config, blocks=True)
    (first, *later), count = old.gates.hidden, config.positional

    def inserted(x, at, axis=-1):
        return jnp.insert(x, np.full(count, at), 0, axis)

    new = 1 + np.arange(count)
    moments = inserted(inserted(old.prior.moments, 1), 1, -2).at[..., new, new].set(1)
    first = first._replace(weight=inserted(first.weight, old.gates.whitening.shape[-1]))
    return dataclasses.replace(
        old,
        config=config,
        emissions=old.emissions._replace(coefficients=inserted(old.emissions.coefficients, 1)),
        gates=old.gates._replace(hidden=(first, *later)),
        prior=old.prior._replace(moments=moments),
        bounds=old.bounds._replace(context=inserted(old.bounds.context, 0)),
    )


def train(name, folder, start, seed):
    (versions, side, updates), rng = RECIPES[name], np.random.default_rng(seed)
    mode, paths = "RGB" if start.config.channels else "L", sorted(folder.glob("*.jpg"))
    originals = [np.atleast_3d(Image.open(path).convert(mode)) for path in paths]
    images = [altered(rng, image, version, side) for image in originals for version in versions]
    phases = [hj.EarlyStopping(shifts=False, steps=12, updates=updates, rate=2e-3)]
    return compressible(hj.fit(jax.random.key(0), images, phases=phases, start=start)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("bsds", type=Path, help="a folder that holds train/")
    arguments = parser.parse_args()
    name, folder = arguments.name, arguments.bsds / "train"
    model = train(name, folder, extended(jax.device_put(priors.read(priors.editions(name)[0]))), 0)
    if name == "natural-grey":
        model = train(name, folder, with_blocks(model), 1)
    hj.save(next_edition(name), model)
