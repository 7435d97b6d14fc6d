"""A recording inside someone else's loop, where nothing marks the start of the loss."""

import os
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import flat_tensors
from gradaudit.report.failures import is_out_of_memory
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import Kind, Value, with_parents
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.heap import without_holes_in_addresses
from gradaudit.tape.record.builder import NameOf, TapeBuilder
from gradaudit.tape.record.garbage_collection import young_collections_only
from gradaudit.tape.record.on_ranks import RankBuilder
from gradaudit.tape.record.recording import Recording
from gradaudit.tape.replay.forward import contents
from gradaudit.torch_api import private
from gradaudit.watching.audits.compiled_call import CompiledCall
from gradaudit.watching.audits.fast_paths import FastPaths
from gradaudit.watching.audits.live_listeners import (
    LiveCallListener,
    LiveOperatorListener,
    Overhearer,
)
from gradaudit.watching.audits.rank_listener import RankCallListener, RankOperatorListener
from gradaudit.watching.audits.unseen_writes import LateComparisons

REPLAYED_STEPS = "steps that replay a CUDA graph, which calls no hook"
_IN_A_REENTRANT_CHECKPOINT = (
    "a loss with compiled code inside a reentrant checkpoint, which calls it without a graph; "
    "pass use_reentrant=False"
)


class LiveRecording(Recording):
    """Compiled code runs as it always does, with the recording paused around it."""

    def __init__(
        self,
        name_of: NameOf,
        budget: MemoryBudget,
        frozen: Container[Tensor] | None,
        overhearer: Overhearer,
        compares_late: bool = False,
    ) -> None:
        """``frozen`` is given on one of several ranks: the parameters that may be borrowed."""
        super().__init__(name_of, budget)
        operators = LiveOperatorListener if frozen is None else RankOperatorListener
        calls = LiveCallListener if frozen is None else RankCallListener
        self._modes = operators(self, overhearer), calls(self, overhearer)
        self._overhearer = overhearer
        self._fast_paths = FastPaths(self._modes[1])
        self.passive = False  # then only the overhearer is told, and the tape stays as it is
        self.outlived = False  # by a graph, after as many backward calls as one tape serves
        self.holders = 1  # the last to release it frees the tape
        self.compiled_calls: list[CompiledCall] = []
        self.dropped_no_grad_work = self.left_out_no_grad_work = False
        self._settings = name_of, budget, frozen
        self._compares_late = compares_late
        self._process = os.getpid()
        self._stack: ExitStack | None = None
        self._begun = False  # whether gradients have begun to be tracked
        self._paused_at: int | None = None
        self._call: CompiledCall | None = None
        self._reopened = 0
        self._set_aside: dict[str, Value] = {}
        self._deactivated: list[Value] = []
        self._retired: dict[Value, str] = {}
        self._allocators = ExitStack()
        self._allocators.enter_context(young_collections_only())
        self._allocators.enter_context(without_holes_in_addresses())
        self._start_afresh()

    @property
    def started(self) -> bool:
        return self._stack is not None

    def start(self) -> None:
        if self._stack is None:
            self._stack = ExitStack()
            self._stack.enter_context(self.forward())
            self._stack.enter_context(self._fast_paths.kept())
            self.listening = not self.passive and (self._begun or not self.dropped_no_grad_work)

    def stop(self) -> None:
        if self._stack is not None:
            self._stack.close()
            self._stack = None
            # What runs during the pause may write unseen.
            self._late.is_open = self._late.is_open and not self.tape.ops

    def has_missed_a_write(self) -> bool:
        """Return whether the tape holds an operand's old contents, so that it is of no use."""
        return bool(self.safely_unobserved(self._late.found_a_write))

    def remove_stray_mode(self) -> None:
        """A ``backward`` that was imported before our patch reaches us through the function mode.

        torch then puts that mode back, though the recording has stopped.
        """
        if not self.started:
            private.remove_function_mode(self._modes[1])

    def admits(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.passive or os.getpid() != self._process:  # a data loader's worker has the modes too
            self.listening = False
        elif private.is_capturing():
            self.listening, self.failure = False, UncheckedError(REPLAYED_STEPS)
        elif self._fast_paths.is_on_nested_tensors(func, args):
            self.left_out_no_grad_work = True
            return False
        elif self._begun:
            self.listening = True
        else:
            self._begun = torch.is_grad_enabled() and any(
                t.requires_grad for t in flat_tensors(args)
            )
            if not self._begun and self._is_too_long_for_a_prelude():
                super().release()
                self._start_afresh()
                self.dropped_no_grad_work, self.failure = True, None
            self.listening = self._begun or not self.dropped_no_grad_work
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
        if torch.is_grad_enabled() and not self.passive:
            self._begun = True
            self.safely(self.builder.settle)
            if isinstance(self.builder, RankBuilder):
                self.safely(self.builder.use_unrecorded, private.tree_leaves((args, kwargs)))
            self._call = self.safely(CompiledCall, function, args, kwargs, self.tape.store)

    def leave_compiled(self, result: Any) -> None:
        if self._paused_at is not None:
            sequences = range(self._paused_at, private.next_sequence())
            self.builder.compiled_sequences.append(sequences)
            if self._call is not None:
                self.safely(self._call.returned, result, sequences)
                self.compiled_calls.append(self._call)
            self._paused_at = self._call = None

    def restrict_to(self, names: Iterable[str | None]) -> None:
        """Treat all other parameters as constants, for this backward."""
        for name in self.tape.weights.keys() - set(names):
            self._set_aside[name] = weight = self.tape.weights.pop(name)
            weight.depends_on_weights, weight.name = False, None
        for op in self.tape.ops:
            sources = op.inputs + (
                op.function_call.inputs if op.kind is Kind.EXIT and op.function_call else []
            )
            if op.kind is Kind.WEIGHT:
                continue
            for value in op.outputs:
                if value.depends_on_weights and not any(
                    source.depends_on_weights for source in sources
                ):
                    value.depends_on_weights = False
                    self._deactivated.append(value)

    @contextmanager
    def restrictions_undone(self) -> Iterator[None]:
        """Those that are made within the block end with it."""
        earlier = self._deactivated, self._set_aside
        self._deactivated, self._set_aside = [], {}
        try:
            yield
        finally:
            if self._set_aside:
                self._lift_restrictions()
                self.tape.link()
            self._deactivated, self._set_aside = earlier

    def leave_out(self, values: Iterable[Value], nodes: Collection[Node]) -> None:
        """Treat terms that are cut from this backward as constants. ``nodes`` are their own."""
        builder, store = self.builder, self.tape.store
        constants = {value: Value.like(value, store.copy(contents(value))) for value in values}
        for op in self.tape.ops:
            op.inputs = [constants.get(value, value) for value in op.inputs]
        self.tape.seeds = {constants.get(v, v): seed for v, seed in self.tape.seeds.items()}
        self.tape.link()
        for edge in [edge for edge in builder.edges if edge[0] in nodes]:
            del builder.edges[edge]
        for node in nodes:
            builder.function_calls.nodes.pop(node, None)
        self._reopened = thresholds.MOST_REOPENINGS  # a later backward may not cut them

    def reopen_if_needed(self, retained: bool) -> bool:
        """Keep the forward if a later backward may run through it, as in a GAN's second half."""
        if not retained and not any(
            v.grad_observed and v.stored_grad is None for v in self._held()
        ):
            return False
        if self._reopened >= thresholds.MOST_REOPENINGS:
            self.outlived = True
            return False
        if self.compiled_calls:
            return False
        self._reopened += 1
        self._lift_restrictions()
        for op in self.tape.ops:
            for value in op.outputs:
                value.forget_gradient()
        self.tape.seeds, self.tape.total, self.tape.unrecorded = {}, 0.0, set()
        return True

    def retire(self, parameters: Mapping[str, Tensor]) -> None:
        """An optimizer is about to move these, so their recorded values become constants."""
        for name, parameter in parameters.items():
            self.builder.leaves.pop(id(parameter), None)
            if self.builder.parameters.pop(id(parameter), None) and name in self.tape.weights:
                self._retired[self.tape.weights[name]] = name
        self.restrict_to(self.tape.weights.keys() - parameters.keys())
        self._deactivated, self._set_aside = [], {}

    def end_at(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> None:
        if isinstance(self.builder, RankBuilder):
            self.safely_unobserved(self.builder.arrive_at, roots, seeds)
        super().end_at(roots, seeds)
        differentiated = self.tape.differentiated() if self._retired else set()
        self.tape.unrecorded.update(
            n for value, n in self._retired.items() if value in differentiated
        )

    def _lift_restrictions(self) -> None:
        for value in self._deactivated:
            value.depends_on_weights = True
        for name, weight in self._set_aside.items():
            weight.depends_on_weights, weight.name, self.tape.weights[name] = True, name, weight
        self._deactivated, self._set_aside = [], {}

    def _held(self) -> Iterator[Value]:
        return (v for v in self.builder.aliasing.held() if v.op and v.op.kind is not Kind.WEIGHT)

    def release(self) -> None:
        self._allocators.close()
        self.holders -= 1
        if not self.holders:
            super().release()
            self.compiled_calls.clear()

    def _is_too_long_for_a_prelude(self) -> bool:
        return (
            self._ran_out_of_room
            or len(self.tape.ops) > thresholds.MOST_OPS_WITHOUT_GRAD
            or self.tape.store.bytes > thresholds.MOST_BYTES_WITHOUT_GRAD
        )

    def _fail(self, error: Exception) -> None:
        super()._fail(error)
        self._ran_out_of_room = isinstance(error, UncheckedError) or is_out_of_memory(error)
        if self._ran_out_of_room:  # the run may need the memory before this tape's turn comes
            self.tape.store.release()
            self.builder.edges.clear()

    def _let_go_of_nodes(self) -> None:
        self._overhearer.let_go_of_nodes()
        super()._let_go_of_nodes()

    def _stance(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _start_afresh(self) -> None:
        name_of, budget, frozen = self._settings
        if frozen is None:
            self.builder = TapeBuilder(name_of, budget)
        else:
            self.builder = RankBuilder(name_of, budget, frozen)
        self._late = LateComparisons(self.builder)
        self.builder.aliasing.compares_later = self._late.takes if self._compares_late else None
        self._ran_out_of_room = False
        self.builder.rebases_weights = self.builder.clears_new_memory = True
