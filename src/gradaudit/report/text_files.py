"""Text files as people save them: any line ending, with or without a byte-order mark."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from gradaudit.report.busy_files import retry_while_busy
from gradaudit.report.errors import UsageError

_LONGEST_JSON = 2**28  # characters: over a thousand for each tensor of the largest models
_MOST_DIGITS = 20  # of a 64-bit integer


@contextmanager
def open_text(
    path: str | os.PathLike[str], errors: str = "strict", newline: str | None = None
) -> Iterator[TextIO]:
    with open_bytes(path) as raw, as_text(raw, path, errors, newline) as text:
        yield text


@contextmanager
def open_bytes(path: str | os.PathLike[str]) -> Iterator[io.BufferedReader]:
    try:
        with retry_while_busy(lambda: Path(path).open("rb")) as raw:
            yield raw
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def as_text(
    raw: io.BufferedReader,
    path: str | os.PathLike[str],
    errors: str = "strict",
    newline: str | None = None,
) -> Iterator[TextIO]:
    try:
        wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        yield io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", errors, newline)
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not UTF-8 or UTF-16 text ({error}); save it as UTF-8"
        ) from None


def read_json(path: str | os.PathLike[str]) -> Any:
    with open_text(path) as file:
        return parse_json(file.read(_LONGEST_JSON + 1), str(path))


def parse_json(text: str, name: str) -> Any:
    if len(text) > _LONGEST_JSON:
        raise UsageError(f"{name} is longer than the limit of {_LONGEST_JSON:,} characters")
    try:
        return json.loads(text, parse_int=_integer)
    except RecursionError:
        raise UsageError(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{name} is not valid JSON: {error}") from None


def _integer(digits: str) -> int | float:
    """A longer one becomes a float, which no count or index accepts."""
    return int(digits) if len(digits) <= _MOST_DIGITS else float(digits)
