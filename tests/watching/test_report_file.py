"""A watch's report says what ran and whether it finished, adds up, and outlives a resume."""

import copy
import json
import shutil
import sys
from datetime import UTC, datetime

import pytest
import torch

from gradaudit import Report
from tests.fixtures.devices import run_device
from tests.fixtures.loops import adamw, mse, network, plain_steps, sgd
from tests.fixtures.training import watched
from tests.support import assert_clean, errors, only_error


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.json"


def test_it_is_not_green_before_the_end(path):
    model = network()
    with watched(model, optimizer := sgd(model), path=path) as run:
        plain_steps(model, optimizer)
        saved = Report.load(path)
        assert json.loads(path.read_text())["verdict"] == saved.verdict == "inconclusive"
        assert not saved.run.finished and saved.coverage.steps == 6
        assert "unfinished" in str(saved) and 'class="inconclusive"' in saved.to_html()
    assert_clean(saved := Report.load(path))
    assert saved == run.report and saved.run.finished and saved.run.command
    started, ended = map(datetime.fromisoformat, (saved.run.started, saved.run.updated))
    assert started <= ended <= datetime.now(UTC)


def test_it_names_the_exception_that_ended_the_run(path):
    model = network()
    with pytest.raises(KeyError), watched(model, optimizer := sgd(model), path=path):
        plain_steps(model, optimizer)
        raise KeyError
    assert "ended by KeyError" in str(Report.load(path))


def test_it_holds_no_value_of_the_command(path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["\udcff.py", "--hfToken", "x", "--lr=1"])
    model = network()
    with watched(model, optimizer := sgd(model), path=path):
        plain_steps(model, optimizer, 1)
    assert Report.load(path).run.command == ["\\udcff.py", "--hfToken", "***", "--lr=***"]


def test_a_folder_that_is_deleted_stops_nothing(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    model = network()
    optimizer = sgd(model)
    options = {"path": "report.json", "on_finding": "warn"}
    with pytest.warns(UserWarning, match="detached"), watched(model, optimizer, **options) as run:
        shutil.rmtree(folder)
        for _ in range(3):
            optimizer.zero_grad()
            (mse(model) + model[0].bias.detach().sum()).backward()
            optimizer.step()
    assert only_error(run.report, "detached").count == 3
    assert capsys.readouterr().err.count("cannot write") == 1


def test_a_disk_that_fills_up_leaves_no_green_file(path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    model = network()
    with watched(model, optimizer := sgd(model), path=path):
        plain_steps(model, optimizer)
        monkeypatch.setattr("pathlib.Path.write_bytes", full)
    assert Report.load(path).verdict == "inconclusive"
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def train_with_an_edit(model, optimizer, path, edit_after=None, state=None):
    with watched(model, optimizer, path=path) as run:
        if state is not None:
            optimizer.load_state_dict(state)
        for step in range(5):
            plain_steps(model, optimizer, 1)
            model[0].bias.data += step == edit_after
    return run.report


@pytest.mark.parametrize("loads_inside", [False, True])
@pytest.mark.parametrize("make", [adamw, lambda model: sgd(model, momentum=0.9)])
def test_a_resumed_run_counts_on_and_keeps_the_earlier_findings(path, make, loads_inside):
    model = network()
    train_with_an_edit(model, first := make(model), path, edit_after=1)
    state, second = first.state_dict(), make(model)
    if not loads_inside:
        second.load_state_dict(state)
    report = train_with_an_edit(model, second, path, state=state if loads_inside else None)
    assert only_error(report, "weights-changed").step == 2
    assert report.coverage.steps == 10 and report.ledger[0].steps == list(range(10))
    assert Report.load(path) == report


def test_steps_that_a_resume_takes_back_lose_their_findings(path):
    model = network()
    plain_steps(model, optimizer := adamw(model), 2)
    state = copy.deepcopy(optimizer.state_dict())
    train_with_an_edit(model, adamw(model), path, edit_after=3)
    report = train_with_an_edit(model, adamw(model), path, state=state)
    assert not errors(report) and report.ledger[0].steps == list(range(7))
    assert any("taken back" in note for note in report.coverage.notes)


def test_a_new_run_starts_afresh_and_keeps_the_old_report_beside_it(path):
    model = network()
    first = train_with_an_edit(model, optimizer := adamw(model), path, edit_after=1)
    with pytest.raises(KeyError), watched(model, optimizer, path=path):
        raise KeyError
    second = train_with_an_edit(model, optimizer, path)
    assert_clean(second)
    assert second.ledger[0].steps[0] == 0
    assert Report.load(path.with_name("report.previous.json")) == first


LOSSES = {
    "a final division": lambda model: (mse(model) + 0.1 * model[0].weight.square().sum()) / 12,
    "a constant": lambda model: 2 * (mse(model) + 3.5) - torch.tensor(1.25),
    "a mean of terms": lambda model: -torch.stack([mse(model), mse(model).log()]).mean(),
}


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("micro_batches", [1, 5])
@pytest.mark.parametrize("name", LOSSES)
def test_the_ledger_adds_up_to_each_steps_loss(name, micro_batches, scaled):
    model, totals = network(), []
    optimizer, scaler = sgd(model), torch.amp.GradScaler(run_device(), enabled=scaled)
    with watched(model, optimizer, every=None) as run:
        for _ in range(2):
            optimizer.zero_grad()
            totals.append(0)
            for _ in range(micro_batches):
                scaler.scale(loss := LOSSES[name](model)).backward()
                totals[-1] += loss.item()
            scaler.step(optimizer)
            scaler.update()
    sums = map(sum, zip(*(entry.values for entry in run.report.ledger), strict=True))
    assert list(sums) == pytest.approx(totals, rel=1e-5)
