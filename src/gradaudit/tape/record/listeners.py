"""The two torch modes through which a recording sees the forward pass."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradaudit.numerics.random_state import RandomState
from gradaudit.numerics.tensors import flat_tensors, held_tensors
from gradaudit.report.failures import is_out_of_memory
from gradaudit.tape.operators import traits_of
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.builder import TapeBuilder
from gradaudit.tape.record.follower import Follower
from gradaudit.torch_api import private
from gradaudit.torch_api.call_settings import CallSettings
from gradaudit.torch_api.interrupts import call_interruptibly

T = TypeVar("T")
_EXPOSE_MEMORY = {Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__}
_READ_NUMBER = torch.ops.aten._local_scalar_dense.default
_COPY_NUMBERS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_DIFFERENTIATE = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_NOTED = {
    private.set_grad_enabled,
    Tensor.register_hook,
    Tensor.tolist,
    *_EXPOSE_MEMORY,
    *_COPY_NUMBERS,
    *_DIFFERENTIATE,
}


class Owner(Protocol):
    """What the listeners need from the recording that they serve."""

    builder: TapeBuilder
    follower: Follower | None
    listening: bool
    must_be_undone: bool
    writes_only: bool
    tampered_line: tuple[str, int] | None

    def raise_if_failed(self) -> None: ...

    def make_way(self, is_last_resort: bool) -> None: ...

    def admits(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool: ...

    def safely(self, action: Callable[..., T], *args: Any) -> T | None: ...

    def safely_unobserved(self, action: Callable[..., T], *args: Any) -> T | None: ...

    def as_read(self, tensor: Tensor) -> Tensor: ...


class OperatorListener(private.TorchDispatchMode):
    """Sees every operator, beneath autograd and autocast."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing compiles while we record, so spare each operator that guard

    def __init__(self, recording: Owner) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording = recording

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self._recording, kwargs or {}
        if types and recording.safely_unobserved(self._has_constant_wrappers, args, kwargs):
            return self._run_inside_wrappers(func, types, args, kwargs)
        with private.no_function_modes():
            if not recording.admits(func, args, kwargs):
                ready = recording.follower and recording.follower.ready_result(args)
                return self._run(func, args, kwargs) if ready is None else ready
            call = recording.safely(recording.builder.before, func, args, kwargs)
            if call is None and recording.must_be_undone:
                recording.raise_if_failed()
            if func is _READ_NUMBER:
                args = (recording.as_read(args[0]),)
            result = self._run(func, args, kwargs)
            if call is not None:
                recording.safely(recording.builder.after, call, result)
        return result

    def _has_constant_wrappers(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether there are wrappers among the operands, and the tape follows none as a whole."""
        storage_of = self._recording.builder.aliasing.storage
        wrappers = list(filter(held_tensors, flat_tensors([args, list(kwargs.values())])))
        return bool(wrappers) and not any(
            wrapper.requires_grad or any(v.depends_on_weights for v in storage_of(wrapper).values)
            for wrapper in wrappers
        )

    def _run_inside_wrappers(
        self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Record what the wrappers do with the tensors that they hold, in place of the operator.

        If autograd tracks the operator, it becomes a Function on the tape: its backward knows
        nothing of that work, and is held against it.
        """
        recording, pending, result = self._recording, None, None
        with private.no_function_modes():
            grad_enabled = torch.is_grad_enabled()
            operands = flat_tensors([args, list(kwargs.values())])
            is_tracked = grad_enabled and any(tensor.requires_grad for tensor in operands)
            if is_tracked and recording.admits(func, args, kwargs) and not recording.writes_only:
                begin = recording.builder.function_calls.open_on_wrappers
                pending = recording.safely_unobserved(begin, func, args, kwargs)
            torch.set_grad_enabled(grad_enabled and not is_tracked)  # as in a Function's forward
        try:
            # torch has taken both of our modes off their stacks for this call.
            with private.function_modes_only(), CallListener(recording), self:
                result = call_interruptibly(_ask_subclasses, func, types, args, kwargs)
        finally:
            with private.no_function_modes():
                torch.set_grad_enabled(grad_enabled)
            if pending is not None:
                recording.builder.function_calls.close_later(pending, result)
        return result

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits = traits_of(func)
        random = _random_state(args, kwargs) if traits.seeded and traits.can_be_repeated else None
        for is_last_resort in (False, True):
            try:
                return call_interruptibly(traits.binding or func, *args, **kwargs)
            except Exception as error:
                if not is_out_of_memory(error) or not traits.can_be_repeated:
                    raise
            self._recording.make_way(is_last_resort)
            if random is not None:
                random.restore()
        return call_interruptibly(func, *args, **kwargs)


def _random_state(args: tuple[Any, ...], kwargs: dict[str, Any]) -> RandomState:
    """Return the state of each generator that an operator with these arguments may draw from."""
    given = [*args, *kwargs.values()]
    devices = [tensor.device for tensor in flat_tensors(given)] + [kwargs.get("device")]
    return RandomState(filter(None, devices), [g for g in given if isinstance(g, torch.Generator)])


def _ask_subclasses(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Do as the dispatcher does. Through that, the subclass would run with our modes off."""
    for kind in types:
        if (result := kind.__torch_dispatch__(func, types, args, kwargs)) is not NotImplemented:
            return result
    return NotImplemented


class CallListener(TorchFunctionMode):
    """Sees the calls that reach no operator: hooks, grad switches and ways out of torch."""

    def __init__(self, recording: Owner) -> None:
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording = self._recording
        is_operator = private.is_registered_operator(func)
        if not recording.listening or not (is_operator or func in _NOTED):
            return func(*args, **kwargs) if kwargs else func(*args)
        builder = recording.builder
        if func is private.set_grad_enabled:
            builder.switches.note(args[0])
        elif func is Tensor.register_hook:
            recording.safely_unobserved(self._note_hook, args[0])
        elif func is Tensor.tolist or func in _EXPOSE_MEMORY:
            recording.safely_unobserved(builder.escape, args[0], func is not Tensor.tolist)
            if recording.tampered_line is not None and func is not Tensor.data_ptr:
                with private.unobserved():
                    args = (recording.as_read(args[0]), *args[1:])
        elif func in _COPY_NUMBERS:
            for item in private.tree_leaves([a for a in args if isinstance(a, list | tuple)]):
                if isinstance(item, Tensor):
                    recording.safely_unobserved(builder.escape, item, False)
        elif func in _DIFFERENTIATE:
            builder.has_inner_backward = True
        elif is_operator and torch.is_grad_enabled():
            return self._call_operator(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _call_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording, calls = self._recording, self._recording.builder.function_calls
        if str(operator).startswith("aten."):
            return operator(*args, **kwargs)
        pending = recording.safely_unobserved(calls.open_operator, operator, args, kwargs)
        result = operator(*args, **kwargs)
        if pending is not None:
            pending.settings = CallSettings.now()
            recording.safely_unobserved(calls.close_operator, pending, result)
        return result

    def _note_hook(self, tensor: Tensor) -> None:
        self._recording.builder.read(tensor, contents=False).hook = Origin.here()
