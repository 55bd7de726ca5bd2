"""The density: one label above the whole pyramid chooses a view and a pose.

    p(image) = |J| mean over views and poses of N(coarsest; means) N(details; 0, spreads)

Pixels and details first pass through `asinh`, so that their tails are heavy. A pose is a cyclic
shift, and perhaps a quarter turn or a flip. These permute the pixels, so the density stays exact.
The log of each term is linear in the coarsest pixels, their squares and the details' squares, which
makes all views at all poses one matrix product.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hipjax import chunks, pyramid
from hipjax.batch import as_array, grid_shape, to_float
from hipjax.numerics import contract
from hipjax.poses import downconvert
from hipjax.pyramid import BANDS, Pyramid

MOST_SIDE = 40
"""The pyramid goes on until its coarsest image has no more than this many pixels a side."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Frame:
    """What is static about views.

    Attributes:
        size, channels: of the images; `channels` is None for grey.
        reach: the largest shift, in coarsest pixels.
        turns: whether flips, and quarter or for oblongs half turns, are poses too.
    """

    size: tuple[int, int]
    channels: int | None = None
    reach: int = 2
    turns: bool = False

    def __post_init__(self) -> None:
        if len(self.size) != 2 or min(self.size) < 2**self.levels or self.reach not in range(9):
            raise ValueError(f"views need images that are not strips, and a reach to 8, got {self}")

    @property
    def levels(self) -> int:
        return max(math.ceil(math.log2(math.sqrt(math.prod(self.size)) / MOST_SIDE)), 1)

    @property
    def grid(self) -> tuple[int, int]:
        """The coarsest image's shape. Pixels left over at the edges do not depend on the view."""
        return self.size[0] >> self.levels, self.size[1] >> self.levels

    @property
    def symmetries(self) -> list[tuple[bool, bool, bool]]:
        """Whether to transpose, to flip down and to flip across."""
        flips = (False, True) if self.turns else (False,)
        return list(
            itertools.product(flips if self.grid[0] == self.grid[1] else (False,), flips, flips)
        )

    @property
    def shifts(self) -> list[tuple[int, ...]]:
        return list(itertools.product(range(-self.reach, self.reach + 1), repeat=2))

    @property
    def poses(self) -> int:
        return len(self.symmetries) * len(self.shifts)


class Units(NamedTuple):
    """`asinh((pixel - centre) / pixel_unit)`, then `asinh(detail / detail_unit)`.

    The first two are `[channels]`, and `detail_unit` is `[levels, channels]`.
    """

    centre: Array
    pixel_unit: Array
    detail_unit: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Views:
    """A density over images of one size. Views are equally probable, as are poses.

    Attributes:
        frame: static.
        units: see `Units`.
        means: `[views, channels, h, w]`, of the coarsest image.
        log_spread: `[channels, h, w]`, of the coarsest image about them.
        detail_log_spread: `[views, levels * 3, channels, h / 2, w / 2]`, each for a cell of 2 x 2
            coarsest pixels; the sizes are rounded up.
        active: `[views]`, 1 for the views in use and 0 for spare ones.
    """

    frame: Frame = dataclasses.field(metadata={"static": True})
    units: Units
    means: Array
    log_spread: Array
    detail_log_spread: Array
    active: Array


class Features(NamedTuple):
    """All that the density needs of images.

    Attributes:
        coarsest: `[..., channels, h, w]`.
        energy: `[..., levels * 3, channels, h, w]`, the sum of squared details under each pixel.
    """

    coarsest: Array
    energy: Array


def skeleton(frame: Frame, count: int) -> Views:
    """The shapes of the arrays."""

    def array(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    channels, cells = frame.channels or 1, [(n + 1) // 2 for n in frame.grid]
    return Views(
        frame,
        Units(array(channels), array(channels), array(frame.levels, channels)),
        array(count, channels, *frame.grid),
        array(channels, *frame.grid),
        array(count, frame.levels * BANDS, channels, *cells),
        array(count),
    )


def log_prob(views: Views, images: ArrayLike) -> Array:
    """The exact log-density of `[..., H, W(, C)]`, in nats and in the images' own units."""
    return log_probs([jax.tree.map(lambda x: x[None], views)], images)[..., 0]


def log_probs(stacks: list[Views], images: ArrayLike) -> Array:
    """`[..., models]`, for stacks of models that all share their `frame` and `units`."""
    return _log_probs(stacks, checked(stacks[0].frame, images))


def checked(frame: Frame, images: Any) -> Any:
    images = as_array(images)
    if grid_shape(images.shape, frame.channels)[-2:] != frame.size:
        raise ValueError(
            f"images: views were learned at {frame.size}, got {images.shape}. Crop the images, or "
            "search them with `classify.detect`."
        )
    return images


def as_planes(frame: Frame, images: Array) -> Array:
    """Floats `[N, channels, H, W]`."""
    return to_float(images).reshape(-1, *frame.size, frame.channels or 1).transpose(0, 3, 1, 2)


@jax.jit
def _log_probs(stacks: list[Views], images: Array) -> Array:
    frame = stacks[0].frame

    def of_batch(stacks: list[Views], planes: Array) -> Array:
        units, forms = jax.tree.map(lambda x: x[0], stacks[0].units), list(map(linear_form, stacks))

        def chunk(planes: Array) -> tuple[None, Array]:
            found, rest = analyse(frame, units, planes)
            found = posed(frame, found)
            sums = [jax.nn.logsumexp(scores(form, found), (1, 3)) for form in forms]
            return None, jnp.concatenate(sums, 1) + rest.sum((1, 2))[:, None]

        floats = frame.poses * max(forms[0].weights.shape[-1], forms[0].constants.size)
        return chunks.map_items(chunk, (planes,), floats, least=32)[1]

    planes = as_planes(frame, images)
    dtype = np.promote_types(planes.dtype, stacks[0].means.dtype)
    answer = chunks.folding_vmap(of_batch)(
        *jax.tree.map(lambda x: x.astype(dtype), (stacks, planes))
    )
    return answer.reshape(*grid_shape(images.shape, frame.channels)[:-2], -1)


def analyse(frame: Frame, units: Units, planes: Array) -> tuple[Features, Array]:
    """The features of `[N, channels, H, W]`, and a map `[N, H, W]` of what no view affects."""
    unit = units.pixel_unit[None, :, None, None]
    scaled = (planes - units.centre[None, :, None, None]) / unit
    pixels, rest = squash(scaled)
    height, width = (n << frame.levels for n in frame.grid)
    outside = np.ones((1, 1, *frame.size), planes.dtype)
    outside[..., :height, :width] = 0
    rest += -jnp.log(unit) - 0.5 * math.log(2 * math.pi) - 0.5 * outside * pixels**2
    (details, coarsest), _ = pyramid.decompose(pixels[..., :height, :width], frame.levels)
    energies, log_slopes = [], 0.0
    for level, (bands, unit) in enumerate(zip(details, units.detail_unit, strict=True)):
        unit, factor = unit[None, :, None, None, None], 2 ** (frame.levels - 1 - level)
        squashed, log_slope = squash(bands / unit)
        energies.append(factor**2 * downconvert(squashed**2, factor).swapaxes(1, 2))
        log_slopes += factor**2 * downconvert((log_slope - jnp.log(unit)).sum((1, 2)), factor)
    rest = rest.sum(1) + _spread_out(frame, jnp.asarray(log_slopes))
    return Features(coarsest, jnp.concatenate(energies, 1)), rest


def squash(x: Array) -> tuple[Array, Array]:
    """`asinh`, and the log of its slope. This form takes one logarithm fewer than `jnp.arcsinh`."""
    root = jnp.hypot(x, 1)
    return jnp.where(x < 0, -1, 1) * jnp.log(jnp.where(x < 0, -x, x) + root), -jnp.log(root)


def _spread_out(frame: Frame, grid: Array) -> Array:
    """Share each coarsest pixel's term among the pixels under it."""
    side = 2**frame.levels
    fine = grid.repeat(side, -2).repeat(side, -1) / side**2
    return jnp.pad(
        fine, [(0, 0), *((0, n - m) for n, m in zip(frame.size, fine.shape[1:], strict=True))]
    )


def turned(frame: Frame, planes: Array, has_bands: bool = False) -> list[Array]:
    """`[N, (bands,) channels, h, w]` under each symmetry. Transposing swaps the first two bands."""
    swapped = np.arange(frame.levels * BANDS).reshape(-1, BANDS)[:, [1, 0, 2]].ravel()
    transposed = (planes[:, swapped] if has_bands else planes).mT
    return [
        (transposed if transpose else planes)[..., :: -1 if down else 1, :: -1 if across else 1]
        for transpose, down, across in frame.symmetries
    ]


def posed(frame: Frame, found: Features) -> Features:
    """Features `[N, poses, ...]` of the images brought back from each pose, with energy by cell."""

    def shifted(side: int, *planes: Array) -> Array:
        """Shifts, and sums over cells of this side, as products with a matrix for each axis."""
        rows, columns = (_shifts(n, frame.reach, side).astype(planes[0].dtype) for n in frame.grid)
        stacked = jnp.stack(planes, 1)
        moved = contract("ayh,nt...hw,bxw->ntab...yx", rows, stacked, columns)
        return lax.collapse(moved, 1, 4)

    coarsest, energy = turned(frame, found.coarsest), turned(frame, found.energy, has_bands=True)
    return Features(shifted(1, *coarsest), shifted(2, *energy))


def _shifts(length: int, reach: int, side: int) -> np.ndarray:
    cells = np.arange(length) // side == np.arange((length + side - 1) // side)[:, None]
    return np.stack([np.roll(cells, shift, 1) for shift in range(-reach, reach + 1)])


def details_in_cells(frame: Frame) -> np.ndarray:
    """`[levels * 3, 1, h / 2, w / 2]`: how many details each spread is for."""
    rows, columns = (_shifts(n, 0, 2)[0].sum(1) for n in frame.grid)
    each = np.repeat(4 ** np.arange(frame.levels)[::-1], BANDS)
    return each[:, None, None, None] * np.outer(rows, columns)[None, None]


class Form(NamedTuple):
    """Stacked models' terms as a linear function.

    Attributes:
        weights, constants: `[models, views, features]`, and with each term's probability.
        on_squares: `[models, channels, h, w]`, the weights on the coarsest pixels' squares.
    """

    weights: Array
    constants: Array
    on_squares: Array


def linear_form(stack: Views) -> Form:
    precision = jnp.exp(-2 * stack.log_spread)[:, None]
    counts = details_in_cells(stack.frame).astype(precision.dtype)[None, None]
    weights = [stack.means * precision, -0.5 * jnp.exp(-2 * stack.detail_log_spread)]
    constant = -(0.5 * stack.means**2 * precision + stack.log_spread[:, None]).sum((2, 3, 4))
    constant -= (counts * stack.detail_log_spread).sum((2, 3, 4, 5))
    in_use = lax.stop_gradient(stack.active)
    constant += jnp.log(in_use / in_use.sum(1, keepdims=True) / stack.frame.poses)
    return Form(
        jnp.concatenate([lax.collapse(x, 2) for x in weights], -1), constant, -0.5 * precision[:, 0]
    )


def scores(form: Form, found: Features) -> Array:
    """The log of each term, `[N, poses, models, views]`, less what no view affects."""
    flat = jnp.concatenate([lax.collapse(x, 2) for x in found], -1)
    squares = contract("npcyx,mcyx->npm", found.coarsest**2, form.on_squares)
    return (
        contract("npd,mvd->npmv", flat, form.weights)
        + form.constants[None, None]
        + squares[..., None]
    )


def terms(
    frame: Frame, found: Features, means: Array, log_spread: Array, detail_log_spread: Array
) -> tuple[Array, Array]:
    """One posed image under one view: the terms of `scores` by coarsest pixel, and by cell."""
    coarse = -0.5 * (found.coarsest - means) ** 2 * jnp.exp(-2 * log_spread) - log_spread
    counts = details_in_cells(frame).astype(means.dtype)
    fine = -0.5 * found.energy * jnp.exp(-2 * detail_log_spread) - counts * detail_log_spread
    return coarse.sum(0), fine.sum((0, 1))


def pixel_log_prob(views: Views, images: ArrayLike) -> Array:
    """A map `[..., H, W]` that adds up to `log_prob`, under the most probable view and pose."""
    return _pixel_log_prob(views, checked(views.frame, images))


@jax.jit
def _pixel_log_prob(views: Views, images: Array) -> Array:
    frame, form = views.frame, linear_form(jax.tree.map(lambda x: x[None], views))

    def one(planes: Array) -> Array:
        found, rest = analyse(frame, views.units, planes[None].astype(views.means.dtype))
        joint = scores(form, moved := posed(frame, found))[0, :, 0]
        pose, view = jnp.unravel_index(joint.argmax(), joint.shape)
        chosen = jax.tree.map(lambda x: x[0, pose], moved)
        coarse, fine = terms(
            frame, chosen, views.means[view], views.log_spread, views.detail_log_spread[view]
        )
        grid = coarse + _by_pixel(frame, fine) / 4
        grid += (jax.nn.logsumexp(joint) - grid.sum()) / grid.size
        return (rest + _spread_out(frame, _to_pose(frame, grid[None], pose, 1)))[0]

    maps = lax.map(one, as_planes(frame, images), batch_size=16)
    return maps.reshape(grid_shape(images.shape, frame.channels))


def _by_pixel(frame: Frame, cells: Array, factor: int = 1) -> Array:
    height, width = (factor * n for n in frame.grid)
    return cells.repeat(2 * factor, -2).repeat(2 * factor, -1)[..., :height, :width]


def _to_pose(frame: Frame, planes: Array, pose: Array, step: int) -> Array:
    """Undo `posed`, on `[..., h, w]` with `step` pixels to each coarsest one."""
    symmetry, shift = jnp.divmod(pose, len(frame.shifts))
    planes = jnp.roll(planes, step * jnp.array(frame.shifts)[shift], (-2, -1))

    def undo(transpose: bool, down: bool, across: bool) -> Array:
        flipped = planes[..., :: -1 if down else 1, :: -1 if across else 1]
        return flipped.mT if transpose else flipped

    return jnp.stack([undo(*choice) for choice in frame.symmetries])[symmetry]


def sample(key: Array, views: Views, count: int) -> Array:
    """Draw `[count, H, W(, C)]`, exactly."""
    images = _sample(jax.random.split(key, count), views)
    return images[:, 0] if views.frame.channels is None else jnp.moveaxis(images, 1, -1)


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None))
def _sample(key: Array, views: Views) -> Array:
    frame, units, dtype = views.frame, views.units, views.means.dtype
    keys = iter(jax.random.split(key, 4 + frame.levels))
    view = jax.random.choice(next(keys), len(views.active), p=views.active)
    noise = jax.random.normal(next(keys), views.log_spread.shape, dtype)
    coarsest, details = views.means[view] + jnp.exp(views.log_spread) * noise, []
    for level, log_spread in enumerate(jnp.split(views.detail_log_spread[view], frame.levels)):
        spread = jnp.exp(_by_pixel(frame, log_spread, 2 ** (frame.levels - 1 - level))).swapaxes(
            0, 1
        )
        squashed = spread * jax.random.normal(next(keys), spread.shape, dtype)
        details.append(jnp.sinh(squashed) * units.detail_unit[level, :, None, None, None])
    height, width = (n << frame.levels for n in frame.grid)
    pixels = pyramid.reconstruct(Pyramid(tuple(details), coarsest), (height, width))
    pixels = _to_pose(
        frame, pixels, jax.random.randint(next(keys), (), 0, frame.poses), 2**frame.levels
    )
    whole = jax.random.normal(next(keys), (len(pixels), *frame.size), dtype)
    whole = jnp.sinh(whole.at[:, :height, :width].set(pixels))
    return units.centre[:, None, None] + units.pixel_unit[:, None, None] * whole
