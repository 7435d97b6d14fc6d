"""An accept entry: what it may say, and which findings it covers."""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from gradaudit.report.errors import UsageError
from gradaudit.report.rules import RULES
from gradaudit.report.scope import Scope, full_names, import_name
from gradaudit.report.settings import Settings, matches, unknown_name

_KEYS = ("rule", "module", "function", "parameters", "reason")


@dataclass(frozen=True)
class Entry:
    rule: str
    reason: str
    module: str | None = None
    function: str | None = None
    parameters: tuple[str, ...] = ()
    folder: Path = field(default_factory=Path)  # where a path that is given as ``module`` begins

    def covers(
        self, rule: str, scopes: Collection[Scope] | None, parameters: list[list[str]]
    ) -> bool:
        """Each of the ``parameters`` is given by all of its names.

        ``scopes`` is None for a line that was not seen. A function's entry then goes by its
        parameters, if it has any.
        """
        if rule != self.rule:
            return False
        goes_by_parameters = scopes is None and self.function and self.parameters
        needs_place = (self.module or self.function) and not goes_by_parameters
        if needs_place and not any(map(self.names, scopes or ())):
            return False
        if not self.parameters:
            return True
        return bool(parameters) and all(map(self._names_parameter, parameters))

    def _names_parameter(self, names: list[str]) -> bool:
        if any(name in self.parameters for name in names):  # an entry may list a thousand
            return True
        return any(matches(name, pattern) for name in names for pattern in self.parameters)

    def names(self, scope: Scope) -> bool:
        return self.names_module(scope) and self.names_function(scope.function, scope.file)

    def names_function(self, name: str, file: str | Path) -> bool:
        """A function does not cover those inside it. Its class may be left out if it is clear."""
        if self.function is None or fnmatchcase(name, self.function):
            return True
        is_short_form = name.endswith(f".{self.function}")
        return is_short_form and full_names(self.function, Path(file)) == [name]

    def names_module(self, scope: Scope) -> bool:
        if self.module is None or matches(scope.module, self.module):
            return True
        file = Path(scope.file)
        if self.module.endswith(".py") and file.resolve() == (self.folder / self.module).resolve():
            return True
        if scope.is_script:
            return any(matches(name, self.module) for name in (file.stem, import_name(file)))
        return False

    def in_full(self) -> str:
        where = filter(None, (self.module, self.function, *self.parameters))
        return f"{self.rule}: {', '.join(where)} ({self.reason})"

    def __str__(self) -> str:
        where = [self.module, self.function, *self.parameters[:1]]
        more = ", ..." if len(self.parameters) > 1 else ""
        return f"{self.rule}: {', '.join(filter(None, where))}{more}"


def entries_of(settings: Settings) -> list[Entry]:
    source = f"{settings.path}, [[tool.gradaudit.accept]]"
    return parse_entries(settings.accept, source, settings.folder)


def parse_entries(entries: object, source: str, folder: Path) -> list[Entry]:
    if entries is None:
        return []
    if isinstance(entries, Mapping | str) or not isinstance(entries, Iterable):
        entries = [entries]
    return [_parse(entry, f"{source} entry {n}", folder) for n, entry in enumerate(entries, 1)]


def _parse(entry: object, source: str, folder: Path) -> Entry:
    if not isinstance(entry, Mapping):
        raise UsageError(
            f"{source} must map rule, module or parameters, and reason; got {reprlib.repr(entry)}"
        )
    for key in entry.keys() - set(_KEYS):
        raise UsageError(f"{source}: {unknown_name('key', key, _KEYS)}")
    code_keys = [key for key in ("module", "function") if key in entry]
    for key in ("rule", "reason", *code_keys):
        if not isinstance(entry.get(key), str) or not entry[key].strip():
            raise UsageError(f"{source} needs a {key}, as text")
    if "\0" in entry.get("module", ""):
        raise UsageError(f"{source}: no module has a null character in its name")
    if entry["rule"] not in RULES:
        raise UsageError(f"{source}: {unknown_name('rule', entry['rule'], RULES)}")
    patterns = entry.get("parameters", ())
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise UsageError(f"{source}: parameters must be a name or a list of names")
    if not code_keys and not patterns:
        raise UsageError(f"{source} needs a function, module or parameters, to say what it accepts")
    module, function = entry.get("module"), entry.get("function")
    return Entry(entry["rule"], entry["reason"], module, function, tuple(patterns), folder)
