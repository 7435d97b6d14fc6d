import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradaudit
from gradaudit import InconsistentGradientError, UsageError, assert_op
from tests.auditing.test_operators import function, in_numpy
from tests.support import assert_clean, errors, only_error

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def failing(*args, **options):
    with pytest.raises(InconsistentGradientError) as raised:
        assert_op(*args, **options)
    return raised.value.report


def test_it_returns_the_report_and_leaves_the_inputs_alone():
    x, y = torch.randn(4, 3), torch.randn(4, 3)
    before = x.clone()
    report = assert_op(lambda a, b: a.mul_(b), (x, y), reference=torch.mul, order=2)
    assert_clean(report)
    assert torch.equal(x, before) and not x.requires_grad and not report.findings


def test_a_backward_that_skips_both_gradients_when_one_input_is_frozen():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, gradient):
            x, w = ctx.saved_tensors
            return (gradient * w, gradient * x) if ctx.needs_input_grad[0] else (None, None)

    inputs = torch.randn(5), torch.randn(5)
    assert_clean(gradaudit.audit_op(Product.apply, *inputs))
    finding = only_error(failing(Product.apply, inputs), "wrong-backward")
    assert finding.parameters == ["inputs[1]"]
    assert finding.condition == "when inputs[0] needs no gradient"


def as_if_contiguous(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


def test_a_backward_that_ignores_the_strides_of_an_input():
    kernel = function(torch.square, lambda g, x: 2 * g * as_if_contiguous(x))
    assert_clean(gradaudit.audit_op(kernel, torch.randn(4, 5)))
    assert "transposed" in errors(failing(kernel, (torch.randn(4, 5),)))[0].condition


def test_an_operator_may_refuse_strided_inputs():
    def kernel(x, bias):
        assert x.is_contiguous()
        return x + bias

    report = assert_op(kernel, (torch.randn(4, 5), torch.randn(5)))
    assert report.coverage.notes == [
        "fn does not take a transposed inputs[0]",
        "fn does not take a sliced inputs[0]",
    ]


def rms_norm(x, weight, eps=1e-6):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def plain_rms_norm(x, weight):
    return weight * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_wrong_forward_with_a_matching_backward_needs_a_reference(dtype):
    inputs = (0.1 * torch.randn(8, 32)).to(dtype), torch.randn(32).to(dtype)

    def wrong(x, weight):
        return rms_norm(x, weight, eps=1e-2)

    assert_op(wrong, inputs)
    assert_op(rms_norm, inputs, reference=plain_rms_norm)
    finding = only_error(failing(wrong, inputs, reference=plain_rms_norm), "reference-mismatch")
    assert finding.parameters == ["the output"] and 0.2 < finding.relative_error < 0.4
    assert finding.location.function == "wrong"


LOOK_ALIKES = {
    "scalar": (lambda x: x.logsumexp(1).mean(), lambda x: x.exp().sum(1).log().sum() / len(x)),
    "cancelling": (lambda x: x.var(1), lambda x: (x.square().sum(1) - x.sum(1) ** 2 / 48) / 47),
    "product": (lambda x: x @ x.T, lambda x: (x[:, None] * x).sum(2)),
    "kinks": (F.relu, lambda x: x * (x > 0)),
    "tails": (lambda x: (4 * x).softmax(1), lambda x: (4 * x - (4 * x).logsumexp(1, True)).exp()),
    "indices": (lambda x: tuple(x.cummax(1)), lambda x: x.cummax(1).values),
    "random": (lambda x: F.dropout(x, 0.5), lambda x: F.dropout(x, 0.5) * 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_other_arithmetic_for_the_same_function_matches(name, dtype):
    fn, reference = LOOK_ALIKES[name]
    for seed in range(2):
        torch.manual_seed(seed)
        assert_op(fn, (torch.randn(6, 48).to(dtype),), reference=reference)


def test_one_wrong_value_is_named():
    def wrong(x):
        y = x.sin()
        y[-1, -1] = 0
        return y

    report = failing(wrong, (1 + torch.rand(50, 40).half(),), reference=torch.sin)
    assert only_error(report, "reference-mismatch").regions == {
        "the output": [((49, 50), (39, 40))]
    }


def test_a_gradient_that_differs_from_the_references_is_named():
    def straight_through(x):
        return x + (x.round() - x).detach()

    report = failing(torch.round, (torch.randn(9),), reference=straight_through)
    assert "the gradient of inputs[0]" in only_error(report, "reference-mismatch").message


def test_modules_are_compared_with_their_parameters_and_left_alone():
    layer, twin, x = nn.BatchNorm1d(4), nn.BatchNorm1d(4), torch.randn(8, 4)
    assert_op(layer, (x,), reference=twin)
    assert_op(
        layer, (x,), reference=lambda x: F.batch_norm(x, None, None, layer.weight, layer.bias, True)
    )
    assert not (layer.running_mean.any() or twin.running_mean.any())
    assert twin.weight.dtype == torch.float32 and twin.weight.grad is None
    twin.weight.register_hook(torch.neg)
    twin.bias.data += 1
    only_error(failing(layer, (x,), reference=twin), "reference-mismatch")


class Destructive(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, factor):
        result = 2 * x + y
        x.data.zero_()
        ctx.factor = factor
        return result

    @staticmethod
    def backward(ctx, gradient):
        for_y = gradient.clone()
        return gradient.mul_(ctx.factor), for_y, None


def test_overwrites_excuses_what_it_lists_and_nothing_else():
    x, y = torch.randn(6), torch.randn(6)
    report = assert_op(Destructive.apply, (x, y, 2), overwrites=(0, "grad_output"))
    assert [finding.severity for finding in report.findings] == ["intended"] * 2
    for factor, overwrites, phrase in [
        (2, (0,), "overwrites the gradient"),
        (2, (1, "grad_output"), "without telling autograd"),
        (3, (0, "grad_output"), "is not the derivative"),
    ]:
        report = failing(Destructive.apply, (x, y, factor), overwrites=overwrites)
        assert phrase in only_error(report, "wrong-backward").message


def test_a_gradient_that_is_returned_in_an_inputs_memory_matches_its_reference():
    def backward(gradient, x):
        x.data.copy_(gradient * x.cos())
        return x

    assert_op(
        function(torch.sin, backward), (torch.randn(6),), reference=torch.sin, overwrites=(0,)
    )


def test_an_operator_may_overwrite_a_gradient_of_its_own_making():
    double = function(lambda x: 2 * x, lambda g, x: g.mul_(2))
    assert not assert_op(lambda x: double(x).sin(), (torch.randn(6),)).findings


@pytest.mark.parametrize("hidden", [False, True], ids=["torch", "numpy"])
@pytest.mark.parametrize(
    "backward",
    [lambda g, x: g * x.detach().cos(), lambda g, x: g.detach() * x.cos()],
    ids=["slope", "grad_output"],
)
def test_second_order(backward, hidden):
    forward, x = in_numpy(numpy.sin) if hidden else torch.sin, torch.randn(7)
    assert_op(function(forward, lambda g, x: g * x.cos()), (x,), order=2)
    assert_op(function(forward, backward), (x,))
    finding = only_error(failing(function(forward, backward), (x,), order=2), "detached")
    assert finding.condition == "in the second derivative"


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LayerNorm(6),
        lambda: nn.BatchNorm1d(6),
        lambda: lambda x: F.cross_entropy(x, torch.arange(5)),
    ],
    ids=["layer_norm", "batch_norm", "cross_entropy"],
)
def test_second_order_through_a_backward_that_takes_saved_statistics(build):
    assert_op(build(), (torch.randn(5, 6, requires_grad=True),), order=2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off(mode):
    layer = nn.LayerNorm(6)
    with mode():
        assert_op(torch.sin, (torch.randn(5, 6),), reference=torch.sin)
        assert_op(layer, (torch.randn(5, 6),), reference=lambda x: F.layer_norm(x, (6,)))


def test_a_finding_speaks_of_inputs_and_names_the_output():
    kernel = function(lambda x: (x + 1, 2 * x), lambda first, second, x: first + 2.0006 * second)
    report = gradaudit.audit_op(kernel, torch.randn(6))
    finding = only_error(report, "wrong-backward")
    assert finding.outputs == ["output[1]"] and "6 input elements" in finding.message
    assert "weight" not in str(report) and "outputs   output[1]" in str(report)
    assert gradaudit.Report.load(report.to_json()) == report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": torch.ones(2)}, "must be a tuple"),
        ({"order": 3}, "1 or 2"),
        ({"overwrites": "grad_output"}, "write"),
        ({"overwrites": (1,)}, "from 0 to 0"),
        ({"overwrites": ("grad",)}, "grad_output"),
        ({"reference": 4}, "reference must be"),
        ({"reference": lambda x: (x, x)}, "returns 2 tensors"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        assert_op(**{"fn": torch.sin, "inputs": (torch.ones(2),)} | options)


def test_a_failing_reference_is_not_taken_for_a_refusal_of_strides():
    with pytest.raises(RuntimeError, match="view size"):
        assert_op(
            torch.flatten, (torch.randn(3, 4),), reference=lambda x: x.view(-1) + x.T.view(-1)
        )
    report = assert_op(torch.flatten, (torch.randn(3, 4),), reference=lambda x: x.view(-1))
    assert not report.coverage.notes
