"""Checks a watch's options. The command does so before the script has imported torch."""

from typing import Literal, get_args

from gradaudit.report.errors import UsageError
from gradaudit.report.settings import unknown_name

Action = Literal["stop", "skip", "drop"]


def require_valid_every(every: object) -> None:
    if every is not None and (not isinstance(every, int) or isinstance(every, bool) or every < 1):
        raise UsageError(f"every must be a whole number of steps, at least 1, not {every!r}")


def parse_action(action: object) -> Action:
    actions: tuple[Action, ...] = get_args(Action)
    if action not in actions:
        raise UsageError(unknown_name("action of a guard", action, actions))
    return actions[actions.index(action)]
