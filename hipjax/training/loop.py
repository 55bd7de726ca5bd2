"""The one training loop."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from hipjax.status import Info, Status

State = TypeVar("State")

QUIET_SECONDS = 8
"""Work shorter than this, which covers compiling, shows no progress bar."""


class History(NamedTuple):
    """The record of a fit.

    Attributes:
        objective: `[steps]`, penalised log-likelihood in nats per value, at the start of each step.
        status: why it ended. `Status.IMPROVING` means that it ran out of steps.
        starved: booleans, true for each label that explained less than one site in the last step.
    """

    objective: np.ndarray
    status: Status
    starved: np.ndarray


def train(
    step: Callable[[State, float], tuple[State, Info]],
    state: State,
    steps: int,
    *,
    history: History | None = None,
    progress: bool = True,
    callback: Callable[[State, History], object] | None = None,
) -> tuple[State, History]:
    """Repeat `state, info = step(state, previous objective)` until it stops improving.

    If the objective falls, the state from before the fall is returned. A `history` is continued.
    """
    if operator.index(steps) < 0:
        raise ValueError(f"steps: expected at least 0, got {steps}")
    history = history or History(np.zeros(0, np.float32), Status.IMPROVING, np.zeros(0, bool))
    best = state
    with progress_bar(range(steps), progress, unit="step") as bar:
        for _ in bar:
            if history.status != Status.IMPROVING:
                break
            previous = float(history.objective[-1]) if len(history.objective) else -math.inf
            updated, info = step(state, previous)
            objective, status, starved = jax.device_get(info)
            history = History(np.append(history.objective, objective), Status(int(status)), starved)
            if history.status == Status.NOT_FINITE:
                raise FloatingPointError(
                    f"step {len(history.objective)} of training met NaN or infinity. Check that "
                    "some pixels count (see weights, sizes and missing), that no-data values such "
                    "as 1e30 are marked as missing, and that a starting model is finite and in "
                    "the images' units."
                )
            best, state = (best, best) if history.status == Status.FELL else (state, updated)
            bar.set_postfix(objective=f"{objective:.4f}", refresh=False)
            if callback is not None:
                callback(state, history)
    return state, history


def progress_bar(items: Iterable[Any], shown: bool, **options: Any) -> tqdm:
    return tqdm(items, delay=QUIET_SECONDS, disable=not shown, **options)
