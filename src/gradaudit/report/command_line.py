"""What a report may say of a command: the program, the script and the names of options.

Any value may be a secret, whatever its option is called, so none is kept.
"""

import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder

HIDDEN = "***"
_SCRIPT_SUFFIXES = (".py", ".pyc", ".pyz", ".sh", ".bash", ".zsh")
# One dash names one letter: the rest of -pSECRET is its value.
_OPTION = re.compile(r"--[A-Za-z][\w.-]*(?:=|\Z)|--\Z|-[A-Za-z]=?", re.ASCII)
# As Hydra's model.lr=0.1. A word that only ends in "=" may be a key in base64.
_ASSIGNMENT = re.compile(r"[+~]*[A-Za-z_][\w.]*=(?=[^=])", re.ASCII)


def without_values(command: Sequence[str]) -> list[str]:
    """Replace each value by ``***``."""
    script = _position_of_script(command)
    shown, takes_values = [], False
    for position, word in enumerate(command):
        name = _OPTION.match(word) or (None if takes_values else _ASSIGNMENT.match(word))
        if position in (0, script):
            shown.append(word)
            takes_values = False
        elif name is None:
            shown.append(HIDDEN)
        else:
            takes_values = name[0] == word
            shown.append(word if takes_values else name[0] + HIDDEN)
    return shown


def without_attached_values(word: str) -> str:
    """Shorten a word that was taken for a program, as ``TOKEN=x`` or a whole quoted command."""
    return re.sub(r"(?s)(=|\s+(?=-)).+", rf"\1{HIDDEN}", word)


def _position_of_script(command: Sequence[str]) -> int | None:
    """Find the first word that names an existing script, or after -m an existing module."""
    for position, word in enumerate(command):
        if position and command[position - 1] == "-m" and (position == 1 or _is_module(word)):
            return position
        if word.endswith(_SCRIPT_SUFFIXES) and os.path.isfile(word):  # noqa: PTH113 (any length)
            return position
    return None


def _is_module(name: str) -> bool:
    parts = name.split(".")
    return all(map(str.isidentifier, parts)) and bool(
        PathFinder.find_spec(parts[0], ["", *sys.path])
    )
