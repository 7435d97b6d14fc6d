"""Follows each ``.grad`` from the backward that made it to the step that uses it.

Which backward a gradient came from is known on every step. Its contents are followed, in a copy,
only while ``keeps_copies`` is set.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakSet

from torch import Tensor

from gradaudit.live.tracked import Masks, Tracked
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
from gradaudit.watching.events import Backward, GradientFates
from gradaudit.watching.observers.gradient_edits import EditTrail, editing_lines
from gradaudit.watching.observers.rescaling import beyond_rescaling
from gradaudit.watching.observers.writes import (
    Writes,
    is_accounted_for,
    line_of_accumulation_hook,
    memory_key,
)
from gradaudit.watching.optimizers import Optimizers, WatchedOptimizer


@dataclass(slots=True)
class _History:
    source: Backward | None = None  # the last that added to it, until a step uses it
    used_by: int | None = None  # the number of the optimizer that has stepped with it since
    writes: tuple[int, int] | None = None  # as of that backward, or the start of the running one
    expected: StoredTensor | None = None  # what it should hold now
    trail: EditTrail | None = None  # who has written to it since, as far as that was recorded
    used_checksum: int | None = None
    kept: bool = False  # a backward has begun while it was used and not cleared
    left_over_from: Origin | None = None
    clipped_in_parts: bool = False  # by a coefficient that only a collective could tell


class GradientObserver:
    def __init__(
        self, optimizers: Optimizers, fates: GradientFates, writes: Writes, budget: MemoryBudget
    ) -> None:
        self.keeps_copies = self._has_seen_a_backward = False
        self._optimizers, self._fates = optimizers, fates
        self._writes, self._budget = writes, budget
        # The parameters whose gradients are followed, by the memory of those. Several may share it.
        self._by_memory: defaultdict[int, WeakSet[Tracked]] = defaultdict(WeakSet)
        self._unlocated: WeakSet[Tracked] = WeakSet()  # their gradients may have new memory by now

    def drop_copies(self, parameters: Iterable[Tracked]) -> None:
        for history in map(_history, parameters):
            history.expected = history.trail = history.used_checksum = None
        self._by_memory.clear()

    def before_backward(self, parameters: Sequence[Tracked]) -> None:
        self._has_seen_a_backward = True
        for optimizer in self._optimizers.watched:
            self.report_changes(optimizer.parameters, more_will_come=True)
        nonzero = set()
        if self.keeps_copies:
            # An update by hand may change its gradients freely.
            self.accept(self._optimizers.by_hand.parameters)
            nonzero = set(_with_nonzero_gradient(parameters))
        for parameter in parameters:
            history = _history(parameter)
            history.writes = _write_count(parameter)
            if not self.keeps_copies:
                continue
            gradient = parameter.gradient
            if gradient is None or parameter not in nonzero:
                parameter.observed[_History] = _History(writes=history.writes)
            elif history.used_by is not None:
                history.kept = True
            elif history.expected is None:
                history.expected = self._budget.copy(gradient)

    def reached(self, parameters: Sequence[Tracked]) -> list[Tracked]:
        """Return those to which the backward that has just run has added."""
        written = {}
        for parameter in parameters:
            history, writes = _history(parameter), _write_count(parameter)
            written[parameter], history.writes = writes != history.writes, writes
        if self.keeps_copies:
            return select(parameters, lambda parameter: written[parameter] or _differs(parameter))
        return [parameter for parameter in parameters if written[parameter]]

    def added_to(self, parameter: Tracked) -> Tensor | None:
        """Return what that backward has added, if it can be told."""
        history, gradient = _history(parameter), parameter.gradient
        if not self.keeps_copies or history.kept or gradient is None:
            return None
        return gradient if history.expected is None else gradient - history.expected.load()

    def after_backward(
        self, backward: Backward, reached: Sequence[Tracked], delivered: Mapping[str, Tensor]
    ) -> None:
        """Note the gradients' source, and copy them.

        ``delivered`` is what a tape saw arrive, since a hook may edit ``.grad`` at once.
        """
        if self.keeps_copies:
            self._writes.forget_gradients()
            self._by_memory.clear()
            if backward.is_by_hand:
                self._note_kept_by_hand(backward, reached)
            _note_left_over(backward, reached, self._fates)
        for parameter in reached:
            history = _history(parameter)
            gradient = parameter.gradient if self.keeps_copies else None
            if gradient is not None:
                before = history.expected
                if parameter.name in delivered and not history.kept:
                    earlier = 0 if before is None else before.load()
                    history.expected = self._budget.keep(delivered[parameter.name] + earlier)
                else:
                    history.expected = self._budget.copy(gradient)
            history.source, history.used_by, history.trail = backward, None, None
        if self.keeps_copies:
            self._unlocated.update(
                p for optimizer in self._optimizers.watched for p in optimizer.parameters
            )

    def before_write(self, tensors: Iterable[Tensor], origin: Origin) -> None:
        """Note that a line is about to write to these tensors, of which some may be gradients."""
        for parameter in self._unlocated:
            self._note_memory(parameter)
        self._unlocated.clear()
        keys = self._by_memory.keys() & set(map(memory_key, tensors))
        self._note_writer([parameter for key in keys for parameter in self._by_memory[key]], origin)

    def before_replacing(self, parameter: Tracked, origin: Origin) -> None:
        """Note that a line is about to assign to this parameter's ``.grad``."""
        self._note_writer([parameter], origin)

    def report_changes(self, parameters: Sequence[Tracked], more_will_come: bool = False) -> None:
        """Add events for the changes to gradients that wait for a step, and accept them."""
        pending = [p for p in parameters if _history(p).source is not None]
        if not pending:
            return
        self._note_cleared(pending, more_will_come)
        if self.keeps_copies:
            pending = [p for p in pending if _history(p).expected is not None]
            for in_parts in (False, True):
                self._note_edits([p for p in pending if _history(p).clipped_in_parts == in_parts])

    def accept(self, parameters: Sequence[Tracked]) -> None:
        """Take the gradients as they are, after a change that torch itself has made."""
        for parameter in parameters:
            history, gradient = _history(parameter), parameter.gradient
            if history.expected is not None and gradient is not None:
                history.expected, history.trail = self._budget.copy(gradient), None

    def clip_copies(self, call: ClipCall, parameters: Sequence[Tracked]) -> None:
        """Do to the copies what torch is about to do, so that it excuses no more than that."""
        for optimizer in self._optimizers.holding([parameter.key for parameter in parameters]):
            self.report_changes(optimizer.parameters)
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
        coefficient = None if factor is None else float(factor)
        if call.total_norm is None:
            coefficient = _coefficient_of_cut(parameters, call.threshold)
        event = events.Clipped(
            dict.fromkeys(parameters),
            Origin.here(),
            threshold=call.threshold,
            coefficient=coefficient,
            by_value=call.total_norm is None,
            already_used=all(history.used_by is not None for history in histories),
        )
        self._optimizers.tell(event)

    def before_update(self, optimizer: WatchedOptimizer, parameters: Sequence[Tracked]) -> None:
        """Add events for the gradients that do not come from this step's backward calls alone."""
        self.report_changes(parameters)
        if not self.keeps_copies:
            return
        applied = optimizer.update_record().applied
        followed = bool(applied) and all(backward.details is not None for backward in applied)
        found: dict[tuple[type[events.ParameterEvent], Origin | None], Masks] = {}
        sourceless = _with_nonzero_gradient(p for p in parameters if _history(p).source is None)
        sums = _gradient_checksums(sourceless)
        for parameter in parameters:
            history = _history(parameter)
            kind = _provenance(
                history, sums.get(parameter), optimizer.number, bool(applied), followed
            )
            if (
                kind is events.GradientAssigned
                and not optimizer.steps
                and not self._has_seen_a_backward
            ):
                continue  # the watch has begun between a backward and its step
            if kind is not None:
                origin = history.left_over_from if kind is events.GradientLeftOver else None
                found.setdefault((kind, origin), {})[parameter] = None
        for (kind, origin), masks in found.items():
            if kind is events.GradientEdited:
                origin = self._writes.line_of_gradient_edit(masks)
            optimizer.events.append(kind(masks, origin))

    def mark_used(self, optimizer: WatchedOptimizer, parameters: Sequence[Tracked]) -> None:
        """Note that a step has used these gradients, or that a scaler has given up on them."""
        for parameter in parameters:
            history = _history(parameter)
            history.source = history.expected = history.trail = history.left_over_from = None
            history.used_checksum, history.kept, history.clipped_in_parts = None, False, False
            history.used_by = None if parameter.tensor.grad is None else optimizer.number

    def remember_used(self, parameters: Sequence[Tracked]) -> None:
        used = [parameter for parameter in parameters if _history(parameter).used_by is not None]
        for parameter, checksum in _gradient_checksums(used).items():
            _history(parameter).used_checksum = checksum

    def _note_memory(self, parameter: Tracked) -> None:
        if parameter.tensor.grad is not None:
            self._by_memory[memory_key(parameter.tensor.grad)].add(parameter)

    def _note_writer(self, parameters: list[Tracked], writer: Origin) -> None:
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
                trail.note_writer(writer, gradient, self._budget)

    def _note_kept_by_hand(self, backward: Backward, reached: Sequence[Tracked]) -> None:
        """Add an event for gradients that outlast an update by hand, which the weights show."""
        kept: Masks = {}
        for parameter in reached:
            history, key = _history(parameter), parameter.key
            earlier = history.source and history.source.details
            if earlier and backward.details and history.expected is not None:
                now = backward.details.weights_sample[key]
                if earlier.weights_sample.get(key, now) != now:
                    kept[parameter] = None
        if kept:
            self._optimizers.by_hand.events.append(events.GradientKept(kept))

    def _note_cleared(self, pending: list[Tracked], more_will_come: bool) -> None:
        cleared = [p for p in pending if p.tensor.grad is None]
        certain = True
        if self.keeps_copies:
            nonzero = set(_with_nonzero_gradient(pending))
            zeros = [p for p in pending if p.tensor.grad is not None and p not in nonzero]
            # A gradient that backward left at zero has not been cleared, unless others have.
            if cleared or select(zeros, _expected):
                cleared += zeros
        elif more_will_come and not cleared:
            cleared, certain = [p for p in pending if _write_count(p) != _history(p).writes], False
        if not cleared:
            return
        lost = select(cleared, _expected)
        origin = self._writes.line_of_gradient_edit(lost) if lost else None
        had_content = bool(lost) and not _with_non_finite_copy(lost)
        event = events.GradientCleared(dict.fromkeys(cleared), origin, had_content=had_content)
        self._optimizers.tell(event)
        if certain and len(cleared) == len(pending):
            for optimizer in self._optimizers.holding(event.reached):
                self._fates.note_cleared(e for e in optimizer.events if isinstance(e, Backward))
        for parameter in cleared:
            parameter.observed[_History] = _History()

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
            self._optimizers.tell(events.Rescaled(dict.fromkeys(pairs), origin, factor=factor))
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
        unrecorded = [p for p in changed if p not in trails or trails[p].has_unrecorded_write]
        if not edits:
            edits = [(self._writes.line_of_gradient_edit(masks), list(masks))]
        elif unrecorded:
            edits.append((line_of_accumulation_hook(unrecorded), unrecorded))
        # A line that scales most gradients leaves the others as the odd ones.
        shown = [(origin, [p for p in own if p in masks]) for origin, own in edits]
        for origin, own in [edit for edit in shown if edit[1]] or [(edits[0][0], list(masks))]:
            self._optimizers.tell(events.GradientEdited({p: masks[p] for p in own}, origin))


def _note_left_over(backward: Backward, reached: Sequence[Tracked], fates: GradientFates) -> None:
    """Mark the gradients that hold something of another loss, whose step has been taken."""
    origins = {
        parameter: source.origin
        for parameter in reached
        if (source := _history(parameter).source) is not None
        and fates.came_to_a_step(source)
        and (source.optimizers, source.site) != (backward.optimizers, backward.site)
        and parameter.tensor.grad is not None
    }
    for parameter in select(origins, _expected):
        _history(parameter).left_over_from = origins[parameter]


def _provenance(
    history: _History, checksum: int | None, optimizer: int, after_backward: bool, followed: bool
) -> type[events.ParameterEvent] | None:
    """Return what is wrong with where a step's gradient comes from, if anything is.

    ``checksum`` is given for a gradient that has no source and is not zero.
    """
    if history.source is not None:
        if history.kept:
            return events.GradientKept
        return None if history.left_over_from is None else events.GradientLeftOver
    if checksum is None:
        return None
    by_this_step_alone = history.used_by != optimizer or not after_backward
    if by_this_step_alone and history.used_checksum == checksum:
        return events.GradientReused
    if not after_backward:
        return events.GradientAssigned
    if not followed:
        return None
    return events.GradientKept if history.kept else events.GradientEdited


def _history(parameter: Tracked) -> _History:
    history: _History | None = parameter.observed.get(_History)
    if history is None:
        history = parameter.observed[_History] = _History()
    return history


def _write_count(parameter: Tracked) -> tuple[int, int] | None:
    gradient = parameter.tensor.grad
    return None if gradient is None else private.write_count(gradient)


def _expected(parameter: Tracked) -> Tensor | None:
    copy = _history(parameter).expected
    return None if copy is None else copy.load()


def _differs(parameter: Tracked) -> Flag:
    """Compare a gradient with its copy, since torch counts no write through ``.data``."""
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
    """Return the checksum of a sample of each gradient, for the parameters that have one."""
    having = [parameter for parameter in parameters if parameter.tensor.grad is not None]
    sums = checksums(sample(g) for p in having if (g := p.gradient) is not None)
    return dict(zip(having, sums, strict=True))


def _coefficient_of_cut(parameters: Sequence[Tracked], height: float) -> float:
    gradients = [g for p in parameters if (g := p.gradient) is not None and g.numel()]
    largest = max(read_numbers(gradient.abs().max() for gradient in gradients), default=0.0)
    return height / largest if largest > height else 1.0
