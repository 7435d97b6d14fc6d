"""Updates that move nothing: they round away in a parameter's dtype, or the rate has died away."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from gradaudit.live.fault import Fault
from gradaudit.live.tracked import Tracked
from gradaudit.numerics import thresholds
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.report.finding import Severity
from gradaudit.watching.rules.rule import Context, Covered, Result, Rule, Steps
from gradaudit.watching.step_record import StepRecord

_STEPS_WITHOUT_MOVING = 4  # in a row, before the updates of a weight that never moved count as lost
# The end of a cosine schedule moves nothing either, but it is short.
_FEWEST_IDLE_STEPS, _LEAST_IDLE_SHARE = 20, 0.2
_DEAD_RATE = 1e-3  # of the highest. At a higher one, weights that stay have converged
_COVERED = Covered("lost-update")


class LostUpdate(Rule):
    covers = "updates that round away"
    reads = Steps.APPLIED

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._moving: set[int] = set()  # the keys of parameters that a step has moved
        self._stalls: Counter[int] = Counter()
        self._rates: list[float] = []
        self._highest_rate, self._idle_steps = 0.0, 0

    def after_step(self, record: StepRecord) -> Iterator[Result]:
        before, after, gradients = record.weights_before, record.weights_after, record.gradients
        if before is None or after is None or gradients is None:
            return
        yield _COVERED
        earlier_rates, self._rates = self._rates, list(record.rates)
        yield from self._dead_rate(
            record, is_idle=before.equals(after) and bool(gradients.numbers.any())
        )
        if self._moving.issuperset(gradients.keys) or record.optimizer is None:
            return
        rates = _rates_by_key(record, earlier_rates)
        for key in set(gradients.keys) - self._moving:
            if (
                key in rates
                and key in before
                and key in after
                and before.form(key) == after.form(key)
            ):
                self._count(key, record, *rates[key])
        lost = [p for p in record.parameters if self._stalls[p.key] >= _STEPS_WITHOUT_MOVING]
        if lost := _with_real_gradient(lost, gradients):
            dtype = str(lost[0].tensor.dtype).removeprefix("torch.")
            summary = f"{{weights}} get gradient, but every update rounds away in {dtype}"
            yield Fault("lost-update", Severity.WARNING, summary, dict.fromkeys(lost))

    def at_end(self, record: StepRecord) -> Iterator[Result]:
        """A rate that is still 0 may be a warm-up, until the run ends."""
        if not self._highest_rate and self._idle_steps >= _FEWEST_IDLE_STEPS:
            yield self._idle_fault(record)

    def _dead_rate(self, record: StepRecord, is_idle: bool) -> Iterator[Fault]:
        rate = max(record.rates, default=0.0)
        self._highest_rate = max(self._highest_rate, rate)
        is_dead = bool(record.rates) and rate <= _DEAD_RATE * self._highest_rate
        self._idle_steps = self._idle_steps + 1 if is_idle and is_dead else 0
        enough = max(_FEWEST_IDLE_STEPS, _LEAST_IDLE_SHARE * record.earlier_steps)
        if self._highest_rate and self._idle_steps >= enough:
            yield self._idle_fault(record)

    def _idle_fault(self, record: StepRecord) -> Fault:
        summary = "the learning rate is too small to move any of {weights}"
        trained = dict.fromkeys(p for p in record.parameters if p.ever_stepped)
        fault = Fault("lost-update", Severity.WARNING, summary, {**trained})
        fault.advice = (
            "check how often the schedule is stepped, and how long it was told the run is"
        )
        fault.evidence = (
            f"none has moved for {self._idle_steps:,} steps, at a rate of "
            f"{max(self._rates, default=0.0):.2g}; the highest was {self._highest_rate:.2g}"
        )
        return fault

    def _count(self, key: int, record: StepRecord, rate: float, earlier_rate: float) -> None:
        assert record.weights_before and record.weights_after and record.gradients
        old, new = record.weights_before.of(key), record.weights_after.of(key)
        moved, pushed = np.count_nonzero(old != new), np.count_nonzero(record.gradients.of(key))
        # In float32 a weight that stays is more likely held back on purpose: by a warm-up, or by
        # an optimizer with a rule of its own, as RAdam's first steps are.
        may_hold_back = rate > earlier_rate > 0 or not record.has_stock_rule
        is_narrow = is_low_precision(eps(record.weights_after.form(key)[1]))
        if pushed and moved >= thresholds.LEAST_SHARE_MOVING * pushed:
            self._moving.add(key)
            del self._stalls[key]
        elif pushed and rate and (is_narrow or not may_hold_back):
            self._stalls[key] += 1


def _rates_by_key(record: StepRecord, earlier: list[float]) -> dict[int, tuple[float, float]]:
    """Return each parameter's rate on this step and on the one before."""
    assert record.optimizer is not None
    rates = zip(record.optimizer.param_groups, record.rates, earlier or record.rates, strict=False)
    return {id(tensor): (rate, old) for group, rate, old in rates for tensor in group["params"]}


def _with_real_gradient(parameters: list[Tracked], gradients: Fingerprints) -> list[Tracked]:
    """A gradient that is itself rounding noise, as of a bias before a norm, is no loss."""
    if not parameters:
        return []
    sizes = {key: gradients.size_of(key, gradients.of(key)) for key in gradients.keys}
    least = thresholds.NEGLIGIBLE_GRADIENT * max(sizes.values())
    return [parameter for parameter in parameters if sizes.get(parameter.key, 0.0) > least]
