"""Foresees that compiled code may compile a new graph, as it does for a last, shorter batch.

Such a step can then be recorded, and so be audited at once. It might never come again.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.torch_api import private


class CompiledInputs:
    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def add(self, function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        """Return whether the call is of a new kind. After many, their sizes no longer matter."""
        if len(self._seen) >= thresholds.MOST_KINDS_OF_COMPILED_CALL:
            return False
        leaves = private.tree_leaves((args, kwargs))
        kind = getattr(vars(function)["__wrapped__"], "__code__", None), *map(_kind_of, leaves)
        is_new = kind not in self._seen
        self._seen.add(kind)
        return is_new


def _kind_of(item: object) -> object:
    if isinstance(item, Tensor) and not item.is_nested:
        return item.shape, item.dtype
    return item if isinstance(item, bool | str) else type(item)
