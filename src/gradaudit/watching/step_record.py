"""Everything that happened to one optimizer's parameters, from one step to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.live.tracked import Masks, Tracked
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.readings import Reading
from gradaudit.tape.origin import Origin
from gradaudit.watching.events import Backward, Event, GradientCleared, resolved

T = TypeVar("T")
_SETTLED: set[type] = {Backward}  # an ordinary step has no other events


class Outcome(Enum):
    APPLIED = auto()
    OVERFLOWED = auto()  # so a gradient scaler skips it
    REFUSED = auto()  # by a guard
    RAISED = auto()  # an exception has ended the step, perhaps halfway


@dataclass(frozen=True)
class UpdateSample:
    """Some elements of one parameter around its update, as contiguous copies on the host."""

    weight: Tensor
    gradient: Tensor
    settings: dict[str, Any]  # its group's ``lr`` and the like, as they were at this step
    stock_class: type | None  # whose rule updates it, if that is one of torch's own
    state: dict[str, Any] | None
    new_weight: Tensor | None = None


@dataclass(frozen=True, eq=False)
class StepRecord:
    """What rules read. It has no ``optimizer`` for updates by hand, nor after that has died."""

    parameters: Sequence[Tracked] = ()
    events: Sequence[Event] = ()
    step: int = 0  # of the run
    optimizer: Optimizer | None = None
    number: int = 0  # of its optimizer, among all that the run has had
    is_by_hand: bool = False  # no optimizer holds these weights
    is_partitioned: bool = False  # by DeepSpeed
    place: int = -1  # of its optimizer, among those that exist now
    earlier_steps: int = 0  # of its optimizer
    origin: Origin | None = None  # of the call of ``step``
    made_at: Origin | None = None  # its optimizer
    outcome: Outcome = Outcome.APPLIED  # before the step, the one that is expected
    is_audited: bool = False  # or is new; then the rules that are too slow for every step are asked
    is_compared: bool = False  # this process has kept what it takes to compare it with other ranks
    is_routine: bool = False  # and so has every process that runs the same loop
    is_the_end: bool = False  # of the whole run
    found_inf: Reading | None = None  # a fused optimizer skips by itself if this is not zero
    unscales_itself: bool = False
    has_stock_rule: bool = False  # torch's own code makes the update
    rates: Sequence[float] = ()  # of each group; none if they are tensors on a device
    gradients: Fingerprints | None = None  # as the update finds them
    weights_before: Fingerprints | None = None
    weights_after: Fingerprints | None = None
    buffers: Fingerprints | None = None  # of the models; after a refusal, as a guard has left them
    buffer_names: Mapping[int, str] = field(default_factory=dict)
    traced_non_finite: tuple[Origin | None, str] | None = None  # by a second call
    # On an optimizer's first steps and on audited ones, each parameter with a gradient has one.
    samples: Mapping[Tracked, UpdateSample] = field(default_factory=dict)
    in_no_optimizer: Sequence[Tracked] = ()  # parameters of the models that have a gradient

    def with_fields(self, **changes: Any) -> "StepRecord":
        """Like ``dataclasses.replace``, which is too slow for the several that each step takes."""
        record = object.__new__(StepRecord)
        vars(record).update(vars(self), **changes)
        vars(record).pop("applied", None)
        return record

    def all(self, kind: type[T]) -> list[T]:
        return [event for event in self.events if isinstance(event, kind)]

    @cached_property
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
    def loss(self) -> float | None:
        """The sum of the losses that it applies. A backward that was given a gradient has none."""
        losses = [
            sum(backward.loss.numbers.tolist()) / backward.loss_scale
            for backward in self.applied
            if backward.loss is not None and not backward.seeded
        ]
        return sum(losses) if losses else None

    @property
    def has_non_finite_gradient(self) -> bool:
        """Whether a loss that it applies, or a gradient of its own parameters, is not finite."""
        if any(
            backward.loss is not None and backward.loss.non_finite() for backward in self.applied
        ):
            return True
        spoiled = self.gradients.non_finite() if self.gradients else ()
        return bool(spoiled) and any(parameter.key in spoiled for parameter in self.parameters)

    @property
    def source_of_non_finite(self) -> tuple[Origin | None, str] | None:
        """Its line and what happens there, if an audit or a second call has found them."""
        sources = (backward.audit.non_finite_source for backward in self.applied)
        return next(filter(None, sources), self.traced_non_finite)

    def with_answers(self) -> "StepRecord":
        """Return it with all that had to come from a device. This waits for that if need be."""
        outcome = self.outcome
        if outcome is Outcome.APPLIED and self.found_inf is not None and float(self.found_inf):
            outcome = Outcome.OVERFLOWED
        if outcome is self.outcome and _SETTLED.issuperset(map(type, self.events)):
            return self
        return self.with_fields(events=resolved(self.events), outcome=outcome)

    @property
    def reached(self) -> Masks:
        """The parameters that its backward calls have sent gradient to."""
        keys = {key for backward in self.all(Backward) for key in backward.reached}
        return dict.fromkeys(parameter for parameter in self.parameters if parameter.key in keys)
