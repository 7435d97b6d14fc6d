"""Checks a watch's options. The command does so before the script has imported torch."""

import os
from pathlib import Path
from typing import Literal, get_args

from gradaudit.report.errors import UsageError
from gradaudit.report.settings import unknown_name

Action = Literal["stop", "skip", "drop"]


def require_valid_every(every: object) -> None:
    if every is not None and (not isinstance(every, int) or isinstance(every, bool) or every < 1):
        raise UsageError(f"every must be a whole number of steps, at least 1, not {every!r}")


def capture_folder(given: object) -> Path | None:
    """Return the folder for captured steps. It is made when the first one is written."""
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise UsageError(f"capture must name a folder, not {given!r}")
    folder = Path(given).expanduser().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise UsageError(f"cannot capture steps in {given}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot capture steps in {given}: permission denied")
    return folder


def parse_action(action: object) -> Action:
    actions: tuple[Action, ...] = get_args(Action)
    if action not in actions:
        raise UsageError(unknown_name("action of a guard", action, actions))
    return actions[actions.index(action)]
