"""The recorded point with other rounding, from which the noise of a gradient is estimated."""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, jitter_amplitude
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.tape.graph import FunctionCall, Op, Value
from gradaudit.tape.operators import PRODUCTS
from gradaudit.tape.replay.point import Point

_TF32_EPS = 2.0**-10  # it keeps ten bits of mantissa

_cudnn: Any = torch.backends.cudnn
# Operators that call cuBLAS's products within their own kernels.
_BUILT_ON_PRODUCTS = ("addbmm", "_addmm_activation", "_grouped_mm", "_trilinear", "_euclidean_dist")
# For each operator and its backward, the settings that allow TF32. Their ``fp32_precision`` also
# reflects ``allow_tf32``, ``set_float32_matmul_precision`` and the more general settings.
_TF32_SETTINGS = {
    **dict.fromkeys((*PRODUCTS, *_BUILT_ON_PRODUCTS), torch.backends.cuda.matmul),
    "convolution": _cudnn.conv,
    "_cudnn_rnn": _cudnn.rnn,
}


def rounding_of(op: Op) -> float:
    """The relative rounding of an operation's arithmetic."""
    values = [value for value in (*op.inputs, *op.outputs) if value.continuous]
    coarsest = max((eps(value.dtype) for value in values), default=0.0)
    return max(coarsest, product_rounding(op.traits.name, op.outputs[0]))


def function_rounding(call: FunctionCall) -> float:
    """The coarsest rounding in a Function's arithmetic.

    float8 only stores numbers. Its own values are jittered by its rounding, but to spread that
    over the scales and sums around them would hide even a backward with the wrong sign.
    """
    return min(max(rounding_of(op) for op in call.ops), eps(torch.bfloat16))


def product_rounding(operator: str, result: Value | Tensor) -> float:
    """Return TF32's rounding if the operator may have used it for this result, and else 0."""
    if result.device.type != "cuda" or result.dtype not in (torch.float32, torch.complex64):
        return 0.0
    settings = _TF32_SETTINGS.get(operator.removesuffix("_backward"))
    return _TF32_EPS if settings is not None and settings.fp32_precision == "tf32" else 0.0


class Jitter(Point):
    """The recorded point with every value and gradient rounded a little differently.

    Each value is moved from its own recorded contents, so forward noise never accumulates into
    the floor: a term that amplifies rounding cannot excuse itself.
    """

    def __init__(self, seed: int, least_rounding: float = 0.0) -> None:
        self._least_rounding = least_rounding
        self._seeds = (seed_of(seed, n) for n in count())
        self._function_calls: dict[FunctionCall, float] = {}

    def value(self, value: Value) -> Tensor:
        tensor = super().value(value)
        return self.rounded(tensor, value) if value.continuous else tensor

    def rounded(self, tensor: Tensor, like: Value) -> Tensor:
        if tensor.layout is not torch.strided:
            return tensor
        rounding = max(eps(like.dtype), self._least_rounding)
        call = like.op.function_call if like.op else None
        if call is not None and call.ops:
            # Its backward may work in the coarsest of its dtypes.
            if call not in self._function_calls:
                self._function_calls[call] = function_rounding(call)
            rounding = max(rounding, self._function_calls[call])
        noise = draw(tensor, next(self._seeds), away_from_zero=True).to(tensor.dtype)
        moved = torch.addcmul(tensor, tensor, noise, value=jitter_amplitude(rounding))
        return torch.where(moved.isfinite(), moved, tensor)


class GradientJitter(Jitter):
    """Only the gradients are rounded differently. It shows where their paths cancel."""

    def value(self, value: Value) -> Tensor:
        return Point.value(self, value)


def points(samples: int = thresholds.NOISE_SAMPLES, least_rounding: float = 0.0) -> list[Point]:
    """The recorded point, then the jittered ones that give its noise."""
    return [Point(), *(Jitter(seed, least_rounding) for seed in range(samples))]
