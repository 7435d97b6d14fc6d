"""Notices the user's hooks on tensors and nodes, and whether each changes a gradient as it runs.

Autograd's graph does not show them. Each registration makes a handle for a table of hooks, and
the hooks in those tables are wrapped for the length of one backward.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Container, Hashable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.live.own_work import OwnWork
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.readings import reads_are_free
from gradaudit.numerics.tensors import flat_tensors, same_bits
from gradaudit.torch_api import module_hooks, private
from gradaudit.torch_api.patches import Patch

_AFTER_ACCUMULATION = "register_post_accumulate_grad_hook"
_REGISTERING = ("register_hook", "_register_hook", _AFTER_ACCUMULATION)
_OUR_PACKAGE = __name__.partition(".")[0]
# Their hooks move tensors or keep books. Any other of torch's, as ``torch.sign``, is the user's.
_PLUMBING = ("torch.distributed.", "torch.autograd.", "torch.nn.parallel.", f"{_OUR_PACKAGE}.")


class HookRun(NamedTuple):
    code: object
    changes_gradient: bool


class GradientHooks:
    def __init__(self, work: OwnWork) -> None:
        self._work = work
        self._tables: weakref.WeakValueDictionary[tuple[int, bool], Any]
        self._tables = weakref.WeakValueDictionary()  # by id, and whether they get the parameter

    def patches(self) -> dict[Patch, Any]:
        return {Patch.NEW_HOOK_HANDLE: self._around_handle}

    def observe(self, stack: ExitStack, runs: set[HookRun], known: Container[Hashable]) -> None:
        """Add each hook that runs to ``runs``, but for those that are known to change gradients."""
        for (_, gets_parameter), table in list(self._tables.items()):
            for key, hook in list(table.items()):
                code = _code_of(hook)
                if code is not None and HookRun(code, changes_gradient=True) not in known:
                    table[key] = partial(self._run, hook, code, gets_parameter, runs)
                    stack.callback(_put_back, table, key, hook)

    def _around_handle(self, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def __init__(handle: Any, hooks_dict: Any, **options: Any) -> None:
            original(handle, hooks_dict, **options)
            if not torch.compiler.is_compiling() and not self._work.is_running:
                caller = sys._getframe(1)
                while caller.f_back is not None and caller.f_globals is globals():
                    caller = caller.f_back  # another watch's
                if caller.f_code.co_name in _REGISTERING:
                    key = id(hooks_dict), caller.f_code.co_name == _AFTER_ACCUMULATION
                    self._tables[key] = hooks_dict

        return __init__

    def _run(
        self,
        hook: Callable[..., Any],
        code: object,
        gets_parameter: bool,
        runs: set[HookRun],
        *args: Any,
    ) -> Any:
        before = self._work.check(_as_they_are, args[0], gets_parameter) or []
        result = hook(*args)
        after = args[0] if result is None else result
        has_changed = self._work.check(_have_changed, before, after, gets_parameter)
        runs.add(HookRun(code, has_changed is not False))
        return result


def saving_hook() -> HookRun | None:
    """Return the hook on the tensors that autograd saves from now on, if there is one.

    Whether it gives back what it was given shows only in an audit.
    """
    hook = private.pack_hook()
    code = None if hook is None else _code_of(hook)
    return None if code is None else HookRun(code, changes_gradient=True)


def _code_of(hook: Any) -> object:
    """Return what is the same for a hook that is made anew on each step; None for plumbing."""
    function = inspect.unwrap(getattr(hook, "func", hook))
    if f"{getattr(function, '__module__', '')}.".startswith(_PLUMBING):
        return None
    own = getattr(function, "__code__", None) or getattr(function, "__qualname__", type(function))
    return own, *map(_code_of, module_hooks.backward_hooks_behind(function))


def _put_back(table: dict[int, Any], key: int, hook: Any) -> None:
    if key in table:  # a hook may remove itself
        table[key] = hook


class _Gradient(NamedTuple):
    """One that a hook is given, as it is before the hook runs."""

    tensor: Tensor
    write_count: tuple[int, int]
    # Only they show a write through ``.data``. On a device, to compare them would take a wait.
    prints: Fingerprints | None

    def is_still(self, now: Tensor) -> bool:
        if private.write_count(self.tensor) != self.write_count:
            return False
        if self.prints is not None and not self.prints.equals(Fingerprints([(0, self.tensor)])):
            return False
        return now is self.tensor or same_bits(self.tensor, now)


def _gradients_in(given: Any, is_parameter: bool) -> list[Tensor]:
    return flat_tensors(given.grad if is_parameter else given)


def _as_they_are(given: Any, is_parameter: bool) -> list[_Gradient]:
    return [
        _Gradient(g, private.write_count(g), Fingerprints([(0, g)]) if reads_are_free(g) else None)
        for g in _gradients_in(given, is_parameter)
    ]


def _have_changed(before: list[_Gradient], after: Any, is_parameter: bool) -> bool:
    now = _gradients_in(after, is_parameter)
    return len(now) != len(before) or not all(map(_Gradient.is_still, before, now))
