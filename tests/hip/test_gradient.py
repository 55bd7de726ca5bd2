import jax
import numpy as np
import optax
import pytest
from skimage import data

import hipjax as hj
from tests.helpers import SPLIT, assert_close, random_model, small


@pytest.mark.slow
def test_the_objective_is_the_number_that_the_steps_report(rng):
    model = random_model(hj.Config.paper(2, 2, **SPLIT))
    images = [np.float32(rng.normal(size=shape)) for shape in [(9, 12), (5, 7)]]
    expected = hj.em_step(model, images, weights=[1, 3])[1].objective
    assert_close(hj.objective(model, images, weights=[1, 3]), expected)
    info = hj.gradient_step(model, hj.init_optimiser(model), images, weights=[1, 3])[2]
    assert_close(info.objective, expected)


def test_a_step_of_plain_descent_follows_the_objectives_gradient(model, images):
    free, optimiser = hj.unconstrain(model, "means"), optax.sgd(0.1)
    slope = jax.grad(lambda x: hj.objective(hj.constrain(x), images))(free)
    expected = hj.constrain(jax.tree.map(lambda x, step: x + 0.1 * step, free, slope))
    state = hj.init_optimiser(model, optimiser, frozen="means")
    assert_close(hj.gradient_step(model, state, images, optimiser, frozen="means")[0], expected)


@pytest.mark.slow
def test_an_optimiser_may_search_along_a_line(key, images, config):
    model, optimiser = hj.init(key, images, config), optax.lbfgs()
    state, objectives = hj.init_optimiser(model, optimiser=optimiser), []
    for _ in range(4):
        model, state, info = hj.gradient_step(model, state, images, optimiser=optimiser)
        objectives.append(info.objective)
    assert np.diff(objectives).min() > 0
    with pytest.raises(ValueError, match="state: it is not that of this optimiser"):
        hj.gradient_step(model, state, images)


def test_nan_leaves_the_model_and_the_state_as_they_were(model, images):
    state = hj.init_optimiser(model)
    *same, info = hj.gradient_step(model, state, np.where(images > 200, np.nan, images))
    assert "NOT_FINITE" in repr(info)
    assert_close(same, [model, state], 0)


@pytest.mark.slow
def test_a_users_own_scan_over_seeds_comes_close_to_fit(key):
    pixels = data.camera().reshape(16, 32, 16, 32).swapaxes(1, 2).reshape(-1, 32, 32)
    train, held_out = (hj.dequantise(key, pixels[first::32]) for first in (5, 6))

    def own(key):
        def step(state, _):
            return hj.gradient_step(*state, train)[:2], None

        model = hj.init(key, train, small())
        model = jax.lax.scan(step, (model, hj.init_optimiser(model)), length=150)[0][0]
        return hj.log_prob(model, held_out).mean() / 1024

    theirs = hj.log_prob(hj.fit(key, train, small())[0], held_out).mean() / 1024
    assert jax.jit(jax.vmap(own))(jax.random.split(key)).min() > theirs - 0.1


def test_float32_models_stay_so_under_x64(model, photographs, float64):
    def step(state, _):
        model = hj.em_step(state[0], photographs)[0]
        return hj.gradient_step(model, state[1], photographs)[:2], None

    found = jax.eval_shape(lambda: jax.lax.scan(step, (model, hj.init_optimiser(model)), length=2))
    assert found[0][0].dtype == np.float32
