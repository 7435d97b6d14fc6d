"""The values at which derivatives are taken."""

import torch
from torch import Tensor

from gradaudit.numerics.precision import Precision
from gradaudit.tape.graph import Value
from gradaudit.tape.replay.forward import contents

Gradients = list[Tensor | None]


class Point:
    """Where derivatives are taken: at the recorded values, unless a subclass says otherwise."""

    precision = Precision.SINGLE
    # Whether to take recorded outputs as they are, as autograd does, though they are rounded.
    is_literal = False

    def value(self, value: Value) -> Tensor:
        return self.precision.cast(contents(value))

    def dtype_of(self, value: Value) -> torch.dtype:
        """That of a value here, and of its gradient."""
        if value.dtype.itemsize >= self.precision and not value.dtype.is_complex:
            return value.dtype
        return self.precision.on(value.device).dtype(value.dtype)

    def rounded(self, tensor: Tensor, like: Value) -> Tensor:
        """A tensor that the user's backward would have held in the dtype of ``like``."""
        return tensor


class AsRecorded(Point):
    precision = Precision.RECORDED
