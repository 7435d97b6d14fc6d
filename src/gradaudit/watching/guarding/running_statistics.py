"""A NaN batch spoils a batch norm's statistics in the forward pass, long before the step."""

from torch import Tensor

from gradaudit.numerics.tensors import overwrite
from gradaudit.torch_api import private
from gradaudit.watching.finiteness import Finiteness
from gradaudit.watching.inventory import Inventory


class RunningStatistics:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._buffers: list[Tensor] = []
        self._copies: list[Tensor] = []

    def remember(self, looks_for_modules: bool) -> None:
        """Before a step's forward pass."""
        if looks_for_modules:
            modules = (module for model in self._inventory.models for module in model.modules())
            norms = [module for module in modules if getattr(module, "track_running_stats", False)]
            buffers = (buffer for norm in norms for buffer in norm.buffers(recurse=False))
            self._buffers = [buffer for buffer in buffers if type(buffer) is Tensor]  # not lazy
            self._copies = [buffer.clone() for buffer in self._buffers]
        elif self._buffers:
            private.copy_all(self._copies, self._buffers)

    def restore_if_spoiled(self) -> None:
        floating = [buffer for buffer in self._buffers if buffer.is_floating_point()]
        if Finiteness(floating).spoiled():
            for buffer, copy in zip(self._buffers, self._copies, strict=True):
                overwrite(buffer, copy)
