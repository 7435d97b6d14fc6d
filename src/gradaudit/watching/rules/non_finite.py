"""NaN or infinity in the loss, the gradients or the weights, on any step.

On an accelerator the answers of several steps are sent to the host together, and read once they
have arrived. A step that a gradient scaler skips is normal, unless it skips for ever.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor, optim

from gradaudit.numerics import thresholds
from gradaudit.numerics.joined_copies import Arrival
from gradaudit.report.finding import Severity
from gradaudit.tape.origin import Origin
from gradaudit.torch_api.deepspeed import stored_part
from gradaudit.watching import events, finiteness
from gradaudit.watching.fault import Fault
from gradaudit.watching.finiteness import Finiteness
from gradaudit.watching.rules.protocol import Context, Rule
from gradaudit.watching.step_record import StepRecord, Update
from gradaudit.watching.tracked import Masks, Tracked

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
    update: Update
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
        return self.update.skipped or bool(self.update.found_inf)


class NonFinite(Rule):
    covers = "NaN and infinity"
    reads_every_step = True
    judges_updates_by_hand = True
    judges_partitioned_steps = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._step: _Step | None = None
        self._unsent: list[_Step] = []
        self._sent: list[_Step] = []  # older ones, whose answers are on their way
        self._arrival = Arrival()
        self._cause: Fault | None = None  # while the weights stay spoiled, all else follows from it
        self._masked: set[int] | None = None  # parameters that began with infinities
        self._skipped_in_a_row = 0
        self._skips_for_ever = False
        self._source_of_skips: tuple[Origin | None, str] | None = None

    def before_update(self, record: StepRecord) -> Iterator[Fault]:
        step = self._step = self._ask(record, self._weights_will_tell(record))
        is_known = step.gradients is not None and self._reads_now(record, step)
        if not is_known or self._unsent or self._sent:
            return
        _send_together([step]).wait()
        if not step.was_skipped:
            yield from self._in_loss_or_gradients(step, is_present=True)

    def after_update(self, record: StepRecord) -> Iterator[Fault]:
        is_asked = self._step is not None and self._step.update is record.update
        step = self._step if self._step is not None and is_asked else self._ask(record)
        self._step = None
        if step.gradients is None or not self._one_pass_is_enough(record):
            step.weights = Finiteness(self._weights(step.stepped))
        if step.gradients is None and step.weights is not None:
            step.gradients = Finiteness(_gradients(step.stepped) if step.weights.spoiled() else [])
        step.update = replace(step.update, optimizer=None, samples={})  # which must not linger
        self._unsent.append(step)
        self.context.log.covered("non-finite", record.step)
        if self._reads_now(record, step):
            yield from self._read_all()
        elif self._sent and self._arrival.has_happened():
            yield from self._read_sent()
        elif not self._sent and len(self._unsent) >= _STEPS_SENT_AT_ONCE:
            self._send()
        streak = self._skipped_in_a_row
        if streak in thresholds.SKIPS_AT_WHICH_TO_AUDIT:
            record.wants_audit = True

    def at_end(self, record: StepRecord) -> Iterator[Fault]:
        yield from self._read_all()
        if (
            self._skipped_in_a_row >= thresholds.SKIPS_AT_WHICH_TO_AUDIT[0]
            and not self._skips_for_ever
        ):
            item = "the end of the run: a gradient scaler skipped all of its last steps"
            self.context.log.unchecked.mark(item, record.step - self._skipped_in_a_row)
        if self._cause is not None:
            return
        unscaled = [backward for backward in record.applied if backward.scale is None]
        if unscaled:  # the run may have stopped because of this one
            last = replace(self._ask(record), backwards=unscaled)
            yield from self._in_loss_or_gradients(last, is_present=True)
        trained = [parameter for parameter in record.parameters if parameter.ever_stepped]
        if spoiled := [trained[n] for n in Finiteness(self._weights(trained)).spoiled()]:
            yield Fault("non-finite", Severity.ERROR, _WEIGHTS, _masks(spoiled, _weight))

    def _reads_now(self, record: StepRecord, step: _Step) -> bool:
        return record.checked or step.is_known or self.context.stops_bad_steps

    def _weights_will_tell(self, record: StepRecord) -> bool:
        return not self.context.stops_bad_steps and self._one_pass_is_enough(record)

    def _one_pass_is_enough(self, record: StepRecord) -> bool:
        """On the CPU each pass costs about 1% of a step, so one is spared where it can be."""
        if record.checked or self._masked or self._cause is not None or record.update is None:
            return False
        optimizer = record.update.optimizer
        on_cpu = all(finiteness.reads_are_free(parameter.tensor) for parameter in record.parameters)
        return on_cpu and type(optimizer) in _PASS_NAN_ON and record.update.found_inf is None

    def _ask(self, record: StepRecord, spares_gradients: bool = False) -> _Step:
        stepped = [p for p in record.parameters if p.tensor.grad is not None or p.is_partitioned]
        if self._masked is None:
            spoiled = Finiteness([stored_part(p.tensor) for p in record.parameters]).spoiled()
            self._masked = {record.parameters[n].key for n in spoiled}
        gradients = None if spares_gradients else Finiteness(_gradients(stepped))
        update = record.update or Update(None, Origin(()))
        applied = record.applied
        scales = [backward.scale for backward in applied if backward.scale is not None]
        return _Step(record.step, update, applied, stepped, scales, gradients)

    def _weights(self, parameters: list[Tracked]) -> list[Tensor]:
        """An infinity that a parameter began with is a mask, as among the transitions of a CRF."""
        masked = self._masked or ()
        return [
            p.weight.nan_to_num(math.nan, 0, 0) if p.key in masked else stored_part(p.tensor)
            for p in parameters
        ]

    def _send(self) -> None:
        self._sent, self._unsent = self._unsent, []
        self._arrival = _send_together(self._sent)

    def _read_all(self) -> Iterator[Fault]:
        yield from self._read_sent()
        self._send()
        yield from self._read_sent()

    def _read_sent(self) -> Iterator[Fault]:
        steps, self._sent = self._sent, []
        if steps:
            self._arrival.wait()
        for step in steps:
            if step.update.refused:
                continue
            if step.was_skipped:
                yield from self._count_skip(step)
                continue
            self._skipped_in_a_row, self._source_of_skips, self._skips_for_ever = 0, None, False
            faults = list(self._in_loss_or_gradients(step, is_present=False))
            spoiled = [step.stepped[n] for n in step.weights.spoiled()] if step.weights else []
            if spoiled and not faults and self._cause is not None:
                faults.append(replace(self._cause, step=step.number))
            elif spoiled and not faults:
                fault = Fault("non-finite", Severity.ERROR, _WEIGHTS, _masks(spoiled, _weight))
                fault.origin, fault.step = step.update.origin, step.number
                fault.label = "they are not finite after this step, though their gradient was"
                faults.append(fault)
            self._cause = replace(faults[0], parameters={}) if spoiled else None
            yield from faults

    def _in_loss_or_gradients(self, step: _Step, is_present: bool) -> Iterator[Fault]:
        """Only while the step ``is_present`` can the elements be named."""
        bad_losses = [b for b in step.backwards if b.loss is not None and b.loss.spoiled()]
        traced = [b.non_finite_source for b in step.backwards if b.non_finite_source is not None]
        spoiled = [step.stepped[n] for n in step.gradients.spoiled()] if step.gradients else []
        if not (bad_losses or traced or spoiled):
            return
        if self._cause is not None:
            yield replace(self._cause, step=step.number)
            return
        masks = _masks(spoiled, _gradient) if is_present else dict.fromkeys(spoiled)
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
            self._source_of_skips = backward.non_finite_source or self._source_of_skips
        streak, scale = self._skipped_in_a_row, min(map(float, step.scales), default=1.0)
        collapsed = scale <= thresholds.COLLAPSED_SCALE and streak >= thresholds.FEWEST_FUTILE_SKIPS
        if not collapsed and streak < thresholds.MOST_SKIPS_IN_A_ROW:
            return
        origin, label = self._source_of_skips or (step.update.origin, "the scaler skips this step")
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
    flags = [step.update.found_inf for step in steps if step.update.found_inf is not None]
    scales = [scale for step in steps for scale in step.scales]
    questions = [question for step in steps for question in step.questions]
    sent, arrival = finiteness.send_answers(questions, flags + scales)
    on_host = iter(sent)
    for step in steps:
        if step.update.found_inf is not None:
            step.update.found_inf = next(on_host)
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
