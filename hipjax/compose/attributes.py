"""Attributes of a composition: numbers that describe how its children's boxes lie.

A box is `(row, column, height, width)` with its centre first. A composition's box holds all its
terminals, so an attribute depends on the children's whole subtrees.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hipjax import conditional
from hipjax._core.numerics import array_module, divide
from hipjax.conditional import Histogram

BINS = 48
_CHILDREN = {"down": 2, "across": 2, "size": 2, "alignment": 3, "spacing": 3}


@dataclasses.dataclass(frozen=True)
class Perturbation:
    """An attribute that is to get a law of its own, unlike the one that the backbone gives it.

    Attributes:
        kind: of two children, "down" and "across" are the second's offset in heights of the first,
            and "size" is the log of their ratio. Of three, "alignment" is how far the third lies
            off the line from the first to the second, and "spacing" how far along it, in that
            line's length.
        children: their numbers. By default, every run of consecutive ones, with one law for all.
    """

    kind: Literal["down", "across", "size", "alignment", "spacing"]
    children: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.kind not in _CHILDREN:
            raise ValueError(f"kind: expected one of {list(_CHILDREN)}, got {self.kind!r}")
        if self.children is not None:
            object.__setattr__(self, "children", given := tuple(self.children))
            if not len(set(given)) == len(given) == _CHILDREN[self.kind] or min(given) < 0:
                raise ValueError(
                    f"children: {self.kind!r} takes {_CHILDREN[self.kind]} numbers, got {given}"
                )

    def ending_at(self, slot: int) -> tuple[int, ...] | None:
        """The children that it reads, if this is the last of them."""
        children = self.children or tuple(range(slot + 1 - _CHILDREN[self.kind], slot + 1))
        return children if min(children) >= 0 and max(children) == slot else None


class Laws(NamedTuple):
    """An attribute's law in objects, and without this perturbation. They share their bins."""

    composed: Histogram
    null: Histogram


def neutral() -> Laws:
    law = Histogram(jnp.zeros(()), jnp.ones(()), jnp.full(BINS, 1 / BINS))
    return Laws(law, law)


@functools.partial(jax.jit, static_argnums=0)
def attribute(kind: str, *boxes: Array) -> Array:
    """For boxes `[..., 4]` that broadcast."""
    first, second = boxes[:2]
    down, across = (second[..., axis] - first[..., axis] for axis in range(2))
    if kind == "size":
        return 0.5 * (jnp.log(second[..., 2:]).sum(-1) - jnp.log(first[..., 2:]).sum(-1))
    if len(boxes) == 2:
        return (down if kind == "down" else across) / first[..., 2]
    y, x = (boxes[2][..., axis] - first[..., axis] for axis in range(2))
    product = y * across - x * down if kind == "alignment" else y * down + x * across
    return divide(product, down**2 + across**2)


@functools.partial(jax.jit, static_argnums=0)
def log_ratio(
    perturbations: tuple[Perturbation, ...], laws: Sequence[Laws], boxes: Sequence[Array]
) -> Any:
    """The sum over the attributes that the last of these children completes."""
    return sum(
        conditional.log_ratio(attribute(own.kind, *(boxes[n] for n in children)), *pair)
        for own, pair in zip(perturbations, laws, strict=True)
        if (children := own.ending_at(len(boxes) - 1))
    )


def union(boxes: Any) -> Any:
    """The box that holds boxes `[..., 4]`."""
    xp = array_module(boxes[0])
    low = functools.reduce(xp.minimum, (box[..., :2] - box[..., 2:] / 2 for box in boxes))
    high = functools.reduce(xp.maximum, (box[..., :2] + box[..., 2:] / 2 for box in boxes))
    return xp.concatenate([(low + high) / 2, high - low], -1)
