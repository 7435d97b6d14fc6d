"""Everything that happened to one optimizer's parameters, from one step to the next."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.numerics import thresholds
from gradaudit.report.finding import Finding, Severity
from gradaudit.tape.origin import Origin
from gradaudit.watching.events import Backward, Event, GradientCleared
from gradaudit.watching.tracked import Masks, Tracked

T = TypeVar("T")


@dataclass
class UpdateSample:
    """Some elements of one parameter around its update, as contiguous copies on the CPU."""

    weight: Tensor
    gradient: Tensor
    settings: dict[str, Any]  # of its group
    stock_class: type | None  # whose rule updates it, if that is one of torch's own
    state: dict[str, Any] | None  # only on a step that is to be repeated
    new_weight: Tensor | None = None


class Partition(NamedTuple):
    """Sketches of this rank's part of a parameter, as DeepSpeed's inner optimizer got it."""

    weight: Tensor
    gradient: Tensor


@dataclass(eq=False)
class Update:
    """The step itself. Without an optimizer, the weights are updated by hand."""

    optimizer: Optimizer | None
    origin: Origin
    made_at: Origin | None = None  # of its optimizer
    skipped: bool = False  # by a gradient scaler or a guard
    refused: bool = False  # by a guard
    found_inf: Tensor | None = None  # a fused optimizer skips by itself if this is not zero
    unscales_itself: bool = False
    samples: dict[Tracked, UpdateSample] = field(default_factory=dict)
    partitions: dict[int, Partition] = field(default_factory=dict)  # by the keys of parameters


@dataclass(eq=False)
class StepRecord:
    parameters: Sequence[Tracked] = ()
    step: int = 0
    # Bounded, for an optimizer that never steps.
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=thresholds.MOST_EVENTS))
    update: Update | None = None
    checked: bool = False  # the checks that are too dear for every step ran on this one
    on_all_ranks: bool = False  # the other ranks check this step too
    subject: int = -1  # its optimizer's place among all, by which ranks pair their records
    findings: list[Finding] = field(default_factory=list)
    wants_audit: bool = False  # a rule asks that the next step be audited

    def all(self, kind: type[T]) -> list[T]:
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def applied(self) -> list[Backward]:
        """The backward calls whose gradient has not been cleared from these parameters."""
        backwards: list[Backward] = []
        for event in self.events:
            if isinstance(event, Backward):
                backwards.append(event)
            elif isinstance(event, GradientCleared):
                left = {parameter.key for parameter in self.parameters} - event.reached
                backwards = [b for b in backwards if not left.isdisjoint(b.reached)]
        return backwards

    @property
    def reached(self) -> Masks:
        """The parameters that its backward calls have sent gradient to."""
        keys = {key for backward in self.all(Backward) for key in backward.reached}
        return dict.fromkeys(parameter for parameter in self.parameters if parameter.key in keys)

    @property
    def error(self) -> Finding | None:
        """This step's own verdict, whatever earlier steps have put in the report."""
        audited = [finding for backward in self.applied for finding in backward.findings]
        return next((f for f in (*audited, *self.findings) if f.severity is Severity.ERROR), None)

    @property
    def has_error(self) -> bool:
        return self.error is not None
