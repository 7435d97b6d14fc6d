"""Accepting a deliberate mismatch from outside the code that makes it."""

import difflib
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from gradaudit.report.errors import UsageError
from gradaudit.report.rules import RULES
from gradaudit.report.text_files import open_text

AcceptEntries = Iterable[Mapping[str, object]] | Mapping[str, object] | None


@dataclass(frozen=True)
class _Entry:
    rule: str
    reason: str
    module: str | None
    parameters: tuple[str, ...]

    def covers(self, rule: str, modules: Collection[str], parameters: list[list[str]]) -> bool:
        """Each of the ``parameters`` is given by all of its names."""
        if rule != self.rule:
            return False
        if self.module and not any(_matches(name, self.module) for name in modules):
            return False
        if not self.parameters:
            return True
        return bool(parameters) and all(
            any(_matches(name, pattern) for name in names for pattern in self.parameters)
            for names in parameters
        )


class Acceptance:
    """The entries of ``accept=`` together with those of the nearest pyproject.toml."""

    def __init__(self, accept: AcceptEntries = None) -> None:
        self._entries = _parse_all(accept, "accept=") + _from_project(Path.cwd())
        self.aliases: dict[str, str] = {}  # a second name by which an entry may call a parameter

    def reason(
        self, rule: str, modules: Collection[str] = (), parameters: Sequence[str] = ()
    ) -> str | None:
        """Why a cause is accepted, given the Python modules it lies in and all that it reaches."""
        names = [[name, self.aliases.get(name, name)] for name in parameters]
        covering = (e.reason for e in self._entries if e.covers(rule, modules, names))
        return next(covering, None)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    return f"unknown {kind} {name!r}; {hint}"


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or name.startswith(pattern + ".") or fnmatchcase(name, pattern)


def _from_project(folder: Path) -> list[_Entry]:
    candidates = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        return []
    try:
        with open_text(path) as file:
            tools = tomllib.loads(file.read()).get("tool", {})
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"cannot read the settings in {path}: {error}") from None
    if "gradaudit" not in tools:
        for name in difflib.get_close_matches("gradaudit", tools, cutoff=0.85):
            raise UsageError(f"{path}: [tool.{name}] looks like a misspelling of [tool.gradaudit]")
        return []
    settings = tools["gradaudit"]
    if not isinstance(settings, dict):
        raise UsageError(f"{path}: write each entry under [[tool.gradaudit.accept]]")
    for key in settings.keys() - {"accept"}:
        raise UsageError(f"{path}, [tool.gradaudit]: {unknown_name('setting', key, ['accept'])}")
    return _parse_all(settings.get("accept"), f"{path}, [[tool.gradaudit.accept]]")


def _parse_all(entries: object, source: str) -> list[_Entry]:
    if entries is None:
        return []
    if isinstance(entries, Mapping | str) or not isinstance(entries, Iterable):
        entries = [entries]
    return [_parse(entry, f"{source} entry {n}") for n, entry in enumerate(entries, start=1)]


def _parse(entry: object, source: str) -> _Entry:
    keys = ("rule", "module", "parameters", "reason")
    if not isinstance(entry, Mapping):
        raise UsageError(f"{source} must map rule, module or parameters, and reason; got {entry!r}")
    for key in entry.keys() - set(keys):
        raise UsageError(f"{source}: {unknown_name('key', key, keys)}")
    for key in ("rule", "reason", *(["module"] if "module" in entry else [])):
        if not isinstance(entry.get(key), str) or not entry[key].strip():
            raise UsageError(f"{source} needs a {key}, as text")
    if entry["rule"] not in RULES:
        raise UsageError(f"{source}: {unknown_name('rule', entry['rule'], RULES)}")
    patterns = entry.get("parameters", ())
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise UsageError(f"{source}: parameters must be a name or a list of names")
    if "module" not in entry and not patterns:
        raise UsageError(f"{source} needs a module or parameters, to say what it accepts")
    return _Entry(entry["rule"], entry["reason"], entry.get("module"), tuple(patterns))
