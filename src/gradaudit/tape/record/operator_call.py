"""An operator call on its way to the tape."""

from typing import Any

import torch
from torch import Tensor

from gradaudit.tape.graph import Op, Slot
from gradaudit.tape.operators import Traits


class OperatorCall:
    """One operator call, with its tensors taken out of its arguments."""

    op: Op

    def __init__(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.traits = traits
        self.tensors: list[Tensor] = []
        self.generators: list[torch.Generator] = []
        self.args = tuple(map(self._template, args))
        self.kwargs = {name: self._template(argument) for name, argument in kwargs.items()}
        written = []
        for position, name in traits.written:
            slots = self.args[position] if position < len(args) else self.kwargs.get(name)
            slots = slots if isinstance(slots, list) else [slots]
            written += [slot.index for slot in slots if isinstance(slot, Slot)]
        self.written = tuple(written)

    def ignores(self, tensor: Tensor) -> bool:
        """Whether the result is the same whatever this argument holds."""
        if self.traits.out_names:
            uses = [index for index, other in enumerate(self.tensors) if other is tensor]
            return set(uses) <= set(self.written)
        return self.traits.ignores_self and tensor is self.tensors[0]

    def _template(self, argument: Any) -> Any:
        if type(argument) in (int, float, bool):  # the test for a tensor is slow
            return argument
        if isinstance(argument, Tensor):
            self.tensors.append(argument)
            return Slot(len(self.tensors) - 1)
        if isinstance(argument, list | tuple):
            return [self._template(item) for item in argument]
        if isinstance(argument, torch.Generator):
            self.generators.append(argument)
        return argument
