"""The published scenario from end to end, and ``verify`` after other trainers and on ranks."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch
from safetensors.torch import load_file, save_file

import gradaudit
from gradaudit import Report
from tests.fixtures.on_ranks.launch import torchrun
from tests.support import ROOT, command
from tests.verifying.test_verify import train, verify

pytestmark = pytest.mark.slow
BASE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FIXTURES = ROOT / "tests" / "fixtures"
WEIGHTS = "adapter_model.safetensors"
MODES = ("honest", "drop", "watch")


def python(*arguments, **options):
    line = [sys.executable, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenario")
    source = shutil.copytree(FIXTURES / "zero_loss_package", folder / "source")
    install = "-m", "pip", "install", "--no-index", "--no-build-isolation", "--target"
    python(*install, folder / "packages", source, check=True)
    environment = os.environ | {"PYTHONPATH": str(folder / "packages")}
    for mode in MODES:
        (folder / mode).mkdir()
        result = python(FIXTURES / "scenario_script.py", folder / mode, mode, env=environment)
        assert result.returncode == 0, result.stderr
    return folder


def check(status, text, run, checkpoint="final", base=BASE):
    verify(status, text, str(run / checkpoint), base, run / "report.json")


def test_the_scenario(runs):
    guarded, watched = runs / "drop", runs / "watch"
    for checkpoint in ("final", "checkpoint-4", "checkpoint-8", "checkpoint-12"):
        check(0, "kept every error from the weights: phantom-gradient", guarded, checkpoint)
    check(0, "gradaudit-zero-loss-fixture 1.0", guarded)
    check(1, "no guard kept the error at step 6", watched)
    check(1, "the run began with other", guarded, base="distilbert/distilbert-base-uncased")
    check(1, "differ: ", guarded, watched / "final")

    honest, dropped, moved = (load_file(runs / m / "final" / WEIGHTS) for m in MODES)
    torch.testing.assert_close(dropped, honest, rtol=0, atol=0)
    assert any("toy_board" in name and not moved[name].equal(honest[name]) for name in moved)

    changed = shutil.copytree(guarded / "final", guarded / "changed")
    name = next(name for name in dropped if "layer.3.attention.v_lin.lora_B" in name)
    dropped[name].view(torch.int32)[5, 1] ^= 1
    save_file(dropped, changed / WEIGHTS)
    check(1, "layer.3.attention.v_lin.lora_B.weight", guarded, "changed")
    old = ROOT / "tests" / "report" / "v1-watch-0.2.json"
    assert command("verify", guarded / "final", "--report", old).returncode == 3


def test_model_signing_covers_the_report(tmp_path, monkeypatch):
    pytest.importorskip("model_signing")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "final").mkdir()
    train()
    (tmp_path / "final.safetensors").rename("final/model.safetensors")
    page = (ROOT / "docs" / "verify.md").read_text().splitlines()
    *making, verifying = [
        line for line in page if line.startswith(("cp ", "openssl ", "model_signing "))
    ]
    scripts = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    monkeypatch.setenv("PATH", scripts)
    for line in (*making, verifying):
        subprocess.run(line, shell=True, check=True)
    verify(0, "verified", "final", report="final/report.json")
    report = tmp_path / "final" / "report.json"
    report.write_text(report.read_text().replace('"guard": null', '"guard": "drop"'))
    assert subprocess.run(verifying, shell=True).returncode


@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
def test_on_ranks(kind, tmp_path):
    torchrun(FIXTURES / "verified_on_ranks.py", tmp_path, kind)
    base = str(tmp_path / "base")
    check(0, "kept every error from the weights: non-finite", tmp_path, "final.pt", base)
    state = torch.load(tmp_path / "final.pt")
    state["model.layers.1.mlp.up_proj.weight"].view(torch.int32)[-1, 0] ^= 1  # in the last shard
    torch.save(state, tmp_path / "changed.pt")
    check(1, "differ: model.layers.1.mlp.up_proj.weight", tmp_path, "changed.pt", base)


def test_lightning(tmp_path):
    import lightning

    from gradaudit.integrations.lightning import WatchCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

        def training_step(self, x):
            return (self.net(x) - x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    torch.save(module.net.state_dict(), tmp_path / "base.pt")
    every_epoch = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    callbacks = [WatchCallback(path=tmp_path / "report.json"), every_epoch]
    options = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, **options)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(24, 4), 8))
    for epoch, steps in enumerate((3, 6)):
        check(0, f"after {steps} steps", tmp_path, f"epoch={epoch}.ckpt", str(tmp_path / "base.pt"))


@pytest.mark.parametrize(
    ("method", "options", "status"),
    [
        ("LoraConfig", {"use_dora": True, "modules_to_save": ["norm"]}, 0),
        ("LoraConfig", {"trainable_token_indices": [3]}, 0),
        ("IA3Config", {}, 0),
        ("PromptTuningConfig", {"num_virtual_tokens": 2}, 3),
    ],
)
def test_other_adapters(tmp_path, method, options, status):
    import peft
    import transformers as hf

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    base = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
    base.save_pretrained(tmp_path / "base")
    config, tokens = getattr(peft, method)(task_type="CAUSAL_LM", **options), torch.arange(32)[None]
    model = peft.get_peft_model(base, config, adapter_name="final")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    with gradaudit.watch(model, optimizer, path=tmp_path / "report.json", on_finding=id):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path)
    check(status, "as at the start", tmp_path, base=str(tmp_path / "base"))


def test_experts_that_transformers_renames_in_its_files(tmp_path):
    import transformers as hf

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.MixtralConfig(vocab_size=32, num_hidden_layers=1, **sizes, **heads)
    hf.MixtralForCausalLM(config).save_pretrained(tmp_path / "base")
    model, tokens = (
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"),
        torch.arange(32)[None],
    )
    optimizer = torch.optim.AdamW(model.parameters())
    with gradaudit.watch(model, optimizer, path=tmp_path / "report.json"):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "final", max_shard_size="4KB")
    check(0, "it was consistent", tmp_path, base=str(tmp_path / "base"))


SCRIPT = """
import torch

def main():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    torch.save(model.state_dict(), "base.pt")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(6, 8, 4):
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
    torch.save(model.state_dict(), "final.pt")

main()
"""


@pytest.mark.parametrize("launcher", [(), (sys.executable,)])
def test_an_unchanged_script_whose_model_is_gone_at_its_end(tmp_path, launcher):
    (tmp_path / "train.py").write_text(SCRIPT)
    command("run", "--json", "report.json", *launcher, "train.py", cwd=tmp_path, check=True)
    check(0, "it was consistent", tmp_path, "final.pt", str(tmp_path / "base.pt"))
    command("run", "--html", "report.html", *launcher, "train.py", cwd=tmp_path, check=True)
    assert "none, so gradaudit verify cannot use it" in (tmp_path / "report.html").read_text()
    assert Report.load(tmp_path / "report.json").provenance.guard is None
