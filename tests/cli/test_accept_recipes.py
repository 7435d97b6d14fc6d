"""From red to green with one command, and red again after a mistake."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import gradaudit
from gradaudit.cli.app import app
from tests.support import ROOT, assert_clean, command, errors, is_marked, only_error

RECIPES = ["ppo.py", "simsiam.py", "vq_vae.py"]
ACCEPT = ["accept", "report.json", "--reason", "by design"]


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "fixtures" / "recipes", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def add_a_mistake(script):
    text = Path(script).read_text()
    Path(script).write_text(text.replace("  # a place for a mistake", ".detach()  # cause"))


def accept(report):
    Path("report.json").write_text(report.to_json())
    result = CliRunner().invoke(app, ACCEPT)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("script", RECIPES)
def test_an_audit(script):
    def audit():
        return gradaudit.audit(*runpy.run_path(str(Path(script).absolute()))["build"]())

    red = audit()
    assert errors(red)
    accept(red)
    green = audit()
    assert_clean(green)
    assert {finding.reason for finding in green.findings} == {"by design"}
    assert not green.coverage.notes
    assert "gradaudit accept" in str(red) and "gradaudit accept" not in str(green)
    add_a_mistake(script)
    assert only_error(audit(), "detached").location.line == marked_line(script)


def marked_line(script):
    lines = Path(script).read_text().splitlines()
    return next(n for n, line in enumerate(lines, 1) if line.endswith("# cause"))


@pytest.mark.slow
@pytest.mark.parametrize("script", RECIPES)
@pytest.mark.parametrize(("way", "other_way"), [("check", "run --check"), ("run --check", "check")])
def test_the_commands(script, way, other_way, tmp_path):
    def audit(way):
        return command(*way.split(), "--json", "report.json", script, cwd=tmp_path)

    source, red = Path(script).read_text(), audit(way)
    assert red.returncode == 1 and "gradaudit accept report.json --reason" in red.stderr
    assert command(*ACCEPT, cwd=tmp_path).returncode == 0
    for green in (audit(way), audit(other_way)):
        assert green.returncode == 0, green.stdout + green.stderr
        assert "matches nothing" not in green.stdout + green.stderr
        assert "gradaudit accept" not in green.stderr
    assert Path(script).read_text() == source
    add_a_mistake(script)
    assert audit(way).returncode == 1
    assert is_marked(only_error(gradaudit.Report.load("report.json"), "detached"))


def clip(model):
    for parameter in model.parameters():
        parameter.data.clamp_(-0.05, 0.05)


def add_noise(model):
    for parameter in model.parameters():
        parameter.grad.add_(0.01 * torch.randn_like(parameter))


def shrink(model):
    model.weight.data.mul_(0.5)  # cause


def train(after_step=clip, zeroes=True):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradaudit.watch(model, optimizer, on_finding=lambda _: None) as run:
        for _ in range(12):
            if zeroes:
                optimizer.zero_grad()
            (model(torch.randn(4, 8)) - 1).square().mean().backward()
            add_noise(model)
            optimizer.step()
            after_step(model)
    return run.report


def test_writes_whose_line_only_audited_steps_see():
    red = train()
    assert {finding.rule for finding in errors(red)} == {"gradient-changed", "weights-changed"}
    assert red.coverage.checks["audit"] < red.coverage.checks["weights-changed"]
    accept(red)
    assert_clean(train())
    assert is_marked(only_error(train(shrink), "weights-changed"))
    assert "zero_grad() is missing" in only_error(train(zeroes=False), "gradient-changed").message
