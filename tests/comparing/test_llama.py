import pytest
import torch

import gradaudit
from tests.fixtures import llama_pairs
from tests.fixtures.devices import run_device
from tests.fixtures.llama_pairs import DIFFERENT, SAME, llama
from tests.support import assert_clean, only_error

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@each_dtype
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("pair", SAME)
def test_a_change_that_changes_nothing(pair, dtype, seed):
    torch.manual_seed(seed)
    assert_clean(gradaudit.compare(*pair(llama(dtype))))


@pytest.mark.slow
@each_dtype
def test_inductor(dtype):
    for seed in range(10):
        torch.manual_seed(seed)
        assert_clean(gradaudit.compare(*llama_pairs.inductor(llama(dtype))))


@each_dtype
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("pair", DIFFERENT)
def test_a_change_that_is_another_loss(pair, dtype, seed):
    torch.manual_seed(seed)
    report = gradaudit.compare(*pair(llama(dtype)))
    finding = only_error(report, "reference-mismatch")
    assert finding.parameters and finding.error > finding.noise
    if pair is llama_pairs.another_epsilon:
        assert "the output of model.layers.1.input_layernorm " in finding.message
        assert "self.input_layernorm(" in finding.location.source
        outputs = [row for row in report.differences if row.quantity == "output"]
        assert next(row.name for row in outputs if row.differs) == "model.layers.1.input_layernorm"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_scale_below_one_rounding_is_traced_to_its_module(seed):
    torch.manual_seed(seed)
    model, name = llama(torch.bfloat16), "model.layers.1.post_attention_layernorm"
    reference, candidate = llama_pairs.changed(model, lambda _: None)
    candidate[1].get_submodule(name).variance_epsilon = 1e-5
    finding = only_error(gradaudit.compare(reference, candidate), "reference-mismatch")
    assert f"the output of {name} " in finding.message


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", ["weights", "autocast"])
def test_float32_against_bfloat16(form, seed):
    torch.manual_seed(seed)
    cast = (lambda model: model.bfloat16()) if form == "weights" else (lambda _: None)
    reference, (loss, other) = llama_pairs.changed(llama(), cast)

    def narrow():
        with torch.autocast(run_device(), torch.bfloat16, enabled=form == "autocast"):
            return loss()

    assert_clean(gradaudit.compare(reference, (narrow, other)))
    report = gradaudit.compare(reference, (lambda: 1.2 * narrow(), other))
    assert "1.2" in only_error(report, "reference-mismatch").message


@pytest.mark.accelerator
def test_the_reference_on_the_host():
    model = llama()
    batch, on_host = llama_pairs.padded_batch(model), llama().cpu()
    on_host.load_state_dict(model.state_dict())

    def reference():
        with torch.device("cpu"):
            return on_host(**{name: tensor.cpu() for name, tensor in batch.items()}).loss

    assert_clean(gradaudit.compare((reference, on_host), llama_pairs.plain(model, batch)))
    model.model.norm.variance_epsilon = 1e-3
    report = gradaudit.compare((reference, on_host), llama_pairs.plain(model, batch))
    assert "the output of model.norm " in only_error(report, "reference-mismatch").message


@pytest.mark.slow
@each_dtype
def test_pretrained_smollm2(dtype):
    import transformers as hf

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).train()
    text = "The capital of France is Paris, and the river that runs through it is the Seine. " * 3
    words = torch.tensor(hf.AutoTokenizer.from_pretrained(name)(text).input_ids)
    rows = torch.stack([words[start : start + 14] for start in (0, 5, 11, 17)])
    assert_clean(gradaudit.compare(*llama_pairs.eager_attention(model, rows)))
    assert_clean(gradaudit.compare(*llama_pairs.packing(model, rows)))
    only_error(gradaudit.compare(*llama_pairs.leaking_packing(model, rows)), "reference-mismatch")
