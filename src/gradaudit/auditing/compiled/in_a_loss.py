"""Judges the compiled code in a loss that an audit may call, and finds the line to blame."""

from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress

import torch

from gradaudit.auditing.compiled.comparison import LABEL, RULE, Comparison, Mismatch
from gradaudit.auditing.compiled.program import CallError, Mode, Program
from gradaudit.auditing.loss import Loss
from gradaudit.auditing.operator_trial import Trial
from gradaudit.auditing.progress import show_progress
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity, percent
from gradaudit.report.report import Report
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import Kind, Tape
from gradaudit.tape.origin import Origin, any_is_compiled
from gradaudit.torch_api import compiler
from gradaudit.torch_api.patches import applied
from gradaudit.torch_api.training_hooks import compiled_call_patches

_MOST_LINES_TRIED = 8  # past this the first is named; the verdict stands
_NOTE = "compiled code was audited in its eager form, and then run and held against that"


def check_compiled_code(
    loss: Loss, tape: Tape, acceptance: Acceptance, report: Report, trial: Trial | None
) -> None:
    """Add to a report on the eager form of a loss what its compiled form does differently."""
    assert loss.recording is not None
    # A loss that takes a gradient uses the backward of code whose value it may not use.
    ops = tape.ops if loss.recording.builder.has_inner_backward else tape.live
    origins = [op.origin for op in ops if op.kind is Kind.COMPUTE]
    origins += loss.compiled_in_backward
    if not any_is_compiled(origins):
        return
    show_progress("running the compiled code")
    callers = _callers(origins)
    subject = f"the compiled code{callers[0].at_line()}"
    if any(op.traits.communicates for op in tape.live):
        raise UncheckedError(f"{subject}: its loss communicates, so one rank cannot run it alone")
    program = Program(loss, tape, subject)
    has_other_inputs = trial is not None and (trial.frozen is not None or bool(trial.strides))
    with compiler.apart_from_the_users_graphs() if has_other_inputs else nullcontext():
        comparison = Comparison(program, report.findings)
        mismatch = comparison.of_a_new_call()
        report.coverage.notes += [_NOTE, *comparison.notes]
        if mismatch is None:
            return
        origin = _culprit(callers, program, comparison, mismatch)
    finding = _finding(mismatch, program, origin, on_operator=trial is not None)
    acceptance.apply(finding, origin.scopes(), origin.mark)
    report.findings.append(finding)


def _callers(origins: list[Origin]) -> list[Origin]:
    """The lines that call compiled code, each once."""
    callers = filter(None, (origin.outside(compiler.WRAPPER_MODULE) for origin in origins))
    return list({caller.instruction(): caller for caller in callers}.values())


def _culprit(
    callers: list[Origin], program: Program, comparison: Comparison, mismatch: Mismatch
) -> Origin:
    """The first line whose compiled code changes the result while all other code is eager."""
    if len(callers) == 1:
        return callers[0]
    for caller in callers[:_MOST_LINES_TRIED]:
        with suppress(CallError):
            with _compiled_only_at(caller):
                result = program.run(Mode.COMPILED)
            if comparison.differs_in(result, mismatch.wrong):
                return caller
    return callers[0]


def _compiled_only_at(caller: Origin) -> AbstractContextManager[None]:
    stances = ExitStack()

    def entering(*_: object) -> None:
        if Origin.here().instruction() != caller.instruction():
            stances.enter_context(compiler.eagerly())

    return applied(compiled_call_patches(entering, lambda _: stances.close()))


def _finding(mismatch: Mismatch, program: Program, origin: Origin, on_operator: bool) -> Finding:
    affected = AffectedWeights()
    for name, mask in mismatch.wrong.items():
        if mask is None:
            mask = torch.ones(program.weights[name].shape, dtype=torch.bool, device="cpu")
        affected.add(name, mask, mismatch.errors.get(name))
    noun = "input element" if on_operator else "weight"
    finding = affected.finding(RULE, Severity.ERROR, mismatch.summary, origin.locations(), noun)
    finding.on_operator, finding.label, finding.evidence = on_operator, LABEL, mismatch.evidence
    finding.relative_error = mismatch.relative_error
    if mismatch.relative_error:
        finding.message += f" (off by {percent(mismatch.relative_error)})"
    return finding
