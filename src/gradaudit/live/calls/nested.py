"""Finds the tensors in arguments and results, also in objects such as a distribution or a cache."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_ATOMS = {int, float, bool, str, type(None), slice, type(...)}
_NEVER_ENTERED = (nn.Module, type, FunctionType, ModuleType)
_MOST_CONTAINERS = 256  # in one argument; a trainer that is passed along must not be searched whole


def replaced(item: Any, change: Callable[[Any], Any], kinds: Any = Tensor) -> Any:
    """Return a copy of ``item`` with ``change`` applied to each instance of ``kinds`` in it.

    Whatever holds no such instance is shared. No code of the user's runs.
    """
    if type(item) in _ATOMS:
        return item
    if issubclass(type(item), kinds):
        return change(item)
    return _Walk(change, kinds).copy(item)[0]


def tensors_in(item: Any) -> list[Tensor]:
    if isinstance(item, Tensor):
        return [item]
    found: list[Tensor] = []
    replaced(item, found.append)
    return found


class _Walk:
    def __init__(self, change: Callable[[Any], Any], kinds: Any) -> None:
        self._change, self._kinds = change, kinds
        self._containers = 0
        self._enclosing: set[int] = set()

    def copy(self, item: Any) -> tuple[Any, bool]:
        """Return the copy, and whether it holds any instance."""
        kind = type(item)
        if kind in _ATOMS:
            return item, False
        if issubclass(kind, self._kinds):
            return self._change(item), True
        if self._containers >= _MOST_CONTAINERS or id(item) in self._enclosing:
            return item, False
        self._containers += 1
        self._enclosing.add(id(item))
        try:
            return self._copy_container(item, kind)
        finally:
            self._enclosing.remove(id(item))

    def _copy_container(self, item: Any, kind: Any) -> tuple[Any, bool]:
        if kind is list or issubclass(kind, tuple):
            parts = [self.copy(part) for part in item]
            if not any(holds for _, holds in parts):
                return item, False
            return _sequence_like(kind, [part for part, _ in parts]), True
        if issubclass(kind, _NEVER_ENTERED) or hasattr(kind, "__del__"):
            return item, False
        is_table = issubclass(kind, dict)
        if not is_table and (kind.__new__ is not object.__new__ or not kind.__dictoffset__):
            return item, False
        entries, in_entries = self._copy_table(item if is_table else {})
        attributes, in_attributes = self._copy_table(vars(item) if kind.__dictoffset__ else {})
        if not (in_entries or in_attributes):
            return item, False
        return _object_like(kind, entries, attributes), True

    def _copy_table(self, table: dict[Any, Any]) -> tuple[dict[Any, Any], bool]:
        parts = {key: self.copy(part) for key, part in dict.items(table)}
        holds_any = any(holds for _, holds in parts.values())
        return {key: part for key, (part, _) in parts.items()}, holds_any


def _sequence_like(kind: Any, parts: list[Any]) -> Any:
    is_named = hasattr(kind, "_fields") and hasattr(kind, "_make")
    return tuple.__new__(kind, parts) if is_named else kind(parts)


def _object_like(kind: Any, entries: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    if kind is dict:
        return entries
    builtin = next(base for base in kind.__mro__ if base.__module__ in ("builtins", "collections"))
    copy = builtin.__new__(kind) if issubclass(kind, dict) else object.__new__(kind)
    for key, entry in entries.items():
        builtin.__setitem__(copy, key, entry)
    if attributes:
        vars(copy).update(attributes)
    return copy
