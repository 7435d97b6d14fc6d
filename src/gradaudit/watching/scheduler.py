"""The only answer to "is this backward audited?", and to "do the ranks compare this step?".

Steps are chosen by a sampler, or because something has requested them.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gradaudit.numerics import thresholds
from gradaudit.watching.events import Backward, GradientFates

FIRST_AUDITED_STEPS, FIRST_COMPARED_STEPS = 2, 10  # most faults are there from the start
AUDIT_TIME_SHARE = 0.004  # of the run's own time, after those steps
SPOT_CHECK_TIME_SHARE, SPOT_CHECK_GRACE_SECONDS = 0.003, 1.0  # so a short run is checked densely
_AUDIT_GAP_SPREAD = (0.2, 1.8)  # times the mean gap, so that no loss can foresee an audit
_SHORTEST_AUDIT_SECONDS = 1e-3  # even a step that cannot be audited must wait its turn
_STEPS_FOR_AN_EXTRA_REQUEST = 2000  # once the free ones are used up
_MOST_AUDITS_TRIED = 32  # a scaler that starts high may skip twenty steps and more
_AUDITS_PER_SITE = 2  # in one step: a backward into an empty .grad, and one that adds to it
_MOST_AUDITS_PER_STEP = 24  # over all sites, and enough for an attack of twenty rounds
_MOST_BACKWARDS_RECORDED = 256  # without any step; a loop that never steps must not stay slow
_MOST_KINDS_OF_COMPILED_CALL = 32  # by then torch compiles for any size, or has given up


class Plan(NamedTuple):
    compare: bool = False  # with the other ranks, if there are any
    audit: bool = False


class Reason(Enum):
    NEW_OPTIMIZER = auto()
    CHANGE = auto()  # a layer is frozen or added, or a step has no backward
    FOLLOW_UP = auto()  # a rule, a deferred finding or a refused step needs another audit
    RAISED_ERROR = auto()  # if the caller goes on, its next step must not pass unseen
    TRIPWIRE = auto()
    NEW_HEAD = auto()  # a watch audits a loss head on the spot, and needs no later step


class Budget(NamedTuple):
    audits: int  # of the optimizer's next steps
    comparisons: int
    requests: float = math.inf  # that are granted at once; later ones only rarely
    patience: int = thresholds.STEPS_OF_PATIENCE  # steps of the run, within which it must step


BUDGETS = {
    # Meta-learning makes an optimizer for each task. These requests are counted for each line.
    Reason.NEW_OPTIMIZER: Budget(
        FIRST_AUDITED_STEPS, FIRST_COMPARED_STEPS, requests=32, patience=FIRST_AUDITED_STEPS
    ),
    Reason.CHANGE: Budget(1, 3, requests=3),
    Reason.FOLLOW_UP: Budget(1, 1),
    Reason.RAISED_ERROR: Budget(2, 2),  # the step that raised may end later, and use up one
    Reason.TRIPWIRE: Budget(1, 1, requests=32),
    Reason.NEW_HEAD: Budget(1, 1, requests=64),
}


class StepSampler:
    """Chooses steps without any request. This one takes a fixed share of the run's time."""

    first_steps = BUDGETS[Reason.NEW_OPTIMIZER]
    follows_changes = True

    def __init__(self) -> None:
        self._random = random.Random()  # seeded by the system, so that no loss can dodge it
        self._start: float | None = None
        self._audit_seconds = self._next_audit = 0.0

    def charge(self, audit_seconds: float) -> None:
        self._audit_seconds += audit_seconds

    def choose(self, step: int, steps_watched: int) -> Plan:
        if steps_watched < FIRST_COMPARED_STEPS:
            if steps_watched < FIRST_AUDITED_STEPS:
                self._audit_seconds = 0.0  # step 0 pays for imports, and would mislead
            return Plan()
        self._start = self._start or time.perf_counter()
        elapsed = time.perf_counter() - self._start
        if self._audit_seconds:
            gap = self._audit_seconds / AUDIT_TIME_SHARE
            self._next_audit = elapsed + self._random.uniform(*_AUDIT_GAP_SPREAD) * gap
            self._audit_seconds = 0.0
        if elapsed >= self._next_audit:
            self._audit_seconds = _SHORTEST_AUDIT_SECONDS
            return Plan(compare=True, audit=True)
        return Plan()


class EveryNthStep(StepSampler):
    first_steps = StepSampler.first_steps._replace(audits=1, comparisons=1)
    follows_changes = False

    def __init__(self, every: int) -> None:
        super().__init__()
        self._every = every

    def choose(self, step: int, steps_watched: int) -> Plan:
        return Plan(compare=step % self._every == 0, audit=step % self._every == 0)


@dataclass
class _Pending:
    """What has been granted to one optimizer, and not yet used."""

    audits: int = 0
    comparisons: int = 0
    until: int = 0  # on the scheduler's clock
    audits_tried: int = 0


class Scheduler:
    """An ``optimizer`` is any key. A guard's audits for tripwires have no budget."""

    def __init__(self, every: int | None, fates: GradientFates, is_guarded: bool = False) -> None:
        self.sampler = StepSampler() if every is None else EveryNthStep(every)
        self.first_step = 0  # more after a resume
        self.backwards = 0  # since the last step of any optimizer
        self._every, self._fates, self._is_guarded = every, fates, is_guarded
        self._audited: list[Backward] = []  # among those
        self._clock = 0  # counts the run's steps, whatever their numbers
        self._latest_step = -1
        self._pending: dict[Hashable, _Pending] = {}
        self._granted: Counter[tuple[Reason, Hashable]] = Counter()
        self._sampled: dict[int, Plan] = {}
        self._start = time.perf_counter()
        self._trips: dict[Hashable, tuple[int, list[range]]] = {}  # last step, and steps to record
        self._compiled_calls: set[Hashable] = set()

    def use_by_default(self, sampler: StepSampler) -> None:
        """Replace the sampler, unless the user has asked for every n-th step."""
        if self._every is None:
            self.sampler = sampler

    def request(
        self, reason: Reason, optimizer: Hashable, source: Hashable = None, is_free: bool = False
    ) -> bool:
        """Ask for the optimizer's next steps. Return whether the reason's budget grants them.

        Each ``source`` of requests has a budget of its own.
        """
        if reason is Reason.CHANGE and not self.sampler.follows_changes:
            return False
        if not (is_free or self._take_from_budget(reason, source)):
            return False
        budget = self.sampler.first_steps if reason is Reason.NEW_OPTIMIZER else BUDGETS[reason]
        pending = self._pending.setdefault(optimizer, _Pending())
        pending.audits = max(pending.audits, budget.audits)
        pending.comparisons = max(pending.comparisons, budget.comparisons)
        pending.until = max(pending.until, self._clock + budget.patience)
        pending.audits_tried = 0
        return True

    def request_return_of(self, trip: Hashable, step: int) -> None:
        """Record the steps on which what tripped a wire may come again: soon, or in its rhythm."""
        last_step, windows = self._trips.get(trip, (step, []))
        period, patience = step - last_step, BUDGETS[Reason.TRIPWIRE].patience
        is_awaited = any(step in window for window in windows)
        if self._is_guarded or (not is_awaited and self._take_from_budget(Reason.TRIPWIRE)):
            windows = [range(step + period - 1, step + period + 2)] if period else []
            if self._is_guarded or period <= patience:
                windows.append(range(step, step + patience))
        self._trips[trip] = step, windows

    def withdraw(self, trip: Hashable) -> None:
        self._trips.pop(trip, None)

    def plan(self, steps: Iterable[int], audit_seconds: float = 0.0) -> Plan:
        """Plan for the next forward, which may belong to any of these steps.

        ``audit_seconds`` are what audits have taken since the last plan.
        """
        self.sampler.charge(audit_seconds)
        compare = audit = is_awaited = False
        for step in sorted(steps):
            sampled = self.sampled(step)
            compare, audit = compare or sampled.compare, audit or sampled.audit
            is_awaited = is_awaited or (bool(self._trips) and self.awaits_a_trip(step))
        if self.has_too_many_backwards:
            return Plan()
        requested = self.requested()
        audit = audit or requested.audit or is_awaited
        return Plan(compare or requested.compare or audit, audit)

    def sampled(self, step: int) -> Plan:
        if step not in self._sampled:
            self._sampled[step] = self.sampler.choose(step, step - self.first_step)
            if len(self._sampled) > thresholds.STEPS_BETWEEN_OPTIMIZERS:
                del self._sampled[next(iter(self._sampled))]
        return self._sampled[step]

    def requested(self, optimizers: Collection[Hashable] = ()) -> Plan:
        """Return what is pending for these optimizers, or for any."""
        compare = audit = False
        for optimizer, pending in self._pending.items():
            if self._clock < pending.until and (not optimizers or optimizer in optimizers):
                compare, audit = compare or pending.comparisons > 0, audit or pending.audits > 0
        return Plan(compare or audit, audit)

    def awaits_a_trip(self, step: int) -> bool:
        return any(step in window for _, windows in self._trips.values() for window in windows)

    @property
    def has_too_many_backwards(self) -> bool:
        return self.backwards >= _MOST_BACKWARDS_RECORDED

    def is_scheduled(self, step: int, optimizers: Collection[Hashable]) -> bool:
        """Return whether a step of these optimizers is to be audited."""
        return self.requested(optimizers).audit or self.sampled(step).audit

    def grant_audit(
        self, step: int, optimizers: Collection[Hashable], site: Hashable, has_tripped: bool
    ) -> bool:
        """Decide whether a recorded backward is audited. An audit for a trip uses up budget."""
        if self.is_scheduled(step, optimizers) and self._has_room_for(site):
            return True
        return has_tripped and (self._is_guarded or self._take_from_budget(Reason.TRIPWIRE))

    def grant_audit_of_head(self) -> bool:
        return self._is_guarded or self._take_from_budget(Reason.NEW_HEAD)

    def has_time_for_spot_check(self, seconds_so_far: float) -> bool:
        elapsed = time.perf_counter() - self._start
        return seconds_so_far < SPOT_CHECK_GRACE_SECONDS + SPOT_CHECK_TIME_SHARE * elapsed

    def grant_recording(self, compiled_call: Hashable) -> bool:
        """Record a new kind of compiled call at once: its graph may never come again."""
        known = self._compiled_calls
        if compiled_call in known or len(known) >= _MOST_KINDS_OF_COMPILED_CALL:
            return False
        known.add(compiled_call)
        return True

    def backward_ended(self, backward: Backward) -> None:
        self.backwards += 1
        if backward.audit.is_complete or backward.audit.has_failed:
            self._audited.append(backward)

    def step_ended(self, optimizer: Hashable, step: int) -> None:
        self.backwards, self._audited = 0, []
        self._clock += step != self._latest_step
        self._latest_step = step
        if optimizer in self._pending:
            self._pending[optimizer].until = self._clock + thresholds.STEPS_OF_PATIENCE

    def start_step_again(self) -> None:
        """Forget this step's backward calls after an error, so that more can be audited."""
        self.backwards, self._audited = 0, []

    def consume(self, optimizer: Hashable, was_compared: bool, backwards: list[Backward]) -> None:
        """Count a step against what is pending. An audit that it could not have is tried again."""
        if (pending := self._pending.get(optimizer)) is None:
            return
        pending.comparisons = max(pending.comparisons - was_compared, 0)
        pending.audits_tried += 1
        if not backwards or any(b.audit.is_complete or b.audit.has_failed for b in backwards):
            pending.audits = max(pending.audits - 1, 0)
        elif pending.audits_tried >= _MOST_AUDITS_TRIED:
            pending.audits = 0
        if not (pending.audits or pending.comparisons):
            del self._pending[optimizer]

    def postpone(self, optimizer: Hashable) -> None:
        """Let what is pending wait until this optimizer steps. Another has taken its turn."""
        if optimizer in self._pending:
            self._pending[optimizer].until = self._clock

    def forget(self, optimizer: Hashable) -> None:
        self._pending.pop(optimizer, None)

    def _take_from_budget(self, reason: Reason, source: Hashable = None) -> bool:
        allowed = BUDGETS[reason].requests + self._clock // _STEPS_FOR_AN_EXTRA_REQUEST
        if self._granted[reason, source] >= allowed:
            return False
        self._granted[reason, source] += 1
        return True

    def _has_room_for(self, site: Hashable) -> bool:
        # The audit of a gradient that has been cleared again says nothing about the step.
        kept = [each for each in self._audited if not self._fates.was_discarded(each)]
        has_room = sum(each.site == site for each in kept) < _AUDITS_PER_SITE
        return self._every is not None or (has_room and len(self._audited) < _MOST_AUDITS_PER_STEP)
