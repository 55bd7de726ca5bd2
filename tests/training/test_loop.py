import jax.numpy as jnp
import pytest

from hipjax.status import Info, Status, judge
from hipjax.training.loop import train


def run(objectives):
    """Train a state that counts its steps and has the given objectives."""

    def step(state, previous):
        objective = jnp.float32(objectives[state])
        status = judge(objective, jnp.array(True), previous, 1e-2)
        return state + 1, Info(objective, status, jnp.zeros(1, bool))

    return train(step, 0, len(objectives))


def test_a_fall_is_never_convergence_and_keeps_the_best_state():
    state, history = run([1.0, 2.0, 1.999, 5.0])
    assert (state, history.status, len(history.objective)) == (1, Status.FELL, 3)


def test_a_small_gain_is_convergence():
    state, history = run([1.0, 2.0, 2.001, 5.0])
    assert (state, history.status) == (3, Status.CONVERGED)


def test_running_out_of_steps_is_not_convergence():
    assert run([1.0, 2.0])[1].status == Status.IMPROVING


def test_nan_is_an_error_that_names_the_step():
    with pytest.raises(FloatingPointError, match="step 2"):
        run([1.0, float("nan")])
