"""The default way to train gates: gradient ascent in which held-out sites judge each level."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import PyTree

from hipjax._core import devices
from hipjax._core.compiling import program
from hipjax._core.numerics import ceil_div, divide
from hipjax._core.status import Info, Status, report
from hipjax.hip import likelihood
from hipjax.hip.analysis import Analysis
from hipjax.hip.fit import branches, pools
from hipjax.hip.fit.adapting import adapted
from hipjax.hip.fit.branches import BATCH, BATCHES
from hipjax.hip.fit.optimiser import Schedule, by_level, by_levels
from hipjax.hip.fit.problem import Likelihood
from hipjax.hip.forest import Sites
from hipjax.hip.free import Free, constrain, unconstrain
from hipjax.hip.maximising import log_prior
from hipjax.hip.model import Model, is_small
from hipjax.train import descent
from hipjax.train.loop import StepContext
from hipjax.train.phases import Counted

UPDATES_PER_SIDE, MOST_UPDATES = 7, {True: 250, False: 450}
"""A phase's updates by default: so many for each unit of the root of the data's pixels, up to a
limit for each step. That is lower with shifts, which large data has less need of, and twice as high
with position, of which there is much to learn."""

COPIES = 1.5
"""By how much each symmetry multiplies the data, in effect."""

DECAY, MOST_TIGHTENING = 6.0, 64.0
"""The finest level's first weight decay times the root of the data's pixels, which doubles on each
level; and by how much at most a level's failures multiply it."""

SLACK = 3e-3
"""Beyond half its standard error, a level may lose so many nats a site and channel to chance."""

MOST_LOSS = 5e-3
"""Without shifts, a first step that loses this many held-out nats per value ends the phase."""


@dataclasses.dataclass(frozen=True)
class EarlyStopping(Counted):
    """Ascent on mini-batches that give every level its share of sites, checked on held-out pixels.

    After each step, a level whose held-out score has fallen goes back to its last good parameters,
    halves its learning rate and quadruples its weight decay. In the last quarter of the steps, the
    levels that have failed at most once learn from the held-out pixels too, and the others rest.

    Attributes:
        shifts: whether to train on all shifts of the pyramid. That gives the coarse levels many
            times the examples, but hides whatever is tied to the pixel grid, such as JPEG blocks.
        steps: each ends with such a check.
        updates: mini-batches in each step, rounded up to a multiple of 25. By default, more for
            more data.
        rate: the first learning rate. It falls along a cosine.
    """

    shifts: bool = True
    steps: int = 12
    updates: int | None = None
    rate: float = 1e-2

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.rate < math.inf:
            raise ValueError(f"rate: expected a finite number above 0, got {self.rate}")

    @property
    def name(self) -> str:
        return "shifted" if self.shifts else "aligned"

    def step(
        self, model: Model, problem: Likelihood, context: StepContext
    ) -> tuple[Model, Info, PyTree]:
        schedule, runs = self._schedule(model, problem)
        pool = problem.split_pool(context.number * runs * BATCHES * BATCH, self.shifts)
        random, mesh = problem.random(4, self.shifts, context.number), problem.mesh
        shards = len(mesh.local_devices) if mesh else 1
        draw = functools.partial(branches.draw, random, model, pool, shards=shards)
        is_refining = not (self.shifts or model.config.position)
        if context.phase_state is None:
            # Shifts have given the coarsest image's regression more examples.
            is_kept = is_refining and bool(np.any(model.coarsest.coefficients))
            model = adapted(problem.random(7), model, pool, draw(None), is_kept)
        kept, moving, state, rates = _resumed(model, schedule, context.phase_state)
        tightening = np.minimum(np.square(self.rate / rates), MOST_TIGHTENING)
        schedule = schedule._replace(rates=rates, decays=schedule.decays * tightening)

        is_checked, reports = context.number < self.steps - self.steps // 4, []
        for _ in range(runs):
            data = draw(pools.TEACHING if is_checked else None), problem.values
            arrays = moving, kept.fixed, state, data, BATCHES, schedule
            moved = descent.descend(_loss, (mesh,), by_levels, mesh, *arrays)
            moving, state, *own = devices.plain(mesh, moved)
            reports.append(own)
        leaves, structure = jax.tree.flatten(moving)
        trial = Free(jax.tree.unflatten(structure, state[-len(leaves) :]), kept.fixed)

        good, loss = rates > self.rate / 3, 0.0
        if is_checked:
            batches = [draw(pools.HELD_OUT) for _ in range(min(1 + runs // 8, 8))]
            good, loss = _judged(trial, kept, batches, model.channels)
        best, moving = _chosen(good, (trial.parameters, moving), (kept.parameters,) * 2)
        model = constrain(kept := Free(best, kept.fixed))

        objectives, finite = np.array(jax.device_get(reports)).T
        objective = _with_roots(model, pool.trees, objectives.mean(dtype=model.dtype))
        info = report(objective, finite.all())
        if is_refining and context.number == 0 and loss > MOST_LOSS and finite.all():
            info = info._replace(status=jnp.int32(Status.CONVERGED))
        rates = np.where(good, rates, rates / 2)
        return model, info, (jax.tree.leaves((kept, moving)), state, rates)

    def _schedule(self, model: Model, problem: Likelihood) -> tuple[Schedule, int]:
        """With the first rates; and how many runs of `BATCHES` updates a step makes."""
        copies = COPIES ** sum(problem.symmetries) if self.shifts else 1
        side, levels = (copies * problem.values / model.channels) ** 0.5, model.config.depth
        most = MOST_UPDATES[self.shifts] * (2 if model.config.position else 1)
        usual = min(UPDATES_PER_SIDE * side / self.steps, most)
        runs = ceil_div(self.updates or math.ceil(usual), BATCHES)
        decays = (DECAY / side * 2 ** np.arange(levels)).astype(model.dtype)
        rates = np.full(levels, self.rate, model.dtype)
        return Schedule(self.steps * runs * BATCHES, rates, decays, 3 / (runs * BATCHES)), runs


def _resumed(
    model: Model, schedule: Schedule, remembered: PyTree
) -> tuple[Free, PyTree, list, np.ndarray]:
    """The last good parameters, those that are moving, the optimiser's state, and the rates."""
    free = unconstrain(model, ["coarsest"])
    if remembered is None:
        state = descent.initial_state(by_levels, free.parameters, schedule)
        return free, free.parameters, state, schedule.rates
    leaves, state, rates = remembered
    kept, moving = jax.tree.unflatten(jax.tree.structure((free, free.parameters)), leaves)
    return kept, moving, state, np.asarray(rates)


def _judged(
    trial: Free, kept: Free, batches: list[Sites], channels: int
) -> tuple[np.ndarray, float]:
    """Which levels of `trial` are no worse on held-out branches, and the nats per value lost."""
    gains = (
        np.hstack([np.subtract(_scores(trial, x), _scores(kept, x)) for x in batches]) / channels
    )
    gain, error = gains.mean(1), gains.std(1) / gains.shape[1] ** 0.5
    return gain > -error / 2 - SLACK / 4.0 ** np.arange(1, len(gain) + 1), -gain.sum()


def _loss(
    mesh: Mesh | None, parameters: PyTree, fixed: PyTree, data: PyTree, index: Array
) -> Array:
    def sums(model: Model, shard: Sites) -> PyTree:
        return jax.tree.map(jnp.sum, branches.terms(model, jax.tree.map(lambda x: x[0], shard)))

    (batches, in_all), model = data, constrain(Free(parameters, fixed))
    nats, values = devices.summed(mesh, sums)(model, jax.tree.map(lambda x: x[index], batches))
    return -divide(nats, values) - log_prior(model) / jnp.asarray(in_all, nats.dtype)


@program()
def _scores(free: Free, batches: Sites) -> Array:
    """`[levels, branches]`."""
    model, batches = constrain(free), jax.tree.map(lambda x: lax.collapse(x, 0, 2), batches)
    return lax.collapse(lax.map(lambda x: branches.terms(model, x)[0], batches).swapaxes(0, 1), 1)


@program()
def _with_roots(model: Model, trees: Analysis, of_details: Array) -> Array:
    """The objective of all values, given that of the details."""
    weights = trees.weights[:, None, None]
    values, nats = (
        (weights * x).sum() for x in (trees.values, likelihood.root_terms(model, trees))
    )
    roots = model.channels * jnp.where(trees.roots, weights, 0).sum()
    return (of_details * (values - roots) + nats) / values


@program(brief=is_small)
def _chosen(levels: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(by_level(levels, x), x, y), new, old)
