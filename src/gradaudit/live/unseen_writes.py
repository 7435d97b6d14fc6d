"""Notices writes that no operator declared, without a wait for the device at each operand.

A recording holds each operand against its snapshot. Where nothing is known to write unseen, the
answers stay on the device until the loss is complete. If one then differs, the tape is wrong and
cannot be made again, so that backward goes unaudited and later recordings ask at once.
"""

from torch import Tensor

from gradaudit.tape.flags import AnyFlag, as_small_mask
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.record.aliasing import StorageState
from gradaudit.tape.record.builder import TapeBuilder


class LateComparisons:
    def __init__(self, builder: TapeBuilder) -> None:
        self.is_open = True
        self._builder = builder
        self._differences = AnyFlag()
        self._calls_seen = 0
        self._maybe_written: set[StorageState] = set()  # by operators that need not say so

    def takes(self, stored: StoredTensor, tensor: Tensor, storage: StorageState) -> bool:
        """Return whether this comparison is left for later. If not, the caller makes it now."""
        if tensor.is_cpu or not self.is_open:
            return False
        self._follow_the_tape()
        if not self.is_open or storage.memory_owner or storage in self._maybe_written:
            return False
        differs = stored.differs_from(tensor)
        if isinstance(differs, bool):
            return not differs
        self._differences.add(as_small_mask(differs))
        return True

    def found_a_write(self) -> bool:
        return self._differences.read()

    def _follow_the_tape(self) -> None:
        """Close once a Function has run or a pointer was taken, since either may write anywhere."""
        builder = self._builder
        in_functions = builder.function_calls.current or builder.tape.function_calls
        if in_functions or builder.exposed:
            self.is_open = False
        for op in builder.calls[self._calls_seen :]:
            if op.traits.writes_undeclared or not op.traits.builtin:
                # A batch norm writes to its statistics, and never to its first operand.
                operands = op.inputs[1:] if op.traits.builtin else op.inputs
                self._maybe_written.update(builder.aliasing.places[v][0] for v in operands)
        self._calls_seen = len(builder.calls)
