"""The BSDS300 8x8 patch benchmark, in nats a patch, beside a scikit-learn Gaussian mixture.

The protocol: grey patches are dequantised and divided by 256, each loses its mean, and the last
pixel, which the others then determine, is dropped. That leaves a density over 63 values.
"""

import argparse
import math
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.mixture import GaussianMixture

import hipjax as hj
from benchmarks.likelihood import read

SIDE = 8


def draw(rng, images, count):
    """Patches with their means removed."""
    each, patches = count // len(images), []
    for image in images:
        windows = np.lib.stride_tricks.sliding_window_view(image, (SIDE, SIDE))
        patches.append(windows[tuple(rng.integers(windows.shape[:2], size=(each, 2)).T)])
    patches = rng.permutation(np.concatenate(patches))
    patches = (patches + rng.random(patches.shape, np.float32)) / 256
    return patches - patches.mean((1, 2), keepdims=True)


def as_vectors(patches):
    return patches.reshape(len(patches), -1)[:, :-1]


def hip(rng, train, test):
    """Three Haar levels take a patch to its mean and 63 details, and the details are the data.

    Each patch is given a random mean, so the model learns the details alone. Scoring at mean zero
    and taking away the mean's own density leaves theirs. The map from the 63 kept pixels to the
    details has determinant 64.
    """
    means = 0.1 * rng.standard_normal((len(train), 1, 1), np.float32)
    config = hj.Config.paper(3, 12, components=48, neighbours=10, gates=(96, 64))
    phases = [hj.StepwiseEM(steps=2), hj.Gradient(steps=10, updates=500)]
    model, _ = hj.fit(jax.random.key(0), train + means, config, phases=phases)
    centre = model.offset[0] + model.scale[0] * model.coarsest.coefficients[0, 0, 0]
    std = model.scale[0] * jnp.exp(model.coarsest.log_std[0, 0])
    of_mean = jax.scipy.stats.norm.logpdf(0.0, centre, std)
    return float(hj.log_prob(model, test).mean() - of_mean) + math.log(SIDE**2)


def mixture(_, train, test):
    peer = GaussianMixture(200, max_iter=30, reg_covar=1e-7, random_state=0)
    return peer.fit(as_vectors(train[:200_000]).astype(float)).score(as_vectors(test))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bsds", type=Path, help="a folder that holds train/ and val/")
    bsds, rng = parser.parse_args().bsds, np.random.default_rng(0)
    train, test = draw(rng, read(bsds / "train"), 1_000_000), draw(rng, read(bsds / "val"), 250_000)
    for method in (hip, mixture):
        start = time.perf_counter()
        score = method(rng, train, test)
        print(
            f"{method.__name__}: {score:.1f} nats a patch, {time.perf_counter() - start:.0f} s",
            flush=True,
        )
