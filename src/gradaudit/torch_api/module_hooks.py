"""Global module hooks that are quick to put on and take off, since a watch does so on each step."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import BackwardHook, RemovableHandle

_TABLES: Any = torch_module


class ModuleHooks:
    """``before(module, args)`` and ``after(module, args, result)``, for every module.

    ``after`` is also called if the forward raises an ``Exception``, with None for its result.
    """

    def __init__(self, before: Callable[..., None], after: Callable[..., None]) -> None:
        self._key = RemovableHandle(_TABLES._global_forward_hooks).id  # which no other hook has
        self._entries = (
            (_TABLES._global_forward_pre_hooks, before),
            (_TABLES._global_forward_hooks, after),
            (_TABLES._global_forward_hooks_always_called, True),
        )

    def put_on(self) -> None:
        for table, entry in self._entries:
            table[self._key] = entry

    def take_off(self) -> None:
        for table, _ in self._entries:
            table.pop(self._key, None)


def keyword_arguments(depth: int) -> dict[str, Any]:
    """Return those of the module call whose pre-hook runs ``depth`` frames above the caller.

    torch gives a global pre-hook only the positional ones.
    """
    return dict(sys._getframe(depth + 2).f_locals.get("kwargs") or {})


def frame_of_module_call(depth: int) -> FrameType | None:
    """Return the frame of the call whose hook runs ``depth`` frames above the caller."""
    frame = sys._getframe(depth + 2)
    return frame if frame.f_code.co_name == "_call_impl" else frame.f_back


def has_parameters(module: nn.Module) -> bool:
    """Like ``any(module.parameters())``, without its three generators."""
    return bool(module._parameters) or any(
        child is not None and has_parameters(child) for child in module._modules.values()
    )


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def backward_hooks_behind(node_hook: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Return a module's full backward hooks, if this is the hook by which torch calls them."""
    if getattr(node_hook, "__module__", None) != BackwardHook.__module__:
        return []
    held = (cell.cell_contents for cell in getattr(node_hook, "__closure__", None) or ())
    owners = (each for each in held if isinstance(each, BackwardHook))
    return [hook for owner in owners for hook in (*owner.user_pre_hooks, *owner.user_hooks)]
