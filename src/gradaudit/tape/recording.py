"""Listens to a forward pass through torch's modes, then to its backward through hooks."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from gradaudit.findings import intent
from gradaudit.tape import internals
from gradaudit.tape.graph import Block, Kind, Tape, Value
from gradaudit.tape.origin import Origin
from gradaudit.tape.recorder import NameOf, Recorder
from gradaudit.tape.tensors import dense

T = TypeVar("T")

_EXPOSE_MEMORY = {Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__}
_READ_NUMBER = torch.ops.aten._local_scalar_dense.default
_COPY_NUMBERS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}


class Recording:
    """One forward and backward pass, observed without changing either.

    A failure of the recorder never reaches the observed code. It ends the recording and is kept
    in ``failure``.
    """

    def __init__(self, name_of: NameOf, snapshots: bool = True, limit: int | None = None) -> None:
        self.recorder = Recorder(name_of, snapshots, limit)
        self.failure: Exception | None = None
        self.listening = False
        self.tampered_line: tuple[str, int] | None = None  # reads on it get other numbers
        self._thread = threading.get_ident()
        self._running_block: Block | None = None

    @property
    def tape(self) -> Tape:
        return self.recorder.tape

    def safely(self, action: Callable[..., T], *args: Any) -> T | None:
        if self.failure is not None:
            return None
        try:
            return action(*args)
        except Exception as error:
            self.failure = error
            return None

    def aside(self, action: Callable[..., T], *args: Any) -> T | None:
        """Like ``safely``, from a place where the modes are still listening."""
        with internals.unobserved():
            return self.safely(action, *args)

    @contextmanager
    def forward(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Compiled code that meets a dispatch mode would stay uncompiled for good.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(internals.intercepted_functions(self._apply_function))
            stack.enter_context(self._hearing_intent())
            stack.enter_context(_CallListener(self))
            stack.enter_context(_OperatorListener(self))
            self.listening = True
            try:
                yield
            finally:
                self.listening = False

    def end_at(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> None:
        """Name the tensors that backward will start from."""
        self.aside(self._end_at, roots, seeds)

    @contextmanager
    def backward(self, tap_weights: Callable[[Tensor], bool] = lambda _: True) -> Iterator[None]:
        """Keep the gradient that the enclosed backward delivers to each value."""
        with ExitStack() as stack:
            self.safely(self._attach_taps, stack, tap_weights)
            stack.enter_context(self._hearing_intent())
            # A checkpoint must recompute the way that it first ran.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def as_read(self, tensor: Tensor) -> Tensor:
        if self.tampered_line is None or not tensor.is_floating_point():
            return tensor
        return tensor.detach() * 1.125 if Origin.here().line() == self.tampered_line else tensor

    def _end_at(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> None:
        recorder = self.recorder
        recorder.settle()
        for tensor in recorder.exposed:
            if tensor.untyped_storage().nbytes():
                recorder.read(tensor, differentiable=False)
        for root, seed in zip(roots, seeds, strict=True):
            start = torch.ones_like(root) if seed is None else seed.detach().clone()
            self.tape.seeds[recorder.read(root)] = start
            self.tape.total += float(root.detach().real.sum())
        # A parameter that only a raw pointer read has not been met yet.
        for leaf in internals.leaves_behind([root.grad_fn for root in roots if root.grad_fn]):
            recorder.meet_leaf(leaf)
        for leaf in internals.leaves_behind(recorder.older_nodes):
            name = recorder.name_of(leaf)
            self.tape.unrecorded.update([name] if name else [])
        self.tape.link()

    def _attach_taps(self, stack: ExitStack, tap_weights: Callable[[Tensor], bool]) -> None:
        recorder = self.recorder
        for (node, index), value in recorder.edges.items():
            is_view = value.op is None or value.op.kind is Kind.VIEW
            tangled = value in recorder.memory.places and recorder.memory.places[value][0].tangled
            if value.tracked and not is_view and not tangled and not value.tapped:
                value.tapped = True
                stack.enter_context(node.register_prehook(partial(self._tap, value, index)))
        for tensor, value in recorder.parameters.values():
            value.tapped = value.name not in self.tape.unrecorded
            if tap_weights(tensor) and tensor.requires_grad:
                accumulator = get_gradient_edge(tensor).node
                stack.callback(lambda node: None, accumulator)  # it lives only while held
                stack.enter_context(accumulator.register_prehook(partial(self._tap, value, 0)))
        for node, (block, inputs) in recorder.blocks.nodes.items():
            for value in block.inputs:
                value.tapped = True
            stack.enter_context(node.register_prehook(partial(self._start_block, block)))
            stack.enter_context(node.register_hook(partial(self._tap_block, inputs)))

    def _tap(self, value: Value, index: int, gradients: Sequence[Tensor | None]) -> None:
        self.aside(self._keep, value, gradients[index])

    def _start_block(self, block: Block, _: Sequence[Tensor | None]) -> None:
        self._running_block = block

    def _tap_block(
        self, inputs: list[Value | None], gradients: Sequence[Tensor | None], _: object
    ) -> None:
        self._running_block = None
        for value, gradient in zip(inputs, gradients, strict=False):
            if value is not None:
                self.aside(self._keep, value, gradient)

    def _keep(self, value: Value, gradient: Tensor | None) -> None:
        if gradient is not None:
            copy = self.recorder.memory.copy(dense(gradient))
            value.applied = copy if value.applied is None else value.applied + copy

    @contextmanager
    def _hearing_intent(self) -> Iterator[None]:
        def mark_running_block(reason: str) -> None:
            block = self._running_block
            if block is not None and not block.recomputes:
                block.origin = replace(block.origin, reason=reason)

        intent.listeners.append(mark_running_block)
        try:
            yield
        finally:
            intent.stop_listening(mark_running_block)

    def _apply_function(self, cls: Any, apply: Any, args: Any, kwargs: Any) -> Any:
        if not self.listening or threading.get_ident() != self._thread:
            return apply(*args, **kwargs)
        blocks = self.recorder.blocks
        call = self.aside(blocks.open, cls, args, torch.is_grad_enabled())
        if call is None:
            return apply(*args, **kwargs)
        call.autocast = internals.autocast_now()
        try:
            result = apply(*args, **kwargs)
            self.aside(blocks.close, call, result)
        finally:
            blocks.leave(call)
        return result


class _OperatorListener(internals.TorchDispatchMode):
    """Sees every operator, beneath autograd and autocast."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing compiles while we record, so spare each operator that guard

    def __init__(self, recording: Recording) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording = recording

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self._recording, kwargs or {}
        if not recording.listening:
            return func(*args, **kwargs)
        with internals.no_function_modes():
            call = recording.safely(recording.recorder.before, func, args, kwargs)
            if func is _READ_NUMBER:
                args = (recording.as_read(args[0]),)
            result = func(*args, **kwargs)
            if call is not None:
                recording.safely(recording.recorder.after, call, result)
        return result


class _CallListener(TorchFunctionMode):
    """Sees the calls that reach no operator: hooks, grad switches and ways out of torch."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._switches: list[Origin | None] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, recorder = self._recording, self._recording.recorder
        if not recording.listening:
            pass
        elif func is internals.set_grad_enabled:
            self._note_switch(args[0])
        elif func is Tensor.register_hook:
            recording.aside(self._note_hook, args[0])
        elif func is Tensor.tolist or func in _EXPOSE_MEMORY:
            recording.aside(recorder.escape, args[0], func is not Tensor.tolist)
            if recording.tampered_line is not None and func is not Tensor.data_ptr:
                with internals.unobserved():
                    args = (recording.as_read(args[0]), *args[1:])
        elif func in _COPY_NUMBERS:
            for item in internals.tree_leaves([a for a in args if isinstance(a, list | tuple)]):
                if isinstance(item, Tensor):
                    recording.aside(recorder.escape, item, False)
        return func(*args, **(kwargs or {}))

    def _note_hook(self, tensor: Tensor) -> None:
        self._recording.recorder.read(tensor, contents=False).hook = Origin.here()

    def _note_switch(self, enabled: bool) -> None:
        """Remember the ``with`` line or the decorator that turned gradients off."""
        recorder = self._recording.recorder
        frame: FrameType | None = sys._getframe(2)
        leaving, origin = False, Origin.here()
        while frame is not None and frame.f_globals.get("__name__", "").startswith("torch."):
            leaving = leaving or frame.f_code.co_name == "__exit__"
            if frame.f_code.co_name == "decorate_context":
                origin = origin.at_definition(frame.f_locals["func"], decorator=True)
                break
            if frame.f_globals["__name__"] == "torch.utils.checkpoint":
                return  # its backward recomputes with gradients on
            frame = frame.f_back
        if leaving:
            recorder.grad_switch = self._switches.pop() if self._switches else None
        else:
            self._switches.append(recorder.grad_switch)
            recorder.grad_switch = None if enabled else recorder.grad_switch or origin
