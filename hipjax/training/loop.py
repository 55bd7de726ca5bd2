"""The one training loop."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np

from hipjax.progress import progress_bar
from hipjax.status import Info, Status

USUAL_STEPS = 50
"""How long a phase with no limit of its own may go on, if the caller sets none either."""


class History(NamedTuple):
    """The record of a fit.

    Attributes:
        objective: `[steps]`, penalised log-likelihood in nats per value. It never falls within a
            phase of plain EM; in the other phases it is measured on samples of the data.
        phase: `[steps]`, the name of the phase that each step belongs to.
        status: why the fit ended. `Status.IMPROVING` means that it ran out of steps.
        starved: true for each Gaussian that explained less than one site when last counted.
        plan: the names of all the phases.
        afresh: whether the fit began from no model.
        position: the number of the phase and of the step in it that would come next.
        memory: what that phase has to remember, such as an optimiser's state.
    """

    objective: np.ndarray = np.zeros(0, np.float32)
    phase: np.ndarray = np.zeros(0, str)
    status: Status = Status.IMPROVING
    starved: np.ndarray = np.zeros(0, bool)
    plan: tuple[str, ...] = ()
    afresh: bool = False
    position: tuple[int, int] = (0, 0)
    memory: Any = None


class Turn(NamedTuple):
    """What a step is told: its number in the phase, and the last step's objective and memory."""

    number: int
    previous: float
    memory: Any


class Phase(Protocol):
    """A stretch of training, which ends after `steps` or with any status but `IMPROVING`."""

    name: ClassVar[str]

    @property
    def steps(self) -> int | None: ...

    def step(self, state: Any, data: Any, turn: Turn) -> tuple[Any, Info, Any]:
        """The next state, a report, and arrays to remember.

        A phase that can report `FELL` remembers the state that it was given, to go back to.
        """


def train(
    phases: Sequence[Phase],
    state: Any,
    data: Any,
    steps: int | None,
    *,
    history: History | None = None,
    progress: bool = True,
    callback: Callable[[Any, History], object] | None = None,
) -> tuple[Any, History]:
    """Go through the phases, for at most `steps` steps in all, continuing any `history`.

    If the objective falls, the phase ends with the state from before the fall.
    """
    history, plan = history or History(), tuple(phase.name for phase in phases)
    if history.plan not in ((), plan):
        raise ValueError(
            f"history: it is of the phases {history.plan}, not {plan}. To begin new phases, pass "
            "the model as `start` without its history."
        )
    history, lengths = history._replace(plan=plan), [phase.steps for phase in phases]
    if steps is None:
        lengths = [length or USUAL_STEPS for length in lengths]
    elif operator.index(steps) < 0:
        raise ValueError(f"steps: expected at least 0, got {steps}")
    with progress_bar(
        range(sum(filter(None, lengths)) if steps is None else steps), progress, unit="step"
    ) as bar:
        for _ in bar:
            stage, number = history.position
            if stage < len(phases) and number >= (lengths[stage] or math.inf):
                if stage + 1 == len(phases):  # It stays open, so that `steps` can take it further.
                    break
                stage, number = stage + 1, 0
                history = history._replace(position=(stage, number), memory=None)
            if stage == len(phases):
                break
            previous = float(history.objective[-1]) if number else -math.inf
            turn = Turn(number, previous, history.memory)
            updated, info, memory = phases[stage].step(state, data, turn)
            history = _recorded(history, phases[stage], jax.device_get(info), memory)
            before = state if turn.memory is None else turn.memory
            state = before if info.status == Status.FELL else updated
            bar.set_postfix(
                phase=phases[stage].name, objective=history.objective[-1], refresh=False
            )
            if callback is not None:
                callback(state, history)
    if history.position[0] < len(phases):
        history = history._replace(status=Status.IMPROVING)
    return state, history


def _recorded(history: History, phase: Phase, info: Info, memory: Any) -> History:
    status, (stage, number) = Status(int(info.status)), history.position
    if status == Status.NOT_FINITE:
        raise FloatingPointError(
            f"step {len(history.objective) + 1} of training ({phase.name}) met NaN or infinity. "
            "Check that some pixels count (see weights, sizes and missing), that no-data values "
            "such as 1e30 are marked as missing, that a starting model is finite and in the "
            "images' units, and that any learning rate is not too high."
        )
    if status == Status.IMPROVING and number + 1 == phase.steps:
        status = Status.COMPLETE
    goes_on = status == Status.IMPROVING
    return History(
        np.append(history.objective, info.objective),
        np.append(history.phase, phase.name),
        status,
        np.asarray(info.starved) if info.starved.size else history.starved,
        history.plan,
        history.afresh,
        (stage, number + 1) if goes_on else (stage + 1, 0),
        memory if goes_on else None,
    )
