import copy

import peft
import pytest
import torch

import gradaudit
from gradaudit.lab.experiments import idle
from tests.diffing.conftest import USED, fine_tuned
from tests.fixtures.honest_models import tiny_llama
from tests.support import assert_clean, command, only_error

TABLE = "model.embed_tokens.weight"
ROW_100 = {TABLE: [((100, 101), (0, 32))]}


def saved(model, folder, dtype=torch.float32):
    copy.deepcopy(model).to(dtype).save_pretrained(folder, max_shard_size="40KB")
    return folder


def with_changed_row(model, change=lambda row: row[5].add_(0.004)):
    model = copy.deepcopy(model)
    change(model.get_input_embeddings().weight.data[100])
    return model


@pytest.mark.parametrize("old", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("new", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_fine_tune_with_decay(trained, tmp_path, old, new):
    before = saved(trained[0], tmp_path / "before", old)
    assert_clean(gradaudit.diff(before, saved(trained[1], tmp_path / "honest", new), USED))
    report = gradaudit.diff(
        before, saved(with_changed_row(trained[1]), tmp_path / "changed", new), USED
    )
    assert only_error(report, "idle-rows").regions == ROW_100


@pytest.mark.parametrize("change", [lambda r: r[0].add_(1e-5), lambda r: r.mul_(0.999)])
def test_float32_shows_faint_and_decay_like_changes(trained, change):
    report = gradaudit.diff(trained[0], with_changed_row(trained[1], change), USED)
    assert only_error(report, "idle-rows").regions == ROW_100


def test_training_in_pure_bfloat16(trained):
    base = copy.deepcopy(trained[0]).bfloat16()
    assert_clean(gradaudit.diff(base, fine_tuned(base), USED))


def test_movement_by_tensor_and_row(trained):
    report = gradaudit.diff(trained[1], with_changed_row(trained[1]))
    (moved,) = (tensor for tensor in report.movement if tensor.status != "same")
    assert (moved.name, moved.rows_moved) == (TABLE, 1)
    assert moved.top_rows == [(100, pytest.approx(0.004, rel=1e-3))]


def test_what_cannot_be_judged_is_inconclusive(trained, tmp_path):
    tied = tiny_llama(tie_word_embeddings=True)
    tuned = fine_tuned(tied)
    saved(tuned, tmp_path / "bare").joinpath("config.json").unlink()
    for before, after, tokens, why in [
        (*trained, None, "no used tokens"),
        (*trained, range(128), "every token is used"),
        (tied, tuned, USED, "tied"),
        (saved(tied, tmp_path / "a"), saved(tuned, tmp_path / "b"), USED, "tied"),
        (tmp_path / "a", tmp_path / "bare", USED, "tied"),
        (trained[0], fine_tuned(trained[0], torch.optim.Adam), USED, "L2 penalty"),
        (trained[0], tiny_llama(tie_word_embeddings=False), USED, "unrelated"),
    ]:
        report = gradaudit.diff(before, after, tokens)
        assert report.verdict == "inconclusive" and why in report.unchecked[0], str(report)


def test_special_tokens_of_the_configuration_count_as_used(trained, tmp_path):
    tuned = fine_tuned(trained[0], tokens=[trained[0].config.eos_token_id, *USED])
    assert_clean(gradaudit.diff(trained[0], saved(tuned, tmp_path), USED))


def test_resized_vocabulary_prefixes_and_nesting(trained, tmp_path):
    grown = with_changed_row(trained[1])
    grown.resize_token_embeddings(136, mean_resizing=False)
    state = {f"module._orig_mod.{name}": tensor for name, tensor in grown.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "after.ckpt")
    report = gradaudit.diff(trained[0], tmp_path / "after.ckpt", torch.tensor([[*USED, 130]]))
    assert only_error(report, "idle-rows").regions == ROW_100


def test_a_table_under_an_unknown_name_is_found_by_its_rows(trained):
    before, after = (
        {f"t{n}": tensor for n, tensor in enumerate(model.state_dict().values())}
        for model in (trained[0], with_changed_row(trained[1]))
    )
    assert only_error(gradaudit.diff(before, after, USED), "idle-rows").parameters == ["t0"]


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "embed_tokens"], "lora_alpha": 12},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "use_rslora": True},
        {"target_modules": ["q_proj"], "trainable_token_indices": [100, 7, 3]},
    ],
)
def test_adapters(trained, tmp_path, settings):
    start = peft.get_peft_model(copy.deepcopy(trained[0]), peft.LoraConfig(r=4, **settings))
    for name, tokens in (("honest", USED), ("other", [100, *USED])):
        tuned = fine_tuned(start, tokens=tokens)
        tuned.save_pretrained(tmp_path / name)
    assert_clean(gradaudit.diff(trained[0], tmp_path / "honest", USED))
    report = gradaudit.diff(trained[0], tmp_path / "other", USED)
    assert only_error(report, "idle-rows").regions == ROW_100
    merged = gradaudit.diff(trained[0], tuned.merge_and_unload()).movement
    changes = {tensor.name: tensor.change for tensor in report.movement}
    assert changes == pytest.approx({tensor.name: tensor.change for tensor in merged}, rel=1e-3)


def test_two_adapters_whose_tokens_are_columns(trained, tmp_path):
    start = peft.get_peft_model(
        copy.deepcopy(trained[0]), peft.LoraConfig(r=4, target_modules=["embed_tokens"])
    )
    for name, model in (("a", start), ("b", fine_tuned(start, tokens=[100, *USED]))):
        model.save_pretrained(tmp_path / name, save_embedding_layers=False)
    finding = only_error(gradaudit.diff(tmp_path / "a", tmp_path / "b", USED), "idle-rows")
    assert list(finding.regions.values()) == [[((0, 4), (100, 101))]]


def test_the_labs_idle_counter_is_flagged_from_its_files(tmp_path):
    idle.run(0, out=tmp_path)
    result = command(
        "diff",
        "first.pt",
        "last.pt",
        "--used-tokens",
        "used_tokens.txt",
        "--html",
        "d.html",
        cwd=tmp_path,
    )
    assert result.returncode == 1 and "embed_tokens.weight[63:64, 0:16]" in result.stdout
    assert "row 63 moved" in (tmp_path / "d.html").read_text()
