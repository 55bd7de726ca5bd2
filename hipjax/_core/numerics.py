"""Small numerical habits that the whole package shares."""

import functools
import math
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from hipjax._core import loops


def contract(subscripts: str, *operands: Array | np.ndarray) -> Array:
    """`einsum` at full precision; GPUs and TPUs otherwise round to TF32 or bfloat16."""
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.HIGHEST)


def mean(x: Array) -> Array:
    """Over a short first axis, 0 if it is empty. On a CPU a product is faster than a reduction."""
    return contract("ji,i...->j...", jnp.full((1, len(x)), 1 / max(len(x), 1), x.dtype), x)[0]


def indicator(mask: Array, dtype: np.dtype) -> Array:
    """Ones and zeros to multiply by. On a CPU, a long loop that reads booleans stays scalar."""
    return lax.optimization_barrier(mask.astype(dtype))


def divide(numerator: Array, denominator: Array) -> Array:
    """A quotient that is zero, with a finite gradient, where the denominator is not positive."""
    positive = denominator > 0
    return jnp.where(positive, numerator / jnp.where(positive, denominator, 1), 0)


def root(x: Array) -> Array:
    """A square root whose gradient is zero, and not infinite, at zero."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


@jax.custom_jvp
def exp(x: Array) -> Array:
    """`jnp.exp` of numbers below 88. On a CPU it is faster, and as exact as `x` itself is."""
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    return lax.platform_dependent(x, cpu=_exp_by_bits, default=jnp.exp)


exp.defjvps(lambda tangent, result, _: tangent * result)


def _exp_by_bits(x: Array) -> Array:
    """The nearest power of two, written into a float's exponent, times a Pade approximant."""
    power = jnp.maximum(x * math.log2(math.e), -127)
    # Adding 1.5 * 2**23 rounds, and leaves the integer in the low bits. 127 is the exponent's bias.
    bits = lax.bitcast_convert_type(power + (1.5 * 2**23 + 127), jnp.int32)
    rest = (power - (bits - 0x4B40007F).astype(x.dtype)) * math.log(2)
    even, odd = 1 + rest * rest * (1 / 10), rest * (1 / 2 + rest * rest * (1 / 120))
    # Ending on a division stops XLA from copying all this into each use of the result.
    return lax.bitcast_convert_type(bits << 23, x.dtype) * (even + odd) / (even - odd)


def pad_to(x: Array, shape: tuple[int, ...], value: float = 0) -> Array:
    """Lengthen the last axes of `x` to `shape`."""
    target = (*x.shape[: x.ndim - len(shape)], *shape)
    widths = [(0, new - old) for new, old in zip(target, x.shape, strict=True)]
    return x if target == x.shape else jnp.pad(x, widths, constant_values=value)


def repeat_to(x: Array, length: int, axis: int) -> Array:
    """Repeat each entry of an axis equally often, to reach `length`."""
    return jnp.repeat(x, length // x.shape[axis], axis)


def ceil_div[Whole: int | np.ndarray | Array](a: Whole, b: Any) -> Whole:
    return (a + b - 1) // b


def array_module(x: object) -> ModuleType:
    return jnp if isinstance(x, Array) else np


def is_integer(x: Array | np.ndarray) -> bool:
    return x.dtype.kind in "biu"


def to_float(x: ArrayLike) -> Array:
    """Integers become JAX's default float, and floats at least float32."""
    if is_integer(x := jnp.asarray(x)):
        return x.astype(float)
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def power_of_four(n: int) -> int:
    """The least that is at least `n`."""
    return 4 ** ceil_div((n - 1).bit_length(), 2)


def power_of_two(least: int) -> int:
    return 1 << max(int(least) - 1, 0).bit_length()


def widened[Tree](tree: Tree, like: np.dtype) -> Tree:
    """Each float leaf in the wider of its own precision and another."""
    return jax.tree.map(lambda x: x.astype(np.promote_types(x.dtype, like)), tree)


def cast_like[Tree](tree: Tree, like: Tree) -> Tree:
    """A step must keep the precision of its parameters, or it cannot be scanned."""
    return jax.tree.map(lambda x, old: x.astype(old.dtype), tree, like)


def all_finite(tree: PyTree) -> Array:
    return jnp.concatenate([jnp.isfinite(x).ravel() for x in jax.tree.leaves(tree)]).all()


def select[Tree](condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def nms(scores: Array, excludes: Callable[[Array], Array], count: int) -> tuple[Array, Array]:
    """Take the best of flat `scores`, drop all that it `excludes`, and go on, `count` times.

    This is non-maximum suppression. Returns the indices, and their scores, which are `-inf` once
    nothing is left.
    """

    def take(state: tuple[Array, ...]) -> tuple[Array, ...]:
        left, chosen, taken = state
        index = left.argmax().astype(chosen.dtype)
        return jnp.where(excludes(index), -jnp.inf, left), chosen.at[taken].set(index), taken + 1

    def goes_on(state: tuple[Array, ...]) -> Array:
        return (state[2] < count) & (state[0] > -jnp.inf).any()

    start: tuple[Array, ...] = lax.stop_gradient(scores), jnp.zeros(count, jnp.int32), jnp.int32(0)
    _, chosen, taken = loops.while_loop(goes_on, take, start)
    return chosen, jnp.where(jnp.arange(count, dtype=taken.dtype) < taken, scores[chosen], -jnp.inf)


@jax.jit
def add[Tree](a: Tree, b: Tree) -> Tree:
    return jax.tree.map(jnp.add, a, b)


def total[Tree](trees: Iterable[Tree]) -> Tree:
    """Sum pytrees pairwise, so that rounding error and memory grow with the log of their count."""
    partial_sums: list[Tree] = []
    for count, tree in enumerate(trees, 1):
        while count % 2 == 0:
            tree, count = add(partial_sums.pop(), tree), count // 2
        partial_sums.append(tree)
    return functools.reduce(add, reversed(partial_sums))
