"""NaN or infinity in the loss, the gradients or the weights, on any step.

On an accelerator the answers of several steps are sent to the host together, and read once they
have arrived. A step that a gradient scaler skips is normal, unless it skips for ever.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor, optim

from gradaudit.live.fault import Fault
from gradaudit.live.tracked import Masks, Tracked
from gradaudit.numerics.joined_copies import Arrival
from gradaudit.report.finding import Severity
from gradaudit.report.unchecked import UncheckedItem
from gradaudit.tape.origin import Origin
from gradaudit.torch_api.deepspeed import stored_part
from gradaudit.watching import events, finiteness
from gradaudit.watching.finiteness import Finiteness
from gradaudit.watching.rules.rule import AuditRequest, Context, Covered, Result, Rule
from gradaudit.watching.step_record import Outcome, StepRecord

_SKIPS_AT_WHICH_TO_AUDIT = (8, 16, 24)  # in a row: to have the line ready if they never end
# No overflow survives this scale. From torch's first scale it takes 26 skips to get there.
_COLLAPSED_SCALE, _FEWEST_FUTILE_SKIPS = 2.0**-10, 10
_MOST_SKIPS_IN_A_ROW = 100  # for a scale that falls slowly or not at all

_STEPS_SENT_AT_ONCE = 10  # each copy costs a few launches of kernels
# These turn a gradient that is not finite into a weight that is not.
_PASS_NAN_ON = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop)
_LOSS = "the loss is NaN or infinite, and its gradient goes to {weights}"
_GRADIENT = "the loss is finite, yet the gradient of {weights} is NaN or infinite"
_WEIGHTS = "NaN or infinity has appeared in {weights}"
_FOR_EVER = "the scaler skips every step, so {weights} are no longer trained"


@dataclass
class _Step:
    """The questions put about one step."""

    number: int
    origin: Origin | None
    outcome: Outcome
    found_inf: Tensor | None
    backwards: list[events.Backward]
    stepped: list[Tracked]
    scales: list[Tensor]  # that a gradient scaler gave its losses
    gradients: Finiteness | None  # None while the weights are to answer for them
    weights: Finiteness | None = None

    @property
    def questions(self) -> list[Finiteness]:
        return list(filter(None, [self.gradients, self.weights, *(b.loss for b in self.backwards)]))

    @property
    def is_known(self) -> bool:
        return all(question.is_known for question in self.questions)

    @property
    def was_skipped(self) -> bool:
        return self.outcome is not Outcome.APPLIED or bool(self.found_inf)


class _Unanswered:
    """The steps whose answers are still on a device, or on their way from it. Oldest first."""

    def __init__(self) -> None:
        self._sent: list[_Step] = []
        self._unsent: list[_Step] = []
        self._arrival = Arrival()

    @property
    def is_empty(self) -> bool:
        return not (self._sent or self._unsent)

    def add(self, step: _Step, waits: bool) -> list[_Step]:
        """Add a step, and return those that are answered by now. With ``waits``, all are."""
        if step.is_known and self.is_empty:
            return [step]
        self._unsent.append(step)
        if waits or step.is_known:
            return self.wait_for_all()
        if self._sent and self._arrival.has_happened():
            answered, self._sent = self._sent, []
            return answered
        if not self._sent and len(self._unsent) >= _STEPS_SENT_AT_ONCE:
            self._sent, self._unsent = self._unsent, []
            self._arrival = _send_together(self._sent)
        return []

    def wait_for_all(self) -> list[_Step]:
        sent, unsent, self._sent, self._unsent = self._sent, self._unsent, [], []
        _send_together(unsent).wait()
        if sent:
            self._arrival.wait()
        return sent + unsent


class NonFinite(Rule):
    covers = "NaN and infinity"
    reads_every_step = True
    judges_updates_by_hand = True
    judges_partitioned_steps = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._step: _Step | None = None
        self._unanswered = _Unanswered()
        # While the weights stay non-finite, all else follows from this.
        self._cause: Fault | None = None
        self._masked: set[int] | None = None  # parameters that began with infinities
        self._skipped_in_a_row = 0
        self._skips_for_ever = False
        self._source_of_skips: tuple[Origin | None, str] | None = None

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        weights_will_tell = not self.context.stops_bad_steps and self._one_pass_is_enough(record)
        step = self._step = self._ask(record, spares_gradients=weights_will_tell)
        if step.gradients is None or not self._unanswered.is_empty:
            return
        if not step.is_known:
            if not (record.is_checked or self.context.stops_bad_steps):
                return
            _send_together([step]).wait()
        if not step.was_skipped:
            yield from self._in_loss_or_gradients(step, is_present=True)

    def after_step(self, record: StepRecord) -> Iterator[Result]:
        step, self._step = self._step, None
        if step is None or step.number != record.step:
            step = self._ask(record)
        step.outcome = record.outcome
        if step.gradients is None or not self._one_pass_is_enough(record):
            step.weights = Finiteness(self._weights(step.stepped))
        if step.gradients is None and step.weights is not None:
            step.gradients = Finiteness(
                _gradients(step.stepped) if step.weights.non_finite() else []
            )
        yield Covered("non-finite")
        waits = record.is_checked or self.context.stops_bad_steps
        yield from self._judge(self._unanswered.add(step, waits))
        if self._skipped_in_a_row in _SKIPS_AT_WHICH_TO_AUDIT:
            yield AuditRequest()

    def at_end(self, record: StepRecord) -> Iterator[Result]:
        yield from self._judge(self._unanswered.wait_for_all())
        if self._skipped_in_a_row >= _SKIPS_AT_WHICH_TO_AUDIT[0] and not self._skips_for_ever:
            item = "the end of the run: a gradient scaler skipped all of its last steps"
            yield UncheckedItem(item, step=record.step - self._skipped_in_a_row)
        if self._cause is not None:
            return
        unscaled = [backward for backward in record.applied if backward.scale is None]
        if unscaled:  # the run may have stopped because of this one
            last = replace(self._ask(record), backwards=unscaled)
            yield from self._in_loss_or_gradients(last, is_present=True)
        trained = [parameter for parameter in record.parameters if parameter.ever_stepped]
        if non_finite := [trained[n] for n in Finiteness(self._weights(trained)).non_finite()]:
            yield Fault("non-finite", Severity.ERROR, _WEIGHTS, _masks(non_finite, _weight))

    def _one_pass_is_enough(self, record: StepRecord) -> bool:
        """Return whether the gradients and the weights need not both be read.

        On the CPU each pass costs about 1% of a step.
        """
        if record.is_checked or self._masked or self._cause is not None:
            return False
        if type(record.optimizer) not in _PASS_NAN_ON or record.found_inf is not None:
            return False
        return all(finiteness.reads_are_free(parameter.tensor) for parameter in record.parameters)

    def _ask(self, record: StepRecord, spares_gradients: bool = False) -> _Step:
        stepped = [p for p in record.parameters if p.tensor.grad is not None or p.is_partitioned]
        if self._masked is None:
            non_finite = Finiteness([stored_part(p.tensor) for p in record.parameters]).non_finite()
            self._masked = {record.parameters[n].key for n in non_finite}
        gradients = None if spares_gradients else Finiteness(_gradients(stepped))
        applied = record.applied
        scales = [backward.scale for backward in applied if backward.scale is not None]
        how = record.origin, record.outcome, record.found_inf
        return _Step(record.step, *how, applied, stepped, scales, gradients)

    def _weights(self, parameters: list[Tracked]) -> list[Tensor]:
        """Return their numbers, less the infinities that they began with: a CRF masks that way."""
        masked = self._masked or ()
        return [
            p.weight.nan_to_num(math.nan, 0, 0) if p.key in masked else stored_part(p.tensor)
            for p in parameters
        ]

    def _judge(self, steps: list[_Step]) -> Iterator[Fault]:
        for step in steps:
            if step.outcome is Outcome.REFUSED:
                continue
            if step.was_skipped:
                yield from self._count_skip(step)
                continue
            self._skipped_in_a_row, self._source_of_skips, self._skips_for_ever = 0, None, False
            faults = list(self._in_loss_or_gradients(step, is_present=False))
            non_finite = (
                [step.stepped[n] for n in step.weights.non_finite()] if step.weights else []
            )
            if non_finite and not faults and self._cause is not None:
                faults.append(replace(self._cause, step=step.number))
            elif non_finite and not faults:
                fault = Fault("non-finite", Severity.ERROR, _WEIGHTS, _masks(non_finite, _weight))
                fault.origin, fault.step = step.origin, step.number
                fault.label = "they are not finite after this step, though their gradient was"
                faults.append(fault)
            self._cause = replace(faults[0], parameters={}) if non_finite else None
            yield from faults

    def _in_loss_or_gradients(self, step: _Step, is_present: bool) -> Iterator[Fault]:
        """Yield the fault in a step's loss or gradient, with its elements if it ``is_present``."""
        bad_losses = [b for b in step.backwards if b.loss is not None and b.loss.non_finite()]
        traced = [source for b in step.backwards if (source := b.audit.non_finite_source)]
        non_finite = (
            [step.stepped[n] for n in step.gradients.non_finite()] if step.gradients else []
        )
        if not (bad_losses or traced or non_finite):
            return
        if self._cause is not None:
            yield replace(self._cause, step=step.number)
            return
        masks = _masks(non_finite, _gradient) if is_present else dict.fromkeys(non_finite)
        summary = _LOSS if bad_losses else _GRADIENT
        fault = Fault("non-finite", Severity.ERROR, summary, masks or dict.fromkeys(step.stepped))
        fault.step = step.number
        if traced:
            fault.origin, fault.label = traced[0]
        else:
            fault.advice = "this step was not audited; with every=1 a watch names the line"
        yield fault

    def _count_skip(self, step: _Step) -> Iterator[Fault]:
        self._skipped_in_a_row += 1
        for backward in step.backwards:
            self._source_of_skips = backward.audit.non_finite_source or self._source_of_skips
        streak, scale = self._skipped_in_a_row, min(map(float, step.scales), default=1.0)
        collapsed = scale <= _COLLAPSED_SCALE and streak >= _FEWEST_FUTILE_SKIPS
        if not collapsed and streak < _MOST_SKIPS_IN_A_ROW:
            return
        origin, label = self._source_of_skips or (step.origin, "the scaler skips this step")
        fault = Fault("non-finite", Severity.ERROR, _FOR_EVER, dict.fromkeys(step.stepped), origin)
        first = step.number - streak + 1
        fault.label, fault.step = label, step.number if self._skips_for_ever else first
        self._skips_for_ever = True
        fault.evidence = (
            f"it has skipped {streak} in a row, since step {first:,}, and the "
            f"gradient is still not finite at a scale of {scale:.2g}"
        )
        yield fault


def _send_together(steps: list[_Step]) -> Arrival:
    """Start one copy to the host of all that is asked of these steps."""
    if all(step.is_known for step in steps):
        return Arrival()
    flags = [step.found_inf for step in steps if step.found_inf is not None]
    scales = [scale for step in steps for scale in step.scales]
    questions = [question for step in steps for question in step.questions]
    sent, arrival = finiteness.send_answers(questions, flags + scales)
    on_host = iter(sent)
    for step in steps:
        if step.found_inf is not None:
            step.found_inf = next(on_host)
    for step in steps:
        step.scales = [next(on_host) for _ in step.scales]
    return arrival


def _gradients(parameters: list[Tracked]) -> list[Tensor]:
    return [gradient for p in parameters if (gradient := p.tensor.grad) is not None]


def _weight(parameter: Tracked) -> Tensor | None:
    return parameter.weight


def _gradient(parameter: Tracked) -> Tensor | None:
    return parameter.gradient


def _masks(parameters: list[Tracked], read: Callable[[Tracked], Tensor | None]) -> Masks:
    tensors = {parameter: read(parameter) for parameter in parameters}
    return {p: None if tensor is None else ~tensor.isfinite() for p, tensor in tensors.items()}
