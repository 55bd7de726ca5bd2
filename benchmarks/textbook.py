"""The paper's model as one would first write it in JAX: grey, Haar, and sides of whole trees.

Parameters are those of `hipjax.paper_parameters`, and images are standardised `[N, H, W]`. The
coarsest image is left out.
"""

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import solve_triangular

ADAM = optax.adam(1e-4)


def split(images):
    a, b, c, d = (images[:, y::2, x::2] for y in (0, 1) for x in (0, 1))
    details = (b + d - a - c) / 2, (c + d - a - b) / 2, a + d - b - c
    return (a + b + c + d) / 4, jnp.stack(details, -1)


def merge(coarse, details):
    across, down, both = jnp.unstack(details, axis=-1)
    rows = [
        [coarse + (x * across + y * down) / 2 + x * y * both / 4 for x in (-1, 1)] for y in (-1, 1)
    ]
    count, height, width = coarse.shape
    return jnp.array(rows).transpose(2, 3, 0, 4, 1).reshape(count, 2 * height, 2 * width)


def context(coarse):
    _, height, width = coarse.shape
    wide = jnp.pad(coarse, [(0, 0), (1, 1), (1, 1)], "edge")
    around = [wide[:, y : y + height, x : x + width] - coarse for y in range(3) for x in range(3)]
    return jnp.stack([coarse, *around[:4], *around[5:]], -1)


def features(images, levels):
    found = []
    for _ in range(levels):
        images, details = split(images)
        found.append((context(images), details))
    return found


def log_potentials(level, f, g):
    residuals = g[..., None, :] - jnp.einsum("adc,nyxc->nyxad", level.M, f) - level.g_bar
    root = jnp.linalg.cholesky(level.Lambda)
    inverse = solve_triangular(root, jnp.broadcast_to(jnp.eye(3), root.shape), lower=True)
    white = jnp.einsum("aed,nyxad->nyxae", inverse, residuals)
    log_det = jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum(1)
    return -0.5 * (white**2).sum(-1) - log_det - 1.5 * jnp.log(2 * jnp.pi)


def log_partition(potentials, log_transitions):
    below = 0
    for own, table in zip(potentials, log_transitions, strict=True):
        joint = own + below
        peak = jax.lax.stop_gradient(joint.max(-1, keepdims=True))
        message = peak + jnp.log(jnp.exp(joint - peak) @ jnp.exp(table).T)
        if len(table) > 1:
            below = sum(message[:, y::2, x::2] for y in (0, 1) for x in (0, 1))
    return message.sum((1, 2, 3))


def log_prob(levels, images):
    pairs = zip(levels, features(images, len(levels)), strict=True)
    potentials = [log_potentials(level, *site) for level, site in pairs]
    return log_partition(potentials, [jnp.log(level.transitions) for level in levels])


def em_step(levels, images):
    sites = features(images, len(levels))
    potentials = [log_potentials(level, *site) for level, site in zip(levels, sites, strict=True)]
    tables = [jnp.log(level.transitions) for level in levels]
    expected = jax.grad(lambda *x: log_partition(*x).sum(), (0, 1))(potentials, tables)

    def maximised(level, site, posterior, counts):
        x = jnp.concatenate([jnp.ones_like(site[0][..., :1]), *site], -1)
        moments = jnp.einsum("nyxa,nyxi,nyxj->aij", posterior, x, x)
        moments /= moments[:, :1, :1]
        weights = jnp.linalg.solve(moments[:, :-3, :-3], moments[:, :-3, -3:]).mT
        covariance = moments[:, -3:, -3:] - weights @ moments[:, :-3, -3:]
        rows = counts / counts.sum(1, keepdims=True)
        return level._make([weights[..., 1:], weights[..., 0], covariance, rows])

    return list(map(maximised, levels, sites, *expected, strict=True))


def gradient_step(levels, state, images):
    gradient = jax.grad(lambda x: -log_prob(x, images).sum() / images.size)(levels)
    updates, state = ADAM.update(gradient, state)
    return optax.apply_updates(levels, updates), state


def sample(key, levels, shape):
    count, height, width = shape
    key, own = jax.random.split(key)
    images = jax.random.normal(own, (count, height >> len(levels), width >> len(levels)))
    labels = jnp.zeros(images.shape, int)
    for level in reversed(levels):
        key, *keys = jax.random.split(key, 3)
        labels = jax.random.categorical(keys[0], jnp.log(level.transitions)[labels])
        noise = jax.random.normal(keys[1], (*labels.shape, 3, 1))
        noise = jnp.linalg.cholesky(level.Lambda)[labels] @ noise
        details = (level.M[labels] @ context(images)[..., None] + noise)[..., 0]
        images, labels = (
            merge(images, details + level.g_bar[labels]),
            labels.repeat(2, 1).repeat(2, 2),
        )
    return images


def denoise(levels, images):
    """Tweedie's formula for unit noise, averaged over eight shifts."""

    def score(shift):
        return jax.grad(lambda x: log_prob(levels, jnp.roll(x, shift, (1, 2))).sum())(images)

    return images + jax.lax.map(score, jnp.arange(8)).mean(0)
