"""The widths in which recorded arithmetic can be repeated."""

from enum import IntEnum

import torch
from torch import Tensor


class Precision(IntEnum):
    """The least width, in bytes, that real numbers are given."""

    RECORDED = 0
    SINGLE = 4
    DOUBLE = 8

    def dtype(self, recorded: torch.dtype) -> torch.dtype:
        return _WIDENED[self].get(recorded, recorded)

    def cast(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in _WIDENED[self]:
            return tensor
        return tensor.to(self.on(tensor.device).dtype(tensor.dtype))

    def on(self, device: torch.device) -> "Precision":
        return Precision.SINGLE if self > Precision.SINGLE and device.type == "mps" else self

    def and_narrower(self) -> list["Precision"]:
        return [precision for precision in _WIDENED if precision <= self]


def _widened_to(real: torch.dtype) -> dict[torch.dtype, torch.dtype]:
    dtypes = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    return {
        dtype: real.to_complex() if dtype.is_complex else real
        for dtype in dtypes
        if (dtype.is_floating_point and dtype.itemsize < real.itemsize)
        or (dtype.is_complex and dtype.itemsize < 2 * real.itemsize)
    }


# The widest first.
_WIDENED = {
    Precision.DOUBLE: _widened_to(torch.float64),
    Precision.SINGLE: _widened_to(torch.float32),
    Precision.RECORDED: {},
}
