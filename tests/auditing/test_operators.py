import numpy
import pytest
import torch
from torch import nn

import gradaudit
from tests.support import assert_clean, culprits, only_error


def function(forward, backward):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *upstream):
            return backward(*upstream, *ctx.saved_tensors)

    return Kernel.apply


def test_a_backward_that_assumes_a_contiguous_gradient():
    def backward(upstream, x):
        return 2 * upstream.as_strided(x.shape, x.stride())

    only_error(
        gradaudit.audit_op(function(lambda x: 2 * x, backward), torch.randn(4, 5)), "wrong-backward"
    )


def test_a_backward_that_is_wrong_for_one_output_alone():
    def backward(first, second, x):
        return first + 2 * second * first.any()

    kernel = function(lambda x: (x + 1, 2 * x), backward)
    only_error(gradaudit.audit_op(kernel, torch.randn(6)), "wrong-backward")


def test_only_the_wrong_input_and_row_are_named():
    def backward(upstream, a, b):
        wrong = upstream * a
        wrong[-1] = 0
        return upstream * b, wrong

    report = gradaudit.audit_op(function(torch.mul, backward), torch.randn(9, 4), torch.randn(9, 4))
    assert only_error(report, "wrong-backward").regions == {"inputs[1]": [((8, 9), (0, 4))]}


@pytest.mark.parametrize("hidden", [False, True], ids=["torch", "numpy"])
@pytest.mark.parametrize(
    ("at_zero", "verdict"),
    [(0, "consistent"), (0.5, "consistent"), (1, "consistent"), (5, "mismatch")],
)
def test_any_subgradient_is_consistent(at_zero, verdict, hidden):
    forward = in_numpy(lambda x: numpy.maximum(x, 0)) if hidden else torch.relu
    kernel = function(forward, lambda g, x: g * torch.where(x == 0, at_zero, x > 0))
    x = torch.randn(6, 6)
    x[::2, ::2] = 0
    assert gradaudit.audit_op(kernel, x).verdict == verdict


def in_numpy(formula, dtype=None):
    def forward(x):
        values = x.detach().cpu().numpy()
        return torch.from_numpy(formula(values.astype(dtype or values.dtype))).to(x)

    return forward


@pytest.mark.parametrize("dtype", [None, numpy.float32], ids=["any_dtype", "float32_only"])
@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "consistent"), (1.002, "mismatch"), (0, "mismatch")]
)
def test_a_kernel_out_of_sight_is_measured(factor, verdict, dtype):
    kernel = function(in_numpy(numpy.tanh, dtype), lambda g, x: factor * g / x.cosh() ** 2)
    assert gradaudit.audit_op(kernel, torch.randn(32, 8)).verdict == verdict


@pytest.mark.parametrize("levels", [1, 100])
def test_straight_through_rounding_is_a_mismatch(levels):
    kernel = function(lambda x: (x * levels).round() / levels, lambda g, x: g)
    only_error(gradaudit.audit_op(kernel, torch.randn(200, 200)), "wrong-backward")


@pytest.mark.parametrize("halvings", [24, 60])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "consistent"), (1.05, "mismatch")])
def test_a_solver_is_judged_by_measurement(halvings, factor, verdict):
    def square_root(a):
        low, high = torch.zeros_like(a), torch.full_like(a, 4)
        for _ in range(halvings):
            middle = (low + high) / 2
            low, high = middle.where(middle**2 < a, low), high.where(middle**2 < a, middle)
        return low

    kernel = function(square_root, lambda g, a: factor * g / (2 * a.sqrt()))
    assert gradaudit.audit_op(kernel, 1 + torch.rand(16)).verdict == verdict


def test_a_module_is_audited_with_its_parameters():
    layer, x = nn.Linear(4, 3), torch.randn(5, 4, requires_grad=True)
    assert_clean(gradaudit.audit_op(layer, x))
    layer.bias.register_hook(lambda gradient: 2 * gradient)
    assert culprits(gradaudit.audit_op(layer, x)) == {"bias"}
    assert x.grad is None and layer.bias.grad is None


def test_an_in_place_operator_leaves_the_inputs_alone():
    x = torch.randn(5, 4)
    before = x.clone()
    assert_clean(gradaudit.audit_op(torch.relu_, x))
    assert torch.equal(x, before) and not x.requires_grad
