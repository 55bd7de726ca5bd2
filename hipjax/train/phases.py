"""The phases that suit any model. What is particular to one is in its `Problem`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PyTree

from hipjax._core import devices
from hipjax._core.status import Info, report
from hipjax.data.shapes import check_counts
from hipjax.train import descent
from hipjax.train.descent import Descent
from hipjax.train.loop import StepContext


class Problem:
    """A kind of model with its training data. A subclass has what its phases call."""

    mesh: Mesh | None = None

    def em_step(self, model: Any, previous: float) -> tuple[Any, Info]:
        """For `EM`: one step on all the data, given the last one's objective."""
        raise NotImplementedError

    def descent(self, phase: Gradient, number: int) -> Descent:
        """For `Gradient`: the updates of the step with this number."""
        raise NotImplementedError

    def unconstrain(self, model: Any, frozen: Sequence[str]) -> tuple[PyTree, PyTree]:
        """For `Gradient`: the parameters that it moves, and the rest."""
        return model, None

    def constrain(self, parameters: PyTree, fixed: PyTree) -> Any:
        return parameters


@dataclasses.dataclass(frozen=True)
class Counted:
    """A phase whose counts are checked."""

    def __post_init__(self) -> None:
        counts = {n: getattr(self, n, None) for n in ("steps", "iterations", "updates", "batch")}
        check_counts(**{name: value for name, value in counts.items() if value is not None})


@dataclasses.dataclass(frozen=True)
class EM(Counted):
    """EM on all the data until it converges, or for at most `steps`. Gates are held fixed."""

    name: ClassVar[str] = "em"
    steps: int | None = None

    def step(
        self, model: PyTree, problem: Problem, context: StepContext
    ) -> tuple[PyTree, Info, PyTree]:
        return *problem.em_step(model, context.previous), model


@dataclasses.dataclass(frozen=True)
class Gradient(Counted):
    """Gradient ascent of the exact, penalised log-likelihood, on random mini-batches of trees.

    Attributes:
        optimiser: any optax optimiser. By default, Adam with a warm-up and a cosine decay.
        steps: each reads the data once, for a fresh sample.
        updates: mini-batches in each step. By default more for more data, up to 8,000 in all.
        batch: about how many values a mini-batch holds.
        frozen: parts of the model to hold fixed, as in `unconstrain`.
    """

    name: ClassVar[str] = "gradient"
    optimiser: optax.GradientTransformation | None = None
    steps: int = 20
    updates: int | None = None
    batch: int = 2**15
    frozen: Sequence[str] = ()

    def step(
        self, model: PyTree, problem: Problem, context: StepContext
    ) -> tuple[PyTree, Info, PyTree]:
        loss, static, data, updates, usual = problem.descent(self, context.number)
        optimiser, free = self.optimiser or usual, problem.unconstrain(model, self.frozen)
        if not jax.tree.leaves(free[0]):
            raise ValueError(f"frozen: {self.frozen} leaves no part of this model to train")
        if context.phase_state is None:
            state = descent.initial_state(optimiser, free[0])
        else:  # The phase keeps to one set of coordinates, which an optimiser's state refers to.
            leaves, state = context.phase_state
            free = jax.tree.unflatten(jax.tree.structure(free), leaves)
        arrays = *free, state, data, updates, updates * self.steps
        moved = descent.descend(loss, static, optimiser, problem.mesh, *arrays)
        parameters, state, objective, finite = devices.plain(problem.mesh, moved)
        kept = jax.tree.leaves((parameters, free[1])), state
        return problem.constrain(parameters, free[1]), report(objective, finite), kept


@dataclasses.dataclass(frozen=True)
class Rounds(Counted):
    """Steps that each do more than one fit, or prepare the data for one.

    `function` takes the state and the `StepContext` to the next state, its objective, and anything
    else that the next round needs.
    """

    name: str
    steps: int
    function: Callable[[Any, StepContext], tuple[PyTree, float, PyTree]]

    def step(self, state: PyTree, _: object, context: StepContext) -> tuple[PyTree, Info, PyTree]:
        state, objective, kept = self.function(state, context)
        return state, report(np.float32(objective)), kept
