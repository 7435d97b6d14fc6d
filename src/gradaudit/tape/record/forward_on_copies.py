"""A call of a Python Function while it runs, and the same call made again on other inputs."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor

from gradaudit.numerics.random_state import RandomState
from gradaudit.numerics.tensors import (
    flat_tensors,
    has_overlaps,
    is_plain,
    laid_out,
    overwrite,
)
from gradaudit.tape.graph import FunctionCall, Value
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.interrupts import call_interruptibly


class PendingFunctionCall:
    """A Python Function between its start and its return."""

    def __init__(
        self, call: FunctionCall, cls: Any, args: tuple[Any, ...], values: list[Value]
    ) -> None:
        self.function_call, self.cls, self.args, self.values = call, cls, args, values
        self.tensors = [argument for argument in args if isinstance(argument, Tensor)]
        self.random = RandomState(tensor.device for tensor in self.tensors)
        self.autocast: Callable[[], AbstractContextManager[object]] = nullcontext
        self.start = 0
        self.outer_switch: Origin | None = None


class ForwardOnCopies:
    """Runs a Function's forward again, on copies, with other values for its inputs."""

    def __init__(self, pending: PendingFunctionCall, sources: list[Value], kept: list[int]) -> None:
        """``sources`` are the inputs that may be replaced, and ``kept`` the outputs to return."""
        values = iter(pending.values)
        self._args = [next(values) if isinstance(a, Tensor) else a for a in pending.args]
        self._strides = [
            a.stride() if isinstance(a, Tensor) and is_plain(a) else None for a in pending.args
        ]
        self._originals = [
            (value, weakref.ref(tensor))
            for tensor, value in zip(pending.tensors, pending.values, strict=True)
            if value in sources and is_plain(tensor)
        ]
        self._cls, self._random, self._autocast = pending.cls, pending.random, pending.autocast
        self._sources, self._kept = sources, kept

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        given = dict(zip(self._sources, inputs, strict=True))
        widened = next((t.dtype for value, t in given.items() if t.dtype != value.dtype), None)

        def argument(item: Any, stride: tuple[int, ...] | None) -> Any:
            if not isinstance(item, Value):
                return item
            tensor = given.get(item, item.recorded)
            if widened and tensor.is_floating_point() and item not in given:
                tensor = tensor.to(widened.to_real())
            # A kernel may skip work for an input that needs no gradient.
            return laid_out(tensor, stride).requires_grad_(item in given)

        with ExitStack() as stack:
            with private.unobserved():
                arguments = list(map(argument, self._args, self._strides))
                self._move_originals(given, stack)
            stack.enter_context(self._random.revisited())
            stack.enter_context(nullcontext() if widened else self._autocast())
            outputs = flat_tensors(call_interruptibly(self._cls.apply, *arguments))
            return [outputs[n].detach().clone() for n in self._kept]

    def _move_originals(self, given: dict[Value, Tensor], stack: ExitStack) -> None:
        """A forward may ignore an argument and read the same tensor through a module."""
        for value, reference in self._originals:
            original = reference()
            if original is not None and _can_be_overwritten(original, value):
                stack.callback(_put_back, original, original.detach().clone())
                overwrite(original, given[value])


def _can_be_overwritten(tensor: Tensor, value: Value) -> bool:
    is_allocated = tensor.untyped_storage().nbytes() > 0  # FSDP frees what it has gathered
    return is_allocated and not has_overlaps(tensor) and tensor.shape == value.shape


def _put_back(tensor: Tensor, contents: Tensor) -> None:
    with private.unobserved():
        overwrite(tensor, contents)
