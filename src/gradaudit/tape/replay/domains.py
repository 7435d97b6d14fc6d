"""Keeps moved values away from kernels that assert on them.

On a CPU such a kernel raises. On a GPU its assertion ends every later use of the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradaudit.tape.graph import Op
from gradaudit.tape.operators import GATHERS, Traits

# The positions of arguments that must lie between 0 and a limit.
_BOUNDED = {
    "binary_cross_entropy": ((0, 1), 1.0),
    "bernoulli": ((0,), 1.0),
    "multinomial": ((0,), torch.finfo(torch.float32).max),
    "poisson": ((0,), torch.finfo(torch.float32).max),
}
_INDEXED = ("scatter", "index_", "nll_loss", "_embedding_bag", "put")


def require_domain(traits: Traits, args: Sequence[Any]) -> None:
    if traits.name in _BOUNDED and not traits.ignores_self:
        positions, limit = _BOUNDED[traits.name]
        first = int(bool(traits.written) and not traits.out_names)  # in place, self is the result
        for tensor in (args[first + n] for n in positions if first + n < len(args)):
            if not isinstance(tensor, Tensor):
                continue
            inside = ((tensor >= 0) & (tensor <= limit)).all()
            if not inside or (traits.name == "multinomial" and not tensor.any(-1).all()):
                raise ValueError(f"an input of {traits.name} has left its domain")


def require_known_indices(op: Op, traits: Traits, inputs: Sequence[Tensor]) -> None:
    """Indices that were computed anew are safe within the range of the recorded ones."""
    if traits.name in GATHERS or traits.name.startswith(_INDEXED):
        for value, new in zip(op.inputs, inputs, strict=True):
            old = value.data
            if value.continuous or old is None or new is old or not (old.numel() and new.numel()):
                continue
            if old.dtype is not torch.bool and (
                new.min() < old.min().clamp(max=0) or new.max() > old.max()
            ):
                raise ValueError(f"an index of {traits.name} may be out of range")
