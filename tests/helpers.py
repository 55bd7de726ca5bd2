import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from hipjax.hip.model import blank


def random_model(config, seed=0, strength=0.2):
    """A model with every parameter away from its neutral value."""
    rng, channels = np.random.default_rng(seed), config.channels or 1
    offset, scale = rng.normal(size=channels), rng.uniform(0.7, 1.5, channels)
    model = blank(config, jnp.asarray(offset), jnp.asarray(scale))

    def disturb(x):
        return jnp.asarray(strength * rng.normal(size=x.shape), x.dtype)

    rows = rng.uniform(0.1, 1, model.transitions.shape) ** 3 * np.asarray(model.active)[:, None]
    emissions = jax.tree.map(disturb, model.emissions)
    return dataclasses.replace(
        model,
        emissions=emissions._replace(log_spread=2 * emissions.log_spread),
        coarsest=jax.tree.map(disturb, model.coarsest),
        transitions=jnp.asarray(rows / rows.sum(-1, keepdims=True), model.dtype),
    )


def assert_close(actual, expected, tolerance=1e-5):
    """Leaf by leaf, relative to the leaf's largest magnitude (or to 1)."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for got, wanted in ((np.asarray(a, float), np.asarray(b, float)) for a, b in pairs):
        assert got.shape == wanted.shape
        bound = tolerance * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound, equal_nan=False)


def assert_finite(tree):
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(tree))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
