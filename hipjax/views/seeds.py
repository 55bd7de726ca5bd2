"""Views made from training images, and the few parameters that reshape them."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax._core import chunks
from hipjax._core.compiling import program
from hipjax._core.filtering import blur
from hipjax._core.numerics import divide
from hipjax._core.poses import source, warp
from hipjax.data.tiling import float_type
from hipjax.views import density, features
from hipjax.views.features import Features
from hipjax.views.model import Frame, Units, Views

MOST_VIEWS = 4096
"""Images beyond this many are used for tuning alone."""

DETAIL_UNIT = 3.0
"""In typical differences of neighbours. A smaller one gives samples wild outliers."""

ANGLES = (0, -12, 12, -6, 6)
SHIFTS = (0, 0), (-0.4, 0), (0.4, 0), (0, -0.4), (0, 0.4)
BLURS = (0.0, 0.8, 2.0)


class Recipe(NamedTuple):
    """How views are made and tuned.

    Attributes:
        reach: see `Frame`.
        terms: angles and shifts are added while views times poses stay within this.
        kept: how much a view keeps of its image's three bands of means, and of its stds.
        log_std, temperature: where tuning starts.
        changes: the most by which tuning alters an image's scale, angle and contrast.
    """

    reach: int
    terms: int
    kept: tuple[float, ...]
    log_std: float
    temperature: float
    changes: tuple[float, ...]


UPRIGHT = Recipe(2, 25_000, (0.3, 1.1, 0.7, 0.2), -1.4, 100.0, (0.03, 6, 0.1))
TINY = Recipe(0, 8_000, (0.8, 1.0, 1.0, 0.2), 0.4, 3.0, (0.0, 0, 0.1))
ANY_ORIENTATION = Recipe(1, 2_000, (0, 0.1, 0.1, 0.1), 0.0, 30.0, (0.15, 180, 0.3))


class Seeds(NamedTuple):
    """The views before tuning, as class means and departures from them.

    Attributes:
        means, log_stds: `[classes, ...]`.
        bands: `[3, classes, views, ...]`, each view's departure in mean, from fine to smooth.
        departures: `[classes, views, ...]`, and in log-std.
        owners: `[classes, views]`, the group of the image that each came from; -1 for a spare view.
        log_std: of the coarsest images about the class means.
    """

    units: Units
    means: Array
    log_stds: Array
    bands: Array
    departures: Array
    owners: Array
    log_std: Array


def units_of(frame: Frame, images: np.ndarray) -> Units:
    some = images[:: len(images) // 256 + 1].reshape(-1, *frame.size, frame.channels or 1)
    some = some.astype(float_type(some))
    centre = np.median(some, (0, 1, 2))
    std = np.abs(some - centre).mean((0, 1, 2))
    unit = 2.5 * np.where(std > 0, std, 1)
    squashed, details = np.arcsinh((some - centre) / unit), []
    for level in range(frame.levels):
        step = 2**level
        details.append(np.abs(squashed[:, step:] - squashed[:, :-step]).mean((0, 1, 2)) + 1e-3)
    return Units(
        *jax.device_put(
            (centre, unit, DETAIL_UNIT * np.array(details, unit.dtype).reshape(-1, len(unit)))
        )
    )


def choose_views(
    random: np.random.Generator, frame: Frame, labels: np.ndarray, terms: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each class, the images `[classes, views]` that become views, and their poses."""
    counts = np.bincount(labels)
    angles = np.arange(0, 720 // len(frame.symmetries), 15) if frame.turns else np.array(ANGLES)
    # Without a pyramid, a whole pixel is a large step, so views also lie between pixels.
    shifts = [(0, 0)] if frame.levels else SHIFTS
    choices = np.array([(*shift, 1, angle) for angle in angles for shift in shifts], np.float32)
    affordable = max(terms // frame.poses // len(counts), 1)
    least = 1 if frame.turns else min(int(counts.max()), MOST_VIEWS // len(counts))
    size = max(min(affordable, int(counts.max()) * len(choices)), least)
    owners, poses = np.full((len(counts), size), -1), np.tile(choices[0], (len(counts), size, 1))
    for label, count in enumerate(counts.tolist()):
        members = random.permutation(np.flatnonzero(labels == label))
        slots = np.arange(min(size, count * len(choices)))
        owners[label, slots], poses[label, slots] = members[slots % count], choices[slots // count]
    return owners, poses


def moved(frame: Frame, planes: Array, poses: Array) -> Array:
    """Images `[N, channels, H, W]`, each at its own pose. Interpolating would smooth details."""
    places = source(poses, planes.shape[2:], planes.shape[2:])
    move = functools.partial(warp, order=0 if frame.levels else 1, mode="reflect")
    return jnp.moveaxis(jax.vmap(move, (0, 1))(jnp.moveaxis(planes, 1, -1), places), -1, 1)


@program()
def seeds_of(
    frame: Frame, units: Units, planes: Array, owners: Array, poses: Array, pooling: float
) -> Seeds:
    dtype, still = units.centre.dtype, dataclasses.replace(frame, reach=0, turns=False)

    def of_views(owners: Array, poses: Array) -> tuple[None, Features]:
        images = moved(frame, planes[owners].astype(dtype), poses.astype(dtype))
        found = features.analyse(frame, units, images)[0]
        return None, jax.tree.map(lambda x: x[:, 0], features.posed(still, found))

    found = chunks.map_items(of_views, (owners.ravel(), poses.reshape(-1, 4)), planes[0].size)[1]
    coarsest, energy = (x.reshape(*owners.shape, *x.shape[1:]) for x in found)
    shares = divide((owners >= 0).astype(dtype), (owners >= 0).sum(1, dtype, keepdims=True))

    def by_class(x: Array) -> Array:
        return (x * shares.reshape(*shares.shape, *[1] * (x.ndim - 2))).sum(1)

    power = blur(energy / features.details_in_cells(frame).astype(dtype)[None, None], 0.7)
    means, log_stds = blur(by_class(coarsest), 1), 0.5 * jnp.log(by_class(power) + 0.05)
    # Tuning learns what sets a class apart. Without it, the views lean on their class's mean.
    means, log_stds = (x + pooling * (x.mean(0, keepdims=True) - x) for x in (means, log_stds))
    smooth = [blur(coarsest - means[:, None], std) for std in BLURS]
    bands = jnp.stack([smooth[0] - smooth[1], smooth[1] - smooth[2], smooth[2]])
    variance = by_class(smooth[0] ** 2).mean((0, 2, 3), keepdims=True)[0] + 0.01
    return Seeds(
        units,
        means,
        log_stds,
        bands,
        0.5 * jnp.log(power + 0.05) - log_stds[:, None],
        owners,
        jnp.broadcast_to(0.5 * jnp.log(variance), means.shape[1:]),
    )


def start(seeds: Seeds, recipe: Recipe) -> dict[str, PyTree]:
    def zeros(like: Array) -> np.ndarray:
        return np.zeros(like.shape, like.dtype)

    dtype = seeds.means.dtype
    return {
        "kept": np.array(recipe.kept, dtype),
        "log_temperature": np.array(np.log(recipe.temperature), dtype),
        "log_std": np.array(recipe.log_std, dtype),
        "bias": np.zeros(len(seeds.means), dtype),
        "maps": [zeros(seeds.means), zeros(seeds.log_stds), zeros(seeds.means)],
    }


def parameters(
    frame: Frame, seeds: Seeds, free: dict[str, PyTree], bands: Array, departures: Array
) -> tuple[Array, Array, Array]:
    """The means and log-stds of views with these departures, `[classes, views, ...]`."""
    # An offset serves views at all angles, so it is given the poses' symmetry.
    means, log_stds, log_std = (
        jnp.stack(features.turned(frame, x, has_bands=x.ndim == 5)).mean(0) for x in free["maps"]
    )
    own = sum(kept * band for kept, band in zip(free["kept"][:3], bands, strict=True))
    return (
        (seeds.means + blur(means, 0.7))[:, None] + own,
        seeds.log_std[None] + blur(log_std, 2) + free["log_std"],
        (seeds.log_stds + log_stds)[:, None] + free["kept"][3] * departures,
    )


def views_of(frame: Frame, seeds: Seeds, free: dict[str, PyTree]) -> Views:
    means, log_std, details = parameters(frame, seeds, free, seeds.bands, seeds.departures)
    units = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(means), *x.shape)), seeds.units)
    return Views(frame, units, means, log_std, details, (seeds.owners >= 0).astype(means.dtype))


def held_out_scores(views: Views, seeds: Seeds, found: Features, groups: Array) -> Array:
    """`density.scores` without the views of each image's group, unless its class has no others."""
    joint = density.scores(density.linear_form(views), found)
    own = seeds.owners[None] == groups[:, None, None]
    own &= ((seeds.owners[None] >= 0) & ~own).any(-1, keepdims=True)
    return jnp.where(own[:, None], -jnp.inf, joint)
