import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

import pytest

from benchmarks import library_suites
from gradaudit import Report
from tests.support import ROOT, command, errors, is_marked

SETTINGS = """
[[tool.gradaudit.accept]]
rule = "detached"
module = "test_suite"
function = "accepted_loss"
reason = "on purpose"
"""
EXPECTED = re.compile(r"_(passed|failed|skipped|error)(?:_([a-z]+))?(?:\[\d\])?$")
OUTCOMES = {"failure": "failed", "error": "error", "skipped": "skipped"}


def run_pytest(folder, *options):
    line = [sys.executable, "-m", "pytest", "--color=no", "--strict-markers", *options]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    return subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)


def with_suite(folder):
    shutil.copy(ROOT / "tests/fixtures/audited_suite.py", folder / "test_suite.py")
    (folder / "pyproject.toml").write_text(SETTINGS)
    return folder


@pytest.fixture(scope="module", params=["0", pytest.param("2", marks=pytest.mark.slow)])
def session(request, tmp_path_factory):
    """The suite's folder and output, without workers and with two."""
    folder = with_suite(tmp_path_factory.mktemp("suite"))
    files = "--junit-xml=junit.xml", "--gradaudit-json=report.json"
    result = run_pytest(folder, "--gradaudit", "-v", "-n", request.param, *files)
    assert result.returncode == 1, result.stdout + result.stderr
    return folder, result.stdout


def cases_in(folder):
    return list(ElementTree.parse(folder / "junit.xml").iter("testcase"))


def test_each_test_has_the_outcome_and_verdict_that_its_name_says(session):
    folder, output = session
    verdicts = {test: verdict for verdict, test in library_suites.VERDICT.findall(output)}
    cases = cases_in(folder)
    assert len(cases) == 22
    for case in cases:
        outcome = next((OUTCOMES[part.tag] for part in case if part.tag in OUTCOMES), "passed")
        test = "::".join(["test_suite.py", *case.get("classname").split(".")[1:], case.get("name")])
        assert (outcome, verdicts.get(test)) == EXPECTED.search(test).groups(), output
    tally = "7 consistent, 8 mismatch, 3 inconclusive, 2 without a backward, 2 opted out"
    assert f"gradaudit: {tally}\n" in output


def test_a_failure_is_the_diagnostic_unless_the_test_fails_by_itself(session):
    for case in cases_in(session[0]):
        for failure in case.iter("failure"):
            is_its_own = "own_assertion" in case.get("name")
            assert ("its own" if is_its_own else "# cause") in failure.text
            assert failure.text.startswith("error[detached]") != is_its_own
            assert is_its_own or not re.search("_pytest|pluggy|unittest|__main__", failure.text)


def test_the_summary_has_what_no_failure_has_shown(session):
    summary = session[1].partition("= gradaudit =")[2]
    below = dict(re.findall(r"^\w+: test_suite.py::(\S+)\n((?:    .*\n)*)", summary, re.M))
    assert "error[detached]" in below["test_own_assertion_failed_mismatch"]
    assert "error[detached]" in below["test_skip_skipped_mismatch"]
    assert "not checked: the backward at" in below["test_nan_passed_inconclusive"]
    assert "on purpose" in below["test_accepted_in_another_folder_passed_consistent"]
    assert not below["test_faulty_failed_mismatch"]


def test_names_stay_text(session):
    assert r"[red]<b>\x1b[2J\n\udc80[0:2]" in session[1] and "\x1b" not in session[1]


def test_one_report_covers_the_session(session):
    report = Report.load(session[0] / "report.json")
    assert report.verdict == "mismatch" and all(map(is_marked, errors(report)))
    assert {item.rpartition("::")[2] for item in report.unchecked} == {
        "test_nan_passed_inconclusive)",
        "test_own_guard_passed_inconclusive)",
        "test_a_term_from_numpy_passed_inconclusive)",
    }


@pytest.mark.slow
def test_accepting_the_report_turns_the_suite_green(tmp_path):
    chosen = "--gradaudit", "-k", "faulty or fixture or setup or teardown"
    first = run_pytest(with_suite(tmp_path), *chosen, "--gradaudit-json", "report.json")
    assert first.returncode == 1
    assert command("accept", "report.json", "--reason", "known", cwd=tmp_path).returncode == 0
    second = run_pytest(tmp_path, *chosen)
    assert second.returncode == 0 and "gradaudit: 7 consistent\n" in second.stdout, second.stdout


def test_without_the_flag_nothing_happens_and_torch_stays_out(tmp_path):
    (tmp_path / "test_plain.py").write_text(
        "import sys, pytest\n"
        "@pytest.mark.no_gradaudit\n"
        "def test_it():\n"
        "    assert 'gradaudit.integrations.pytest_plugin' in sys.modules\n"
        "    assert 'torch' not in sys.modules\n"
    )
    result = run_pytest(tmp_path, "-q", "-W", "error")
    assert result.returncode == 0 and "gradaudit" not in result.stdout, result.stdout


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ("[tool.gradaudit]\nacept = []", ["--gradaudit"], "did you mean 'accept'"),
        ("", ["--gradaudit", "--gradaudit-json=missing/report.json"], "does not exist"),
        ("", ["--gradaudit-json=report.json"], "needs --gradaudit"),
    ],
)
def test_bad_input_stops_the_session_before_it_begins(tmp_path, settings, options, cause):
    (tmp_path / "pyproject.toml").write_text(settings)
    result = run_pytest(tmp_path, *options)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR and cause in result.stderr


def test_a_session_without_a_backward_is_not_consistent(tmp_path):
    result = run_pytest(tmp_path, "--gradaudit", "--gradaudit-json=report.json")
    assert "not checked: everything" in result.stdout
    assert Report.load(tmp_path / "report.json").verdict == "inconclusive"


@pytest.mark.slow
def test_a_worker_that_dies_leaves_its_test_unchecked(tmp_path):
    (tmp_path / "test_dies.py").write_text("import os\ndef test_it():\n    os._exit(1)\n")
    result = run_pytest(tmp_path, "--gradaudit", "-n", "1")
    assert "inconclusive: test_dies.py::test_it\n    not checked: everything" in result.stdout


GRADCHECK = """
import torch
from pykeen.losses import loss_resolver

torch.manual_seed(0)
scores = [torch.randn(3, n, dtype=torch.float64, requires_grad=True) for n in (1, 7)]
for kind in loss_resolver:
    if not torch.autograd.gradcheck(kind().process_slcwa_scores, scores, raise_exception=False):
        print(kind.__name__)
"""


@pytest.mark.slow
def test_on_pykeens_own_tests_only_what_finite_differences_dispute_fails(tmp_path):
    rows, _, _ = library_suites.compare("pykeen", tmp_path)
    changed = {test: row for test, row in rows.items() if row.own != row.audited}
    assert set(changed.values()) == {("PASSED", "FAILED", "mismatch")}
    verdicts = Counter(row.verdict for row in rows.values())
    assert verdicts == {"consistent": 122, "mismatch": 7, "no backward": 79}
    line, environment = [sys.executable, "-c", GRADCHECK], library_suites.environment(tmp_path)
    disputed = set(subprocess.check_output(line, env=environment, text=True).split())
    assert disputed == {"AdversarialBCEWithLogitsLoss", "NSSALoss"}
    assert {test.split("::")[1] for test in changed} == {"AdversarialBCELossTests", "NSSALossTests"}
