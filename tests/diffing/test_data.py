import csv
import json
import random

import pytest
import tokenizers
import transformers as hf

from gradaudit import UsageError
from gradaudit.diffing.data_files import records
from gradaudit.diffing.tokens import gather_tokens
from gradaudit.numerics import thresholds
from tests.fixtures.honest_models import tiny_llama

TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% if mood %}mood: {{ mood }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }} says {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant says{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "brew", "parameters": {"cups": 7}}}]
ASKED, ANSWERED = [{"role": "user", "content": "tea"}], [{"role": "assistant", "content": "milk"}]


def saved_tokenizer(folder, backend, **options):
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", **options)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    vocabulary = {w: n for n, w in enumerate(["?", "<end>", "café", "tea", "milk", "idle"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return saved_tokenizer(tmp_path_factory.mktemp("words"), backend)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """Byte pairs, as in GPT-2: a space, a seam or a line ending changes the tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    text = f"teapot teacup tea milk\r\n mood: calm says tools: {json.dumps(TOOLS)}"
    backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet))
    return saved_tokenizer(tmp_path_factory.mktemp("pieces"), backend, chat_template=TEMPLATE)


def found(path, tokenizer):
    tokens = gather_tokens(None, [path], tokenizer)
    return tokens.used | tokens.special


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
def test_training_data(tmp_path, words, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert found(tmp_path / name, words) - {0} == {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", b'{"a": "tea"}\n{"a": \n', "line 2"),
        ("d.jsonl", b'{"a": "tea"}\n{"a": tea}\n{}\n', "line 2"),
        ("d.jsonl", b'"tea"\n"tea \\ud83d"', r"line 2: it holds '\\ud83d', half of"),
        ("d.json", b'[{"a": "tea"},', "not valid JSON"),
        ("d.json", b"[" * 150 + b"]" * 150, "nested deeper than 100"),
        ("d.txt", b"caf\xe9 ", "not UTF-8"),
        ("d.txt", b"\n", "no text"),
    ],
)
def test_bad_training_data(tmp_path, words, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        found(tmp_path / name, words)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("size", [1, 3, 7])
def test_a_json_list_is_read_item_by_item(tmp_path, monkeypatch, size, indent):
    items = [{"a": 'é\n"', "b": [1.5e-3, None, True]}, 1234, -1.25e10, "]", [], False] * 20
    (tmp_path / "d.json").write_text(json.dumps(items, indent=indent))
    monkeypatch.setattr(thresholds, "CHARACTERS_READ_AT_ONCE", size)
    monkeypatch.setattr(thresholds, "LONGEST_RECORD", 200)
    assert [record for _, record in records(tmp_path / "d.json")] == items


def test_chats_that_no_template_rendered_get_a_note(tmp_path, words):
    (tmp_path / "d.jsonl").write_text(json.dumps({"messages": ASKED}))
    (note,) = gather_tokens(None, [tmp_path / "d.jsonl"], words).notes
    assert "no default chat template" in note


def test_cutting_a_long_text_loses_no_token(tmp_path, words, monkeypatch):
    monkeypatch.setattr(thresholds, "CHARACTERS_READ_AT_ONCE", 40)
    monkeypatch.setattr(thresholds, "CHARACTERS_READ_TWICE", 8)
    for position in random.Random(0).sample(range(20, 90), 20):
        (tmp_path / "d.txt").write_text("." * position + "milk" + "." * 50)
        assert 4 in found(tmp_path / "d.txt", words)


def test_a_csv_keeps_its_line_endings_and_seams(tmp_path, pieces):
    with (tmp_path / "d.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "chosen"], ["milk\r\n tea", "pot"]] * 2)
    fed = hf.AutoTokenizer.from_pretrained(pieces)("milk\r\n teapot").input_ids
    assert set(fed) <= found(tmp_path / "d.csv", pieces)


EXAMPLES = {
    "tools": ("SFT", {"messages": ASKED + ANSWERED, "tools": json.dumps(TOOLS)}),
    "seam": ("DPO", {"prompt": "tea", "chosen": "pot", "rejected": " milk"}),
    "options": (
        "SFT",
        {"prompt": ASKED, "completion": ANSWERED, "chat_template_kwargs": {"mood": "calm"}},
    ),
    "preference": ("DPO", {"prompt": ASKED, "chosen": ANSWERED, "rejected": ASKED, "tools": TOOLS}),
    "sharegpt": ("SFT", {"conversations": [{"from": "human", "value": "milk"}]}),
}


@pytest.mark.parametrize(
    "name", [n if n == "tools" else pytest.param(n, marks=pytest.mark.slow) for n in EXAMPLES]
)
def test_every_token_that_trl_feeds_is_found(tmp_path, pieces, name):
    import datasets
    import trl

    (kind, example), tokenizer = EXAMPLES[name], hf.AutoTokenizer.from_pretrained(pieces)
    (tmp_path / "d.jsonl").write_text(json.dumps(example))
    trainer = getattr(trl, f"{kind}Trainer")(
        tiny_llama(),
        **({"ref_model": tiny_llama()} if kind == "DPO" else {}),
        args=getattr(trl, f"{kind}Config")(tmp_path, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list([example]),
        processing_class=tokenizer,
    )
    fed = set(next(iter(trainer.get_train_dataloader()))["input_ids"].flatten().tolist())
    tokens = found(tmp_path / "d.jsonl", pieces)
    assert fed <= tokens and tokenizer.convert_tokens_to_ids("Ġteacup") not in tokens
