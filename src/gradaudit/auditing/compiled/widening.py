"""Runs eager code in a wider dtype, to show how much its own rounding changes its results."""

from typing import Any

import torch
from torch import Tensor

from gradaudit.numerics.precision import Precision
from gradaudit.tape.operators import traits_of
from gradaudit.torch_api import private


class Widening(private.TorchDispatchMode):
    """Gives each built-in operator wide inputs, and leaves its results wide.

    A compiler does the same within each fused kernel, so it keeps digits that eager code drops.
    """

    def __init__(self, precision: Precision) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._precision = precision

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs = traits_of(func), kwargs or {}
        if traits.builtin and not (traits.view or traits.written):
            args, kwargs = private.tree_map(self._widened, (args, kwargs))
        return func(*args, **kwargs)

    def _widened(self, argument: object) -> object:
        if isinstance(argument, Tensor):
            return self._precision.cast(argument)
        # A backward ends by casting each gradient to the dtype of its weight.
        if isinstance(argument, torch.dtype) and not private.in_backward():
            return self._precision.dtype(argument)
        return argument
