"""Makes a refused step leave no trace. No hook can cancel the call of ``step`` itself."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.live.inventory import Inventory
from gradaudit.numerics.tensors import is_dense_block, overwrite
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.torch_api import private
from gradaudit.torch_api.optimizers import parameters_of
from gradaudit.watching.finiteness import Finiteness


class HeldBackUpdate:
    """Hides the gradients from one call of ``step``.

    torch's own optimizers pass over a parameter without a gradient, its state and decay too.
    Another rule may not, or may fail on None. It gets zeros, and what it does is then undone.
    """

    def __init__(self, optimizer: Optimizer, budget: MemoryBudget) -> None:
        self._optimizer, self._budget = optimizer, budget
        self._gradients = [(parameter, parameter.grad) for parameter in parameters_of(optimizer)]
        self._tensors: list[tuple[Tensor, StoredTensor]] = []
        self._tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = []

    def hide_gradients(self, optimizer: Optimizer) -> None:
        with private.unobserved():
            for parameter in parameters_of(optimizer):
                parameter.grad = None

    def zero_gradients(self) -> None:
        """Give the step zeros. On a full card the gradients themselves are saved and cleared."""
        cleared = []
        with private.unobserved():
            for parameter, gradient in self._gradients:
                if gradient is None:
                    continue
                if self._budget.has_a_full_card and is_dense_block(gradient):
                    cleared.append(gradient)
                else:
                    parameter.grad = torch.zeros_like(gradient)
            self._save(cleared)
            for gradient in cleared:
                gradient.data.zero_()

    def save_weights_and_state(self) -> None:
        optimizer = self._optimizer
        tables = [optimizer.state, *optimizer.state.values(), *optimizer.param_groups]
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        entries = [list(saved.values()) for _, saved in self._tables[1:]]
        tensors = (leaf for leaf in private.tree_leaves(entries) if isinstance(leaf, Tensor))
        with private.unobserved():
            self._save(tensors)

    def undo(self) -> None:
        """Put weights, state and gradients back, as they are after a step that a scaler skips."""
        with private.unobserved():
            for tensor, saved in self._tensors:
                for old, new in saved.parts_beside(tensor):
                    overwrite(new, old)
            for table, entries in self._tables:
                table.clear()
                table.update(entries)
            for parameter, gradient in self._gradients:
                parameter.grad = gradient

    def _save(self, tensors: Iterable[Tensor]) -> None:
        self._tensors += [(tensor, self._budget.copy(tensor)) for tensor in tensors]


def discard_gradients(parameters: Iterable[Tensor], keeps_tensors: bool) -> None:
    """Clear gradients so that nothing applies them later. An update by hand needs tensors."""
    with private.unobserved():
        for parameter in parameters:
            if keeps_tensors and parameter.grad is not None:
                parameter.grad.zero_()
            else:
                parameter.grad = None


class RunningStatistics:
    """Repairs a batch norm's statistics, which a NaN batch spoils long before the step."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._buffers: list[Tensor] = []
        self._copies: list[Tensor] = []

    def remember(self, looks_for_modules: bool) -> None:
        """Copy the statistics, before a step's forward pass."""
        if looks_for_modules:
            modules = (module for model in self._inventory.models for module in model.modules())
            norms = [module for module in modules if getattr(module, "track_running_stats", False)]
            buffers = (buffer for norm in norms for buffer in norm.buffers(recurse=False))
            self._buffers = [buffer for buffer in buffers if type(buffer) is Tensor]  # not lazy
            self._copies = [buffer.clone() for buffer in self._buffers]
        elif self._buffers:
            private.copy_all(self._copies, self._buffers)

    def restore_if_non_finite(self) -> None:
        floating = [buffer for buffer in self._buffers if buffer.is_floating_point()]
        if Finiteness(floating).non_finite():
            for buffer, copy in zip(self._buffers, self._copies, strict=True):
                overwrite(buffer, copy)
