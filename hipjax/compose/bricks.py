"""Interpretations as Python trees of bricks, and their probabilities. This runs on the host."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from hipjax._core.numerics import array_module
from hipjax.compose import attributes, terminals
from hipjax.compose.hierarchy import Hierarchy
from hipjax.compose.mipmap import as_grey, mipmap_of
from hipjax.data.inputs import Field, ImageLike


class Brick(NamedTuple):
    """A part that is on at a pose, with the alternative that it has chosen.

    Attributes:
        pose: level, row and column in the lattice.
        box: the row and column of its centre, its height and its width, in the image's pixels.
        label: of a terminal's most probable templates, if a parse found it.
    """

    part: str
    pose: tuple[int, int, int]
    box: tuple[float, float, float, float]
    alternative: int = 0
    children: tuple[Brick, ...] = ()
    label: str = ""

    @property
    def name(self) -> tuple[str, tuple[int, int, int]]:
        """Which brick it is, whatever its state."""
        return self.part, self.pose

    @property
    def state(self) -> tuple[int, tuple[Brick, ...]]:
        return self.alternative, self.children

    def walk(self) -> Iterator[Brick]:
        """Itself and all below it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def text(self) -> str:
        """The labels of all its terminals, in order."""
        return "".join(brick.label for brick in self.walk())


def box_of[Either: np.ndarray | Array](hierarchy: Hierarchy, part: str, poses: Either) -> Either:
    """A terminal's boxes `[..., 4]` at poses `[..., 3]`."""
    xp = array_module(poses)
    lattice, terminal = hierarchy.structure.lattice, hierarchy.terminals[part]
    own = [*(lattice.cell * (n % 2 - 1) / 2 for n in terminal.cells), *terminal.extent]
    places, scales = lattice.places(poses), lattice.scales(poses[..., :1])
    own = xp.broadcast_to(xp.asarray(own, places.dtype), (*places.shape[:-1], 4))
    return xp.concatenate([places, 0 * places], -1) + scales * own


def at_pose(hierarchy: Hierarchy, part: str, pose: Any, label: str = "") -> Brick:
    """The brick of a terminal at `(level, row, column)`."""
    box = box_of(hierarchy, part, np.array(pose))
    return Brick(part, tuple(map(int, pose)), tuple(box.tolist()), label=label)  # type: ignore[arg-type]


def place(hierarchy: Hierarchy, part: str, row: float, column: float, height: float) -> Brick:
    """The brick of a terminal that is nearest to having this centre and height."""
    if part not in hierarchy.terminals:
        raise ValueError(f"part: expected one of {list(hierarchy.terminals)}, got {part!r}")
    lattice = hierarchy.structure.lattice
    level = round(math.log(height / hierarchy.terminals[part].extent[0], lattice.step))
    origin = box_of(hierarchy, part, np.array([level, 0, 0]))[:2]
    cells = np.rint(((row, column) - origin) / (lattice.cell * lattice.step**level))
    return at_pose(hierarchy, part, (level, *cells))


def join(
    hierarchy: Hierarchy, part: str, children: Sequence[Brick], alternative: int | None = None
) -> Brick:
    """A composition's brick with these children; by default, as the first alternative that fits."""
    own, names = hierarchy.structure.composition(part), [child.part for child in children]
    sets = [[child.part for child in x] for x in own.alternatives] if own else []
    if names not in (sets if alternative is None else sets[alternative : alternative + 1]):
        raise ValueError(f"{part!r} has no alternative with the children {names}")
    box = attributes.union([np.array(child.box) for child in children])
    chosen = sets.index(names) if alternative is None else alternative
    return Brick(part, children[0].pose, tuple(box.tolist()), chosen, tuple(children))


def log_prior(
    hierarchy: Hierarchy, roots: Sequence[Brick], shape: tuple[int, ...] | None = None
) -> float:
    """The log-probability of the interpretation in which these bricks, and all below them, are on.

    Bricks come on by themselves within an image of `shape`. Without a shape, the result is the
    log-odds against the empty interpretation. It is normalised for the backbone, and with
    perturbations as far as `learn`'s samples are right and no child is shared.
    """
    on = {brick.name: brick for root in roots for brick in root.walk()}
    if any(on[x.name].state != x.state for root in roots for x in root.walk()):
        raise ValueError("roots: one brick is given twice, with different children")
    chosen = {child.name for brick in on.values() for child in brick.children}
    total = sum(_log_state(hierarchy, brick) for brick in on.values())
    counts = None if shape is None else field(hierarchy, shape)
    for part, (level, *cell) in on:
        log_rate = float(hierarchy.log_rates[part])
        inside = counts is None or all(
            0 <= x < n for x, n in zip(cell, counts.get(level, (0, 0)), strict=True)
        )
        if (part, (level, *cell)) in chosen:  # It had no chance to be off.
            total += np.logaddexp(0, log_rate) if inside else 0
        else:
            total += log_rate if inside else -math.inf
    if counts is not None:
        off = sum(np.logaddexp(0, float(x)) for x in hierarchy.log_rates.values())
        total -= off * sum(map(math.prod, counts.values()))
    return float(total)


def score(
    hierarchy: Hierarchy, image: ImageLike, roots: Sequence[Brick], *, missing: Field = None
) -> float:
    """The log posterior odds of an interpretation of a grey image against the empty one."""
    mipmap, lattice = mipmap_of(grey := as_grey(image, missing)), hierarchy.structure.lattice
    total = log_prior(hierarchy, roots)
    for part, pose in {x.name for root in roots for x in root.walk() if not x.children}:
        terminal, corner = hierarchy.terminals[part], np.array([pose], np.int32)
        seen = terminals.tile_views(terminal, lattice, mipmap, corner, (1, 1))  # type: ignore[arg-type]
        found = terminals.candidates_in(
            terminal, lattice, seen, corner, np.array(grey.shapes[0]), 1
        )
        total += float(found.log_ratio[0])
    return total


def field(
    hierarchy: Hierarchy, shape: tuple[int, ...], part: str | None = None
) -> dict[int, np.ndarray]:
    """The rows and columns on each level at which some terminal, or that one, fits in an image."""
    structure = hierarchy.structure
    own = hierarchy.terminals.values() if part is None else [hierarchy.terminals[part]]
    largest = max(min(np.divide(shape, terminal.extent)) for terminal in own)
    low, high = structure.scales[0], min(structure.scales[1], largest)
    return {n: structure.lattice.counts(shape, n) for n in structure.lattice.levels(low, high)}


def offset_of[Either: np.ndarray | Array](
    hierarchy: Hierarchy, pose: Either, beside: Either
) -> Either:
    """The levels, rows and columns by which poses `[..., 3]` are moved from others."""
    xp = array_module(pose)
    cells = pose[..., 1:] - hierarchy.structure.lattice.nearest(beside, pose[..., 0])[..., 1:]
    return xp.concatenate([pose[..., :1] - beside[..., :1], cells], -1)


def _log_state(hierarchy: Hierarchy, brick: Brick) -> float:
    """Of its alternative and its children's poses given that it is on, with its perturbations."""
    structure = hierarchy.structure
    if (own := structure.composition(brick.part)) is None:
        return 0.0
    total = float(hierarchy.log_choices(brick.part)[brick.alternative])
    poses, boxes = (
        [np.array(x.pose) for x in brick.children],
        [np.array(x.box) for x in brick.children],
    )
    for slot, child in list(enumerate(own.alternatives[brick.alternative]))[1:]:
        offset = offset_of(hierarchy, poses[slot], poses[:slot][child.beside])
        low, high = structure.offsets(child)
        if (offset < low).any() or (offset > high).any():
            return -math.inf
        laws = hierarchy.laws[brick.part]
        total += float(attributes.log_ratio(own.perturbations, laws, boxes[: slot + 1]))
        total -= structure.log_poses(child)
    return total
