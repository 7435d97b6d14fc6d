"""The narrowest accept entry for a finding: its function, or if it has no line, its weights."""

import glob
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from gradaudit.report.entries import Entry
from gradaudit.report.finding import Finding, Location, Severity
from gradaudit.report.project_files import file_in_project, has_line, path_parts
from gradaudit.report.rules import RULES
from gradaudit.report.scope import (
    NOT_FUNCTIONS,
    SCRIPT_MODULES,
    Scope,
    function_name,
    functions_in,
    import_name,
)
from gradaudit.report.trust import PACKAGE_FOLDERS

# A watch sees the line of a write only on audited steps. On the others it has just the weights.
_RULES_OF_WRITES = ("gradient-changed", "weights-changed")
_ZERO_TERM = "its term is exactly 0.0 and still moves weights, which is how a hidden term works"
# No method needs these, and an entry would hide the next one in the same function too.
_NEVER_DELIBERATE = {
    "non-finite": "a NaN or an infinity spoils every weight that it reaches",
    "phantom-gradient": "a term or value that rounds to exactly 0.0 still moves weights, "
    "which is how a hidden term works",
}
# The rules that methods break on purpose. The others name mistakes, which have a repair.
OFTEN_DELIBERATE = (
    *("detached", "wrong-backward", "silent-term", "gradient-changed", "weights-changed"),
    *("uneven-mean", "repeated-update", "untrained-term", "idle-rows"),
)


def why_refused(finding: Finding) -> str | None:
    """Return why ``gradaudit accept`` writes no entry for a finding, or None if it does."""
    if finding.rule not in RULES:
        return "its rule is unknown"
    if not finding.location and not finding.parameters:
        return "it has no line and no weights"
    why = _NEVER_DELIBERATE.get(finding.rule, _ZERO_TERM if finding.term_is_zero else None)
    if why is not None:
        return f"{why}. Repair it, or if you are sure, write its entry by hand"
    return None


def is_worth_accepting(findings: Sequence[Finding]) -> bool:
    """Whether to suggest ``gradaudit accept``: there are errors, and each may be deliberate."""
    errors = [finding for finding in findings if finding.severity is Severity.ERROR]
    return bool(errors) and all(f.rule in OFTEN_DELIBERATE and not why_refused(f) for f in errors)


def entry_for(finding: Finding, reason: str, folder: Path) -> Entry:
    """``folder`` holds the pyproject.toml."""
    entry, location = Entry(finding.rule, reason, folder=folder), finding.location
    if location is None or finding.rule in _RULES_OF_WRITES:
        entry = replace(entry, parameters=tuple(map(_literal, finding.parameters)))
    if location is None:
        return entry
    function = _scope(location, folder).function
    return replace(entry, module=_module(location, folder), function=function)


def is_covered(finding: Finding, entry: Entry) -> bool:
    scopes = [] if finding.location is None else [_scope(finding.location, entry.folder)]
    return entry.covers(finding.rule, scopes, [[name] for name in finding.parameters])


def _scope(location: Location, folder: Path) -> Scope:
    """Reports of release 0.1 name neither the module nor the class, so the file is asked."""
    own = file_in_project(location, folder.resolve())
    file = Path(location.file) if own is None else folder / own
    function = location.qualname or _function_at(location, file)
    return Scope(location.module or _module_of(location, file), function, str(file))


def _module(location: Location, folder: Path) -> str:
    """A name that holds however the code is started."""
    scope, own = _scope(location, folder), file_in_project(location, folder.resolve())
    if own is not None:
        # A file outside a package is __main__ in one run, and has some other name in the next.
        is_in_package = "." in scope.module and scope.module == import_name(folder / own)
        return scope.module if is_in_package else own.as_posix()
    stem = Path(*path_parts(location)).stem
    # A notebook's cell has a new file, named by a number, in each session.
    return stem if scope.is_script and stem.isidentifier() else scope.module


def _module_of(location: Location, file: Path) -> str:
    *folders, name = path_parts(location) or [""]
    if not name.endswith(".py"):
        return SCRIPT_MODULES[0]
    if PACKAGE_FOLDERS.isdisjoint(folders):
        return import_name(file.with_name(name)) or name
    packages = list(takewhile(lambda part: part not in PACKAGE_FOLDERS, reversed(folders)))
    return ".".join([*reversed(packages), name.removesuffix(".py")]).removesuffix(".__init__")


def _function_at(location: Location, file: Path) -> str:
    """The last function of its name that begins before the line, or the bare name."""
    functions = functions_in(file) if has_line(file, location) else []
    named = [code for code in functions if code.co_name == location.function]
    begun = [code for code in named if code.co_firstlineno <= location.line]
    if not begun:
        return "*" if location.function in ("", *NOT_FUNCTIONS) else location.function
    return function_name(max(begun, key=lambda code: code.co_firstlineno))


def _literal(name: str) -> str:
    """A name matches itself, so only one that would match many others is escaped."""
    return glob.escape(name) if "*" in name or "?" in name else name
