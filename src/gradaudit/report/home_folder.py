"""Keeps the home folder, and so the user's name, out of reports, which get shared.

Text for people has ``~`` in its place. JSON has a placeholder that no source line holds by chance,
so that loading a report can put the reader's own home folder back.
"""

import os
import re
from functools import lru_cache
from pathlib import Path

_HOME = "<home>"
_HOME_LINK = "<home-link>"  # the name by which a home folder that is a symbolic link is known


def with_tilde(text: str) -> str:
    """Write the home folder as ``~``."""
    for pattern in _patterns(_home()).values():
        text = pattern.sub("~", text)
    return text


def with_placeholder(text: str) -> str:
    """Write the home folder as a placeholder."""
    for placeholder, pattern in _patterns(_home()).items():
        text = pattern.sub(placeholder, text)
    return text


def without_placeholder(text: str) -> str:
    """Put this user's home folder in the place of each placeholder."""
    if "<home" not in text:
        return text
    home = _home()
    return text.replace(_HOME, os.path.realpath(home)).replace(_HOME_LINK, home)


def _home() -> str:
    return os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111 (it never raises)


@lru_cache
def _patterns(home: str) -> dict[str, re.Pattern[str]]:
    """Return what each placeholder replaces. A container's home may be "/", naming nobody."""
    if not Path(home).is_absolute():
        return {}
    real = os.path.realpath(home)
    folders = {_HOME: real} | ({_HOME_LINK: home} if home != real else {})
    return {placeholder: _pattern(folder) for placeholder, folder in folders.items()}


def _pattern(folder: str) -> re.Pattern[str]:
    """Match the whole folder, and no longer name. Windows has three ways to write a separator."""
    names = map(re.escape, re.split(r"[/\\]", folder))
    return re.compile(r"(?<![\w.-])" + r"(?:/|\\{1,2})".join(names) + r"(?![\w-]|\.\w)")
