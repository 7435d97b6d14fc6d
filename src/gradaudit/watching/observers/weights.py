"""Compares the weights with their copies. They should move at steps, and only there."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from gradaudit.live.tracked import Masks, Tracked
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import dot, rms
from gradaudit.tape.flags import select
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.watching.events import WeightsEdited
from gradaudit.watching.observers.writes import Writes
from gradaudit.watching.optimizers import Optimizers, WatchedOptimizer
from gradaudit.watching.run_log import RunLog


@dataclass
class _Copy:
    weight: StoredTensor


class WeightObserver:
    def __init__(
        self, optimizers: Optimizers, writes: Writes, log: RunLog, budget: MemoryBudget
    ) -> None:
        self.self_normalising: set[int] = set()  # keys of embeddings with a max_norm
        self._optimizers, self._writes, self._log, self._budget = optimizers, writes, log, budget

    def drop_copies(self, parameters: Iterable[Tracked]) -> None:
        for parameter in parameters:
            parameter.observed.pop(_Copy, None)

    def remember(self, parameters: Sequence[Tracked]) -> None:
        self._writes.forget_weights(parameters)
        for parameter in parameters:
            can_move = parameter.tensor.requires_grad or parameter.tensor.grad is not None
            if can_move or _Copy in parameter.observed:
                parameter.observed[_Copy] = _Copy(self._budget.copy(parameter.weight))

    def have_moved(self, parameters: Sequence[Tracked]) -> bool:
        return bool(_moved(parameters))

    def report_edits(self, optimizer: WatchedOptimizer) -> None:
        """Add an event for what has moved since it was remembered, and remember it as it is now."""
        if any(_Copy in parameter.observed for parameter in optimizer.parameters):
            self._log.covered("weights-changed", self._optimizers.step_of(optimizer))
        moved, masks, differences = _moved(optimizer.parameters), Masks(), {}
        for parameter in moved:
            old, new = parameter.observed[_Copy].weight.load(), parameter.weight
            alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
            if not alike or parameter.key in self.self_normalising or not (old != new).any():
                continue
            if _is_rounding(old, new):
                self._log.note("between some steps, weights changed in their last bits alone")
            else:
                masks[parameter], differences[parameter] = old != new, new - old
        if masks:
            origin = self._writes.line_of_weight_edit(masks)
            optimizer.events.append(WeightsEdited(masks, origin, differences=differences))
        self.remember([p for p in optimizer.parameters if p in moved or _Copy not in p.observed])

    def trust(self, optimizer: WatchedOptimizer, title: str) -> None:
        """Accept what an optimizer with a rule of its own has done to the weights."""
        if moved := _moved(optimizer.parameters):
            self._log.note(f"the update rule of {title} was trusted")
            self.remember(list(moved))


def _moved(parameters: Sequence[Tracked]) -> dict[Tracked, None]:
    copied = (parameter for parameter in parameters if _Copy in parameter.observed)
    return dict.fromkeys(select(copied, lambda p: p.observed[_Copy].weight.differs_from(p.weight)))


def _is_rounding(old: Tensor, new: Tensor) -> bool:
    """Return whether the change is what is left when weights are moved away and back, as by SAM."""
    rounding, size = eps(old.dtype), rms(old)
    change = Precision.SINGLE.cast(new) - Precision.SINGLE.cast(old)
    scale = old.abs().clamp(min=max(size, thresholds.SMALLEST_WEIGHT_SCALE))
    if not (change.abs() <= thresholds.ROUNDINGS_OF_A_SUM * rounding * scale).all():
        return False
    if not is_low_precision(rounding):
        return True
    # In 16 bits a real edit can be as small. But it would lean one way, or move a few elements
    # by more than their own last bit.
    last_bit = rounding * old.abs().clamp(min=thresholds.SMALLEST_WEIGHT_SCALE)
    widespread = int(change.count_nonzero()) >= thresholds.LEAST_SHARE_MOVING * old.numel()
    if not widespread and (change.abs() > last_bit).any():
        return False
    lean = abs(float(dot(change, old).sum())) / (float(dot(old, old).sum()) or 1.0)
    by_chance = thresholds.ROUNDINGS_OF_A_SUM / math.sqrt(old.numel())
    return lean <= rounding * by_chance
