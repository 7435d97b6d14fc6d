"""The names by which the user's own code knows its models and tensors."""

import inspect
import sys
from collections.abc import Iterator
from itertools import chain, islice
from types import FrameType
from typing import Any

from torch import Tensor, nn

from gradaudit.torch_api.device_threads import call_stack

_ENTRIES_SEARCHED = 16  # of a list or a dictionary, for a model's name

_NOT_THE_USERS = ("torch.", "_pytest.", "pluggy.", "unittest.", __name__.partition(".")[0] + ".")
# The frame, our variable and getrefcount's argument.
_REFERENCES_TO_A_PRIVATE_SNAPSHOT = 3


def models_and_tensors() -> list[tuple[str, nn.Module | Tensor]]:
    """Find them in the variables of the calling frames, outermost first, where names say most."""
    frames = [
        frame
        for frame in call_stack()
        if not frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS)
    ]
    scopes = [_variables(frame) for frame in reversed(frames)]
    variables = chain(*(scope.items() for scope in scopes), *map(_contents, scopes))
    # By type(), since isinstance would wake lazy proxies.
    return [(name, item) for name, item in variables if issubclass(type(item), nn.Module | Tensor)]


def _variables(frame: FrameType) -> dict[str, Any]:
    """Read a frame's variables, and leave no snapshot of them behind.

    Before Python 3.13 one would stay in the frame, and keep the user's old models alive.
    """
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= _REFERENCES_TO_A_PRIVATE_SNAPSHOT:
        is_function = bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        if is_function and frame.f_trace is None:
            snapshot.clear()
    return variables


def _contents(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, item in variables.items():
        if name == "self":
            yield from getattr(item, "__dict__", {}).items()
        elif type(item) in (list, tuple, dict):
            entries = item.items() if type(item) is dict else enumerate(item)
            for key, entry in islice(entries, _ENTRIES_SEARCHED):
                if isinstance(key, str | int):
                    yield f"{name}.{key}", entry
