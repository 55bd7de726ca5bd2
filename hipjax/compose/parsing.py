"""Parsing an image into objects."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hipjax._core.compiling import each, program
from hipjax._core.devices import automatic
from hipjax._core.numerics import ceil_div, nms
from hipjax.compose import bricks, joining, terminals
from hipjax.compose.bricks import Brick
from hipjax.compose.hierarchy import Focus, Hierarchy
from hipjax.compose.joining import Nodes, Trees
from hipjax.compose.mipmap import Mipmap, as_grey, mipmap_of
from hipjax.compose.terminals import Candidates, Lattice
from hipjax.data.inputs import Field, ImageLike
from hipjax.data.shapes import check_counts, check_type

SHARED = 0.25
"""Terminals of two objects may overlap by no more than this, whatever they may within one."""


class Parse(NamedTuple):
    """Objects, most probable first. Each field has `count` as its first axis.

    Attributes:
        found: false in the rows beyond the last object.
        log_odds: the log posterior odds of the object against its parts occurring apart, or not at
            all; `-inf` beyond the last.
        score: the same against the empty interpretation, as `compose.score` gives it.
        nodes: its tree. `compose.objects` turns these into `Brick`s.
    """

    found: Array
    log_odds: Array
    score: Array
    nodes: Nodes


@automatic
def parse(
    hierarchy: Hierarchy,
    image: ImageLike,
    *,
    count: int = 16,
    threshold: ArrayLike = 0.0,
    candidates: int = 96,
    paths: int = 2,
    windows: int = 32,
    missing: Field = None,
) -> Parse:
    """Find the objects in a grey image `[H, W]`. This runs under `jit` and `vmap`.

    Args:
        hierarchy, image: what to look for, and where.
        count: the most objects to return.
        threshold: the least `log_odds` of an object.
        candidates: how many of each part are kept, in the image or in each window.
        paths: how many ways to lead up to each candidate for a child are kept. With enough of both,
            the search is exhaustive.
        windows: if the hierarchy has a `Focus`, how many places it picks. Each gives one object.
        missing: booleans `[H, W]`. No terminal is placed where it would read such a pixel.
    """
    check_type("hierarchy", hierarchy, Hierarchy, "Hierarchy")
    check_counts(count=count, candidates=candidates, paths=paths, windows=windows)
    grey, structure = as_grey(image, missing), hierarchy.structure
    mipmap, shape = mipmap_of(grey), grey.shapes[0]
    hierarchy = _in_type(mipmap.pixels.dtype, hierarchy)
    if structure.focus is not None:
        trees = _focused(hierarchy, structure.focus, mipmap, shape, candidates, paths, windows)
    else:
        seen = {
            part: terminals.search(
                own,
                structure.lattice,
                mipmap,
                shape,
                _levels(hierarchy, shape, part),
                candidates,
            )
            for part, own in hierarchy.terminals.items()
        }
        trees = _objects(hierarchy, seen, candidates, paths)
    return _consistent(hierarchy, trees, threshold, count)


def objects(hierarchy: Hierarchy, found: Parse) -> list[Brick]:
    """The trees of one parse, most probable first."""
    if np.ndim(found.found) != 1:
        raise ValueError("expected the parse of one image. Index a batch with jax.tree.map.")

    def built(rows: list[tuple]) -> Brick:
        number, depth, choice, pose, _ = rows.pop(0)
        if (part := hierarchy.structure.parts[number]) in hierarchy.terminals:
            return bricks.at_pose(hierarchy, part, pose, hierarchy.terminals[part].labels[choice])
        children = []
        while rows and rows[0][1] > depth:
            children.append(built(rows))
        return bricks.join(hierarchy, part, children, int(choice))

    nodes = jax.device_get(found.nodes)
    trees = (zip(*(x[n] for x in nodes), strict=True) for n in np.flatnonzero(found.found))
    return [built([row for row in rows if row[0] >= 0]) for rows in trees]


_objects = program(2, 3)(joining.objects)


def _in_type(dtype: np.dtype, hierarchy: Hierarchy) -> Hierarchy:
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), hierarchy)


def _levels(hierarchy: Hierarchy, shape: tuple[int, ...], part: str) -> range:
    levels = list(bricks.field(hierarchy, shape, part))
    return range(levels[0], levels[-1] + 1) if levels else range(0)


def _focused(
    hierarchy: Hierarchy,
    focus: Focus,
    mipmap: Mipmap,
    shape: tuple[int, ...],
    candidates: int,
    paths: int,
    windows: int,
) -> Trees:
    """The best tree near each of the coarse terminal's best poses."""
    structure, lattice = hierarchy.structure, hierarchy.structure.lattice
    coarse, levels = hierarchy.terminals[focus.terminal], _levels(hierarchy, shape, focus.terminal)
    peaks = terminals.search(coarse, lattice, mipmap, shape, levels[:: focus.skip], 8 * windows)
    tile = tuple(2 * ceil_div(int(n), lattice.cell) + 1 for n in focus.reach)
    corners, real = _windows(hierarchy, lattice, peaks, tile, windows)
    wanted = {x.part for _, own in structure.compositions for one in own.alternatives for x in one}
    parts = {k: v for k, v in hierarchy.terminals.items() if k in wanted or k in structure.objects}

    def one(corners: Array) -> Trees:
        seen = {
            k: terminals.tile_views(v, lattice, mipmap, corners, tile) for k, v in parts.items()
        }
        return _in_window(hierarchy, seen, corners, np.array(shape), candidates, paths)

    trees = each(one, corners)
    return trees._replace(score=jnp.where(real, trees.score, -jnp.inf))


@program(1, 3, 4)
def _windows(
    hierarchy: Hierarchy, lattice: Lattice, peaks: Candidates, tile: tuple[int, ...], count: int
) -> tuple[Array, Array]:
    """The corners `[count, levels, 3]` of tiles around distinct peaks, and which of them exist."""
    focus: Any = hierarchy.structure.focus
    box = bricks.box_of(hierarchy, focus.terminal, peaks.pose)
    near = (abs(box[:, None, :2] - box[None, :, :2]) < 0.3 * box[:, None, 2:]).all(-1)
    near &= abs(peaks.pose[:, :1] - peaks.pose[None, :, 0]) <= focus.skip
    chosen, ranks = nms(peaks.rank, near.__getitem__, count)
    pose = peaks.pose[chosen, None]
    levels = pose[..., 0] + np.array([lattice.levels(*focus.size)], np.int32)
    half = np.array([[[0, tile[0] // 2, tile[1] // 2]]], np.int32)
    return lattice.nearest(pose, levels) - half, ranks > -jnp.inf


@program(4, 5)
def _in_window(
    hierarchy: Hierarchy,
    seen: dict[str, Array],
    corners: Array,
    shape: Array,
    count: int,
    paths: int,
) -> Trees:
    lattice = hierarchy.structure.lattice
    found = {
        part: terminals.candidates_in(hierarchy.terminals[part], lattice, x, corners, shape, count)
        for part, x in seen.items()
    }
    return jax.tree.map(lambda x: x[0], joining.objects(hierarchy, found, count, paths))


@program(3)
def _consistent(hierarchy: Hierarchy, trees: Trees, threshold: Array, count: int) -> Parse:
    """Take the best tree that passes, drop all that share its pixels, and go on."""
    odds = jnp.where(trees.score > -jnp.inf, trees.score - trees.apart, -jnp.inf)
    clashes = joining.clash(hierarchy, trees.nodes, trees.nodes, SHARED)
    passing = jnp.where(odds > threshold, trees.score, -jnp.inf)
    chosen, scores = nms(passing, clashes.__getitem__, count)
    found = scores > -jnp.inf
    order = jnp.argsort(jnp.where(found, -odds[chosen], jnp.inf))
    chosen, found = chosen[order], found[order]
    nodes = jax.tree.map(lambda x: x[chosen], trees.nodes)
    nodes = nodes._replace(part=jnp.where(found[:, None], nodes.part, -1))
    odds, score = (jnp.where(found, x[chosen], -jnp.inf) for x in (odds, trees.score))
    return Parse(found, odds, score, nodes)
