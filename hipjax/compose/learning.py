"""A hierarchy's laws, from examples and from its own backbone."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax.compose import attributes
from hipjax.compose.attributes import BINS, Laws, Perturbation
from hipjax.compose.bricks import Brick, log_prior
from hipjax.compose.hierarchy import Hierarchy, backbone
from hipjax.compose.parsing import parse
from hipjax.compose.sampling import pool_of, pools
from hipjax.conditional import Histogram
from hipjax.data.inputs import ImageLike
from hipjax.data.noise import generator
from hipjax.train.loop import Callback, History, StepContext, train
from hipjax.train.phases import Rounds

STRAYS = 2.0
"""How many imaginary examples follow the backbone, so that nothing it allows is ruled out."""


def learn(
    key: Array,
    hierarchy: Hierarchy,
    examples: Sequence[Brick],
    cycles: int = 3,
    *,
    history: History | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Hierarchy:
    """Learn the alternatives' probabilities, and each perturbation's two laws.

    The composed law comes from the examples. The null law comes from samples of the backbone.
    Several perturbations disturb each other, so their null laws are then corrected in turn,
    `cycles` times. A composition that no example shows is left as it is.

    Each step learns one composition. To resume, give the hierarchy and the `history` that the
    `callback` got.
    """
    seen = [brick for root in examples for brick in root.walk() if brick.children]
    if not (
        parts := [x for x in hierarchy.structure.parts if any(brick.part == x for brick in seen)]
    ):
        raise ValueError("examples: expected bricks of compositions, from `join` or a parse")

    def one_round(hierarchy: Hierarchy, context: StepContext) -> tuple[Hierarchy, float, None]:
        mine = [brick for brick in seen if brick.part == parts[context.number]]
        hierarchy = _learned(generator(key, context.number), hierarchy, mine, cycles)
        return hierarchy, float(np.median([log_prior(hierarchy, [x]) for x in mine[:9]])), None

    phases = [Rounds("compositions", len(parts), one_round)]
    return train(phases, hierarchy, history=history, progress=progress, callback=callback)[0]


def _learned(
    random: np.random.Generator, hierarchy: Hierarchy, mine: list[Brick], cycles: int
) -> Hierarchy:
    """From the bricks of one composition."""
    hierarchy, part = jax.tree.map(lambda leaf: leaf, hierarchy), mine[0].part  # Dicts of its own.
    own = dict(hierarchy.structure.compositions)[part]
    chosen = range(len(own.alternatives))
    sets = [[[x.box for x in b.children] for b in mine if b.alternative == n] for n in chosen]
    counts = np.array(list(map(len, sets))) + 0.5
    hierarchy.choices[part] = jnp.asarray(counts / counts.sum())
    boxes = [np.swapaxes(x, 0, 1) for x in sets if x]
    some = mine[:: len(mine) // 20 + 1]
    if 2 * sum(log_prior(hierarchy, [brick]) == -math.inf for brick in some) > len(some):
        raise ValueError(f"examples: in most of {part!r}, a child is outside its declared range")
    hierarchy.laws[part] = backbone(hierarchy).laws[part]
    below = pools(random, hierarchy)
    plain = below[part].children
    laws = [_composed(_values(x, boxes), _values(x, plain)) for x in own.perturbations]
    hierarchy.laws[part] = tuple(laws)
    for number in list(range(len(laws))) * (cycles if len(laws) > 1 else 0):
        drawn = pool_of(random, hierarchy, part, below).children
        values = _values(own.perturbations[number], drawn)
        laws[number] = _corrected(laws[number], values)
        hierarchy.laws[part] = tuple(laws)
    excess = pool_of(random, hierarchy, part, below).log_masses - np.log(counts / counts.sum())
    hierarchy.log_masses[part] += jnp.asarray(excess)
    return hierarchy


def calibrate(
    hierarchy: Hierarchy, backgrounds: Sequence[ImageLike], false_alarms: float, **options: Any
) -> Hierarchy:
    """Move the objects' rates so that `parse` finds this many, on average, in a background."""
    if not 0 < (wanted := false_alarms * len(backgrounds)) < math.inf:
        raise ValueError("expected some backgrounds, and a positive number of false alarms")
    parses = (parse(hierarchy, image, threshold=-math.inf, **options) for image in backgrounds)
    odds = np.sort(np.concatenate([np.asarray(x.log_odds)[np.asarray(x.found)] for x in parses]))
    if not len(odds):
        return hierarchy
    shift = float(np.interp(wanted, np.arange(len(odds)) + 0.5, odds[::-1]))
    moved = {part: hierarchy.log_rates[part] - shift for part in hierarchy.structure.objects}
    return hierarchy._replace(log_rates=hierarchy.log_rates | moved)


def _values(perturbation: Perturbation, sets: list[np.ndarray]) -> np.ndarray:
    """All of an attribute's values, in children's boxes `[slots, N, 4]` of each alternative."""
    runs = [x[list(own)] for x in sets for n in range(len(x)) if (own := perturbation.ending_at(n))]
    if not runs:
        return np.zeros(0)
    boxes = np.concatenate(runs, 1)
    # Whole blocks, since each new length would compile anew.
    padded = np.pad(boxes, [(0, 0), (0, -boxes.shape[1] % 2**16), (0, 0)], constant_values=1)
    return np.asarray(attributes.attribute(perturbation.kind, *padded))[: boxes.shape[1]]


def _composed(examples: np.ndarray, plain: np.ndarray) -> Laws:
    """The laws of the examples' values and of the backbone's, in bins that span the former."""
    low, high = np.quantile(examples if len(examples) else plain, [0.005, 0.995])
    width = max(high - low, 0.1 * plain.std(), 1e-3) / (0.4 * BINS)
    # With few examples, wider bins; and no edge on a round number, where lattices put values.
    width *= max(1, (1000 / max(len(examples), 1)) ** (1 / 3))
    start = (low + high) / 2 - width * (BINS / 2 + 0.4637)
    law = Histogram(jnp.asarray(start, float), jnp.asarray(width, float), jnp.zeros(BINS))
    reached = _counts(law, plain)
    null = (reached + 0.5) / (reached + 0.5).sum()
    composed = _counts(law, examples) * (reached > 0) + STRAYS * null
    shares = composed / composed.sum(), null
    return Laws(*(law._replace(probabilities=jnp.asarray(x)) for x in shares))


def _corrected(laws: Laws, values: np.ndarray) -> Laws:
    """A step of proportional fitting, held back where the samples are too few to tell."""
    composed, null = laws
    factor = (_counts(null, values) + 10) / (len(values) * np.asarray(composed.probabilities) + 10)
    return Laws(composed, null._replace(probabilities=null.probabilities * factor.clip(0.25, 4)))


def _counts(law: Histogram, values: np.ndarray) -> np.ndarray:
    bins = law.bins(jnp.asarray(np.pad(values, (0, -len(values) % 2**16))))
    return np.bincount(np.asarray(bins)[: len(values)], minlength=BINS)
