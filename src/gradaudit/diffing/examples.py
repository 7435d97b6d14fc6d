"""The texts, chats and ids that a trainer makes of one record. The columns are those of TRL."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gradaudit.diffing.token_lists import ids_in
from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError

_ANSWERS = ("completion", "chosen", "rejected")
_ID_COLUMNS = ("input_ids", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids")
# A table's cell holds a list as Python or NumPy prints it, so commas are optional.
_PRINTED_IDS = re.compile(r"\s*[\[(][-\d\s,\[\]]*[\])]\s*")
_PRINTED_ID = re.compile(r"[-\d]+")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


@dataclass
class Chat:
    messages: list[dict[str, Any]]
    options: dict[str, Any] = field(default_factory=dict)  # for the template


Piece = str | Chat | set[int]


def pieces_of(item: Any, levels_left: int = thresholds.DEEPEST_NESTING) -> Iterator[Piece]:
    if not levels_left:
        raise UsageError(f"it is nested deeper than {thresholds.DEEPEST_NESTING} levels")
    if isinstance(item, str) and item.strip():
        yield item
    elif isinstance(item, dict | list | tuple):
        for value in item.values() if isinstance(item, dict) else item:
            yield from pieces_of(value, levels_left - 1)
        if isinstance(item, dict):
            yield from _of_example(item)
        elif levels_left == thresholds.DEEPEST_NESTING:  # the record is a bare chat
            yield from _of_example({"messages": item})


def column_name(heading: str) -> str:
    """Return the key for a table's heading, which a spreadsheet may spell as "Input IDs"."""
    name = heading.strip().lower()
    joined = re.sub(r"[\s-]+", "_", name)
    return joined if joined in _ID_COLUMNS else name


def names_ids(heading: str) -> bool:
    return heading.isidentifier() and heading.endswith(_ID_COLUMNS)


def _of_example(example: dict[str, Any]) -> Iterator[Piece]:
    for key, value in example.items():
        # An encoder-decoder is fed its labels.
        if key.endswith(_ID_COLUMNS) or (key == "labels" and "input_ids" in example):
            ids = _ids_in_cell(value) if isinstance(value, str) else value
            if isinstance(ids, list) or (key == "input_ids" and ids is not None):
                yield ids_in(ids, key)
    prompt = example.get("prompt")
    for key in _ANSWERS:
        if isinstance(prompt, str) and isinstance(example.get(key), str):
            yield prompt + example[key]  # a token may span the seam
    chats = {key: turns for key, value in example.items() if (turns := _turns(value))}
    for key, turns in chats.items():
        earlier = chats.get("prompt", []) if key in _ANSWERS else []
        options = {"add_generation_prompt": key == "prompt", **_template_options(example)}
        yield Chat(earlier + turns, options)


def _ids_in_cell(text: str) -> Any:
    if _PRINTED_IDS.fullmatch(text):
        return [_parsed(word) for word in _PRINTED_ID.findall(text)]
    return _parsed(text) if text.strip() else None


def _turns(value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return []
    turns = [{_SHAREGPT_KEYS.get(key, key): v for key, v in turn.items()} for turn in value]
    return turns if all("role" in turn for turn in turns) else []


def _template_options(example: dict[str, Any]) -> dict[str, Any]:
    extra = _parsed(example.get("chat_template_kwargs"))
    options = {key: _parsed(example.get(key)) or None for key in ("tools", "documents")}
    options = {key: value for key, value in options.items() if isinstance(value, list)}
    return options | (extra if isinstance(extra, dict) else {})


def _parsed(value: Any) -> Any:
    """A table's cell holds a list as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
