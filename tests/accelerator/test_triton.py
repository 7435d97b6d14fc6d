"""Real Triton kernels, which only a GPU runs."""

import pytest
import torch

import gradaudit
from tests import standin
from tests.support import assert_clean, culprits, is_marked, only_error

pytestmark = pytest.mark.accelerator("cuda")
if standin.is_installed():
    pytest.skip("the stand-in lacks Triton", allow_module_level=True)
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def silu_forward(x, y, count, offset, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = (tl.load(x + at, at < count).to(tl.float32) + offset) - offset
    tl.store(y + at, value * tl.sigmoid(value), at < count)


@triton.jit
def silu_backward(x, upstream, gradient, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count).to(tl.float32)
    gate = tl.sigmoid(value)
    slope = factor * gate * (1 + value * (1 - gate))
    tl.store(gradient + at, slope * tl.load(upstream + at, at < count), at < count)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor=1.0, offset=0.0, contiguous=True):
        ctx.save_for_backward(x)
        ctx.factor, ctx.contiguous, y = factor, contiguous, torch.empty_like(x)
        silu_forward[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), offset, 256)
        return y

    @staticmethod
    def backward(ctx, upstream):  # cause
        (x,) = ctx.saved_tensors
        upstream, gradient = (
            upstream.contiguous() if ctx.contiguous else upstream,
            torch.empty_like(x),
        )
        silu_backward[(triton.cdiv(x.numel(), 256),)](
            x, upstream, gradient, x.numel(), ctx.factor, 256
        )
        return gradient, None, None, None


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (torch.bfloat16, 1.1)])
def test_a_triton_kernel_alone(dtype, factor):
    x = torch.randn(64, 96, device="cuda", dtype=dtype)
    assert_clean(gradaudit.audit_op(Silu.apply, x))
    for fault in [(factor,), (1.0, 2.0**30), (1.0, 0.0, False)]:
        assert is_marked(only_error(gradaudit.audit_op(Silu.apply, x, *fault), "wrong-backward"))


def test_a_triton_kernel_in_a_loss():
    first, second = (torch.nn.Linear(32, 32, device="cuda") for _ in range(2))
    x, model = torch.randn(16, 32, device="cuda"), {"first": first, "second": second}
    assert_clean(gradaudit.audit(lambda: second(Silu.apply(first(x))).square().mean(), model))
    report = gradaudit.audit(lambda: second(Silu.apply(first(x), 1.01)).square().mean(), model)
    assert culprits(report) == {"first.weight", "first.bias"}
