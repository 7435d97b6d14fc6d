"""A guard's decision is a function of a verdict, an action and a count."""

import pytest

from gradaudit.report.finding import Finding, Severity
from gradaudit.watching.verdict import (
    MOST_REFUSED_IN_A_ROW,
    StepVerdict,
    decide,
    decide_afterwards,
)

FINDING = Finding("non-finite", Severity.ERROR, "the loss is NaN")
CLEAN = StepVerdict()
ERROR = StepVerdict(errors=(FINDING,))
DOUBT = StepVerdict(doubts=("not checked: a kernel",))
OTHER_ERROR = StepVerdict(has_other_error=True)
BOTH = StepVerdict(ERROR.errors, DOUBT.doubts)
LAST = MOST_REFUSED_IN_A_ROW - 1


@pytest.mark.parametrize(
    ("verdict", "refused_in_a_row", "watch", "stop", "skip", "drop"),
    [
        (CLEAN, 0, "apply", "apply", "apply", "apply"),
        (CLEAN, LAST, "apply", "apply", "apply", "apply"),
        (ERROR, 0, "apply", "stop", "skip", "skip"),
        (ERROR, LAST - 1, "apply", "stop", "skip", "skip"),
        (ERROR, LAST, "apply", "stop", "stop", "stop"),
        (DOUBT, 0, "apply", "skip", "skip", "skip"),
        (DOUBT, LAST - 1, "apply", "skip", "skip", "skip"),
        (DOUBT, LAST, "apply", "stop", "stop", "stop"),
        (BOTH, 0, "apply", "stop", "skip", "skip"),
        (OTHER_ERROR, 0, "apply", "stop", "apply", "apply"),
    ],
)
def test_before_the_step(verdict, refused_in_a_row, watch, stop, skip, drop):
    decisions = [decide(verdict, a, refused_in_a_row) for a in (None, "stop", "skip", "drop")]
    assert [decision.kind for decision in decisions] == [watch, stop, skip, drop]


@pytest.mark.parametrize(
    ("verdict", "refused_in_a_row", "reason", "is_for_an_error"),
    [
        (BOTH, 0, "non-finite: the loss is NaN", True),
        (DOUBT, 0, "not checked: a kernel", False),
        (DOUBT, LAST, "20 steps in a row were held back; not checked: a kernel", False),
    ],
)
def test_the_reason(verdict, refused_in_a_row, reason, is_for_an_error):
    decision = decide(verdict, "skip", refused_in_a_row)
    assert (decision.reason, decision.is_for_an_error) == (reason, is_for_an_error)


@pytest.mark.parametrize(
    ("verdict", "watch", "stop", "skip"),
    [
        (CLEAN, "apply", "apply", "apply"),
        (DOUBT, "apply", "apply", "apply"),
        (ERROR, "apply", "stop", "stop"),
        (OTHER_ERROR, "apply", "stop", "apply"),
    ],
)
def test_after_the_step(verdict, watch, stop, skip):
    kinds = [decide_afterwards(verdict, action).kind for action in (None, "stop", "skip")]
    assert kinds == [watch, stop, skip]
