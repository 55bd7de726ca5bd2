"""Rebuild the packaged denoiser from BSDS `train` alone, less every twentieth image."""

import argparse
import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

import hipjax as hj
from hipjax import priors
from hipjax.hip.config import WITHOUT_EXTRAS
from hipjax.hip.context import contrasts
from hipjax.hip.gates import LEAST_ENERGY, Gates
from hipjax.restore.cascade import UPDATES, CascadeError, Crops
from hipjax.restore.denoiser import Cascade, Denoiser
from hipjax.restore.scores import LEVELS
from hipjax.train.loop import train
from scripts.train_priors import compressible, next_edition

CONFIG = hj.Config(
    levels=LEVELS,
    context=contrasts,
    radius=2,
    neighbours=6,
    labels=4,
    components=24,
    gates=(96, 40),
    grow=None,
    **WITHOUT_EXTRAS,
)
STAGES = 8


def versions(folder):
    """Grey images in four orientations, one of them reduced, and a reduced one in colour."""
    rng, images = np.random.default_rng(0), []
    for number, path in enumerate(sorted(folder.glob("*.jpg"))):
        picture = Image.open(path)
        size = (rng.uniform(0.5, 0.9) * np.array(picture.size)).astype(int).tolist()
        reduced = picture.resize(size, Image.Resampling.BICUBIC)
        grey = [np.asarray(x.convert("L")) for x in (picture, picture, picture, reduced)]
        if number % 20:
            images += [np.rot90(x.T if rng.integers(2) else x, rng.integers(4)) for x in grey]
            images.append(np.asarray(reduced))
    return images


def density(images):
    key = jax.random.key(0)
    noisy = Crops(key, images, (4, 60)).noisy(16000)
    phases = [hj.StepwiseEM(steps=1), hj.Gradient(steps=16, updates=1000, batch=2**14)]
    return steadied(hj.fit(key, noisy, CONFIG, phases=phases)[0])


def steadied(model):
    """With gates that tell no contexts apart which are much calmer than the noise.

    Gates see a context's shape whatever its contrast. Their gradient would therefore grow without
    bound where an image is flat and free of noise, as saturated or already restored parts are.
    """
    # The Haar pyramid of white noise is white, so only the shared centre pixel correlates it.
    others, details = (2 * CONFIG.radius + 1) ** 2 - 1, np.tile([4, 4, 16], CONFIG.neighbours)
    covariance = np.diag(np.concatenate([np.ones(others), details]))
    covariance[:others, :others] += 1
    rows = np.asarray(model.gates.whitening / model.scale)
    energy = np.einsum("lij,jk,lik->l", rows, covariance, rows) / len(covariance)
    least = 0.3 * energy * 0.25 ** np.arange(1, LEVELS + 1)
    return dataclasses.replace(model, gates=with_least_energy(model.gates, jnp.asarray(least)))


def with_least_energy(gates, least):
    """The same gates, but as if `LEAST_ENERGY` were `least` on each level."""
    log_gain, (first, *later) = 0.5 * jnp.log(jnp.minimum(LEAST_ENERGY / least, 1)), gates.hidden

    def moved(part, slope):
        return part._replace(bias=part.bias - slope * log_gain[:, None])

    hidden = (moved(first, first.weight[..., -1]), *later)
    heads = (moved(head, head.slope) for head in gates[2:])
    return Gates(gates.whitening * jnp.exp(log_gain)[:, None, None], hidden, *heads)


def cascade(images, model, callback=None):
    stack = jax.tree.map(lambda x: jnp.stack([x] * STAGES), model)
    start = Cascade(stack, jnp.linspace(0, 0.7, STAGES), jnp.full(STAGES, 0.2), jnp.ones(STAGES))
    crops = Crops(jax.random.key(1), images, (7, 65))
    phases, first = [hj.Gradient(steps=800, updates=UPDATES)], Denoiser(model, start)
    return train(phases, first, CascadeError(crops, 1.2e-3), callback=callback)[0].cascade


def packed(model, trained):
    return compressible(model), (jax.vmap(compressible)(trained.models), *trained[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bsds", type=Path, help="a folder that holds train/")
    images = versions(parser.parse_args().bsds / "train")
    model = density(images)
    outdated = priors.editions("denoiser")
    hj.save(next_edition("denoiser"), packed(model, cascade(images, model)))
    for path in outdated:  # No stream names a denoiser.
        path.unlink()
