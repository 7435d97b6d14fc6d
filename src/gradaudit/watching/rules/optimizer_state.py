"""Follows an optimizer's moments: editing them between steps moves weights a step later."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.numerics.affected_weights import whole_tensors
from gradaudit.numerics.tensors import is_plain
from gradaudit.report.finding import Severity
from gradaudit.watching.inventory import local
from gradaudit.watching.run_log import RunLog


class StateCheck:
    covers = "the optimizer's state"

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._checksums: dict[tuple[int, str], list[int]] = {}

    def forget(self) -> None:
        self._checksums = {}

    def remember(self, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            state = optimizer.state.get(parameter, {})
            moments = [local(item) for item in state.values() if isinstance(item, Tensor)]
            self._checksums[id(optimizer), name] = [_checksum(m) for m in moments if m.dim()]

    def compare(self, optimizer: Optimizer, parameters: Mapping[str, Tensor], step: int) -> None:
        known = {n: p for n, p in parameters.items() if (id(optimizer), n) in self._checksums}
        before = {name: self._checksums[id(optimizer), name] for name in known}
        self.remember(optimizer, known)
        edited = {n: p for n, p in known.items() if before[n] != self._checksums[id(optimizer), n]}
        if edited:
            summary = "the optimizer's state for {weights} was changed between steps"
            finding = whole_tensors(edited).finding("weights-changed", Severity.ERROR, summary)
            self._log.observe(finding, step, "state")


def _checksum(tensor: Tensor) -> int:
    """A sum of the bits, which is the same on any device."""
    if not is_plain(tensor):
        return 0
    word = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return int(tensor.flatten().contiguous().view(word).sum(dtype=torch.int32))
