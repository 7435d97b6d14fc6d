"""On a recorded step, hears whether anything reads the gradient that a backward has left."""

from collections.abc import Sequence

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradaudit.numerics.tensors import is_plain
from gradaudit.torch_api import private
from gradaudit.watching.events import Backward
from gradaudit.watching.tracked import Tracked


class GradientReads:
    def __init__(self) -> None:
        self._unread: dict[int, list[Backward]] = {}  # by storage
        self._guards: list[StorageWeakRef] = []  # keep a freed storage's address from being reused

    @property
    def is_listening(self) -> bool:
        return bool(self._unread)

    def listen_for(self, backward: Backward, reached: Sequence[Tracked]) -> None:
        gradients = [g for parameter in reached if (g := parameter.tensor.grad) is not None]
        if all(map(is_plain, gradients)):
            backward.gradient_was_read = False
            for gradient in gradients:
                self._guards.append(StorageWeakRef(gradient.untyped_storage()))
                self._unread.setdefault(private.storage_id(gradient), []).append(backward)

    def read(self, tensors: Sequence[Tensor]) -> None:
        for tensor in filter(is_plain, tensors):
            for backward in self._unread.pop(private.storage_id(tensor), ()):
                backward.gradient_was_read = True

    def forget(self) -> None:
        self._unread, self._guards = {}, []
