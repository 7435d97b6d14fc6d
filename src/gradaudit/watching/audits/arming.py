"""What the tripwires take from a tape before the user's backward runs."""

import math

from gradaudit.report.finding import Finding, Severity
from gradaudit.watching.audits.early_audit import honest_without_coefficient, separable_faults
from gradaudit.watching.audits.live_recording import LiveRecording
from gradaudit.watching.audits.step_audit import StepAuditor
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.tripwires.inspection import Inspection
from gradaudit.watching.tripwires.recorded_terms import RecordedTerms
from gradaudit.watching.tripwires.taps import ALWAYS
from gradaudit.watching.tripwires.wires import Wires


def tap_quiet_terms(
    inspection: Inspection, recording: LiveRecording, wires: Wires, log: RunLog
) -> None:
    """So that an audit of this backward knows how much gradient each of them sent."""
    if recording.failure is not None or not math.isfinite(recording.tape.total):
        return
    terms = RecordedTerms(inspection.graph, inspection.shape, recording.builder)
    for term in terms.quiet:
        if term not in inspection.taps:
            inspection.tap(term)
    inspection.recorded = terms
    warming_up = [t for t in terms.quiet if wires.is_news(t) and terms.only_lacks_coefficient(t)]
    if warming_up:
        inspection.honest_awake = honest_without_coefficient(terms, warming_up, log.acceptance)


def find_faulty_terms(
    inspection: Inspection, wires: Wires, log: RunLog, auditor: StepAuditor
) -> list[Finding]:
    """Under "drop": judge the terms now, and have the faulty ones cut. Return what was found."""
    terms, findings = inspection.recorded, []
    assert terms is not None
    for cause, finding, guilty in separable_faults(terms, log.acceptance, auditor):
        is_asleep = cause.dormant and guilty <= set(terms.quiet)
        if is_asleep:
            finding.severity = Severity.WARNING
        findings.append(finding)
        for term in guilty:
            wire = inspection.wires[term] = wires.arm(term, terms.origin(term))
            wire.is_cut = True
            if not is_asleep:
                wire.fault = f"{finding.rule} in {wire.title}"
            inspection.tap(term, ALWAYS)
    return findings


def leave_out_faulty_terms(inspection: Inspection, recording: LiveRecording) -> None:
    """The audit after the backward is then one of the loss without them."""
    terms, faulty = inspection.recorded, inspection.faulty_terms
    if terms is not None and faulty:
        nodes = {inspection.graph.nodes[place] for term in faulty for place in term.own}
        recording.leave_out([terms.tops[term] for term in faulty if term in terms.tops], nodes)
