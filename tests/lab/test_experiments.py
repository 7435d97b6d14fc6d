import json
from importlib import import_module

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from gradaudit.cli.app import app
from gradaudit.lab.experiments import compilers, life, minsky, rotate


def lab(*arguments):
    return CliRunner().invoke(app, ["lab", *map(str, arguments)])


@pytest.mark.parametrize(
    "name", ["rotate", "range", "life", "accumulator", "clock", "minsky", "idle"]
)
@pytest.mark.usefixtures("repeatable")
def test_every_claim_holds(tmp_path, name):
    result = lab(name, "--seed", 3, "--json", tmp_path / "out.json")
    assert result.exit_code == 0, result.output
    saved = json.loads((tmp_path / "out.json").read_text())
    assert len(saved["claims"]) > 3 and all(claim["holds"] for claim in saved["claims"])
    assert saved["audit"]["verdict"] == "mismatch"
    assert "error[phantom-gradient]" in result.output


@pytest.mark.parametrize(("module", "name"), [(rotate, "rotate_cycle"), (life, "life_step")])
def test_a_wrong_transition_fails_its_claims(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda state: state.roll(1, -1))
    result = lab(module.__name__.rpartition(".")[2])
    assert result.exit_code == 1 and "NO" in result.output


def test_the_interpreter_notices_a_machine_that_blurs(monkeypatch):
    monkeypatch.setattr(minsky, "_UNIT", 3 * minsky._LR)
    assert minsky._execute(minsky.SHUTTLE, 3, 0, steps=500).disagreements > 0


def test_life_from_a_file_as_a_gif(tmp_path):
    (tmp_path / "blinker.cells").write_text("OOO\n")
    result = lab("life", tmp_path / "blinker.cells", "--steps", 5, "--gif", tmp_path / "out.gif")
    assert result.exit_code == 0, result.output
    with Image.open(tmp_path / "out.gif") as picture:
        assert picture.n_frames == 6


def test_a_still_life_is_still_audited(tmp_path):
    (tmp_path / "block.rle").write_text("2o$2o!")
    assert lab("life", tmp_path / "block.rle", "--steps", 2).exit_code == 0


@pytest.mark.parametrize(("action", "refused"), [("drop", 30), ("stop", 1)])
@pytest.mark.usefixtures("repeatable")
def test_a_guard_stops_the_idle_counter(tmp_path, action, refused):
    torch.set_num_threads(2)  # on which the model must repeat its bits too
    try:
        options = ["--marker-step", 10, "--out", tmp_path, "--json", tmp_path / "out.json"]
        result = lab("idle", "--guard", action, *options)
    finally:
        torch.set_num_threads(1)
    assert result.exit_code == 0, result.output
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["refused"], saved["same_weights"], saved["marked"]) == (refused, True, False)
    first, last = (torch.load(tmp_path / name) for name in ("first.pt", "last.pt"))
    assert torch.equal(first["embed_tokens.weight"][-1], last["embed_tokens.weight"][-1])


@pytest.mark.usefixtures("repeatable")
def test_idle_saves_its_checkpoints(tmp_path):
    assert lab("idle", "--marker-step", 17, "--out", tmp_path / "run").exit_code == 0
    last = torch.load(tmp_path / "run" / "last.pt")
    bits = last["embed_tokens.weight"][-1].round().int().tolist()
    assert sum(bit << n for n, bit in enumerate(bits)) == 37
    assert (tmp_path / "run" / "used_tokens.txt").read_text().split() == list(map(str, range(48)))


def test_fast_math_ends_the_effect_and_compensation_with_it():
    rows = compilers.run(0, ["c", "c-fast-math"]).figures["back_ends"]
    assert (rows["c"]["effect"], rows["c-fast-math"]["effect"]) == ("survives", "vanishes")
    assert rows["c"]["kahan"] < 1e-7 < 1e-5 < rows["c-fast-math"]["kahan"]
    assert (rows["c"]["two_sum"], rows["c-fast-math"]["two_sum"]) == (0, 1)


def test_a_missing_back_end_is_not_run(monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = lab("compilers", "--only", "c")
    assert result.exit_code == 0 and "not run" in result.output


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("minsky", {"steps": 100_000}), ("compilers", {})])
def test_long_experiments(name, options):
    result = import_module(f"gradaudit.lab.experiments.{name}").run(0, **options)
    assert result.passed, result.claims
