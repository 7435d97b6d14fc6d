import pytest

from gradaudit import Report
from gradaudit.report.report import LedgerEntry, Movement


@pytest.mark.parametrize(("count", "is_cut"), [(12, False), (13, True)])
def test_a_list_that_is_cut_says_so(count, is_cut):
    moved = [Movement(f"w{n}", (2,), "moved", 1.0, 1.0) for n in range(count)]
    terms = [LedgerEntry(f"term{n}") for n in range(count)]
    text = str(Report(ledger=terms, movement=[*moved, Movement("still", (2,), "same")]))
    assert text.count("\n  w") == text.count("\n  term") == 12
    assert (f"12 of {count} tensors that differ are shown" in text) == is_cut
    assert (f"12 of {count} terms are shown" in text) == is_cut
