"""Declaring a hierarchy of parts."""

import dataclasses
import graphlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hipjax._core.printing import concise
from hipjax.compose import attributes
from hipjax.compose.attributes import Laws, Perturbation
from hipjax.compose.mipmap import GRIDS
from hipjax.compose.terminals import Lattice, Terminal
from hipjax.templates.mixture import Mixture, check_mixture

RATE = 1e-4
MOST_NODES = 256


class Child(NamedTuple):
    """A part, and the poses among which the backbone chooses for it, all equally probable.

    Attributes:
        part: its name.
        down, across: the least and the most offset, in pixels at its own scale.
        size: the least and the most ratio of scales.
        beside: the earlier child from which all three are measured; by default, the one before.
    """

    part: str
    down: tuple[float, float] = (0, 0)
    across: tuple[float, float] = (0, 0)
    size: tuple[float, float] = (1, 1)
    beside: int = -1


@dataclasses.dataclass(frozen=True)
class Composition:
    """A part that is made of one of several sequences of children. Its pose is its first child's.

    A child may be just a name, as suits the first.
    """

    alternatives: Sequence[Sequence[Any]]
    perturbations: Sequence[Perturbation] = ()

    def __post_init__(self) -> None:
        def child(x: Any) -> Child:
            part, down, across, size, beside = Child(x) if isinstance(x, str) else x
            return Child._make([part, *map(tuple, (down, across, size)), beside])

        sets = self.alternatives
        if not sets or any(isinstance(x, str | Child) or not len(x) for x in sets):
            raise ValueError(
                f"alternatives: expected lists of children, like [['a', ...]], got {sets}"
            )
        object.__setattr__(self, "alternatives", tuple(tuple(map(child, x)) for x in sets))
        object.__setattr__(self, "perturbations", tuple(self.perturbations))


class Focus(NamedTuple):
    """The coarse stage of a search: parts are sought only near the best poses of one terminal.

    Attributes:
        terminal: its name. It need not be a child of anything.
        size: the least and the most scale of the parts, over the terminal's.
        reach: how far down and across from its centre theirs may be, in their pixels.
        skip: it is tried on every `skip`-th level.
    """

    terminal: str
    size: tuple[float, float]
    reach: tuple[float, float]
    skip: int = 2


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Structure:
    """What is static about a hierarchy. `parts` has children before parents."""

    parts: tuple[str, ...]
    compositions: tuple[tuple[str, Composition], ...]
    objects: tuple[str, ...]
    lattice: Lattice
    scales: tuple[float, float]
    focus: Focus | None

    def composition(self, part: str) -> Composition | None:
        return dict(self.compositions).get(part)

    def offsets(self, child: Child) -> np.ndarray:
        """`[2, 3]`: the least and the most levels, rows and columns that a child is moved by."""
        levels, cell = self.lattice.levels(*child.size), self.lattice.cell
        cells = [
            (math.ceil(low / cell), math.floor(high / cell))
            for low, high in (child.down, child.across)
        ]
        return np.array([(levels.start, levels.stop - 1), *cells], np.int32).T

    def log_poses(self, child: Child) -> float:
        return float(np.log(np.diff(self.offsets(child), axis=0) + 1).sum())


@concise
class Hierarchy(NamedTuple):
    """A prior over interpretations, with its terminals' data models. It is a pytree.

    Attributes:
        structure: static.
        terminals: by name.
        log_rates: for each part, the log-odds that a brick which nothing has chosen is on.
        choices: for each composition, the probabilities of its alternatives.
        laws: for each composition, those of its perturbations.
        log_masses: for each composition's alternatives, what the perturbations make of their
            probability of one. It is divided out.
    """

    structure: Structure
    terminals: dict[str, Terminal]
    log_rates: dict[str, Array]
    choices: dict[str, Array]
    laws: dict[str, tuple[Laws, ...]]
    log_masses: dict[str, Array]

    def log_choices(self, part: str) -> Array:
        return jnp.log(self.choices[part]) - self.log_masses[part]


def declare(
    parts: Mapping[str, Mixture | Terminal | Composition],
    *,
    rates: Mapping[str, float] | None = None,
    scales: tuple[float, float] = (1, math.inf),
    step: float = 2**0.25,
    focus: Focus | None = None,
) -> Hierarchy:
    """A hierarchy whose perturbations do nothing yet; `learn` gives them their laws.

    Args:
        parts: by name. Those that no composition uses are the objects that `parse` reports.
        rates: the probability that a part is on by itself at any one pose; by default 1e-4.
        scales: the least and the most pixels of an image that a template's pixel may span.
        step: the ratio of neighbouring scales.
        focus: a coarse first stage. Without one, every terminal is tried everywhere.
    """
    parts = dict(sorted(parts.items()))  # As JAX keeps a dict.
    compositions = {name: x for name, x in parts.items() if isinstance(x, Composition)}
    terminals = {name: _terminal(name, x) for name, x in parts.items() if name not in compositions}
    children = {name: set[str]() for name in parts} | {
        name: {child.part for own in x.alternatives for child in own}
        for name, x in compositions.items()
    }
    for user, names in (children | {"rates": set(rates or ())}).items():
        if unknown := sorted(names - set(parts)):
            raise ValueError(f"{user!r} names the unknown part {unknown[0]!r}")
    try:
        order = tuple(
            graphlib.TopologicalSorter({k: sorted(v) for k, v in children.items()}).static_order()
        )
    except graphlib.CycleError as error:
        raise ValueError(f"the parts form a cycle: {' in '.join(error.args[1])}") from None
    if len(kinds := {x.features for x in terminals.values()}) != 1:
        raise ValueError(
            f"parts: expected terminals with one kind of features, got {sorted(kinds)}"
        )
    if not (1.01 <= step <= 4 and 1 / 8 <= scales[0] <= scales[1]):
        raise ValueError(f"expected a step of 1.01 to 4 and scales from 1/8, got {step}, {scales}")
    if focus is not None and focus.terminal not in terminals:
        raise ValueError(f"focus: {focus.terminal!r} is not a terminal")
    used = set().union(*children.values(), [focus.terminal] if focus and len(parts) > 1 else [])
    structure = Structure(
        order,
        tuple(compositions.items()),
        tuple(name for name in parts if name not in used),
        Lattice(GRIDS[kinds.pop()].cell, float(step)),
        (scales[0], scales[1]),
        focus and Focus(focus.terminal, tuple(focus.size), tuple(focus.reach), focus.skip),  # type: ignore[arg-type]
    )
    _check(structure)
    rates = dict.fromkeys(parts, RATE) | dict(rates or {})
    if wrong := [name for name, rate in rates.items() if not 0 < rate < 1]:
        raise ValueError(f"rates: expected one between 0 and 1 for {wrong[0]!r}")
    return Hierarchy(
        structure,
        terminals,
        {name: jnp.asarray(np.log(rate / (1 - rate))) for name, rate in rates.items()},
        {k: jnp.ones(n := len(x.alternatives)) / n for k, x in compositions.items()},
        {k: tuple(attributes.neutral() for _ in x.perturbations) for k, x in compositions.items()},
        {k: jnp.zeros(len(x.alternatives)) for k, x in compositions.items()},
    )


def backbone(hierarchy: Hierarchy) -> Hierarchy:
    """The Markov backbone: the same hierarchy with no attribute perturbed."""
    laws = {k: tuple(Laws(x.null, x.null) for x in own) for k, own in hierarchy.laws.items()}
    return hierarchy._replace(
        laws=laws, log_masses=jax.tree.map(jnp.zeros_like, hierarchy.log_masses)
    )


def _terminal(name: str, part: object) -> Terminal:
    part = Terminal(part) if isinstance(part, Mixture) else part
    if not isinstance(part, Terminal):
        raise TypeError(
            f"{name!r}: expected a Mixture, Terminal or Composition, got {type(part).__name__}"
        )
    check_mixture(part.mixture)
    if part.mixture.design.coarse != 1 or len(part.mixture.filters) % len(part.labels):
        raise ValueError(f"{name!r}: expected coarse=1, and equally many templates for each label")
    return dataclasses.replace(
        part, offset=jnp.asarray(part.offset, float), labels=tuple(part.labels)
    )


def _check(structure: Structure) -> None:
    nodes: dict[str, int] = {}
    for name in structure.parts:
        own = structure.composition(name)
        sets = own.alternatives if own else [()]
        nodes[name] = 1 + max(sum(nodes[child.part] for child in x) for x in sets)
        if nodes[name] > MOST_NODES:
            raise ValueError(
                f"{name!r} has up to {nodes[name]} parts, and the limit is {MOST_NODES}"
            )
        for row, slot, child in ((x, n, child) for x in sets for n, child in enumerate(x) if n):
            if not -slot <= child.beside < slot:
                raise ValueError(f"{name!r}: child {slot} must be beside an earlier one")
            if min(child.size) <= 0 or (np.diff(structure.offsets(child), axis=0) < 0).any():
                raise ValueError(f"{name!r}: no pose of the lattice is in the ranges of {child}")
            if child.part == row[:slot][child.beside].part and not structure.offsets(child).any():
                raise ValueError(
                    f"{name!r}: child {slot} would be the very brick that it is beside. "
                    "Give it an offset, as in Child(part, across=(10, 20))."
                )
        for x in own.perturbations if own else ():
            if not any(map(x.ending_at, range(max(map(len, sets))))):
                raise ValueError(f"{name!r} has too few children for {x}")
    if structure.focus and not structure.lattice.levels(*structure.focus.size):
        raise ValueError(f"focus: no scale of the lattice is in {structure.focus.size}")
