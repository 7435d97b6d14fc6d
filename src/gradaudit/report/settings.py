"""The table ``[tool.gradaudit]`` of the nearest pyproject.toml."""

import difflib
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from gradaudit.report.errors import UsageError
from gradaudit.report.text_files import open_text

_KEYS = ("accept", "known_mismatches", "trust")


@dataclass(frozen=True)
class Settings:
    """The values are as the file has them, or None. Without a file, ``path`` is where one goes."""

    path: Path
    accept: object = None
    trust: object = None
    known_mismatches: bool = True

    @property
    def folder(self) -> Path:
        return self.path.parent


def settings_path(folder: Path) -> Path:
    candidates = [parent / "pyproject.toml" for parent in (folder, *folder.parents)]
    return next((candidate for candidate in candidates if candidate.is_file()), candidates[0])


def read_settings(folder: Path) -> Settings:
    path = settings_path(folder)
    if not path.is_file():
        return Settings(path)
    with open_text(path) as file:
        text = file.read()
    return parse_settings(text, path)


@lru_cache(maxsize=1)  # every audit reads the file, and parsing it can outlast a small one
def parse_settings(text: str, path: Path) -> Settings:
    try:
        tools = tomllib.loads(text).get("tool", {})
    except ValueError as error:
        raise UsageError(f"cannot read the settings in {path}: {error}") from None
    except RecursionError:
        raise UsageError(f"cannot read the settings in {path}: it is nested too deeply") from None
    if not isinstance(tools, dict):
        raise UsageError(f"{path}: tool must be a table, as in [tool.gradaudit]")
    if "gradaudit" not in tools:
        for name in difflib.get_close_matches("gradaudit", tools, cutoff=0.85):
            raise UsageError(f"{path}: [tool.{name}] looks like a misspelling of [tool.gradaudit]")
        return Settings(path)
    table = tools["gradaudit"]
    if not isinstance(table, dict):
        raise UsageError(f"{path}: write each entry under [[tool.gradaudit.accept]]")
    for key in table.keys() - set(_KEYS):
        raise UsageError(f"{path}, [tool.gradaudit]: {unknown_name('setting', key, _KEYS)}")
    if not isinstance(table.get("known_mismatches", True), bool):
        raise UsageError(f"{path}, [tool.gradaudit]: known_mismatches must be true or false")
    return Settings(path, **table)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    return f"unknown {kind} {name!r}; {hint}"


def matches(name: str, pattern: str) -> bool:
    """A pattern covers a dotted name, all below it, and what its wildcards match."""
    if name == "__mp_main__" != pattern:  # the script, as a spawned process knows it
        name = "__main__"
    return name == pattern or name.startswith(pattern + ".") or fnmatchcase(name, pattern)
