"""The one training loop."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import PyTree

from hipjax._core.aliases import renamed
from hipjax._core.printing import concise
from hipjax._core.progress import progress_bar
from hipjax._core.status import Info, Status

USUAL_STEPS = 50
"""How long a phase with no limit of its own may go on, if the caller sets none either."""


@concise
@renamed(memory="phase_state")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History:
    """The record of a fit. It is a pytree of numbers, so any checkpointer can hold it.

    Attributes:
        objective: `[steps]`, penalised log-likelihood in nats per value. It never falls within a
            phase of plain EM; in the other phases it is measured on samples of the data.
        stage: `[steps]`, the place in `plan` of the phase that each step belongs to.
        status: why the fit ended. `Status.IMPROVING` means that it ran out of steps.
        starved: true for each Gaussian that explained less than one site when last counted.
        plan: static; the names of all the phases.
        afresh: whether the fit began from no model.
        position: the number of the phase and of the step in it that would come next.
        phase_state: what that phase has to remember, such as an optimiser's state.
    """

    objective: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.float32))
    stage: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
    status: Status = Status.IMPROVING
    starved: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((), bool))
    plan: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    afresh: bool = False
    position: tuple[int, int] = (0, 0)
    phase_state: PyTree = None

    def __post_init__(self) -> None:
        if isinstance(self.stage, np.ndarray) and self.stage.dtype.kind == "U":  # As in a file.
            object.__setattr__(self, "plan", self.plan or tuple(dict.fromkeys(self.stage.tolist())))
            object.__setattr__(
                self, "stage", np.array(list(map(self.plan.index, self.stage)), np.int32)
            )

    @property
    def phase(self) -> np.ndarray:
        """`[steps]`, the name of the phase that each step belongs to."""
        return np.array(self.plan, str)[np.asarray(self.stage)]


type Callback = Callable[[Any, History], object]
"""Called after each step with the state and the history, from which a fit can resume."""


class StepContext(NamedTuple):
    """What a step is told: its number in the phase, and what the last step reported and kept."""

    number: int
    previous: float
    phase_state: PyTree


class Phase(Protocol):
    """A stretch of training, which ends after `steps` or with any status but `IMPROVING`."""

    @property
    def name(self) -> str: ...

    @property
    def steps(self) -> int | None: ...

    def step(
        self, state: Any, problem: Any, context: StepContext, /
    ) -> tuple[PyTree, Info, PyTree]:
        """The next state, a report, and arrays to remember.

        A phase that can report `FELL` remembers the state that it was given, to go back to.
        """


def train(
    phases: Sequence[Phase],
    state: PyTree,
    problem: object = None,
    steps: int | None = None,
    *,
    history: History | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> tuple[PyTree, History]:
    """Go through the phases, for at most `steps` steps in all, continuing any `history`.

    If the objective falls, the phase ends with the state from before the fall.
    """
    history, plan = history or History(), tuple(phase.name for phase in phases)
    if history.plan not in ((), plan):
        raise ValueError(
            f"history: it is of the phases {history.plan}, not {plan}. To begin new phases, pass "
            "the model as `start` without its history."
        )
    # A checkpointer may have made arrays of these.
    position, status = (
        (int(history.position[0]), int(history.position[1])),
        Status(int(history.status)),
    )
    history = dataclasses.replace(history, plan=plan, position=position, status=status)
    lengths = [phase.steps for phase in phases]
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
                history = dataclasses.replace(history, position=(stage, number), phase_state=None)
            if stage == len(phases):
                break
            previous = float(history.objective[-1]) if number else -math.inf
            context = StepContext(number, previous, history.phase_state)
            updated, info, kept = phases[stage].step(state, problem, context)
            history = _recorded(history, phases[stage], info := jax.device_get(info), kept)
            before = state if context.phase_state is None else context.phase_state
            state = before if info.status == Status.FELL else updated
            bar.set_postfix(
                phase=phases[stage].name, objective=history.objective[-1], refresh=False
            )
            if callback is not None:
                callback(state, history)
    if history.position[0] < len(phases):
        history = dataclasses.replace(history, status=Status.IMPROVING)
    return state, history


def resumed(start: PyTree, history: History | None, first: Callable[[], PyTree]) -> PyTree:
    """The state to train from: the one that came with `history`, or else the `first`."""
    if start is None and history is not None:
        raise ValueError("history: to resume, also pass the model that came with it as `start`")
    return first() if start is None else start


def _recorded(history: History, phase: Phase, info: Info, kept: PyTree) -> History:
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
        np.append(history.stage, np.int32(stage)),
        status,
        np.asarray(info.starved) if info.starved.ndim else history.starved,
        history.plan,
        history.afresh,
        (stage, number + 1) if goes_on else (stage + 1, 0),
        kept if goes_on else None,
    )
