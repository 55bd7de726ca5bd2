"""What `fit` chooses from the images before it builds a model: its structure and its warp."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from hipjax._core.numerics import contract, divide
from hipjax.data import engine
from hipjax.data.batch import Planes
from hipjax.data.streams import TrainingSet
from hipjax.hip.config import BLOCK, USUAL_LEVELS, Config
from hipjax.hip.fit import atoms, start
from hipjax.hip.model import Model

CELLS = 8
"""An image's layout is its means over this many cells each way, less their own mean."""

FEWEST_ALIGNED, ALIGNED_SHARE = 8, 0.2
"""Position is used for at least so many images, if it explains this share of held-out layouts."""

LEAST_STEP, CHANCE = 0.01, 5.0
"""Blocks are used if steps across their borders exceed those inside by this share, and by so many
times the scatter of those."""

FEWEST_TREES, MOST_LEVELS = 128, 4
"""Without position. A deeper level has too few sites in a pool to learn from."""

MEGAPIXEL, MOST_GROWTH = 2**20, 2.0
"""Beyond a megapixel, a gated model's components grow as the pixels' sixth root, up to a limit."""


class Survey(NamedTuple):
    """Sums over images. The layouts are those of the images that fit in one tile.

    `steps` are the roots of neighbouring pixels' differences, and `pairs` how many there are, by
    their place in a block.
    """

    images: Array
    pixels: Array
    whole: Array
    layouts: Array
    squares: Array
    steps: Array
    pairs: Array


def blank_for(config: Config, images: TrainingSet) -> Model:
    """A blank model in these images' units, with what `config` leaves open chosen for them."""
    units = start.units(images.total, config.channels)
    config = settled(config, images.total, units)
    if config.atoms == 0:
        return start.blank_model(config, *units)
    (tables, pixels), most = images.commonest(), config.atoms or atoms.FEW_LEVELS
    offset, scale = jax.device_get(units)
    each = [atoms.found(x, pixels, own, most) for x, own in zip(tables, scale, strict=True)]
    count = config.atoms or max(len(own.knots) for own in each)
    model = start.blank_model(dataclasses.replace(config, atoms=count), *units)
    warp = atoms.warp_of(each, count, offset, scale) if count else None
    return dataclasses.replace(model, warp=warp)


def settled(
    config: Config, total: Callable[[engine.Pure, PyTree], PyTree], units: tuple[Array, Array]
) -> Config:
    """`config` with what it leaves open chosen for the images that `total` sums over."""
    is_sized = config.components is not None or config.gates is None
    if None not in (config.levels, config.position, config.blocks) and is_sized:
        return config
    found = jax.tree.map(lambda x: np.asarray(x, float), total(survey, units))
    position, pixels = config.position, max(found.pixels, 1)
    position = not config.blocks and is_aligned(found) if position is None else position
    if (blocks := config.blocks) is None:  # Only gates can make much of them.
        blocks = config.gates is not None and not position and has_blocks(found)
    side = math.log2(pixels / max(found.images, 1)) / 2
    if position:  # An object is best one tree.
        levels = min(math.ceil(side), USUAL_LEVELS)
    else:  # A texture needs some trees each way, and enough of them in all.
        levels = int(min(side - 1, math.log(pixels / FEWEST_TREES, 4), MOST_LEVELS))
    if not is_sized:
        most = max(config.gaussian_counts) * np.clip(
            (pixels / MEGAPIXEL) ** (1 / 6), 1, MOST_GROWTH
        )
        config = dataclasses.replace(config, components=4 * round(most / 4))
    levels = config.levels or max(levels, 1)
    return dataclasses.replace(config, levels=levels, position=position, blocks=blocks)


def is_aligned(found: Survey) -> bool:
    """Whether the other images' mean layout explains a good share of a held-out image's."""
    if (count := float(found.whole)) < max(FEWEST_ALIGNED, float(found.images) / 2):
        return False
    scatter = found.squares - np.sum(found.layouts**2) / count
    return bool(scatter * (count / (count - 1)) ** 2 < (1 - ALIGNED_SHARE) * found.squares)


def has_blocks(found: Survey) -> bool:
    means = np.asarray(found.steps) / np.maximum(found.pairs, 1)
    inside, border = means[1:-2], means[-1]
    return bool(border - inside.mean() > max(LEAST_STEP * border, CHANCE * inside.std(ddof=1)))


def survey(units: tuple[Array, Array], planes: Planes) -> Survey:
    dtype, extent, window = planes.pixels.dtype, planes.extent, planes.window
    counted = (planes.observed & planes.in_core()).astype(dtype)
    first = whole = planes.observed.any((1, 2))
    if window is not None:
        first &= (window.origin == 0).all(1)
        whole = first & (window.whole <= window.stop).all(1)
    offset, scale = (x.astype(dtype)[None, :, None, None] for x in units)
    pixels = jnp.clip((planes.pixels - offset) / scale, -10, 10) * counted[:, None]
    down, across = (
        jax.nn.one_hot(
            jnp.arange(n, dtype=jnp.int32)[None] * CELLS // jnp.maximum(length, 1)[:, None],
            CELLS,
            dtype=dtype,
        )
        for n, length in zip(pixels.shape[2:], extent.T, strict=True)
    )
    sums = contract(
        "nchw,nhy,nwx->ncyx", jnp.concatenate([counted[:, None], pixels], 1), down, across
    )
    counts, sums = sums[:, :1], sums[:, 1:]
    mean = divide(sums.sum((2, 3), keepdims=True), counts.sum((2, 3), keepdims=True))
    layouts = jnp.where(whole[:, None, None, None], divide(sums - mean * counts, counts), 0)
    return Survey(
        first.sum(dtype=dtype),
        counts.sum(),
        whole.sum(dtype=dtype),
        layouts.sum(0),
        (layouts**2).sum(),
        *_steps(pixels, counted) + _steps(pixels.swapaxes(2, 3), counted.swapaxes(1, 2)),
    )


def _steps(pixels: Array, counted: Array) -> Array:
    """`steps` and `pairs` down the columns. A tile's corner is taken as that of a block."""
    pairs = counted[:, 1:] * counted[:, :-1]
    steps = jnp.sqrt(abs(jnp.diff(pixels, axis=2))).sum(1) * pairs
    places = np.arange(pairs.shape[1])[:, None] % (2 * BLOCK) == np.arange(2 * BLOCK)
    return contract("knhw,hp->kp", jnp.stack([steps, pairs]), places.astype(pairs.dtype))
