"""The bottom-up search: from the best sightings of terminals to the best trees of each part."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax.compose import attributes
from hipjax.compose.bricks import box_of, offset_of
from hipjax.compose.hierarchy import Child, Hierarchy
from hipjax.compose.terminals import Candidates, best


class Nodes(NamedTuple):
    """The bricks of trees, `[..., nodes]`, each before those below it.

    Attributes:
        part: its number in `structure.parts`; -1 in the rows that a smaller tree leaves empty.
        depth: 0 for the root.
        choice: a composition's alternative, or the number of a terminal's label.
        pose, box: `[..., nodes, 3]` and `[..., nodes, 4]`, as in `Brick`.
    """

    part: Array
    depth: Array
    choice: Array
    pose: Array
    box: Array


class Trees(NamedTuple):
    """Candidates for one part.

    Attributes:
        score: the log-probability of the subtree given that its root is on, with the data's ratio.
        apart: the log of the sum over the ways to explain its terminals without its root.
    """

    score: Array
    apart: Array
    nodes: Nodes


def objects(hierarchy: Hierarchy, seen: dict[str, Candidates], count: int, paths: int) -> Trees:
    """The best `count` trees of all objects, with their roots' rates in their scores."""
    structure, found = hierarchy.structure, dict[str, Trees]()
    for number, part in enumerate(structure.parts):
        if part in seen:
            _, score, pose, label = seen[part]
            box, zeros = box_of(hierarchy, part, pose), jnp.zeros_like(label)
            nodes = Nodes(zeros + number, zeros, label, pose, box.astype(score.dtype))
            found[part] = Trees(
                score, jnp.zeros_like(score), jax.tree.map(lambda x: x[:, None], nodes)
            )
        elif part not in hierarchy.terminals:
            found[part] = best(_stacked(_alternatives(hierarchy, part, found, paths)), count)
    rooted = [
        found[x]._replace(score=found[x].score + hierarchy.log_rates[x]) for x in structure.objects
    ]
    return best(_stacked(rooted), count)


def _alternatives(
    hierarchy: Hierarchy, part: str, found: dict[str, Trees], paths: int
) -> list[Trees]:
    own = hierarchy.structure.composition(part)
    assert own is not None

    def as_child(part: str) -> Trees:
        score, apart, nodes = found[part]
        either = jnp.logaddexp(apart, score + hierarchy.log_rates[part])
        # A chosen brick had no chance to be off, as it has in the empty interpretation.
        score += jax.nn.softplus(hierarchy.log_rates[part])
        return Trees(score, either, nodes._replace(depth=nodes.depth + 1))

    @functools.cache  # Alternatives that begin alike share the work.
    def joined(children: tuple[Child, ...]) -> tuple[Trees, list[int]]:
        new = as_child(children[-1].part)
        if len(children) == 1:
            return new, [0]
        old, roots = joined(children[:-1])
        longer = _extended(hierarchy, part, old, roots, children[-1], new, paths)
        return longer, [*roots, old.nodes.part.shape[1]]

    results = []
    for number, children in enumerate(own.alternatives):
        (score, apart, nodes), roots = joined(children)
        zeros = jnp.zeros_like(nodes.part[:, :1])
        box = attributes.union([nodes.box[:, None, n] for n in roots])
        index = hierarchy.structure.parts.index(part)
        root = Nodes(zeros + index, zeros, zeros + number, nodes.pose[:, :1], box)
        score += hierarchy.log_choices(part)[number]
        results.append(
            Trees(score, apart, jax.tree.map(lambda *x: jnp.concatenate(x, 1), root, nodes))
        )
    return results


def _extended(
    hierarchy: Hierarchy,
    part: str,
    old: Trees,
    roots: list[int],
    child: Child,
    new: Trees,
    paths: int,
) -> Trees:
    """For each candidate of the next child, the best `paths` ways to lead up to it.

    With one path this is Viterbi's recursion, which is exact if nothing looks back further than
    one child. Pairs are `[new, old]`.
    """
    structure, own = hierarchy.structure, dict(hierarchy.structure.compositions)[part]
    offsets = offset_of(
        hierarchy, new.nodes.pose[:, :1], old.nodes.pose[None, :, roots[child.beside]]
    )
    low, high = structure.offsets(child)[:, None, None]
    allowed = ((offsets >= low) & (offsets <= high)).all(-1) & ~clash(
        hierarchy, new.nodes, old.nodes
    )
    boxes = [*(old.nodes.box[None, :, n] for n in roots), new.nodes.box[:, :1]]
    pairs = old.score[None] + attributes.log_ratio(own.perturbations, hierarchy.laws[part], boxes)
    score, before = lax.top_k(jnp.where(allowed, pairs, -jnp.inf), min(paths, len(old.score)))
    old = jax.tree.map(lambda x: x[before.ravel()], old)
    new = jax.tree.map(lambda x: x.repeat(before.shape[1], 0), new)
    return Trees(
        score.ravel() + new.score - structure.log_poses(child),
        old.apart + new.apart,
        jax.tree.map(lambda *x: jnp.concatenate(x, 1), old.nodes, new.nodes),
    )


def clash(hierarchy: Hierarchy, some: Nodes, others: Nodes, most: float = 1.0) -> Array:
    """`[some, others]`: whether two trees' terminals overlap more than they may."""
    terminals = hierarchy.terminals
    leave = [
        min(terminals[x].overlap, most) if x in terminals else 2 for x in hierarchy.structure.parts
    ]
    table = jnp.array([*leave, 2], some.box.dtype)
    a, b = some.box.T[:, :, None, :, None], others.box.T[:, None, :, None, :]
    shared = [
        jnp.maximum(
            jnp.minimum(
                (a[n + 2] + b[n + 2]) / 2 - abs(a[n] - b[n]), jnp.minimum(a[n + 2], b[n + 2])
            ),
            0,
        )
        for n in range(2)
    ]
    allowed = jnp.maximum(table[some.part].T[:, None, :, None], table[others.part].T[None, :, None])
    limit = (allowed + 1e-4) * jnp.minimum(a[2] * a[3], b[2] * b[3])
    return lax.collapse(shared[0] * shared[1] > limit, 0, 2).any(0)


def _stacked(sets: list[Trees]) -> Trees:
    size = max(x.nodes.part.shape[1] for x in sets)

    def widened(x: Array) -> Array:
        widths = np.zeros((x.ndim, 2), int)
        widths[1, 1] = size - x.shape[1]
        return jnp.pad(x, widths, constant_values=-1)

    sets = [x._replace(nodes=jax.tree.map(widened, x.nodes)) for x in sets]
    return jax.tree.map(lambda *x: jnp.concatenate(x), *sets)
