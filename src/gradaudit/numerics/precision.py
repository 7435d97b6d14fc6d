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
        if not self or not (recorded.is_floating_point or recorded.is_complex):
            return recorded
        if recorded.to_real().itemsize >= self:
            return recorded
        real = torch.float32 if self is Precision.SINGLE else torch.float64
        return real.to_complex() if recorded.is_complex else real

    def cast(self, tensor: Tensor) -> Tensor:
        dtype = self.on(tensor.device).dtype(tensor.dtype)
        return tensor if dtype == tensor.dtype else tensor.to(dtype)

    def on(self, device: torch.device) -> "Precision":
        return min(self, Precision.SINGLE) if device.type == "mps" else self

    def and_narrower(self) -> list["Precision"]:
        return [precision for precision in reversed(Precision) if precision <= self]
