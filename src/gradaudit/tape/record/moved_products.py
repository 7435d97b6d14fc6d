"""Matrix products and convolutions at moved weights, worked out once for two uses."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradaudit.numerics.tensors import is_dense_block
from gradaudit.tape.graph import Kind, Op
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.operators import PRODUCTS


class MovedProducts:
    """Results of a replay, for a second call of the loss that only needs its values to move.

    They are most of what a forward costs. One that is missing is simply computed again.
    """

    def __init__(self) -> None:
        self._results: dict[Op, StoredTensor] = {}

    def offer(self, op: Op, outputs: list[Tensor], budget: MemoryBudget) -> None:
        if op.traits.name not in PRODUCTS or op.written or op.kind is not Kind.COMPUTE:
            return
        result, value = outputs[0], op.outputs[0]
        if (
            value.depends_on_weights
            and value.stored is not None
            and is_dense_block(result)
            and result.stride() == value.stored.stride()
            and budget.has_room_for(result)  # a spill would cost more than it saves
        ):
            self._results[op] = budget.keep(result)

    def take(self, op: Op, args: Sequence[Any]) -> Tensor | None:
        """The caller owns the result, and may write to it."""
        stored = self._results.pop(op, None)
        if stored is None or stored.is_spilled:
            return None
        # A mask may now select other rows, and the user's kernels trust the shapes that they get.
        shapes = [argument.shape for argument in args if isinstance(argument, Tensor)]
        return stored.load() if shapes == [value.shape for value in op.inputs] else None

    def clear(self) -> None:
        self._results.clear()
