"""A captured step, opened in a new process, gives the same loss and gradients bit for bit."""

import subprocess
import sys

import pytest
import torch

import gradaudit
from gradaudit.numerics.tensors import same_bits
from tests.fixtures import bad_steps
from tests.fixtures.on_ranks.launch import torchrun
from tests.support import ROOT, command


def assert_same(seen, again):
    assert seen.keys() == again.keys() == {bad_steps.SPIKE, bad_steps.NAN}
    for step, tensors in seen.items():
        assert [n for n, t in tensors.items() if not same_bits(t, again[step][n])] == []
    assert seen[bad_steps.SPIKE]["layers.4.weight"].isfinite().all()
    assert seen[bad_steps.NAN]["layers.4.weight"].isnan().all()


def test_a_plain_loop(tmp_path, repeatable):
    seen = bad_steps.train_by_loop("loop", tmp_path, rank=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-120", "step-250"]
    assert_same(seen, {step: bad_steps.replay("loop", tmp_path / f"step-{step}") for step in seen})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["loop", "trainer", "ddp", "fsdp"])
def test_in_a_new_process(kind, tmp_path):
    ranks = 2 if kind in ("ddp", "fsdp") else 1
    for action in ("train", "replay"):
        line = "-m", "tests.fixtures.bad_steps", action, kind, tmp_path
        if ranks > 1:
            torchrun(*line)
        else:
            subprocess.run([sys.executable, *line], cwd=ROOT, check=True)
    for rank in range(ranks):
        assert_same(*(torch.load(tmp_path / f"{name}-{rank}.pt") for name in ("train", "replay")))
    folder = tmp_path / "captures" / "step-250"
    assert gradaudit.load_step(folder).ranks == list(range(ranks))
    if kind == "ddp":  # one file of weights and one of state, and each rank's buffers and batches
        assert len(list(folder.glob("*.safetensors"))) == 2 + 2 * ranks
        assert gradaudit.load_step(folder, rank=1).tensors[1].isnan().any()
        assert not gradaudit.load_step(folder, rank=0).tensors[1].isnan().any()
    if kind == "fsdp":
        model = bad_steps.Net()
        torch.nn.utils.parametrize.remove_parametrizations(model.layers[0], "weight")
        gradaudit.load_step(folder).restore(model, torch.optim.AdamW(model.parameters()))
        (folder / "rank-1.json").unlink()
        with pytest.raises(gradaudit.UsageError, match="lacks some ranks' parts"):
            gradaudit.load_step(folder).restore(model)


ON_THE_HOST = """
import sys, torch, gradaudit
from tests.fixtures.bad_steps import Net

step, model = gradaudit.load_step(sys.argv[1]), Net()
optimizer = torch.optim.AdamW(model.parameters())
step.restore(model, optimizer)
(args, kwargs), labels = step.calls[1], step.tensors[1]
assert labels.is_cpu and int(optimizer.state[model.layers[4].bias]["step"]) == 120
with step.calls[1].context():
    loss = torch.nn.functional.mse_loss(model(*args, **kwargs), labels) / 2
assert torch.isclose(loss, step.micro_batches[1].loss, rtol=0.05)
"""


@pytest.mark.accelerator
def test_a_step_of_a_device_opens_on_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(bad_steps, "NAN", bad_steps.SPIKE + 1)
    bad_steps.train_by_loop("loop", tmp_path, rank=0)
    assert not gradaudit.load_step(tmp_path / "step-120").tensors[0].is_cpu
    assert gradaudit.load_step(tmp_path / "step-120", device="cpu").tensors[0].is_cpu
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    subprocess.run([sys.executable, "-c", ON_THE_HOST, tmp_path / "step-120"], cwd=ROOT, check=True)


SCRIPT = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(8):
    optimizer.zero_grad()
    model(torch.randn(3, 4) / (step != 5)).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_the_command(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = command("run", "--guard", "stop", "--capture", "bad", "train.py", cwd=tmp_path)
    assert result.returncode == 1 and "captured: " in result.stderr
    step = gradaudit.load_step(tmp_path / "bad" / "step-5")
    step.restore(torch.nn.Linear(4, 1))
    assert step.calls[0][0][0].isinf().all()
    result = command("run", "--capture", "train.py", "train.py", cwd=tmp_path)
    assert result.returncode == 2 and "is not a folder" in result.stderr
