"""The choices that fix a HIP model's structure."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import jax

from hipjax.hip.context import NEIGHBOURS, Context, neighbourhood
from hipjax.pyramid import BANDS, lifting

_RANGES = {
    "levels": (1, 10),
    "labels": (1, 1024),
    "components": (0, 1024),
    "scales": (1, 8),
    "channels": (1, 256),
    "radius": (0, 8),
    "neighbours": (0, len(NEIGHBOURS)),
    "gates": (1, 1024),
    "coarsest_neighbours": (0, len(NEIGHBOURS)),
    "atoms": (0, 256),
}

# A Gaussian's parameters grow with the square of the channels, so more channels get fewer.
_BY_CHANNELS: dict[float, dict[str, Any]] = {
    1: {"labels": 4, "components": 12, "neighbours": 6, "scales": 1},
    4: {"labels": 4, "components": 8, "neighbours": 4, "scales": 1},
    math.inf: {"labels": 4, "components": 4, "neighbours": 2, "scales": 4},
}

USUAL_LEVELS = 5

WAVES = 6
"""How many features tell a site its position along each axis."""

BLOCK = 4
"""The sites along one side of a block. On the finest level they span a JPEG file's eight pixels."""

WITHOUT_EXTRAS: dict[str, Any] = {
    "position": False,
    "blocks": False,
    "gated_means": False,
    "bounded": False,
    "coarsest_neighbours": 0,
    "atoms": 0,
}
"""What the paper's model leaves out, as does any model whose file does not name these fields."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A HIP model's structure and prior. It is static: pass it through `jit` like any argument.

    `labels`, `components`, `scales` and `neighbours` left at None suit the number of
    channels. `levels`, `position`, `blocks` and `atoms` left at None are chosen by `fit` from the
    images; `init` takes five levels and none of the others.

    Attributes:
        levels: pyramid levels. A tree of labels covers `2**levels` pixels each way.
        labels: hidden labels on each level; one count, or one for each level, finest first.
        components: Gaussians on each level, of which each label is a mixture. With 0, each
            label is one Gaussian.
        scales: each Gaussian is a mixture of this many copies at different stds.
        grow: "mdl" or "aic" lets the data choose how many of the Gaussians each level uses.
            With None, all are used. "auto" is "mdl" without gates and None with them.
        channels: the images' channel count. By default it is taken from the training images.
        pyramid: a `Lifting`, or "haar", "gaussian", "cdf53" or "cdf97".
        radius: the context is a window of `2 * radius + 1` coarser pixels each way.
        context: maps that window, `[side, side, channels]` in standardised units, to regressors.
        neighbours: how many earlier sites of the same level add their details to the context.
        gates: hidden widths of the network by which the context adjusts transitions, mixture
            weights and stds; None for no gates. "auto" is `(48, 32)`, or with position `(64, 48)`.
        gated_means: whether that network also moves the means.
        position: whether a site's place in the image is part of its context, for aligned objects.
        blocks: whether a site's place in its block of 4 x 4 sites is part of its context, for
            images that were once JPEG files. `position` excludes it.
        bounded: whether contexts are clipped to the range seen in training, so that samples cannot
            run away.
        coarsest_neighbours: on how many earlier pixels each one of the coarsest image depends.
        atoms: how many values of a channel, such as a black background's or a mask's levels, a
            warp of the pixel values may spread out. `fit` finds them in integer images.
        prior: how many imaginary sites, distributed like the whole level, each Gaussian has seen.
            0 gives the paper's maximum likelihood.
        floor: the least std of a detail, as a fraction of its RMS over the whole level.
    """

    levels: int | None = None
    labels: int | Sequence[int] | None = None
    components: int | None = None
    scales: int | None = None
    grow: Literal["auto", "mdl", "aic"] | None = "auto"
    channels: int | None = None
    pyramid: lifting.Lifting | str = "haar"
    radius: int = 1
    context: Context = neighbourhood
    neighbours: int | None = None
    gates: tuple[int, ...] | Literal["auto"] | None = "auto"
    gated_means: bool = True
    position: bool | None = None
    blocks: bool | None = None
    bounded: bool = True
    coarsest_neighbours: int = 10
    atoms: int | None = None
    prior: float = 4.0
    floor: float = 3e-3

    def __post_init__(self) -> None:
        # One spelling of each choice, so that equal configs share their compilations.
        canonical: dict[str, Any] = {
            name: _whole(name, getattr(self, name))
            for name in _RANGES
            if name in ("radius", "coarsest_neighbours") or not _is_open(name, getattr(self, name))
        }
        if isinstance(labels := canonical.get("labels"), tuple):
            canonical.setdefault("levels", _whole("levels", len(labels)))
            if len(labels) != canonical["levels"]:
                raise ValueError(f"labels: expected one count or {self.levels}, got {len(labels)}")
            canonical["labels"] = labels[0] if len(set(labels)) == 1 else labels
        if self.grow not in ("auto", "mdl", "aic", None):
            raise ValueError(f"grow: expected 'auto', 'mdl', 'aic' or None, got {self.grow!r}")
        for name in ("gated_means", "position", "blocks", "bounded"):
            if getattr(self, name) not in (False, True, *[None] * (name in ("position", "blocks"))):
                raise ValueError(f"{name}: expected True or False, got {getattr(self, name)!r}")
        if self.position and self.blocks:
            raise ValueError(f"blocks: expected False or None with position, got {self.blocks}")
        if not 0 <= self.prior < math.inf:
            raise ValueError(f"prior: expected a finite number, at least 0, got {self.prior}")
        if not 0 < self.floor < math.inf:
            raise ValueError(f"floor: expected a finite number above 0, got {self.floor}")
        canonical |= {"prior": float(self.prior), "floor": float(self.floor)}
        canonical["pyramid"] = lifting.resolve(self.pyramid)
        for name, value in canonical.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        names = {wavelet: name for name, wavelet in lifting.BUILT_IN.items()}
        shown = {name: repr(value) for name, value in vars(self).items()}
        shown["pyramid"] = repr(names.get(lifting.resolve(self.pyramid), self.pyramid))
        shown["context"] = getattr(self.context, "__name__", shown["context"])
        return f"Config({', '.join(f'{name}={value}' for name, value in shown.items())})"

    @classmethod
    def paper(cls, levels: int = 5, labels: int | Sequence[int] = 16, **options: Any) -> Config:
        """The paper's plain tree, on a Haar pyramid with a 3x3 context."""
        plain: dict[str, Any] = {
            "components": 0,
            "scales": 1,
            "neighbours": 0,
            "gates": None,
            "grow": None,
        }
        return cls(levels=levels, labels=labels, **(plain | WITHOUT_EXTRAS | options))

    def resolved(self, channels: int | None) -> Config:
        """The config of a model for these images, with nothing left to choose."""
        suited = next(row for most, row in _BY_CHANNELS.items() if (channels or 1) <= most)
        suited = suited | {"levels": USUAL_LEVELS, "position": False, "blocks": False, "atoms": 0}
        unset = {name: value for name, value in suited.items() if getattr(self, name) is None}
        if self.grow == "auto":
            unset["grow"] = "mdl" if self.gates is None else None
        if self.gates == "auto":  # Where an object lies is much to learn.
            unset["gates"] = (64, 48) if self.position else (48, 32)
        return dataclasses.replace(self, channels=channels, **unset)

    @property
    def depth(self) -> int:
        """The number of levels, also where that has been left open."""
        return self.levels or USUAL_LEVELS

    @property
    def widths(self) -> tuple[int, ...]:
        """Those of the gates' hidden layers."""
        gates: Any = self.resolved(self.channels).gates
        return gates or ()

    @property
    def waves(self) -> int:
        """How many values at the start of any context give the position in the image."""
        return 2 * WAVES if self.position else 0

    @property
    def positional(self) -> int:
        """How many at the start of a site's give its place, in the image or in a block."""
        return 2 * (BLOCK - 1) if self.blocks else self.waves

    @property
    def label_counts(self) -> tuple[int, ...]:
        """The most labels that each level can use."""
        labels: Any = self.resolved(self.channels).labels
        return (labels,) * self.depth if isinstance(labels, int) else labels

    @property
    def groups(self) -> int:
        """How many runs of a site's details are gated, and so have moments, of their own.

        Colour gains much from gating each detail. With many channels that would make EM too dear.
        """
        channels = self.channels or 1
        return BANDS * (channels if self.gates is not None and channels <= 4 else 1)

    @property
    def gaussian_counts(self) -> tuple[int, ...]:
        """The most Gaussians that each level can use."""
        components = self.resolved(self.channels).components
        return (components,) * self.depth if components else self.label_counts


def _is_open(name: str, value: Any) -> bool:
    return value is None or (name == "gates" and isinstance(value, str) and value == "auto")


def _whole(name: str, value: Any) -> Any:
    def one(x: Any) -> int:
        low, high = _RANGES[name]
        if not isinstance(x, numbers.Integral) or not low <= int(x) <= high:
            raise ValueError(f"{name}: expected an integer from {low} to {high}, got {x!r}")
        return int(x)

    if name == "gates" and not (isinstance(value, Sequence) and len(value) <= 8):
        raise ValueError(
            f"gates: expected up to 8 hidden widths such as (48, 32), or None, got {value!r}"
        )
    is_many = name in ("labels", "gates") and isinstance(value, Sequence)
    return tuple(map(one, value)) if is_many else one(value)
