"""The function and the module that hold a line, by the names that accept entries use."""

import warnings
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import NamedTuple

SCRIPT_MODULES = ("__main__", "__mp_main__")  # the second is a spawned process's name for it
# Python 3.12 gives most comprehensions no frame, and an entry must hold on every Python.
NOT_FUNCTIONS = {"<locals>", "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}


class Statement(NamedTuple):
    """The line that a function was running."""

    code: CodeType
    line: int
    caller: str  # the module that called the function
    inside: int | None = None  # if the line opens a block, the line in it that had the effect


class Scope(NamedTuple):
    module: str
    function: str
    file: str
    statement: Statement | None = None  # only for the function that is blamed, not its callers

    @property
    def is_script(self) -> bool:
        return self.module in SCRIPT_MODULES


def function_name(code: CodeType) -> str:
    """With the classes and functions around it, as in ``Quantizer.forward``."""
    parts = [part for part in code.co_qualname.split(".") if part not in NOT_FUNCTIONS]
    return ".".join(parts) or "<module>"


def import_name(file: Path) -> str:
    """The name of a file's module, going by the packages that it lies in."""
    parts = [] if file.stem == "__init__" else [file.stem]
    for folder in file.parents:
        if not (folder / "__init__.py").is_file():
            break
        parts.insert(0, folder.name)
    return ".".join(parts)


def functions_in(file: Path) -> list[CodeType]:
    """All the code of a file, outer before inner, without running it. Empty if unreadable."""
    try:
        return _compiled(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []


def full_names(name: str, file: Path) -> list[str]:
    """The functions of a file that are called ``name``, in whichever class or function."""
    names = dict.fromkeys(map(function_name, functions_in(file)))
    return [full for full in names if f".{full}".endswith(f".{name}")]


@lru_cache
def _compiled(source: bytes) -> list[CodeType]:
    with warnings.catch_warnings(action="ignore"):
        return list(_with_inner_code(compile(source, "", "exec", dont_inherit=True)))


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)
