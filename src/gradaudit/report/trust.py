"""Whose ``intended`` marks count. Without this, a package could excuse its own term."""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from gradaudit.report.errors import UsageError
from gradaudit.report.intent import Mark
from gradaudit.report.settings import Settings, matches

TrustedModules = Iterable[str] | str | None
PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class Trust:
    """The modules that ``trust=`` and the settings name. If neither does, a default applies."""

    def __init__(self, given: TrustedModules, settings: Settings, packages: bool) -> None:
        """By default all modules count, or without ``packages`` those that are not installed."""
        self._is_named = given is not None or settings.trust is not None
        self._patterns = _parse(given, "trust")
        self._patterns += _parse(settings.trust, f"{settings.path}, [tool.gradaudit]: trust")
        self._packages = packages

    @property
    def in_force(self) -> list[str]:
        """The modules whose marks count, for a report."""
        if self._is_named:
            return [*self._patterns]
        return ["all modules" if self._packages else "all modules that are not installed"]

    def reason(self, mark: Mark | None) -> str | None:
        """That of the innermost block which counts."""
        if mark is None:
            return None
        return next((each.reason for each in mark.with_outer_ones() if self._counts(each)), None)

    def excusing_package(self, mark: Mark | None) -> str | None:
        """Return the installed module whose mark counts though nobody has chosen to trust it."""
        if mark is None or self._is_named or not self._packages:
            return None
        return mark.module if all(is_installed(m.file) for m in mark.with_outer_ones()) else None

    def _counts(self, mark: Mark) -> bool:
        if self._is_named:
            return any(matches(mark.module, pattern) for pattern in self._patterns)
        return self._packages or not is_installed(mark.file)


def advice_on_untrusted(mark: Mark) -> str:
    return (
        f'{mark.module} marks this as intended ("{mark.reason}"), and is not trusted; '
        f'if you agree with it, add "{mark.module}" to trust'
    )


@cache
def is_installed(file: str) -> bool:
    """An editable install lists no module, so the user's own project is never one of these."""
    if not file:
        return False
    path = Path(file).absolute()
    if not PACKAGE_FOLDERS.isdisjoint(path.parts):
        return True
    # pip install --target puts packages in a folder of any name.
    return belongs_to(path)


def belongs_to(file: Path, distribution: str | None = None) -> bool:
    """Whether this distribution, or without a name any, lists the file among those it installed."""
    path = file.absolute()
    return any(
        f"\n{path.relative_to(folder).as_posix()}," in f"\n{package.read_text('RECORD')}"
        for folder in path.parents
        for package in distributions(name=distribution, path=[str(folder)])
    )


def _parse(names: object, source: str) -> list[str]:
    if names is None:
        return []
    if isinstance(names, str | dict) or not isinstance(names, Iterable):
        names = [names]
    listed: list[Any] = list(names)
    if not all(isinstance(name, str) and name.strip() for name in listed):
        raise UsageError(f'{source} must list names of modules, such as ["my_package"]')
    return listed
