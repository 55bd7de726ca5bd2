"""Running a pure function `function(parameters, planes)` on checked images.

Under a JAX transformation it runs on the images as they are. Outside one, it runs on tiles of a
few fixed shapes, so that a new size compiles nothing.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import PyTree

from hipjax._core import chunks, devices, numerics, threads
from hipjax._core.compiling import is_traced, is_tracer, program
from hipjax._core.numerics import ceil_div, is_integer
from hipjax.data import buckets, noise, tiling
from hipjax.data.batch import Batch, Map, Planes, flatten, grid_of
from hipjax.data.buckets import Halo, Reach
from hipjax.data.inputs import Images, namespace, padded
from hipjax.data.tiling import Piece, Tiles

type Pure = Callable[[Any, Planes], PyTree]


def apply(
    function: Pure,
    parameters: PyTree,
    images: Images,
    reach: Reach,
    *,
    key: Array | None = None,
    mesh: Mesh | None = None,
    finish: Partial | None = None,
    as_numpy: bool = False,
    out: np.ndarray | None = None,
) -> Any:
    """The function's result, with the images' leading axes in place of its first.

    Args:
        function: gives arrays `[N, ...]` that add up over an image's tiles, and `Map`s. For a list
            of mixed sizes, each map comes as a list.
        parameters, images: what it is given.
        reach: how the images may be padded and cut.
        key: dequantises integer images first.
        mesh: the images are shared among this host's devices in it, or in the one that they lie on.
        finish: takes a result without maps, image by image, to the final one.
        as_numpy: leaves what the tiler has put together on the host.
        out: `[images, H, W]`, which the tiler fills with the result's one map.
    """
    devices.check_mesh(mesh)
    if out is None and _as_they_are((parameters, finish), images, reach, key):
        batch = _whole(images, key)
        mesh = mesh or devices.mesh_of(images.parts[0].images)
        found = _run(function, images.channels, mesh, parameters, Tiles(batch, None), finish)
        return jax.tree.map(functools.partial(_unpadded, images), found, is_leaf=_is_map)
    collectors: list[tiling.Collector] = []

    def run(batch: tuple[Tiles, list[Piece]]) -> tuple[PyTree, list[Piece]]:
        return _run(function, images.channels, mesh, parameters, batch[0], None), batch[1]

    for result, pieces in threads.each(run, batches(images, reach, key, mesh), mesh):
        leaves, structure = jax.tree.flatten(result, _is_map)
        collectors = collectors or [tiling.Collector(images, leaf, out) for leaf in leaves]
        for collector, leaf in zip(collectors, leaves, strict=True):
            collector.add(leaf, pieces)
    found = jax.tree.unflatten(structure, [collector.result() for collector in collectors])
    found = found if finish is None else _by_rows(finish, found, images.leading)
    return found if as_numpy else devices.replicated(mesh, found)


def total(
    function: Pure, parameters: PyTree, images: Images, reach: Reach, mesh: Mesh | None = None
) -> Any:
    """For a function that sums over images and their tiles: its sum over those of all hosts."""
    devices.check_mesh(mesh)
    if is_traced(parameters, images.parts):
        if mesh is not None and mesh.is_multi_process:
            raise ValueError("mesh: a sum over several hosts cannot be made under jit or vmap")
        return _sum(function, images.channels, mesh, parameters, Tiles(_whole(images, None), None))
    mesh = mesh or devices.mesh_of(images.parts[0].images)
    return add_up(
        function, parameters, tiles_of(images, reach, parameters, mesh), images.channels, mesh
    )


def add_up(
    function: Pure,
    parameters: PyTree,
    tiles: Iterable[Tiles],
    channels: int | None,
    mesh: Mesh | None,
) -> Any:
    """`total`, for images that have been cut."""
    of_batch = functools.partial(_sum, function, channels, mesh, parameters)
    own = numerics.total(threads.each(of_batch, tiles, mesh))
    return devices.over_hosts(mesh, devices.plain(mesh, own))


def tiles_of(
    images: Images, reach: Reach, parameters: PyTree, mesh: Mesh | None = None
) -> Iterator[Tiles]:
    """The batches that `total` adds up."""
    if _as_they_are(parameters, images, reach, None):
        return iter([Tiles(_whole(images, None), None)])
    return (tiles for tiles, _ in batches(images, reach, None, mesh))


def one_padded(images: Images, shape: Callable[[int, int], Sequence[int]]) -> Batch:
    """For work on whole images of one size: floats, padded with zeros to a bucket of that `shape`.

    Under a JAX transformation they keep their own.
    """
    pixels, _, missing, _ = _whole(images, None)
    grid = grid_of(Batch(pixels), images.channels)
    xp, target = namespace((pixels, missing)), grid[:-2] + tuple(shape(*grid[-2:]))
    missing = None if missing is None else xp.broadcast_to(missing, grid)
    if is_traced(pixels, missing):
        return Batch(pixels, missing=missing)
    return jax.tree.map(lambda x: padded(xp.asarray(x), target), Batch(pixels, missing=missing))


def batches(
    images: Images, reach: Reach, key: Array | None = None, mesh: Mesh | None = None
) -> Iterator[tuple[Tiles, list[Piece]]]:
    """`tiling.cut`, for each of this host's devices; with a `key`, integers are dequantised."""
    integers = [key is not None and is_integer(part.images) for part in images.parts]
    each, signatures = len(images) // len(images.parts), None
    for tiles, pieces in tiling.cut(images, reach, len(mesh.local_devices) if mesh else 1):
        if any(integers[piece.part] for piece in pieces):
            noisy, known = np.zeros((2, len(tiles.batch.images)), np.uint32)
            for part, some, slots, _, start, stop in pieces:
                noisy[slots] = integers[part]
                if any(start) or stop != images.shapes[part]:  # The noise depends on all of it.
                    if signatures is None:
                        signatures = np.ravel(apply(noise.signature, key, images, Halo(0)))
                    known[slots] = signatures[part * each :][some]
            tiles = _dequantised(images.channels, key, tiles, noisy, known)
        yield tiles, pieces


def _by_rows(function: Partial, items: PyTree, leading: tuple[int, ...]) -> PyTree:
    """A light function of each item, run on blocks of one length so that it compiles once."""
    xp, count, block = namespace(items), math.prod(leading), 256
    flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(leading) :]), items)
    chosen = (np.minimum(np.arange(block) + n, count - 1) for n in range(0, count, block))
    parts = [_light(function, jax.tree.map(lambda x, at=at: x[at], flat)) for at in chosen]
    return jax.tree.map(
        lambda *x: xp.concatenate(x)[:count].reshape(leading + x[0].shape[1:]), *parts
    )


def _as_they_are(parameters: PyTree, images: Images, reach: Reach, key: Array | None) -> bool:
    """Whether the images must be taken whole, or already are a bucket."""
    first = images.parts[0]
    if is_traced(parameters, images.parts, key) or not len(images):
        return True
    if len(images.parts) > 1:
        return False
    if isinstance(first.images, Array) and len(first.images.sharding.device_set) > 1:
        return True
    shapes, count = images.shapes, len(images)
    chosen = buckets.choose(shapes, [count], images.channels or 1, reach, first.sizes is not None)
    return list(chosen) == [(count, shapes[0], True)]


def _whole(images: Images, key: Array | None) -> Batch:
    """One batch of floats."""
    if key is not None and len({is_integer(part.images) for part in images.parts}) > 1:
        parts = [_whole(Images([part], images.channels, ()), key) for part in images.parts]
        return Images(parts, images.channels, images.leading).stacked()
    batch = images.stacked()
    is_noisy = key is not None and is_integer(batch.images)
    batch = batch._replace(images=batch.images.astype(tiling.float_type(batch.images), copy=False))
    if is_traced():  # XLA would work through a user's constant images while it compiles.
        batch = jax.tree.map(lambda x: x if is_tracer(x) else lax.optimization_barrier(x), batch)
    if not is_noisy:
        return batch
    return _dequantised(images.channels, key, Tiles(batch, None), np.uint32(1), np.uint32(0)).batch


@program(0, 1, 2)
def _run(
    function: Pure,
    channels: int | None,
    mesh: Mesh | None,
    parameters: PyTree,
    tiles: Tiles,
    finish: Partial | None,
) -> PyTree:
    def run(parameters: PyTree, tiles: Tiles, finish: Partial | None) -> PyTree:
        planes, leading = (
            flatten(tiles.batch, channels, tiles.window),
            grid_of(tiles.batch, channels)[:-2],
        )
        found = devices.split(mesh, chunks.folding_vmap(function))(parameters, planes)
        found = found if mesh is None else jax.tree.map(lambda x: x[: len(planes.pixels)], found)
        found = found if finish is None else finish(found)
        return jax.tree.map(lambda x: x.reshape(leading + x.shape[1:]), found)

    return devices.automatic(run, mesh)(parameters, tiles, finish)


@program(0, 1, 2)
def _sum(
    function: Pure, channels: int | None, mesh: Mesh | None, parameters: PyTree, tiles: Tiles
) -> PyTree:
    def run(parameters: PyTree, tiles: Tiles) -> PyTree:
        planes = flatten(tiles.batch, channels, tiles.window)
        if mesh is not None and planes.weights is None:  # So that padding has none.
            planes = planes._replace(weights=jnp.ones_like(planes.pixels[:, 0, 0, 0]))
        return devices.summed(mesh, functools.partial(chunks.any_sum, function))(parameters, planes)

    return devices.automatic(run, mesh)(parameters, tiles)


@program(0)
def _dequantised(
    channels: int | None, key: Array, tiles: Tiles, noisy: Array, known: Array
) -> Tiles:
    """For the images that are to be `noisy`, given their signatures where those are not zero."""
    planes = flatten(tiles.batch._replace(weights=None), channels, tiles.window)
    added = noise.uniform(key, planes, jnp.ravel(known))
    pixels = planes.pixels + jnp.where(jnp.reshape(noisy, (-1, 1, 1, 1)) > 0, added, 0)
    images = pixels.transpose(0, 2, 3, 1).reshape(tiles.batch.images.shape)
    return tiles._replace(batch=tiles.batch._replace(images=images))


@program()
def _light(function: Partial, items: PyTree) -> PyTree:
    return function(items)


def _unpadded(images: Images, leaf: Map | Array) -> Array | list[Array]:
    if not isinstance(leaf, Map):
        return leaf
    if len(set(images.shapes)) == 1:
        return leaf.values
    grids = ([slice(ceil_div(n, leaf.stride)) for n in shape] for shape in images.shapes)
    return [leaf.values[number, *grid] for number, grid in enumerate(grids)]


def _is_map(x: object) -> bool:
    return isinstance(x, Map)
