"""Samples of objects and of scenes, on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from hipjax.compose import attributes, bricks
from hipjax.compose.bricks import Brick
from hipjax.compose.hierarchy import Hierarchy
from hipjax.data.noise import generator

PARTICLES = 2**14
_ORIGIN = np.zeros(3, int)


class Pool(NamedTuple):
    """Equally weighted subtrees of one part, as they lie at the lattice's origin.

    Attributes:
        boxes: `[PARTICLES, 4]`.
        log_masses: each alternative's probability, with all perturbations' ratios.
        build: makes the bricks of the subtree with some number at some pose.
        children: for each alternative, the boxes `[slots, chosen, 4]` of those that chose it.
    """

    boxes: np.ndarray
    log_masses: np.ndarray
    build: Callable[[int, np.ndarray], Brick]
    children: list[np.ndarray]


def sample(key: Array, hierarchy: Hierarchy, part: str, count: int = 1) -> list[Brick]:
    """Subtrees of a part that is on at the pose (0, 0, 0).

    The backbone's are exact. Perturbations are applied by resampling many of those, child by child.
    """
    if part not in hierarchy.structure.parts:
        raise ValueError(f"part: expected one of {hierarchy.structure.parts}, got {part!r}")
    random = generator(key)
    pool = pools(random, hierarchy)[part]
    return [
        _shared([pool.build(n, _ORIGIN)])[0]
        for n in random.integers(PARTICLES, size=count).tolist()
    ]


def sample_scenes(
    key: Array, hierarchy: Hierarchy, shape: tuple[int, ...], count: int = 1
) -> list[list[Brick]]:
    """Interpretations of an image of `shape`, each as the bricks that came on by themselves."""
    random = generator(key)
    own, scenes = pools(random, hierarchy), [[] for _ in range(count)]  # type: ignore[var-annotated]
    for part in reversed(hierarchy.structure.parts):
        rate = np.exp(-np.logaddexp(0, -float(hierarchy.log_rates[part])))
        for level, (rows, columns) in bricks.field(hierarchy, shape).items():
            for scene, on in zip(scenes, random.binomial(rows * columns, rate, count), strict=True):
                for cell in random.choice(rows * columns, on, replace=False):
                    pose = np.array([level, *divmod(cell, columns)])
                    scene.append(own[part].build(int(random.integers(PARTICLES)), pose))
    return [_shared(scene) for scene in scenes]


def pools(random: np.random.Generator, hierarchy: Hierarchy) -> dict[str, Pool]:
    found: dict[str, Pool] = {}
    for part in hierarchy.structure.parts:
        if part in hierarchy.terminals:
            found[part] = _of_terminal(hierarchy, part)
        else:
            found[part] = pool_of(random, hierarchy, part, found)
    return found


def _of_terminal(hierarchy: Hierarchy, part: str) -> Pool:
    boxes = np.tile(bricks.box_of(hierarchy, part, _ORIGIN), (PARTICLES, 1))
    return Pool(boxes, np.zeros(1), lambda _, pose: bricks.at_pose(hierarchy, part, pose), [])


def pool_of(
    random: np.random.Generator, hierarchy: Hierarchy, part: str, below: dict[str, Pool]
) -> Pool:
    """A composition's pool, given those of its children."""
    structure, lattice = hierarchy.structure, hierarchy.structure.lattice
    own = structure.composition(part)
    assert own is not None

    def moved(beside: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return lattice.nearest(beside, beside[..., 0] + offsets[..., 0]) + offsets * [0, 1, 1]

    # Other levels' cells lie differently about each pose, so the particles start at many.
    origins = random.integers([1, 64, 64], size=(PARTICLES, 3))
    drawn, log_masses = [], np.array(hierarchy.log_choices(part), float)
    for number, children in enumerate(own.alternatives):
        # For each child so far: its number in its pool, its offset, its pose and its box.
        rows: list[list[np.ndarray]] = []
        for child in children:
            picks, offsets = (
                random.integers(PARTICLES, size=PARTICLES),
                np.zeros((PARTICLES, 3), int),
            )
            poses, box = origins, below[child.part].boxes[picks]
            if rows:
                low, high = structure.offsets(child)
                offsets = random.integers(low, high, (PARTICLES, 3), endpoint=True)
                poses = moved(rows[child.beside][2], offsets)
            box = box * lattice.scales(poses[:, :1])
            box[:, :2] += poses[:, 1:] * lattice.cell * lattice.scales(poses[:, :1])
            rows.append([picks, offsets, poses, box])
            boxes = [row[3] for row in rows]
            ratios = np.exp(attributes.log_ratio(own.perturbations, hierarchy.laws[part], boxes))
            log_masses[number] += np.log(np.mean(ratios))
            if np.ptp(ratios) > 0:
                kept = _resampled(random, ratios.astype(float))
                rows = [[x[kept] for x in row] for row in rows]
        drawn.append([np.stack(x) for x in zip(*rows, strict=True)])
    chosen = random.choice(
        len(drawn), PARTICLES, p=np.exp(log_masses - np.logaddexp.reduce(log_masses))
    )

    def build(index: int, pose: np.ndarray) -> Brick:
        made: list[Brick] = []
        picks, offsets = (x[:, index] for x in drawn[chosen[index]][:2])
        for child, pick, offset in zip(
            own.alternatives[int(chosen[index])], picks, offsets, strict=True
        ):
            at = moved(np.array(made[child.beside].pose), offset) if made else pose
            made.append(below[child.part].build(pick, at))
        return bricks.join(hierarchy, part, made, int(chosen[index]))

    boxes = [
        attributes.union(x[3]) - np.pad(x[2][0, :, 1:], [(0, 0), (0, 2)]) * lattice.cell
        for x in drawn
    ]
    wholes = np.stack(boxes)[chosen, np.arange(PARTICLES)]
    return Pool(wholes, log_masses, build, [x[3][:, chosen == n] for n, x in enumerate(drawn)])


def _resampled(random: np.random.Generator, weights: np.ndarray) -> np.ndarray:
    """Systematic resampling, which adds the least noise."""
    ends = np.cumsum(weights / weights.sum())[:-1]
    return ends.searchsorted((random.permutation(len(weights)) + random.random()) / len(weights))


def _shared(roots: list[Brick]) -> list[Brick]:
    """A brick has one state, however often it is chosen: the first that was drawn for it."""
    seen: dict[tuple, Brick] = {}

    def settled(brick: Brick) -> Brick:
        if brick.name not in seen:
            children = tuple(map(settled, brick.children))
            boxes = [np.array(x.box) for x in children]
            box = tuple(attributes.union(boxes).tolist()) if children else brick.box
            seen[brick.name] = brick._replace(children=children, box=box)
        return seen[brick.name]

    return [settled(root) for root in roots if root.name not in seen]
