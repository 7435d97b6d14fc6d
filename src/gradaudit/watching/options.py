"""Checks a watch's options. The command does so before the script has imported torch."""

import re
from contextlib import suppress
from typing import Literal, get_args

from gradaudit.report.errors import UsageError
from gradaudit.report.settings import unknown_name

Action = Literal["stop", "skip", "drop"]
_KILO, _KIBI = 1000, 1024


def require_valid_every(every: object) -> None:
    if every is not None and (not isinstance(every, int) or isinstance(every, bool) or every < 1):
        raise UsageError(f"every must be a whole number of steps, at least 1, not {every!r}")


def parse_action(action: object) -> Action:
    actions: tuple[Action, ...] = get_args(Action)
    if action not in actions:
        raise UsageError(unknown_name("action of a guard", action, actions))
    return actions[actions.index(action)]


def parse_size(size: object) -> int | None:
    """Bytes, from a number or from text such as "4GB" or "512 MiB"."""
    if size is None:
        return None
    match = re.fullmatch(r"(\d[\d.e+]*)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    with suppress(ValueError, OverflowError):
        if match:
            unit = (_KIBI if match[3] else _KILO) ** (" kmgt".index(match[2] or " "))
            if (count := int(float(match[1]) * unit)) > 0:
                return count
    raise UsageError(f'max_memory must be a number of bytes or a size such as "4GB", not {size!r}')
