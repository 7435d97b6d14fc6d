"""Listens to a forward pass through torch's modes, then to its backward through hooks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradaudit.numerics.tensors import computable, dense
from gradaudit.report import intent
from gradaudit.tape.graph import Block, Kind, Tape, Value, differentiating_block
from gradaudit.tape.operators import traits_of
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.builder import NameOf, Recorder
from gradaudit.tape.record.function_calls import OpenCall
from gradaudit.tape.record.listeners import CallListener, OperatorListener
from gradaudit.tape.record.shared_casts import unshare_casts
from gradaudit.tape.replay.domains import require_domain
from gradaudit.torch_api import private
from gradaudit.torch_api.function_hooks import Aliases, overheard_functions

T = TypeVar("T")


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
        self.refuses_collectives = False
        self.probing = False  # the weights or values are ours, not the user's
        self._modes = OperatorListener(self), CallListener(self)
        self._thread = threading.get_ident()
        self._running_block: Block | None = None
        self._shared_casts: set[Value] = set()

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
        with private.unobserved():
            return self.safely(action, *args)

    def admits(self, func: Any, args: tuple[Any, ...]) -> bool:
        """Whether to record an operator that is about to run."""
        if self.refuses_collectives and traits_of(func).communicates:
            raise RuntimeError("it communicates, and the other ranks are not waiting for that")
        if self.probing:
            require_domain(traits_of(func), args)
        return self.listening

    @contextmanager
    def forward(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._stance())
            stack.enter_context(overheard_functions(self))
            stack.enter_context(self._hearing_intent())
            stack.enter_context(private.beneath_other_modes(*self._modes))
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
            stack.enter_context(self._stance())  # a checkpoint recomputes the way it first ran
            yield

    def release(self) -> None:
        """Free the snapshots now. The tape is full of cycles, so it would linger."""
        recorder = self.recorder
        for op in self.tape.ops:
            for value in (*op.inputs, *op.outputs):
                value.data = value.applied = value.op = None
                value.consumers = []
        recorder.memory.release()
        for block in self.tape.blocks:
            block.ops, block.call = [], None
        for held in (recorder.edges, recorder.blocks.nodes, recorder.exposed, recorder.older_nodes):
            held.clear()
        self.tape.ops, self.tape.live = [], []

    def function_begins(
        self, cls: Any, args: tuple[Any, ...], grad_enabled: bool
    ) -> OpenCall | None:
        if not self.listening or threading.get_ident() != self._thread:
            return None
        call = self.aside(self.recorder.blocks.open, cls, args, grad_enabled)
        if call is not None:
            call.autocast = private.autocast_now()
        return call

    def aliases_from_now(self) -> Aliases:
        self.recorder.aliases = []
        return self.recorder.aliases

    def function_ends(self, token: OpenCall, result: Any, returned: bool) -> None:
        self.recorder.aliases = None
        if returned:
            self.aside(self.recorder.blocks.close, token, result)
        self.recorder.blocks.leave(token)

    def _stance(self) -> AbstractContextManager[object]:
        # Compiled code that meets a dispatch mode would stay uncompiled for good.
        stance: AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
        return stance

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
        for leaf in private.leaves_behind([root.grad_fn for root in roots if root.grad_fn]):
            recorder.meet_leaf(leaf)
        self._shared_casts |= unshare_casts(self.tape)
        self.tape.link()
        used = [
            node
            for value, node in recorder.older_nodes.items()
            if value in self.tape.seeds or any(op.followed for op in value.consumers)
        ]
        for leaf in private.leaves_behind(used):
            name = recorder.name_of(leaf)
            self.tape.unrecorded.update([name] if name else [])

    def _attach_taps(self, stack: ExitStack, tap_weights: Callable[[Tensor], bool]) -> None:
        recorder = self.recorder
        for (node, index), value in recorder.edges.items():
            if value.tracked and not value.tapped and self._receives_it_all(value):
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

    def _receives_it_all(self, value: Value) -> bool:
        """Whether the gradient at a value's node stands for all of its uses on the tape."""
        op, recorder = value.op, self.recorder
        if op is None or op.kind is Kind.VIEW or value in self._shared_casts:
            return False
        if op.kind is not Kind.EXIT and differentiating_block(op) is not None:
            return False  # a graph built inside a Function's forward, which backward may not use
        tangled = value in recorder.memory.places and recorder.memory.places[value][0].tangled
        return not tangled and value not in recorder.blocks.unseen_outputs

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
            copy = computable(self.recorder.memory.copy(dense(gradient)))
            value.applied = copy if value.applied is None else value.applied + copy

    @contextmanager
    def _hearing_intent(self) -> Iterator[None]:
        def mark_running_block(reason: str, entering: bool) -> None:
            block = self._running_block
            if block is not None and not block.recomputes:
                block.origin = replace(block.origin, reason=reason)

        intent.listeners.append(mark_running_block)
        try:
            yield
        finally:
            intent.stop_listening(mark_running_block)
