"""A recording without a model or an optimizer to say which tensors are the weights.

Every leaf that requires a gradient is one. The tape also holds the code that set the weights up,
so what that code left behind must not pass for a part of the loss.
"""

import threading
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from gradaudit.live.inventory import Inventory, unique_name
from gradaudit.live.listeners import TensorListener
from gradaudit.live.python_constants import constants_of
from gradaudit.live.recording import LiveRecording
from gradaudit.live.tracked import Tracked
from gradaudit.live.variables import models_and_tensors
from gradaudit.numerics import thresholds
from gradaudit.numerics.dependence import is_no_coincidence
from gradaudit.numerics.tensors import flat_tensors
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import Kind, Op, Value, ancestors
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.record.view import TapeView
from gradaudit.tape.replay.forward import contents
from gradaudit.torch_api import distributed, private
from gradaudit.torch_api.patches import Patch, applied

MOST_OPS_OF_A_TEST = 200_000  # on one tape; a test without a backward must not fill the memory

_COPIES = frozenset({"clone", "_to_copy", "copy"})
_MOST_OPS_OF_A_REUSED_TAPE = 5000  # more backward calls than usual walk only so short a tape
_TAKEN_FOR_AN_INPUT = "a detached tensor that requires a gradient was taken for an input"
_ON_RANKS = "a backward with a process group: only a watch follows collectives"
_TOO_LONG = f"a backward that follows more than {MOST_OPS_OF_A_TEST:,} operations"


class LeafRecording(LiveRecording):
    def __init__(self, budget: MemoryBudget) -> None:
        self._leaves: dict[int, Tracked] = {}  # under provisional names, as on the tape
        self._named: dict[str, Tracked] = {}  # by provisional name, once a backward has used them
        self._sources: dict[Tracked, Value] = {}  # of the leaves that were computed from weights
        self._cuts: dict[Value, Value] = {}  # such a leaf's weight, and what it was cut from
        super().__init__(self._provisional_name, budget, TensorListener())

    @property
    def listening(self) -> bool:
        """Return False while code is only traced, since our copies would join its graph."""
        return self._is_listening and not private.is_tracing()

    @listening.setter
    def listening(self, is_listening: bool) -> None:
        self._is_listening = is_listening

    @property
    def holds_a_graph(self) -> bool:
        """Whether a tensor exists from which a backward could run through recorded operations."""
        return any(value.requires_grad for value in self._held())

    def start(self) -> None:
        if self._stack is None:
            super().start()
            assert self._stack is not None
            self._stack.enter_context(applied({Patch.BEFORE_ANY_MODULE: self._entering_module}))

    def admits(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if private.is_tracing() or any(map(nn.parameter.is_lazy, flat_tensors(args))):
            return False
        if self.failure is None and distributed.is_initialized():
            self._fail(UncheckedError(_ON_RANKS))
        elif self.failure is None and len(self.tape.ops) > MOST_OPS_OF_A_TEST:
            self._fail(UncheckedError(_TOO_LONG))
        return super().admits(func, args, kwargs)

    def name_weights(self, inventory: Inventory) -> list[Tracked]:
        """Give the weights that the loss depends on their names, in a new view, and return them.

        When they were first met, most had no variable yet.
        """
        assert self.view is not None
        tape = self.view.tape
        used = {op.outputs[0].name for op in tape.live if op.kind is Kind.WEIGHT} | tape.unrecorded
        leaves = [leaf for leaf in self._leaves.values() if leaf.name in used]
        weights = inventory.track([leaf.tensor for leaf in leaves])
        for leaf, weight in zip(leaves, weights, strict=True):
            if leaf.name not in self._named:
                weight.name = unique_name(weight.name, {each.name for each in self._named.values()})
                self._named[leaf.name] = weight
        names = {name: name for name in tape.weights}
        names |= {provisional: weight.name for provisional, weight in self._named.items()}
        self.view = self.own(self.view.derive(names))
        return weights

    def reopen(self, retained: bool) -> bool:
        """Go on recording if the tape is short. A Jacobian takes one backward for each row."""
        if len(self.tape.ops) < _MOST_OPS_OF_A_REUSED_TAPE:
            self._reopenings = 0
        return super().reopen(retained)

    def release(self) -> None:
        super().release()
        for held in (self._leaves, self._named, self._sources, self._cuts):
            held.clear()

    def _derive(self, recorded: TapeView, seeds: dict[Value, Tensor]) -> TapeView:
        """Keep as weights the present values of the backward's inputs, or of unfrozen leaves."""
        self._find_cuts()
        self._retired.update(w for w in self._weights() if w is not self.tape.weights[w.name or ""])
        parameters = recorded.parameters.items()
        kept = {key: pair for key, pair in parameters if pair[1] not in self._cuts}
        cut = {weight: tensor for _, (tensor, weight) in parameters if weight in self._cuts}
        leaves = self._inputs or [tensor for tensor, _ in kept.values() if tensor.requires_grad]
        names = {name: name for name in map(self._provisional_name, leaves) if name is not None}
        recorded = replace(recorded, parameters=kept, other_leaves={**recorded.other_leaves, **cut})
        return recorded.derive(names, self._retired | self._cuts.keys(), self._cuts, seeds)

    def _find_cuts(self) -> None:
        """Find the leaves that were computed from weights, and so cut their graph.

        One stays a weight of its own if the caller keeps it, to read its gradient. A scalar never
        does: it is a loss that was wrapped anew.
        """
        kept = {id(item) for _, item in models_and_tensors()} if self._sources else set()
        while self._sources:
            leaf, source = self._sources.popitem()
            if leaf.key in kept and leaf.tensor.numel() > 1:
                self.notes[_TAKEN_FOR_AN_INPUT] = None
            else:
                self._cuts[self.builder.parameters[leaf.key][1]] = source

    def _provisional_name(self, tensor: Tensor) -> str | None:
        if private.is_view_of_tracked(tensor):
            return None
        if id(tensor) not in self._leaves:
            leaf = self._leaves[id(tensor)] = Tracked(tensor, f"<leaf {id(tensor)}>")
            if not isinstance(tensor, nn.Parameter) and (source := self._cut_by(tensor)):
                self._sources[leaf] = source
        return self._leaves[id(tensor)].name

    def _cut_by(self, leaf: Tensor) -> Value | None:
        """Return the value of a new leaf, if that carries on a computation from other weights."""
        source = self._dependent_value(leaf)
        if source is None:
            return self._returned_from_python(leaf)
        if self._is_a_fresh_start(source):
            return None
        if source.requires_grad:  # detach_() is no operator
            return self.builder.derive(Kind.DETACH, leaf, [source], passes_grad=False)
        return source

    def _returned_from_python(self, leaf: Tensor) -> Value | None:
        """Return the value of a leaf like ``torch.tensor(terms, requires_grad=True)``, or None."""
        made = self.builder.aliasing.storage(leaf).values[-1:]
        constants = constants_of(made[0].op) if made and made[0].op else []
        if not (numbers := {n for own in constants for n in own.numbers if is_no_coincidence(n)}):
            return None
        escaped = (contents(escape.value).flatten() for escape in self.tape.escapes)
        firsts = (values[: thresholds.NUMBERS_COMPARED].tolist() for values in escaped)
        return None if all(map(numbers.isdisjoint, firsts)) else made[0]

    def _dependent_value(self, tensor: Tensor) -> Value | None:
        """Return the tensor's value, if the recorded code has computed it from weights."""
        aliasing = self.builder.aliasing
        if not any(value.depends_on_weights for value in aliasing.storage(tensor).values):
            return None
        value = aliasing.current(tensor)
        return value if value.depends_on_weights else None

    def _is_a_fresh_start(self, value: Value) -> bool:
        """Return whether it is a copy of weights, or an update by hand after their backward."""
        ops = [op for op in ancestors(self.tape.ops, [value]) if _depends_on_weights(op)]
        sources = {op.outputs[0].name for op in ops if op.kind is Kind.WEIGHT}
        tensors = (t for t, weight in self.builder.parameters.values() if weight.name in sources)
        return all(map(_only_copies, ops)) or all(tensor.grad is not None for tensor in tensors)

    def _entering_module(self, module: nn.Module, _: Any) -> None:
        is_recorded = self.listening and threading.get_ident() == self._thread
        if is_recorded and self.builder.function_calls.current is None:
            self.safely_unobserved(self._take_buffers_for_constants, module)

    def _take_buffers_for_constants(self, module: nn.Module) -> None:
        """Running statistics and memory banks are state, however an earlier call computed them."""
        for buffer in module.buffers(recurse=False):
            is_state = not buffer.requires_grad and not nn.parameter.is_lazy(buffer)
            if is_state and self._dependent_value(buffer) is not None:
                self.builder.aliasing.adopt(buffer, borrow=False)
                self.notes["what a module's earlier call left in buffers was taken for data"] = None


def _depends_on_weights(op: Op) -> bool:
    return any(value.depends_on_weights for value in op.outputs)


def _only_copies(op: Op) -> bool:
    return op.kind in (Kind.WEIGHT, Kind.VIEW, Kind.DETACH) or op.traits.name in _COPIES
