"""Adds accept entries to a pyproject.toml, and leaves the rest of the file as it is."""

import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array, InlineTable

from gradaudit.report.entries import Entry
from gradaudit.report.errors import UsageError
from gradaudit.report.settings import Settings
from gradaudit.report.storage import require_writable, write_bytes

_WIDTH = 88  # past which a list gets a line for each name


def add_entries(settings: Settings, entries: list[Entry]) -> None:
    path = settings.path
    require_writable(path)
    content = path.read_bytes() if path.exists() else b""
    encoding = json.detect_encoding(content)  # so that a byte-order mark stays
    old = content.decode(encoding)
    newline = next((ending for ending in ("\r\n", "\r") if ending in old), "\n")
    write_bytes(path, _with_entries(old, entries, newline, path).encode(encoding))


def _with_entries(old: str, entries: list[Entry], newline: str, path: Path) -> str:
    """Return the first edit that parses to the old settings and the new entries."""
    for edit in (_with_tables_at_the_end, _with_longer_list):
        with suppress(TOMLKitError, ValueError):
            new = edit(old, entries, newline)
            if _parsed(new) == _expected(old, entries):
                return new
    raise UsageError(
        f"cannot add to the accept entries as {path} has them, so it is unchanged; "
        "write each entry under [[tool.gradaudit.accept]], and try again"
    )


def as_table(entry: Entry) -> str:
    lines = ["[[tool.gradaudit.accept]]"]
    for key, value in _fields(entry).items():
        line = f"{key} = {_toml(value)}"
        if isinstance(value, list) and len(line) > _WIDTH:
            line = "\n".join([f"{key} = [", *(f"    {_toml(name)}," for name in value), "]"])
        lines.append(line)
    return "\n".join(lines) + "\n"


def _with_tables_at_the_end(old: str, entries: list[Entry], newline: str) -> str:
    """At the end, no comment is parted from its table."""
    old = re.sub(r"(?m)^([ \t]*)(\[tool\.gradaudit\.accept\])", r"\1[\2]", old)  # a lone entry
    line_ends = old[len(old.rstrip("\r\n")) :].count(newline)
    gap = "\n" * (2 - line_ends) if old else ""
    return old + (gap + "\n".join(map(as_table, entries))).replace("\n", newline)


def _with_longer_list(old: str, entries: list[Entry], newline: str) -> str:
    """For settings in braces or brackets, which no later table can add to."""
    document: Any = tomlkit.parse(old.replace(newline, "\n"))
    tools = document["tool"]
    if "gradaudit" not in tools:
        tools["gradaudit"] = tomlkit.inline_table()
    table = tools["gradaudit"]
    listed = table.get("accept")
    if listed is None or isinstance(listed, InlineTable):
        table["accept"] = tomlkit.value("[]" if listed is None else f"[{listed.as_string()}]")
    elif not isinstance(listed, Array):
        return old
    for entry in entries:
        table["accept"].append(tomlkit.value(_toml(_fields(entry))))
    return tomlkit.dumps(document).replace("\n", newline)


def _expected(old: str, entries: list[Entry]) -> dict[str, Any]:
    document = _parsed(old)
    table = document.setdefault("tool", {}).setdefault("gradaudit", {})
    listed = table.get("accept", [])
    table["accept"] = [*(listed if isinstance(listed, list) else [listed]), *map(_fields, entries)]
    return document


def _parsed(text: str) -> dict[str, Any]:
    # As a number, nan would not equal itself.
    return tomllib.loads(re.sub("\r\n?", "\n", text), parse_float=str)


def _fields(entry: Entry) -> dict[str, Any]:
    fields = {
        "rule": entry.rule,
        "module": entry.module,
        "function": entry.function,
        "parameters": list(entry.parameters),
        "reason": entry.reason,
    }
    return {key: value for key, value in fields.items() if value}


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    # Unlike tomlkit, this spells out every invisible character, so that a review can see it.
    return '"' + "".join(map(_escaped, re.sub(r'(["\\])', r"\\\1", str(value)))) + '"'


def _escaped(character: str) -> str:
    code = ord(character)
    if character.isprintable():
        return character
    return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"
