"""Everything that happened to one optimizer's parameters, from one step to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.live.tracked import Masks, Tracked
from gradaudit.tape.origin import Origin
from gradaudit.watching.events import Backward, Event, GradientCleared

T = TypeVar("T")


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
    state: dict[str, Any] | None  # only on a step that is to be repeated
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
    is_checked: bool = False  # the checks that are too slow for every step ran on this one
    is_routine: bool = False  # every process that runs the same loop checks this step
    is_the_end: bool = False  # of the whole run
    found_inf: Tensor | None = None  # a fused optimizer skips by itself if this is not zero
    unscales_itself: bool = False
    # On a checked step, each parameter that has a gradient has a sample.
    samples: Mapping[Tracked, UpdateSample] = field(default_factory=dict)
    in_no_optimizer: Sequence[Tracked] = ()  # parameters of the models that have a gradient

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
    def reached(self) -> Masks:
        """The parameters that its backward calls have sent gradient to."""
        keys = {key for backward in self.all(Backward) for key in backward.reached}
        return dict.fromkeys(parameter for parameter in self.parameters if parameter.key in keys)
