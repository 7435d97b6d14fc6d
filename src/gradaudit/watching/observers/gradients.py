"""Follows each ``.grad`` from the backward that made it to the step that uses it, on every step.

Which backward a gradient came from is known at once. What it holds is known by fingerprints, so
the events that depend on that may have to wait until those have reached the host.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gradaudit.live.tracked import Masks, Tracked, gradient_prints, local
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.readings import Reading
from gradaudit.numerics.tensors import is_plain
from gradaudit.report.intent import current_mark
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.training_hooks import ClipCall
from gradaudit.watching import events
from gradaudit.watching.events import Backward, GradientFates
from gradaudit.watching.observers.gradient_changes import Change, Write, are_as_foreseen, explain
from gradaudit.watching.observers.writes import (
    is_accounted_for,
    line_of_accumulation_hook,
    memory_key,
)
from gradaudit.watching.optimizers import Optimizers, WatchedOptimizer

_ONLY_SCALE = {"mul_", "div_", "neg_"}  # so there is no need to ask whether they clamp
_MOST_WRITES = 64  # to one gradient between two looks at it; the rest count as unseen


@dataclass(slots=True)
class GradientHistory:
    source: Backward | None = None  # the last that added to it, until a step uses it
    used_by: int | None = None  # the number of the optimizer that has stepped with it since
    prints: Fingerprints | None = None  # as it was last accounted for
    write_count: tuple[int, int] | None = None  # as of then, or the start of the running backward
    writes: tuple[Write, ...] = ()  # that have been seen since
    clipped_by: tuple[Reading, ...] = ()
    clipped_in_parts: bool = False  # by a coefficient that only a collective could tell
    is_zeroed: bool = False
    cleared_at: Origin | None = None
    began_empty: bool = True  # the latest backward found nothing in it
    is_kept: bool = False  # a backward has begun while it was used and not cleared

    def account_for(self, prints: Fingerprints, gradient: Tensor | None) -> None:
        self.prints, self.write_count = prints, _write_count(gradient)
        self.writes = self.clipped_by = ()
        self.clipped_in_parts = self.is_zeroed = False


class GradientObserver:
    def __init__(self, optimizers: Optimizers, fates: GradientFates) -> None:
        self._optimizers, self._fates = optimizers, fates
        self._has_seen_a_backward = False
        self._old: Fingerprints | None = None  # of what the running backward found, if it matters
        self._by_memory: dict[int, list[Tracked]] | None = None  # made when a write needs it

    def forget_memory(self) -> None:
        self._by_memory = None

    # A backward

    def before_backward(self, parameters: Sequence[Tracked]) -> None:
        self._has_seen_a_backward = True
        for optimizer in self._optimizers.watched:
            self.report_changes(optimizer.parameters)
        old = []
        for parameter in parameters:
            history, gradient = history_of(parameter), parameter.tensor.grad
            history.write_count = _write_count(gradient)
            history.began_empty = gradient is None or history.is_zeroed
            if history.began_empty:
                history.source = history.used_by = None
                history.is_kept = False
            elif history.used_by is not None or (history.source and history.source.is_by_hand):
                history.is_kept = True
                old.append(parameter)
        self._old = gradient_prints(old) if old else None

    def reached(
        self, parameters: Sequence[Tracked], leaves: Callable[[], set[int]]
    ) -> list[Tracked]:
        """Return those to which the backward that has just run has added.

        torch counts no write through ``.data``, so a gradient whose weight is a leaf counts too.
        """
        written: list[Tracked] = []
        others: list[Tracked] = []
        for parameter in parameters:
            gradient = parameter.tensor.grad
            if gradient is not None:
                is_written = private.write_count(gradient) != history_of(parameter).write_count
                (written if is_written else others).append(parameter)
        if others and (keys := leaves()) and any(p.key in keys for p in others):
            reached = {*written, *(parameter for parameter in others if parameter.key in keys)}
            return [parameter for parameter in parameters if parameter in reached]
        return written

    def added_by_last_backward(self, parameter: Tracked) -> Tensor | None:
        """Return what that has added to its gradient, if nothing else is in it."""
        return parameter.gradient if history_of(parameter).began_empty else None

    def after_backward(
        self, backward: Backward, reached: Sequence[Tracked], delivered: Mapping[str, Tensor]
    ) -> None:
        """Take the gradients' fingerprints, and note their source.

        ``delivered`` is what a tape saw arrive, since a hook may edit ``.grad`` at once.
        """
        prints, self._by_memory = gradient_prints(reached), None
        if self._old is not None:
            self._note_kept(backward, reached, self._old)
        left_over: dict[Backward, list[Tracked]] = {}
        for parameter in reached:
            source = history_of(parameter).source
            if source is not None and self._is_another_loss(source, backward):
                left_over.setdefault(source, []).append(parameter)
        for source, parameters in left_over.items():
            self._tell_if_nonzero(events.GradientLeftOver, _prints_of(parameters), source.origin)
        for parameter in reached:
            history = history_of(parameter)
            history.source, history.used_by, history.cleared_at = backward, None, None
            history.account_for(prints, parameter.tensor.grad)
            if delivered and history.began_empty and parameter.name in delivered:
                self._note_hooks_work(parameter, delivered[parameter.name], prints)

    # Between a backward and its step

    def before_write(self, tensors: Sequence[Tensor], operation: str) -> Callable[[], None] | None:
        """Note a write to these, of which some may be gradients. Call the result after it."""
        parameters = self._owners_of(tensors)
        if not parameters:
            return None
        if operation == "zero_" and all(map(_is_whole, tensors, parameters)):
            for parameter in parameters:
                history_of(parameter).is_zeroed = True
                self.before_clearing(parameter)
            return None
        return self._follow_write(parameters, asks_if_it_clamps=operation not in _ONLY_SCALE)

    def before_replacing(self, parameter: Tracked) -> Callable[[], None] | None:
        """Note that a line is about to assign a ``.grad``. Call the result once it has."""
        self._by_memory = None
        return self._follow_write([parameter], asks_if_it_clamps=True)

    def before_new_data(self, tensor: Tensor) -> Callable[[], None] | None:
        """The same for ``tensor.data``, if that tensor is a gradient."""
        owners = self._owners_of([tensor])
        return self.before_replacing(owners[0]) if owners else None

    def before_clearing(self, parameter: Tracked) -> None:
        history = history_of(parameter)
        if history.source is not None and not history.source.is_by_hand:
            history.cleared_at = Origin.here()

    def note_clipping(self, call: ClipCall, parameters: Sequence[Tracked]) -> None:
        """Expect what torch is about to do, so that it excuses no more than that."""
        in_parts, by_value = hasattr(call.total_norm, "to_local"), call.total_norm is None
        histories = list(map(history_of, parameters))
        if by_value or any(history.writes for history in histories):
            for optimizer in self._optimizers.holding([parameter.key for parameter in parameters]):
                self.report_changes(optimizer.parameters, is_thorough=by_value)
        coefficient = None
        if by_value:
            coefficient = self._expect_cut(parameters, call.threshold)
        elif in_parts:
            for history in histories:
                history.clipped_in_parts = True
        else:
            coefficient = Reading(call.coefficient())
            for history in histories:
                history.clipped_by += (coefficient,)
        event = partial(
            events.Clipped,
            dict.fromkeys(parameters),
            Origin.here(),
            current_mark(),
            threshold=call.threshold,
            by_value=by_value,
            already_used=all(history.used_by is not None for history in histories),
        )
        self._optimizers.tell_later(
            parameters,
            lambda: [event(coefficient=None if coefficient is None else float(coefficient))],
        )

    def accept(self, parameters: Sequence[Tracked], source: Backward | None = None) -> None:
        """Take the gradients as they are: torch has unscaled them, or they come from ``source``."""
        having = [parameter for parameter in parameters if parameter.tensor.grad is not None]
        prints = gradient_prints(having)
        for parameter in having:
            history = history_of(parameter)
            if source is not None:
                history.source, history.used_by = source, None
            if history.source is not None:
                history.account_for(prints, parameter.tensor.grad)

    def report_changes(self, parameters: Sequence[Tracked], is_thorough: bool = True) -> None:
        """Add events for the changes to gradients that wait for a step, and accept them.

        Unless ``is_thorough``, gradients are looked at only if a write to one is known. Before a
        backward or a step that would not do: an old alias, a thread or a module writes unseen.
        """
        cleared, pending, is_written = [], [], False
        for parameter in parameters:
            history = history_of(parameter)
            if history.source is None:
                continue
            gradient = parameter.tensor.grad
            if gradient is None or history.is_zeroed:
                cleared.append(parameter)
                continue
            pending.append(parameter)
            if history.writes or private.write_count(gradient) != history.write_count:
                is_written = True
        if cleared:
            self._report_cleared(cleared, are_all=not pending)
        if pending and (is_written or is_thorough):
            self._report_edits(pending, gradient_prints(pending, with_norms=is_written))

    # A step

    def before_update(
        self, optimizer: WatchedOptimizer, parameters: Sequence[Tracked]
    ) -> Fingerprints:
        """Add events for gradients that are not this step's backward's. Return all their prints."""
        self.report_changes(parameters)
        prints = self.fingerprints_of(parameters)
        sourceless = [p for p in parameters if history_of(p).source is None and p.key in prints]
        # Else the watch has begun between a backward and its step.
        if sourceless and (optimizer.steps or self._has_seen_a_backward):
            self._report_sourceless(optimizer, sourceless, prints)
        return prints

    def fingerprints_of(self, parameters: Sequence[Tracked]) -> Fingerprints:
        """Return those of their gradients. The last are good if they are of just these."""
        having = [parameter for parameter in parameters if parameter.tensor.grad is not None]
        last = {own.prints if own.source else None for own in map(history_of, having)}
        prints = last.pop() if len(last) == 1 else None
        return (
            prints
            if prints is not None and len(prints.keys) == len(having)
            else gradient_prints(having)
        )

    def mark_used(self, optimizer: WatchedOptimizer, parameters: Iterable[Tracked]) -> None:
        """Note that a step has used these gradients, or that a scaler has given up on them."""
        changed = []
        for parameter in parameters:
            history, gradient = history_of(parameter), parameter.tensor.grad
            is_known = history.source is not None and not history.is_zeroed
            history.source, history.is_kept = None, False
            history.used_by = None if gradient is None else optimizer.number
            if gradient is not None and not (
                is_known and history.write_count == _write_count(gradient)
            ):
                changed.append(parameter)  # as some optimizers do, or its print is an old one
        changed = [parameter for parameter in changed if not history_of(parameter).is_zeroed]
        prints = gradient_prints(changed) if changed else None
        for parameter in changed:
            history_of(parameter).prints = prints

    def _owners_of(self, tensors: Sequence[Tensor]) -> list[Tracked]:
        """Return the parameters whose gradients these are, or share their memory with."""
        if self._by_memory is None:
            self._by_memory = {}
            for parameter in self._optimizers.all_parameters():
                if (gradient := parameter.tensor.grad) is not None:
                    self._by_memory.setdefault(memory_key(gradient), []).append(parameter)
        owners: dict[Tracked, None] = {}
        for tensor in tensors:
            sharing = self._by_memory.get(memory_key(tensor), ())
            exact = [parameter for parameter in sharing if _is_whole(tensor, parameter)]
            owners.update(dict.fromkeys(exact or sharing))
        return list(owners)

    def _follow_write(
        self, parameters: list[Tracked], asks_if_it_clamps: bool
    ) -> Callable[[], None] | None:
        origin = Origin.here()
        if is_accounted_for(origin):
            return None
        followed = []
        for parameter in parameters:
            history = history_of(parameter)
            history.is_zeroed = False
            is_due = history.source is not None and not history.source.is_by_hand
            if is_due and parameter.tensor.grad is not None and len(history.writes) < _MOST_WRITES:
                followed.append(parameter)
        if not followed:
            return None
        before = gradient_prints(followed)
        copies = {p: local(p.tensor.grad).clone() for p in followed if asks_if_it_clamps}  # type: ignore[arg-type]

        def after_write() -> None:
            after = gradient_prints(followed)
            for parameter in followed:
                if (gradient := parameter.gradient) is not None:
                    clamping = _clamping(copies[parameter], gradient) if copies else None
                    history_of(parameter).writes += (Write(origin, before, after, clamping),)

        return after_write

    def _note_hooks_work(self, parameter: Tracked, arrived: Tensor, prints: Fingerprints) -> None:
        """Take whatever has happened to a gradient since it arrived for one write, by a hook."""
        gradient, history = parameter.gradient, history_of(parameter)
        if gradient is not None and gradient.shape == arrived.shape:
            arrived, line = arrived.to(gradient.device), line_of_accumulation_hook([parameter])
            history.prints = Fingerprints([(parameter.key, arrived.to(gradient.dtype))])
            clamping = None if line is None else _clamping(arrived, gradient)
            history.writes = (Write(line, history.prints, prints, clamping),)

    def _expect_cut(self, parameters: Sequence[Tracked], height: float) -> Reading | None:
        """Expect the gradients to be clamped. Return the factor that this is for the largest."""
        gradients = {p: g for p in parameters if (g := p.gradient) is not None and g.numel()}
        prints = Fingerprints((p.key, g.clamp(-height, height)) for p, g in gradients.items())
        for parameter in gradients:
            if history_of(parameter).source is not None:
                history_of(parameter).prints = prints
        sizes = [private.largest_magnitudes([g]) for g in gradients.values()]
        largest = torch.cat([size.to(sizes[0].device) for size in sizes]).max() if sizes else None
        return None if largest is None else Reading((height / largest).clamp(max=1))

    def _report_cleared(self, cleared: list[Tracked], are_all: bool) -> None:
        origin = next(filter(None, (history_of(p).cleared_at for p in cleared)), None)
        event = partial(events.GradientCleared, dict.fromkeys(cleared), origin, current_mark())
        prints = _prints_of(cleared)

        def if_it_had_content() -> list[events.GradientCleared]:
            lost = [numbers for p, own in prints.items() if (numbers := own.of(p.key)).any()]
            had_content = bool(lost) and all(np.isfinite(numbers).all() for numbers in lost)
            return [event(had_content=True)] if had_content else []

        self._optimizers.tell_later(cleared, if_it_had_content)
        self._optimizers.tell(event())  # which backward calls a step applies cannot wait
        if are_all:
            self._fates.note_cleared(self._backwards_to(cleared))
        for parameter in cleared:
            parameter.observed[GradientHistory] = GradientHistory(
                is_zeroed=history_of(parameter).is_zeroed
            )

    def _report_edits(self, parameters: list[Tracked], now: Fingerprints) -> None:
        groups: dict[bool, list[Change]] = {}
        for parameter in parameters:
            history = history_of(parameter)
            if history.prints is not None:
                change = Change(parameter, history.prints, now, history.clipped_by, history.writes)
                groups.setdefault(history.clipped_in_parts, []).append(change)
            history.account_for(now, parameter.tensor.grad)
        mark, backwards = current_mark(), self._backwards_to(parameters)

        def find() -> list[events.ParameterEvent]:
            unforeseen = (own for own in groups.values() if not are_as_foreseen(own))
            found = [event for own in unforeseen for event in explain(own, None, mark)]
            for event in found:
                if isinstance(event, events.GradientCleared) and len(event.reached) == len(
                    parameters
                ):
                    self._fates.note_cleared(backwards)
            return found

        self._optimizers.tell_later(parameters, find)

    def _report_sourceless(
        self, optimizer: WatchedOptimizer, parameters: list[Tracked], now: Fingerprints
    ) -> None:
        if any(isinstance(event, events.NotChecked) for event in optimizer.events):
            return  # we have lost track of them
        has_backward, mark = bool(optimizer.update_record().applied), current_mark()
        histories = {
            p: (h.prints, h.used_by, h.is_kept) for p in parameters if (h := history_of(p))
        }

        def find() -> list[events.ParameterEvent]:
            found: dict[type[events.ParameterEvent], Masks] = {}
            for parameter, (used, used_by, is_kept) in histories.items():
                numbers = now.of(parameter.key)
                if not numbers.any():
                    continue
                is_same = used is not None and np.array_equal(used.of(parameter.key), numbers)
                kind: type[events.ParameterEvent] = events.GradientEdited
                if (
                    is_same
                    and used_by is not None
                    and (used_by != optimizer.number or not has_backward)
                ):
                    kind = events.GradientReused
                elif not has_backward:
                    kind = events.GradientAssigned
                elif is_kept:
                    kind = events.GradientKept
                found.setdefault(kind, {})[parameter] = None
            return [kind(masks, None, mark) for kind, masks in found.items()]

        optimizer.add_later(find)

    def _note_kept(self, backward: Backward, reached: Sequence[Tracked], old: Fingerprints) -> None:
        """Add an event for gradients that have outlasted a step. By hand, the weights show that."""
        kept = [parameter for parameter in reached if parameter.key in old]
        if not backward.is_by_hand:
            self._tell_if_nonzero(events.GradientKept, dict.fromkeys(kept, old), None)
            return
        sources = {parameter: history_of(parameter).source for parameter in kept}

        def find() -> list[events.GradientKept]:
            moved = [
                p
                for p, source in sources.items()
                if source and source.weights_differ(backward, p.key)
            ]
            masks: Masks = {parameter: None for parameter in moved if old.of(parameter.key).any()}
            return [events.GradientKept(masks, mark=None)] if masks else []

        self._optimizers.by_hand.add_later(find)

    def _is_another_loss(self, source: Backward, backward: Backward) -> bool:
        """Return whether a gradient holds something of another loss, whose step has been taken."""
        if not self._fates.came_to_a_step(source):
            return False
        return (source.optimizers, source.site) != (backward.optimizers, backward.site)

    def _tell_if_nonzero(
        self,
        kind: type[events.ParameterEvent],
        prints: Mapping[Tracked, Fingerprints],
        origin: Origin | None,
    ) -> None:
        mark = current_mark()

        def find() -> list[events.ParameterEvent]:
            masks: Masks = {p: None for p, own in prints.items() if own.of(p.key).any()}
            return [kind(masks, origin, mark)] if masks else []

        self._optimizers.tell_later(prints, find)

    def _backwards_to(self, parameters: Collection[Tracked]) -> list[Backward]:
        holding = self._optimizers.holding([parameter.key for parameter in parameters])
        return [event for each in holding for event in each.events if isinstance(event, Backward)]


def history_of(parameter: Tracked) -> GradientHistory:
    history: GradientHistory | None = parameter.observed.get(GradientHistory)
    if history is None:
        history = parameter.observed[GradientHistory] = GradientHistory()
    return history


def _prints_of(parameters: Iterable[Tracked]) -> dict[Tracked, Fingerprints]:
    return {p: prints for p in parameters if (prints := history_of(p).prints) is not None}


def _write_count(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else private.write_count(gradient)


def _is_whole(tensor: Tensor, parameter: Tracked) -> bool:
    """Return whether a tensor is all of the parameter's gradient, as its ``.data`` is."""
    gradient = parameter.tensor.grad
    if gradient is tensor or gradient is None or not (is_plain(tensor) and is_plain(gradient)):
        return gradient is tensor
    return (tensor.data_ptr(), tensor.numel()) == (gradient.data_ptr(), gradient.numel())


def _clamping(old: Tensor, new: Tensor) -> Reading | None:
    if old.shape != new.shape or new.is_complex() or not new.numel():
        return None
    (low, high), old = new.aminmax(), old.to(new.dtype)
    only_clamps = (old.clamp(low, high) == new).all().to(new.dtype)
    return Reading(torch.stack([only_clamps, low, high, *old.aminmax()]))
