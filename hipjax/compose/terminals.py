"""Terminals: template mixtures at the places of a lattice, and the search for their best ones.

A pose is the integers `(level, row, column)`. On level `l` a template's pixel spans `step ** l` of
the image's, and rows and columns count cells of the features.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax import chunks
from hipjax.compose.viewing import GRIDS, Atlas, Features, features_of, views
from hipjax.numerics import ceil_div, pad_to
from hipjax.templates import mixture
from hipjax.templates.mixture import Mixture

TILE, TILES_AT_ONCE = (16, 48), 8
"""The poses in a tile of a whole image, and the tiles in one call of the compiled search."""


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["mixture", "clutter", "offset"],
    meta_fields=["features", "box", "overlap", "labels"],
)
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
    offset: Any = 0.0
    features: Features = "pixels"
    box: tuple[float, float] | None = None
    overlap: float = 0.0
    labels: tuple[str, ...] = ("",)

    @property
    def cells(self) -> tuple[int, int]:
        height, width = (n // self.mixture.design.fine for n in self.mixture.filters.shape[-2:])
        return height, width // GRIDS[self.features].channels

    @property
    def extent(self) -> tuple[float, ...]:
        return self.box or tuple(n * GRIDS[self.features].cell for n in self.cells)


class Lattice(NamedTuple):
    """The pixels in a cell on level 0, and the ratio of each level's to the last's."""

    cell: int
    step: float

    def scales(self, levels: Any) -> Any:
        xp = jnp if isinstance(levels, Array) else np
        return self.step ** xp.asarray(levels, float)

    def places(self, poses: Any) -> Any:
        """`[..., 2]`, the centres of the poses' cells."""
        return (poses[..., 1:].astype(float) + 0.5) * self.cell * self.scales(poses[..., :1])

    def nearest(self, poses: Any, levels: Any) -> Any:
        """The poses on `levels` whose cells hold these poses' centres."""
        xp = jnp if isinstance(poses, Array) else np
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

    def counts(self, shape: tuple[int, ...], level: Any) -> Any:
        """The rows and columns of a level whose centres are inside an image."""
        return np.ceil(np.array(shape) / (self.cell * self.step**level) - 0.5).astype(int)


class Sightings(NamedTuple):
    """Poses `[N, 3]` of one terminal, with their log-ratios and their most probable labels.

    `rank` is the log-ratio, less a large number if a neighbouring pose is better.
    """

    rank: Array
    log_ratio: Array
    pose: Array
    label: Array


def windows_of(planes: Array, cells: tuple[int, int]) -> Array:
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


def peaks(scores: Array) -> Array:
    """`[h, w]` scores, lowered by a large number where one of the eight neighbours is higher."""
    around = lax.reduce_window(scores, -jnp.inf, lax.max, (3, 3), (1, 1), "SAME")
    return jnp.where(scores < around, scores - 1e3, scores)


def tile_views(
    terminal: Terminal, lattice: Lattice, atlas: Atlas, corners: Array, tile: tuple[int, int]
) -> Array:
    """What a terminal needs to see of tiles whose first poses are `corners`.

    A template of even size is centred half a cell before its pose.
    """
    cells = tuple(n + m - 1 for n, m in zip(tile, terminal.cells, strict=True))
    centres = _middles(
        corners, lattice, tuple(n / 2 - m // 2 for n, m in zip(cells, terminal.cells, strict=True))
    )
    return views(atlas, *centres, terminal.features, cells)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _middles(corners: Array, lattice: Lattice, middle: tuple[float, ...]) -> tuple[Array, Array]:
    scales = lattice.scales(corners[:, 0])
    cells = corners[:, 1:].astype(float) + jnp.array([middle])
    return cells * lattice.cell * scales[:, None], scales


@functools.partial(jax.jit, static_argnames=("lattice", "count"))
def sightings(
    terminal: Terminal, lattice: Lattice, seen: Array, corners: Array, shape: Array, count: int
) -> Sightings:
    """The best `count` in tiles, given their `tile_views` and the image's shape."""

    def one(tile: tuple[Array, Array]) -> Sightings:
        windows = windows_of(features_of(tile[0], terminal.features), terminal.cells)
        grid = windows.shape[1:]
        log_ratio, label = log_ratios(terminal, lax.collapse(windows, 1))
        poses = tile[1][None] + np.indices((1, *grid), np.int32).reshape(3, -1).T
        places = lattice.places(poses)
        inside = ((places >= 0) & (places < shape[None].astype(places.dtype))).all(-1)
        log_ratio = jnp.where(inside, log_ratio, -jnp.inf)
        return Sightings(peaks(log_ratio.reshape(grid)).ravel(), log_ratio, poses, label)

    terminal = jax.tree.map(lambda x: jnp.asarray(x, seen.dtype), terminal)
    found = lax.map(one, (seen, corners))
    return best(jax.tree.map(lambda x: lax.collapse(x, 0, 2), found), count)


def best(found: Any, count: int) -> Any:
    """The `count` rows of a record with the highest first field; `-inf` pads them."""
    rank = pad_to(found[0], (max(count, len(found[0])),), -jnp.inf)
    chosen = lax.top_k(rank, count)[1]

    def take(x: Array) -> Array:
        return x.at[chosen].get(
            mode="fill", fill_value=-jnp.inf if x.ndim == 1 and x.dtype.kind == "f" else 0
        )

    return jax.tree.map(take, found)


@jax.jit
def _merged(one: Sightings, other: Sightings) -> Sightings:
    return best(jax.tree.map(lambda *x: jnp.concatenate(x), one, other), len(one.rank))


def search(
    terminal: Terminal,
    lattice: Lattice,
    atlas: Atlas,
    shape: tuple[int, int],
    levels: range,
    count: int,
) -> Sightings:
    """The best `count` poses on these levels of a whole image."""
    corners = [
        (level, TILE[0] * row, TILE[1] * column)
        for level in levels
        for row, column in np.ndindex(*ceil_div(lattice.counts(shape, level), np.array(TILE)))
    ]
    outside = [(0, -TILE[0], 0)] * (-len(corners) % TILES_AT_ONCE)
    batches = np.array(corners + outside, np.int32).reshape(-1, TILES_AT_ONCE, 3)

    def add(found: Sightings, corners: Array) -> Sightings:
        seen = tile_views(terminal, lattice, atlas, corners, TILE)
        return _merged(found, sightings(terminal, lattice, seen, corners, np.array(shape), count))

    never, zeros = jnp.full(count, -jnp.inf, atlas.pixels.dtype), jnp.zeros((count, 3), jnp.int32)
    return chunks.loop(add, Sightings(never, never, zeros, zeros[:, 0]), batches)
