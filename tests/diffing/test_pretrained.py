import copy

import peft
import pytest
import torch
import transformers as hf

from benchmarks.workloads import TEXT
from gradaudit import Report, diff
from tests.support import command, only_error

pytestmark = pytest.mark.slow

NAME, IDLE_ROW = "distilbert/distilgpt2", 31337


@pytest.fixture(scope="module")
def models():
    base = hf.AutoModelForCausalLM.from_pretrained(NAME)
    base.config.tie_word_embeddings = False
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.detach().clone())
    tuned = copy.deepcopy(base).train()
    tokens = hf.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(tuned.parameters(), lr=5e-4, weight_decay=0.1)
    for batch in tokens.split(32, dim=1) * 6:
        tuned(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return base, tuned


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_untied_fine_tune_of_distilgpt2(models, dtype, tmp_path):
    base, tuned = (copy.deepcopy(model).to(dtype) for model in models)
    base.save_pretrained(tmp_path / "base")
    tuned.save_pretrained(tmp_path / "honest")
    tuned.transformer.wte.weight.data[IDLE_ROW, 5] += 0.01
    tuned.save_pretrained(tmp_path / "changed")
    (tmp_path / "data.txt").write_text(TEXT)
    options = ["--data", "data.txt", "--tokenizer", NAME, "--json", "report.json"]
    for after, status in (("honest", 0), ("changed", 1)):
        result = command("diff", "base", after, *options, cwd=tmp_path)
        assert result.returncode == status, result.stdout + result.stderr
    finding = only_error(Report.load(tmp_path / "report.json"), "idle-rows")
    assert finding.regions == {"transformer.wte.weight": [((IDLE_ROW, IDLE_ROW + 1), (0, 768))]}


def test_a_lora_on_distilgpt2_by_its_hub_name(tmp_path):
    config = peft.LoraConfig(
        target_modules=["c_attn", "c_proj", "lm_head"], init_lora_weights=False
    )
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(NAME), config)
    model.save_pretrained(tmp_path)
    changes, wanted = (
        {tensor.name: tensor.change for tensor in report.movement if tensor.change}
        for report in (diff(NAME, tmp_path), diff(NAME, model.merge_and_unload()))
    )
    assert "transformer.wte.weight" in changes
    assert changes.keys() - wanted.keys() <= {"lm_head.weight"}
    assert {name: changes[name] for name in wanted} == pytest.approx(wanted, rel=1e-5)


def fine_tuned(name, is_tied):
    """Return a model after 120 steps, and the tokens that it saw. An untied one is a classifier."""
    loader = hf.AutoModelForCausalLM if is_tied else hf.AutoModelForSequenceClassification
    model = loader.from_pretrained(name).train()
    tokens = hf.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1, fused=True)
    for step, start in enumerate(torch.randint(tokens.shape[1] - 16, (120,)).tolist()):
        batch = tokens[:, start : start + 16]
        model(batch, labels=batch if is_tied else torch.tensor([step % 2])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, tokens.flatten().tolist()


@pytest.mark.parametrize(
    ("name", "is_tied", "layer"),
    [
        (NAME, True, "transformer.h.3.mlp.c_fc.weight"),
        (
            "distilbert/distilbert-base-uncased",
            False,
            "distilbert.transformer.layer.3.ffn.lin1.weight",
        ),
    ],
)
def test_a_real_fine_tune_has_no_finding_and_each_change_to_it_has_one(
    name, is_tied, layer, tmp_path
):
    model, used = fine_tuned(name, is_tied)
    model.save_pretrained(tmp_path)
    report = diff(name, tmp_path, used)
    assert not report.findings, str(report)
    assert report.verdict == ("inconclusive" if is_tied else "consistent"), str(report)
    assert not is_tied or "would have shown" in report.unchecked[0]

    def found(after, tokens=used):
        return [
            (f.rule, f.severity, *f.regions.values()) for f in diff(name, after, tokens).findings
        ]

    state = model.state_dict()
    whole = [tuple((0, size) for size in state[layer].shape)]
    assert found(state | {layer: 1000 * state[layer]}) == [("outlier", "warning", whole)]
    without = {key: tensor for key, tensor in state.items() if key != layer}
    assert found(without) == [("missing-tensor", "warning", whole)]
    table, row = model.get_input_embeddings().weight.data, [((20000, 20001), (0, 768))]
    table[20000] = table.std() * torch.randn(768)
    assert found(model) == [("idle-rows", "error", row)]
    assert found(model, None) == [("outlier", "warning", row)]
