"""Training data as text, JSON Lines, JSON, CSV or Parquet, read as a stream of records."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from gradaudit.diffing.containers import (
    TOO_LONG,
    format_suffix,
    is_parquet,
    lines_of,
    open_unpacked,
    require_text,
)
from gradaudit.diffing.examples import column_name, names_ids
from gradaudit.diffing.parquet import parquet_rows
from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError
from gradaudit.report.text_files import as_text

_BETWEEN_VALUES = re.compile(r"[\s\x1a\ufeff]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")

Record = tuple[int, Any]
"""The number of a line, and a string or the lists and dictionaries that hold strings."""


def records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each record of a data file after its place, such as "line 3".

    How a trainer cut up the text is not known, so each piece comes in its common forms.
    A token wrongly thought used hides one row, but one wrongly thought idle raises an alarm.
    """
    with open_unpacked(path) as stream:
        if is_parquet(stream):
            for number, row in enumerate(parquet_rows(stream, path), start=1):
                yield f"row {number}", row
            return
        require_text(stream, path)
        # A CRLF is part of the text, with its own tokens.
        with as_text(stream, path, newline="") as file:
            for number, record in _records_in_text(file, path):
                yield f"line {number}", record


def _records_in_text(file: TextIO, path: Path) -> Iterator[Record]:
    suffix = format_suffix(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _JsonStream(file, path).records(splits_lists=suffix == ".json")
    if suffix in (".csv", ".tsv"):
        return _csv_records(lines_of(file, path), path)
    return _text_records(lines_of(file, path))


def _forms(text: str) -> set[str]:
    """A reader may or may not turn other line endings into newlines."""
    return {text, text.replace("\r\n", "\n").replace("\r", "\n")}


def _text_records(lines: Iterator[str]) -> Iterator[Record]:
    block: list[str] = []
    size = number = 0
    for number, line in enumerate(lines, start=1):
        if "\0" in line:
            raise UnicodeError(f"line {number} holds a zero byte")
        yield number, list({*_forms(line), line.rstrip("\r\n"), line.strip()})
        block.append(line)
        size += len(line)
        if size > thresholds.CHARACTERS_READ_AT_ONCE:
            yield number, list(_forms("".join(block)))
            block, size = [line[-thresholds.CHARACTERS_READ_TWICE :]], 0
    yield number, list(_forms("".join(block)))


class _JsonStream:
    """JSON values one after another, in lines or not, so that a large file is never whole."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._decoder = file, path, json.JSONDecoder()
        self._text, self._position, self._line = "", 0, 1

    def records(self, splits_lists: bool) -> Iterator[Record]:
        while first := self._next_character(_BETWEEN_VALUES):
            if not (splits_lists and first == "["):
                yield self._line, self._value()
                continue
            self._position += 1
            while self._next_character(_BETWEEN_ITEMS) != "]":
                yield self._line, self._value()
            self._position += 1

    def _next_character(self, skipped: re.Pattern[str]) -> str:
        while True:
            match = skipped.match(self._text, self._position)
            self._move_to(match.end() if match else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _value(self) -> Any:
        """Only more text tells whether a value is broken or is not whole yet."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_followed = "\n" in self._text[error.pos :]
                if not is_followed and self._read_more():
                    continue
                self._move_to(min(error.pos, len(self._text.rstrip())))
                raise self._refusal(f"is not valid JSON: {error.msg}") from None
            except RecursionError:
                raise self._refusal("is nested too deeply") from None
            except ValueError:
                raise self._refusal("holds a number with thousands of digits") from None
            # A number may go on in the next block, as after "1e-".
            if end + 2 < len(self._text) or not self._read_more():
                self._move_to(end)
                return value

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        waiting = len(self._text) - self._position
        if waiting > thresholds.LONGEST_RECORD:
            raise self._refusal(f"begins a value that {TOO_LONG}")
        wanted = max(thresholds.CHARACTERS_READ_AT_ONCE, waiting)
        more = self._file.read(min(wanted, thresholds.LONGEST_RECORD + 1 - waiting))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(f"{self._path}, line {self._line} {problem}")


def _csv_records(lines: Iterator[str], path: Path) -> Iterator[Record]:
    head = list(islice(lines, thresholds.CSV_ROWS_SAMPLED))
    limit = csv.field_size_limit(thresholds.LONGEST_RECORD)
    try:
        delimiter, width = _layout(head)
        reader = csv.reader(chain(head, lines), delimiter=delimiter)
        names: list[str] = []
        has_rows = False
        for row in reader:
            cells = {form for cell in row for form in (*_forms(cell), cell.strip())}
            # An unquoted comma may belong to the text of a file with one column.
            yield reader.line_num, list(cells | (_forms(",".join(row)) if width == 1 else set()))
            headings = list(map(column_name, row))
            # Titles, or a row that groups the columns, may stand above the names.
            may_head = not has_rows and reader.line_num <= thresholds.CSV_ROWS_SAMPLED
            fills_the_width = len(row) == width and sum(map(bool, headings)) > 1
            if (may_head and any(map(names_ids, headings))) or (fills_the_width and not names):
                names = headings
            elif names and headings != names:  # files that were joined repeat theirs
                has_rows = True
                whole = [delimiter.join(row)] if len(names) == 1 else row
                yield reader.line_num, dict(zip(names, whole, strict=False))
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}") from None
    finally:
        csv.field_size_limit(limit)


def _layout(head: list[str]) -> tuple[str, int]:
    """The delimiter that gives the most rows of one width, and that width."""
    options = []
    for delimiter in ",;\t|":
        widths = [len(row) for row in csv.reader(head, delimiter=delimiter) if any(row)]
        common = max(set(widths), key=widths.count, default=1)
        if common > 1 and 2 * widths.count(common) >= len(widths):
            options.append((widths.count(common) / len(widths), common, delimiter))
    _, width, delimiter = max(options, key=lambda option: option[:2], default=(0, 1, ","))
    return delimiter, width
