"""Notes on accept entries that have matched nothing.

The entries of a project serve all of its audits, so one that this audit has no use for is not
stale. It gets a note only if the code that it names is gone, or ran here without the finding.
"""

import difflib
import sys
from collections.abc import Collection, Iterable
from functools import cache
from glob import escape
from importlib.util import find_spec
from pathlib import Path

from gradaudit.report.entries import Entry
from gradaudit.report.finding import Severity
from gradaudit.report.report import Report
from gradaudit.report.scope import SCRIPT_MODULES, Scope, function_name, functions_in, import_name

_OPENING = "an accept entry matches nothing"
# Every audit of a loss judges these, so their absence from code that ran means something.
RULES_OF_A_LOSS = ("detached", "wrong-backward", "phantom-gradient", "precision-loss")
_SCRIPT_FOLDERS = ("", "*/", "*/*/")  # no deeper, since a project may hold its data too


def note(entry: Entry, source: str, why: str) -> str:
    return f"{_OPENING} ({entry}, in {source}): {why}"


def why_it_is_stale(entry: Entry, ran: Collection[Scope], report: Report) -> str | None:
    """For an entry of the project that has matched nothing. None if it may be another audit's."""
    if (missing := _missing_code(entry)) is not None:
        return missing
    if entry.rule in RULES_OF_A_LOSS and any(_singles_out(entry, scope) for scope in ran):
        return "that code ran here without such a finding; remove it, unless another audit needs it"
    open_rules = {f.rule for f in report.findings if f.severity is not Severity.INTENDED}
    if entry.rule in open_rules and not (entry.module or entry.function):
        return "to cover a finding of this report, it must name all of that finding's weights"
    return None


def keep_shared_notes(merged: Report, parts: Iterable[Report]) -> None:
    """An entry that one process has no use for may be another's, or that of one which is lost."""
    notes = merged.coverage.notes
    shared = set() if merged.unchecked else set(notes)
    shared = shared.intersection(*(part.coverage.notes for part in parts))
    merged.coverage.notes = [n for n in notes if n in shared or not n.startswith(_OPENING)]


def _singles_out(entry: Entry, scope: Scope) -> bool:
    """Many audits pass through a module without reaching the line that its entry is for."""
    is_this_script = scope.is_script and entry.module not in (None, *SCRIPT_MODULES)
    return (entry.function is not None or is_this_script) and entry.names(scope)


def _missing_code(entry: Entry) -> str | None:
    module = entry.module
    if module is None or module in SCRIPT_MODULES:
        return None
    if (entry.folder / module).is_file():
        return _missing_function(entry, entry.folder / module)
    if escape(module) != module:  # a pattern
        return None
    if (file := _file_of_loaded(module)) is not None:
        # The entry of a package also covers the modules in it.
        return None if file.stem == "__init__" else _missing_function(entry, file)
    if module.endswith(".py"):
        return f"there is no file {module}"
    return None if _may_exist(module, entry.folder) else f"no module {module} was found"


def _missing_function(entry: Entry, file: Path) -> str | None:
    if entry.function is None:
        return None
    names = _function_names(file, file.stat().st_mtime_ns)
    if not names or any(map(entry.names_function, names)):
        return None
    methods = [name for name in names if name.endswith(f".{entry.function}")]
    close = methods or difflib.get_close_matches(entry.function, names, n=1)
    hint = f"; did you mean {' or '.join(close)}?" if close else ""
    return f"{entry.module} has no function {entry.function}{hint}"


@cache
def _function_names(file: Path, _changed: int) -> list[str]:
    return list(dict.fromkeys(map(function_name, functions_in(file))))


def _file_of_loaded(module: str) -> Path | None:
    """That of the imported module, or of the running script if it has this name."""
    for name in (module, "__main__"):
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if file.is_file() and (name == module or module in (file.stem, import_name(file))):
            return file
    return None


def _may_exist(module: str, project: Path) -> bool:
    """Nothing is imported to find out."""
    package, _, inner = module.partition(".")
    if not package:
        return False
    loaded = sys.modules.get(package)
    if loaded is None:
        return find_spec(package) is not None or _is_in_project(package, project)
    folders = [Path(folder, *inner.split(".")) for folder in getattr(loaded, "__path__", ())]
    return module in sys.modules or any(
        path.is_dir() or any(path.parent.glob(f"{path.name}.*")) for path in folders
    )


@cache
def _is_in_project(name: str, project: Path) -> bool:
    """Another audit may run a script of this name, or import it from beside its script."""
    patterns = [f"{folder}{name}{end}" for folder in _SCRIPT_FOLDERS for end in (".py", "")]
    return any(any(project.glob(pattern)) for pattern in patterns)
