"""Notes which embedding rows and experts a batch selects, and finds gradient in the others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.live.inventory import Inventory
from gradaudit.live.tracked import Tracked, local
from gradaudit.torch_api import private
from gradaudit.watching.events import IdleRowGradient


class RowObserver:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        # By name, since under FSDP the forward uses other tensors than the optimizer does.
        self._selections: dict[str, list[Tensor]] = {}
        self._tables: set[str] = set()

    def forget(self) -> None:
        self._selections = {}

    def note_call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        """Keep the indices with which a module selects rows of its table or stack of matrices."""
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        # A subclass may shift or compute its own indices, as position embeddings do.
        if is_table and type(module).forward not in (nn.Embedding.forward, nn.EmbeddingBag.forward):
            return
        given = (*args, *kwargs.values())
        indices = [t for t in given if isinstance(t, Tensor) and t.dtype in (torch.long, torch.int)]
        if not indices:
            return
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad and parameter.dim() == (2 if is_table else 3):
                name = self._inventory.name_of(parameter)
                if name is not None:
                    self._selections.setdefault(name, []).append(indices[0].flatten().clone())
                    self._tables.update([name] if is_table else [])

    def idle_rows(
        self, reached: Sequence[Tracked], added_to: Callable[[Tracked], Tensor | None]
    ) -> tuple[bool, dict[Tracked, IdleRowGradient]]:
        """Return whether a backward's batch selected rows, and the gradient in those it did not."""
        selects_rows, found = False, {}
        for parameter in reached:
            added = added_to(parameter) if parameter.name in self._selections else None
            if added is None:
                continue
            gradient, selects_rows = local(added), True
            chosen = torch.cat(self._selections[parameter.name]).to(gradient.device)
            idle = gradient.flatten(1).any(1)
            idle[chosen[(chosen >= 0) & (chosen < len(idle))]] = False
            if idle.any():
                mask = (gradient != 0) & idle.view(-1, *[1] * (gradient.dim() - 1))
                of_table = parameter.name in self._tables
                found[parameter] = IdleRowGradient(mask, gradient.abs(), of_table)
        return selects_rows, found


def may_select_rows(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return True
    with private.no_function_modes():  # a subclass may refuse even to tell its dimensions
        return any(parameter.ndim == 3 for parameter in module.parameters(recurse=False))
