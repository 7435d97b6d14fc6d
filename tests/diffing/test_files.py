import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf
from safetensors.torch import save_file

import gradaudit
from gradaudit import UsageError
from gradaudit.diffing import files
from gradaudit.diffing.tokens import gather_tokens, token_ids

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
    monkeypatch.setattr(files, "_CHUNK_ELEMENTS", 7)
    monkeypatch.setattr(files, "_BYTES_PER_MAPPING", 30)
    WRITERS[kind](STATE | {"a": STATE["a"].index_fill(0, torch.tensor(13), 0)}, tmp_path / "w")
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["1\r\n5\r\n22", "[[1, 5], [22, -100]]", "Token ID\n1\n\n5.0\n22 # eos", '"1";"5"\t22,']
)
def test_lists_of_ids(tmp_path, text, encoding):
    (tmp_path / "ids").write_bytes(text.encode(encoding))
    assert token_ids(tmp_path / "ids") == {1, 5, 22}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n2.5", "line 2: '2.5'"),
        ("id,count\n1,9", "line 1"),
        ("1.000", "line 1"),
        ("", "no token"),
    ],
)
def test_bad_lists_of_ids(tmp_path, text, message):
    (tmp_path / "ids").write_text(text)
    with pytest.raises(UsageError, match=message):
        token_ids(tmp_path / "ids")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    words = ["?", "<end>", "café", "tea", "milk", "idle", "says"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "?")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ m.role }} says {{ m.content }} {% endfor %}"
    folder = tmp_path_factory.mktemp("tokenizer")
    hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    ).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.txt", "café\r\n\r\ntea milk"),
        (
            "d.jsonl",
            '{"text": "caf\\u00e9"}\n\n{"messages": [{"role": "user", "content": "tea milk"}]}\n',
        ),
        ("d.jsonl", '{"input_ids": [2, 3, 4]}'),
        ("d.json", json.dumps([{"q": "café", "a": ["tea", "milk"]}], indent=1)),
        ("d.csv", 'q;a\r\ncafé;"tea\r\nmilk"\r\n'),
    ],
)
def test_training_data(tmp_path, tokenizer, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    tokens = gather_tokens(None, [tmp_path / name], tokenizer)
    assert tokens.used - tokens.special == {2, 3, 4} and {1, 6} <= tokens.special


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", b'{"a": "tea"}\n{"a": ', "line 2"),
        ("d.txt", b"caf\xe9 ", "not UTF-8"),
        ("d.txt", b"\n", "no text"),
    ],
)
def test_bad_training_data(tmp_path, tokenizer, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        gather_tokens(None, [tmp_path / name], tokenizer)
