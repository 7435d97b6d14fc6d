"""Intercepts each call of a custom autograd Function, even through an ``apply`` bound earlier."""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionMeta, _SingleLevelFunction

from gradaudit.torch_api.interrupts import call_interruptibly
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.torch_api.self_check import UnsupportedTorchError

Views = list[tuple[Tensor, Tensor]]


class FunctionListener(Protocol):
    def function_begins(self, cls: Any, args: tuple[Any, ...], grad_enabled: bool) -> Any:
        """Return a token for the call, or None to ignore it."""

    def views_from_now(self) -> Views:
        """A list that gains each view made until the call ends, after its source."""

    def function_ends(self, token: Any, result: Any, returned: bool) -> None: ...


def intercepted_functions(listener: FunctionListener) -> AbstractContextManager[None]:
    require_function_hook_works()
    return _patched_for(listener)


def _patched_for(listener: FunctionListener) -> AbstractContextManager[None]:
    in_python = isinstance(vars(Function).get("apply"), classmethod)  # until torch 2.13
    return _beneath_apply(listener) if in_python else _within_apply(listener)


@cache
def require_function_hook_works() -> None:
    """Raise if the patch applies and yet sees no call: every custom backward would then pass."""
    seen = []

    class Listener:
        def function_begins(self, cls: Any, args: tuple[Any, ...], grad_enabled: bool) -> Any:
            return cls

        def views_from_now(self) -> Views:
            return []

        def function_ends(self, token: Any, result: Any, returned: bool) -> None:
            seen.append(token)

    class Probe(Function):
        @staticmethod
        def forward(ctx: Any) -> None:
            return None

    with _patched_for(Listener()):
        Probe.apply()  # type: ignore[no-untyped-call]
    if seen != [Probe]:
        raise UnsupportedTorchError("calls of a custom autograd Function cannot be observed")


def _beneath_apply(listener: FunctionListener) -> AbstractContextManager[None]:
    base: Any = _SingleLevelFunction
    previous = vars(base).get("apply")

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        beneath = previous.__get__(None, cls) if previous else super(base, cls).apply
        token = listener.function_begins(cls, args, torch.is_grad_enabled())
        if token is None:
            return beneath(*args, **kwargs)
        result, returned = None, False
        try:
            result, returned = call_interruptibly(beneath, *args, **kwargs), True
        finally:
            listener.function_ends(token, result, returned)
        return result

    return applied({Patch.FUNCTION_APPLY: lambda _: classmethod(apply)})


def _within_apply(listener: FunctionListener) -> AbstractContextManager[None]:
    """An ``apply`` in C++ cannot be replaced. But it looks up the context's class, holds that until
    it returns, and looks up ``forward`` in between.
    """
    beneath: Any = FunctionMeta.__getattribute__
    this_thread = threading.local()  # DataParallel's replicas call Functions at the same time

    def look_up(cls: Any, name: str) -> Any:
        found = beneath(cls, name)
        if name == "forward":
            starting: _CppApply | None = getattr(this_thread, "starting", None)
            if starting is not None and starting.cls is cls:
                this_thread.starting = None
                return starting.observed(found)
        if name != "_backward_cls":
            return found
        call = _CppApply(listener, cls)

        def make_context() -> Any:
            call.context, call.grad_enabled = found(), torch.is_grad_enabled()
            this_thread.starting = call
            return call.context

        weakref.finalize(make_context, call.end)
        return make_context

    return applied({Patch.FUNCTION_LOOKUP: lambda _: look_up})


class _CppApply:
    def __init__(self, listener: FunctionListener, cls: Any) -> None:
        self._listener, self.cls = listener, cls
        self.context: Any = None
        self.grad_enabled = True
        self._token: Any = None
        self._outputs: tuple[Any, ...] | None = None
        self._views: Views = []

    def observed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            inputs = args[1:] if args and args[0] is self.context else args
            self._token = self._listener.function_begins(self.cls, inputs, self.grad_enabled)
            result = call_interruptibly(forward, *args, **kwargs)
            if self._token is not None:
                self._outputs = result if isinstance(result, tuple) else (result,)
                self._views = self._listener.views_from_now()
            return result

        return run

    def end(self) -> None:
        if self._token is not None:
            with torch._C.DisableTorchFunction():
                result = [self._handed_back(*pair) for pair in enumerate(self._outputs or ())]
            self._listener.function_ends(self._token, result, self._outputs is not None)

    def _handed_back(self, position: int, output: Any) -> Any:
        """In place of an input that forward returned as it was, autograd hands back a view."""
        if not isinstance(output, Tensor):
            return output
        candidates = [output, *(view for source, view in self._views if source is output)]
        own = (t for t in candidates if t.grad_fn is self.context and t.output_nr == position)
        return next(own, candidates[-1] if output.requires_grad else output)
