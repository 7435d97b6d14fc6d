"""A parameter's updates keep rounding away in its own dtype."""

from collections import Counter
from collections.abc import Iterator

from gradaudit.live.fault import Fault
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.reductions import is_non_finite, norm
from gradaudit.report.finding import Severity
from gradaudit.watching.rules.rule import Context, Covered, Result, Rule
from gradaudit.watching.step_record import StepRecord, UpdateSample

_STEPS_WITHOUT_MOVING = 4  # in a row, before updates count as lost
_STEPS_LEFT_ALONE = 8  # after a parameter has moved, to save time


class LostUpdate(Rule):
    covers = "updates that round away"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stalls: Counter[int] = Counter()
        self._rates: dict[int, float] = {}

    def after_step(self, record: StepRecord) -> Iterator[Result]:
        samples = record.samples
        yield Covered("lost-update")
        for parameter, taken in samples.items():
            self._count(parameter.key, taken)
        lost = [p for p in samples if self._stalls[p.key] >= _STEPS_WITHOUT_MOVING]
        if not lost:
            return
        # A gradient that is itself rounding noise, as of a bias before a norm, is no loss.
        sizes = {parameter: norm(taken.gradient) for parameter, taken in samples.items()}
        lost = [p for p in lost if sizes[p] > thresholds.NEGLIGIBLE_GRADIENT * max(sizes.values())]
        if lost:
            dtype = str(lost[0].tensor.dtype).removeprefix("torch.")
            summary = f"{{weights}} get gradient, but every update rounds away in {dtype}"
            yield Fault("lost-update", Severity.WARNING, summary, dict.fromkeys(lost))

    def _count(self, key: int, taken: UpdateSample) -> None:
        rate, earlier = float(taken.settings.get("lr") or 0), self._rates.get(key, 0.0)
        self._rates[key] = rate
        # In float32 a weight that stays is more likely held back on purpose: by a warm-up, or by
        # an optimizer with a rule of its own, as RAdam's first steps are.
        may_hold_back = rate > earlier > 0 or taken.stock_class is None
        warming_up = may_hold_back and not is_low_precision(eps(taken.weight.dtype))
        if self._stalls[key] < 0:
            self._stalls[key] += 1  # it moved lately, so it is left alone for a while
        elif rate and not warming_up:
            stalled = _is_stalled(taken)
            self._stalls[key] = self._stalls[key] + 1 if stalled else -_STEPS_LEFT_ALONE


def _is_stalled(taken: UpdateSample) -> bool:
    if taken.new_weight is None or is_non_finite(taken.weight):
        return False
    pushed, moved = taken.gradient.count_nonzero(), (taken.weight != taken.new_weight).sum()
    return int(moved) < thresholds.LEAST_SHARE_MOVING * int(pushed)
