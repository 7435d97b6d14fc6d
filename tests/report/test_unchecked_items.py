import copy
import json
import pickle

import pytest

from gradaudit import Report
from gradaudit.report.unchecked import Unchecked, UncheckedItem, UncheckedKind

ITEM = UncheckedItem("rank 1: dead", UncheckedKind.MISSING_RANKS, step=7, ranks=(1,))


def through_a_report(item):
    return Report.load(Report(unchecked=["a plain one", item]).to_json()).unchecked[1]


@pytest.mark.parametrize(
    "store", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item)), through_a_report]
)
def test_an_item_is_its_sentence_and_keeps_its_fields(store):
    again = store(ITEM)
    assert again == "rank 1: dead"
    assert (again.kind, again.step, again.ranks) == ("missing-ranks", 7, (1,))


def test_json_still_lists_sentences():
    assert json.loads(Report(unchecked=[ITEM]).to_json())["unchecked"] == ["rank 1: dead"]


def test_a_failure_is_told_from_a_limit_and_a_repeat_keeps_its_first_step():
    unchecked = Unchecked()
    for step in (3, 4):
        unchecked.mark("a kernel: it cannot be run again", step)
        with unchecked.guard("the rows", step):
            raise ValueError("on purpose")
    assert [(item.kind, item.step) for item in unchecked.items] == [("limit", 3), ("failure", 3)]
