"""Follows a second call of a loss along the first one's tape, which is quicker than a tape."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from gradaudit.numerics.tensors import is_plain
from gradaudit.tape.flags import AnyFlag, may_differ
from gradaudit.tape.graph import Op, Slot, Value
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.record.moved_products import MovedProducts

# It changes no number, and autograd calls it for each output that it saves.
_DETACH = torch.ops.aten.detach.default


class Follower:
    """Tells whether the same operators were called, with the same numbers and constants."""

    def __init__(self, calls: Sequence[Op], live: Sequence[Op], products: MovedProducts) -> None:
        self._calls = (op for op in calls if op.func is not _DETACH)
        self._live = set(live)
        self._products = products
        self._last_op: Op | None = None
        self._has_strayed = False
        self._constants_differ = AnyFlag()

    def compare(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._last_op = None
        if self._has_strayed or func is _DETACH:
            return
        op = next(self._calls, None)
        if op is None or op.func is not func or op.kwargs.keys() != kwargs.keys():
            self._has_strayed = True
        elif op in self._live:
            recorded = (*op.args, *map(op.kwargs.get, kwargs)) if kwargs else op.args
            self._has_strayed = not self._are_same(op, recorded, (*args, *kwargs.values()))
            self._last_op = None if self._has_strayed else op

    def ready_result(self, args: Sequence[Any]) -> Tensor | None:
        """A moved result for the operator just compared, if there is one that spares running it."""
        return None if self._last_op is None else self._products.take(self._last_op, args)

    def found_the_same(self) -> bool:
        has_ended = next(self._calls, None) is None
        return has_ended and not self._has_strayed and not self._constants_differ.read()

    def _are_same(self, op: Op, recorded: Sequence[Any], given: Sequence[Any]) -> bool:
        if len(recorded) != len(given):
            return False
        for old, new in zip(recorded, given, strict=True):
            if type(old) is Slot:
                value = _before_detach(op.inputs[old.index])
                if not isinstance(new, Tensor):
                    return False
                if value.op is None and value.stored is not None:
                    self._compare(value.stored, new)
            elif type(old) is list:
                if not (isinstance(new, list | tuple) and self._are_same(op, old, new)):
                    return False
            elif type(old) is not type(new) or old != new:
                return False
        return True

    def _compare(self, constant: StoredTensor, tensor: Tensor) -> None:
        for old, new in constant.parts_beside(tensor):
            is_borrowed = is_plain(old) and is_plain(new) and old.is_set_to(new)
            self._constants_differ.add(not is_borrowed and may_differ(old, new))


def without_saved_tensors() -> AbstractContextManager[object]:
    """For a forward that no backward follows. Under ``no_grad`` it would call other operators."""
    return saved_tensors_hooks(type, _refuse_backward)  # a built-in is the quickest way to drop it


def _before_detach(value: Value) -> Value:
    while value.op is not None and value.op.func is _DETACH:
        value = value.op.inputs[0]
    return value


def _refuse_backward(_: object) -> NoReturn:
    raise RuntimeError("nothing was saved for a backward")
