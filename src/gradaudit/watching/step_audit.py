"""The audit of one backward call of a running loop, from its tape alone."""

import math
from collections.abc import Iterator

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.examination import Examination, examine
from gradaudit.numerics import thresholds
from gradaudit.numerics.reductions import is_non_finite
from gradaudit.tape.graph import Op, Tape, lies_within
from gradaudit.tape.operators import traits_of
from gradaudit.tape.replay.forward import contents
from gradaudit.tape.store import TapeTooLargeError
from gradaudit.watching.eager_rerun import EagerRerun
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.ledger import Ledger
from gradaudit.watching.live_recording import LiveRecording
from gradaudit.watching.run_log import RunLog


def audit_backward(
    recording: LiveRecording, inventory: Inventory, log: RunLog, ledger: Ledger, step: int
) -> Examination | None:
    tape = recording.tape
    if isinstance(recording.failure, TapeTooLargeError):
        log.unchecked.mark("a step whose tape would pass max_memory", step)
        return None
    if recording.failure is not None:
        raise recording.failure
    if not any(op.outputs and op.outputs[0].name for op in tape.live) and not tape.unrecorded:
        return None  # a backward through something else
    if _scaler_overflowed(tape):
        return None  # the scaler will skip this step
    if not math.isfinite(tape.total):
        log.unchecked.mark("a step whose loss is not finite", step)
        return None
    _restrict_to_its_optimizers(recording, inventory)
    examination = examine(Analysis(tape), log.acceptance)
    _enter_in_log(examination, log, step)
    with log.unchecked.guard("compiled code", step):
        eager = EagerRerun(recording, examination.analysis, inventory).examine(log, step)
        if eager is not None:
            _enter_in_log(eager, log, step)
    if recording.dropped_no_grad_work:
        log.note("long work without gradients before a loss, such as evaluation, was not recorded")
    adaptive = {
        name
        for optimizer in inventory.optimizers
        if "eps" in optimizer.defaults
        for name in inventory.named(optimizer)
    }
    with log.unchecked.guard("the ledger", step):
        ledger.record(examination.analysis, adaptive, step)
    log.covered("audit", step)
    return examination


def _enter_in_log(examination: Examination, log: RunLog, step: int) -> None:
    for finding in examination.findings:
        log.add(finding, step)
    for item in examination.unchecked:
        log.unchecked.mark(item, step)
    if not examination.analysis.tape.escapes:
        return
    log.note("values read out with .item() or NumPy were taken to be for logging")
    with log.unchecked.guard("numbers that leave torch", step):
        for item in _numbers_that_came_back(examination.analysis):
            log.unchecked.mark(item, step)


def _restrict_to_its_optimizers(recording: LiveRecording, inventory: Inventory) -> None:
    """A critic's loss depends on the generator's weights, but is not meant to move them."""
    weights = recording.tape.weights
    reached = {name for name, weight in weights.items() if weight.observed_grad is not None}
    groups = [inventory.named(optimizer).keys() for optimizer in inventory.optimizers]
    meant = {name for group in groups if not reached.isdisjoint(group) for name in group}
    if meant and weights.keys() - meant - reached:
        recording.restrict_to(meant | reached)
        recording.tape.link()


def _scaler_overflowed(tape: Tape) -> bool:
    scaled = any(
        op.origin.outside("torch.amp.grad_scaler")
        for op in tape.live[-thresholds.OPS_AFTER_LOSS_SCALING :]
    )
    return scaled and any(is_non_finite(weight.observed_grad) for weight in tape.weights.values())


def _numbers_that_came_back(analysis: Analysis) -> Iterator[str]:
    """Only calling the loss again could judge these, but their return shows on the tape."""
    tape, sources = analysis.tape, {}
    for escape in tape.escapes:
        for number in contents(escape.value).flatten()[: thresholds.NUMBERS_COMPARED].tolist():
            sources[number] = escape
    for op in tape.live:
        if lies_within(op, analysis.black_boxes):
            continue
        earlier = [escape for escape in tape.escapes if escape.serial <= op.serial]
        if not earlier:
            continue
        for number in _ragged_constants(op):
            added_to_loss = traits_of(op.func).name in ("add", "sub") and not op.outputs[0].shape
            source = sources.get(number, earlier[-1] if added_to_loss else None)
            if source is not None and source in earlier and (line := source.origin.line()):
                yield (
                    f"a number that leaves torch at {line[0]}:{line[1]} and seems to come back "
                    "into the loss as a constant; audit() can judge it"
                )


def _ragged_constants(op: Op) -> list[float]:
    """An operation's constants, less those that look typed by hand."""
    numbers = [argument for argument in op.args if isinstance(argument, float)]
    if traits_of(op.func).name == "lift_fresh" and op.inputs[0].dtype.is_floating_point:
        numbers += contents(op.inputs[0]).flatten()[: thresholds.NUMBERS_COMPARED].tolist()
    return [
        n
        for n in numbers
        if math.isfinite(n) and abs(n - float(f"{n:.4g}")) > thresholds.TYPED_NUMBER_ERROR * abs(n)
    ]
