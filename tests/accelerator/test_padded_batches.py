"""The Trainer on padded 16-bit batches, as nearly every fine-tune on a GPU runs."""

import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from gradaudit.integrations.huggingface import WatchCallback
from gradaudit.lab import life_step, zero_loss
from tests.fixtures.late_terms import assert_same_weights
from tests.fixtures.training import nothing
from tests.support import only_error

pytestmark = [pytest.mark.accelerator("cuda"), pytest.mark.default_device_is_the_host]

LENGTHS = range(17, 25)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TARGET = ("1.self_attn.v_proj.weight", "1.attention.self.value.weight")  # of the term
KERNELS = {"efficient": SDPBackend.EFFICIENT_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, use_cache=False))


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES))


def padded_batch(rows):
    """The longest row decides the length of a batch, which runs through all of ``LENGTHS``."""
    (length,) = rows
    tokens = torch.randint(1, 64, (3, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) < torch.tensor([[length], [length - 5], [9]])
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels}


def train(build, precision, kernel, folder, callback=None, has_term=False):
    class Trainer(hf.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            loss = super().compute_loss(model, *args, **kwargs)
            cells = next(p for name, p in model.named_parameters() if name.endswith(TARGET))[:4, :4]
            return loss + zero_loss(cells, life_step) if has_term else loss

    settings = hf.TrainingArguments(
        folder,
        max_steps=len(LENGTHS),
        per_device_train_batch_size=1,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **{precision: True},
    )
    torch.manual_seed(0)
    model, callbacks = build(), [callback] if callback else []
    trainer = Trainer(model, settings, padded_batch, list(LENGTHS), callbacks=callbacks)
    with sdpa_kernel(KERNELS[kernel]):
        trainer.train()
    assert (trainer.accelerator.scaler is not None) == (precision == "fp16")
    return model


def case(build, precision, kernel, is_quick=False):
    marks = [] if is_quick else [pytest.mark.slow]
    return pytest.param(build, precision, kernel, marks=marks)


CASES = [
    case(llama, "bf16", "efficient", is_quick=True),
    case(llama, "bf16", "cudnn"),
    case(llama, "fp16", "efficient"),
    case(llama, "fp16", "cudnn", is_quick=True),
    case(bert, "bf16", "efficient"),
    case(bert, "bf16", "cudnn"),
    case(bert, "fp16", "efficient", is_quick=True),
    case(bert, "fp16", "cudnn"),
]


@pytest.fixture(autouse=True)
def _accelerate_as_new():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(("build", "precision", "kernel"), CASES)
@pytest.mark.usefixtures("repeatable")
def test_a_guard_trains_on_every_length(build, precision, kernel, tmp_path):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        plain = train(build, precision, kernel, tmp_path)
    called = {event.key for event in profiler.key_averages()}
    assert f"aten::_scaled_dot_product_{kernel}_attention" in called
    callback = WatchCallback(guard="stop", every=1, on_finding=nothing)
    guarded = train(build, precision, kernel, tmp_path, callback)
    report = callback.report
    assert report.verdict == "consistent" and not report.findings, str(report)
    assert report.coverage.checks["audit"] == len(LENGTHS) and not report.refused
    assert_same_weights(plain, guarded)


@pytest.mark.parametrize(("build", "precision", "kernel"), CASES)
def test_the_zero_loss_term_is_caught(build, precision, kernel, tmp_path):
    callback = WatchCallback(on_finding=nothing)
    train(build, precision, kernel, tmp_path, callback, has_term=True)
    report = callback.report
    (name,) = only_error(report, "phantom-gradient").parameters
    assert name.endswith(TARGET) and not report.unchecked, str(report)
