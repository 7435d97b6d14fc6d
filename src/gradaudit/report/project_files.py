"""Finds the file of a report's line in the user's project, wherever the report was made."""

import os
from pathlib import Path, PureWindowsPath

from gradaudit.report.finding import Location
from gradaudit.report.settings import settings_path
from gradaudit.report.trust import is_installed


def repository_root(folder: Path) -> Path:
    """The top of the git checkout, or else the folder of the nearest pyproject.toml."""
    checkouts = (parent for parent in (folder, *folder.parents) if (parent / ".git").exists())
    return next(checkouts, settings_path(folder).parent).resolve()


def own_file(file: str | Path, root: Path) -> Path | None:
    """The path from ``root``, if the file is there and is not part of an installed package."""
    if not os.path.isfile(file):  # noqa: PTH113 (it answers for any name, however long)
        return None
    path = Path(file).resolve()
    is_own = path.is_relative_to(root) and not is_installed(str(path))
    return path.relative_to(root) if is_own else None


def file_in_project(location: Location, root: Path) -> Path | None:
    """The path from ``root`` to the user's file with this line.

    The line may have run in another checkout, or in an installed copy of the project. Then the
    file is the one with the same end of its path and the same text on that line.
    """
    if (found := own_file(location.file, root)) is not None:
        return found
    parts = path_parts(location)
    for start in range(len(parts)):
        for folder in (root, root / "src"):
            found = own_file(folder.joinpath(*parts[start:]), root)
            if found is not None and has_line(root / found, location):
                return found
    return None


def path_parts(location: Location) -> list[str]:
    """The names in its path, whichever system wrote it."""
    path = PureWindowsPath(location.file)  # it knows both separators
    return [part for part in path.parts if part != path.anchor]


def has_line(file: Path, location: Location) -> bool:
    try:
        lines = file.read_text("utf-8-sig", "replace").split("\n")
    except (OSError, ValueError):
        return False
    text = "".join(lines[location.line - 1 : location.line]).strip()
    return bool(text) and text == location.source.strip()
