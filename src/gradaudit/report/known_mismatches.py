"""Recognises the lines of installed libraries that ``known_mismatches.toml`` lists."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from importlib.util import decode_source
from pathlib import Path
from types import CodeType

from gradaudit.report.scope import Scope, Statement, function_name, functions_in
from gradaudit.report.settings import matches
from gradaudit.report.trust import belongs_to

# No library means these, and they are how a hidden term shows.
NEVER_KNOWN = ("phantom-gradient", "non-finite")


@dataclass(frozen=True)
class KnownMismatch:
    """One entry of the list. The top of the data file explains the fields."""

    distribution: str
    module: str
    function: str
    rule: str
    line: str
    reason: str
    inside: str = ""
    caller: str = ""

    @property
    def full_reason(self) -> str:
        return f"{self.reason} (a known mismatch of {self.distribution})"

    def covers(self, statement: Statement) -> bool:
        """Whether a statement of this entry's function is the listed one, as installed."""
        if self.caller and not matches(statement.caller, self.caller):
            return False
        source = _installed_source(self, statement.code, statement.code.co_filename)
        if not self.inside:
            return statement.line == _only_place_of(self.line, source)
        # A function may have several such blocks, so the statement in it tells which is meant.
        places = {_only_place_of(line, source) for line in self.inside.splitlines()} - {None}
        return source.get(statement.line) == self.line and statement.inside in places


@cache
def known_mismatches() -> list[KnownMismatch]:
    text = files("gradaudit.report").joinpath("known_mismatches.toml").read_text("utf-8")
    return [KnownMismatch(**entry) for entry in tomllib.loads(text)["mismatch"]]


def find_known_mismatch(rule: str, scopes: Iterable[Scope]) -> KnownMismatch | None:
    """The entry that covers a finding of this rule, made in these scopes."""
    if rule in NEVER_KNOWN:
        return None
    for scope in scopes:
        for entry in known_mismatches():
            is_named = (entry.rule, entry.module, entry.function) == (rule, *scope[:2])
            if is_named and scope.statement is not None and entry.covers(scope.statement):
                return entry
    return None


@lru_cache
def _installed_source(entry: KnownMismatch, code: CodeType, filename: str) -> dict[int, str]:
    """The lines of the entry's function, by number and without indentation.

    Empty unless the entry's distribution installed the file, and the file compiles to the very
    code that ran. A function that was patched in memory has another text than its file.
    """
    file = Path(filename)
    if not belongs_to(file, entry.distribution):
        return {}
    parts = [part for part in functions_in(file) if function_name(part) == entry.function]
    if code not in parts:
        return {}
    numbers = [end for part in parts for _, end, _, _ in part.co_positions() if end]
    lines = decode_source(file.read_bytes()).split("\n")
    first = min(part.co_firstlineno for part in parts)
    return {number: lines[number - 1].strip() for number in range(first, max(numbers) + 1)}


def _only_place_of(text: str, source: dict[int, str]) -> int | None:
    """The line at which a text begins. If it stands twice, either may be the newcomer."""
    wanted = [line.strip() for line in text.strip().splitlines()]
    places = [
        first
        for first in source
        if all(source.get(first + offset) == line for offset, line in enumerate(wanted))
    ]
    return places[0] if len(places) == 1 else None
