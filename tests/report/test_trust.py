"""Whose ``intended`` marks count."""

import importlib
import sys

import pytest

import gradaudit
from tests.fixtures import late_terms as late
from tests.fixtures.training import seeded_toy, task_loss
from tests.support import only_error

SOURCE = """
import gradaudit

@gradaudit.intended("a regulariser")
def term(model):
    return ((2.0**30 + model.head.bias) - 2.0**30).sum()
"""


@pytest.fixture
def module_in(tmp_path, monkeypatch):
    def make(folder, record=None):
        (package := tmp_path / folder / "marked").mkdir(parents=True)
        (package / "terms.py").write_text(SOURCE)
        if record is not None:
            (metadata := tmp_path / folder / "marked-1.0.dist-info").mkdir()
            (metadata / "RECORD").write_text(record)
        monkeypatch.syspath_prepend(tmp_path / folder)
        return importlib.import_module("marked.terms")

    yield make
    for name in ("marked", "marked.terms"):
        sys.modules.pop(name, None)


@pytest.fixture
def installed(module_in):
    return module_in("site-packages")


def verdict(term, action, **options):
    return late.train(late.joining(0, term), 2, action, **options).report.verdict


def audit(term, **options):
    model = seeded_toy()
    return gradaudit.audit(lambda: task_loss(model) + term(model), model, **options)


def test_a_guard_does_not_take_a_packages_word(installed):
    trained = late.train(late.joining(0, installed.term), 2, "stop")
    advice = only_error(trained.report, "phantom-gradient").advice
    assert 'marked.terms marks this as intended ("a regulariser")' in advice
    assert not trained.moved_at


def test_the_other_entry_points_do(installed):
    assert verdict(installed.term, "watch") == audit(installed.term).verdict == "consistent"


@pytest.mark.parametrize("trust", [["marked"], "marked.terms", ("other", "mark*")])
def test_a_trusted_package_trains_as_without_a_guard(installed, trust):
    trained = late.train(late.joining(0, installed.term), 12, "drop", trust=trust)
    assert trained.report.verdict == "consistent" and not trained.report.refused
    late.assert_same_weights(trained.model, late.train(late.joining(0, installed.term), 12).model)


@pytest.mark.parametrize("trust", [[], ["other"], ["mark"]])
def test_a_list_leaves_out_all_others(installed, trust):
    assert verdict(installed.term, "watch", trust=trust) == "mismatch"
    assert audit(installed.term, trust=trust).verdict == "mismatch"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (None, "consistent"),
        ("__editable__.marked-1.0.pth,,\n", "consistent"),
        ("marked/terms.py,sha256=x,1\n", "mismatch"),
    ],
)
@pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
def test_what_counts_as_installed(module_in, record, expected):
    assert verdict(module_in("code", record).term, "skip") == expected


def test_the_users_own_mark_around_a_packages(installed):
    term = gradaudit.intended("I have read it")(installed.term)
    report = late.train(late.joining(0, term), 2, "stop").report
    assert [finding.reason for finding in report.findings] == ["I have read it"]


def test_the_setting_and_the_argument_add_up(installed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text('[tool.gradaudit]\ntrust = ["marked"]\n')
    assert verdict(installed.term, "stop", trust=["other"]) == "consistent"
    (tmp_path / "pyproject.toml").write_text("[tool.gradaudit]\ntrust = []\n")
    assert audit(installed.term).verdict == "mismatch"


@pytest.mark.parametrize("trust", [True, [gradaudit], [""], {"marked": 1}])
def test_bad_input(trust):
    with pytest.raises(gradaudit.UsageError, match="names of modules"):
        audit(lambda model: 0, trust=trust)
