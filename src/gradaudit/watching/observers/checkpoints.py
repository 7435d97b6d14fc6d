"""Notes when an optimizer's state is saved and loaded, and tells when a resume has lost it.

Loading an empty state can be right: libraries do it to move a new optimizer to its device, and
people to start again. What counts is whether the weights are as young as the state.
"""

import weakref
from dataclasses import dataclass

from torch import Tensor

from gradaudit.live.tracked import Masks, Tracked, local
from gradaudit.numerics.checksums import checksums
from gradaudit.tape.flags import Flag, either, read_together
from gradaudit.tape.origin import Origin
from gradaudit.watching.events import StateMissing
from gradaudit.watching.optimizers import WatchedOptimizer

_MOST_SAVED_TENSORS = 100_000  # whose checksums are kept, to recognise them when they are loaded


@dataclass
class _Load:
    origin: Origin
    brought_state: bool
    brought_nothing: bool  # for any parameter, and not to undo this optimizer's own steps


@dataclass
class _EmptySave:
    """An optimizer's own state, from before its first step."""

    weights: list[int]
    steps: int


class CheckpointObserver:
    def __init__(self) -> None:
        self.has_loaded = False
        self._had_state: dict[int, bool] = {}  # by the checksum of the weights at the time
        self._empty_saves: weakref.WeakKeyDictionary[WatchedOptimizer, _EmptySave]
        self._empty_saves = weakref.WeakKeyDictionary()

    def saved(self, optimizer: WatchedOptimizer) -> None:
        weights = _checksums(optimizer)
        with_state = _have_state(optimizer, optimizer.parameters)
        if not any(with_state):
            self._empty_saves[optimizer] = _EmptySave(weights, optimizer.steps)
        if len(self._had_state) > _MOST_SAVED_TENSORS:
            self._had_state.clear()
        self._had_state.update(zip(weights, with_state, strict=True))

    def loaded(self, optimizer: WatchedOptimizer) -> None:
        with_state = _have_state(optimizer, optimizer.parameters)
        own = None if any(with_state) else self._empty_saves.get(optimizer)
        if own is not None and (
            optimizer.steps > own.steps or own.weights == _checksums(optimizer)
        ):
            return  # a reset, or a round trip
        origin, self.has_loaded = Origin.here(), True
        for parameter, brought in zip(optimizer.parameters, with_state, strict=True):
            parameter.observed[_Load] = _Load(origin, brought, not any(with_state))

    def missing_state(self, optimizer: WatchedOptimizer) -> list[StateMissing]:
        """Before a step, return an event for the state that the last load should have brought."""
        missing, origin = Masks(), None
        loads: dict[Tracked, _Load] = {
            p: p.observed.pop(_Load) for p in optimizer.parameters if _Load in p.observed
        }
        have_state = _have_state(optimizer, list(loads))
        without_state = [p for p, has_state in zip(loads, have_state, strict=True) if not has_state]
        sums = checksums(parameter.weight for parameter in without_state)
        for parameter, checksum in zip(without_state, sums, strict=True):
            load = loads[parameter]
            was_trained = self._had_state.get(checksum, load.brought_nothing)
            if load.brought_state or was_trained:
                missing[parameter], origin = None, load.origin
        return [StateMissing(missing, origin)] if missing else []


def _have_state(optimizer: WatchedOptimizer, parameters: list[Tracked]) -> list[bool]:
    """Return whether each has state. Moments of zeros are a template that nothing has filled."""

    def is_filled(parameter: Tracked) -> Flag:
        state = stepping.state.get(parameter.tensor, {}) if (stepping := optimizer.get()) else {}
        moments = [item for item in state.values() if isinstance(item, Tensor) and item.dim()]
        return either(map(local, moments)) if moments else bool(state)

    return read_together(map(is_filled, parameters))


def _checksums(optimizer: WatchedOptimizer) -> list[int]:
    return checksums(parameter.weight for parameter in optimizer.parameters)
