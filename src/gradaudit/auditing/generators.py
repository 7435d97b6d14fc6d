"""Finds the NumPy and Python generators that a loss function can draw from."""

import gc
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from logging import Logger
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy
from torch import Tensor, nn

from gradaudit.numerics.random_state import HostGenerator

_OBJECTS_SEARCHED = 2000  # for generators, from the loss function outwards; about a millisecond

_GENERATORS = (numpy.random.Generator, numpy.random.RandomState, random.Random)
_DEAD_ENDS = (Tensor, type, ModuleType, CodeType, Logger)


def generators_within_reach(*roots: object) -> list[HostGenerator]:
    """Those among the objects that the roots refer to, nearest first.

    No hook tells of such a generator's use. One that this misses makes the loss unrepeatable, and
    so the audit inconclusive.
    """
    found: list[Any] = []
    seen: set[int] = set()
    level: Iterable[object] = roots
    while level and len(seen) < _OBJECTS_SEARCHED:
        items = islice(_new_among(level, seen), _OBJECTS_SEARCHED - len(seen))
        by_kind = defaultdict(list)
        for item in items:
            by_kind[type(item)].append(item)  # isinstance would wake lazy proxies
        level = []
        for kind, alike in by_kind.items():
            if issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
                found += alike
            else:
                level += _referents(kind, alike)
    return found


def _new_among(items: Iterable[object], seen: set[int]) -> Iterator[object]:
    for item in filter(gc.is_tracked, items):  # the others refer to nothing
        if id(item) not in seen and not issubclass(type(item), _DEAD_ENDS):
            seen.add(id(item))
            yield item


def _referents(kind: type, items: list[Any]) -> list[object]:
    if kind is FunctionType:
        return [referent for function in items for referent in _named_by(function)]
    referents = gc.get_referents(*items)
    if issubclass(kind, nn.Module):
        referents.append(getattr(kind, "forward", None))
    return referents


def _named_by(function: FunctionType) -> list[object]:
    """With the globals that it names, not its whole module."""
    named = map(function.__globals__.get, function.__code__.co_names)
    return [*(function.__closure__ or ()), function.__defaults__, *named]
