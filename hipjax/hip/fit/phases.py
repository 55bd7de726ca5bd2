"""The phases that only a HIP model has."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.compiling import program
from hipjax._core.status import Info, Status
from hipjax.data import reservoir
from hipjax.hip import em
from hipjax.hip.fit import growth
from hipjax.hip.fit.problem import SUBSAMPLE, Likelihood, open_gates
from hipjax.hip.model import Model
from hipjax.hip.statistics import Statistics, untabled
from hipjax.train.loop import StepContext
from hipjax.train.phases import Counted


@dataclasses.dataclass(frozen=True)
class Growth(Counted):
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

    def step(
        self, model: Model, problem: Likelihood, context: StepContext
    ) -> tuple[Model, Info, Array]:
        key = np.uint32(problem.random(1, context.number).integers(2**32))
        model, info, stats, score = _settle(model, problem, 1)
        chosen = np.asarray(
            growth.has_room(model) if context.phase_state is None else context.phase_state
        )
        while chosen.any():
            trial = growth.split(jax.random.key(key), model, stats, chosen)
            trial, info, _, new_score = _settle(trial, problem, self.iterations)
            if (paid := chosen & (new_score > score)).sum() == chosen.sum():
                model = trial
                break
            chosen = paid  # Levels lean on each other, so try again with only these.
        chosen = chosen & np.asarray(growth.has_room(model))
        if not chosen.any():
            model, info, *_ = _settle(model, problem, 1)
            if info.status == Status.IMPROVING:
                info = info._replace(status=jnp.int32(Status.COMPLETE))
        return model, info, jnp.asarray(chosen)


def _settle(
    model: Model, problem: Likelihood, steps: int
) -> tuple[Model, Info, Statistics, np.ndarray]:
    """A few steps of EM, and how each level then scores: its log-likelihood less its cost."""
    sample, gates = problem.subsample(), open_gates(model)
    for _ in range(steps):
        stats, shares = problem.of_trees(model, gates, sample.trees)
        model, info = em.update(model, stats, -math.inf, 0.0)
    return model, info, stats, np.asarray(shares - growth.cost(model, stats, sample.share))


@dataclasses.dataclass(frozen=True)
class StepwiseEM(Counted):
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
    batch: int = SUBSAMPLE
    decay: float = 0.6

    def step(
        self, model: Model, problem: Likelihood, context: StepContext
    ) -> tuple[Model, Info, Statistics]:
        rng = problem.random(2, context.number)
        pool, running, objectives = problem.pool(rng), context.phase_state, []
        running = running and untabled(running, model)
        size = min(problem.trees_in(self.batch), len(pool.trees.weights))
        gates = open_gates(model)
        for update in range(self.updates):
            # The pool's empty trees come last, so they are taken only to fill a lone batch.
            chosen = rng.choice(max(pool.count, size), size, replace=False)
            stats = problem.of_trees(model, gates, reservoir.take(pool.trees, chosen))[0]
            rate = (context.number * self.updates + update + 1) ** -self.decay
            scale = max(pool.count / size, 1) / pool.share
            running = _blend(stats if running is None else running, stats, rate, scale)
            model, info = em.update(model, running, -math.inf, 0.0)
            objectives.append(info.objective)
        return model, info._replace(objective=jnp.stack(objectives).mean()), running


@program()
def _blend(running: Statistics, new: Statistics, rate: float, scale: float) -> Statistics:
    """The average, except for the likelihood, which is of today's model alone."""
    new = jax.tree.map(lambda x: scale * x, new)
    mixed = jax.tree.map(lambda old, x: (1 - rate) * old + rate * x, running, new)
    return mixed._replace(log_likelihood=new.log_likelihood, values=new.values)
