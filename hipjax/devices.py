"""Work over the devices and hosts of a mesh. With None for a mesh, all this does nothing.

A host splits each of its own batches among its own devices, so hosts need not agree on how many
batches there are or on their shapes. They meet only in `over_hosts`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from hipjax.numerics import on_host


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


def within(mesh: Mesh | None, function: Callable[..., Any], apart: bool = False) -> Any:
    """For use under `jit`, around code that calls `split`: it may treat arrays as unsharded.

    The results are whole on every local device, or with `apart` stay split on their first axis.
    """
    if mesh is None:
        return function
    own = _local(mesh)

    def run(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(own.abstract_mesh):
            if not own.explicit_axes:
                return function(*arguments)
            spec = Spec(own.explicit_axes) if apart else Spec()
            return jax.sharding.auto_axes(function, out_sharding=spec)(*arguments)

    return run


def split(mesh: Mesh | None, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`function(shared, items)` on each local device's share of the items' first axis.

    The items are padded with zeros to go round, and the results are joined on their first axis.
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

    return lambda shared, data: mapped(shared, jax.tree.map(padded, data))


def sums(mesh: Mesh | None, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`split` for a function that sums over the items: one sum for each device, stacked."""
    return split(mesh, lambda *x: jax.tree.map(lambda total: total[None], function(*x)))


def summed(mesh: Mesh | None, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`sums`, added up at once."""
    return function if mesh is None else lambda *x: _first_sums(sums(mesh, function)(*x))


def _first_sums(stacked: Any) -> Any:
    return jax.tree.map(lambda x: x.any(0) if x.dtype == bool else x.sum(0, x.dtype), stacked)


def over_devices(mesh: Mesh | None, stacked: Any) -> Any:
    """Add up what `sums` gave."""
    return plain(mesh, _added(mesh, stacked))


@functools.partial(jax.jit, static_argnums=0)
def _added(mesh: Mesh | None, stacked: Any) -> Any:
    return within(mesh, _first_sums)(stacked)


def plain(mesh: Mesh | None, tree: Any) -> Any:
    """Arrays that are tied to no mesh, unless they are being traced."""
    if mesh is None or on_host(jax.tree.leaves(tree)[0]) is None:
        return tree
    return jax.tree.map(jnp.asarray, jax.device_get(tree))


def over_hosts(mesh: Mesh | None, tree: Any) -> Any:
    """The sum of all hosts' trees, on each of them, by one all-reduce. All must call this."""
    if mesh is None or not mesh.is_multi_process:
        return tree
    if on_host(jax.tree.leaves(tree)[0]) is None:
        raise ValueError("mesh: a sum over several hosts cannot be made under jit or vmap")
    leaders = {device.process_index: device for device in mesh.devices.flat}
    across = Mesh(np.array([leaders[n] for n in sorted(leaders)]), ("hosts",))
    sharding = NamedSharding(across, Spec("hosts"))
    stacked = jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)[None]), tree
    )
    with jax.set_mesh(across):
        return jax.device_get(_all_reduced(stacked))


@jax.jit
def _all_reduced(stacked: Any) -> Any:
    return jax.lax.with_sharding_constraint(_first_sums(stacked), Spec())


def _local(mesh: Mesh) -> Mesh:
    if not mesh.is_multi_process:
        return mesh
    return Mesh(np.array(mesh.local_devices), ("local",), axis_types=(AxisType.Auto,))
