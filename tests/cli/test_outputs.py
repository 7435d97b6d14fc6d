"""What the commands write, and what they must not: secrets, and over other files."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from gradaudit import Report
from gradaudit.cli.app import app
from tests.support import ROOT, command

SAVED = str(ROOT / "tests" / "report" / "v1-audit.json")
OUTPUTS = ["--json", "r.json", "--html", "r.html", "--sarif", "r.sarif"]
SECRETS = [
    *("--hub_token", "SECRET0", "--storage=postgresql://optuna:SECRET1@localhost/db"),
    *("--apikey", "SECRET2", "--hfToken", "SECRET3", "--passwd", "SECRET4"),
    *("--config", '{"hub_token":"SECRET5"}', "--opts", "HUB.TOKEN", "SECRET6"),
    *("--override=hub.token=SECRET7", "--data", "https://example.invalid/d?token=SECRET8&part=1"),
]


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:])  # check replaces both
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("train.sh").write_text("true\n")


def invoke(*arguments):
    return CliRunner().invoke(app, arguments)


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        (["bash", "train.sh", *SECRETS], "bash train.sh --hub_token *** --storage=***"),
        (["bash", "-c", "bash train.sh --hub_token SECRET9"], "bash -c"),
    ],
)
def test_no_value_of_the_command_is_written(line, kept):
    result = command("run", *OUTPUTS, *line, cwd=None)
    assert kept in result.stderr and kept in Path("r.html").read_text("utf-8")
    for text in (result.stderr, *(Path(name).read_text("utf-8") for name in OUTPUTS[1::2])):
        assert "SECRET" not in text


@pytest.mark.parametrize("word", ["TOKEN=SECRET", "--token=SECRET", "bash train.sh -t SECRET"])
def test_nor_is_one_repeated_in_an_error(word):
    result = invoke("run", word, "train.sh")
    assert result.exit_code == 2 and "SECRET" not in result.output


@pytest.mark.parametrize(
    "line",
    [
        "run --json mine bash train.sh --config mine",
        "run --html mine bash train.sh",
        "check losses.py --sarif mine",
        "diff a.pt b.pt --json mine",
        "report r.json --html mine",
        "demo --json mine",
        "lab rotate --json mine",
        "lab life --gif mine",
    ],
)
def test_no_command_replaces_a_file_of_the_users(line):
    Path("mine").write_text('{"lr": 0.001}')
    result = invoke(*line.split())
    assert result.exit_code == 2 and "refusing to write over mine" in result.output
    assert Path("mine").read_text() == '{"lr": 0.001}'


def test_the_lab_does_not_replace_a_checkpoint():
    torch.save({"weight": torch.ones(1)}, "last.pt")
    result = invoke("lab", "idle", "--out", ".")
    assert result.exit_code == 2 and "refusing to write over last.pt" in result.output
    assert list(torch.load("last.pt")) == ["weight"]


def test_nor_does_the_pytest_plugin_replace_a_file():
    line = [sys.executable, "-m", "pytest", "--gradaudit", "--gradaudit-json", "train.sh"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 4 and "not a gradaudit report" in result.stderr
    assert Path("train.sh").read_text() == "true\n"


def test_a_job_that_writes_its_own_file_at_the_path_keeps_it():
    result = command("run", "--json", "r.json", "bash", "-c", "echo mine > r.json", cwd=None)
    assert Path("r.json").read_text() == "mine\n" and Report.load("r.2.json").run.finished
    assert result.returncode == 0 and "r.2.json" in result.stderr


@pytest.mark.parametrize(
    "line",
    [["check", "crashes.py", *OUTPUTS], ["run", *OUTPUTS, "absent.py"]],
    ids=["check", "run"],
)
def test_a_command_that_fails_leaves_no_earlier_result(line):
    Path("crashes.py").write_text("1 / 0")
    invoke("report", SAVED, *OUTPUTS[2:])
    Path("r.json").write_text(Report().to_json())
    assert len(list(Path().glob("*r.*"))) == 3
    assert invoke(*line).exit_code == 2
    assert not list(Path().glob("*r.*"))


@pytest.mark.parametrize("name", ["", "check", "run", "diff", "report", "lab", "lab rotate"])
def test_help_gives_a_flag_no_value_and_cuts_no_summary(name):
    shown = invoke(*name.split(), "--help").output
    assert "--help" in shown and "bool" not in shown.lower()
    assert "..." not in shown.partition("Commands:")[2]
