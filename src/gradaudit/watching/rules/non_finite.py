"""NaN or infinity in the loss, the gradients, the weights or the buffers, on any step.

A step that a gradient scaler skips is normal, unless it skips for ever.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradaudit.live.fault import Fault
from gradaudit.live.tracked import Masks
from gradaudit.numerics.fingerprints import Fingerprints, Flags
from gradaudit.report.finding import Severity
from gradaudit.report.unchecked import UncheckedItem
from gradaudit.tape.origin import Origin
from gradaudit.watching.events import GradientEdited
from gradaudit.watching.rules.rule import AuditRequest, Context, Covered, Result, Rule, Steps
from gradaudit.watching.step_record import Outcome, StepRecord

_SKIPS_AT_WHICH_TO_AUDIT = (8, 16, 24)  # in a row: to have the line ready if they never end
# No overflow survives this scale. From torch's first scale it takes 26 skips to get there.
_COLLAPSED_SCALE, _FEWEST_FUTILE_SKIPS = 2.0**-10, 10
_MOST_SKIPS_IN_A_ROW = 100  # for a scale that falls slowly or not at all
_MOST_BUFFERS_NAMED = 3

_LOSS = "the loss is NaN or infinite, and its gradient goes to {weights}"
_GRADIENT = "the loss is finite, yet the gradient of {weights} is NaN or infinite"
_WEIGHTS = "NaN or infinity has appeared in {weights}"
_BUFFERS = "NaN has appeared in buffers of the model, which no skipped step takes back"
_FOR_EVER = "the scaler skips every step, so {weights} are no longer trained"
_COVERED = Covered("non-finite")


class NonFinite(Rule):
    covers = "NaN and infinity"
    reads = Steps.ALL
    judges_updates_by_hand = True
    judges_partitioned_steps = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # While the weights stay non-finite, all else follows from this.
        self._cause: Fault | None = None
        self._masked: dict[int, Flags] | None = None  # the infinities that parameters began with
        self._has_nan: dict[int, bool] = {}  # each buffer, when it was last looked at
        self._fault_of_step: Fault | None = None
        self._skipped_in_a_row = 0
        self._skips_for_ever = False
        self._source_of_skips: tuple[Origin | None, str] | None = None

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        is_applied = record.outcome is Outcome.APPLIED
        self._fault_of_step = self._in_loss_or_gradients(record) if is_applied else None
        buffers = self._in_buffers(record)
        if (fault := self._fault_of_step or (None if self._cause else buffers)) is not None:
            yield fault

    def after_step(self, record: StepRecord) -> Iterator[Result]:
        yield _COVERED
        if record.outcome is Outcome.OVERFLOWED:
            yield from self._count_skip(record)
        elif record.outcome is Outcome.APPLIED:
            self._skipped_in_a_row, self._source_of_skips, self._skips_for_ever = 0, None, False
            yield from self._in_weights(record)
        else:  # a guard may have put the buffers back
            self._has_nan |= _nan_by_buffer(record)
        if self._skipped_in_a_row in _SKIPS_AT_WHICH_TO_AUDIT:
            yield AuditRequest()

    def at_end(self, record: StepRecord) -> Iterator[Result]:
        if self._skipped_in_a_row >= _SKIPS_AT_WHICH_TO_AUDIT[0] and not self._skips_for_ever:
            item = "the end of the run: a gradient scaler skipped all of its last steps"
            yield UncheckedItem(item, step=record.step - self._skipped_in_a_row)
        if self._cause is not None:
            return
        unscaled = [backward for backward in record.applied if backward.scale is None]
        if unscaled and (fault := self._in_loss_or_gradients(record.with_fields(events=unscaled))):
            yield fault  # the run may have stopped because of this one
        if record.earlier_steps and (masks := self._spoiled_weights(record)):
            yield Fault("non-finite", Severity.ERROR, _WEIGHTS, masks)

    def _in_loss_or_gradients(self, record: StepRecord) -> Fault | None:
        if not record.has_non_finite_gradient:
            return None
        if self._cause is not None:
            return replace(self._cause)
        masks: Masks = {}
        if (prints := record.gradients) is not None:
            spoiled = [p for p in record.parameters if p.key in set(prints.non_finite())]
            masks = {p: p.spread(prints, ~np.isfinite(prints.of(p.key))) for p in spoiled}
        is_in_loss = any(b.loss is not None and b.loss.non_finite() for b in record.applied)
        summary = _LOSS if is_in_loss else _GRADIENT
        fault = Fault("non-finite", Severity.ERROR, summary, masks or record.reached)
        if (source := record.source_of_non_finite) is not None:
            fault.origin, fault.label = source
        elif not record.all(GradientEdited):
            fault.advice = "this step could not be run again; a guard or every=1 names the line"
        return fault

    def _in_buffers(self, record: StepRecord) -> Fault | None:
        """One that has a NaN when it is first met may be "not yet set", or of an earlier run."""
        earlier, now = self._has_nan, _nan_by_buffer(record)
        self._has_nan = now
        if not any(now.values()):
            return None
        is_old_if_unknown = not record.has_non_finite_gradient
        new = [key for key in now if now[key] and not earlier.get(key, is_old_if_unknown)]
        if not new:
            return None
        names = sorted(record.buffer_names[key] for key in new)
        fault = Fault("non-finite", Severity.ERROR, _BUFFERS, {})
        fault.origin, fault.label = record.source_of_non_finite or (None, "")
        fault.evidence = f"it is in {', '.join(names[:_MOST_BUFFERS_NAMED])}"
        fault.advice = "evaluation will give NaN; keep this batch from the model, or reset them"
        return fault

    def _in_weights(self, record: StepRecord) -> Iterator[Fault]:
        masks, fault = self._spoiled_weights(record), self._fault_of_step
        if masks and fault is None and self._cause is not None:
            yield (fault := replace(self._cause))
        elif masks and fault is None:
            fault = Fault("non-finite", Severity.ERROR, _WEIGHTS, masks, record.origin)
            fault.label = "they are not finite after this step, though their gradient was"
            yield fault
        self._cause = replace(fault, parameters={}) if masks and fault else None

    def _spoiled_weights(self, record: StepRecord) -> Masks:
        """Leave out the infinities that they began with: a CRF masks that way."""
        prints = record.weights_after
        if prints is None:
            return {}
        if self._masked is None:
            first = record.weights_before or prints
            self._masked = {key: _infinities(first, key) for key in first.non_finite()}
        masks, keys = Masks(), set(prints.non_finite())
        for parameter in (p for p in record.parameters if p.key in keys) if keys else ():
            spoiled, masked = (
                ~np.isfinite(prints.of(parameter.key)),
                self._masked.get(parameter.key),
            )
            if masked is not None and masked.shape == spoiled.shape:
                spoiled &= ~(masked & _infinities(prints, parameter.key))
            if spoiled.any():
                masks[parameter] = parameter.spread(prints, spoiled)
        return masks

    def _count_skip(self, record: StepRecord) -> Iterator[Fault]:
        self._skipped_in_a_row += 1
        self._source_of_skips = record.source_of_non_finite or self._source_of_skips
        scales = (float(backward.scale) for backward in record.applied if backward.scale)
        streak, scale = self._skipped_in_a_row, min(scales, default=1.0)
        collapsed = scale <= _COLLAPSED_SCALE and streak >= _FEWEST_FUTILE_SKIPS
        if not collapsed and streak < _MOST_SKIPS_IN_A_ROW:
            return
        origin, label = self._source_of_skips or (record.origin, "the scaler skips this step")
        fault = Fault("non-finite", Severity.ERROR, _FOR_EVER, record.reached, origin)
        first = record.step - streak + 1
        fault.label, fault.step = label, record.step if self._skips_for_ever else first
        self._skips_for_ever = True
        fault.evidence = (
            f"it has skipped {streak} in a row, since step {first:,}, and the "
            f"gradient is still not finite at a scale of {scale:.2g}"
        )
        yield fault


def _nan_by_buffer(record: StepRecord) -> dict[int, bool]:
    """An infinity does not count: it is how a mask or a running minimum begins."""
    if (prints := record.buffers) is None:
        return {}
    found = dict.fromkeys(prints.keys, False)
    for key in prints.non_finite():
        found[key] = prints.is_exact(key) and bool(np.isnan(prints.of(key)).any())
    return found


def _infinities(prints: Fingerprints, key: int) -> Flags:
    """A projection of infinities may be NaN."""
    numbers = prints.of(key)
    return np.isinf(numbers) if prints.is_exact(key) else ~np.isfinite(numbers)
