"""Checks an optimizer's moments. Editing them between steps moves weights a step later.

They are twice the size of the weights, so they are summed up only before an audited step, and
when the loop is seen to write to them.
"""

import weakref

import torch
from torch import Tensor

from gradaudit.live.tracked import Masks, Tracked, local
from gradaudit.numerics.checksums import row_checksums
from gradaudit.numerics.joined_copies import moved_together
from gradaudit.watching.events import StateEdited
from gradaudit.watching.observers.writes import memory_key
from gradaudit.watching.optimizers import WatchedOptimizer


class StateObserver:
    def __init__(self) -> None:
        self._checksums: weakref.WeakKeyDictionary[WatchedOptimizer, dict[int, dict[str, Tensor]]]
        self._checksums = weakref.WeakKeyDictionary()
        # The memory of each optimizer's state, and how many parameters had any at the time.
        self._memory: weakref.WeakKeyDictionary[WatchedOptimizer, tuple[int, set[int]]]
        self._memory = weakref.WeakKeyDictionary()
        self._own_entries: weakref.WeakKeyDictionary[WatchedOptimizer, set[str]]
        self._own_entries = weakref.WeakKeyDictionary()

    def note_own_entries(self, optimizer: WatchedOptimizer) -> None:
        """After its first step. What a wrapper adds to the state from then on is the wrapper's."""
        states = stepping.state.values() if (stepping := optimizer.get()) else ()
        self._own_entries[optimizer] = {key for s in states if isinstance(s, dict) for key in s}

    def drop_all(self) -> None:
        self._checksums.clear()

    def drop(self, optimizer: WatchedOptimizer) -> None:
        self._checksums.pop(optimizer, None)
        self._memory.pop(optimizer, None)

    def is_remembered(self, optimizer: WatchedOptimizer) -> bool:
        return optimizer in self._checksums

    def before_write(self, optimizer: WatchedOptimizer, tensors: list[Tensor]) -> None:
        """Remember its state if this write, between two of its steps, is about to change that."""
        stepping = optimizer.get()
        if stepping is None or optimizer.record is not None or optimizer.is_partitioned:
            return
        if self._memory.get(optimizer, (None,))[0] != len(stepping.state):
            states, own = stepping.state.values(), self._own_entries.get(optimizer, ())
            entries = (state.get(key) for state in states if isinstance(state, dict) for key in own)
            keys = {memory_key(item) for item in entries if isinstance(item, Tensor)}
            self._memory[optimizer] = len(stepping.state), keys
        is_hit = not self._memory[optimizer][1].isdisjoint(map(memory_key, tensors))
        if is_hit and not self.is_remembered(optimizer):
            self.remember(optimizer)

    def remember(self, optimizer: WatchedOptimizer) -> None:
        self._checksums[optimizer] = _checksums(optimizer, optimizer.parameters)

    def forget_what_changed(self, optimizer: WatchedOptimizer) -> None:
        """Stop checking the entries that a wrapper has changed, since it may keep its own there."""
        if (known := self._checksums.get(optimizer)) is None:
            return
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
