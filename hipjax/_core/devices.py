"""Work over the devices and hosts of a mesh. With None for a mesh, all this does nothing.

A host splits each of its own batches among its own devices, so hosts need not agree on how many
batches there are or on their shapes. They meet only in `over_hosts`.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec
from jaxtyping import PyTree


def check_mesh(mesh: Mesh | None) -> None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh: expected what jax.make_mesh returns, got {type(mesh).__name__}")
    if mesh is not None and not mesh.local_devices:
        raise ValueError("mesh: it has none of this host's devices")


def hosts(mesh: Mesh | None) -> tuple[int, int]:
    """This host's number among those of the mesh, and how many there are."""
    if mesh is None:
        return 0, 1
    processes = sorted({device.process_index for device in mesh.devices.flat})
    return processes.index(jax.process_index()), len(processes)


def automatic[Function: Callable[..., Any]](
    function: Function, mesh: Mesh | None = None
) -> Function:
    """Let `function` treat arrays as unsharded, though they or `mesh` have explicit axes.

    The compiler then places the work, and the results are whole on every device.
    """

    @functools.wraps(function)
    def run(*arguments: PyTree, **keywords: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten((arguments, keywords))
        arrays = {n: x for n, x in enumerate(leaves) if isinstance(x, jax.Array)}
        meshes = [jax.typeof(x).sharding.mesh for x in arrays.values()]
        meshes = [own for own in meshes if own.explicit_axes]
        if not (meshes := [_local(mesh).abstract_mesh] if mesh else meshes):
            return function(*arguments, **keywords)

        def of_arrays(arrays: dict[int, jax.Array]) -> PyTree:
            given = jax.tree.unflatten(structure, [arrays.get(n, x) for n, x in enumerate(leaves)])
            return function(*given[0], **given[1])

        with jax.sharding.use_abstract_mesh(meshes[0]):
            if axes := meshes[0].explicit_axes:
                return jax.sharding.auto_axes(of_arrays, axes=axes, out_sharding=Spec())(arrays)
            return of_arrays(arrays)

    return cast(Function, run)


def mesh_of(x: object) -> Mesh | None:
    """The mesh of this host's devices over which an array already lies, if there are several."""
    mesh = getattr(getattr(x, "sharding", None), "mesh", None)
    return mesh if isinstance(mesh, Mesh) and mesh.size > 1 and not mesh.is_multi_process else None


def replicated[Tree](mesh: Mesh | None, tree: Tree) -> Tree:
    """On the default device, or whole on each of this host's devices in the mesh."""
    return jax.device_put(tree, mesh and NamedSharding(_local(mesh), Spec()))


def split[Function: Callable[..., Any]](mesh: Mesh | None, function: Function) -> Function:
    """Within `automatic`: `function(shared, items)` on each local device's share of the items.

    Their first axis is padded with zeros to go round, and the results are joined on theirs.
    """
    if mesh is None:
        return function
    own = _local(mesh)
    own, items = own.update(axis_types=(AxisType.Auto,) * len(own.shape)), Spec(own.axis_names)
    mapped = jax.shard_map(
        function, mesh=own, in_specs=(Spec(), items), out_specs=items, check_vma=False
    )

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, -len(x) % own.size)] + [(0, 0)] * (x.ndim - 1))

    return cast(Function, lambda shared, data: mapped(shared, jax.tree.map(padded, data)))


def summed[Function: Callable[..., Any]](mesh: Mesh | None, function: Function) -> Function:
    """`split` for a function that sums over the items."""
    by_device = split(mesh, lambda *x: jax.tree.map(lambda total: total[None], function(*x)))
    return function if mesh is None else cast(Function, lambda *x: _first_sums(by_device(*x)))


def _first_sums[Tree](stacked: Tree) -> Tree:
    return jax.tree.map(lambda x: x.any(0) if x.dtype == bool else x.sum(0, x.dtype), stacked)


def plain[Tree](mesh: Mesh | None, tree: Tree) -> Tree:
    """Concrete arrays as ones that are tied to no mesh."""
    return tree if mesh is None else jax.device_put(jax.device_get(tree))


def over_hosts[Tree](mesh: Mesh | None, tree: Tree) -> Tree:
    """The sum of all hosts' trees, on each of them, by one all-reduce. All must call this."""
    if mesh is None or not mesh.is_multi_process:
        return tree
    leaders = {device.process_index: device for device in mesh.devices.flat}
    across = Mesh(np.array([leaders[n] for n in sorted(leaders)]), ("hosts",))
    sharding = NamedSharding(across, Spec("hosts"))
    stacked = jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)[None]), tree
    )
    with jax.set_mesh(across):
        return jax.device_get(_all_reduced(stacked))


def from_all_hosts(mesh: Mesh | None, own: np.ndarray) -> np.ndarray:
    """Each host's array of 64-bit numbers, stacked. They travel as pairs of 32-bit words."""
    host, count = hosts(mesh)
    table = np.zeros((count, *own.shape), own.dtype)
    table[host] = own
    return np.array(over_hosts(mesh, table.view(np.uint32))).view(own.dtype)


@jax.jit
def _all_reduced[Tree](stacked: Tree) -> Tree:
    return jax.lax.with_sharding_constraint(_first_sums(stacked), Spec())


def _local(mesh: Mesh) -> Mesh:
    if not mesh.is_multi_process:
        return mesh
    return Mesh(np.array(mesh.local_devices), ("local",), axis_types=(AxisType.Auto,))
