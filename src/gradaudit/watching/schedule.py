"""Which steps get which checks, apart from the first ones that each optimizer is owed."""

import random
import time
from dataclasses import dataclass

from gradaudit.numerics import thresholds


@dataclass(frozen=True)
class Plan:
    check: bool = False
    audit: bool = False

    def __or__(self, other: "Plan") -> "Plan":
        return Plan(self.check or other.check, self.audit or other.audit)


class Schedule:
    def __init__(self, every: int | None) -> None:
        self.every = every
        self.distributed = False
        self._random = random.Random()  # seeded by the system, so that no loss can dodge it
        self._plans: dict[int, Plan] = {}
        self._start: float | None = None
        self._check_seconds = self._last_audit = self._next_audit = 0.0
        self._surprises = 0

    @property
    def first_audits_and_checks(self) -> tuple[int, int]:
        if self.every is not None:
            return 1, 1
        return thresholds.FIRST_AUDITED_STEPS, thresholds.FIRST_CHECKED_STEPS

    def sampled(self, step: int, steps_watched: int) -> Plan:
        if step not in self._plans:
            oldest = step - thresholds.PLANS_KEPT
            self._plans = {n: plan for n, plan in self._plans.items() if n > oldest}
            self._plans[step] = self._decide(step, steps_watched)
        return self._plans[step]

    def allows_extra(self, step: int) -> bool:
        """Take one from the budget for surprises, if there is any left."""
        budget = thresholds.FREE_SURPRISES + step // thresholds.STEPS_PER_SURPRISE
        allowed = self._surprises < budget and self.every is None and not self.distributed
        self._surprises += allowed
        return allowed

    def spent(self, seconds: float, on_audit: bool) -> None:
        if on_audit:
            self._last_audit += seconds
        elif self._start is not None:
            self._check_seconds += seconds

    def _decide(self, step: int, steps_watched: int) -> Plan:
        if self.every is not None:
            return Plan(step % self.every == 0, step % self.every == 0)
        if steps_watched < thresholds.FIRST_CHECKED_STEPS:
            if steps_watched < thresholds.FIRST_AUDITED_STEPS:
                self._last_audit = 0.0  # step 0 pays for imports, and would mislead the estimate
            return Plan()
        if self.distributed:
            block, place = divmod(step, thresholds.AUDIT_GAP_ON_RANKS)
            audit = place == random.Random(block).randrange(thresholds.AUDIT_GAP_ON_RANKS)
            return Plan(audit or step % thresholds.CHECK_GAP_ON_RANKS == 0, audit)
        self._start = self._start or time.perf_counter()
        elapsed = time.perf_counter() - self._start
        if self._last_audit:
            gap = self._last_audit / thresholds.AUDIT_TIME_SHARE
            self._next_audit = elapsed + self._random.uniform(*thresholds.AUDIT_GAP_SPREAD) * gap
            self._last_audit = 0.0
        if elapsed >= self._next_audit:
            self._last_audit = thresholds.SHORTEST_AUDIT_SECONDS
            return Plan(True, True)
        allowance = thresholds.CHECK_GRACE_SECONDS + thresholds.CHECK_TIME_SHARE * elapsed
        return Plan(self._check_seconds < allowance)
