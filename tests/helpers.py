import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hipjax as hj
from hipjax.hip.model import allowed, blank, tables, with_tables

# Every ingredient at once, with labels that are Gaussians and labels that are mixtures of them.
_BOTH = {"gated_means": True, "bounded": True}
TIED = {
    "neighbours": 10,
    "gates": (5,),
    "scales": 2,
    "position": True,
    "coarsest_neighbours": 12,
    **_BOTH,
}
SPLIT = {
    "neighbours": 4,
    "gates": (4, 3),
    "scales": 3,
    "components": 3,
    "blocks": True,
    "coarsest_neighbours": 4,
    **_BOTH,
}


def slow(*values, id=None):
    """A further case of a test, which runs with `-m slow`. The other cases always run."""
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def slow_but(kept, names):
    """Cases of which only those that are `kept` always run."""
    assert set(kept) <= set(names)
    return [name if name in kept else slow(name) for name in names]


def small(**options):
    """`Config()` with a few of everything."""
    return hj.Config(
        **{"levels": 2, "labels": 2, "components": 4, "gates": (8,), "grow": "aic"}
        | {"radius": 1, "neighbours": 4, "position": False, "blocks": False, **options}
    )


def random_model(config, seed=0, strength=0.2):
    """A model with every parameter away from its neutral value."""
    rng, channels = np.random.default_rng(seed), config.channels or 1
    offset, scale = rng.normal(size=channels), rng.uniform(0.7, 1.5, channels)
    model = blank(config, jnp.asarray(offset), jnp.asarray(scale))

    def disturb(tree, size):
        return jax.tree.map(
            lambda x: jnp.asarray(x + size * rng.normal(size=x.shape), x.dtype),
            jax.device_get(tree),
        )

    def table(old, mask):
        rows = rng.uniform(0.1, 1, old.shape) ** 3 * np.asarray(mask)
        return jnp.asarray(rows / rows.sum(-1, keepdims=True), model.dtype)

    coefficients, log_std = model.emissions
    # Weaker with neighbours, or samples would grow without bound along the rows.
    coefficients = disturb(coefficients, strength * 13 / max(coefficients.shape[-1] / channels, 13))
    return dataclasses.replace(
        with_tables(model, jax.tree.map(table, jax.jit(tables)(model), allowed(model))),
        emissions=type(model.emissions)(coefficients, disturb(log_std, 2 * strength)),
        coarsest=disturb(model.coarsest, strength),
        gates=disturb(model.gates, strength),
        bounds=disturb(jax.tree.map(lambda x: 2 * np.sign(x), model.bounds), 0.2),
    )


def numbers(tree):
    return [x for x in jax.tree.leaves(tree) if np.asarray(x).dtype.kind != "U"]


def assert_close(actual, expected, tolerance=1e-5):
    """Leaf by leaf, relative to the leaf's largest magnitude (or to 1)."""
    pairs = zip(numbers(actual), numbers(expected), strict=True)
    for got, wanted in ((np.asarray(a, float), np.asarray(b, float)) for a, b in pairs):
        assert got.shape == wanted.shape
        bound = tolerance * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound, equal_nan=False)


def assert_finite(tree):
    assert all(np.isfinite(x).all() for x in numbers(tree))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
