"""Connects a ``Loop`` to torch, and disconnects it again."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.auditing import running_watches
from gradaudit.report import intent
from gradaudit.torch_api import private, training_hooks
from gradaudit.torch_api.function_hooks import require_functions_are_heard
from gradaudit.torch_api.interrupts import interrupts_deferred
from gradaudit.torch_api.patches import Patch, applied, stock_step
from gradaudit.watching.loop import Loop

# Our hooks must stay out of the user's compiled graphs.
_uncompiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


class Attachment(ExitStack):
    """``deliver`` runs at points where an exception may reach the user's loop."""

    def __init__(self, loop: Loop, deliver: Callable[[], None]) -> None:
        super().__init__()
        self._loop, self._deliver = loop, deliver
        self._thread = threading.get_ident()
        self._hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._depth = 0  # a subclass that calls super().step() fires the hooks twice
        self._in_closure = self._in_backward = self._closed = False
        require_functions_are_heard()
        self.enter_context(applied(self._patches()))  # nothing after this can fail
        border = self._if_heard(lambda _, entering: loop.intent_border(entering))
        running_watches.suspenders.append(loop.suspended)
        self.callback(running_watches.suspenders.remove, loop.suspended)
        intent.listeners.append(border)
        self.callback(intent.stop_listening, border)
        self.callback(setattr, self, "_closed", True)

    def __exit__(self, *exception: Any) -> bool:
        with interrupts_deferred():
            return bool(super().__exit__(*exception))

    def _patches(self) -> dict[Patch, Any]:
        loop = self._loop
        return {
            Patch.TENSOR_BACKWARD: self._around_method,
            Patch.AUTOGRAD_BACKWARD: self._around_backward,
            Patch.OPTIMIZER_INIT: self._around_construction,
            Patch.BEFORE_ANY_STEP: _uncompiled(self._step_begins),
            Patch.AFTER_ANY_STEP: _uncompiled(self._step_ends),
            Patch.GLOBAL_HOOK_WARNING: None,
            **training_hooks.norm_clipping_patch(_uncompiled(self._if_heard(loop.clipping))),
            **training_hooks.compiled_call_patches(
                self._if_heard(loop.enter_compiled), self._if_heard(loop.leave_compiled)
            ),
        }

    @property
    def _heard(self) -> bool:
        return not self._closed and not self._loop.busy and threading.get_ident() == self._thread

    def _if_heard(self, action: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: action(*args) if self._heard else None

    def _around_method(self, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def backward(*args: Any, **kwargs: Any) -> None:
            # Before torch routes the call through our function mode, which would pin it there.
            if self._heard and not private.in_backward():
                self._loop.stop_listening()
            original(*args, **kwargs)

        return _uncompiled(backward)

    def _around_backward(self, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
            run = partial(original, tensors, grad_tensors, *args, **kwargs)
            roots = _listed(tensors)
            if (
                not self._heard
                or self._in_backward
                or not all(isinstance(r, Tensor) for r in roots)
            ):
                return run()
            seeds = [None] * len(roots) if grad_tensors is None else _listed(grad_tensors)
            self._depth = self._depth if self._in_closure else 0  # in case a step raised
            self._in_backward = True
            try:
                retained = any(args[:2]) or kwargs.get("retain_graph") or kwargs.get("create_graph")
                self._loop.backward(roots, seeds, run, kwargs.get("inputs"), bool(retained))
            finally:
                self._in_backward = False
            return self._deliver()

        return _uncompiled(backward)

    def _around_construction(self, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def construct(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if self._heard:
                self._loop.meet(optimizer)

        return construct

    def _step_begins(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._heard:
            return
        self._depth += 1
        if optimizer not in self._hooked:
            with self._loop.guarded():
                self._hooked.add(optimizer)
                self._loop.inventory.meet(optimizer)
                hooks = _uncompiled(self._before_update), _uncompiled(self._after_update)
                for handle in training_hooks.innermost_step_hooks(optimizer, *hooks):
                    self.enter_context(handle)
                self._hear_stock_step(optimizer)

    def _hear_stock_step(self, optimizer: Optimizer) -> None:
        stepping = [kind for kind in type(optimizer).__mro__[:-2] if "step" in vars(kind)]
        stock = next((k for k in stepping if k.__module__.startswith("torch.optim.")), None)
        if stock is None:
            self._loop.log.note(f"the update rule of {type(optimizer).__name__} was trusted")
        elif stock is not stepping[0]:
            self.enter_context(applied({stock_step(stock): partial(self._around_step, optimizer)}))

    def _around_step(self, subject: Optimizer, original: Callable[..., Any]) -> Callable[..., Any]:
        hear, watched = _uncompiled(self._if_heard(self._loop.stock_step)), weakref.ref(subject)

        @wraps(original)
        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if optimizer is not watched():
                return original(optimizer, *args, **kwargs)
            hear(optimizer, True)
            result = original(optimizer, *args, **kwargs)
            hear(optimizer, False)
            return result

        return step

    def _is_outermost(self, optimizer: Optimizer) -> bool:
        return self._heard and self._depth == 1 and self._loop.inventory.watches(optimizer)

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._is_outermost(optimizer):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._loop.before_update(optimizer)
            return self._deliver()
        calls = 0

        def observed_closure() -> Any:
            """Lightning runs its whole step in here. L-BFGS moves weights between the calls."""
            nonlocal calls
            calls, self._in_closure = calls + 1, True
            try:
                result = closure()
            finally:
                self._in_closure = False
            if calls == 1:
                self._loop.before_update(optimizer)
                self._deliver()
            self._loop.discard_recording()
            return result

        if len(args) > 1:
            return (args[0], observed_closure, *args[2:]), kwargs
        kwargs["closure"] = observed_closure
        return args, kwargs

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_outermost(optimizer):
            self._loop.after_update(optimizer)

    def _step_ends(self, optimizer: Optimizer, *_: Any) -> None:
        if self._heard:
            self._depth = max(self._depth - 1, 0)
            if self._depth == 0 and not self._in_backward:
                self._loop.listen()
                self._deliver()


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
