"""Puts one tape before all the checks, and turns the causes that they find into findings."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.between_ranks import BetweenRanks
from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.blame.findings import findings_for
from gradaudit.auditing.checks.breaks import check_breaks, place_of_break
from gradaudit.auditing.checks.functions import check_functions
from gradaudit.auditing.checks.gradients import check_gradients
from gradaudit.auditing.checks.non_finite import check_non_finite
from gradaudit.auditing.checks.operators import check_operators
from gradaudit.auditing.checks.overwrites import check_overwrites
from gradaudit.auditing.checks.phantom import check_phantoms
from gradaudit.auditing.checks.precision_loss import check_precision_loss
from gradaudit.auditing.checks.rerun_loss import check_by_rerunning
from gradaudit.auditing.checks.silent_terms import check_silent_terms
from gradaudit.auditing.checks.unrecorded import check_unrecorded
from gradaudit.auditing.progress import show_progress
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.failures import TAPE_LEVEL, logger
from gradaudit.report.finding import Finding
from gradaudit.tape.dump import dump
from gradaudit.tape.graph import Op

Check = Callable[[Analysis], Iterator[Cause]]
"""Reads the analysis, yields what it finds, and marks in ``analysis.unchecked`` what it skips."""

# Each with what it covers, for the unchecked item if it fails. The order is only that of reports.
CHECKS: dict[Check, str] = {
    check_functions: "custom Functions",
    check_gradients: "hooks, checkpoints and saved tensors",
    check_precision_loss: "gradient lost to low precision",
    check_operators: "operators without a trusted derivative",
    check_breaks: "detached paths",
    check_phantoms: "values that rounding erases",
    check_overwrites: "tensors that an operator overwrites",
    check_by_rerunning: "paths outside autograd",
    check_non_finite: "NaN and infinite gradients",
    check_silent_terms: "terms too small to see",
    check_unrecorded: "graphs that were not recorded",
}


@dataclass
class Examination:
    analysis: Analysis
    findings: list[Finding]  # a caller may take some out
    by_cause: dict[Cause, Finding]
    for_the_job: list[Cause]  # what the ranks can judge only together

    @property
    def unchecked(self) -> list[str]:
        return list(self.analysis.unchecked.items)

    @cached_property
    def breaks_by_line(self) -> dict[tuple[str, int] | None, list[Op]]:
        """The operations that withhold gradient, by the line that a finding would name."""
        breaks: dict[tuple[str, int] | None, list[Op]] = {}
        for op in self.analysis.rederivation.breaks:
            breaks.setdefault(place_of_break(op)[0].line(), []).append(op)
        return breaks


def examine(
    analysis: Analysis, acceptance: Acceptance, checks: Mapping[Check, str] | None = None
) -> Examination:
    """Run all checks, or these. One that fails costs no causes that were already found."""
    with analysis.tape.store.budget.workspace():
        return _examine(analysis, acceptance, checks or CHECKS)


def _examine(
    analysis: Analysis, acceptance: Acceptance, checks: Mapping[Check, str]
) -> Examination:
    if logger.isEnabledFor(TAPE_LEVEL):
        logger.log(TAPE_LEVEL, "%s", dump(analysis.tape))
    between_ranks = BetweenRanks(analysis.tape, acceptance)
    analysis.is_accepted_break = cache(between_ranks.is_accepted_break)
    causes: list[Cause] = []
    for check, covers in checks.items():
        show_progress(f"checking {covers}")
        start, earlier = time.perf_counter(), len(causes)
        with analysis.unchecked.guard(covers):
            for cause in check(analysis):
                causes.append(cause)
        seconds = time.perf_counter() - start
        logger.debug("%s: %d causes in %.3f s", covers, len(causes) - earlier, seconds)
    for_the_job = list(filter(between_ranks.is_for_the_job, causes))
    own = [cause for cause in causes if cause not in for_the_job]
    by_cause = findings_for(own, analysis, acceptance)
    return Examination(analysis, list(by_cause.values()), by_cause, for_the_job)
