"""Notes on accept entries that have matched nothing."""

import difflib
import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from gradaudit.report.entries import Entry
from gradaudit.report.report import Report
from gradaudit.report.scope import Scope, full_names, function_name, functions_in

_OPENING = "an accept entry matches nothing"


def note(entry: Entry, source: str) -> str:
    why = _missing_function(entry) or "no such finding was made here"
    return f"{_OPENING} ({entry}, in {source}): {why}"


def is_for_other_code(entry: Entry) -> bool:
    """A project's entries serve all of its audits. This one names code that was not loaded."""
    if entry.module is None or _missing_function(entry):
        return False
    if (file := _file_of(entry)) is not None:
        return str(file) not in map(_file_name, list(sys.modules.values()))
    return entry.module not in sys.modules and _could_be_imported(entry.module)


def keep_shared_notes(merged: Report, parts: Iterable[Report]) -> None:
    """An entry that one process has no use for may be another's, or that of one which is lost."""
    notes = merged.coverage.notes
    shared = set() if merged.unchecked else set(notes)
    shared = shared.intersection(*(part.coverage.notes for part in parts))
    merged.coverage.notes = [n for n in notes if n in shared or not n.startswith(_OPENING)]


def _missing_function(entry: Entry) -> str | None:
    file = _file_of(entry)
    # The entry of a package also covers the modules in it.
    if entry.function is None or file is None or file.stem == "__init__":
        return None
    names = list(map(function_name, functions_in(file)))
    if not names or any(entry.names_function(name, file) for name in names):
        return None
    close = full_names(entry.function, file) or difflib.get_close_matches(entry.function, names, 1)
    hint = f"; did you mean {' or '.join(close)}?" if close else ""
    return f"{entry.module} has no function {entry.function}{hint}"


def _file_of(entry: Entry) -> Path | None:
    """That of the imported module, of the running script, or in the project."""
    if entry.module is None:
        return None
    script = _file_name(sys.modules.get("__main__"))
    candidates = [
        _file_name(sys.modules.get(entry.module)),
        script if entry.names_module(Scope("__main__", "", script)) else "",
        str(entry.folder / entry.module),
        str(entry.folder / f"{entry.module}.py"),
    ]
    return next(map(Path, filter(os.path.isfile, candidates)), None)


def _file_name(module: object) -> str:
    """A lazy module would load itself if it were asked."""
    if not issubclass(type(module), ModuleType):
        return ""
    return str(object.__getattribute__(module, "__dict__").get("__file__") or "")


def _could_be_imported(module: str) -> bool:
    """Nothing is imported to find out."""
    package, *inner = module.split(".")
    if not all(part.isidentifier() for part in (package, *inner)):
        return False
    if package not in sys.modules:
        return find_spec(package) is not None
    paths = [Path(folder, *inner) for folder in getattr(sys.modules[package], "__path__", ())]
    return any(os.path.isdir(path) or os.path.isfile(f"{path}.py") for path in paths)  # noqa: PTH112, PTH113
