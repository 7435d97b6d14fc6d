"""A saved adapter, and a PEFT model in memory, against PEFT's own merge."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers as hf

import gradaudit
from gradaudit import UsageError
from gradaudit.diffing.adapters import Merge
from gradaudit.diffing.checkpoint import open_checkpoint
from gradaudit.diffing.stored import Stored
from tests.diffing.conftest import USED, fine_tuned
from tests.fixtures.honest_models import tiny_llama
from tests.support import assert_clean, only_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 64, "num_key_value_heads": 2}


def llama(**options):
    return tiny_llama(**{"tie_word_embeddings": False} | options)


def tied():
    return llama(tie_word_embeddings=True)


def biased():
    return llama(attention_bias=True)


def gpt2(kind=hf.GPT2LMHeadModel):
    return kind(hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=64, n_positions=8))


def mixtral(width=12):
    config = hf.MixtralConfig(**TEXT, intermediate_size=width, num_local_experts=3)
    return hf.MixtralForCausalLM(config)


def gpt_oss():
    config = hf.GptOssConfig(**TEXT, intermediate_size=16, num_local_experts=4, head_dim=8)
    return hf.GptOssForCausalLM(config)


def llava():
    vision = hf.CLIPVisionConfig(**SMALL, intermediate_size=8, image_size=8, patch_size=4)
    text = hf.LlamaConfig(**TEXT, intermediate_size=8)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=5)
    return hf.LlavaForConditionalGeneration(config)


def convolutions():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 6, 3), torch.nn.Conv1d(6, 6, 2))


def lora(*targets, **options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": list(targets)} | options)


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "plain": (llama, lora("q_proj", "down_proj", lora_dropout=0.1, task_type="CAUSAL_LM")),
    "bfloat16": (lambda: llama().bfloat16(), lora("q_proj")),
    "all_linear": (llama, lora(target_modules="all-linear", exclude_modules=["o_proj"])),
    "one_layer": (llama, lora("q_proj", layers_to_transform=[1], layers_pattern="layers")),
    "rslora": (llama, lora("q_proj", "v_proj", use_rslora=True, rank_pattern={"v_proj": 2})),
    "alpha_pattern": (
        llama,
        lora("q_proj", "k_proj", "v_proj", alpha_pattern={"q_proj|v_proj": 40, "^model.*1.*": 3}),
    ),
    "lora_bias": (biased, lora("q_proj", lora_bias=True)),
    "bias_all": (biased, lora("q_proj", bias="all")),
    "both_biases": (biased, lora("q_proj", bias="lora_only", lora_bias=True)),
    "gaussian": (llama, lora("q_proj", init_lora_weights="gaussian")),
    "orthogonal": (llama, lora("q_proj", init_lora_weights="orthogonal")),
    "eva": (llama, lora("q_proj", init_lora_weights="eva", eva_config=peft.EvaConfig())),
    "random": (llama, lora("q_proj", init_lora_weights=False)),
    "embeddings": (llama, lora("embed_tokens", "lm_head")),
    "tied_embeddings": (tied, lora("embed_tokens", "lm_head")),
    "to_save": (llama, lora("q_proj", modules_to_save=["embed_tokens", "norm"])),
    "tied_to_save": (tied, lora("q_proj", modules_to_save=["embed_tokens"])),
    "tokens": (llama, lora("q_proj", trainable_token_indices={"embed_tokens": [9, 3]})),
    "tied_tokens": (tied, lora("q_proj", trainable_token_indices=[9, 3])),
    "tokens_alone": (llama, peft.TrainableTokensConfig(token_indices=[9, 3])),
    "convolutions": (convolutions, lora("0", "1")),
    "bare_parameter": (llama, lora(target_parameters=["q_proj.weight"])),
    "gpt2_head": (gpt2, lora("c_attn", "c_proj", "lm_head")),
    "gpt2_square": (lambda: gpt2(hf.GPT2ForTokenClassification), lora("attn.c_proj", "classifier")),
    "llava": (llava, lora("q_proj", "linear_1", "lm_head")),
    "mixtral": (mixtral, lora("q_proj", "gate", "w1", "w2", "w3")),
    "square_experts": (
        lambda: mixtral(16),
        lora(target_parameters=EXPERTS, alpha_pattern={"experts.down_proj": 2}),
    ),
    "transposed_experts": (gpt_oss, lora(target_parameters=EXPERTS)),
}
ONLY_IN_MEMORY = {
    "dora": (llama, lora("q_proj", "embed_tokens", use_dora=True)),
    "pissa": (llama, lora("q_proj", init_lora_weights="pissa")),
    "olora": (llama, lora("q_proj", init_lora_weights="olora")),
    "tying": (tied, lora("embed_tokens", ensure_weight_tying=True)),
    "ia3": (llama, peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])),
}


def adapted(base, config):
    model = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def assert_holds(tensors, model):
    state = model.state_dict()
    # A file leaves out one name of a tied tensor.
    assert state.keys() - tensors.keys() <= {"lm_head.weight"}
    for name, tensor in tensors.items():
        torch.testing.assert_close(
            tensor.whole(), state[name].cpu(), msg=name, rtol=1e-6, atol=1e-6
        )


def assert_same_movement(report, wanted):
    moved, expected = (
        {t.name: t for t in r.movement if t.status != "same"} for r in (report, wanted)
    )
    assert moved.keys() == expected.keys() and moved
    for name, tensor in moved.items():
        assert tensor.change == pytest.approx(expected[name].change, rel=1e-5)
        assert tensor.profile == pytest.approx(expected[name].profile, abs=2e-3)


@pytest.fixture(autouse=True)
def _in_several_slices(monkeypatch):
    monkeypatch.setattr("gradaudit.diffing.stored.ELEMENTS_READ_AT_ONCE", 500)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("without_tf32")
def test_a_saved_adapter_moves_what_pefts_merge_moves(tmp_path, name):
    base = CASES[name][0]()
    has_experts = isinstance(base, hf.MixtralForCausalLM | hf.GptOssForCausalLM)
    if has_experts and hf.__version__.startswith("5.0."):
        pytest.skip("PEFT itself cannot load an adapter for experts beside this transformers")
    adapted(base, CASES[name][1]).save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path).merge_and_unload()
    applied = Merge(open_checkpoint(tmp_path, "after"), open_checkpoint(base, "before")).result()
    assert_holds(applied.tensors, merged)
    assert_same_movement(gradaudit.diff(base, tmp_path), gradaudit.diff(base, merged))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "convolutions"])
def test_a_saved_adapter_on_the_files_of_its_base(tmp_path, name):
    base, folder = CASES[name][0](), tmp_path / "adapter"
    base.save_pretrained(tmp_path / "base")
    adapted(base, CASES[name][1]).save_pretrained(folder)
    loaded = type(base).from_pretrained(tmp_path / "base")
    merged = peft.PeftModel.from_pretrained(loaded, folder).merge_and_unload()
    report, wanted = gradaudit.diff(tmp_path / "base", folder), gradaudit.diff(base, merged)
    if name == "tied_tokens":  # neither file has the tied head
        wanted.movement = [tensor for tensor in wanted.movement if tensor.name != "lm_head.weight"]
    assert_same_movement(report, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("build", [llava, mixtral, gpt2])
def test_a_model_in_memory_is_the_same_as_its_files(tmp_path, build):
    model = build()
    model.save_pretrained(tmp_path)
    assert {t.status for t in gradaudit.diff(tmp_path, model).movement} - {"added"} == {"same"}


@pytest.mark.parametrize("name", CASES | ONLY_IN_MEMORY)
def test_a_model_in_memory_moves_what_pefts_merge_moves(name):
    build, config = (CASES | ONLY_IN_MEMORY)[name]
    base = build()
    model = adapted(base, config)
    state = copy.deepcopy(model.state_dict())
    report = gradaudit.diff(base, model)
    read = {name: Stored.of(t.whole()) for name, t in open_checkpoint(model, "").tensors.items()}
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    merged = model.merge_and_unload()
    assert_holds(read, merged)
    assert_same_movement(report, gradaudit.diff(base, merged))


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_peft_model_against_its_own_saved_adapter(tmp_path, is_merged):
    model = adapted(gpt2(), lora("attn.c_proj"))
    model.save_pretrained(tmp_path)
    if is_merged:
        model.merge_adapter()
    assert max(t.relative or 0 for t in gradaudit.diff(model, tmp_path).movement) < 1e-5


@pytest.mark.parametrize(
    "config", [lora("embed_tokens"), lora("q_proj", trainable_token_indices=[100, 101, 102, 7])]
)
def test_the_idle_rows_of_a_model_in_memory(trained, config):
    start = peft.get_peft_model(copy.deepcopy(trained[0]), config)
    assert_clean(gradaudit.diff(trained[0], fine_tuned(start, steps=8), USED))
    tuned = fine_tuned(start, steps=8, tokens=[100, *USED])
    finding = only_error(gradaudit.diff(trained[0], tuned, USED), "idle-rows")
    assert finding.regions == {"model.embed_tokens.weight": [((100, 101), (0, 32))]}
    # A state dict does not say how its parts add up.
    report = gradaudit.diff(trained[0], tuned.state_dict(), USED)
    assert report.verdict == "inconclusive" and "PEFT model itself" in report.unchecked[0]


@pytest.fixture(scope="module")
def saved_adapter(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapted(trained[0], lora("q_proj")).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights=pissa_niter_4"),
        ({"init_lora_weights": "olora"}, "init_lora_weights=olora"),
        ({"use_dora": True}, "sets use_dora"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
        ({"of_a_later_release": 3}, "sets of_a_later_release"),
        ({"peft_type": "IA3"}, "is IA3, not a plain LoRA"),
        ({"lora_alpha": "high"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern"),
    ],
)
def test_an_option_that_is_not_understood_is_refused(
    trained, saved_adapter, tmp_path, options, message
):
    path = shutil.copytree(saved_adapter, tmp_path / "a") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    with pytest.raises(UsageError, match=message):
        gradaudit.diff(trained[0], path.parent)


def test_a_square_weight_of_unknown_orientation_is_refused(tmp_path):
    base = gpt2()
    adapted(base, lora("attn.c_proj")).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="is square"):
        gradaudit.diff(base.state_dict(), tmp_path)


@pytest.mark.parametrize("saved", [None, ["embed_tokens"]])
def test_an_adapter_that_freezes_or_unties_tied_embeddings_is_judged(tmp_path, saved):
    base = tied()
    base.save_pretrained(tmp_path / "base")
    start = peft.get_peft_model(base, lora("q_proj", modules_to_save=saved))
    fine_tuned(start, steps=8).save_pretrained(tmp_path / "adapter")
    assert_clean(gradaudit.diff(tmp_path / "base", tmp_path / "adapter", USED))
