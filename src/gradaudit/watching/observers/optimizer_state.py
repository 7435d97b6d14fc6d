"""Checks an optimizer's moments. Editing them between steps moves weights a step later."""

import weakref

import torch
from torch import Tensor

from gradaudit.live.tracked import Masks, Tracked, local
from gradaudit.numerics.checksums import row_checksums
from gradaudit.numerics.joined_copies import moved_together
from gradaudit.watching.events import StateEdited
from gradaudit.watching.optimizers import WatchedOptimizer


class StateObserver:
    def __init__(self) -> None:
        self._checksums: weakref.WeakKeyDictionary[WatchedOptimizer, dict[int, dict[str, Tensor]]]
        self._checksums = weakref.WeakKeyDictionary()

    def drop_all(self) -> None:
        self._checksums.clear()

    def drop(self, optimizer: WatchedOptimizer) -> None:
        self._checksums.pop(optimizer, None)

    def remember(self, optimizer: WatchedOptimizer) -> None:
        self._checksums[optimizer] = _checksums(optimizer, optimizer.parameters)

    def forget_what_changed(self, optimizer: WatchedOptimizer) -> None:
        """Stop checking the entries that a wrapper has changed, since it may keep its own there."""
        known = self._checksums.get(optimizer, {})
        present = _checksums(optimizer, optimizer.parameters)
        for parameter in optimizer.parameters:
            old, new = known.get(parameter.key, {}), present[parameter.key]
            known[parameter.key] = {k: old[k] for k in old if k in new and old[k].equal(new[k])}

    def edits(self, optimizer: WatchedOptimizer) -> list[StateEdited]:
        """Return an event for what has changed since it was remembered, and forget the state."""
        known, masks = self._checksums.pop(optimizer, {}), Masks()
        if not known:
            return []
        parameters = [parameter for parameter in optimizer.parameters if known.get(parameter.key)]
        present = _checksums(optimizer, parameters)
        for parameter in parameters:
            old, new = known[parameter.key], present[parameter.key]
            if any(key not in new or new[key].shape != old[key].shape for key in old):
                masks[parameter] = None
            elif changed := [old[k] != new[k] for k in old if not torch.equal(old[k], new[k])]:
                masks[parameter] = _rows_of(parameter.weight, changed)
        return [StateEdited(masks)] if masks else []


def _checksums(
    optimizer: WatchedOptimizer, parameters: list[Tracked]
) -> dict[int, dict[str, Tensor]]:
    """Return the row checksums of each parameter's state, on the host."""
    states = stepping.state if (stepping := optimizer.get()) else {}
    sums = {
        (parameter.key, name): row_checksums(local(item))
        for parameter in parameters
        for name, item in states.get(parameter.tensor, {}).items()
        if isinstance(item, Tensor)
    }
    by_parameter: dict[int, dict[str, Tensor]] = {parameter.key: {} for parameter in parameters}
    for (key, name), rows in zip(sums, moved_together(sums.values()), strict=True):
        by_parameter[key][name] = rows
    return by_parameter


def _rows_of(weight: Tensor, changed: list[Tensor]) -> Tensor | None:
    if weight.dim() < 2 or any(len(rows) != len(weight) for rows in changed):
        return None
    rows = torch.stack(changed).any(0)
    return rows.view(-1, *[1] * (weight.dim() - 1)).expand(weight.shape).contiguous()
