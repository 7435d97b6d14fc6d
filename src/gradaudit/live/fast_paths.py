"""torch's attention layers leave their fused inference path if any function mode is on.

The other path gives other bits, and other values at padded positions. So the mode steps aside.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gradaudit.numerics.tensors import flat_tensors
from gradaudit.tape.operators import traits_of
from gradaudit.torch_api import private
from gradaudit.torch_api.patches import Patch, applied

_HAVE_A_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class FastPaths:
    def __init__(self, mode: TorchFunctionMode) -> None:
        self._mode = mode
        self._inside: tuple[nn.Module, int] | None = None  # with the mode's place among the others

    def kept(self) -> AbstractContextManager[None]:
        self._inside = None
        hooks = {Patch.BEFORE_ANY_MODULE: self._entering, Patch.LEAVING_ANY_MODULE: self._leaving}
        return applied(hooks)

    def is_on_nested_tensors(self, func: Any, args: tuple[Any, ...]) -> bool:
        """Return whether a fast path has packed the batch into a tensor that a tape cannot hold."""
        if self._inside is None:
            return False
        return "nested" in traits_of(func).name or any(t.is_nested for t in flat_tensors(args))

    def _entering(self, module: nn.Module, _: Any) -> None:
        if not isinstance(module, _HAVE_A_FAST_PATH) or module.training or self._inside:
            return
        frozen = not any(parameter.requires_grad for parameter in module.parameters())
        if frozen or not torch.is_grad_enabled():
            place = private.remove_function_mode(self._mode)  # None in another thread
            self._inside = None if place is None else (module, place)

    def _leaving(self, module: nn.Module, *_: Any) -> None:
        if self._inside is not None and self._inside[0] is module:
            private.insert_function_mode(self._mode, self._inside[1])
            self._inside = None
