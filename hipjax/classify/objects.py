"""Class densities for centred objects: views from the training images, tuned to tell classes apart.

Each view starts as one training image at one angle, smoothed. Tuning then learns how much of each
to keep, which positions matter, and an offset for each class. While it does, an image may not use
its own views, so what is learned holds for new images.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from hipjax import chunks
from hipjax.classify.calibration import ORDINARY, Fitted, HeldOut, Measured
from hipjax.filtering import blur
from hipjax.noise import generator
from hipjax.numerics import all_finite, divide
from hipjax.poses import source, warp
from hipjax.status import Info, Status
from hipjax.training.loop import Turn, train
from hipjax.views import model
from hipjax.views.model import Features, Frame, Units, Views

MOST_VIEWS = 4096
"""Images beyond this many are used for tuning alone."""

MANY = 30
"""With fewer images a class, each is usually a view of its own. The others then say little about
it, and tuning would only overfit."""

ANGLES = (0, -12, 12, -6, 6)
BLURS = (0.0, 0.8, 2.0)
BATCH, UPDATES, PENALTY = 48, 15, 0.01


class Recipe(NamedTuple):
    """How views are made and tuned.

    Attributes:
        reach: see `Frame`.
        terms: angles are added while views times poses stay within this.
        kept: how much a view keeps of its image's three bands of means, and of its spreads.
        log_spread, temperature: where tuning starts.
        changes: the most by which tuning alters an image's scale, angle and contrast.
    """

    reach: int
    terms: int
    kept: tuple[float, ...]
    log_spread: float
    temperature: float
    changes: tuple[float, ...]


UPRIGHT = Recipe(2, 25_000, (0.3, 1.1, 0.7, 0.2), -1.4, 100.0, (0.03, 6, 0.1))
ANY_ORIENTATION = Recipe(1, 2_000, (0, 0.1, 0.1, 0.1), 0.0, 30.0, (0.15, 180, 0.3))


class Seeds(NamedTuple):
    """The views before tuning, as class means and departures from them.

    Attributes:
        means, log_spreads: `[classes, ...]`.
        bands: `[3, classes, views, ...]`, each view's departure in mean, from fine to smooth.
        departures: `[classes, views, ...]`, and in log-spread.
        owners: `[classes, views]`, the image that each came from; -1 for a spare view.
        log_spread: of the coarsest images about the class means.
    """

    units: Units
    means: Array
    log_spreads: Array
    bands: Array
    departures: Array
    owners: Array
    log_spread: Array


def fit(
    key: Array, images: np.ndarray, labels: np.ndarray, any_orientation: bool, progress: bool
) -> Fitted:
    recipe, counts = ANY_ORIENTATION if any_orientation else UPRIGHT, np.bincount(labels)
    channels = images.shape[3] if images.ndim == 4 else None
    frame = Frame(images.shape[1:3], channels, recipe.reach, any_orientation)
    planes = jax.device_put(np.moveaxis(images.reshape(*images.shape[:3], -1), -1, 1))
    is_tuned, is_ample = any_orientation or counts.min() >= MANY, counts.min() >= MANY
    owners, angles = _choose_views(generator(key), frame, labels, recipe.terms)
    seeds = _seeds(frame, _units(frame, images), planes, owners, angles, float(is_tuned))
    free, judges = _start(seeds, recipe), np.arange(len(labels))
    if counts.max() > 1:  # A class's only image cannot be held out.
        judges = judges[counts[labels] > 1]
    if is_tuned:
        # Where there are enough, every eighth image of a class is kept from tuning, to calibrate.
        kept_back = np.concatenate([np.flatnonzero(labels == c)[::8] for c in range(len(counts))])
        judges = kept_back if is_ample else judges
        pupils = np.delete(np.arange(len(labels)), kept_back if is_ample else [])
        state, data = (free, _optimiser(1).init(free)), (frame, seeds, planes, labels, pupils)
        (free, _), _ = train([_Tuning(key, recipe)], state, data, None, progress=progress)
    views, background, scores = _finish(frame, seeds, free, planes, judges)
    temperature = float(np.exp(free["log_temperature"]))
    held_out = HeldOut(scores, labels[judges])
    # Images that were tuned on would call for too low a temperature.
    least = temperature if is_tuned and not is_ample else 1.0
    # Where a few images were chosen to span the views, a held-out one lacks its nearest view and
    # fares far worse than a new one will. A third of the way costs little if they were not.
    bias, boldness = temperature * np.asarray(free["bias"]), 0.0 if is_tuned else 1 / 3
    return Fitted(views, background, bias, held_out, least, 2 * ORDINARY, boldness)


def _units(frame: Frame, images: np.ndarray) -> Units:
    some = images[:: len(images) // 256 + 1].reshape(-1, *frame.size, frame.channels or 1)
    some = some.astype(np.result_type(some, np.float32))
    centre = np.median(some, (0, 1, 2))
    spread = np.abs(some - centre).mean((0, 1, 2))
    unit = 2.5 * np.where(spread > 0, spread, 1)
    squashed, details = np.arcsinh((some - centre) / unit), []
    for level in range(frame.levels):
        step = 2**level
        details.append(np.abs(squashed[:, step:] - squashed[:, :-step]).mean((0, 1, 2)) + 1e-3)
    return Units(*jax.device_put((centre, unit, 0.5 * np.array(details))))


def _choose_views(
    random: np.random.Generator, frame: Frame, labels: np.ndarray, terms: int
) -> tuple[Any, Any]:
    """For each class, the images `[classes, views]` that become views, and their angles."""
    counts = np.bincount(labels)
    angles = np.arange(0, 720 // len(frame.symmetries), 15) if frame.turns else np.array(ANGLES)
    affordable = max(terms // frame.poses // len(counts), 1)
    least = 1 if frame.turns else min(counts.max(), MOST_VIEWS // len(counts))
    size = max(min(affordable, counts.max() * len(angles)), least)
    owners, turned = np.full((len(counts), size), -1), np.zeros((len(counts), size), np.float32)
    for label, count in enumerate(counts):
        members = random.permutation(np.flatnonzero(labels == label))
        slots = np.arange(min(size, count * len(angles)))
        owners[label, slots], turned[label, slots] = members[slots % count], angles[slots // count]
    return owners, turned


def _moved(planes: Array, poses: Array) -> Array:
    """Images `[N, channels, H, W]`, each at its own pose. Interpolating would smooth the grain."""
    places = source(poses, planes.shape[2:], planes.shape[2:])
    move = functools.partial(warp, order=0, mode="reflect")
    return jnp.moveaxis(jax.vmap(move, (0, 1))(jnp.moveaxis(planes, 1, -1), places), -1, 1)


@jax.jit
def _seeds(
    frame: Frame, units: Units, planes: Array, owners: Array, angles: Array, pooling: float
) -> Seeds:
    dtype, still = units.centre.dtype, dataclasses.replace(frame, reach=0, turns=False)

    def features(owners: Array, angles: Array) -> tuple[None, Features]:
        poses = jnp.stack([0 * angles, 0 * angles, 1 + 0 * angles, angles], 1).astype(dtype)
        found = model.analyse(frame, units, _moved(planes[owners].astype(dtype), poses))[0]
        return None, jax.tree.map(lambda x: x[:, 0], model.posed(still, found))

    found = chunks.map_items(features, (owners.ravel(), angles.ravel()), planes[0].size)[1]
    coarsest, energy = (x.reshape(*owners.shape, *x.shape[1:]) for x in found)
    shares = divide((owners >= 0).astype(dtype), (owners >= 0).sum(1, dtype, keepdims=True))

    def by_class(x: Array) -> Array:
        return (x * shares.reshape(*shares.shape, *[1] * (x.ndim - 2))).sum(1)

    power = blur(energy / model.details_in_cells(frame).astype(dtype)[None, None], 0.7)
    means, log_spreads = blur(by_class(coarsest), 1), 0.5 * jnp.log(by_class(power) + 0.05)
    # Tuning learns what sets a class apart. Without it, the views lean on their class's mean.
    means, log_spreads = (
        x + pooling * (x.mean(0, keepdims=True) - x) for x in (means, log_spreads)
    )
    smooth = [blur(coarsest - means[:, None], spread) for spread in BLURS]
    bands = jnp.stack([smooth[0] - smooth[1], smooth[1] - smooth[2], smooth[2]])
    variance = by_class(smooth[0] ** 2).mean((0, 2, 3), keepdims=True)[0] + 0.01
    return Seeds(
        units,
        means,
        log_spreads,
        bands,
        0.5 * jnp.log(power + 0.05) - log_spreads[:, None],
        owners,
        jnp.broadcast_to(0.5 * jnp.log(variance), means.shape[1:]),
    )


def _start(seeds: Seeds, recipe: Recipe) -> dict[str, Any]:
    def zeros(like: Array) -> np.ndarray:
        return np.zeros(like.shape, like.dtype)

    dtype = seeds.means.dtype
    return {
        "kept": np.array(recipe.kept, dtype),
        "log_temperature": np.array(np.log(recipe.temperature), dtype),
        "log_spread": np.array(recipe.log_spread, dtype),
        "bias": np.zeros(len(seeds.means), dtype),
        "maps": [zeros(seeds.means), zeros(seeds.log_spreads), zeros(seeds.means)],
    }


def _parameters(
    frame: Frame, seeds: Seeds, free: dict[str, Any], bands: Array, departures: Array
) -> tuple[Array, Array, Array]:
    """The means and log-spreads of views with these departures, `[classes, views, ...]`."""
    # An offset serves views at all angles, so it is given the poses' symmetry.
    means, log_spreads, log_spread = (
        jnp.stack(model.turned(frame, x, has_bands=x.ndim == 5)).mean(0) for x in free["maps"]
    )
    own = sum(kept * band for kept, band in zip(free["kept"][:3], bands, strict=True))
    return (
        (seeds.means + blur(means, 0.7))[:, None] + own,
        seeds.log_spread[None] + blur(log_spread, 2) + free["log_spread"],
        (seeds.log_spreads + log_spreads)[:, None] + free["kept"][3] * departures,
    )


def _views(frame: Frame, seeds: Seeds, free: dict[str, Any]) -> Views:
    means, log_spread, details = _parameters(frame, seeds, free, seeds.bands, seeds.departures)
    units = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(means), *x.shape)), seeds.units)
    return Views(frame, units, means, log_spread, details, (seeds.owners >= 0).astype(means.dtype))


def _held_out(views: Views, seeds: Seeds, found: Features, numbers: Array) -> Array:
    """`model.scores` without the views of each image itself, unless its class has no others."""
    joint = model.scores(model.linear_form(views), found)
    own = seeds.owners[None] == numbers[:, None, None]
    own &= ((seeds.owners[None] >= 0) & ~own).any(-1, keepdims=True)
    return jnp.where(own[:, None], -jnp.inf, joint)


def _optimiser(updates: int) -> optax.GradientTransformation:
    def adam(rate: float) -> optax.GradientTransformation:
        return optax.adam(optax.cosine_decay_schedule(rate, updates), b2=0.99)

    kinds = {
        "kept": "few",
        "log_temperature": "few",
        "log_spread": "few",
        "bias": "few",
        "maps": "many",
    }
    return optax.partition({"few": adam(0.02), "many": adam(0.01)}, kinds)


@dataclasses.dataclass(frozen=True)
class _Tuning:
    name: ClassVar[str] = "tuning"
    key: Array
    recipe: Recipe
    steps: int = 10

    def step(self, state: Any, data: Any, turn: Turn) -> tuple[Any, Info, None]:
        frame, seeds, planes, labels, pupils = data
        random, size = generator(self.key, 1, turn.number), (UPDATES, BATCH)
        chances = 1 / np.bincount(labels[pupils])[labels[pupils]]
        numbers = random.choice(pupils, size, p=chances / chances.sum())
        shift, (scale, angle, contrast) = 2**frame.levels / 2, self.recipe.changes
        changes = random.uniform(-1, 1, (*size, 6)) * [
            shift,
            shift,
            scale,
            angle,
            contrast,
            contrast,
        ]
        batches = numbers, labels[numbers], changes.astype(seeds.means.dtype)
        state, objective, finite = _descend(
            frame, self.steps * UPDATES, seeds, planes, state, batches
        )
        status = jnp.int32(Status.IMPROVING if finite else Status.NOT_FINITE)
        return state, Info(objective, status, jnp.zeros(0, bool)), None


@functools.partial(jax.jit, static_argnames="updates")
def _descend(
    frame: Frame, updates: int, seeds: Seeds, planes: Array, state: Any, batches: Any
) -> tuple[Any, Array, Array]:
    """Adam on the cross-entropy of slightly altered training images."""
    units, classes = seeds.units, jnp.arange(len(seeds.means))

    def update(state: Any, batch: Any) -> tuple[Any, Array]:
        (free, memory), (numbers, labels, changes) = state, batch
        centre, unit = (x[None, :, None, None] for x in units[:2])
        gain, offset = changes[:, 4:].T[..., None, None, None]
        images = _moved(planes[numbers].astype(unit.dtype), changes[:, :4].at[:, 2].add(1))
        images = centre + (images - centre) * (1 + gain) + unit * offset
        found = model.posed(frame, model.analyse(frame, units, images)[0])
        # One term all but makes up each class's sum, so only that one is differentiated.
        joint = _held_out(_views(frame, seeds, free), seeds, found, numbers)
        pose = joint.max(3).argmax(1)
        view = jnp.take_along_axis(joint, pose[:, None, :, None], 1)[:, 0].argmax(2).T
        chosen = jax.tree.map(lambda x: x[jnp.arange(len(x))[None], pose.T], found)
        own = seeds.bands[:, classes[:, None], view], seeds.departures[classes[:, None], view]

        def loss(free: dict[str, Any]) -> Array:
            each = jax.vmap(jax.vmap(functools.partial(model.terms, frame), (0, 0, None, 0)))
            terms = each(chosen, *_parameters(frame, seeds, free, *own))
            log_densities = (terms[0].sum((2, 3)) + terms[1].sum((2, 3))).T
            logits = log_densities * jnp.exp(-free["log_temperature"]) + free["bias"][None]
            penalty = sum(jnp.square(x).sum() for x in free["maps"]) * PENALTY / len(planes)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean() + penalty

        value, gradient = jax.value_and_grad(loss)(free)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its step count with floats.
            steps, memory = _optimiser(updates).update(gradient, memory)
        return (optax.apply_updates(free, steps), memory), value

    state, losses = lax.scan(update, state, batches)
    return state, -losses.mean(), all_finite(state[0])


@jax.jit
def _finish(
    frame: Frame, seeds: Seeds, free: dict[str, Any], planes: Array, judges: Array
) -> tuple[Views, Views, Measured]:
    """The classes, the background, and the held-out log-densities of some images under all."""
    views, dtype = _views(frame, seeds, free), seeds.means.dtype
    means, log_spreads = (x.mean(0, keepdims=True) for x in (seeds.means, seeds.log_spreads))
    background = Views(
        frame, seeds.units, means, views.log_spread.mean(0), log_spreads, jnp.ones(1, dtype)
    )
    form = model.linear_form(jax.tree.map(lambda x: x[None], background))

    def chunk(numbers: Array) -> tuple[None, Array]:
        found, rest = model.analyse(frame, seeds.units, planes[numbers].astype(dtype))
        found = model.posed(frame, found)
        joints = _held_out(views, seeds, found, numbers), model.scores(form, found)
        sums = jnp.concatenate([jax.nn.logsumexp(joint, (1, 3)) for joint in joints], 1)
        return None, sums + rest.sum((1, 2))[:, None]

    floats = frame.poses * seeds.owners.size
    return (
        views,
        background,
        measured(frame, chunks.map_items(chunk, (judges,), floats, least=32)[1]),
    )


def measured(frame: Frame, log_probs: Array) -> Measured:
    """From `[..., classes + 1]`, the background last."""
    background = log_probs[..., -1]
    values = jnp.full_like(background, frame.size[0] * frame.size[1] * (frame.channels or 1))
    return Measured(log_probs[..., :-1], background, values, jnp.zeros_like(background))
