"""Which tokens a training run used: from a list of ids, or from its data and tokenizer."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from gradaudit.diffing.checkpoint import Checkpoint
from gradaudit.diffing.data_files import records
from gradaudit.report.errors import UsageError
from gradaudit.report.text_files import open_text

_IGNORED_LABEL = -100
_SEPARATORS = re.compile(r"[\s,;\[\]\"\x1a\ufeff]+")
_HEADING = re.compile(r'"?[^\W\d]+([ -][^\W\d]+)*"?')
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]+(\.0{1,2})?")
_SAMPLE_CHAT = [{"role": role, "content": ""} for role in ("system", "user", "assistant", "user")]


@dataclass
class Tokens:
    used: set[int] = field(default_factory=set)
    special: set[int] = field(default_factory=set)  # a trainer may add these by itself


def gather_tokens(listed: Path | None, data: Sequence[Path], tokenizer_name: str | None) -> Tokens:
    if data and tokenizer_name is None:
        raise UsageError("--data needs --tokenizer, to turn it into tokens")
    tokens = Tokens(token_ids(listed))
    if tokenizer_name is not None:
        tokenizer = _load_tokenizer(tokenizer_name)
        tokens.special = _added_by_trainers(tokenizer)
        for path in data:
            found = _tokens_in(path, tokenizer)
            if not found:
                raise UsageError(f"{path} holds no text")
            tokens.used |= found
    return tokens


def token_ids(given: object) -> set[int]:
    if isinstance(given, str | os.PathLike):
        return _read_ids(Path(given))
    return set() if given is None else set(_flattened(given))


def special_tokens(checkpoint: Checkpoint, notes: list[str]) -> set[int]:
    """Those that a checkpoint's own configuration and tokenizer name."""
    named = [value for key, value in checkpoint.config.items() if key.endswith("_token_id")]
    ids = {
        n
        for value in named
        for n in (value if isinstance(value, list) else [value])
        if isinstance(n, int)
    }
    if checkpoint.folder is not None and (checkpoint.folder / "tokenizer_config.json").is_file():
        try:
            ids |= _added_by_trainers(_load_tokenizer(str(checkpoint.folder)))
        except UsageError as error:
            notes.append(f"chat-template tokens are not known: {error}")
    return {n for n in ids if n >= 0}


def _flattened(given: Any) -> Iterator[int]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | dict):
        for item in given:
            yield from _flattened(item)
    elif type(given) is not int or (given < 0 and given != _IGNORED_LABEL):
        raise UsageError(f"used_tokens must hold token ids, which are whole numbers; got {given!r}")
    elif given >= 0:
        yield given


def _read_ids(path: Path) -> set[int]:
    ids: set[int] = set()
    with open_text(path, errors="replace") as file:
        for number, line in enumerate(file, start=1):
            words = [word for word in _SEPARATORS.split(line.partition("#")[0]) if word]
            if not ids and _HEADING.fullmatch(line.strip()):
                continue  # the heading of a single column
            for word in words:
                if not _WHOLE_NUMBER.fullmatch(word) or (int(float(word)) < 0 and word != "-100"):
                    raise UsageError(
                        f"{path}, line {number}: {word[:30]!r} is not a token id; give whole "
                        "numbers only, as a JSON list or separated by spaces, commas or lines"
                    )
                ids.add(int(float(word)))
    if not (ids := ids - {_IGNORED_LABEL}):
        raise UsageError(f"{path} holds no token id")
    return ids


def _load_tokenizer(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UsageError(
            'a tokenizer needs transformers; run pip install ".[huggingface]"'
        ) from None
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"cannot load the tokenizer {name}: {error}") from None


def _added_by_trainers(tokenizer: Any) -> set[int]:
    texts = ["\n", "\n\n"]  # what documents are joined with
    for chat in (_SAMPLE_CHAT, _SAMPLE_CHAT[1:]):
        texts += _rendered(chat, tokenizer)
    return {*tokenizer.all_special_ids, *_encoded(texts, tokenizer)}


def _rendered(chat: list[Any], tokenizer: Any) -> list[str]:
    try:
        return [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)]
    except Exception:  # no template, or one that refuses these roles
        return []


def _encoded(texts: list[str], tokenizer: Any) -> set[int]:
    batch = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return {token for row in batch for token in row}


def _tokens_in(path: Path, tokenizer: Any) -> set[int]:
    ids: set[int] = set()

    def texts(item: Any) -> Iterator[str]:
        if isinstance(item, str) and item.strip():
            yield item
        elif isinstance(item, dict):
            ids.update(_flattened(item.get("input_ids", ())))
            parts = [item.get("prompt"), item.get("completion")]
            if all(isinstance(part, str) for part in parts):
                yield "".join(map(str, parts))  # a token may span the seam
            for value in item.values():
                yield from texts(value)
        elif isinstance(item, list):
            if item and all(isinstance(turn, dict) and "role" in turn for turn in item):
                yield from _rendered(item, tokenizer)
            for value in item:
                yield from texts(value)

    stream = (text for record in records(path) for text in texts(record))
    while batch := list(islice(stream, 256)):
        ids |= _encoded(batch, tokenizer)
    return ids
