"""Token ids, given as a file or as any nesting of lists, arrays and tensors."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

from gradaudit.diffing.containers import lines_of, open_unpacked, require_text
from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError
from gradaudit.report.text_files import as_text

_CHARACTERS_QUOTED = 30  # of a word that is no token id

_IGNORED_LABEL = -100
_LARGEST_ID = 2**63 - 1
_WORD = re.compile(r"[^\s,;\[\]\"\x1a\ufeff]+")
_WHOLE_NUMBER = re.compile(r"(\+?[0-9]{1,18}|-100)(\.0{1,2})?")
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # #REF! is a spreadsheet's error, not a comment
_DELIMITER = re.compile(r"[,;\t]")
_HEADING = re.compile(r"[^\W\d]+([ -][^\W\d]+)*")
# pandas leaves the heading of its index empty, and calls it "Unnamed: 0" once it has read it back.
_INDEX_HEADING = re.compile(r"(Unnamed: [\d.]+)?")
_TOO_MANY = f"more than the limit of {thresholds.MOST_TOKENS:,} different token ids"

Line = tuple[int, str]  # with its number


def token_ids(given: object) -> set[int]:
    if isinstance(given, str | os.PathLike):
        return _read_ids(Path(given))
    return set() if given is None else ids_in(given, "used_tokens")


def ids_in(given: object, name: str) -> set[int]:
    ids: set[int] = set()
    _gather(given, name, ids, thresholds.DEEPEST_NESTING)
    return ids - {_IGNORED_LABEL}


def _gather(given: Any, name: str, ids: set[int], levels_left: int) -> None:
    if not levels_left:
        raise UsageError(
            f"{name} is nested deeper than the limit of {thresholds.DEEPEST_NESTING} levels"
        )
    if isinstance(given, range) and given[thresholds.MOST_TOKENS :]:
        raise UsageError(f"{name} holds {_TOO_MANY}")
    if getattr(given, "is_meta", False):
        raise UsageError(f"{name} is on the meta device, and has no values")
    given = given.tolist() if hasattr(given, "tolist") else given
    for item in given if _is_collection(given) else [given]:
        if type(item) is int and (0 <= item <= _LARGEST_ID or item == _IGNORED_LABEL):
            ids.add(item)
        elif _is_collection(item) or hasattr(item, "tolist"):
            _gather(item, name, ids, levels_left - 1)
        else:
            is_huge = isinstance(item, int) and abs(item) > _LARGEST_ID
            shown = "one beyond 64 bits" if is_huge else f"{item!r:.30}"
            raise UsageError(f"{name} must hold token ids, which are whole numbers; got {shown}")
        if len(ids) > thresholds.MOST_TOKENS:
            raise UsageError(f"{name} holds {_TOO_MANY}")


def _is_collection(given: object) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | dict)


def _read_ids(path: Path) -> set[int]:
    ids: set[int] = set()
    rows = counting_rows = 0
    with open_unpacked(path) as stream, as_text(stream, path, errors="replace") as file:
        require_text(stream, path)
        numbered = enumerate((_COMMENT.sub("", line) for line in lines_of(file, path)), start=1)
        filled = ((number, line) for number, line in numbered if _WORD.search(line))
        for number, line in _without_headings(filled, path):
            words = (_id(word[0], path, number) for word in _WORD.finditer(line))
            first = list(islice(words, 2))
            counting_rows += len(first) == 2 and first[0] == rows
            rows += bool(first)
            for token in chain(first, words):
                ids.add(token)
                if len(ids) > thresholds.MOST_TOKENS:
                    raise UsageError(f"{path} holds {_TOO_MANY}")
    if counting_rows == rows > 2:
        raise UsageError(
            f"the first column of {path} counts 0, 1, 2 and so on, like an index; "
            "save the tokens alone, as with to_csv(index=False)"
        )
    if not (ids := ids - {_IGNORED_LABEL}):
        raise UsageError(f"{path} holds no token id")
    return ids


def _without_headings(lines: Iterator[Line], path: Path) -> Iterator[Line]:
    """Drop the headings of a table, and the index that pandas saves with it."""
    head = list(islice(lines, 2))
    while head and len(cells := _cells(head[0][1])) == 1 and _HEADING.fullmatch(cells[0]):
        if head[1:] and _DELIMITER.search(head[0][1]) and _is_row_of_numbers(head[1][1]):
            raise _several_columns(path, head[0])
        head = [*head[1:], *islice(lines, 1)]  # a title, or the heading of the only column
    if len(head) < 2:
        yield from head
        return
    cells = _cells(head[0][1])
    index_columns = len(list(takewhile(_INDEX_HEADING.fullmatch, cells)))
    names = cells[index_columns:]
    is_named = bool(names) and bool(_HEADING.fullmatch(names[0]))
    if is_named and len(cells) > index_columns + 1:
        raise _several_columns(path, head[0])
    # pandas numbers the columns of an array. Other empty cells before numbers are no index.
    is_numbered = all(name == str(n) for n, name in enumerate(names[:4]))
    if is_named or (index_columns and is_numbered and _cells(head[1][1])[0]):
        for number, line in chain(head[1:], lines):
            yield number, "".join(_DELIMITER.split(line, index_columns)[index_columns:])
    else:
        yield from chain(head, lines)


def _several_columns(path: Path, line: Line) -> UsageError:
    return UsageError(f"{path}, line {line[0]} heads several columns; save the token ids alone")


def _is_row_of_numbers(line: str) -> bool:
    return sum(bool(_WHOLE_NUMBER.fullmatch(cell)) for cell in _cells(line)) > 1


def _cells(line: str) -> list[str]:
    """The first few, without the empty ones at the end."""
    cells = _DELIMITER.split(line.rstrip(',;" \t\n'), thresholds.CSV_ROWS_SAMPLED)
    return [cell.strip('" \ufeff') for cell in cells]


def _id(word: str, path: Path, number: int) -> int:
    if match := _WHOLE_NUMBER.fullmatch(word):
        return int(match[1])
    quoted = word[:_CHARACTERS_QUOTED]
    raise UsageError(
        f"{path}, line {number}: {quoted!r} is not a token id; give whole numbers only, "
        "as a JSON list or separated by spaces, commas or lines"
    )
