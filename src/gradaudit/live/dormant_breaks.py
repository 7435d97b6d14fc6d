"""Finds a term that is cut from the graph while its weight is still 0, as in a warm-up."""

import torch

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.checks.breaks import check_breaks
from gradaudit.auditing.examination import examine
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity
from gradaudit.tape.flags import select
from gradaudit.tape.graph import Op, Tape, Value, ancestors
from gradaudit.tape.record.view import TapeView
from gradaudit.tape.replay.forward import contents

_FOR_NOW = ", once its factor is no longer 0"


def dormant_breaks(view: TapeView, outer: Analysis, acceptance: Acceptance) -> list[Finding]:
    """Audit what is multiplied by zero as if that were one. Return warnings for its breaks."""
    gated = _multiplied_by_zero(view.tape)
    if not gated:
        return []
    seeds = {v: torch.ones(v.shape, dtype=v.dtype, device=v.device) for v in gated}
    tape = view.derive(seeds=seeds).tape
    try:
        for op in tape.ops:
            for value in op.outputs:  # what backward delivered there is zero
                value.grad_observed, value.stored_grad = False, None
        analysis = Analysis(tape, before_backward=True, stand_ins=outer.stand_ins)
        findings = examine(analysis, acceptance, {check_breaks: "detached paths"}).findings
    finally:
        tape.unlink()
    return [_as_dormant(finding) for finding in findings if finding.severity is Severity.ERROR]


def _as_dormant(finding: Finding) -> Finding:
    """Reword a finding whose sizes mean nothing, since they come from a gradient of our own."""
    finding.severity, finding.evidence = Severity.WARNING, "it is multiplied by 0 for now"
    finding.message = finding.message.partition(" (off by")[0] + _FOR_NOW
    finding.error = finding.noise = finding.relative_error = None
    return finding


def _multiplied_by_zero(tape: Tape) -> list[Value]:
    """Return such values, if something that they are made from has left autograd's graph."""
    past_a_break: set[Value] = set()
    products: list[Op] = []
    for op in ancestors(tape.live, tape.seeds):
        is_break = not op.passes_grad and any(value.depends_on_weights for value in op.inputs)
        if is_break or not past_a_break.isdisjoint(op.inputs):
            past_a_break.update(value for value in op.outputs if value.depends_on_weights)
            products += [op] if op.traits.name == "mul" and not op.function_call else []
    gates = {op: [v for v in op.inputs if not v.depends_on_weights] for op in products}
    is_open = set(select((op for op in products if gates[op]), lambda op: contents(gates[op][0])))
    closed = [op for op in products if op not in is_open and (gates[op] or 0 in op.args)]
    return [value for op in closed for value in op.inputs if value in past_a_break]
