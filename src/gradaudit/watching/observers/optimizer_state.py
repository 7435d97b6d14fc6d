"""Follows an optimizer's moments: editing them between steps moves weights a step later."""

import weakref

import torch
from torch import Tensor

from gradaudit.numerics.checksums import row_checksums
from gradaudit.watching.events import StateEdited
from gradaudit.watching.phase import Phase
from gradaudit.watching.tracked import Masks, Tracked, local


class StateObserver:
    def __init__(self) -> None:
        self._checksums: weakref.WeakKeyDictionary[Phase, dict[int, dict[str, Tensor]]]
        self._checksums = weakref.WeakKeyDictionary()

    def drop_all(self) -> None:
        self._checksums.clear()

    def drop(self, phase: Phase) -> None:
        self._checksums.pop(phase, None)

    def remember(self, phase: Phase) -> None:
        self._checksums[phase] = {p.key: _checksums(phase, p) for p in phase.parameters}

    def forget_what_changed(self, phase: Phase) -> None:
        """A wrapper may keep entries of its own in the state, and is trusted with them."""
        known = self._checksums.get(phase, {})
        for parameter in phase.parameters:
            old, new = known.get(parameter.key, {}), _checksums(phase, parameter)
            known[parameter.key] = {k: old[k] for k in old if k in new and old[k].equal(new[k])}

    def edits(self, phase: Phase) -> StateEdited | None:
        """What has changed since it was remembered. It is then forgotten."""
        known, masks = self._checksums.pop(phase, {}), Masks()
        if not known:
            return None
        for parameter in phase.parameters:
            if not known.get(parameter.key):
                continue
            old, new = known[parameter.key], _checksums(phase, parameter)
            if any(key not in new or new[key].shape != old[key].shape for key in old):
                masks[parameter] = None
            elif changed := [old[k] != new[k] for k in old if not torch.equal(old[k], new[k])]:
                masks[parameter] = _rows_of(parameter.weight, changed)
        return StateEdited(masks) if masks else None


def _checksums(phase: Phase, parameter: Tracked) -> dict[str, Tensor]:
    state = phase.optimizer.state.get(parameter.tensor, {}) if phase.optimizer else {}
    return {
        key: row_checksums(local(item)) for key, item in state.items() if isinstance(item, Tensor)
    }


def _rows_of(weight: Tensor, changed: list[Tensor]) -> Tensor | None:
    if weight.dim() < 2 or any(len(rows) != len(weight) for rows in changed):
        return None
    rows = torch.stack(changed).any(0)
    return rows.view(-1, *[1] * (weight.dim() - 1)).expand(weight.shape).contiguous()
