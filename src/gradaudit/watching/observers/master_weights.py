"""Follows master weights: wide copies that an optimizer steps in place of the model's own.

The model's gradient must arrive at its master, and the master's value must come back to the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from gradaudit.live.tracked import Masks, Tracked, gradient_prints, weight_prints
from gradaudit.numerics import thresholds
from gradaudit.numerics.fingerprints import Fingerprints, Flags
from gradaudit.numerics.noise import eps
from gradaudit.numerics.readings import Numbers
from gradaudit.report.intent import current_mark
from gradaudit.tape.origin import Origin
from gradaudit.watching import events
from gradaudit.watching.events import Backward
from gradaudit.watching.observers.gradient_changes import Change, explain
from gradaudit.watching.observers.gradients import GradientObserver, history_of
from gradaudit.watching.observers.weights import is_rounding
from gradaudit.watching.optimizers import Optimizers, WatchedOptimizer

_STEPS_TO_FIND_THE_MODEL = 3  # an optimizer's first; a scaler may have spoiled one or two
_MOST_MICRO_BATCHES = 256


@dataclass
class _Delivered:
    """What a model's gradient has held since its master's last step, each time it was cleared."""

    parts: list[Fingerprints] = field(default_factory=list)


class MasterWeights:
    def __init__(self, optimizers: Optimizers, gradients: GradientObserver) -> None:
        self.last_load: Origin | None = None  # of a model's weights, since the last step
        self._optimizers, self._gradients = optimizers, gradients
        self._backwards: list[Backward] = []  # that have reached weights which may have masters
        self._model_prints: dict[int, Fingerprints] = {}  # by the numbers of optimizers

    def after_backward(self, backward: Backward, reached: Sequence[Tracked]) -> None:
        watched = self._optimizers.watched
        is_searching = backward.is_by_hand and any(map(_may_hold_masters, watched))
        if not (is_searching or any(optimizer.masters for optimizer in watched)):
            return
        self._backwards = [*self._backwards[-_MOST_MICRO_BATCHES:], backward]
        for parameter in reached:
            history, delivered = history_of(parameter), _delivered_to(parameter)
            earlier = delivered.parts if history.began_empty else delivered.parts[:-1]
            delivered.parts = [*earlier[-_MOST_MICRO_BATCHES:], *filter(None, [history.prints])]

    def receive_gradients(self, optimizer: WatchedOptimizer) -> None:
        """Hold each master's gradient against its model's, and follow it from here as any other."""
        if not self._backwards:
            return
        if _may_hold_masters(optimizer):
            self._find_models(optimizer)
        due = {m: own for own, m in optimizer.masters.items() if _delivered_to(own).parts}
        due = {master: own for master, own in due.items() if master.tensor.grad is not None}
        if not due:
            return
        now, mark = gradient_prints(due, with_norms=True), current_mark()
        changes = [
            _Handover(
                master, now, now, rounding=eps(own.tensor.dtype), model=own.key, parts=_take(own)
            )
            for master, own in due.items()
        ]
        optimizer.add_later(partial(explain, changes, None, mark))
        self._gradients.accept(list(due), source=self._backwards[-1])

    def before_update(self, optimizer: WatchedOptimizer) -> None:
        """Add an event if the loss was computed from other weights than the masters hold."""
        self.receive_gradients(optimizer)
        masters, origin = dict(optimizer.masters), self.last_load
        self.last_load = None
        if not masters:
            return
        self._backwards = []
        self._gradients.mark_used(optimizer, masters)
        found, earlier = weight_prints(masters), self._model_prints.get(optimizer.number)
        due = Fingerprints((own.key, m.weight.to(own.tensor.dtype)) for own, m in masters.items())
        self._model_prints[optimizer.number] = found
        for parameter in masters:
            parameter.ever_stepped = True
            _take(parameter)

        def find() -> list[events.MastersApart]:
            is_left_behind = earlier is not None and found.equals(earlier)
            apart: Masks = {}
            for parameter in () if found.equals(due) else masters:
                own, expected = found.of(parameter.key), due.of(parameter.key)
                is_close = is_rounding(expected, own, eps(parameter.tensor.dtype))
                if not is_close or (is_left_behind and not np.array_equal(own, expected)):
                    apart[parameter] = None
            return [events.MastersApart(apart, origin, None)] if apart else []

        optimizer.add_later(find)

    def _find_models(self, optimizer: WatchedOptimizer) -> None:
        """Pair each parameter that has a gradient from no backward with the one that it copies."""
        masters = [
            p for p in optimizer.parameters if p.tensor.grad is not None and not p.ever_reached
        ]
        models = [p for p in self._optimizers.by_hand.parameters if _delivered_to(p).parts]
        if not (masters and models):
            return
        gradients, weights = gradient_prints(masters), weight_prints([*masters, *models])
        pairs = {}
        for master in masters:
            alike = [p for p in models if p.tensor.shape == master.tensor.shape and p not in pairs]
            likeness = {p: _likeness(master, p, gradients, weights) for p in alike}
            if (
                alike
                and max(likeness[best := max(alike, key=likeness.__getitem__)])
                > thresholds.NEARLY_ALL
            ):
                pairs[best] = master
        if len(pairs) == len(masters):
            self._optimizers.follow_masters(optimizer, pairs, self._backwards)


@dataclass(frozen=True, eq=False)
class _Handover(Change):
    """A master's gradient, which should be the sum of what its model's has held."""

    model: int = 0
    parts: Sequence[Fingerprints] = ()

    @property
    def old(self) -> Numbers:
        return _total(self.parts, self.model)

    def beyond(self, old: Numbers, new: Numbers, factor: float) -> Flags:
        """Micro-batches cancel, so an element's rounding goes by the largest and not by its own."""
        allowed = thresholds.ROUNDINGS_OF_A_SUM * self.rounding * np.abs(new).max(initial=0)
        is_close = np.abs(new - old * (factor if factor > 0 else 1.0)) <= allowed
        flags: Flags = super().beyond(old, new, factor) & ~is_close
        return flags


def _may_hold_masters(optimizer: WatchedOptimizer) -> bool:
    is_new = not optimizer.masters and optimizer.steps < _STEPS_TO_FIND_THE_MODEL
    return is_new and not any(parameter.ever_reached for parameter in optimizer.parameters)


def _delivered_to(parameter: Tracked) -> _Delivered:
    delivered: _Delivered = parameter.observed.setdefault(_Delivered, _Delivered())
    return delivered


def _take(parameter: Tracked) -> list[Fingerprints]:
    delivered: _Delivered = parameter.observed.pop(_Delivered, _Delivered())
    return delivered.parts


def _total(parts: Sequence[Fingerprints], key: int) -> Numbers:
    total: Numbers = np.sum([part.of(key) for part in parts], axis=0)
    return total


def _likeness(
    master: Tracked, model: Tracked, gradients: Fingerprints, weights: Fingerprints
) -> tuple[float, float]:
    """Return the cosines between their gradients and between their weights."""
    own = _total(_delivered_to(model).parts, model.key)
    by_gradient = round(_cosine(gradients.of(master.key), own), 2)
    return by_gradient, _cosine(weights.of(master.key), weights.of(model.key))


@np.errstate(all="ignore")
def _cosine(first: Numbers, second: Numbers) -> float:
    if not (first.any() or second.any()):
        return 1.0
    first, second = first.astype(np.float64), second.astype(np.float64)
    return float(np.nan_to_num(first @ second / np.linalg.norm(first) / np.linalg.norm(second)))
