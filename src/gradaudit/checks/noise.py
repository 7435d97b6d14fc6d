"""How much of a difference rounding explains, estimated from the run itself."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from gradaudit.tape.graph import Block, Op, Value
from gradaudit.tape.operators import PRODUCTS, traits_of
from gradaudit.tape.point import Point
from gradaudit.tape.replay import Precision
from gradaudit.tape.tensors import dense

# How many times the noise a difference must be: in one element, or over a whole tensor.
_ELEMENT_MARGIN = 12.0
_TENSOR_MARGIN = 4.0
_FEWEST_FOR_TENSOR_TEST = 8
_POOL_SIZE = 1_000_003
_TF32_EPS = 2.0**-10


def eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def jitter_amplitude(rounding: float) -> float:
    """Kernels accumulate many float32 roundings, but round a 16-bit result only once."""
    return rounding / 2 if rounding > 1e-4 else max(32 * rounding, 1e-9)


def rounding_of(op: Op) -> float:
    """The relative rounding of an operation's arithmetic."""
    values = [value for value in (*op.inputs, *op.outputs) if value.continuous]
    coarsest = max((eps(value.dtype) for value in values), default=0.0)
    return max(coarsest, _TF32_EPS) if _may_use_tf32(op) else coarsest


def block_rounding(block: Block) -> float:
    return max(rounding_of(op) for op in block.ops)


def _may_use_tf32(op: Op) -> bool:
    first = op.outputs[0]
    if first.device.type != "cuda" or first.dtype != torch.float32:
        return False
    name = traits_of(op.func).name
    if name in ("convolution", "_cudnn_rnn"):
        return bool(getattr(torch.backends.cudnn, "conv").fp32_precision != "ieee")  # noqa: B009
    return name in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32"


@cache
def _pool(device: torch.device, away_from_zero: bool) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        pool = torch.rand(_POOL_SIZE, generator=generator, dtype=torch.float32, device="cpu")
        pool = (2 * pool - 1).repeat(2)  # so that most draws are views, wherever they start
        return ((pool + pool.sign()) / 2 if away_from_zero else pool).to(device)


def draw(like: Tensor | Value, seed: int, away_from_zero: bool = False) -> Tensor:
    """Seeded numbers in (-1, 1), or of magnitude 0.5 to 1. Never write to the result.

    They come from a fixed pool: that is fast, and leaves the user's generators alone.
    """
    pool, count = _pool(like.device, away_from_zero), like.shape.numel()
    start = random.Random(seed).randrange(_POOL_SIZE)
    if count <= _POOL_SIZE // 2:
        start %= _POOL_SIZE - count
    elif start + count > len(pool):
        pool = pool.repeat(math.ceil((start + count) / len(pool)))
    return pool[start : start + count].view(like.shape)


class Jitter(Point):
    """The recorded point with every value and gradient rounded a little differently.

    Each value is moved from its own recorded contents, so forward noise never accumulates into
    the floor: a term that amplifies rounding cannot excuse itself.
    """

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._blocks: dict[Block, float] = {}

    def value(self, value: Value) -> Tensor:
        tensor = super().value(value)
        return self.rounded(tensor, value) if value.continuous else tensor

    def rounded(self, tensor: Tensor, like: Value) -> Tensor:
        if tensor.layout is not torch.strided:
            return tensor
        rounding = eps(like.dtype)
        block = like.op.block if like.op else None
        if block is not None and block.ops:
            # Its backward may work in the coarsest of its dtypes.
            if block not in self._blocks:
                self._blocks[block] = block_rounding(block)
            rounding = max(rounding, self._blocks[block])
        noise = draw(tensor, self._random.getrandbits(32), away_from_zero=True).to(tensor.dtype)
        moved = torch.addcmul(tensor, tensor, noise, value=jitter_amplitude(rounding))
        return torch.where(moved.isfinite(), moved, tensor)


def points(samples: int = 3) -> list[Point]:
    """The recorded point, then the jittered ones that give its noise."""
    return [Point(), *(Jitter(seed) for seed in range(samples))]


def finite(tensor: Tensor) -> Tensor:
    """The tensor with zero for whatever is not a number."""
    return tensor if tensor.sum().isfinite() else torch.where(tensor.isfinite(), tensor, 0)


def norm(tensor: Tensor | None) -> float:
    """The 2-norm, safe from underflow and overflow."""
    if tensor is None or not tensor.numel():
        return 0.0
    magnitude = Precision.SINGLE.cast(dense(tensor)).abs()
    largest = float(magnitude.max())
    return largest * float((magnitude / largest).norm()) if 0 < largest < math.inf else largest


def rms(tensor: Tensor) -> float:
    """The root mean square; 0 if it is not finite."""
    size = float(torch.linalg.vector_norm(Precision.SINGLE.cast(tensor)))
    return size / max(tensor.numel(), 1) ** 0.5 if math.isfinite(size) else 0.0


def dot(first: Tensor, second: Tensor) -> Tensor:
    """The terms of a real inner product, in double precision."""
    first, second = Precision.DOUBLE.cast(dense(first)), Precision.DOUBLE.cast(dense(second))
    return finite((first.conj() * second).real)


def rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)


@dataclass
class Difference:
    """A difference, and how it stands against its noise."""

    size: float
    noise: float
    significant: Tensor | None  # a mask, or None if rounding explains it all

    @staticmethod
    def judge(samples: Sequence[Tensor]) -> "Difference":
        """``samples`` holds the difference at each of ``points()``."""
        exact, *jittered = samples
        magnitude = exact.abs()
        scale = float(magnitude.max()) if exact.numel() else 0.0
        if not 0 < scale < math.inf:
            return Difference(0.0, 0.0, None)
        magnitude /= scale
        variance = torch.zeros_like(magnitude)
        for sample in jittered:
            variance += (sample - exact).abs().div_(scale).square_()
        variance /= len(jittered)
        size, noise = float(magnitude.norm()), math.sqrt(variance.sum())
        # Three samples say little of one element, so each borrows from its row and column.
        table, overall = rows(variance), float(variance.mean())
        if overall > 0:
            pooled = table.mean(1, keepdim=True) / overall * table.mean(0, keepdim=True)
            torch.maximum(table, pooled.clamp_(min=overall), out=table)
        floor = table.sqrt_().reshape(magnitude.shape)
        mask = magnitude > _ELEMENT_MARGIN * floor
        overall_counts = exact.numel() >= _FEWEST_FOR_TENSOR_TEST and size > _TENSOR_MARGIN * noise
        if overall_counts or mask.any():
            mask = magnitude > _TENSOR_MARGIN * floor if overall_counts else mask
            support = magnitude > 0
            if not mask.any() or mask.count_nonzero() > support.count_nonzero() / 2:
                mask = support
            return Difference(size * scale, noise * scale, mask)
        return Difference(size * scale, noise * scale, None)
