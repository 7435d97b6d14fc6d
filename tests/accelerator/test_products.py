"""CUDA's grouped and float8 products, which refuse most layouts and dtypes."""

import pytest
import torch

import gradaudit
from gradaudit.lab import life_step, zero_loss
from tests.support import assert_clean, culprits, is_marked, only_error

pytestmark = pytest.mark.accelerator("cuda")
FLOAT8 = torch.float8_e4m3fn


def experts(offsets):
    """Return the weights of three experts, and their outputs for the rows that are routed."""
    weights = (torch.randn(3, 16, 16) / 4).requires_grad_()
    rows, ends = torch.randn(48, 16).bfloat16(), torch.tensor(offsets, dtype=torch.int32)

    def outputs():
        return torch._grouped_mm(rows, weights.bfloat16().mT, ends)[: offsets[-1]].float()

    return weights, outputs


@pytest.mark.parametrize("offsets", [(16, 32, 48), (16, 16, 32)], ids=["full", "with a rest"])
def test_a_grouped_product(offsets):
    weights, outputs = experts(offsets)
    named = {"weights": weights}
    assert_clean(gradaudit.audit(lambda: outputs().square().mean(), named))

    def cut():
        return (outputs() * outputs().detach()).mean()  # cause

    report = gradaudit.audit(cut, named)
    assert is_marked(only_error(report, "detached")) and not report.unchecked, str(report)
    report = gradaudit.audit(
        lambda: outputs().square().mean() + zero_loss(weights[0, :4, :4], life_step), named
    )
    assert only_error(report, "phantom-gradient") and culprits(report) == {"weights"}


def scaled_product(left, right):
    """Return ``left @ right.T`` through float8."""
    scales = [tensor.abs().max() / torch.finfo(FLOAT8).max for tensor in (left, right)]
    left, right = (left / scales[0]).to(FLOAT8), (right / scales[1]).to(FLOAT8)
    return torch._scaled_mm(
        left.contiguous(), right.contiguous().T, *scales, None, None, torch.float32
    )


@pytest.mark.parametrize("factor", [1, 2], ids=["right", "wrong"])
def test_a_linear_layer_in_float8(factor):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs, weight):
            ctx.save_for_backward(inputs)
            return scaled_product(inputs, weight)

        @staticmethod
        def backward(ctx, upstream):
            return None, factor * scaled_product(upstream.T, ctx.saved_tensors[0].T)

    inputs, weight = torch.randn(32, 16), torch.randn(16, 16, requires_grad=True)
    report = gradaudit.audit(lambda: Linear.apply(inputs, weight).square().mean(), [weight])
    assert not report.unchecked, str(report)
    assert (report.verdict == "consistent") == (factor == 1), str(report)
