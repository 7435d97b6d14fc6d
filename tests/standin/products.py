"""CUDA's float8 and grouped products, after ``ScaledBlas.cpp`` and ``GroupedMMUtils.h``."""

import torch

from tests.standin.python_kernels import HALF_DTYPES, Kernels, check_dtype, unwritten

aten = torch.ops.aten
KERNELS = Kernels()
ALIGNMENT = 16  # of a float8 product's sizes, and in bytes of a grouped product's operands


@KERNELS.register("_scaled_mm")
def scaled_mm(left, right, left_scale, right_scale, bias=None, _=None, dtype=None, *options):
    """With one scale for each operand, or one for each row and column."""
    dtype = dtype or left.dtype
    if not all(operand.is_floating_point() and operand.itemsize == 1 for operand in (left, right)):
        raise RuntimeError("Expected mat1 and mat2 to be Float8 matrices")
    if left.stride(1) != 1 or right.stride(0) != 1:
        raise RuntimeError("Only multiplication of row-major and column-major is supported")
    if any(size % ALIGNMENT for size in right.shape):
        raise RuntimeError(f"mat2 shape {tuple(right.shape)} must be divisible by {ALIGNMENT}")
    if bias is not None and (dtype not in HALF_DTYPES or bias.dtype != dtype):
        raise RuntimeError("Bias must be BFloat16 or Half, as the output is")
    check_dtype(torch.float32, left_scale, right_scale)
    product = left.float() @ right.float() * left_scale * right_scale
    return (product if bias is None else product + bias).to(dtype)


@KERNELS.register("_grouped_mm")
def grouped_mm(left, right, offsets=None, *options):
    """The CPU's kernel has CUDA's other refusals."""
    if left.data_ptr() % ALIGNMENT or right.data_ptr() % ALIGNMENT:
        raise RuntimeError(f"expected data_ptr to be aligned to {ALIGNMENT} bytes")
    result = aten._grouped_mm(left, right, offsets, *options)
    if left.dim() != right.dim():
        rest = result[offsets[-1] :] if left.dim() == 2 else result[:, offsets[-1] :]
        if rest.numel():
            rest.copy_(unwritten(rest.shape, rest.dtype))
    return result
