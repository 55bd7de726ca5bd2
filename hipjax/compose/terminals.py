"""Terminals: template mixtures at the places of a lattice, and the search for their best ones.

A pose is the integers `(level, row, column)`. On level `l` a template's pixel spans `step ** l` of
the image's, and rows and columns count cells of the features.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from hipjax._core.compiling import loop, program
from hipjax._core.numerics import array_module, pad_to
from hipjax._core.printing import concise
from hipjax.compose.mipmap import GRIDS, FeatureKind, Mipmap, features_of, views
from hipjax.data import buckets
from hipjax.templates import mixture
from hipjax.templates.mixture import Mixture

TILE, TILES_AT_ONCE = (16, 48), 8
"""The poses in a tile of a whole image, and the tiles in one call of the compiled search."""


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["mixture", "clutter", "offset"],
    meta_fields=["features", "box", "overlap", "labels"],
)
@concise
@dataclasses.dataclass(frozen=True)
class Terminal:
    """A part that is seen directly. Its log-ratio is `mixture`'s, less `clutter`'s, plus `offset`.

    Attributes:
        mixture, clutter: over patches of the features, `[rows, columns * channels]`. Their scales
            and angles count, but not their shifts, for which there is the lattice.
        features: "pixels" or "edges".
        box: the part's height and width in the template's pixels. By default, the template's.
        overlap: how much of the smaller box may lie in another terminal's, within one object.
        labels: names for equal runs of the templates, such as the characters that they show.
    """

    mixture: Mixture
    clutter: Mixture | None = None
    offset: ArrayLike = 0.0
    features: FeatureKind = "pixels"
    box: tuple[float, float] | None = None
    overlap: float = 0.0
    labels: tuple[str, ...] = ("",)

    @property
    def cells(self) -> tuple[int, ...]:
        height, width = (n // self.mixture.design.fine for n in self.mixture.filters.shape[-2:])
        return height, width // GRIDS[self.features].channels

    @property
    def extent(self) -> tuple[float, ...]:
        return self.box or tuple(n * GRIDS[self.features].cell for n in self.cells)


class Lattice(NamedTuple):
    """The pixels in a cell on level 0, and the ratio of each level's to the last's."""

    cell: int
    step: float

    def scales[Either: np.ndarray | Array](self, levels: Either) -> Either:
        return self.step ** array_module(levels).asarray(levels, float)

    def places(self, poses: PyTree) -> PyTree:
        """`[..., 2]`, the centres of the poses' cells."""
        return (poses[..., 1:].astype(float) + 0.5) * self.cell * self.scales(poses[..., :1])

    def nearest[Either: np.ndarray | Array](self, poses: Either, levels: Either) -> Either:
        """The poses on `levels` whose cells hold these poses' centres."""
        xp = array_module(poses)
        # The nudge keeps float32 and float64 alike where a centre is on the edge of a cell.
        ratio = self.scales(poses[..., 0] - levels)[..., None]
        cells = xp.floor((poses[..., 1:].astype(float) + 0.5) * ratio + 0.0037).astype(levels.dtype)
        return xp.concatenate(
            [xp.broadcast_to(levels[..., None], (*cells.shape[:-1], 1)), cells], -1
        )

    def levels(self, low: float, high: float) -> range:
        """Those whose scales are from `low` to `high`."""
        first, last = (math.log(x) / math.log(self.step) for x in (low, high))
        return range(math.ceil(first - 1e-6), math.floor(last + 1e-6) + 1)

    def counts(self, shape: tuple[int, ...], level: int) -> np.ndarray:
        """The rows and columns of a level whose centres are inside an image."""
        return np.ceil(np.array(shape) / (self.cell * self.step**level) - 0.5).astype(int)


class Candidates(NamedTuple):
    """Poses `[N, 3]` of one terminal, with their log-ratios and their most probable labels.

    `rank` is the log-ratio, less a large number if a neighbouring pose is better.
    """

    rank: Array
    log_ratio: Array
    pose: Array
    label: Array


def windows_of(planes: Array, cells: tuple[int, ...]) -> Array:
    """`[values, rows, columns]`: all patches of `[channels, H, W]`, in a template's order."""
    rows, columns = (n - m + 1 for n, m in zip(planes.shape[1:], cells, strict=True))
    strips = jnp.stack([planes[..., x : x + columns] for x in range(cells[1])])
    return lax.collapse(jnp.stack([strips[..., y : y + rows, :] for y in range(cells[0])]), 0, 3)


def log_ratios(terminal: Terminal, windows: Array) -> tuple[Array, Array]:
    """For `[values, N]`: the log-ratio, which is `-inf` where all is flat, and the best label."""
    frame = terminal.cells[0], len(windows) // terminal.cells[0]
    mixtures = [x for x in (terminal.mixture, terminal.clutter) if x is not None]
    laid = [mixture.posed(x.filters, x.poses.unshifted(), frame, x.design.fine) for x in mixtures]
    if len(laid) == 2 and np.array_equal(laid[0].covered, laid[1].covered):
        # One product serves both, which halves the traffic through the windows.
        both = laid[0]._replace(weights=jnp.concatenate([x.weights for x in laid], 1))
        parts = jnp.split(mixture.correlations(both, windows), [len(mixtures[0].filters)], 1)
    else:
        parts = [mixture.correlations(x, windows) for x in laid]
    terms = [
        mixture.weighted_terms(x, own).at(c)
        for x, own, c in zip(mixtures, laid, parts, strict=True)
    ]
    (shares, own), *clutter = (mixture.softmax(x) for x in terms)
    log_ratio = own + terminal.offset - sum(total for _, total in clutter)
    label = shares.sum(0).reshape(len(terminal.labels), -1, len(own)).sum(1).argmax(0)
    return jnp.where(abs(parts[0]).max((0, 1)) > 0, log_ratio, -jnp.inf), label.astype(jnp.int32)


def reads_holes(view: Array, features: FeatureKind, cells: tuple[int, ...]) -> Array:
    """For each patch of a view `[planes, h, w]`, whether it reads a missing pixel."""
    if len(view) == 1:
        return jnp.zeros((), bool)
    cell, _, margin = GRIDS[features]
    window, holes = tuple(cell * n + 2 * margin for n in cells), lax.stop_gradient(view[1])
    return lax.reduce_window(holes, 0.0, lax.max, window, (cell, cell), "VALID") > 1e-3


def peaks(scores: Array) -> Array:
    """`[h, w]` scores, lowered by a large number where one of the eight neighbours is higher."""
    around = lax.reduce_window(scores, -jnp.inf, lax.max, (3, 3), (1, 1), "SAME")
    return jnp.where(scores < around, scores - 1e3, scores)


def tile_views(
    terminal: Terminal, lattice: Lattice, mipmap: Mipmap, corners: Array, tile: tuple[int, ...]
) -> Array:
    """What a terminal needs to see of tiles whose first poses are `corners`.

    A template of even size is centred half a cell before its pose.
    """
    cells = tuple(n + m - 1 for n, m in zip(tile, terminal.cells, strict=True))
    centres = _middles(
        corners, lattice, tuple(n / 2 - m // 2 for n, m in zip(cells, terminal.cells, strict=True))
    )
    return views(mipmap, *centres, terminal.features, cells)


@program(1, 2)
def _middles(corners: Array, lattice: Lattice, middle: tuple[float, ...]) -> tuple[Array, Array]:
    scales = lattice.scales(corners[:, 0])
    cells = corners[:, 1:].astype(float) + jnp.array([middle])
    return cells * lattice.cell * scales[:, None], scales


@program(1, 5)
def candidates_in(
    terminal: Terminal, lattice: Lattice, seen: Array, corners: Array, shape: Array, count: int
) -> Candidates:
    """The best `count` in tiles, given their `tile_views` and the image's shape."""

    def one(tile: tuple[Array, Array]) -> Candidates:
        windows = windows_of(features_of(tile[0][0], terminal.features), terminal.cells)
        grid = windows.shape[1:]
        log_ratio, label = log_ratios(terminal, lax.collapse(windows, 1))
        poses = tile[1][None] + np.indices((1, *grid), np.int32).reshape(3, -1).T
        places = lattice.places(poses)
        inside = ((places >= 0) & (places < shape[None].astype(places.dtype))).all(-1)
        inside &= ~jnp.ravel(reads_holes(tile[0], terminal.features, terminal.cells))
        log_ratio = jnp.where(inside, log_ratio, -jnp.inf)
        return Candidates(peaks(log_ratio.reshape(grid)).ravel(), log_ratio, poses, label)

    terminal = jax.tree.map(lambda x: jnp.asarray(x, seen.dtype), terminal)
    found = lax.map(one, (seen, corners))
    return best(jax.tree.map(lambda x: lax.collapse(x, 0, 2), found), count)


def best(found: PyTree, count: int) -> PyTree:
    """The `count` rows of a record with the highest first field; `-inf` pads them."""
    rank = pad_to(found[0], (max(count, len(found[0])),), -jnp.inf)
    chosen = lax.top_k(rank, count)[1]

    def take(x: Array) -> Array:
        return x.at[chosen].get(
            mode="fill", fill_value=-jnp.inf if x.ndim == 1 and x.dtype.kind == "f" else 0
        )

    return jax.tree.map(take, found)


@program()
def _merged(one: Candidates, other: Candidates) -> Candidates:
    return best(jax.tree.map(lambda *x: jnp.concatenate(x), one, other), len(one.rank))


def search(
    terminal: Terminal,
    lattice: Lattice,
    mipmap: Mipmap,
    shape: tuple[int, ...],
    levels: range,
    count: int,
) -> Candidates:
    """The best `count` poses on these levels of a whole image."""
    corners = [
        (level, *corner)
        for level in levels
        for corner in buckets.corners(lattice.counts(shape, level), TILE)
    ]
    outside = [(0, -TILE[0], 0)] * (-len(corners) % TILES_AT_ONCE)
    batches = np.array(corners + outside, np.int32).reshape(-1, TILES_AT_ONCE, 3)

    def add(found: Candidates, corners: Array) -> Candidates:
        seen = tile_views(terminal, lattice, mipmap, corners, TILE)
        return _merged(
            found, candidates_in(terminal, lattice, seen, corners, np.array(shape), count)
        )

    never, zeros = jnp.full(count, -jnp.inf, mipmap.pixels.dtype), jnp.zeros((count, 3), jnp.int32)
    return loop(add, Candidates(never, never, zeros, zeros[:, 0]), batches)
