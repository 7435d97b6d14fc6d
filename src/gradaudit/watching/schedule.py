"""Which steps get which checks."""

import random
import time
from dataclasses import dataclass

from gradaudit.numerics import thresholds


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
            self._plans = {
                n: plan for n, plan in self._plans.items() if n > step - thresholds.PLANS_KEPT
            }
            plan = self._decide(step, distributed)
            self._plans[step] = Plan(True, True) if self.audit_next else plan
            self.audit_next = False
        return self._plans[step]

    def saw_graph(self, nodes: int, step: int, audited: bool) -> None:
        """A term that switches on late changes the size of the graph, which is free to count."""
        if audited and self.every is None:
            self._audited_sizes.add(nodes)
        elif nodes not in self._audited_sizes:
            self._surprised = (
                self._surprises < thresholds.FREE_SURPRISES + step // thresholds.STEPS_PER_SURPRISE
            )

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
        if step < thresholds.FIRST_CHECKED_STEPS:
            if 0 < step < thresholds.FIRST_AUDITED_STEPS:
                self._last_audit = 0.0  # step 0 pays for imports, and would mislead the estimate
            return Plan(True, step < thresholds.FIRST_AUDITED_STEPS)
        if distributed:
            block, place = divmod(step, thresholds.AUDIT_GAP_ON_RANKS)
            audit = place == random.Random(block).randrange(thresholds.AUDIT_GAP_ON_RANKS)
            return Plan(audit or step % thresholds.CHECK_GAP_ON_RANKS == 0, audit)
        self._start = self._start or time.perf_counter()
        elapsed = time.perf_counter() - self._start
        if self._last_audit:
            gap = self._last_audit / thresholds.AUDIT_TIME_SHARE
            self._next_audit, self._last_audit = (
                elapsed + self._random.uniform(*thresholds.AUDIT_GAP_SPREAD) * gap,
                0.0,
            )
        if elapsed >= self._next_audit:
            self._last_audit = thresholds.SHORTEST_AUDIT_SECONDS
            return Plan(True, True)
        allowance = thresholds.CHECK_GRACE_SECONDS + thresholds.CHECK_TIME_SHARE * elapsed
        return Plan(self._check_seconds < allowance)
