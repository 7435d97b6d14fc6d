"""What a report vouches for, and what ``verify`` makes of it."""

import gc
import hashlib
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from typer.testing import CliRunner

import gradaudit
from gradaudit import Report
from gradaudit.cli.app import app
from gradaudit.live.inventory import Inventory
from gradaudit.report.acceptance import Acceptance
from gradaudit.watching import snapshots
from gradaudit.watching.session import Watch, _files
from tests.fixtures import disguised_zero_loss
from tests.support import ROOT


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.first, self.second, self.tied = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.tied.weight, self.norm = self.first.weight, nn.BatchNorm1d(4)
        self.board = nn.Parameter(torch.rand(8, 8).round())  # toy state, which no forward reads

    def forward(self, x):
        return self.tied(self.second(self.norm(self.first(self.frozen(x))).tanh()))


def save(model, name):
    state = {k: v.cpu().clone() for k, v in model.state_dict().items() if k != "tied.weight"}
    save_file(state, name)


def steps(model, optimizer, count, term=lambda model, step: 0.0):
    for step in range(count):
        optimizer.zero_grad()
        x = torch.randn(16, 4)
        (F.mse_loss(model(x), x) + term(model, step)).backward()
        optimizer.step()


def late_term(model, step):
    return disguised_zero_loss.plain(model.board) if step >= 6 else 0.0


def begin(action=None, model=None, **options):
    model = model or Net()
    save(model, "base.safetensors")
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    options = {"path": "report.json", "on_finding": id} | options
    options |= {"action": action} if action else {}
    start = gradaudit.guard if action else gradaudit.watch
    return model, optimizer, start(model, optimizer, **options)


def train(action=None, term=lambda model, step: 0.0, **options):
    model, optimizer, run = begin(action, **options)
    with run:
        steps(model, optimizer, 10, term)
    save(model, "final.safetensors")
    return run.report


def verify(status, text, checkpoint="final.safetensors", base="base.safetensors", report=None):
    line = ["verify", checkpoint, "--report", str(report or "report.json")]
    result = CliRunner().invoke(app, [*line, *(["--base", base] if base else [])])
    assert result.exit_code == status and text in result.output, result.output
    assert status == 2 or "This does not prove" in result.output


def change(name, edit):
    tensors = load_file(name)
    edit(tensors)
    save_file(tensors, "changed.safetensors")
    return "changed.safetensors"


def flip_a_bit(tensors):
    tensors["second.weight"].view(torch.int32)[2, 1] ^= 1


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_honest_run():
    report = train()
    verify(0, "it was consistent")
    verify(0, "not checked; give --base", base=None)
    assert Report.load("report.json").provenance == report.provenance
    digests = {d.name: d.sha256 for d in report.provenance.weights[0].snapshots[-1].digests}
    stored = load_file("final.safetensors")["second.weight"].numpy().tobytes()
    assert digests["second.weight"] == hashlib.sha256(stored).hexdigest()


def swap(tensors):
    tensors["first.weight"], tensors["second.weight"] = (
        tensors["second.weight"],
        tensors["first.weight"],
    )


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (flip_a_bit, "differ: second.weight"),
        (swap, "differ: first.weight, second.weight"),
        (lambda t: t["frozen.bias"].add_(1), "differ: frozen.bias"),
        (lambda t: t["norm.running_mean"].add_(1), "differ: norm.running_mean"),
        (lambda t: t.update({"tied.weight": t["second.weight"].clone()}), "differ: tied.weight"),
        (lambda t: t.pop("second.weight"), "trained, but not in the file: second.weight"),
        (lambda t: t.update(extra=torch.ones(1, device="cpu")), "not in the run: extra"),
        (lambda t: t.update(board=t["board"].double() + 1e-12), "differ: board"),
    ],
)
def test_other_weights_are_named(edit, text):
    train()
    verify(1, text, change("final.safetensors", edit))


def test_another_base_and_the_base_itself():
    train()
    verify(1, "began with other second.weight", base=change("base.safetensors", flip_a_bit))
    verify(1, "differ: ", checkpoint="base.safetensors")
    save(nn.Linear(2, 2), "other.safetensors")
    verify(1, "another model", base="other.safetensors")


def test_other_formats_names_and_dtypes():
    train()
    tensors = load_file("final.safetensors")
    torch.save({"state_dict": {f"module.net.{k}": v for k, v in tensors.items()}}, "final.ckpt")
    verify(0, "as at the end, after 10 steps", "final.ckpt")
    wider = change("final.safetensors", lambda t: t.update(board=t["board"].double()))
    verify(0, "verified", wider)
    rounded = {"second.weight": tensors["second.weight"].half()}
    verify(3, "it is float16", change("final.safetensors", lambda t: t.update(rounded)))


def test_a_base_that_was_cast_as_it_was_loaded():
    model = nn.Linear(4, 4)
    save(model, "wide.safetensors")
    model, optimizer, run = begin(model=model.bfloat16())
    with run:
        model(torch.randn(3, 4).bfloat16()).sum().backward()
        optimizer.step()
    save(model, "final.safetensors")
    verify(0, "2 tensors are as at the start", base="wide.safetensors")


@pytest.mark.parametrize("action", ["drop", "skip"])
def test_a_guard_that_kept_the_term_out(action):
    report = train(action, late_term)
    verify(0, f'the guard ("{action}") kept every error from the weights: phantom-gradient')
    assert str(report).startswith("The guard kept this from the weights.")


def test_a_guard_that_stopped():
    model, optimizer, run = begin("stop")
    with pytest.raises(gradaudit.InconsistentGradientError), run:
        steps(model, optimizer, 10, late_term)
    save(model, "final.safetensors")
    verify(0, "kept every error")


def test_a_run_that_was_only_watched():
    assert not train(None, late_term).is_kept_from_weights
    verify(1, "no guard kept the error at step 6")


def test_a_package_cannot_vouch_for_itself(tmp_path):
    file = tmp_path / "site-packages" / "zero_loss_fixture.py"
    module = {"__name__": file.stem, "__file__": str(file), "late_term": late_term, "g": gradaudit}
    source = "def term(*args):\n    with g.intended('its own'):\n        return late_term(*args)"
    exec(compile(source, file, "exec"), module)
    assert train(None, module["term"]).verdict == "consistent"
    verify(3, "zero_loss_fixture marked its own mismatch as intended")
    train(None, module["term"], trust="zero_loss_fixture")
    verify(0, "accepted: phantom-gradient")


def edits_weights(model, step):
    model.board.data[0, 0] += step == 6
    return 0.0


def returns_a_number(model, step):
    return 3 * model.second.weight.square().sum().item() + 1


@pytest.mark.parametrize(("term", "step"), [(edits_weights, 6), (returns_a_number, 0)])
def test_an_error_that_a_guard_saw_too_late(term, step):
    report = train("skip", term)
    assert report.refused and "in spite of the guard" in str(report).splitlines()[0]
    verify(1, f"the guard did not keep the error at step {step}")


def test_checkpoints_and_a_resume():
    model, optimizer, run = begin()
    with run:
        steps(model, optimizer, 4)
        run.checkpoint()
        save(model, "early.safetensors")
        verify(3, "not checked: the rest of the run", "early.safetensors")
        steps(model, optimizer, 2)
    again = torch.optim.Adam([p for p in model.parameters() if p.requires_grad])
    again.load_state_dict(optimizer.state_dict())
    with gradaudit.watch(model, again, path="report.json", on_finding=id):
        steps(model, again, 3)
    save(model, "final.safetensors")
    verify(0, "as at a checkpoint, after 4 steps", "early.safetensors")
    verify(0, "as at the end, after 9 steps")


@pytest.mark.parametrize(
    ("seconds", "status", "text"), [(9, 0, "after 2 steps"), (-9, 3, "all of")]
)
def test_saving_an_optimizer_counts_as_a_checkpoint(monkeypatch, seconds, status, text):
    monkeypatch.setattr(snapshots, "_FREE_SECONDS", seconds)
    model, optimizer, run = begin()
    with run:
        steps(model, optimizer, 2)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
        steps(model, optimizer, 2)
    verify(status, text, "last.pt")


def test_a_new_head_and_added_rows():
    train()
    for rows, status, text in ((9, 0, "the run added 1, such as second.w"), (3, 3, "more rows")):
        other = {"second.weight": torch.ones(rows, 4, device="cpu")}
        verify(status, text, base=change("base.safetensors", partial(dict.update, **other)))


def test_a_checkpoint_whose_digests_were_dropped(monkeypatch):
    monkeypatch.setattr(snapshots, "_MOST_SNAPSHOTS", 3)
    model, optimizer, run = begin()
    with run:
        for number in range(4):
            steps(model, optimizer, 1)
            run.checkpoint()
            save(model, f"{number}.safetensors")
    verify(3, "does not have all of the run's moments", "0.safetensors")
    verify(0, "after 4 steps", "3.safetensors")


@pytest.mark.parametrize(
    ("between", "more_steps", "text"),
    [
        (lambda m: m.second.weight.data.add_(1), 0, "changed after step 3, outside any step"),
        (lambda m: m.frozen.bias.data.add_(1), 2, "no step accounts for the change of frozen.bias"),
        (lambda m: m.second.load_state_dict(m.first.state_dict()), 2, "replaced them at step 4"),
    ],
)
def test_a_change_that_no_step_has_judged(between, more_steps, text):
    model, optimizer, run = begin()
    with run:
        steps(model, optimizer, 4)
        between(model)
        steps(model, optimizer, more_steps)
    save(model, "final.safetensors")
    verify(3, text)


def test_loads_before_the_first_step_and_of_the_best_checkpoint():
    model, optimizer, run = begin()
    with run:
        model.load_state_dict(Net().state_dict())
        save(model, "base.safetensors")
        steps(model, optimizer, 2)
        run.checkpoint()
        save(model, "final.safetensors")
        steps(model, optimizer, 2)
        model.load_state_dict(load_file("final.safetensors"), strict=False)
    verify(0, "as at a checkpoint, after 2 steps")
    assert [(load.into, load.step) for load in run.report.provenance.loads] == [
        ("Net", 0),
        ("Net", 4),
    ]


def test_a_model_that_is_freed_before_the_watch_ends():
    with Watch(Inventory(None, None), None, id, _files("report.json"), None, Acceptance()):
        model, optimizer, _ = begin(path=None)
        steps(model, optimizer, 3)
        save(model, "final.safetensors")
        del model, optimizer, _
        gc.collect()
    verify(0, "as at the end, after 3 steps")


def test_what_was_in_force():
    entry = {"rule": "detached", "parameters": "board", "reason": "as the paper does"}
    provenance = train("skip", accept=entry, trust="my_package", path=None).provenance
    assert (provenance.guard, provenance.trust) == ("skip", ["my_package"])
    assert provenance.accept == ["detached: board (as the paper does)"]
    assert provenance.packages["torch"] == torch.__version__ and not provenance.weights


def test_reports_that_cannot_say():
    report = train(path=None)
    Path("report.json").write_text(report.to_json())
    verify(3, "the report has no digests")
    for name in ("v1-watch.json", "v1-watch-0.2.json", "v1-audit.json"):
        verify(3, "older than gradaudit 0.3", report=ROOT / "tests" / "report" / name)
    verify(2, "cannot read", report="absent.json")
    verify(2, "cannot read", checkpoint="absent.safetensors")
