"""A job whose guard did not guard ends with a status that is not 0, and says why."""

import sys
from pathlib import Path

import pytest

from gradaudit import Report
from gradaudit.cli.job_report import guard_failures
from gradaudit.cli.process_reports import ProcessReport
from gradaudit.report.report import Refusal
from tests.support import command

TRAIN = """
import os, sys, torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 8)).square().mean()
    (loss * model.weight.data.square().sum() if str(step) in sys.argv else loss).backward()
    optimizer.step()
if "die" in sys.argv:
    os._exit(0)
"""
FAILED = "gradaudit: the guard has failed: "
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _beside_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(TRAIN)


def run(action, *line):
    return command("run", "--guard", action, "--json", "out.json", *line, cwd=None)


@pytest.mark.parametrize(
    ("script", "status", "why"),
    [
        pytest.param(
            "export PYTHONPATH=.; python train.py 0 1 2",
            3,
            "its PYTHONPATH",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
        ),
        ("python train.py 0 1 2", 1, "it applied no step, and refused 3"),
        ("true", 3, "it applied no step: the job took none"),
        pytest.param("python train.py; python train.py 0 1 2", 1, "no step in process", marks=slow),
        pytest.param("python train.py; python -I train.py", 3, "-E, -I or -S", marks=slow),
        pytest.param("gradaudit run train.py 0 1 2; true", 1, "and refused 3", marks=slow),
    ],
)
def test_it_fails(script, status, why):
    result = run("skip", "sh", "-c", script)
    last_line = result.stderr.splitlines()[-1]
    assert result.returncode == status, result.stderr
    assert last_line.startswith(FAILED) and why in last_line
    assert Report.load("out.json").verdict != "consistent"


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("python train.py 0 1", 0),
        ("exit 7", 7),
        pytest.param("python -c 'import torch'; python train.py die", 0, marks=slow),
        pytest.param("gradaudit run train.py", 0, marks=slow),
    ],
)
def test_else_the_status_is_the_jobs_own(script, status):
    result = run("skip", "sh", "-c", script)
    assert result.returncode == status and FAILED not in result.stderr, result.stderr


def test_a_stop_shows_its_finding_once():
    result = run("stop", "train.py", "0")
    assert result.returncode == 1 and FAILED not in result.stderr
    assert result.stderr.count("error[detached]") == 1
    assert "the guard has found an error at step 0" in result.stderr.splitlines()[0]


def test_one_process_that_applied_nothing_fails_a_sweep():
    honest = ProcessReport(Report(), 100, has_applied_a_step=True)
    held = ProcessReport(Report(refused=[Refusal(0, "skipped", "a fault")]), 101)
    assert guard_failures([honest], []) == []
    assert guard_failures([honest, held], []) == [
        "it applied no step in process 101, and refused 1"
    ]
