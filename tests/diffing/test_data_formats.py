"""Data gives the same tokens however it is saved, and a binary file is refused for what it is."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import sys
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gradaudit import UsageError
from gradaudit.diffing.comparison import compare
from gradaudit.diffing.token_lists import token_ids
from gradaudit.diffing.tokens import gather_tokens
from tests.support import assert_clean, only_error

USED = {11, 12, 13, 14}
TABLE = pd.DataFrame({"input_ids": [[11, 12], [13, 14]]})
TEXTS = {
    "d.txt": "w11 w12\nw13 w14\n",
    "d.jsonl": '{"input_ids": [11, 12]}\n{"text": "w13 w14"}\n',
    "d.csv": 'input_ids\n"[11, 12]"\n"[13, 14]"\n',
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(100)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="w0").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def used(tmp_path, tokenizer):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return gather_tokens(None, [tmp_path / name], tokenizer).used - {0}

    return read


def test_a_csv_of_ids_alone_explains_the_rows_that_it_names(tmp_path, tokenizer):
    (tmp_path / "d.csv").write_text(TEXTS["d.csv"])
    tokens = gather_tokens(None, [tmp_path / "d.csv"], tokenizer)
    before = {"embed_tokens.weight": torch.randn(100, 8)}
    after = {"embed_tokens.weight": 0.98 * before["embed_tokens.weight"]}
    after["embed_tokens.weight"][sorted(USED)] += 0.05
    assert_clean(compare(before, after, tokens))
    after["embed_tokens.weight"][15] += 0.05
    assert "row 15 " in only_error(compare(before, after, tokens), "idle-rows").message


@pytest.mark.parametrize(
    "text",
    [
        TABLE.to_csv(),
        TABLE.map(np.array).to_csv(index=False),
        "input_ids\r\n[11, 12]\r\n[13, 14]\r\n",
        "input_ids\n11\n12\n13\n14\n",
        'My export\n\n Input_IDs \n"[11, 12]"\n\n""\ninput_ids\n"[13, 14, -100]"\n',
        "input_ids;;\n[11, 12];;\n;;\n[13, 14];;\n",
        'prompt_ids\n"[11, 12, 13, 14]"\n',
        'input_ids,labels\n"[11]","[12, 13]"\n"[14]",7\n',
        'Tokens,Class\nInput Ids,Label\n"[11, 12]",1\n"[13, 14]",0\n',
        "text,kind\nw11 w12,prose\ninput_ids,code\nw13 w14,prose\n",
        "text\nw11, w12\nw13 w14\n",
    ],
)
def test_a_column_of_a_csv(used, text):
    assert used("d.csv", text) == USED


def test_ids_that_numpy_has_shortened_are_refused(used):
    with pytest.raises(UsageError, match="line 2: input_ids must hold token ids"):
        used("d.csv", "input_ids\n[11 12 ... 13 14]\n")


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".XZ", lzma)])
def test_compressed_data(used, name, suffix, library):
    packed = library.compress(TEXTS[name].encode("utf-16" if library is bz2 else "utf-8-sig"))
    assert used(name + suffix, packed) == USED


def test_the_content_says_whether_a_file_is_compressed(used, tmp_path):
    assert used("d.jsonl.gz", TEXTS["d.jsonl"]) == USED
    assert used("d.jsonl", gzip.compress(TEXTS["d.jsonl"].encode())) == USED
    (tmp_path / "ids.gz").write_bytes(gzip.compress(b"11 12 13 14"))
    assert token_ids(tmp_path / "ids.gz") == USED


def test_parquet(used):
    chat = [{"role": "user", "content": "w12"}]
    rows = [
        {"text": "w11", "messages": chat, "when": pd.Timestamp(1), "image": b"\xff\0"},
        {"input_ids": [13, 14], "score": 0.5},
    ]
    assert used("d.parquet", pd.DataFrame(rows).to_parquet()) == USED
    assert used("d.parquet.gzip", TABLE.to_parquet(compression="gzip")) == USED
    assert used("d.parquet.gz", gzip.compress(TABLE.to_parquet())) == USED


def test_parquet_without_its_library(used, monkeypatch):
    content = TABLE.to_parquet()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match="needs pyarrow, from the extra huggingface"):
        used("d.parquet", content)


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def as_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("d.txt", "w11")


def as_tar(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("d.txt"))


LONG = json.dumps(list(map(str, range(9000)))).encode()
REFUSED = {
    "zip archive": ("d.xlsx", written(as_zip)),
    "tar archive": ("d.tar.gz", written(as_tar)),
    "Zstandard": ("d.jsonl.zst", b"\x28\xb5\x2f\xfd\x04\x58"),
    "Arrow file": ("d.arrow", written(TABLE.to_feather)),
    "NumPy array": ("d.npy", written(lambda file: np.save(file, np.arange(9)))),
    "a pickle": ("d.pkl", pickle.dumps(["w11"])),
    "is not text": ("d.bin", np.arange(200, 900, dtype=np.uint16).tobytes()),
    "cut short": ("d.json.gz", gzip.compress(LONG)[:-200]),
    "damaged": ("d.json.xz", lzma.compress(LONG)[:40] + bytes(200)),
    "cannot read the Parquet file": ("d.parquet", TABLE.to_parquet()[:-20]),
    "row 2: input_ids must": ("d.parquet", pd.DataFrame({"input_ids": [[1], [-5]]}).to_parquet()),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_the_refusal_of_a_file_names_its_cause(used, cause):
    with pytest.raises(UsageError, match=cause):
        used(*REFUSED[cause])
