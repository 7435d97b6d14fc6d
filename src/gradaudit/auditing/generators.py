"""Finds the NumPy and Python generators that a loss function can draw from."""

import gc
import random
from collections import deque
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType

import numpy
from torch import Tensor, nn

from gradaudit.numerics import thresholds
from gradaudit.numerics.random_state import HostGenerator

_GENERATORS = (numpy.random.Generator, numpy.random.RandomState, random.Random)
_DEAD_ENDS = (Tensor, type, ModuleType, CodeType, str, int, float)


def generators_within_reach(*roots: object) -> list[HostGenerator]:
    """Those among the objects that the roots refer to, nearest first.

    No hook tells of such a generator's use. One that this misses makes the loss unrepeatable, and
    so the audit inconclusive.
    """
    found: list[HostGenerator] = []
    pending = deque(roots)
    seen: set[int] = set()
    while pending and len(seen) < thresholds.OBJECTS_SEARCHED:
        item = pending.popleft()
        kind = type(item)  # isinstance would wake lazy proxies
        if id(item) in seen or issubclass(kind, _DEAD_ENDS):
            continue
        seen.add(id(item))
        if issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
            found.append(item)  # type: ignore[arg-type]
        else:
            pending.extend(filter(gc.is_tracked, _referents(item)))  # the others refer to nothing
    return found


def _referents(item: object) -> Iterable[object]:
    if type(item) is FunctionType:  # the globals that it names, not its whole module
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        return [*(item.__closure__ or ()), item.__defaults__, *named]
    referents = gc.get_referents(item)[: thresholds.OBJECTS_SEARCHED]
    if issubclass(type(item), nn.Module):
        referents.append(getattr(type(item), "forward", None))
    return referents
