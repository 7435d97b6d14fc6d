import os
import signal

import pytest

from gradaudit import Report
from tests.support import ROOT, command, only_error

SCRIPT = "tests/fixtures/train_script.py"


def run(*arguments):
    return command("run", *arguments, env=os.environ | {"PYTHONPATH": str(ROOT)})


def test_arguments_output_and_status_pass_through():
    result = run(SCRIPT, "status", "--json", "x", "--help", "-m")
    assert (result.returncode, result.stdout) == (7, "__main__ status --json x --help -m\n")
    assert "consistent: no findings (2 audited of 8 steps" in result.stderr


@pytest.mark.parametrize(
    ("mode", "status"), [("honest", 0), ("term", 1), ("status", 2), ("idle", 3)]
)
def test_check_exits_by_the_verdict(mode, status):
    result = run("--check", "-m", "tests.fixtures.train_script", mode)
    assert result.returncode == status, result.stderr


@pytest.mark.parametrize(
    ("mode", "status"), [("crash", 1), ("SIGINT", 130), ("SIGTERM", -signal.SIGTERM)]
)
def test_the_report_outlives_the_script(tmp_path, mode, status):
    result = run("--every", 1, "--json", tmp_path / "out.json", SCRIPT, mode)
    assert result.returncode == status, result.stderr
    finding = only_error(Report.load(tmp_path / "out.json"), "phantom-gradient")
    assert (finding.step, finding.count, finding.parameters) == (0, 7, ["hidden.weight"])
    assert ("the script's own bug" in result.stderr) == (mode == "crash")


@pytest.mark.parametrize("arguments", [["absent.py"], ["-m", "absent"], ["--evry", "1", SCRIPT]])
def test_bad_usage(arguments):
    result = run(*arguments)
    assert result.returncode == 2 and result.stderr.startswith("error: ")
