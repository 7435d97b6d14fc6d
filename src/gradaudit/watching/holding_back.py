"""Makes a refused step leave no trace. No hook can cancel the call of ``step`` itself."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.live.tracked import numbers_of
from gradaudit.numerics.tensors import is_dense_block, overwrite
from gradaudit.tape.flags import select
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.torch_api import private
from gradaudit.torch_api.optimizers import parameters_of

# How many steps of each optimizer any guard has held back. A watch around that guard must know.
_held_back_steps: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()


def steps_held_back(optimizer: Optimizer | None) -> int:
    return 0 if optimizer is None else _held_back_steps.get(optimizer, 0)


class HeldBackUpdate:
    """Hides the gradients from one call of ``step``.

    torch's own optimizers pass over a parameter without a gradient, its state and decay too.
    Another rule may not, or may fail on None. It gets zeros, and what it does is then undone.
    Only its clearing of gradients stands, since the loop may rely on that. The zeros are -0.0, so
    that this shows.
    """

    def __init__(self, optimizer: Optimizer, budget: MemoryBudget) -> None:
        self._optimizer, self._budget = optimizer, budget
        self._gradients = {p: p.grad for p in parameters_of(optimizer) if p.grad is not None}
        self._has_given_zeros = False
        self._hidden: dict[Tensor, Tensor | None] = {}
        self._tensors: list[tuple[Tensor, StoredTensor]] = []
        self._tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        _held_back_steps[optimizer] = steps_held_back(optimizer) + 1

    def hide_gradients(self, optimizer: Optimizer) -> None:
        """Set the gradients to None, for a step of torch's own. ``show_gradients`` follows it."""
        with private.unobserved():
            for parameter in parameters_of(optimizer):
                self._hidden.setdefault(parameter, parameter.grad)
                parameter.grad = None

    def show_gradients(self) -> None:
        with private.unobserved():
            while self._hidden:
                parameter, gradient = self._hidden.popitem()
                parameter.grad = gradient

    def zero_gradients(self) -> None:
        """Give the step zeros. On a full card the gradients themselves are saved and cleared."""
        in_place = []
        with private.unobserved():
            for parameter, gradient in self._gradients.items():
                if self._budget.has_a_full_card and is_dense_block(gradient):
                    in_place.append(gradient)
                else:
                    parameter.grad = _negative_zeros_like(gradient)
            self._save(in_place)
            for gradient in in_place:
                gradient.data.zero_().neg_()
        self._has_given_zeros = True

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
        self.show_gradients()
        with private.unobserved():
            zeroed = self._zeroed_by_the_step()
            for tensor, saved in self._tensors:
                for old, new in saved.parts_beside(tensor):
                    overwrite(new, old)
            for table, entries in self._tables:
                table.clear()
                table.update(entries)
            for parameter in parameters_of(self._optimizer):
                if parameter.grad is not None:
                    parameter.grad = self._gradients.get(parameter)
            discard_gradients(zeroed, keeps_tensors=True)

    def _zeroed_by_the_step(self) -> list[Tensor]:
        """Return the parameters whose gradient has gone from -0.0 to 0.0."""
        if not self._has_given_zeros:
            return []
        given = {p: numbers_of(p.grad) for p in self._gradients if p.grad is not None}
        not_zeroed = set(select(given, lambda p: given[p].real.signbit() | (given[p] != 0)))
        return [parameter for parameter in given if parameter not in not_zeroed]

    def _save(self, tensors: Iterable[Tensor]) -> None:
        self._tensors += [(tensor, self._budget.copy(tensor)) for tensor in tensors]


def _negative_zeros_like(gradient: Tensor) -> Tensor:
    if not gradient.is_sparse:
        return torch.zeros_like(gradient).neg_()
    zeros = gradient.coalesce().clone()
    zeros.values().zero_().neg_()
    return zeros


def discard_gradients(parameters: Iterable[Tensor], keeps_tensors: bool) -> None:
    """Clear gradients so that nothing applies them later. An update by hand needs tensors."""
    with private.unobserved():
        for parameter in parameters:
            if keeps_tensors and parameter.grad is not None:
                parameter.grad.zero_()
            else:
                parameter.grad = None
