"""A HIP model's training images as the phases use them: whole, or as samples of their trees."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh
from jaxtyping import PyTree

from hipjax._core import devices
from hipjax._core.compiling import program
from hipjax._core.status import Info
from hipjax.data.noise import generator
from hipjax.data.streams import TrainingSet
from hipjax.hip import em, gradient, statistics
from hipjax.hip.analysis import Analysis
from hipjax.hip.fit import pools, symmetries
from hipjax.hip.fit.pools import HoldOut, Pool
from hipjax.hip.free import Free, constrain, unconstrain
from hipjax.hip.gates import Gates, are_closed
from hipjax.hip.model import Model
from hipjax.hip.statistics import Statistics
from hipjax.train.descent import Descent, adam, cosine
from hipjax.train.phases import Gradient, Problem

SUBSAMPLE = 2**20
"""Values in the sample on which a model is started and grown."""

POOL, STREAM_POOL = 2**23, 2**21
"""Values in the sample from which one step draws mini-batches; fewer where memory must not grow."""

RENEWAL = 2**18
"""After so many grey branches, whose leaves would cover a pool twice, it is drawn again."""

MOST_SHIFTS = 64
"""Under how many shifts of the pyramid one pool may see an image."""


class Likelihood(Problem):
    """Whatever depends on the key here depends on nothing else, so that a fit can resume."""

    def __init__(self, images: TrainingSet, model: Model, tolerance: float):
        self.images, self.tolerance, self.mesh = images, tolerance, images.mesh
        self._model = model  # For its units and config, which training does not change.
        self._subsample: Pool | None = None
        self._latest: dict[tuple[int, int], Pool] = {}

    def em_step(self, model: Model, previous: float) -> tuple[Model, Info]:
        return em.update(model, self.statistics(model), previous, self.tolerance)

    def descent(self, phase: Gradient, number: int) -> Descent:
        pool = self.pool(random := self.random(3, number))
        usual = math.ceil(min((self.values / 24) ** (2 / 3), 8000) / phase.steps)
        static = min(self.trees_in(phase.batch), len(pool.trees.weights)), self.mesh
        data = pool.trees, pool.count, int(random.integers(2**31)), self.values
        return Descent(_loss, static, data, phase.updates or usual, _optimiser)

    def unconstrain(self, model: Model, frozen: Sequence[str]) -> tuple[PyTree, PyTree]:
        return unconstrain(model, frozen)[:]

    def constrain(self, parameters: PyTree, fixed: PyTree) -> Model:
        return constrain(Free(parameters, fixed))

    def trees_in(self, values: int) -> int:
        """The power of two nearest to the number of trees that hold this many values."""
        trees = values / (4**self._model.config.depth * self._model.channels)
        return 2 ** max(round(float(np.log2(trees))), 0)

    def subsample(self) -> Pool:
        if self._subsample is None:
            self._subsample = pools.draw(
                self.images, self._model, self.random(0), self.trees_in(SUBSAMPLE)
            )
        return self._subsample

    def pool(self, random: np.random.Generator) -> Pool:
        """A fresh sample, unless the subsample already holds everything."""
        if self.subsample().share == 1:
            return self.subsample()
        capacity = self.trees_in(STREAM_POOL if self.images.is_stream else POOL)
        return pools.draw(self.images, self._model, random, capacity)

    def split_pool(self, used: int, shifts: bool) -> Pool:
        """A sample with held-out trees, which is renewed as more branches have been `used`."""
        capacity, side = self.trees_in(POOL), 2**self._model.config.depth
        trees = self.subsample().count / self.subsample().share
        passes = min(math.ceil(capacity / trees), MOST_SHIFTS, side**2) if shifts else 0
        name = passes, used * self._model.channels // RENEWAL if shifts or trees > capacity else 0
        if name not in self._latest:
            self._latest.clear()
            # An eighth is held out, but no more than about two megapixels.
            held = HoldOut(side * (4 if trees >= 128 else 2), max(8, int(trees * side**2) >> 21))
            random = self.random(5, *name)
            own = self.symmetries if shifts else None
            self._latest[name] = pools.draw(
                self.images, self._model, random, capacity, held, passes, own
            )
        return self._latest[name]

    @functools.cached_property
    def symmetries(self) -> symmetries.Symmetries:
        return symmetries.of_trees(self._model, self.subsample().trees, self.subsample().owners)

    @functools.cached_property
    def values(self) -> float:
        """The weighted number of values in the data, as the subsample estimates it."""
        trees, share = self.subsample().trees, self.subsample().share
        return float(np.vdot(*jax.device_get((trees.weights, trees.values)))) / share

    def statistics(self, model: Model) -> Statistics:
        """The E-step on all the data; on the subsample where that is the same, to compile less."""
        if is_adaptive(model) and self.subsample().share == 1:
            return self.of_trees(model, open_gates(model), self.subsample().trees)[0]
        return self.images.total(statistics.of_planes, model)

    def of_trees(
        self, model: Model, gates: Gates | None, trees: Analysis
    ) -> tuple[Statistics, Array]:
        """`statistics.of_analysis` with these gates: the model's own, or None for closed ones."""
        own = dataclasses.replace(model, gates=gates)
        return devices.plain(self.mesh, _statistics(self.mesh, own, trees))

    def random(self, *purpose: int) -> np.random.Generator:
        return generator(self.images.key, *purpose)


def is_adaptive(model: Model) -> bool:
    """Whether a model's training, by default, depends on how much data there is."""
    return model.config.grow is not None or model.gates is not None


def open_gates(model: Model) -> Gates | None:
    """None for gates that change nothing, which spares their cost."""
    return None if model.gates is None or are_closed(model.gates) else model.gates


@program(0)
def _statistics(mesh: Mesh | None, model: Model, trees: Analysis) -> tuple[Statistics, Array]:
    return devices.automatic(devices.summed(mesh, statistics.of_analysis), mesh)(model, trees)


def _loss(
    batch: int, mesh: Mesh | None, parameters: PyTree, fixed: PyTree, data: PyTree, index: Array
) -> Array:
    """On a random mini-batch of a pool's trees, which is shared among this host's devices."""
    (trees, count, seed, values), model = data, constrain(Free(parameters, fixed))
    key, dtype = jax.random.fold_in(jax.random.key(seed), index), trees.weights.dtype
    chosen = jax.tree.map(operator.itemgetter(jax.random.randint(key, (batch,), 0, count)), trees)
    typical = batch * (trees.weights * trees.values[:, 0, 0]).sum() / jnp.asarray(count, dtype)
    nats = devices.summed(mesh, gradient.log_likelihood)(
        model, dataclasses.replace(chosen, dense=True)
    )[0]
    return gradient.penalised(model, nats / typical, jnp.asarray(values, dtype))[0]


def _optimiser(updates: Array) -> optax.GradientTransformation:
    def rate(done: Array, progress: Array) -> Array:
        return gradient.LEARNING_RATE * jnp.minimum((done + 1) / 50, 1) * cosine(progress)

    return adam(rate, updates, clip=1.0)
