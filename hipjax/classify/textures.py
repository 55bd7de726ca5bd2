"""Class densities for textures: one HIP model a class, all trained on one compilation."""

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import PyTree

from hipjax._core.compiling import program
from hipjax.classify.calibration import Fitted, HeldOut, Measured, Plan, measured
from hipjax.data import crops, engine
from hipjax.data.batch import Map, Planes
from hipjax.data.inputs import prepare
from hipjax.data.noise import generator
from hipjax.hip import inference
from hipjax.hip.analysis import Analysis, halo_of
from hipjax.hip.config import Config
from hipjax.hip.fit.together import fit_together
from hipjax.hip.model import Model
from hipjax.train.loop import StepContext
from hipjax.train.phases import Rounds

VALIDATION_VALUES = 2**27
"""The most values that calibration scores, counted once for each class."""


def usual_config(pixels: float) -> Config:
    """For classes of this many pixels. Richer models tell new images apart no better.

    Without the second scale, a few held-out images fit so badly that rejection is useless.
    """
    return Config.paper(crops.levels_for(pixels, sites=100), labels=4, scales=2)


def plan(
    key: Array,
    images: Sequence[np.ndarray],
    noisy: Sequence[np.ndarray],
    labels: np.ndarray,
    copies: np.ndarray,
    config: Config,
    decider: Fitted | None,
) -> Plan:
    """The models learn from the dequantised `noisy` images, and score the images as they are.

    Without a `decider`, each half of a class's crops is first scored by models of the other half.
    Images with the same number in `copies` lie together, and so mostly in one half.
    """
    random, side, groups = generator(key), crops.side_for(images), []
    rounds = 1 if decider else 3
    _, firsts, places = np.unique(copies, return_index=True, return_inverse=True)
    for label in range(labels.max() + 1):
        members = sorted(np.flatnonzero(labels == label).tolist(), key=firsts[places].__getitem__)
        both = (
            _at_least_two([x for n in members for x in crops.cut(own[n], side)], label)
            for own in (noisy, images)
        )
        pairs = list(zip(*both, strict=True))
        # A half that held only slivers would teach nothing.
        least = sorted(np.ma.count(x) for x, _ in pairs)[-2] / 8
        pairs = [pair for pair in pairs if np.ma.count(pair[0]) >= least]
        groups.append(crops.some(random, pairs, crops.most(side, config.channels)))
    count = max(map(len, groups))
    halves = [[x[: len(x) // 2] for x in groups], [x[len(x) // 2 :] for x in groups]]

    def one_round(state: PyTree, context: StepContext) -> tuple[PyTree, float, None]:
        random, is_last = generator(key, context.number), context.number == rounds - 1
        seen = [[x for x, _ in group] for group in (groups if is_last else halves[context.number])]
        everything = crops.some(random, [x for group in seen for x in group], count)
        stack, objective = fit_together(key, [*seen, everything], config, side, count)
        models = _apart(stack)
        if is_last:
            return (models, state[1]), objective, None
        most = max(VALIDATION_VALUES // (2 * len(groups) ** 2 * side**2), 1)
        unseen = [crops.some(random, group, most) for group in halves[1 - context.number]]
        flat = prepare([x for group in unseen for _, x in group], config.channels)
        found = engine.apply(
            sums, models, flat, halo_of(config), finish=Partial(_measured), as_numpy=True
        )
        truth = np.repeat(np.arange(len(groups)), list(map(len, unseen)))
        return (models, [*state[1], (*jax.device_get(found)[:4], truth)]), objective, None

    def finish(state: PyTree) -> Fitted:
        (densities, background), rows = state
        if decider:
            return decider._replace(densities=densities, background=background)
        *fields, truth = map(np.concatenate, zip(*rows, strict=True))
        held_out = HeldOut(found := Measured(*fields), truth)
        held_out = jax.tree.map(
            operator.itemgetter(found.values >= np.median(found.values) / 2), held_out
        )
        return Fitted(densities, background, np.zeros(len(groups)), held_out)

    return Plan([Rounds("textures", rounds, one_round)], (None, []), None, finish)


def sums(models: tuple[Model, Model], planes: Planes) -> PyTree:
    """What `calibration.measured` takes, for the stack of the classes and the background."""
    stack, analysis = _analysed(models, planes)
    found = lax.map(lambda model: inference.log_prob_of(model, analysis), stack)
    reach, (height, width) = stack.neighbours.reach, analysis.grids[0]
    sizes = abs(analysis.levels[0].details[..., reach : reach + height, reach : reach + width])
    counted = (analysis.whole(0) & planes.in_core(2)).astype(sizes.dtype)
    details = (sizes.mean(1) * counted).sum((1, 2)), counted.sum((1, 2))
    return found.T, analysis.values.sum((1, 2)), details


def evidence(models: tuple[Model, Model], planes: Planes) -> Map:
    stack, analysis = _analysed(models, planes)
    observed = planes.observed
    maps = lax.map(lambda x: inference.by_pixel(inference.site_terms(x, analysis), observed), stack)
    return Map(jnp.moveaxis(maps[:-1] - maps[-1:], 0, -1))


def _analysed(models: tuple[Model, Model], planes: Planes) -> tuple[Model, Analysis]:
    """One stack, with the background last. All share their units, and so one pyramid."""
    background, analysis = inference.analysed(models[1], planes)
    return jax.tree.map(
        lambda a, b: jnp.concatenate([a.astype(b.dtype), b[None]]), models[0], background
    ), analysis


def _measured(found: PyTree) -> Measured:
    return measured(*found)


@program()
def _apart(models: Model) -> tuple[Model, Model]:
    return jax.tree.map(lambda x: x[:-1], models), jax.tree.map(lambda x: x[-1], models)


def _at_least_two(group: list[np.ndarray], label: int) -> list[np.ndarray]:
    if not group:
        raise ValueError(f"class {label} has no pixels that are not missing")
    if len(group) > 1:
        return group
    halves = np.array_split(group[0], 2)
    return halves if all(map(np.ma.count, halves)) else group * 2
