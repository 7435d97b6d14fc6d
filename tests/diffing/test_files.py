import argparse
from collections import defaultdict, deque
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import gradaudit
from gradaudit import UsageError
from gradaudit.diffing.checkpoint import open_checkpoint
from tests.support import command

STATE = {
    "a": torch.arange(60.0).view(20, 3),
    "b": torch.tensor(2).bfloat16(),
    "c": torch.ones(0, 2),
}
WRITERS = {
    "safetensors": save_file,
    "zip": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_reading_in_small_pieces(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("gradaudit.diffing.stored.ELEMENTS_READ_AT_ONCE", 7)
    monkeypatch.setattr("gradaudit.diffing.files.BYTES_PER_MAPPING", 30)
    WRITERS[kind](
        STATE | {"a": STATE["a"].index_fill(0, torch.tensor(13).cpu(), 0)}, tmp_path / "w"
    )
    movement = {t.name: t for t in gradaudit.diff(STATE, tmp_path / "w").movement}
    assert [movement[name].status for name in "abc"] == ["moved", "same", "same"]
    assert movement["a"].top_rows == [(13, pytest.approx(STATE["a"][13].norm().item()))]


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("kept", [0.1, 0.6, 0.99])
def test_a_truncated_file(tmp_path, kind, kept):
    WRITERS[kind](STATE, tmp_path / "w")
    content = (tmp_path / "w").read_bytes()
    (tmp_path / "w").write_bytes(content[: int(kept * len(content))])
    with pytest.raises(UsageError, match=r"truncated|damaged"):
        gradaudit.diff(STATE, tmp_path / "w")


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_code_in_a_file_is_never_run(tmp_path):
    torch.save({"a": TouchesAFile(tmp_path / "ran")}, tmp_path / "w.pt")
    with pytest.raises(UsageError, match="could run code"):
        gradaudit.diff(STATE, tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_unrelated_input(tmp_path):
    (tmp_path / "notes.txt").write_text("not weights at all")
    for after, message in [
        ({"z": torch.ones(2)}, "no tensor name in common"),
        ({"a": torch.ones(20, 9)}, "differ in shape"),
        (tmp_path / "notes.txt", "not a safetensors file"),
        (tmp_path / "absent", "cannot read"),
        (tmp_path, "holds no weights"),
    ]:
        with pytest.raises(UsageError, match=message):
            gradaudit.diff(STATE, after)


@pytest.mark.parametrize(
    "dtype",
    [
        "uint16",
        "uint32",
        "uint64",
        "int32",
        "bool",
        "complex64",
        "float8_e8m0fnu",
        "float8_e4m3fnuz",
        "float8_e5m2fnuz",
        "float8_e4m3fn",
        "float4_e2m1fn_x2",
    ],
)
def test_every_dtype_of_safetensors(tmp_path, dtype):
    if "fnuz" in dtype:
        pytest.importorskip("safetensors", minversion="0.8")
    raw = torch.ones(5, 8, dtype=torch.uint8)
    for name in "ab":
        save_file({"w": raw.view(getattr(torch, dtype))}, tmp_path / name)
        raw[3, 4] = 0  # in 32 bits, the lowest byte of a number that float32 would round
    (tensor,) = gradaudit.diff(tmp_path / "a", tmp_path / "b").movement
    assert (tensor.rows_moved, tensor.top_rows[0][0]) == (1, 3)


def test_sparse_and_expanded_tensors(tmp_path):
    before = {"s": torch.eye(6).to_sparse(), "e": torch.ones(4).expand(5, 4)}
    torch.save(before | {"s": torch.eye(6).index_fill(0, torch.tensor(2), 0)}, tmp_path / "w")
    movement = gradaudit.diff(before, tmp_path / "w").movement
    assert [(t.status, t.top_rows) for t in movement] == [("moved", [(2, 1.0)]), ("same", [])]


class Settings(dict):
    def __setstate__(self, state):
        raise AssertionError("code from a file was run")


@pytest.mark.parametrize("kind", ["zip", "legacy"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_objects_beside_the_weights_are_left_unread(tmp_path, kind, is_nested):
    settings = Settings(lr=0.1)
    settings.frozen = True
    extras = {
        "args": argparse.Namespace(out=Path("out")),
        "best": np.float64(0.5),
        "rng": np.random.default_rng(0),
        "history": [deque([1, 2]), defaultdict(list, loss=[1.0]), np.arange(3), {1, 2}, settings],
    }
    WRITERS[kind](extras | ({"model": STATE} if is_nested else STATE), tmp_path / "w")
    allowed = set(torch.serialization.get_safe_globals())
    report = gradaudit.diff(STATE, tmp_path / "w")
    assert [tensor.status for tensor in report.movement] == ["same"] * 3
    assert any("'args'" in note for note in report.coverage.notes) != is_nested
    assert set(torch.serialization.get_safe_globals()) == allowed


class Executes:
    def __init__(self, code):
        self.code = code

    def __reduce__(self):
        return exec, (self.code,)


def test_code_beside_the_weights_is_never_run(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    torch.save({"state_dict": STATE, "extra": Executes(code)}, tmp_path / "w.pt")
    assert len(gradaudit.diff(STATE, tmp_path / "w.pt").movement) == 3
    assert not (tmp_path / "ran").exists()


def test_a_whole_pickled_model_is_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "w.pt")
    with pytest.raises(UsageError, match=r"Save model\.state_dict"):
        gradaudit.diff(STATE, tmp_path / "w.pt")


def all_same(before, after):
    return {tensor.status for tensor in gradaudit.diff(before, after).movement} == {"same"}


def test_a_single_file_wins_over_a_stale_index_as_in_transformers(trained, tmp_path):
    trained[0].save_pretrained(tmp_path, max_shard_size="40KB")
    save_file(trained[1].state_dict(), tmp_path / "model.safetensors")
    assert all_same(trained[1], tmp_path)
    assert all_same(type(trained[0]).from_pretrained(tmp_path), tmp_path)


@pytest.mark.parametrize("size", ["40KB", "1GB"])
def test_a_variant(trained, tmp_path, size):
    trained[0].save_pretrained(tmp_path, variant="fp16", max_shard_size=size)
    torch.save({"state": {}}, tmp_path / "optimizer.pt")
    assert all_same(trained[0], tmp_path)
    assert open_checkpoint(tmp_path, "before").config["model_type"] == "llama"
    trained[1].save_pretrained(tmp_path, variant="ema", max_shard_size=size)
    with pytest.raises(UsageError, match="several weight files"):
        gradaudit.diff(trained[0], tmp_path)


def test_a_hub_name_is_fetched_and_a_mistyped_path_is_not(tmp_path, monkeypatch):
    def download(repository, file, revision):
        asked.append((repository, revision))
        if file not in ("pytorch_model.bin.index.json", "shard.bin"):
            raise huggingface_hub.errors.EntryNotFoundError(file)
        if file == "shard.bin":
            torch.save(STATE, tmp_path / file)
        else:
            (tmp_path / file).write_text('{"weight_map": {"a": "shard.bin"}}')
        return str(tmp_path / file)

    asked = []
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for path in ("runs/absent", "absent.pt", "./absent", Path("org/model")):
        with pytest.raises(UsageError, match="cannot read"):
            gradaudit.diff(path, STATE)
    assert not asked
    assert all_same("org/model@v2", STATE) and set(asked) == {("org/model", "v2")}


def test_a_report_never_replaces_the_weights(tmp_path):
    save_file(STATE, tmp_path / "model.safetensors")
    result = command("diff", ".", ".", "--json", "model.safetensors", cwd=tmp_path)
    assert result.returncode == 2 and "refusing to write over" in result.stderr
