"""What can happen in a training loop. Observers write these facts, and rules read them."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from gradaudit.live.audit import AuditResult
from gradaudit.live.fault import Fault
from gradaudit.live.term_values import Mean
from gradaudit.live.tracked import Masks, Tracked
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.readings import Reading
from gradaudit.report.finding import Severity
from gradaudit.report.intent import Mark, current_mark
from gradaudit.report.unchecked import UncheckedItem
from gradaudit.tape.origin import Origin

NOT_AUDITED = AuditResult()


@dataclass(frozen=True)
class IdleRowGradient:
    """Gradient in rows that the batch did not select."""

    mask: Tensor
    magnitude: Tensor
    of_table: bool  # an embedding, as against a stack of experts


@dataclass(frozen=True)
class BackwardDetails:
    """What is known of a backward only on an audited step."""

    elements: int = 0  # in all the tensors of its graph, which tells the size of its batch
    feeds_inputs: bool = False  # it also left gradient on tensors that are no parameters
    selects_rows: bool = False
    idle_rows: Mapping[Tracked, IdleRowGradient] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Backward:
    """One call of ``backward``. Each optimizer whose parameters it reaches has it in its record."""

    origin: Origin
    step: int = 0
    loss: Fingerprints | None = None
    weights: Fingerprints | None = None  # that it reached; only by hand, or on an audited step
    scale: Reading | None = None  # that a gradient scaler gave the loss
    reached: frozenset[int] = frozenset()  # the keys of parameters
    optimizers: frozenset[int] = frozenset()  # the numbers of those that it reached
    is_by_hand: bool = False  # no optimizer holds what it reached
    retained: bool = False  # its graph is kept for another
    seeded: bool = False  # it was given the gradient to start from
    is_new: bool = False  # no audit had seen its graph, or some call of its loss head
    raised: bool = False
    details: BackwardDetails | None = None
    audit: AuditResult = NOT_AUDITED
    doubts: tuple[str, ...] = ()  # why a guard cannot vouch for its gradient

    @cached_property
    def site(self) -> tuple[tuple[str, int], ...]:
        """The lines by which it was called."""
        return tuple(self.origin.calls())

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.scale is None else float(self.scale) or 1.0

    def weights_differ(self, other: "Backward", key: int) -> bool:
        """Return whether a parameter is known to have moved between the two."""
        first, second = self.weights, other.weights
        if first is None or second is None or key not in first or key not in second:
            return False
        return first.of(key).tobytes() != second.of(key).tobytes()

    def without_a_step(self, why: str) -> UncheckedItem:
        """Return the unchecked item for calls like this one, if no step uses them."""
        text = f"backward calls{self.origin.at_line()} that lead to no step: {why}"
        return UncheckedItem(text, step=self.step)

    @property
    def means(self) -> dict[str, Mean]:
        """The terms of its loss that are means, if it was recorded."""
        return {term.name: term.mean for term in self.audit.terms if term.mean is not None}


class GradientFates:
    """What has become of each backward's gradient since. Several optimizers may share one."""

    def __init__(self) -> None:
        # For each that came to a step, whether a gradient scaler skipped that step.
        self._overflowed: WeakKeyDictionary[Backward, Reading | bool] = WeakKeyDictionary()
        self._cleared: WeakSet[Backward] = WeakSet()
        self._read: WeakKeyDictionary[Backward, bool] = WeakKeyDictionary()

    def note_step(self, backwards: Iterable[Backward], overflowed: Reading | bool) -> None:
        for backward in backwards:
            self._overflowed[backward] = overflowed

    def note_cleared(self, backwards: Iterable[Backward]) -> None:
        self._cleared.update(backwards)

    def note_read(self, backward: Backward, was_read: bool) -> None:
        self._read[backward] = was_read

    def came_to_a_step(self, backward: Backward) -> bool:
        return backward in self._overflowed

    def has_overflowed(self, backward: Backward) -> bool:
        return bool(float(self._overflowed.get(backward, False)))

    def was_applied(self, backward: Backward) -> bool:
        """Return whether it reached an update, unless a guard refused that."""
        return backward.is_by_hand or not float(self._overflowed.get(backward, True))

    def was_cleared(self, backward: Backward) -> bool:
        return backward in self._cleared

    def was_discarded(self, backward: Backward) -> bool:
        return backward in self._cleared and backward not in self._overflowed

    def was_read(self, backward: Backward) -> bool | None:
        """Return whether any operator has read its gradient; None if no recording could tell."""
        return self._read.get(backward)


@dataclass(frozen=True)
class NotChecked:
    """Something could not be observed, so a guard cannot vouch for the next step."""

    item: str


@dataclass(frozen=True, eq=False)
class ParameterEvent:
    """Something that happened to some parameters, and its line if that was recorded."""

    parameters: Masks
    origin: Origin | None = None
    mark: Mark | None = field(default_factory=current_mark)

    @cached_property
    def reached(self) -> frozenset[int]:
        return frozenset(parameter.key for parameter in self.parameters)

    def as_fault(
        self,
        rule: str,
        summary: str,
        label: str = "",
        advice: str = "",
        severity: Severity = Severity.ERROR,
    ) -> Fault:
        """Return the fault that this event is, at its line."""
        return Fault(
            rule, severity, summary, self.parameters, self.origin, label, advice, mark=self.mark
        )


@dataclass(frozen=True, eq=False)
class GradientCleared(ParameterEvent):
    """Gradients were cleared before their optimizer had stepped with them."""

    had_content: bool = False  # known to have been finite and not zero


@dataclass(frozen=True, eq=False)
class GradientEdited(ParameterEvent):
    """Gradients were changed, other than by one factor for all or by clipping."""

    by_collective: bool = False  # one has written to them, so the edit may be an average


class GradientKept(ParameterEvent):
    """A gradient that a step has used is still there when the next one is computed."""


class GradientLeftOver(ParameterEvent):
    """Another optimizer's backward, at ``origin``, has left gradient that joins this step's."""


class GradientReused(ParameterEvent):
    """The step's gradient is one that an earlier step has used, with no backward since."""


class GradientAssigned(ParameterEvent):
    """The step has gradients, and no backward has run."""


@dataclass(frozen=True, eq=False)
class Rescaled(ParameterEvent):
    """All gradients were multiplied by one factor."""

    factor: float = 1.0
    norm: float = 0.0  # of all of them afterwards


class Unscaled(ParameterEvent):
    """A gradient scaler has divided the gradients by its scale."""


@dataclass(frozen=True, eq=False)
class Clipped(ParameterEvent):
    threshold: float = 0.0
    coefficient: float | None = None  # on the largest element; None where ranks hold it in parts
    by_value: bool = False
    already_used: bool = False  # a step has used all of these gradients


@dataclass(frozen=True, eq=False)
class WeightsEdited(ParameterEvent):
    differences: Mapping[Tracked, Tensor] = field(default_factory=dict)
    distance: float = 0.0  # an estimate, for large tensors


class MastersApart(ParameterEvent):
    """The model's weights are not what their master weights round to. ``origin`` loaded them."""


class StateEdited(ParameterEvent):
    """The optimizer's moments were changed between its steps."""


class StateMissing(ParameterEvent):
    """A load, at ``origin``, should have brought state for these, and they step without any."""


class TermLeftOut(ParameterEvent):
    """A sum was read at ``origin``. Backward ran through some of its terms, and not this one."""


@dataclass(frozen=True)
class Remark:
    """Something was taken on trust, which the report should say."""

    text: str


@dataclass(eq=False)
class Deferred:
    """Stands for events that can be told only once some fingerprints have reached the host."""

    find: "Callable[[], Sequence[Event]]"

    @cached_property
    def events(self) -> "Sequence[Event]":
        return self.find()


Event = Backward | ParameterEvent | NotChecked | Remark | Deferred


def resolved(events: Iterable[Event]) -> list[Event]:
    """Return the events with the deferred ones found, less gradients that were cleared in time."""
    found: list[Event] = []
    for given in events:
        for event in given.events if isinstance(given, Deferred) else (given,):
            if isinstance(event, GradientCleared):
                found = [e for earlier in found for e in _without(earlier, event.reached)]
            elif isinstance(event, GradientLeftOver):
                kept = {key for e in found if isinstance(e, GradientKept) for key in e.reached}
                found += _without(event, kept)
                continue
            found.append(event)
    return found


def _without(event: Event, keys: Set[int]) -> list[Event]:
    if not isinstance(event, GradientKept | GradientLeftOver):
        return [event]
    masks = {p: mask for p, mask in event.parameters.items() if p.key not in keys}
    return [replace(event, parameters=masks)] if masks else []
