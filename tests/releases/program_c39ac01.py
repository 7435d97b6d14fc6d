"""Uses what the release at commit c39ac01 added to the public interface. Never edit it to pass."""

import json
import subprocess
import sys
from pathlib import Path

import torch

import gradaudit
from gradaudit import InconsistentGradientError, Report

torch.manual_seed(0)


def command(*words):
    return subprocess.run([sys.executable, "-m", *words], capture_output=True).returncode


def guarded(action, **options):
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    with gradaudit.guard(model, optimizer, action, on_finding=str, **options) as run:
        for step in range(8):
            loss = model(torch.randn(16, 8)).square().mean()
            if step >= 5:
                loss = loss + ((2.0**30 + model.weight) - 2.0**30).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return run.report


for action, outcome in (("skip", "skipped"), ("drop", "trimmed")):
    report = guarded(action, path="guard.json", trust=["__main__"], max_memory="1GB")
    assert report.verdict == "mismatch" and report.run.finished
    assert [(r.step, r.outcome, r.rank) for r in report.refused] == [
        (step, outcome, None) for step in (5, 6, 7)
    ]
    assert Report.load("guard.json").refused == report.refused
assert Report.load("guard.previous.json").refused[0].outcome == "skipped"
try:
    guarded("stop")
    raise SystemExit("the guard did not stop")
except InconsistentGradientError as error:
    assert str(error.report.findings[0]).startswith("error[phantom-gradient]")

x = torch.randn(5, 7)
silu = torch.nn.functional.silu
report = gradaudit.assert_op(lambda x: x * x.sigmoid(), (x,), reference=silu, order=2)
assert report.coverage.on_operator

Path("model.py").write_text("""
import torch

def quantize(z):
    return z + (z.round() - z).detach()

def build():
    w = torch.randn(4, requires_grad=True)
    return lambda: (quantize(w) - 0.3).square().sum(), {"w": w}

def test_loss():
    build()[0]().backward()
""")
outputs = "--json", "report.json", "--sarif", "report.sarif"
assert command("gradaudit", "check", "model.py:build", *outputs) == 1
assert json.loads(Path("report.sarif").read_text())["runs"][0]["results"]
assert command("gradaudit", "accept", "report.json", "--reason", "straight-through") == 0
assert command("pytest", "--gradaudit", "--gradaudit-json", "tests.json", "model.py") == 0
assert Report.load("tests.json").findings[0].severity == "intended"
