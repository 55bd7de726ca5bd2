"""The phases of a fit."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from hipjax import devices
from hipjax.batch import check_counts
from hipjax.fitting.data import GLIMPSE, Data
from hipjax.gates import unless_closed
from hipjax.hip import descent, em, growth
from hipjax.hip.free import constrain, unconstrain
from hipjax.hip.model import Model
from hipjax.hip.statistics import Statistics
from hipjax.status import Info, Status, report
from hipjax.training.loop import Turn


@dataclasses.dataclass(frozen=True)
class _Counts:
    def __post_init__(self) -> None:
        counts = {n: getattr(self, n, None) for n in ("steps", "iterations", "updates", "batch")}
        check_counts(**{name: value for name, value in counts.items() if value is not None})


@dataclasses.dataclass(frozen=True)
class EM(_Counts):
    """EM on all the data until it converges, or for at most `steps`. Gates are held fixed."""

    name: ClassVar[str] = "em"
    steps: int | None = None

    def step(self, model: Model, data: Data, turn: Turn) -> tuple[Model, Info, Model]:
        new, info = em.update(model, data.statistics(model), turn.previous, data.tolerance)
        return new, info, model


@dataclasses.dataclass(frozen=True)
class Growth(_Counts):
    """Each step splits every level's Gaussians, runs EM, and keeps the splits that pay.

    A level whose split does not pay under `Config.grow` (AIC if that is None) stops growing.
    Large data is judged by a random sample of about a million values.

    Attributes:
        steps: the most rounds of splitting.
        iterations: steps of EM in each round.
    """

    name: ClassVar[str] = "growth"
    steps: int = 10
    iterations: int = 8

    def step(self, model: Model, data: Data, turn: Turn) -> tuple[Model, Info, Array]:
        key = np.uint32(data.random(1, turn.number).integers(2**32))
        model, info, stats, worth = _settle(model, data, 1)
        chosen = np.asarray(growth.has_room(model) if turn.memory is None else turn.memory)
        while chosen.any():
            trial = growth.split(jax.random.key(key), model, stats, chosen)
            trial, info, _, new_worth = _settle(trial, data, self.iterations)
            if (paid := chosen & (new_worth > worth)).sum() == chosen.sum():
                model = trial
                break
            chosen = paid  # Levels lean on each other, so try again with only these.
        chosen = chosen & np.asarray(growth.has_room(model))
        if not chosen.any():
            model, info, *_ = _settle(model, data, 1)
            if info.status == Status.IMPROVING:
                info = info._replace(status=jnp.int32(Status.COMPLETE))
        return model, info, jnp.asarray(chosen)


def _settle(model: Model, data: Data, steps: int) -> tuple[Model, Info, Statistics, np.ndarray]:
    """A few steps of EM, and what each level is then worth: its log-likelihood less its cost."""
    sample, gates = data.glimpse(), unless_closed(model.gates)
    for _ in range(steps):
        stats, shares = data.of_trees(model, gates, sample.trees)
        model, info = em.update(model, stats, -math.inf, 0.0)
    return (
        model,
        info,
        stats,
        np.asarray(shares) - np.asarray(growth.cost(model, stats, sample.share)),
    )


@dataclasses.dataclass(frozen=True)
class StepwiseEM(_Counts):
    """EM on a running average of the statistics of random mini-batches. Gates are held fixed.

    Attributes:
        steps: each reads the data once, for a fresh sample.
        updates: mini-batches in each step.
        batch: about how many values a mini-batch holds.
        decay: mini-batch `t` enters the average with weight `t ** -decay`; between 0.5 and 1.
    """

    name: ClassVar[str] = "stepwise"
    steps: int = 10
    updates: int = 8
    batch: int = GLIMPSE
    decay: float = 0.6

    def step(self, model: Model, data: Data, turn: Turn) -> tuple[Model, Info, Statistics]:
        rng = data.random(2, turn.number)
        pool, running, objectives = data.pool(rng), turn.memory, []
        size = min(data.trees_in(self.batch), len(pool.trees.weights))
        gates = unless_closed(model.gates)
        for update in range(self.updates):
            # The pool's empty trees come last, so they are taken only to fill a lone batch.
            chosen = rng.choice(max(pool.count, size), size, replace=False)
            stats = data.of_trees(model, gates, descent.take(pool.trees, chosen))[0]
            rate = (turn.number * self.updates + update + 1) ** -self.decay
            scale = max(pool.count / size, 1) / pool.share
            running = _blend(stats if running is None else running, stats, rate, scale)
            model, info = em.update(model, running, -math.inf, 0.0)
            objectives.append(info.objective)
        return model, info._replace(objective=np.mean(objectives)), running


@jax.jit
def _blend(running: Statistics, new: Statistics, rate: float, scale: float) -> Statistics:
    """The average, except for the likelihood, which is of today's model alone."""
    new = jax.tree.map(lambda x: scale * x, new)
    mixed = jax.tree.map(lambda old, x: (1 - rate) * old + rate * x, running, new)
    return mixed._replace(log_likelihood=new.log_likelihood, values=new.values)


@dataclasses.dataclass(frozen=True)
class Gradient(_Counts):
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

    def step(self, model: Model, data: Data, turn: Turn) -> tuple[Model, Info, Any]:
        rng, values = data.random(3, turn.number), data.values()
        pool = data.pool(rng)
        updates = self.updates or math.ceil(min((values / 24) ** (2 / 3), 8000) / self.steps)
        if not (free := unconstrain(model, self.frozen)).parameters:
            raise ValueError(f"frozen: {self.frozen} leaves no part of this model to train")
        # The phase keeps to one set of coordinates, since an optimiser's state may refer to them.
        leaves, state = turn.memory or (jax.tree.leaves(free), descent.start(self.optimiser, free))
        free = jax.tree.unflatten(jax.tree.structure(free), leaves)
        result = descent.descend(
            self.optimiser,
            min(data.trees_in(self.batch), len(pool.trees.weights)),
            data.mesh,
            free,
            state,
            pool.trees,
            descent.Run(rng.integers(2**31), pool.count, updates, updates * self.steps, values),
        )
        free, state, objective, finite = devices.plain(data.mesh, result)
        return constrain(free), report(objective, finite), (jax.tree.leaves(free), state)
