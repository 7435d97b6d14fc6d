"""A recording inside someone else's code, where nothing marks the start of the loss."""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.live.compiled_call import CompiledCall
from gradaudit.live.fast_paths import FastPaths
from gradaudit.live.listeners import LiveCallListener, LiveOperatorListener, TensorListener
from gradaudit.live.tracked import Tracked
from gradaudit.live.unseen_writes import LateComparisons
from gradaudit.numerics.tensors import flat_tensors
from gradaudit.report.failures import is_out_of_memory
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import Kind, Tape, Value, with_parents
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.heap import without_holes_in_addresses
from gradaudit.tape.record.builder import NameOf, TapeBuilder
from gradaudit.tape.record.garbage_collection import young_collections_only
from gradaudit.tape.record.recording import Recording
from gradaudit.tape.record.view import TapeView
from gradaudit.tape.replay.forward import contents
from gradaudit.torch_api import private

# Work without gradients may be a target network. Past this it is an evaluation, and is dropped.
_MOST_OPS_WITHOUT_GRAD, _MOST_BYTES_WITHOUT_GRAD = 5000, 8 * 2**30
_MOST_REOPENINGS = 6  # backward calls through one recorded forward, as in a GAN

REPLAYED_STEPS = "steps that replay a CUDA graph, which calls no hook"
_IN_A_REENTRANT_CHECKPOINT = (
    "a loss with compiled code inside a reentrant checkpoint, which calls it without a graph; "
    "pass use_reentrant=False"
)
_DROPPED_WORK = "long work without gradients before a loss, such as evaluation, was not recorded"
_NESTED_TENSORS = "an encoder's inference on nested tensors was not recorded"


class LiveRecording(Recording):
    """Its tape only grows. Each backward gets a ``view`` of it, which holds that one's gradients.

    Compiled code runs as it always does, with the recording paused around it.
    """

    operator_listener: type[LiveOperatorListener] = LiveOperatorListener
    call_listener: type[LiveCallListener] = LiveCallListener

    def __init__(self, name_of: NameOf, budget: MemoryBudget, listener: TensorListener) -> None:
        super().__init__(name_of, budget)
        self._modes = self.operator_listener(self, listener), self.call_listener(self, listener)
        self.is_outlived = False  # by a graph, after as many backward calls as one tape serves
        self.compares_late = False  # see ``LateComparisons``
        self.holders = 1  # the last to release it frees the tape
        self.compiled_calls: list[CompiledCall] = []
        self.notes: dict[str, None] = {}
        self._name_of, self._budget = name_of, budget
        self._fast_paths = FastPaths(self._modes[1])
        self._process = os.getpid()
        self._stack: ExitStack | None = None
        self.is_replay = False  # of noted calls, after the fact
        self.has_graph = False  # whether gradients have begun to be tracked
        self._paused_at: int | None = None
        self._call: CompiledCall | None = None
        self._reopenings = 0
        self._inputs: Sequence[Tensor] | None = None  # to which the next backward is restricted
        self._retired: set[Value] = set()  # weights that an optimizer has moved since
        self._views: list[Tape] = []
        self._allocators = ExitStack()
        self._allocators.enter_context(young_collections_only())
        self._allocators.enter_context(without_holes_in_addresses())
        self._start_afresh()

    @property
    def started(self) -> bool:
        return self._stack is not None

    @property
    def is_idle(self) -> bool:
        """Whether it has dropped a long stretch of work without gradients, and waits for a loss."""
        return not self._wants_operators

    def start(self) -> None:
        if self._stack is None:
            self._stack = ExitStack()
            self._stack.enter_context(self.forward())
            self._stack.enter_context(self._fast_paths.kept())
            self.listening = self._wants_operators

    def stop(self) -> None:
        if self._stack is not None:
            self._stack.close()
            self._stack = None
            # What runs during the pause may write unseen.
            self._late.is_open = self._late.is_open and not self.tape.ops

    def remove_stray_mode(self) -> None:
        """Take the function mode off again, if torch has put it back after the recording stopped.

        That happens when a ``backward`` that was imported before our patch reaches us through it.
        """
        if not self.started:
            private.remove_function_mode(self._modes[1])

    def admits(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        super().admits(func, args, kwargs)  # which refuses a collective in a replay
        if os.getpid() != self._process:  # a loader's worker has the modes too
            self.listening = False
        elif private.is_capturing():
            self.listening, self.failure = False, UncheckedError(REPLAYED_STEPS)
        elif self._fast_paths.is_on_nested_tensors(func, args):
            self.notes[_NESTED_TENSORS] = None
            return False
        elif self.has_graph:
            self.listening = True
        else:
            tensors = flat_tensors(args) if torch.is_grad_enabled() else ()
            self.has_graph = any(tensor.requires_grad for tensor in tensors)
            if not self.has_graph and self._has_too_much_work_without_gradients():
                super().release()
                self._start_afresh()
                self.notes[_DROPPED_WORK], self.failure = None, None
            self.listening = self._wants_operators
        return self.listening

    def enter_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if self._stack is None:
            return
        self.stop()
        self._paused_at = private.next_sequence()
        calls = self.builder.function_calls
        calls.mark_partly_recorded()  # so a Function that calls it is measured, as a kernel is
        if any(call.recomputes for call in with_parents(calls.current)) and self.failure is None:
            self._fail(UncheckedError(_IN_A_REENTRANT_CHECKPOINT))
        if torch.is_grad_enabled():
            self.has_graph = True
            self.safely(self.builder.tie_to_nodes)
            self._call = self.safely(self._new_compiled_call, function, args, kwargs)

    def leave_compiled(self, result: Any) -> None:
        if self._paused_at is not None:
            sequences = range(self._paused_at, private.next_sequence())
            self.builder.compiled_sequences.append(sequences)
            if self._call is not None:
                self.safely(self._call.returned, result, sequences)
                self.compiled_calls.append(self._call)
            self._paused_at = self._call = None

    def end_for(
        self,
        roots: Sequence[Tensor],
        seeds: Sequence[Tensor | None],
        inputs: Sequence[object] | None,
    ) -> None:
        """Make the view for a backward with these arguments."""
        tensors = [item for item in inputs or () if isinstance(item, Tensor)]
        are_tensors = inputs is not None and len(tensors) == len(inputs)  # else they are edges
        self._inputs = tensors if are_tensors else None
        try:
            self.end_at(roots, seeds)
        finally:
            self._inputs = None

    def has_missed_a_write(self) -> bool:
        """Return whether the tape holds an operand's old contents, so that it is of no use."""
        return bool(self.safely_unobserved(self._late.found_a_write))

    def leave_out(self, terms: Iterable[Value], nodes: Container[Node]) -> None:
        """Take terms that are cut from this backward for constants, and ignore their nodes.

        Those still run, and what they deliver stops at the cut.
        """
        assert self.view is not None
        store = self.tape.store
        constants = {term: Value.like(term, store.copy(contents(term))) for term in terms}
        view = self.own(self.view.derive(substitutes=constants))
        self.view = replace(
            view,
            edges={edge: value for edge, value in view.edges.items() if edge[0] not in nodes},
            function_nodes={n: call for n, call in view.function_nodes.items() if n not in nodes},
        )

    def own(self, view: TapeView) -> TapeView:
        """Free this view of the tape together with the recording, and return it."""
        if view.tape not in self._views:
            self._views.append(view.tape)
        return view

    def observe_backward(self, stack: ExitStack) -> None:
        """Keep the gradients that the backward delivers, until the stack is closed."""
        stack.enter_context(self.backward())
        for compiled in self.compiled_calls:
            self.safely(compiled.observe_backward, stack, self.safely_unobserved)

    def reopen(self, retained: bool) -> bool:
        """Go on recording if a later backward may run through this forward. Return whether so."""
        if self.view is None:
            return False
        held = map(self.view.from_recording, self._held())
        if not retained and not any(v.grad_observed and v.stored_grad is None for v in held):
            return False
        if self._reopenings >= _MOST_REOPENINGS:
            self.is_outlived = True
            return False
        if self.compiled_calls:
            return False
        self._reopenings += 1
        for tape in self._views:
            for op in tape.ops:
                for value in op.outputs:
                    value.forget_gradient()
        self.view = self._gradients = None
        if self.holders == 1:
            self._release_views()
        return True

    def retire(self, parameters: Iterable[Tracked]) -> None:
        """Make later views take these for constants, since an optimizer is about to move them."""
        names = set()
        for parameter in parameters:
            self.builder.leaves.pop(parameter.key, None)
            if self.builder.parameters.pop(parameter.key, None):
                names.add(parameter.name)
        self._retired.update(weight for weight in self._weights() if weight.name in names)

    def release(self) -> None:
        self._allocators.close()
        self.holders -= 1
        if not self.holders:
            self._release_views()
            super().release()
            self.compiled_calls.clear()

    @property
    def _wants_operators(self) -> bool:
        return self.has_graph or _DROPPED_WORK not in self.notes

    def _view_for(self, seeds: dict[Value, Tensor]) -> TapeView:
        builder = self.builder
        others = [leaf for key, leaf in builder.leaves.items() if key not in builder.parameters]
        leaves = {builder.aliasing.current(leaf): leaf for leaf in others}
        return self.own(self._derive(replace(builder.view(), other_leaves=leaves), seeds))

    def _derive(self, recorded: TapeView, seeds: dict[Value, Tensor]) -> TapeView:
        names = None
        if self._inputs is not None:
            names = {name: name for name in map(self._name_of, self._inputs) if name is not None}
        return recorded.derive(names, self._retired, seeds=seeds)

    def _unrecorded_weights(self, view: TapeView) -> set[str]:
        """Add the retired weights, which get gradient for a value that they no longer have."""
        differentiated = view.tape.differentiated() if self._retired else set()
        retired = (w.name for w in self._retired if view.from_recording(w) in differentiated)
        return super()._unrecorded_weights(view) | set(filter(None, retired))

    def _weights(self) -> Iterator[Value]:
        """Yield every value that a weight has had on the tape."""
        return (op.outputs[0] for op in self.tape.ops if op.kind is Kind.WEIGHT)

    def _held(self) -> Iterator[Value]:
        """Yield the computed values whose tensors the user's code still holds."""
        return (v for v in self.builder.aliasing.held() if v.op and v.op.kind is not Kind.WEIGHT)

    def _release_views(self) -> None:
        while self._views:
            self._views.pop().unlink()

    def _has_too_much_work_without_gradients(self) -> bool:
        return (
            self._ran_out_of_room
            or len(self.tape.ops) > _MOST_OPS_WITHOUT_GRAD
            or self.tape.store.bytes > _MOST_BYTES_WITHOUT_GRAD
        )

    def _fail(self, error: Exception) -> None:
        super()._fail(error)
        self._ran_out_of_room = isinstance(error, UncheckedError) or is_out_of_memory(error)
        if self._ran_out_of_room:  # the run may need the memory before this tape's turn comes
            self.tape.store.release()
            self.builder.edges.clear()

    def _stance(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _new_builder(self) -> TapeBuilder:
        return TapeBuilder(self._name_of, self._budget)

    def _new_compiled_call(self, function: Callable[..., Any], *arguments: Any) -> CompiledCall:
        args, kwargs = arguments
        return CompiledCall(function, args, kwargs, self.tape.store)

    def _start_afresh(self) -> None:
        self.builder = self._new_builder()
        self.builder.rebases_weights = self.builder.clears_new_memory = True
        self._late = LateComparisons(self.builder)
        self.builder.aliasing.compares_later = self._compare_later
        self._ran_out_of_room = False

    def _compare_later(self, *comparison: Any) -> bool:
        return self.compares_late and self._late.takes(*comparison)
