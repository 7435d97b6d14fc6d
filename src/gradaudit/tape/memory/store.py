"""The tensors of one tape. Everything else holds a handle, and loads the tensor to use it."""

from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar

from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import Geometry
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import BorrowedTensor, StoredTensor, Window

K = TypeVar("K", bound=Hashable)


class TapeTooLongError(UncheckedError):
    def __init__(self) -> None:
        super().__init__("a loss of so many operations that their list alone passes max_memory")


class TensorStore:
    """Handles that are freed together. ``bytes`` counts the copies, wherever they now are."""

    def __init__(self, budget: MemoryBudget | None = None) -> None:
        self.budget = budget or MemoryBudget()
        self.bytes = 0
        self._handles: list[StoredTensor] = []
        self._most_handles = self.budget.most_records()

    def copy(self, tensor: Tensor) -> StoredTensor:
        """Keep the tensor's present contents."""
        if len(self._handles) > self._most_handles:
            raise TapeTooLongError
        self.bytes += tensor.numel() * tensor.element_size()
        return self._own(self.budget.copy(tensor))

    def keep(self, tensor: Tensor) -> StoredTensor:
        """Take over a tensor that nothing will write to."""
        return self._own(self.budget.keep(tensor))

    def borrow(self, tensor: Tensor) -> StoredTensor:
        """Keep the tensor itself. The caller must give it back before any write to it."""
        return self._own(BorrowedTensor(tensor))

    def window(self, whole: StoredTensor, geometry: Geometry) -> StoredTensor:
        return self._own(Window(whole, geometry))

    def release(self) -> None:
        was_short = self.budget.is_spilling and self.bytes > thresholds.LEAST_TRIMMED
        for handle in self._handles:
            handle.free()
        self._handles.clear()
        if was_short:
            self.budget.return_holes()

    def _own(self, handle: StoredTensor) -> StoredTensor:
        self._handles.append(handle)
        return handle


class LoadedOnUse(Mapping[K, Tensor]):
    """Tensors by key, of which only those in use need be in memory."""

    def __init__(self, handles: dict[K, StoredTensor] | None = None) -> None:
        self.handles = {} if handles is None else handles

    def __getitem__(self, key: K) -> Tensor:
        return self.handles[key].load()

    def __contains__(self, key: object) -> bool:
        return key in self.handles

    def __iter__(self) -> Iterator[K]:
        return iter(self.handles)

    def __len__(self) -> int:
        return len(self.handles)
