"""Intercepts each call of ``backward`` and of compiled code, however it is written."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradaudit.auditing import running_watches
from gradaudit.live.own_work import OwnWork
from gradaudit.live.recorder import Recorder
from gradaudit.torch_api import training_hooks
from gradaudit.torch_api.patches import Patch, applied

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

uncompiled: Wrap = torch.compiler.disable
"""Keeps a hook of ours out of the user's compiled graphs."""

_attached: list["BackwardHook"] = []


class BackwardCall(NamedTuple):
    roots: Sequence[Tensor]
    seeds: Sequence[Tensor | None]
    inputs: Sequence[object] | None  # if given, the rest of the graph does not run
    retained: bool


class BackwardHook(ABC):
    """Passes the user's backward calls to a subclass, and pauses recording for compiled code."""

    def __init__(self, work: OwnWork, recorder: Recorder) -> None:
        self._work, self._recorder = work, recorder

    def attach(self, stack: ExitStack) -> None:
        """Install the patches until the stack is closed."""
        stack.enter_context(applied(self._patches()))
        running_watches.suspenders.append(self._suspended)
        stack.callback(running_watches.suspenders.remove, self._suspended)
        stack.callback(self._set_attached, False)
        self._set_attached(True)

    @abstractmethod
    def _backward(self, call: BackwardCall, run: Callable[[], None]) -> None:
        """Observe a backward of the user's. ``run`` runs it."""

    @abstractmethod
    def _missed_backward(self, call: BackwardCall, run: Callable[[], None]) -> None:
        """Run a backward that cannot be observed, or that is not the user's."""

    @abstractmethod
    def _pause(self) -> None:
        """Stop recording, for an audit or an export that the user's code asks for itself."""

    @abstractmethod
    def _resume(self) -> None: ...

    def _inner_backward(self, call: BackwardCall) -> None:  # noqa: B027
        """Observe a backward inside the user's, as that of a reentrant checkpoint."""

    def _others_changed(self) -> None:  # noqa: B027
        """React to another hook that has been attached or detached."""

    def _enter_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._recorder.enter_compiled(function, args, kwargs)

    def _leave_compiled(self, result: Any) -> None:
        self._recorder.leave_compiled(result)

    def _take_modes_off(self) -> None:
        if self._recorder.recording is not None:
            self._recorder.stop()

    def _is_active(self) -> bool:
        return self._work.is_users_turn()

    def _is_alone(self) -> bool:
        """Two hooks would take each other's work for the user's."""
        return _attached == [self]

    def _patches(self) -> dict[Patch, Any]:
        return {
            Patch.TENSOR_BACKWARD: self._around_method,
            Patch.AUTOGRAD_BACKWARD: self._around_function,
            Patch.GLOBAL_HOOK_WARNING: None,
            Patch.EXPORT: lambda export: self._suspended()(export),
            **training_hooks.compiled_call_patches(
                self._between_backward_calls(self._enter_compiled),
                self._between_backward_calls(self._leave_compiled),
            ),
        }

    def _between_backward_calls(self, action: Callable[..., None]) -> Callable[..., None]:
        def hook(*args: Any) -> None:
            if not self._work.in_users_backward and self._is_active():
                action(*args)

        return hook

    def _set_attached(self, is_attached: bool) -> None:
        self._work.is_attached = is_attached
        _attached.append(self) if is_attached else _attached.remove(self)
        for other in list(_attached):
            if other is not self:
                other._others_changed()

    @contextmanager
    def _suspended(self) -> Iterator[None]:
        if not self._work.is_users_turn():
            yield
            return
        self._pause()
        self._work.is_running = True
        try:
            yield
        finally:
            self._work.is_running = False
            self._resume()

    def _around_method(self, original: Callable[..., None]) -> Callable[..., None]:
        """Stop recording before ``Tensor.backward``.

        torch routes that through our function mode, and the mode could then not be taken off.
        """
        take_modes_off = self._between_backward_calls(self._take_modes_off)

        @wraps(original)
        def backward(*args: Any, **kwargs: Any) -> None:
            take_modes_off()
            original(*args, **kwargs)

        return uncompiled(backward)

    def _around_function(self, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def backward(
            tensors: Any,
            grad_tensors: Any = None,
            retain_graph: bool | None = None,
            create_graph: bool = False,
            grad_variables: Any = None,
            inputs: Any = None,
        ) -> None:
            tensors, grad_tensors, inputs = (
                tuple(given) if isinstance(given, Iterator) else given  # it can be read only once
                for given in (tensors, grad_tensors, inputs)
            )
            roots = _as_list(tensors)
            seeds = grad_variables if grad_tensors is None else grad_tensors
            call = BackwardCall(
                roots,
                [None] * len(roots) if seeds is None else _as_list(seeds),
                None if inputs is None else _as_list(inputs),
                retained=bool(retain_graph or create_graph),
            )
            arguments = tensors, grad_tensors, retain_graph, create_graph, grad_variables, inputs
            run, work = partial(original, *arguments), self._work
            if work.in_users_backward and work.is_users_thread():
                self._inner_backward(call)
                run()
            elif self._is_active() and all(isinstance(root, Tensor) for root in roots):
                self._backward(call, run)
            else:
                self._missed_backward(call, run)

        return uncompiled(backward)


def after_each_call(hook: Callable[[Any, Any], None]) -> Wrap:
    """Return a patch for a method, which then tells ``hook`` of its object and its result."""
    hook = uncompiled(hook)

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(owner, *args, **kwargs)
            if not torch.compiler.is_compiling():
                hook(owner, result)
            return result

        return method

    return wrap


def _as_list(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return list(given.values())
    return [given] if isinstance(given, Tensor | GradientEdge) else list(given)
