"""Which steps are captured, what they hold, and that the training never notices."""

import copy
import errno
import gc
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import weakref
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import gradaudit
from gradaudit import UsageError
from gradaudit.capturing.values import NotCaptured
from gradaudit.live.inventory import Inventory
from gradaudit.report.acceptance import Acceptance
from gradaudit.watching.capture.spikes import RecentRange
from gradaudit.watching.session import Watch, _files
from tests.support import ROOT, assert_clean, only_error

NAN = float("nan")


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1))


def train(folder, factors=(), steps=8, begin=gradaudit.watch, **options):
    """``factors`` multiply the labels of some steps. Without ``begin`` it is not watched."""
    torch.manual_seed(0)
    model, factors = network(), dict(factors)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    options = {"on_finding": id, "capture": folder} | options
    with begin(model, optimizer, **options) if begin else nullcontext() as run:
        for step in range(steps):
            optimizer.zero_grad()
            x = torch.randn(32, 4)
            F.mse_loss(model(x), x[:, :1] * factors.get(step, 1)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return model, optimizer, run and run.report


def skipping(*args, **options):
    return gradaudit.guard(*args, "skip", **options)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.fixture
def captured(tmp_path):
    train(tmp_path, {5: NAN})
    return tmp_path / "step-5"


def test_an_honest_run_writes_nothing_and_keeps_its_bits(tmp_path, repeatable):
    model, _, report = train(tmp_path / "steps", steps=150)
    assert_clean(report)
    assert not report.captures and not report.coverage.notes and not names(tmp_path)
    assert_same_state(model, train(None, steps=150, begin=None)[0])


def test_it_is_off_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not train(None, {5: NAN})[2].captures and not names(tmp_path)


def test_weights_and_state_are_from_before_the_update(captured, repeatable):
    expected, its_optimizer, _ = train(None, steps=5, begin=None)
    model = network().requires_grad_(False)
    optimizer = torch.optim.Adam([{"params": [p]} for p in reversed([*model.parameters()])], 0.5)
    gradaudit.load_step(captured).restore(model, optimizer)
    assert_same_state(model, expected)
    assert [group["lr"] for group in optimizer.param_groups] == [1e-3] * 4
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert ours.requires_grad
        torch.testing.assert_close(optimizer.state[ours], its_optimizer.state[theirs])


def test_a_spike_is_a_note_and_few_are_kept(tmp_path):
    spikes = {20: 10, 80: 1e2, 140: 1e3, 200: 1e2}
    _, _, report = train(tmp_path, spikes, steps=210)
    assert_clean(report)
    assert names(tmp_path) == ["step-140", "step-20"]
    assert [Path(capture.path).name for capture in report.captures] == ["step-20", "step-140"]
    assert sum("far above its recent" in note for note in report.coverage.notes) == len(spikes)


def test_clipping_does_not_hide_a_spike_of_the_gradient(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with gradaudit.watch(model, optimizer, capture=tmp_path) as run:
        for step in range(30):
            optimizer.zero_grad()
            frequency = 1e4 if step == 25 else 1.0
            (frequency * model(torch.randn(32, 4))).sin().add(2).mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
    assert [(c.step, "gradient" in c.reason) for c in run.report.captures] == [(25, True)]


@pytest.mark.parametrize(
    "series",
    [
        lambda step, noise: 5 * 0.99**step + 0.1 * noise,
        lambda step, noise: -3.0 + 0.01 * step + 0.1 * noise,
        lambda step, noise: 2.0 + 1e-3 * (step % 100 == 99),
        lambda step, noise: 0.0,
        lambda step, noise: noise**2,
    ],
)
def test_an_ordinary_series_has_no_spike(series):
    recent, noises = RecentRange("the loss", 0.25), numpy.random.default_rng(0).normal(size=1000)
    assert not any(recent.add(series(*point)) for point in enumerate(noises))


def test_an_error_that_repeats_is_captured_once(tmp_path):
    _, _, report = train(tmp_path, dict.fromkeys((4, 5, 7), NAN), begin=skipping)
    assert names(tmp_path) == ["step-4"] and report.is_kept_from_weights


@pytest.mark.parametrize("options", [{"begin": gradaudit.guard}, {"on_finding": "raise"}])
def test_a_step_that_ends_the_run_is_captured(tmp_path, options):
    with pytest.raises(gradaudit.InconsistentGradientError) as raised:
        train(tmp_path, {5: NAN}, **options)
    assert names(tmp_path) == ["step-5"] and "captured: " in str(raised.value)


@pytest.mark.parametrize("ends_by", ["our error", "torch's error"])
def test_an_error_that_comes_to_no_step_is_captured(tmp_path, ends_by):
    model, x = network(), torch.randn(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    on_finding = "raise" if ends_by == "our error" else id
    run = gradaudit.watch(model, optimizer, capture=tmp_path, on_finding=on_finding)
    with pytest.raises((gradaudit.InconsistentGradientError, RuntimeError)), run:
        output = model(x)
        (output * (output.detach() if ends_by == "our error" else NAN)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    assert torch.equal(gradaudit.load_step(tmp_path / "step-0").calls[0][0][0], x)


def test_it_keeps_no_model_alive(tmp_path):
    files, given = _files(tmp_path / "report.json"), (None, Acceptance())
    with Watch(Inventory(None, None), None, id, files, *given, capture=tmp_path):
        weight = weakref.ref(train(None, steps=2, begin=None)[0][0].weight)
        gc.collect()
        assert weight() is None


def test_an_earlier_capture_stays(captured):
    before = names(captured)
    train(captured.parent, {5: float("inf")})
    assert names(captured.parent) == ["step-5", "step-5.2"] and names(captured) == before


Pair = namedtuple("Pair", "first second")


@dataclass
class Batch:
    images: torch.Tensor
    callback: object


class TakesAnything(nn.Linear):
    def forward(self, x, *_, **__):
        return super().forward(x)


def test_arguments_come_back_as_they_were(tmp_path):
    model, x = TakesAnything(4, 1), torch.full((3, 4), NAN)
    images = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    packed, cycle = PackedSequence(x, torch.tensor([2, 1], device="cpu")), []
    cycle.append(cycle)
    plain = {1: (None, True, "a\nb", 2**40, float("inf")), "slice": slice(1, None), "d": torch.half}
    host = {"device": "cpu"}
    with gradaudit.watch(model, capture=tmp_path, on_finding=id):
        others = {"plain": plain, "array": numpy.arange(3), "cycle": cycle, "packed": packed}
        others |= {"sparse": torch.eye(2, **host).to_sparse(), "z": torch.tensor([1j], **host)}
        model(x, Pair(x, [x[0]]), Batch(images, print), **others).sum().backward()
    (((first, pair, batch), kwargs),) = gradaudit.load_step(tmp_path / "step-0").calls
    assert pair.first is first and pair.second[0].shape == (4,) and kwargs["plain"] == plain
    assert torch.equal(batch.images, images) and batch.images.stride() == images.stride()
    assert batch.callback == NotCaptured("builtin_function_or_method")
    assert kwargs["array"].tolist() == [0, 1, 2] and type(kwargs["packed"]) is type(packed)
    assert kwargs["sparse"].to_dense().tolist() == [[1, 0], [0, 1]] and kwargs["z"].item() == 1j


def test_two_models_two_optimizers_and_a_weight_of_no_model(tmp_path):
    def build():
        first, second, scale = nn.Linear(4, 4), nn.Linear(4, 4), torch.rand(()).requires_grad_()
        optimizers = [torch.optim.Adam([*first.parameters(), scale])]
        return [first, second], [*optimizers, torch.optim.SGD(second.parameters())], scale

    models, optimizers, scale = build()
    with gradaudit.watch(models, optimizers, capture=tmp_path, on_finding=id):
        hidden = models[0](torch.randn(3, 4))
        (scale * models[1](hidden) * NAN).sum().backward()
        expected = copy.deepcopy((models, scale.detach()))
        for optimizer in optimizers:
            optimizer.step()
    step, (models, optimizers, scale) = gradaudit.load_step(tmp_path / "step-0"), build()
    step.restore(models, optimizers)
    assert_same_state(nn.ModuleList(models), nn.ModuleList(expected[0]))
    assert scale == expected[1] and torch.equal(step.calls[1][0][0], hidden)


def test_autocast_is_put_back(tmp_path, device):
    model = network()
    with gradaudit.watch(model, capture=tmp_path, on_finding=id):
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            output = model(torch.randn(3, 4))
        (output.float() * NAN).sum().backward()
    (call,) = gradaudit.load_step(tmp_path / "step-0").calls
    with call.context():
        assert torch.equal(model(*call[0]), output)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: (nn.Linear(4, 1), None), "is not the captured Sequential"),
        (lambda: (nn.Sequential(*network()[:3], nn.Linear(8, 2)), None), r"as \[1, 8\], not \[2"),
        (lambda: (m := network(), torch.optim.SGD(m.parameters())), "has no SGD .* it has Adam"),
    ],
)
def test_what_does_not_fit_is_left_untouched(captured, other, message):
    model, optimizer = other()
    before = copy.deepcopy(model)
    with pytest.raises(UsageError, match=message):
        gradaudit.load_step(captured).restore(model, optimizer)
    assert_same_state(model, before)


@pytest.mark.parametrize("when", ["beforehand", "midway"])
def test_a_full_disk_costs_only_the_capture(tmp_path, monkeypatch, capsys, when, repeatable):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if when == "midway":
        monkeypatch.setattr(Path, "write_bytes", no_space)
    else:
        usage = shutil.disk_usage(tmp_path)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    model, _, report = train(tmp_path, {5: NAN}, begin=skipping)
    only_error(report, "non-finite")
    assert not report.unchecked and not report.captures and not names(tmp_path)
    assert "step 5 was not captured" in capsys.readouterr().err
    assert_same_state(model, train(None, {5: NAN}, begin=skipping)[0])


IN_A_PROCESS = """
import os, pathlib, resource, signal, sys
from tests.capturing.test_capture import NAN, skipping, train

if sys.argv[2] == "kill":
    pathlib.Path.write_bytes = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
assert train(sys.argv[1], {5: NAN}, begin=skipping)[2].is_kept_from_weights
"""


@pytest.mark.slow
def test_a_kill_and_a_refused_write_leave_no_step(tmp_path):
    def run(how):
        line = [sys.executable, "-B", "-c", IN_A_PROCESS, tmp_path, how]
        return subprocess.run(line, cwd=ROOT, capture_output=True, text=True)

    refused = run("limit")
    assert refused.returncode == 0 and "was not captured: File too large" in refused.stderr
    assert not names(tmp_path) and run("kill").returncode == -signal.SIGKILL
    (draft,) = tmp_path.iterdir()
    with pytest.raises(UsageError, match="cut short"):
        gradaudit.load_step(draft)
    os.utime(draft, (0, 0))
    train(tmp_path, {5: NAN})
    assert names(tmp_path) == ["step-5"]


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path / "ran"),)


def edit(change):
    def damage(folder):
        manifest = json.loads((folder / "rank-0.json").read_text())
        change(manifest)
        (folder / "rank-0.json").write_text(json.dumps(manifest))

    return damage


def tensors_file(folder):
    return next(folder.glob("*.safetensors"))


def first_tensor(manifest):
    return next(entry for name, entry in manifest["tensors"].items() if name.startswith("batches"))


DAMAGES = {
    "changed or cut short": lambda f: (t := tensors_file(f)).write_bytes(
        t.read_bytes()[:-1] + b"?"
    ),
    "safetensors has been": lambda f: tensors_file(f).write_bytes(pickle.dumps(RunsCode(f))),
    "is missing": lambda f: tensors_file(f).unlink(),
    "it has no rank-0.json": lambda f: (f / "rank-0.json").unlink(),
    "not valid JSON": lambda f: (f / "rank-0.json").write_text('{"step": '),
    "is not ours": lambda f: (f / "rank-0.json").write_text("[]"),
    "No such file": shutil.rmtree,
    "upgrade gradaudit": edit(lambda m: m.update(format_version=2)),
    "missing required field": edit(lambda m: m.pop("models")),
    "matching regex": edit(lambda m: first_tensor(m).update(file="../../other")),
    "damaged captured step": edit(lambda m: first_tensor(m).update(dimension_order=[7])),
    "unknown kind": edit(lambda m: m["micro_batches"][0].update(tensors=["call", "os.system"])),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_or_foreign_folder(captured, message):
    DAMAGES[message](captured)
    with pytest.raises(UsageError, match=message):
        gradaudit.load_step(captured)
    assert not (captured / "ran").exists()


def test_the_sample_of_format_1_opens_whole():
    step, model = gradaudit.load_step(Path(__file__).with_name("format-1")), nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    step.restore(model, optimizer)
    ((args, _),), (labels,) = step.calls, step.tensors
    assert (step.step, labels.tolist()) == (3, [[float("inf")]]) and args[0].tolist() == [[1, 2]]
    assert int(optimizer.state[model.bias]["step"]) == 3 and model.weight.isfinite().all()


def test_bad_arguments(captured):
    with pytest.raises(UsageError, match="give one of the steps in it: step-5"):
        gradaudit.load_step(captured.parent)
    with pytest.raises(UsageError, match="has no rank 1; it has 0"):
        gradaudit.load_step(captured, rank=1)
    with pytest.raises(UsageError, match="is not a folder"):
        gradaudit.watch(network(), capture=captured / "rank-0.json" / "steps")
    with pytest.raises(UsageError, match="must name a folder"):
        gradaudit.watch(network(), capture=True)
