"""Which steps get which checks."""

import random
import time
from dataclasses import dataclass

_FIRST_AUDITED, _FIRST_CHECKED = 2, 10
# Shares of the run's own time that later audits and cheap checks may take.
_AUDIT_BUDGET, _CHECK_BUDGET = 0.004, 0.003
_CHECK_GRACE_SECONDS = 0.05
# A graph of a new size earns an audit: a few at once, then rarely, since some models always vary.
_FREE_SURPRISES, _STEPS_PER_SURPRISE = 3, 2000
# Ranks wait for each other, so they must choose the same steps; clocks would not agree.
_AUDIT_GAP_ON_RANKS, _CHECK_GAP_ON_RANKS = 1000, 50


@dataclass(frozen=True)
class Plan:
    check: bool = False
    audit: bool = False


class Schedule:
    def __init__(self, every: int | None) -> None:
        self.every = every
        self.audit_next = False
        self._random = random.Random()  # seeded by the system, so that no loss can dodge it
        self._plans: dict[int, Plan] = {}
        self._start: float | None = None
        self._check_seconds = self._last_audit = 0.0
        self._next_audit = 0.0
        self._audited_sizes: set[int] = set()
        self._surprises = 0
        self._surprised = False

    def plan(self, step: int, distributed: bool) -> Plan:
        if step not in self._plans:
            self._plans = {n: plan for n, plan in self._plans.items() if n > step - 4}
            plan = self._decide(step, distributed)
            self._plans[step] = Plan(True, True) if self.audit_next else plan
            self.audit_next = False
        return self._plans[step]

    def saw_graph(self, nodes: int, step: int, audited: bool) -> None:
        """A term that switches on late changes the size of the graph, which is free to count."""
        if audited and self.every is None:
            self._audited_sizes.add(nodes)
        elif nodes not in self._audited_sizes:
            self._surprised = self._surprises < _FREE_SURPRISES + step // _STEPS_PER_SURPRISE

    def spent(self, seconds: float, on_audit: bool) -> None:
        if on_audit:
            self._last_audit += seconds
        elif self._start is not None:
            self._check_seconds += seconds

    def _decide(self, step: int, distributed: bool) -> Plan:
        if self.every is not None:
            return Plan(step % self.every == 0, step % self.every == 0)
        if self._surprised and not distributed:
            self._surprised, self._surprises = False, self._surprises + 1
            return Plan(True, True)
        if step < _FIRST_CHECKED:
            if 0 < step < _FIRST_AUDITED:
                self._last_audit = 0.0  # step 0 pays for imports, and would mislead the estimate
            return Plan(True, step < _FIRST_AUDITED)
        if distributed:
            block, place = divmod(step, _AUDIT_GAP_ON_RANKS)
            audit = place == random.Random(block).randrange(_AUDIT_GAP_ON_RANKS)
            return Plan(audit or step % _CHECK_GAP_ON_RANKS == 0, audit)
        self._start = self._start or time.perf_counter()
        elapsed = time.perf_counter() - self._start
        if self._last_audit:
            gap = self._last_audit / _AUDIT_BUDGET
            self._next_audit, self._last_audit = elapsed + self._random.uniform(0.2, 1.8) * gap, 0.0
        if elapsed >= self._next_audit:
            self._last_audit = 1e-3  # even a step that cannot be audited must wait its turn
            return Plan(True, True)
        allowance = _CHECK_GRACE_SECONDS + _CHECK_BUDGET * elapsed
        return Plan(self._check_seconds < allowance)
