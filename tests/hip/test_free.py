import jax
import numpy as np

import hipjax as hj
from tests.helpers import SPLIT, assert_close, random_model

CONFIG = hj.Config.paper(levels=2, labels=(2, 1), **SPLIT)


def test_round_trip(model):
    for start in (model, random_model(CONFIG)):
        assert_close(hj.constrain(hj.unconstrain(start)), start)


def test_any_values_give_a_normalised_density(rng):
    free = hj.unconstrain(random_model(CONFIG))
    assert all(x.dtype == np.float32 for x in jax.tree.leaves(free))
    model = hj.constrain(jax.tree.map(lambda x: x + 0.1 * rng.standard_normal(x.shape, "f"), free))
    # Gates make heavy tails, so the grid of means and differences widens outwards.
    steps = np.meshgrid(*[np.arange(-7, 7, 0.025)] * 2)
    (mean, detail), areas = np.sinh(steps), np.cosh(steps).prod(0) * 0.025**2
    grid = np.stack([mean - detail / 2, mean + detail / 2], -1)[:, :, None]
    assert_close((np.exp(hj.log_prob(model, grid)) * areas).sum(), 1.0, 1e-3)
    assert_close(model.transitions.sum(-1), np.ones((2, 2)))
    assert not model.transitions[1, :, 1].any()


def test_only_what_is_not_frozen_has_a_gradient(rng):
    free, image = hj.unconstrain(random_model(CONFIG), frozen="gates"), rng.normal(size=(8, 8))
    gradient = jax.jit(jax.grad(lambda free: hj.log_prob(hj.constrain(free), image)))(free)
    assert set(gradient.parameters) == set(hj.hip.free.PARTS) - {"gates"}
    assert all(x.any() for x in jax.tree.leaves(gradient.parameters))
    assert not any(x.any() for x in jax.tree.leaves(gradient.fixed))
