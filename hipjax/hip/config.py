"""The choices that fix a HIP model's structure."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax

from hipjax import lifting
from hipjax.hip.context import Context, neighbourhood

MAX_LEVELS = 10
MAX_LABELS = 1024
MAX_CHANNELS = 256
MAX_RADIUS = 8


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A HIP model's structure and prior. It is static: pass it through `jit` like any argument.

    Attributes:
        levels: pyramid levels. A tree of labels covers `2**levels` pixels each way.
        labels: hidden labels on each level; one count, or one for each level, finest first.
        channels: the images' channel count. By default it is taken from the training images.
        pyramid: a `Lifting`, or "haar", "gaussian", "cdf53" or "cdf97".
        radius: the context is a window of `2 * radius + 1` coarser pixels each way.
        context: maps that window, `[side, side, channels]` in standardised units, to regressors.
        prior: how many imaginary sites, distributed like the whole level, each label has seen.
            0 gives the paper's maximum likelihood.
        floor: the least spread of a detail, as a fraction of its RMS over the whole level.
    """

    levels: int = 5
    labels: int | Sequence[int] = 16
    channels: int | None = None
    pyramid: lifting.Lifting | str = "haar"
    radius: int = 1
    context: Context = neighbourhood
    prior: float = 4.0
    floor: float = 3e-3

    def __post_init__(self) -> None:
        levels = _whole("levels", self.levels, 1, MAX_LEVELS)
        counts = list(self.labels) if isinstance(self.labels, Sequence) else [self.labels] * levels
        if len(counts) != levels:
            raise ValueError(f"labels: expected one count or {levels} of them, got {len(counts)}")
        if not 0 <= self.prior < math.inf:
            raise ValueError(f"prior: expected a finite number, at least 0, got {self.prior}")
        if not 0 < self.floor < math.inf:
            raise ValueError(f"floor: expected a finite number above 0, got {self.floor}")
        counts = [_whole("labels", count, 1, MAX_LABELS) for count in counts]
        # One spelling of each choice, so that equal configs share their compilations.
        canonical = {
            "levels": levels,
            "labels": counts[0] if len(set(counts)) == 1 else tuple(counts),
            "channels": None
            if self.channels is None
            else _whole("channels", self.channels, 1, MAX_CHANNELS),
            "pyramid": lifting.resolve(self.pyramid),
            "radius": _whole("radius", self.radius, 0, MAX_RADIUS),
            "prior": float(self.prior),
            "floor": float(self.floor),
        }
        for name, value in canonical.items():
            object.__setattr__(self, name, value)

    @classmethod
    def paper(cls, levels: int = 5, labels: int | Sequence[int] = 16, **options: Any) -> "Config":
        """The paper's plain tree, on a Haar pyramid with a 3x3 context."""
        return cls(levels=levels, labels=labels, **options)

    @property
    def label_counts(self) -> tuple[int, ...]:
        return (self.labels,) * self.levels if isinstance(self.labels, int) else tuple(self.labels)


def _whole(name: str, value: Any, low: int, high: int) -> int:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name}: expected an integer from {low} to {high}, got {value!r}")
    return int(value)
