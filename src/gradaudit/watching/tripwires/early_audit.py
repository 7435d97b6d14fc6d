"""Audits that come before the user's backward, from the tape and from copies alone.

They see less than the audit after it: no hook has run yet. But a term that they find faulty can
still be cut from that very backward.
"""

from collections.abc import Collection, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.examination import examine
from gradaudit.auditing.kernels import gradients_on_copies, why_not_called_again
from gradaudit.live.audit import Auditor
from gradaudit.numerics.tensors import computable, dense
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.unchecked import Unchecked
from gradaudit.tape.graph import FunctionCall, Kind, Tape, Value
from gradaudit.tape.replay.backward import local_backward
from gradaudit.tape.replay.point import Point
from gradaudit.watching.tripwires.recorded_terms import RecordedTerms
from gradaudit.watching.tripwires.shape import GraphTerm

SeparableFault = tuple[Cause, Finding, set[GraphTerm]]


def separable_faults(terms: RecordedTerms, auditor: Auditor) -> list[SeparableFault]:
    """Return the errors that lie wholly inside terms which can be cut, each with those terms.

    The terms must be on a view of their own, since gradients are put on it.
    """
    separable = {term for term in terms.tops if term.own and term is not terms.main}
    if not separable:
        return []
    terms.tape.store.budget.require_room_to_work()
    with ExitStack() as stack:
        _run_backwards_on_copies(terms, separable, stack)
        analysis = Analysis(
            terms.tape, kernels=auditor.kernels, looks_ahead=True, before_backward=True
        )
        examination = examine(analysis, auditor.acceptance)
    faults = []
    for cause, finding in examination.by_cause.items():
        guilty = terms.terms_of(cause.all_ops())
        if finding.severity is not Severity.ERROR or guilty is None or not guilty <= separable:
            continue
        if not auditor.may_be_honest(finding, examination, terms.view):
            faults.append((cause, finding, guilty))
    return faults


def honest_without_coefficient(
    terms: RecordedTerms, candidates: Collection[GraphTerm], acceptance: Acceptance
) -> list[GraphTerm]:
    """Audit terms whose coefficient is zero as if it were one. All of them pass, or none."""
    with_functions = {terms.owners.get(op.index) for op in terms.tape.live if op.function_call}
    tried = [term for term in candidates if term not in with_functions]
    if not tried:
        return []
    cores = [terms.cores[term] for term in tried]
    seeds = {core: torch.ones(core.shape, dtype=core.dtype, device=core.device) for core in cores}
    tape = terms.view.derive(seeds=seeds).tape
    try:
        examination = examine(Analysis(tape, looks_ahead=True, before_backward=True), acceptance)
    finally:
        tape.unlink()
    has_error = any(finding.severity is Severity.ERROR for finding in examination.findings)
    return [] if has_error or examination.unchecked else tried


def _run_backwards_on_copies(
    terms: RecordedTerms, separable: Collection[GraphTerm], stack: ExitStack
) -> None:
    """Give the Functions in these terms the gradients that the user's backward would observe."""
    tape, owners = terms.tape, terms.owners
    ops = [op for op in tape.live if op.index not in owners or owners[op.index] in separable]
    pending = {op.function_call for op in ops if op.kind is Kind.ENTER and op.index in owners}
    if not pending:
        return
    backward, gradients = local_backward(Point()), {}
    for root, seed in tape.seeds.items():
        backward.add(root, Point().precision.cast(seed))
    for value, gradient in backward.run(ops):
        if value.op is not None and value.op.kind is Kind.EXIT:
            gradients[value] = gradient
        call = value.op.function_call if value.op and value.op.kind is Kind.ENTER else None
        if call is not None and call in pending:
            pending.remove(call)
            # If this fails, the Function is judged after the user's backward, as any other is.
            with Unchecked().guard(call.name):
                _observe_on_copies(call, gradients, tape, stack)


def _observe_on_copies(
    call: FunctionCall, gradients: Mapping[Value, Tensor | None], tape: Tape, stack: ExitStack
) -> None:
    if call.recomputes or call.rerun_forward is None or why_not_called_again(call, tape):
        return
    grad_outputs = [gradients.get(value) for value in call.outputs]
    delivered = gradients_on_copies(call.rerun_forward, grad_outputs)
    for value, gradient in zip(call.inputs, delivered, strict=True):
        stack.callback(value.forget_gradient)
        value.grad_observed = True
        if gradient is not None:
            value.stored_grad = tape.store.copy(computable(dense(gradient)))
