"""A recording without a model or an optimizer to say which tensors are the weights.

Every leaf that requires a gradient is one. The tape also holds the code that set the weights up,
so what that code left behind must not pass for a part of the loss.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gradaudit.tape.graph import Kind, Op, Value, ancestors
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.watching.audits.live_recording import LiveRecording
from gradaudit.watching.inventory import Inventory, unique_name
from gradaudit.watching.tracked import Tracked

_COPIES = frozenset({"clone", "_to_copy", "copy"})


class LeafRecording(LiveRecording):
    def __init__(self, budget: MemoryBudget) -> None:
        self._names: dict[int, str] = {}  # of the leaves, which the builder keeps alive
        self._tracked: dict[str, Tracked] = {}
        self.met_module_state = False
        super().__init__(self._name_of, budget, None, _Deaf())

    def start(self) -> None:
        if self._stack is None:
            super().start()
            assert self._stack is not None
            self._stack.enter_context(applied({Patch.BEFORE_ANY_MODULE: self._entering_module}))

    def end_for(
        self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None], inputs: Sequence[Tensor]
    ) -> None:
        """Keep as weights the present values of ``inputs``, or else of all leaves not frozen."""
        for value in self._weight_values():
            if value.name is not None and value is not self.tape.weights[value.name]:
                self._retired[value] = value.name
                value.depends_on_weights, value.name = False, None
        leaves = inputs or [t for t, _ in self.builder.parameters.values() if t.requires_grad]
        self.restrict_to(self._names.get(id(leaf)) for leaf in leaves)
        self.end_at(roots, seeds)

    def name_weights(self, inventory: Inventory) -> dict[str, Tracked]:
        """Name those that the loss depends on. When they were met, most had no variable yet."""
        tape = self.tape
        used = {op.outputs[0].name for op in ancestors(tape.live, tape.seeds) if op.outputs}
        used |= tape.unrecorded
        parameters = self.builder.parameters.values()
        tensors = [tensor for tensor, value in parameters if value.name in used - {None}]
        for parameter in inventory.track(tensors):
            provisional = self._names[parameter.key]
            if provisional not in self._tracked:
                name = unique_name(parameter.name, set(self._tracked))
                self._rename(provisional, name)
                self._names[parameter.key], self._tracked[name] = name, parameter
                parameter.name = name
        return {
            name: self._tracked[name] for name in map(self._names.__getitem__, map(id, tensors))
        }

    def _rename(self, old: str, new: str) -> None:
        tape = self.tape
        tape.weights[new] = tape.weights.pop(old)
        tape.weights[new].name = new
        tape.unrecorded = {new if name == old else name for name in tape.unrecorded}
        self._retired = {v: new if name == old else name for v, name in self._retired.items()}

    def _weight_values(self) -> list[Value]:
        return [op.outputs[0] for op in self.tape.ops if op.kind is Kind.WEIGHT]

    def _name_of(self, leaf: Tensor) -> str | None:
        if id(leaf) not in self._names and leaf.requires_grad and self._is_a_weight(leaf):
            self._names[id(leaf)] = f"<leaf {len(self._names)}>"
        return self._names.get(id(leaf))

    def _is_a_weight(self, leaf: Tensor) -> bool:
        """A leaf that is computed from weights cuts their graph, unless it is a copy of them or
        an update by hand, which follows their backward.
        """
        if isinstance(leaf, nn.Parameter):
            return True
        value = self.builder.aliasing.known(leaf)
        if value is None or not value.depends_on_weights:
            return True
        ops = [op for op in ancestors(self.tape.ops, [value]) if _depends_on_weights(op)]
        sources = {op.outputs[0].name for op in ops if op.kind is Kind.WEIGHT}
        tensors = (t for t, weight in self.builder.parameters.values() if weight.name in sources)
        return all(map(_only_copies, ops)) or all(tensor.grad is not None for tensor in tensors)

    def _entering_module(self, module: nn.Module, _: Any) -> None:
        if self.listening and self.builder.function_calls.current is None:
            self.safely_unobserved(self._take_buffers_for_constants, module)

    def _take_buffers_for_constants(self, module: nn.Module) -> None:
        """Running statistics and memory banks are state, however an earlier call computed them."""
        aliasing = self.builder.aliasing
        for buffer in module.buffers(recurse=False):
            value = None if buffer.requires_grad else aliasing.known(buffer)
            if value is not None and value.depends_on_weights:
                aliasing.adopt(buffer, borrow=False)
                self.met_module_state = True


def _depends_on_weights(op: Op) -> bool:
    return any(value.depends_on_weights for value in op.outputs)


def _only_copies(op: Op) -> bool:
    return op.kind in (Kind.WEIGHT, Kind.VIEW, Kind.DETACH) or op.traits.name in _COPIES


class _Deaf:
    """Without optimizer steps, nothing is made of what the tape leaves out."""

    wants_operands = False

    def operands(self, tensors: list[Tensor]) -> None: ...

    def written(self, tensors: list[Tensor]) -> None: ...

    def assigned(self, parameter: Tensor, is_gradient: bool) -> None: ...

    def read(self, tensor: Tensor) -> None: ...

    def combined(self, result: Tensor, parts: list[Tensor], adds: bool) -> None: ...
