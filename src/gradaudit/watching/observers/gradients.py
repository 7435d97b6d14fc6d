"""Follows each ``.grad`` from the backward that made it to the step that uses it.

Which backward a gradient came from is known on every step. Its contents are followed, in a copy,
only while ``following``.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakSet

from torch import Tensor

from gradaudit.numerics.checksums import checksums
from gradaudit.numerics.joined_copies import read_numbers
from gradaudit.numerics.reductions import sample
from gradaudit.tape.flags import Flag, has_non_finite, select
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.training_hooks import ClipCall
from gradaudit.watching import events
from gradaudit.watching.events import Backward
from gradaudit.watching.observers.gradient_edits import EditTrail, editing_lines
from gradaudit.watching.observers.rescaling import beyond_rescaling
from gradaudit.watching.observers.writes import (
    Writes,
    is_accounted_for,
    line_of_accumulation_hook,
    memory_key,
)
from gradaudit.watching.phase import Phase
from gradaudit.watching.phases import Phases
from gradaudit.watching.tracked import Masks, Tracked


@dataclass(slots=True)
class _History:
    source: Backward | None = None  # the last that added to it, until a step uses it
    used_by: int | None = None  # the id of the phase that has stepped with it since
    writes: tuple[int, int] | None = None  # as of that backward, or the start of the running one
    expected: StoredTensor | None = None  # what it should hold now
    trail: EditTrail | None = None  # who has written to it since, as far as that was heard
    used_checksum: int | None = None
    kept: bool = False  # a backward has begun while it was used and not cleared
    left_over_from: Origin | None = None
    clipped_in_parts: bool = False  # by a coefficient that only a collective could tell


class GradientObserver:
    def __init__(self, phases: Phases, writes: Writes, budget: MemoryBudget) -> None:
        self.following = self._heard_backward = False
        self._phases, self._writes, self._budget = phases, writes, budget
        # The parameters whose gradients are followed, by the memory of those. Several may share it.
        self._by_memory: defaultdict[int, WeakSet[Tracked]] = defaultdict(WeakSet)
        self._unlocated: WeakSet[Tracked] = WeakSet()  # their gradients may have new memory by now

    def drop_copies(self, parameters: Iterable[Tracked]) -> None:
        for history in map(_history, parameters):
            history.expected = history.trail = history.used_checksum = None
        self._by_memory.clear()

    def before_backward(self, parameters: Sequence[Tracked]) -> None:
        self._heard_backward = True
        for phase in self._phases:
            self.settle(phase.parameters, more_will_come=True)
        self.accept(self._phases.by_hand.parameters)  # an update by hand may do anything to them
        nonzero = set(_with_nonzero_gradient(parameters)) if self.following else set()
        for parameter in parameters:
            history = _history(parameter)
            history.writes = _write_count(parameter)
            if not self.following:
                continue
            gradient = parameter.gradient
            if gradient is None or parameter not in nonzero:
                parameter.memory[_History] = _History(writes=history.writes)
            elif history.used_by is not None:
                history.kept = True
            elif history.expected is None:
                history.expected = self._budget.copy(gradient)

    def reached(self, parameters: Sequence[Tracked]) -> list[Tracked]:
        """Those to which the backward that has just run has added."""

        def was_added_to(parameter: Tracked) -> Flag:
            history, writes = _history(parameter), _write_count(parameter)
            was_written, history.writes = writes != history.writes, writes
            return was_written or (self.following and _differs(parameter))

        return select(parameters, was_added_to)

    def added_to(self, parameter: Tracked) -> Tensor | None:
        """What that backward has added, if it can be told."""
        history, gradient = _history(parameter), parameter.gradient
        if not self.following or history.kept or gradient is None:
            return None
        return gradient if history.expected is None else gradient - history.expected.load()

    def after_backward(
        self, backward: Backward, reached: Sequence[Tracked], delivered: Mapping[str, Tensor]
    ) -> None:
        """``delivered`` is what a tape saw arrive, since a hook may edit ``.grad`` at once."""
        self._writes.forget_gradients()
        self._by_memory.clear()
        if self.following and id(self._phases.by_hand) in backward.phases:
            self._note_kept_by_hand(backward, reached)
        if self.following:
            _note_left_over(backward, reached)
        for parameter in reached:
            history = _history(parameter)
            gradient = parameter.gradient if self.following else None
            if gradient is not None:
                before = history.expected
                if parameter.name in delivered and not history.kept:
                    earlier = 0 if before is None else before.load()
                    history.expected = self._budget.keep(delivered[parameter.name] + earlier)
                else:
                    history.expected = self._budget.copy(gradient)
            history.source, history.used_by, history.trail = backward, None, None
        if self.following:
            self._unlocated.update(p for phase in self._phases for p in phase.parameters)

    def before_write(self, tensors: Iterable[Tensor], origin: Origin) -> None:
        """A line is about to write to these tensors, of which some may be gradients."""
        for parameter in self._unlocated:
            self._note_memory(parameter)
        self._unlocated.clear()
        keys = self._by_memory.keys() & set(map(memory_key, tensors))
        self._hand_over([parameter for key in keys for parameter in self._by_memory[key]], origin)

    def before_replacing(self, parameter: Tracked, origin: Origin) -> None:
        """A line is about to assign to this parameter's ``.grad``."""
        self._hand_over([parameter], origin)

    def settle(self, parameters: Sequence[Tracked], more_will_come: bool = False) -> None:
        """Tell what has happened to the gradients that wait for a step, and accept them as is."""
        pending = [p for p in parameters if _history(p).source is not None]
        if not pending:
            return
        self._note_cleared(pending, more_will_come)
        if self.following:
            pending = [p for p in pending if _history(p).expected is not None]
            for in_parts in (False, True):
                self._note_edits([p for p in pending if _history(p).clipped_in_parts == in_parts])

    def accept(self, parameters: Sequence[Tracked]) -> None:
        """Take the gradients as they are, after a change that torch itself has made."""
        for parameter in parameters:
            history, gradient = _history(parameter), parameter.gradient
            if history.expected is not None and gradient is not None:
                history.expected, history.trail = self._budget.copy(gradient), None

    def clipping(self, call: ClipCall, parameters: Sequence[Tracked]) -> None:
        """Do to the copies what torch is about to do, so that it excuses no more than that."""
        for phase in self._phases.reached_by(parameter.key for parameter in parameters):
            self.settle(phase.parameters)
        in_parts = hasattr(call.total_norm, "to_local")
        factor = None if in_parts or call.total_norm is None else call.coefficient()
        histories = [_history(parameter) for parameter in parameters]
        for history in histories:
            if in_parts:
                history.clipped_in_parts = True
            elif history.expected is not None:
                expected = history.expected.load()
                history.expected = self._budget.keep(
                    expected.clamp(-call.threshold, call.threshold)
                    if factor is None
                    else expected * factor.to(expected.device)
                )
        event = events.Clipped(dict.fromkeys(parameters), Origin.here(), threshold=call.threshold)
        event.by_value = call.total_norm is None
        event.already_used = all(history.used_by is not None for history in histories)
        if call.total_norm is None:
            event.coefficient = _coefficient_of_cut(parameters, call.threshold)
        elif factor is not None:
            event.coefficient = float(factor)
        self._phases.tell(event)

    def before_update(self, phase: Phase, parameters: Sequence[Tracked]) -> None:
        self.settle(parameters)
        if not self.following:
            return
        applied = phase.record.applied
        followed = bool(applied) and all(backward.followed for backward in applied)
        found: dict[tuple[type[events.Change], Origin | None], Masks] = {}
        sourceless = _with_nonzero_gradient(p for p in parameters if _history(p).source is None)
        sums = _gradient_checksums(sourceless)
        for parameter in parameters:
            history = _history(parameter)
            kind = _provenance(history, sums.get(parameter), id(phase), bool(applied), followed)
            if kind is events.GradientAssigned and not phase.updates and not self._heard_backward:
                continue  # the watch has begun between a backward and its step
            if kind is not None:
                origin = history.left_over_from if kind is events.GradientLeftOver else None
                found.setdefault((kind, origin), {})[parameter] = None
        for (kind, origin), masks in found.items():
            if kind is events.GradientEdited:
                origin = self._writes.line_of_gradient_edit(masks)
            phase.record.events.append(kind(masks, origin))

    def used(self, phase: Phase, parameters: Sequence[Tracked]) -> None:
        """A step has used these gradients, or a scaler has given up on them."""
        for parameter in parameters:
            history = _history(parameter)
            history.source = history.expected = history.trail = history.left_over_from = None
            history.used_checksum, history.kept, history.clipped_in_parts = None, False, False
            history.used_by = None if parameter.tensor.grad is None else id(phase)

    def remember_used(self, parameters: Sequence[Tracked]) -> None:
        used = [parameter for parameter in parameters if _history(parameter).used_by is not None]
        for parameter, checksum in _gradient_checksums(used).items():
            _history(parameter).used_checksum = checksum

    def _note_memory(self, parameter: Tracked) -> None:
        if parameter.tensor.grad is not None:
            self._by_memory[memory_key(parameter.tensor.grad)].add(parameter)

    def _hand_over(self, parameters: list[Tracked], writer: Origin) -> None:
        trails: dict[Tracked, EditTrail] = {}
        for parameter in parameters:
            history = _history(parameter)
            if history.source is None or history.expected is None or is_accounted_for(writer):
                continue
            self._unlocated.add(parameter)
            history.trail = history.trail or EditTrail(history.expected)
            if history.trail.is_new_writer(writer):
                trails[parameter] = history.trail
        if not trails:
            return
        with private.unobserved():
            changed = set(select(trails, lambda p: _differs_from(trails[p].before, p)))
            for parameter, trail in trails.items():
                gradient = parameter.gradient if parameter in changed else None
                trail.hand_over(writer, gradient, self._budget)

    def _note_kept_by_hand(self, backward: Backward, reached: Sequence[Tracked]) -> None:
        """Without an optimizer, it is the moving of the weights that shows a gradient was used."""
        kept: Masks = {}
        for parameter in reached:
            history, key = _history(parameter), parameter.key
            if history.source is not None and history.expected is not None:
                now = backward.weights_sample[key]
                if history.source.weights_sample.get(key, now) != now:
                    kept[parameter] = None
        if kept:
            self._phases.by_hand.record.events.append(events.GradientKept(kept))

    def _note_cleared(self, pending: list[Tracked], more_will_come: bool) -> None:
        cleared = [p for p in pending if p.tensor.grad is None]
        certain = True
        if self.following:
            nonzero = set(_with_nonzero_gradient(pending))
            zeros = [p for p in pending if p.tensor.grad is not None and p not in nonzero]
            # A gradient that backward left at zero has not been cleared, unless others have.
            if cleared or select(zeros, _expected):
                cleared += zeros
        elif more_will_come and not cleared:
            cleared, certain = [p for p in pending if _write_count(p) != _history(p).writes], False
        if not cleared:
            return
        event = events.GradientCleared(dict.fromkeys(cleared), certain=certain)
        lost = select(cleared, _expected)
        event.had_content = bool(lost) and not _with_non_finite_copy(lost)
        event.origin = self._writes.line_of_gradient_edit(lost) if lost else None
        self._phases.tell(event)
        if certain and len(cleared) == len(pending):
            for phase in self._phases.reached_by(event.reached):
                for backward in phase.record.all(Backward):
                    backward.cleared = True
        for parameter in cleared:
            parameter.memory[_History] = _History()

    def _note_edits(self, parameters: list[Tracked]) -> None:
        pairs = {}
        for parameter in parameters:
            history, gradient = _history(parameter), parameter.gradient
            history.clipped_in_parts = False
            if history.expected is None or gradient is None:
                continue
            pairs[parameter] = history.expected, gradient
        changed = select(pairs, lambda p: pairs[p][0].differs_from(pairs[p][1]))
        trails = {p: trail for p in pairs if (trail := _history(p).trail) is not None}
        for parameter in trails:
            _history(parameter).trail = None
        if not changed:
            return
        spoiled = set(_with_non_finite_copy(pairs))
        finite = {p: pair for p, pair in pairs.items() if p not in spoiled}
        factor, masks = beyond_rescaling(finite)
        if masks:
            self._tell_edits(masks, changed, trails, followed=select(finite, _expected))
        elif factor != 1.0:
            origin = self._writes.line_of_gradient_edit(changed)
            self._phases.tell(events.Rescaled(dict.fromkeys(pairs), origin, factor=factor))
        self.accept(changed)

    def _tell_edits(
        self,
        masks: Mapping[Tracked, Tensor],
        changed: list[Tracked],
        trails: dict[Tracked, EditTrail],
        followed: list[Tracked],
    ) -> None:
        """Tell one event for each line that has edited, so that accepting one hides no other."""
        edits: list[tuple[Origin | None, list[Tracked]]] = [*editing_lines(trails, followed)]
        unheard = [p for p in changed if p not in trails or trails[p].has_unheard_write]
        if not edits:
            edits = [(self._writes.line_of_gradient_edit(masks), list(masks))]
        elif unheard:
            edits.append((line_of_accumulation_hook(unheard), unheard))
        # A line that scales most gradients leaves the others as the odd ones.
        shown = [(origin, [p for p in own if p in masks]) for origin, own in edits]
        for origin, own in [edit for edit in shown if edit[1]] or [(edits[0][0], list(masks))]:
            self._phases.tell(events.GradientEdited({p: masks[p] for p in own}, origin))


def _note_left_over(backward: Backward, reached: Sequence[Tracked]) -> None:
    """Mark the gradients that hold something of another loss, whose step has been taken."""
    origins = {
        parameter: source.origin
        for parameter in reached
        if (source := _history(parameter).source) is not None
        and source.served
        and not source.is_of_same_loss(backward)
        and parameter.tensor.grad is not None
    }
    for parameter in select(origins, _expected):
        _history(parameter).left_over_from = origins[parameter]


def _provenance(
    history: _History, checksum: int | None, phase: int, after_backward: bool, followed: bool
) -> type[events.Change] | None:
    """What is wrong with where a step's gradient comes from, if anything is.

    ``checksum`` is given for a gradient that has no source and is not zero.
    """
    if history.source is not None:
        if history.kept:
            return events.GradientKept
        return None if history.left_over_from is None else events.GradientLeftOver
    if checksum is None:
        return None
    by_this_step_alone = history.used_by != phase or not after_backward
    if by_this_step_alone and history.used_checksum == checksum:
        return events.GradientReused
    if not after_backward:
        return events.GradientAssigned
    if not followed:
        return None
    return events.GradientKept if history.kept else events.GradientEdited


def _history(parameter: Tracked) -> _History:
    history: _History | None = parameter.memory.get(_History)
    if history is None:
        history = parameter.memory[_History] = _History()
    return history


def _write_count(parameter: Tracked) -> tuple[int, int] | None:
    gradient = parameter.tensor.grad
    return None if gradient is None else private.write_count(gradient)


def _expected(parameter: Tracked) -> Tensor | None:
    copy = _history(parameter).expected
    return None if copy is None else copy.load()


def _differs(parameter: Tracked) -> Flag:
    """A fused kernel may add through ``.data``, which torch does not count as a write."""
    history = _history(parameter)
    if history.expected is not None:
        return _differs_from(history.expected, parameter)
    gradient = parameter.gradient
    return False if gradient is None or history.kept else gradient


def _differs_from(copy: StoredTensor, parameter: Tracked) -> Flag:
    gradient = parameter.gradient
    return gradient is not None and copy.differs_from(gradient)


def _with_nonzero_gradient(parameters: Iterable[Tracked]) -> list[Tracked]:
    return select(parameters, lambda parameter: parameter.gradient)


def _with_non_finite_copy(parameters: Iterable[Tracked]) -> list[Tracked]:
    return select(parameters, lambda parameter: has_non_finite(_expected(parameter)))


def _gradient_checksums(parameters: list[Tracked]) -> dict[Tracked, int]:
    """Of a sample of each gradient, for the parameters that have one."""
    having = [parameter for parameter in parameters if parameter.tensor.grad is not None]
    sums = checksums(sample(g) for p in having if (g := p.gradient) is not None)
    return dict(zip(having, sums, strict=True))


def _coefficient_of_cut(parameters: Sequence[Tracked], height: float) -> float:
    gradients = [g for p in parameters if (g := p.gradient) is not None and g.numel()]
    largest = max(read_numbers(gradient.abs().max() for gradient in gradients), default=0.0)
    return height / largest if largest > height else 1.0
