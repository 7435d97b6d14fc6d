"""On a recorded step, notes whether anything reads the gradient that a backward has left."""

from collections.abc import Sequence

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradaudit.live.tracked import Tracked
from gradaudit.numerics.tensors import is_plain
from gradaudit.torch_api import private
from gradaudit.watching.events import Backward, GradientFates


class GradientReads:
    def __init__(self, fates: GradientFates) -> None:
        self._fates = fates
        self.unread: dict[int, list[Backward]] = {}  # by storage
        self._guards: list[StorageWeakRef] = []  # keep a freed storage's address from being reused

    def listen_for(self, backward: Backward, reached: Sequence[Tracked]) -> None:
        gradients = [g for parameter in reached if (g := parameter.tensor.grad) is not None]
        if all(map(is_plain, gradients)):
            self._fates.note_read(backward, False)
            for gradient in gradients:
                self._guards.append(StorageWeakRef(gradient.untyped_storage()))
                self.unread.setdefault(private.storage_id(gradient), []).append(backward)

    def read(self, tensors: Sequence[Tensor]) -> None:
        for tensor in filter(is_plain, tensors):
            for backward in self.unread.pop(private.storage_id(tensor), ()):
                self._fates.note_read(backward, True)

    def forget(self) -> None:
        self.unread, self._guards = {}, []
