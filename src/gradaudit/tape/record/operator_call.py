"""An operator call on its way to the tape."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradaudit.tape.graph import Kind, Op, OpKind, Slot
from gradaudit.tape.operators import Traits

_FIRST_SLOTS = [Slot(index) for index in range(4)]
_NUMBERS = {int, float, bool}


class OperatorCall:
    """One operator call, with its tensors taken out of its arguments."""

    __slots__ = (
        "are_read",
        "args",
        "generators",
        "kind",
        "kwargs",
        "op",
        "tensors",
        "traits",
        "written",
    )

    op: Op

    def __init__(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.traits = traits
        self.tensors: list[Tensor] = []
        self.generators: list[torch.Generator] = []
        self.kind = _kind_of(traits)
        if traits.name == "_cudnn_rnn":
            # The kernel reads this buffer in place of the weights that lie in it. Without it, a
            # replay reads the weights that it is given.
            place = traits.positions["weight_buf"]
            args = (*args[:place], None, *args[place + 1 :])
        self.args = tuple(self._templates(args))
        self.kwargs = (
            dict(zip(kwargs, self._templates(kwargs.values()), strict=True)) if kwargs else {}
        )
        self.written = self._written() if traits.written else ()
        self.are_read = [True] * len(self.tensors)  # whether the result depends on their contents
        if traits.out_names or traits.ignores_self:
            self.are_read = [not self._ignores(tensor) for tensor in self.tensors]

    def tracks_grad(self) -> bool:
        for tensor, is_read in zip(self.tensors, self.are_read, strict=True):
            if tensor.requires_grad and (is_read or self.traits.name in ("copy", "fill")):
                return True
        return False

    def _written(self) -> tuple[int, ...]:
        written = []
        for position, name in self.traits.written:
            slots = self.args[position] if position < len(self.args) else self.kwargs.get(name)
            slots = slots if isinstance(slots, list) else [slots]
            written += [slot.index for slot in slots if isinstance(slot, Slot)]
        return tuple(written)

    def _ignores(self, tensor: Tensor) -> bool:
        if self.traits.out_names:
            uses = [index for index, other in enumerate(self.tensors) if other is tensor]
            return set(uses) <= set(self.written)
        return tensor is self.tensors[0]

    def _templates(self, arguments: Iterable[Any]) -> list[Any]:
        templates = []
        for argument in arguments:
            kind, template = type(argument), argument
            if kind in _NUMBERS:  # the test for a tensor is slow
                pass
            elif issubclass(kind, Tensor):
                index = len(self.tensors)
                template = _FIRST_SLOTS[index] if index < len(_FIRST_SLOTS) else Slot(index)
                self.tensors.append(argument)
                if kind.__name__ == "DTensor":
                    self.kind = Kind.NOT_REPLAYABLE
            elif issubclass(kind, list | tuple):
                template = self._templates(argument)
            elif issubclass(kind, torch.Generator):
                self.generators.append(argument)
            templates.append(template)
        return templates


def _kind_of(traits: Traits) -> OpKind:
    if traits.not_replayable:
        return Kind.NOT_REPLAYABLE
    if traits.name == "detach":
        return Kind.DETACH
    return Kind.VIEW if traits.view else Kind.COMPUTE
