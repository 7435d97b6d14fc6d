import json
import subprocess
import sys
from functools import partial

import pytest

from gradaudit import Report
from gradaudit.report.rules import RULES
from tests.support import command

slow = partial(pytest.param, marks=pytest.mark.slow)
SCRIPT = """
import itertools, sys, torch
w, spare, calls = *(torch.ones(n, requires_grad=True) for n in (3, 1)), itertools.count()
def honest(): return lambda: w.square().sum(), {"w": w}
def faulty(): return lambda: (w * w.detach()).sum(), {"[bold]w\\x1b[2J": w}
def warned(): return lambda: w.square().sum(), [w, spare]
def drifting(): return lambda: (w * next(calls)).sum(), [w]
def broken(): return lambda: w @ torch.ones(2), [w]
def leaving(): sys.exit(0)
def unpaired(): return w
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "losses.py").write_text(SCRIPT)
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("losses:honest", 0, "consistent"),
        slow("losses:honest --max-memory lots", 2, "max_memory"),
        slow("losses.py:warned", 0, "warning[never-trained]"),
        ("losses.py:warned --strict", 1, "warning[never-trained]"),
        ("losses.py:drifting", 3, "same batch"),
        ("losses.py:broken", 2, 'losses.py", line 8'),
        slow("losses.py:leaving", 2, "SystemExit"),
        slow("losses.py:unpaired", 2, "must return (loss_fn, params)"),
        ("losses.py:honnest", 2, "did you mean 'honest'"),
        slow("absent.py:build", 2, "there is no file absent.py"),
        slow("absent:build", 2, "there is no module absent"),
        slow("losses.py:honest --json no/such.json", 2, "does not exist"),
        ("losses.py:honest --json losses.py", 2, "refusing to write"),
    ],
)
def test_check(project, arguments, status, text):
    result = command("check", *arguments.split(), cwd=project)
    assert result.returncode == status, result.stderr
    assert text in result.stdout + result.stderr


def test_a_mismatch_is_shown_as_text_and_saved(project):
    result = command("check", "losses.py:faulty", "--json", "out.json", cwd=project)
    assert result.returncode == 1
    assert "--> losses.py:5" in result.stdout
    assert "[bold]w\\x1b[2J[0:3]" in result.stdout
    assert json.loads((project / "out.json").read_text())["verdict"] == "mismatch"
    assert Report.load(project / "out.json").findings[0].parameters == ["[bold]w\x1b[2J"]


def test_demo_catches_the_term():
    result = command("demo")
    assert result.returncode == 0, result.stderr
    for text in (
        " 0.000000 ",
        "error[phantom-gradient]",
        "(offset + u) - offset",
        "hidden.weight[",
    ):
        assert text in result.stdout
    assert result.stdout.splitlines()[-1].startswith("The glider is stopped")


def test_explain():
    listing = command("explain").stdout
    assert all(rule in listing for rule in RULES)
    assert "[[tool.gradaudit.accept]]" in command("explain", "detached").stdout
    misspelt = command("explain", "detatched")
    assert misspelt.returncode == 2 and "did you mean 'detached'" in misspelt.stderr


def test_help_does_not_import_torch():
    line = [sys.executable, "-X", "importtime", "-m", "gradaudit", "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert "typer" in imported and "torch" not in imported
