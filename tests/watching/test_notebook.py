"""In a notebook a finding names the cell, and none of the frames that run the cell."""

import subprocess
import sys

import pytest
import torch

import gradaudit
from gradaudit import Report

CELLS = [
    "import torch, gradaudit; model = torch.nn.Linear(4, 1)",
    "def loss():\n    return model.weight.detach().square().sum() + model.weight.sum()",
    """optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with gradaudit.watch(model, optimizer, on_finding=id, path="report.json"):
    loss().backward()
    optimizer.step()""",
]
START = "run = gradaudit.guard(model, optimizer, 'skip', on_finding=id, path='cells.json').start()"
STEP = "optimizer.zero_grad(); {}.backward(); optimizer.step()"
HONEST_STEP = STEP.format("model(torch.randn(3, 4)).square().mean()")
CELLS += [START, HONEST_STEP, START, HONEST_STEP, "model.weight", STEP.format("loss()")]
CELLS += [HONEST_STEP, "run.stop()", STEP.format("loss()")]
PROGRAM = f"""
from IPython.core.interactiveshell import InteractiveShell

for cell in {CELLS!r}:
    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
"""


def test_a_finding_names_its_cell_and_a_watch_spans_cells(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True)
    report = Report.load(tmp_path / "report.json")
    (error,) = (finding for finding in report.findings if finding.rule == "detached")
    assert [str(place) for place in (error.location, *error.callers)] == ["In[2]:2", "In[3]:3"]
    assert "In[2]:2, in loss()" in str(report) and "ipython" not in str(error).lower()
    report = Report.load(tmp_path / "cells.json")
    assert report.run.finished and report.coverage.steps == 3 and report.is_kept_from_weights
    assert [refusal.step for refusal in report.refused] == [1]
    assert Report.load(tmp_path / "cells.previous.json").coverage.steps == 1


def test_stop_and_checkpoint_need_a_start():
    run = gradaudit.watch(torch.nn.Linear(2, 1))
    for method in (run.stop, run.checkpoint):
        with pytest.raises(gradaudit.UsageError):
            method()
    assert run.start().stop() is run.stop()
