"""The table ``[tool.gradaudit]`` of the nearest pyproject.toml."""

import difflib
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from gradaudit.report.errors import UsageError
from gradaudit.report.text_files import open_text

_KEYS = ("accept", "trust")


@dataclass(frozen=True)
class Settings:
    """The values are as the file has them, or None."""

    path: Path | None = None
    accept: object = None
    trust: object = None


def read_settings(folder: Path) -> Settings:
    candidates = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        return Settings()
    try:
        with open_text(path) as file:
            tools = tomllib.loads(file.read()).get("tool", {})
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"cannot read the settings in {path}: {error}") from None
    if "gradaudit" not in tools:
        for name in difflib.get_close_matches("gradaudit", tools, cutoff=0.85):
            raise UsageError(f"{path}: [tool.{name}] looks like a misspelling of [tool.gradaudit]")
        return Settings()
    table = tools["gradaudit"]
    if not isinstance(table, dict):
        raise UsageError(f"{path}: write each entry under [[tool.gradaudit.accept]]")
    for key in table.keys() - set(_KEYS):
        raise UsageError(f"{path}, [tool.gradaudit]: {unknown_name('setting', key, _KEYS)}")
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
