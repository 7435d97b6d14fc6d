"""Training data as text, JSON Lines, JSON or CSV, read as a stream of records."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from gradaudit.report.errors import UsageError
from gradaudit.report.text_files import open_text

_BLOCK_CHARACTERS = 2**16


def records(path: Path) -> Iterator[Any]:
    """Strings, or lists and dictionaries that hold them.

    How a trainer cut up the text is not known. So each piece comes in the forms that it commonly
    takes: a token wrongly thought used hides one row, but one wrongly thought idle raises an alarm.
    """
    with open_text(path) as file:
        if "\0" in file.read(4096):
            raise UsageError(f"{path} is not text; give plain text, JSON Lines or CSV")
        file.seek(0)
        suffix = path.suffix.lower()
        if suffix in (".jsonl", ".ndjson", ".json"):
            yield from _json_records(file, path)
        elif suffix in (".csv", ".tsv"):
            yield from _csv_records(file, path)
        else:
            yield from _text_records(file)


def _text_records(file: TextIO) -> Iterator[str]:
    last = ""
    while lines := file.readlines(_BLOCK_CHARACTERS):
        yield last + "".join(lines)
        for line in lines:
            yield from {line, line.rstrip("\n"), line.strip()}
        last = lines[-1]


def _json_records(file: TextIO, path: Path) -> Iterator[Any]:
    started = False
    for number, line in enumerate(file, start=1):
        if not line.strip("\x1a\ufeff \t\n"):
            continue
        try:
            yield json.loads(line)
        except ValueError as error:
            if started:
                raise UsageError(f"{path}, line {number} is not valid JSON: {error}") from None
            break
        started = True
    else:
        return
    file.seek(0)  # one document over many lines
    try:
        yield json.loads(file.read())
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is neither JSON Lines nor JSON: {error}") from None


def _csv_records(file: TextIO, path: Path) -> Iterator[list[str]]:
    head = [line for line in file.readlines(_BLOCK_CHARACTERS) if line.strip()][:50]
    file.seek(0)

    def evenness(delimiter: str) -> tuple[int, int]:
        widths = [len(row) for row in csv.reader(head, delimiter=delimiter)]
        common = max(set(widths), key=widths.count, default=1)
        return (widths.count(common) if common > 1 else 0), common

    limit = csv.field_size_limit(2**31 - 1)
    try:
        delimiter = max(",;\t|", key=evenness)
        single = evenness(delimiter)[0] < len(head) / 2
        for row in csv.reader(file, delimiter="," if single else delimiter):
            # An unquoted comma may belong to the text of a file with one column.
            yield [*row, *(cell.strip() for cell in row), *([",".join(row)] if single else [])]
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}") from None
    finally:
        csv.field_size_limit(limit)
