import dataclasses

import jax.numpy as jnp
import pytest

from hipjax._core.status import Info, Status, judge
from hipjax.train.loop import train


@dataclasses.dataclass
class Scripted:
    """The state counts the steps, and the data lists their objectives."""

    name: str = "scripted"
    steps: int | None = None

    def step(self, state, data, turn):
        objective = jnp.float32(data[state])
        status = judge(objective, jnp.array(True), turn.previous, 1e-2)
        return state + 1, Info(objective, status, jnp.zeros(1, bool)), state


def run(objectives):
    return train([Scripted()], 0, objectives, len(objectives))


def test_phases_follow_each_other_and_are_recorded():
    phases, objectives = [Scripted("first"), Scripted("second", steps=2)], [1.0, 1.001, 0.0, 1.0]
    state, history = train(phases, 0, objectives, 2)
    assert history.status == Status.IMPROVING
    state, history = train(phases, state, objectives, None, history=history)
    assert (state, history.status) == (4, Status.COMPLETE)
    assert history.phase.tolist() == ["first", "first", "second", "second"]


def test_the_usual_limit_counts_the_steps_before_a_resumption():
    state, history = train([Scripted()], 0, range(99), 3)
    state, history = train([Scripted()], state, range(99), None, history=history)
    assert (state, history.status) == (50, Status.IMPROVING)
    assert train([Scripted()], state, range(99), 5, history=history)[0] == 55
    assert train([Scripted(), Scripted(steps=2)], 0, range(99), None)[0] == 52


def test_a_history_of_other_phases_is_refused():
    with pytest.raises(ValueError, match="without its history"):
        train([Scripted("other")], 0, [1.0], 1, history=run([1.0])[1])


def test_a_fall_is_never_convergence_and_keeps_the_best_state():
    state, history = run([1.0, 2.0, 1.999, 5.0])
    assert (state, history.status, len(history.objective)) == (1, Status.FELL, 3)


def test_a_fall_just_after_a_resumption_also_keeps_the_best_state():
    objectives = [1.0, 2.0, 1.999, 5.0]
    state, history = train([Scripted()], 0, objectives, 2)
    assert train([Scripted()], state, objectives, 2, history=history)[0] == 1


def test_a_small_gain_is_convergence():
    state, history = run([1.0, 2.0, 2.001, 5.0])
    assert (state, history.status) == (3, Status.CONVERGED)


def test_running_out_of_steps_is_not_convergence():
    assert run([1.0, 2.0])[1].status == Status.IMPROVING


def test_nan_is_an_error_that_names_the_step():
    with pytest.raises(FloatingPointError, match="step 2"):
        run([1.0, float("nan")])
