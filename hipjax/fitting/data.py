"""The training images as the phases use them: whole, or as random samples of their trees."""

import dataclasses
import operator
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from hipjax import devices
from hipjax.batch import grid_shape
from hipjax.gates import Gates, unless_closed
from hipjax.hip import statistics
from hipjax.hip.analysis import Analysis
from hipjax.hip.forest import trees_of
from hipjax.hip.model import Model
from hipjax.hip.statistics import Statistics
from hipjax.noise import generator
from hipjax.pyramid import level_shape
from hipjax.training import reservoir
from hipjax.training.data import Batches

GLIMPSE = 2**20
"""Values in the sample on which a model is started and grown."""

POOL, STREAM_POOL = 2**23, 2**21
"""Values in the sample from which one step draws mini-batches; fewer where memory must not grow."""


@dataclasses.dataclass(frozen=True)
class Sample:
    """Trees in random order; beyond the first `count`, empty ones make up a round number.

    `share` is the fraction that they are of all the trees in the data.
    """

    trees: Analysis
    count: int
    share: float


class Data:
    """Whatever depends on `key` here depends on nothing else, so that a fit can resume."""

    def __init__(
        self, key: Array, batches: Batches, model: Model, tolerance: float, mesh: Mesh | None
    ):
        self.key, self.batches, self.tolerance, self.mesh = key, batches, tolerance, mesh
        self._model = model  # For its units and config, which training does not change.
        self._glimpse: Sample | None = None

    def trees_in(self, values: int) -> int:
        """The power of two nearest to the number of trees that hold this many values."""
        trees = values / (4**self._model.config.levels * self._model.channels)
        return 2 ** max(round(float(np.log2(trees))), 0)

    def glimpse(self) -> Sample:
        if self._glimpse is None:
            self._glimpse = self._draw(self.random(0), self.trees_in(GLIMPSE))
        return self._glimpse

    def pool(self, rng: np.random.Generator) -> Sample:
        """A fresh sample, unless the glimpse already holds everything."""
        if self.glimpse().share == 1:
            return self.glimpse()
        return self._draw(
            rng, self.trees_in(STREAM_POOL if self.batches.source.is_stream else POOL)
        )

    def values(self) -> float:
        """The weighted number of values in the data, as the glimpse estimates it."""
        glimpse = self.glimpse()
        return float(_weighted_values(glimpse.trees)) / glimpse.share

    def statistics(self, model: Model) -> Statistics:
        """The E-step on all the data; on the glimpse where that is the same and saves compiling."""
        if is_adaptive(model) and self.glimpse().share == 1:
            return self.of_trees(model, unless_closed(model.gates), self.glimpse().trees)[0]
        return statistics.of_batches(model, self.batches, self.mesh)

    def of_trees(
        self, model: Model, gates: Gates | None, trees: Analysis
    ) -> tuple[Statistics, Array]:
        """`statistics.of_trees` with these gates: the model's own, or None if they are closed."""
        return statistics.of_trees(dataclasses.replace(model, gates=gates), trees, self.mesh)

    def random(self, *purpose: int) -> np.random.Generator:
        return generator(self.key, *purpose)

    def _draw(self, rng: np.random.Generator, capacity: int) -> Sample:
        trees, seen = reservoir.draw(self._trees(int(rng.integers(2**63))), capacity, self.mesh)
        if not seen:
            raise ValueError("images: no pixel counts. Check weights, sizes and missing.")
        count = len(trees.weights)
        spare = 2 ** (count - 1).bit_length() - count
        trees = jax.tree.map(lambda x: np.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)), trees)
        return Sample(jax.device_put(trees), count, count / seen)

    def _trees(self, seed: int) -> Iterator[tuple[np.ndarray, Analysis]]:
        """Images are numbered as if the hosts had taken turns with one list."""
        config, (host, hosts) = self._model.config, devices.hosts(self.mesh)
        for numbers, batch in self.batches.numbered():
            trees = jax.device_get(trees_of(self._model, batch))
            count, *shape = grid_shape(batch.images.shape, config.channels)
            images, rows, columns = np.indices([count, *level_shape(tuple(shape), config.levels)])
            lots = reservoir.lots(
                seed, np.resize(numbers, count)[images] * hosts + host, rows, columns
            )
            yield jax.tree.map(operator.itemgetter(trees.weights > 0), (lots.ravel(), trees))


def is_adaptive(model: Model) -> bool:
    """Whether a model's training, by default, depends on how much data there is."""
    return model.config.grow is not None or model.gates is not None


@jax.jit
def _weighted_values(trees: Analysis) -> Array:
    return (trees.weights * trees.values()).sum()
