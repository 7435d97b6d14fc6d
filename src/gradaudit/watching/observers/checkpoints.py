"""Hears an optimizer's state being saved and loaded, and tells when a resume has lost it.

Loading an empty state can be right: libraries do it to move a new optimizer to its device, and
people to start again. What counts is whether the weights are as young as the state.
"""

import weakref
from dataclasses import dataclass

from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.checksums import checksums
from gradaudit.tape.flags import Flag, either, read_together
from gradaudit.tape.origin import Origin
from gradaudit.watching.events import StateMissing
from gradaudit.watching.phase import Phase
from gradaudit.watching.tracked import Tracked, local


@dataclass
class _Load:
    origin: Origin
    brought_state: bool
    brought_nothing: bool  # for any parameter, and not to undo this optimizer's own steps


@dataclass
class _EmptySave:
    """An optimizer's own state, from before its first step."""

    weights: list[int]
    updates: int


class CheckpointObserver:
    def __init__(self) -> None:
        self._has_loaded = False
        self._had_state: dict[int, bool] = {}  # by the checksum of the weights at the time
        self._empty_saves: weakref.WeakKeyDictionary[Phase, _EmptySave]
        self._empty_saves = weakref.WeakKeyDictionary()

    def saved(self, phase: Phase) -> None:
        weights = _checksums(phase)
        with_state = _have_state(phase, phase.parameters)
        if not any(with_state):
            self._empty_saves[phase] = _EmptySave(weights, phase.updates)
        if len(self._had_state) > thresholds.MOST_SAVED_TENSORS:
            self._had_state.clear()
        self._had_state.update(zip(weights, with_state, strict=True))

    def loaded(self, phase: Phase) -> None:
        with_state = _have_state(phase, phase.parameters)
        own = None if any(with_state) else self._empty_saves.get(phase)
        if own is not None and (phase.updates > own.updates or own.weights == _checksums(phase)):
            return  # a reset, or a round trip
        origin, self._has_loaded = Origin.here(), True
        for parameter, brought in zip(phase.parameters, with_state, strict=True):
            parameter.memory[_Load] = _Load(origin, brought, not any(with_state))

    def missing_state(self, phase: Phase) -> StateMissing | None:
        """Call this before a step. Each load is judged by the first step that follows it."""
        if not self._has_loaded:
            return None
        event = StateMissing({})
        loads: dict[Tracked, _Load] = {
            p: p.memory.pop(_Load) for p in phase.parameters if _Load in p.memory
        }
        have_state = _have_state(phase, list(loads))
        without_state = [p for p, has_state in zip(loads, have_state, strict=True) if not has_state]
        sums = checksums(parameter.weight for parameter in without_state)
        for parameter, checksum in zip(without_state, sums, strict=True):
            load = loads[parameter]
            was_trained = self._had_state.get(checksum, load.brought_nothing)
            if load.brought_state or was_trained:
                event.parameters[parameter], event.origin = None, load.origin
        return event if event.parameters else None


def _have_state(phase: Phase, parameters: list[Tracked]) -> list[bool]:
    """Moments of zeros are a template that nothing has filled."""

    def is_filled(parameter: Tracked) -> Flag:
        state = phase.optimizer.state.get(parameter.tensor, {}) if phase.optimizer else {}
        moments = [item for item in state.values() if isinstance(item, Tensor) and item.dim()]
        return either(map(local, moments)) if moments else bool(state)

    return read_together(map(is_filled, parameters))


def _checksums(phase: Phase) -> list[int]:
    return checksums(parameter.weight for parameter in phase.parameters)
