"""What can happen in a training loop. Observers write these facts, and rules read them."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from gradaudit.report.finding import Finding
from gradaudit.report.intent import Mark, current_mark
from gradaudit.tape.origin import Origin
from gradaudit.watching.finiteness import Finiteness
from gradaudit.watching.ranks.crossings import Crossings
from gradaudit.watching.tracked import Masks, Tracked


@dataclass(frozen=True)
class Mean:
    """A term of the loss that averages over ``count`` tokens or samples."""

    count: float
    share: float  # the weight of all of them together
    origin: Origin


@dataclass(frozen=True)
class IdleRows:
    """Gradient in rows that the batch did not select."""

    mask: Tensor
    magnitude: Tensor
    of_table: bool  # an embedding, as against a stack of experts


@dataclass
class Delivery:
    """What one backward did for one parameter, in sketches. By name, since FSDP swaps tensors."""

    own: Tensor | None = None  # what this rank's backward delivered, before any average
    gross: float = 0.0  # the norm of that
    dtypes: set[torch.dtype] = field(default_factory=set)  # that the gradient has passed through
    after: Tensor | None = None  # of ``.grad``, once the backward had returned
    whole_after: int = 0


@dataclass(eq=False)
class Backward:
    """One call of ``backward``. Each optimizer whose parameters it reaches has it in its record."""

    origin: Origin
    step: int = 0
    loss: Finiteness | None = None
    scale: Tensor | None = None  # that a gradient scaler gave the loss
    reached: frozenset[int] = frozenset()  # the keys of parameters
    phases: frozenset[int] = frozenset()  # the ids of those that it reached
    for_unwatched: bool = False  # it reaches only what other optimizers than ours train
    retained: bool = False  # its graph is kept for another
    seeded: bool = False  # it was given the gradient to start from
    raised: bool = False
    served: bool = False  # an optimizer has stepped with its gradient
    cleared: bool = False  # from all the parameters of an optimizer
    overflowed: Tensor | bool = False  # a gradient scaler has skipped its step
    is_by_hand: bool = False  # no optimizer holds what it reached
    doubts: list[str] = field(default_factory=list)  # why a guard cannot let it through
    trimmed: list[str] = field(default_factory=list)  # why a guard cut terms from it
    # On a checked step:
    followed: bool = False  # copies of its gradients were kept
    weights_sample: dict[int, int] = field(default_factory=dict)
    deliveries: dict[str, Delivery] | None = None  # on one of several ranks
    elements: int = 0  # in all the tensors of its graph, which tells the size of its batch
    feeds_inputs: bool = False  # it also left gradient on tensors that are no parameters
    selects_rows: bool = False
    idle_rows: dict[Tracked, IdleRows] = field(default_factory=dict)
    # On a recorded step:
    gradient_was_read: bool | None = None  # by any operator since; None if no one listened
    means: dict[str, Mean] = field(default_factory=dict)
    stale: dict[Tracked, Origin] = field(default_factory=dict)  # where an old copy was read
    non_finite_source: tuple[Origin | None, str] | None = None
    crossings: Crossings | None = None
    audited: bool = False
    audit_failed: bool = False
    findings: list[Finding] = field(default_factory=list)
    read_whole: dict[str, bool] = field(default_factory=dict)  # of tables with idle rows

    @property
    def discarded(self) -> bool:
        return self.cleared and not self.served

    @property
    def came_to_a_step(self) -> bool:
        return self.is_by_hand or (self.served and not self.overflowed)

    @cached_property
    def site(self) -> tuple[tuple[str, int], ...]:
        """The same for all calls that come by the same lines."""
        return tuple(self.origin.calls())

    def is_of_same_loss(self, other: "Backward") -> bool:
        return self.phases == other.phases and self.site == other.site


@dataclass(eq=False)
class Change:
    """Something that happened to some parameters, and its line if that was heard."""

    parameters: Masks
    origin: Origin | None = None
    mark: Mark | None = field(default_factory=current_mark)

    @cached_property
    def reached(self) -> frozenset[int]:
        return frozenset(parameter.key for parameter in self.parameters)


@dataclass(eq=False)
class GradientCleared(Change):
    """Of gradients that their optimizer had not yet stepped with."""

    certain: bool = True  # else they were written to on a step without copies
    had_content: bool = False  # known to have been finite and not zero


class GradientEdited(Change):
    """Other than by one factor for all, or by clipping."""


class GradientKept(Change):
    """A gradient that a step has used is still there when the next one is computed."""


class GradientLeftOver(Change):
    """Another optimizer's backward, at ``origin``, has left gradient that joins this step's."""


class GradientReused(Change):
    """The step's gradient is one that an earlier step has used, with no backward since."""


class GradientAssigned(Change):
    """The step has gradients, and no backward has run."""


@dataclass(eq=False)
class Rescaled(Change):
    """All gradients were multiplied by one factor."""

    factor: float = 1.0


class Unscaled(Change):
    """By a gradient scaler."""


@dataclass(eq=False)
class Clipped(Change):
    threshold: float = 0.0
    coefficient: float | None = None  # on the largest element; None where ranks hold it in parts
    by_value: bool = False
    already_used: bool = False  # a step has used all of these gradients


@dataclass(eq=False)
class WeightsEdited(Change):
    differences: dict[Tracked, Tensor] = field(default_factory=dict)


class StateEdited(Change):
    """The optimizer's moments."""


class StateMissing(Change):
    """A load, at ``origin``, should have brought state for these, and they step without any."""


class TermLeftOut(Change):
    """A sum was read at ``origin``. Backward ran through some of its terms, and not this one."""


Event = Backward | Change
