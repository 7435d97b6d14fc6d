"""The kernels that take over some operators while the quirk ``tf32`` or ``atomics`` is on."""

import torch

from tests.standin.python_kernels import Kernels, random_order

aten = torch.ops.aten
TF32 = Kernels()
ATOMICS = Kernels()
# TF32 keeps 10 of the 23 bits of float32's mantissa.
DROPPED_BITS = 13


@TF32.register("mm")
def mm(left, right):
    return torch.mm(_for_matmul(left), _for_matmul(right))


@TF32.register("bmm")
def bmm(left, right):
    return torch.bmm(_for_matmul(left), _for_matmul(right))


@TF32.register("addmm")
def addmm(addend, left, right, **factors):
    return torch.addmm(addend, _for_matmul(left), _for_matmul(right), **factors)


@TF32.register("convolution")
def convolution(x, weight, *rest):
    return aten.convolution(_for_convolution(x), _for_convolution(weight), *rest)


@TF32.register("convolution_backward")
def convolution_backward(grad, x, weight, *rest):
    factors = _for_convolution(grad), _for_convolution(x), _for_convolution(weight)
    return aten.convolution_backward(*factors, *rest)


def _for_matmul(factor):
    return _rounded(factor, torch.backends.cuda.matmul.fp32_precision)


def _for_convolution(factor):
    return _rounded(factor, torch.backends.cudnn.conv.fp32_precision)


def for_recurrence(factor):
    return _rounded(factor, torch.backends.cudnn.rnn.fp32_precision)


def _rounded(factor, precision):
    """Round a float32 factor to the nearest TF32, if torch's setting allows that."""
    if factor.dtype != torch.float32 or precision != "tf32":
        return factor
    step = 1 << DROPPED_BITS
    rounded = ((factor.view(torch.int32) + step // 2) & -step).view(torch.float32)
    return torch.where(factor.isnan(), factor, rounded)  # the carry can turn a NaN into zero


@ATOMICS.register("index_add")
def index_add(target, dim, index, source, *, alpha=1):
    return index_add_(target.clone(), dim, index, source, alpha=alpha)


@ATOMICS.register("index_add_")
def index_add_(target, dim, index, source, *, alpha=1):
    if _has_free_order(index, source) and len(index) == source.shape[dim]:
        order = random_order(len(index))
        index, source = index[order], source.index_select(dim, order)
    return target.index_add_(dim, index, source, alpha=alpha)


@ATOMICS.register("scatter_add")
def scatter_add(target, dim, index, source):
    return scatter_add_(target.clone(), dim, index, source)


@ATOMICS.register("scatter_add_")
def scatter_add_(target, dim, index, source):
    if _has_free_order(index, source):
        order = random_order(index.shape[dim])
        index, source = index.index_select(dim, order), source.index_select(dim, order)
    return target.scatter_add_(dim, index, source)


def _has_free_order(index, source):
    has_many = index.numel() > 1 and source.numel() > 1
    return has_many and not torch.are_deterministic_algorithms_enabled()
