import pytest
import torch

import gradaudit
from gradaudit import Report, UsageError
from tests.support import only_error


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_no_longer_finite_is_an_error(monkeypatch, value):
    monkeypatch.setattr("gradaudit.diffing.stored.ELEMENTS_READ_AT_ONCE", 8)
    before = {"layer": torch.randn(9, 4), "scale": torch.tensor(1.0), "other": torch.ones(2)}
    after = before | {"layer": before["layer"].clone(), "scale": torch.tensor(value)}
    after["layer"][[3, 6], 1] = value
    report = gradaudit.diff(before, after)
    finding = only_error(report, "non-finite")
    assert finding.message == "3 weights became NaN or infinite"
    assert finding.regions == {"layer": [((3, 7), (0, 4))], "scale": [()]}
    assert (report.movement[0].rows_moved, report.movement[0].change) == (2, None)
    assert Report.load(report.to_json()) == report


def test_nan_in_new_rows_and_new_tensors():
    grown = torch.tensor([[1.0], [1.0], [torch.nan]])
    report = gradaudit.diff({"a": grown[:2]}, {"a": grown, "b": grown.flip(0)})
    regions = only_error(report, "non-finite").regions
    assert regions == {"a": [((2, 3), (0, 1))], "b": [((0, 1), (0, 1))]}


def test_infinities_that_are_meant_and_huge_weights_are_no_error():
    mask = torch.tensor([0.0, -torch.inf])
    before = {"mask": mask, "least": torch.tensor(torch.inf), "huge": torch.full((2, 2), 1e30)}
    after = {"mask": mask + 1, "least": torch.tensor(0.5), "huge": -before["huge"], "new": mask}
    before["cast"], after["cast"] = torch.tensor(-1e9), torch.tensor(-1e9).half()
    report = gradaudit.diff(before, after)
    assert not report.findings
    changes = [tensor.change for tensor in report.movement]
    assert changes == [1.0, None, pytest.approx(4e30), None, 0.0]


def test_nan_on_both_sides_is_a_warning():
    state = {"a": torch.tensor([1.0, torch.nan])}
    report = gradaudit.diff(state, state)
    assert [(f.rule, f.severity) for f in report.findings] == [("non-finite", "warning")]
    assert report.movement[0].status == "same"


def test_the_summary_does_not_depend_on_the_slices(monkeypatch):
    old, new = torch.randn(2, 200, 3)
    monkeypatch.setattr("gradaudit.diffing.stored.ELEMENTS_READ_AT_ONCE", 20)
    (tensor,) = gradaudit.diff({"w": old}, {"w": new}).movement
    rows = (new - old).norm(dim=1)
    assert [row for row, _ in tensor.top_rows] == rows.topk(8).indices.tolist()
    assert tensor.relative == pytest.approx(float(rows.norm() / old.norm()))
    assert tensor.profile.index(1.0) == int(rows.argmax()) * 64 // 200


def test_tensors_without_values_are_named():
    for model in (torch.nn.Linear(2, 2, device="meta"), torch.nn.LazyLinear(2)):
        with pytest.raises(UsageError, match="weight of after has a shape but no values"):
            gradaudit.diff(torch.nn.Linear(2, 2), model)


def test_an_accept_entry_that_matches_nothing_gets_a_note():
    state = {"embed.weight": torch.randn(9, 4)}
    entry = {"rule": "idle-rows", "parameters": ["embed.weight"], "reason": "a counter"}
    report = gradaudit.diff(state, state, [1], accept=entry)
    assert any("no such finding" in note for note in report.coverage.notes)
