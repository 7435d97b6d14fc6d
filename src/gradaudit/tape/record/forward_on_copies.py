"""A call of a Function while it runs, and the same call made again on other inputs."""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from gradaudit.numerics.random_state import RandomState
from gradaudit.numerics.size_classes import size_classes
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
from gradaudit.torch_api.call_settings import CallSettings
from gradaudit.torch_api.interrupts import call_interruptibly


class OperatorAsFunction:
    """A registered operator that applies a C++ Function, which Python cannot call directly."""

    def __init__(self, operator: Any, kwargs: dict[str, Any]) -> None:
        self.__name__ = f"{operator} {kwargs}"
        self.forward = self.backward = operator
        self.apply = partial(operator, **kwargs)


class OperatorOnWrappers:
    """An operator that a tensor subclass implements. ``apply`` takes its arguments flattened."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.__name__ = str(operator)
        self.forward = self.backward = operator
        self._structure = private.tree_map(lambda _: None, (args, kwargs))

    def apply(self, *leaves: Any) -> Any:
        remaining = iter(leaves)
        args, kwargs = private.tree_map(lambda _: next(remaining), self._structure)
        return self.forward(*args, **kwargs)


class PendingFunctionCall:
    """A Function between its start and its return."""

    def __init__(
        self, call: FunctionCall, cls: Any, args: tuple[Any, ...], values: list[Value]
    ) -> None:
        self.function_call, self.cls, self.args, self.values = call, cls, args, values
        self.tensors = [argument for argument in args if isinstance(argument, Tensor)]
        self.random = RandomState(tensor.device for tensor in self.tensors)
        self.settings = CallSettings()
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
        self._cls, self._random, self._settings = pending.cls, pending.random, pending.settings
        self._sources, self._kept = sources, kept

    @property
    def identity(self) -> Hashable:
        return private.identity_of_function(self._cls)

    @property
    def kind(self) -> Hashable:
        """Sizes count only by their class, since those of a batch vary from step to step."""
        arguments = zip(self._args, self._strides, strict=True)
        return self.identity, *starmap(self._kind_of, arguments)

    @property
    def code_and_arguments(self) -> list[object]:
        return [self._cls.forward, *(item for item in self._args if not isinstance(item, Value))]

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        _, outputs = self._apply(dict(zip(self._sources, inputs, strict=True)))
        return [output.detach().clone() for output in outputs]

    @contextmanager
    def originals_moved(self, inputs: list[Tensor]) -> Iterator[None]:
        """A forward may ignore an argument and read the same tensor through a module.

        Enter this before any recording that undoes writes, which would undo this one's undoing.
        """
        given = dict(zip(self._sources, inputs, strict=True))
        with ExitStack() as stack:
            with private.unobserved():
                for value, reference in self._originals:
                    original = reference()
                    if original is not None and _can_be_overwritten(original, value):
                        stack.callback(_put_back, original, original.detach().clone())
                        overwrite(original, given[value])
            yield

    def gradients(self, grad_outputs: list[Tensor | None]) -> list[Tensor | None]:
        """What its backward gives each source, at the recorded inputs."""
        with private.with_gradients():
            arguments, outputs = self._apply({source: source.recorded for source in self._sources})
            sent = [
                (output, gradient.to(output.dtype, copy=True))
                for output, gradient in zip(outputs, grad_outputs, strict=True)
                if gradient is not None and output.requires_grad
            ]
            copies = [(item, copy) for item, copy in arguments if item in self._sources]
            found = torch.autograd.grad(
                [output for output, _ in sent],
                [copy for _, copy in copies],
                [gradient for _, gradient in sent],
                allow_unused=True,
            )
        totals: dict[Value, Tensor] = {}
        for (source, _), gradient in zip(copies, found, strict=True):
            if gradient is not None:
                totals[source] = totals.get(source, 0) + gradient
        return [totals.get(source) for source in self._sources]

    def _apply(self, given: dict[Value, Tensor]) -> tuple[list[tuple[Value, Tensor]], list[Tensor]]:
        """Return the copy that stood for each tensor, and the outputs."""
        widened = next((t.dtype for value, t in given.items() if t.dtype != value.dtype), None)

        def argument(item: Any, stride: tuple[int, ...] | None) -> Any:
            if not isinstance(item, Value):
                return item
            tensor = given.get(item, item.recorded)
            if widened and is_plain(tensor) and tensor.is_floating_point() and item not in given:
                tensor = tensor.to(widened.to_real())
            # A kernel may skip work for an input that needs no gradient.
            return laid_out(tensor, stride).requires_grad_(item in given)

        with private.unobserved():
            arguments = list(map(argument, self._args, self._strides))
        settings = self._settings.without_autocast() if widened else self._settings
        with self._random.revisited(), settings.entered():
            outputs = flat_tensors(call_interruptibly(self._cls.apply, *arguments))
        pairs = zip(self._args, arguments, strict=True)
        copies = [(item, copy) for item, copy in pairs if isinstance(item, Value)]
        return copies, [outputs[n] for n in self._kept]

    def _kind_of(self, item: Any, stride: tuple[int, ...] | None) -> object:
        if isinstance(item, Value):
            is_last_dense = not stride or stride[-1] == 1
            return (
                item.dtype,
                item.device,
                size_classes(item.shape),
                is_last_dense,
                item in self._sources,
            )
        return item if isinstance(item, str | int | float | None) else type(item)


def _can_be_overwritten(tensor: Tensor, value: Value) -> bool:
    is_allocated = tensor.untyped_storage().nbytes() > 0  # FSDP frees what it has gathered
    return is_allocated and not has_overlaps(tensor) and tensor.shape == value.shape


def _put_back(tensor: Tensor, contents: Tensor) -> None:
    with private.unobserved():
        overwrite(tensor, contents)
