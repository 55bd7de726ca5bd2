"""A convolutional network predicts each label's mean and std, and learns through the tree."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm
from skimage import data

import hipjax as hj

LEVELS, LABELS, WIDTH = 3, 4, 16


def init(key):
    """One network serves all levels; each level has its own biases and transitions."""
    first, second = jax.random.split(key)
    return {
        "filters": 0.5 * jax.random.normal(first, (3, 3, 1, WIDTH)),
        "readout": 0.01 * jax.random.normal(second, (3, 3, 2 * WIDTH, 2 * LABELS * 3)),
        "log_std": np.tile(np.linspace(-4, -1, LABELS, dtype="f")[:, None], (LEVELS, 1, 3)),
        "logits": [*[np.eye(LABELS, dtype="f")] * (LEVELS - 1), np.zeros(LABELS, "f")],
    }


def convolve(x, kernel):
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], mode="edge")
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"), precision="highest"
    )


def log_prob(parameters, images):
    def emission(level):
        filters = parameters["filters"] - parameters["filters"].mean((0, 1), keepdims=True)
        edges = convolve(level.coarse, filters)
        features = jnp.concatenate([edges, jnp.log(0.01 + edges**2) / 20], axis=-1)
        outputs = convolve(features, parameters["readout"]).reshape(*edges.shape[:3], 2, LABELS, 3)
        mean, log_std = jnp.unstack(outputs, axis=3)
        log_std += parameters["log_std"][level.number][None, None, None]
        return hj.emissions.gaussian(level, mean * jnp.exp(log_std), log_std)

    transitions = [jax.nn.softmax(logits) for logits in parameters["logits"]]
    return hj.emissions.log_prob(emission, transitions, norm.logpdf, images)


def bits_per_pixel(parameters, patches):
    """The network sees pixels over 64, less 2; the Jacobian of that is six bits a pixel."""
    return -log_prob(parameters, patches / 64 - 2).sum() / patches.size / jnp.log(2.0) + 6


def main(steps=400):
    """Bits per pixel on held-out patches, before and after training."""
    key = jax.random.key(0)
    photo = hj.dequantise(key, data.camera())
    patches = photo.reshape(16, 32, 16, 32).swapaxes(1, 2).reshape(-1, 32, 32)
    train, held_out = patches[::2], patches[1::2]
    optimiser, start = optax.adam(optax.cosine_decay_schedule(0.02, steps)), init(key)

    def step(carry, key):
        parameters, state = carry
        gradient = jax.grad(bits_per_pixel)(parameters, jax.random.choice(key, train, (16,)))
        updates, state = optimiser.update(gradient, state)
        return (optax.apply_updates(parameters, updates), state), None

    (end, _), _ = jax.lax.scan(step, (start, optimiser.init(start)), jax.random.split(key, steps))
    return [float(jax.jit(bits_per_pixel)(parameters, held_out)) for parameters in (start, end)]


if __name__ == "__main__":
    print("{:.2f} bits per pixel before training, {:.2f} after".format(*main()))
