"""A HIP prior as a loss term: an Equinox network learns to denoise without seeing a clean image."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from skimage import data

import hipjax as hj

SIGMA = 20.0

PRIOR_WEIGHT = 0.3
"""Below one, since the most probable image under the full prior is too smooth."""


def network(key):
    first, second = jax.random.split(key)
    layers = [
        eqx.nn.Conv2d(1, 16, 5, padding=2, use_bias=False, padding_mode="REPLICATE", key=first),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.Conv2d(16, 1, 5, padding=2, use_bias=False, padding_mode="REPLICATE", key=second),
    ]
    return eqx.nn.Sequential(layers)


def denoise(net, noisy):
    centred = noisy - noisy.mean((1, 2), keepdims=True)
    return noisy + jax.vmap(net)(centred[:, None])[:, 0]


def loss(net, prior, noisy):
    """A negative log-posterior, in nats a pixel."""
    estimate = denoise(net, noisy)
    misfit = jnp.mean((estimate - noisy) ** 2) / (2 * SIGMA**2)
    return misfit - PRIOR_WEIGHT * hj.log_prob(prior, estimate).sum() / noisy.size


def main(prior, steps=300):
    """Root mean square error of held-out patches, noisy and denoised."""
    keys = jax.random.split(jax.random.key(0), 2)
    clean = jnp.asarray(data.camera(), float).reshape(16, 32, 16, 32).swapaxes(1, 2)
    clean = clean.reshape(-1, 32, 32)
    noisy = clean + SIGMA * jax.random.normal(keys[0], clean.shape)
    net, optimiser = network(keys[1]), optax.adam(optax.cosine_decay_schedule(0.01, steps))
    state = optimiser.init(eqx.filter(net, eqx.is_array))

    @eqx.filter_jit
    def step(net, state, prior, batch):
        updates, state = optimiser.update(eqx.filter_grad(loss)(net, prior, batch), state)
        return eqx.apply_updates(net, updates), state

    for index in range(steps):
        net, state = step(net, state, prior, noisy[2 * (index % 16) :: 32])
    estimates = noisy[1::2], denoise(net, noisy[1::2])
    return [float(jnp.sqrt(jnp.mean((x - clean[1::2]) ** 2))) for x in estimates]


if __name__ == "__main__":
    print("RMS error {:.1f} noisy, {:.1f} denoised".format(*main(hj.pretrained("natural-grey"))))
