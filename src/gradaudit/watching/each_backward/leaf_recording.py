"""A recording without a model or an optimizer to say which tensors are the weights.

Every leaf that requires a gradient is one. The tape also holds the code that set the weights up,
so what that code left behind must not pass for a part of the loss.
"""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import flat_tensors
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import Kind, Op, Value, ancestors
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.replay.forward import contents
from gradaudit.torch_api import distributed, private
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.watching.audits.live_recording import LiveRecording
from gradaudit.watching.audits.returned_numbers import ragged_constants
from gradaudit.watching.inventory import Inventory, unique_name
from gradaudit.watching.tracked import Tracked
from gradaudit.watching.variables import models_and_tensors

_COPIES = frozenset({"clone", "_to_copy", "copy"})
_ON_RANKS = "a backward with a process group: only a watch follows collectives"
_TOO_LONG = f"a backward that follows more than {thresholds.MOST_OPS_OF_A_TEST:,} operations"


class LeafRecording(LiveRecording):
    def __init__(self, budget: MemoryBudget) -> None:
        self.notes: dict[str, None] = {}
        self._leaves: dict[int, Tracked] = {}  # with provisional names, until a backward uses them
        self._named: set[Tracked] = set()
        self._sources: dict[Tracked, Value] = {}  # of the leaves that were computed from weights
        super().__init__(self._name_of, budget, None, _Deaf())

    @property
    def listening(self) -> bool:
        """What is only traced has no values, and our copies of it would go into its graph."""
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
        elif self.failure is None and len(self.tape.ops) > thresholds.MOST_OPS_OF_A_TEST:
            self._fail(UncheckedError(_TOO_LONG))
        return super().admits(func, args, kwargs)

    def end_for(
        self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None], inputs: Sequence[Tensor]
    ) -> None:
        """Keep as weights the present values of ``inputs``, or else of all leaves not frozen."""
        self.safely_unobserved(self._choose_weights, roots, inputs)
        self.end_at(roots, seeds)

    def name_weights(self, inventory: Inventory) -> list[Tracked]:
        """Name those that the loss depends on. When they were met, most had no variable yet."""
        used = {op.outputs[0].name for op in self.tape.live if op.kind is Kind.WEIGHT}
        leaves = [p for p in self._leaves.values() if p.name in used | self.tape.unrecorded]
        weights = inventory.track([leaf.tensor for leaf in leaves])
        for leaf, weight in zip(leaves, weights, strict=True):
            if leaf not in self._named:
                weight.name = unique_name(weight.name, {other.name for other in self._named})
                self._rename(leaf.name, weight.name)
                self._leaves[weight.key] = weight
                self._named.add(weight)
        return weights

    def reopen_if_needed(self, retained: bool) -> bool:
        """A Jacobian takes one backward for each row, and a short tape can serve them all."""
        if len(self.tape.ops) < thresholds.MOST_OPS_OF_A_REUSED_TAPE:
            self._reopened = 0
        return super().reopen_if_needed(retained)

    def release(self) -> None:
        super().release()
        for held in (self._leaves, self._named, self._sources):
            held.clear()

    def _choose_weights(self, roots: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        for root in roots:
            self.builder.read(root)  # it may be a leaf itself
        self._restore_cuts()
        for op in self.tape.ops:
            value = op.outputs[0] if op.kind is Kind.WEIGHT else None
            if value and value.name is not None and value is not self.tape.weights[value.name]:
                self._retired[value] = value.name
                value.depends_on_weights, value.name = False, None
        leaves = inputs or [t for t, _ in self.builder.parameters.values() if t.requires_grad]
        self.restrict_to(map(self._name_of, leaves))

    def _restore_cuts(self) -> None:
        """A leaf that is computed from weights cuts their graph. It stays a weight of its own only
        if the caller keeps it, to read its gradient. A scalar is a loss that was wrapped anew.
        """
        kept = {id(item) for _, item in models_and_tensors()} if self._sources else set()
        while self._sources:
            leaf, source = self._sources.popitem()
            if leaf.key in kept and leaf.tensor.numel() > 1:
                self.notes["a detached tensor that requires a gradient was taken for an input"] = (
                    None
                )
            else:
                self._restore_cut(leaf, source)

    def _restore_cut(self, leaf: Tracked, source: Value) -> None:
        tape, builder = self.tape, self.builder
        _, weight = builder.parameters.pop(leaf.key)
        del tape.weights[leaf.name], self._leaves[leaf.key]
        weight.depends_on_weights, weight.name = False, None
        source.stored = source.stored or weight.stored
        for op in tape.ops:
            op.inputs = [source if value is weight else value for value in op.inputs]
        builder.aliasing.rename(leaf.tensor, weight, source)

    def _rename(self, old: str, new: str) -> None:
        tape = self.tape
        if old in tape.weights:  # else only a graph that is older than the tape leads to it
            tape.weights[new] = tape.weights.pop(old)
            tape.weights[new].name = new
        tape.unrecorded = {new if name == old else name for name in tape.unrecorded}
        self._retired = {v: new if name == old else name for v, name in self._retired.items()}

    def _name_of(self, tensor: Tensor) -> str | None:
        if private.is_view_of_tracked(tensor):
            return None
        if id(tensor) not in self._leaves:
            leaf = self._leaves[id(tensor)] = Tracked(tensor, f"<leaf {id(tensor)}>")
            if not isinstance(tensor, nn.Parameter) and (source := self._cut_by(tensor)):
                self._sources[leaf] = source
        return self._leaves[id(tensor)].name

    def _cut_by(self, leaf: Tensor) -> Value | None:
        """The value of a new leaf, if that carries on a computation from other weights."""
        source = self._dependent_value(leaf)
        if source is None:
            return self._returned_from_python(leaf)
        if self._is_a_fresh_start(source):
            return None
        if source.requires_grad:  # detach_() is no operator
            return self.builder.derive(Kind.DETACH, leaf, [source], passes_grad=False)
        return source

    def _returned_from_python(self, leaf: Tensor) -> Value | None:
        """As from ``torch.tensor(terms, requires_grad=True)``."""
        made = self.builder.aliasing.storage(leaf).values[-1:]
        if not made or made[0].op is None or not (numbers := set(ragged_constants(made[0].op))):
            return None
        escaped = (contents(escape.value).flatten() for escape in self.tape.escapes)
        firsts = (values[: thresholds.NUMBERS_COMPARED].tolist() for values in escaped)
        return None if all(map(numbers.isdisjoint, firsts)) else made[0]

    def _dependent_value(self, tensor: Tensor) -> Value | None:
        """The tensor's value, if the recorded code has computed it from weights."""
        aliasing = self.builder.aliasing
        if not any(value.depends_on_weights for value in aliasing.storage(tensor).values):
            return None
        value = aliasing.current(tensor)
        return value if value.depends_on_weights else None

    def _is_a_fresh_start(self, value: Value) -> bool:
        """Whether it is a copy of weights, or an update by hand, which follows their backward."""
        ops = [op for op in ancestors(self.tape.ops, [value]) if _depends_on_weights(op)]
        sources = {op.outputs[0].name for op in ops if op.kind is Kind.WEIGHT}
        tensors = (t for t, weight in self.builder.parameters.values() if weight.name in sources)
        return all(map(_only_copies, ops)) or all(tensor.grad is not None for tensor in tensors)

    def _entering_module(self, module: nn.Module, _: Any) -> None:
        is_heard = self.listening and threading.get_ident() == self._thread
        if is_heard and self.builder.function_calls.current is None:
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


class _Deaf:
    """Without optimizer steps, nothing is made of what the tape leaves out."""

    wants_operands = False

    def operands(self, tensors: list[Tensor]) -> None: ...

    def written(self, tensors: list[Tensor]) -> None: ...

    def reduced(self, tensors: list[Tensor]) -> None: ...

    def assigned(self, parameter: Tensor, is_gradient: bool) -> None: ...

    def read(self, tensor: Tensor) -> None: ...

    def combined(self, result: Tensor, parts: list[Tensor], adds: bool) -> None: ...

    def let_go_of_nodes(self) -> None: ...
