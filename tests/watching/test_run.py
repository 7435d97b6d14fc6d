import os
import signal
import subprocess
import sys
from pathlib import Path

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
@pytest.mark.slow
def test_check_exits_by_the_verdict(mode, status):
    result = run("--check", "-m", "tests.fixtures.train_script", mode)
    assert result.returncode == status, result.stderr


@pytest.mark.parametrize(
    ("mode", "status"), [("crash", 1), ("SIGINT", -signal.SIGINT), ("SIGTERM", -signal.SIGTERM)]
)
@pytest.mark.slow
def test_the_report_outlives_the_script(tmp_path, mode, status):
    result = run("--every", 1, "--json", tmp_path / "out.json", SCRIPT, mode)
    assert result.returncode == status, result.stderr
    finding = only_error(Report.load(tmp_path / "out.json"), "phantom-gradient")
    assert (finding.step, finding.count, finding.parameters) == (0, 7, ["hidden.weight"])
    assert Report.load(tmp_path / "out.json").run.finished == (mode != "SIGTERM")
    assert ("the script's own bug" in result.stderr) == (mode == "crash")


@pytest.mark.parametrize(
    "arguments",
    [["absent.py"], ["-m", "absent"], ["--evry", "1", SCRIPT], ["--guard", SCRIPT, SCRIPT]],
)
def test_bad_usage(arguments):
    result = run(*arguments)
    assert result.returncode == 2 and result.stderr.startswith("error: ")


PROBE = """
import sys
print("torch" in sys.modules, "numpy" in sys.modules)
print(sys.argv, sys.path[0], __file__, __name__, __package__, __spec__ and __spec__.name)
print(sys.modules["__main__"].__dict__ is globals(), sorted(globals()))
import torch
print("torch._dynamo" in sys.modules)
sys.exit("a message")
"""
TRAINS = """
import threading, time, torch

def train():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        (model(torch.ones(2)).sum() + model.bias.detach().sum()).backward()
        optimizer.step()
    print("trained")
"""


@pytest.mark.parametrize("line", [["job/__main__.py", "x"], ["-m", "job", "x"], ["job"]], ids=str)
def test_a_script_sees_what_it_would_under_python(tmp_path, line):
    (tmp_path / "job").mkdir()
    probe = PROBE if "job/__main__.py" in line else PROBE.replace("import torch", "")
    (tmp_path / "job" / "__main__.py").write_text(probe)
    plain = subprocess.run([sys.executable, *line], cwd=tmp_path, capture_output=True, text=True)
    result = command("run", *line, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (plain.returncode, plain.stdout), result.stderr
    assert result.stderr.endswith("a message\n") and "inconclusive" in result.stderr


def test_a_thread_that_outlives_the_script_is_watched(tmp_path):
    late = "threading.Thread(target=lambda: (time.sleep(0.2), train())).start()"
    (tmp_path / "train.py").write_text(TRAINS + late)
    result = command("run", "--json", "out.json", "train.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "trained\n")
    only_error(Report.load(tmp_path / "out.json"), "detached")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_stderr_changes_nothing_and_no_frame_of_ours_is_named(tmp_path):
    (tmp_path / "train.py").write_text(TRAINS + "train()")
    line = [sys.executable, "-m", "gradaudit", "run", "--json", "out.json", "train.py"]
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(line, cwd=tmp_path, stdout=subprocess.PIPE, stderr=full, text=True)
    assert (result.returncode, result.stdout) == (0, "trained\n")
    report = Report.load(tmp_path / "out.json")
    assert report.run.command == ["train.py"] and report.run.finished
    assert [Path(caller.file).name for caller in report.findings[0].callers] == ["train.py"]


CHECKPOINTING = """
import sys, torch, marked
from tests.fixtures.training import seeded_toy, train
model = seeded_toy()
try:
    train(model, torch.optim.AdamW(model.parameters()), 3, lambda _: marked.term(model))
    torch.save(model.state_dict(), sys.argv[1])
except AssertionError:
    pass
"""
MARKED = """
import gradaudit
from tests.fixtures.training import life_term
term = gradaudit.intended("a regulariser")(life_term)
"""


@pytest.mark.parametrize(
    ("options", "status", "outcomes"),
    [
        (["--guard", "stop"], 1, ["stopped"]),
        pytest.param(["--guard", "drop"], 0, ["trimmed"] * 3, marks=pytest.mark.slow),
        pytest.param(["--guard", "stop", "--trust", "marked"], 0, [], marks=pytest.mark.slow),
    ],
)
def test_a_guard_around_a_script_that_swallows_errors(tmp_path, options, status, outcomes):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "marked.py").write_text(MARKED)
    (script := tmp_path / "train.py").write_text(CHECKPOINTING)
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{packages}"}
    line = [*options, "--json", tmp_path / "out.json", script, tmp_path / "last.pt"]
    result = command("run", *line, env=environment)
    assert result.returncode == status, result.stderr
    assert (tmp_path / "last.pt").exists() == (status == 0)
    assert [refusal.outcome for refusal in Report.load(tmp_path / "out.json").refused] == outcomes
