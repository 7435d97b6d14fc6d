"""Wrapper subclasses, which keep their numbers in other tensors and support few operators."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils._pytree import tree_map

import gradaudit
from gradaudit.numerics.checksums import checksums
from gradaudit.numerics.tensors import copy_of, overwrite, same_bits
from tests.fixtures.deliberate_mismatches import regression, two_layers
from tests.fixtures.training import nothing
from tests.support import assert_clean, errors, only_error

aten = torch.ops.aten


class Wrapper(torch.Tensor):
    """It holds numbers times a scale, and cannot even be cloned or compared."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers, scale=1.0):
        layout = {"strides": numbers.stride(), "device": numbers.device}
        return cls._make_wrapper_subclass(cls, numbers.shape, **layout)

    def __init__(self, numbers, scale=1.0):
        self.numbers, self.scale = numbers, scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (aten.detach.default, aten.t.default):
            return cls(cls.rearranged(func, args[0].numbers), args[0].scale)
        if func in (aten.mm.default, aten.addmm.default):
            return cls.product(func, *tree_map(unwrapped, args))
        raise NotImplementedError(str(func))

    @staticmethod
    def rearranged(func, numbers):
        return func(numbers)

    @staticmethod
    def product(func, *operands):
        return func(*operands)


class NeverTransposed(Wrapper):
    @staticmethod
    def rearranged(func, numbers):
        return numbers


class InNumPy(Wrapper):
    @staticmethod
    def product(func, *operands):
        *bias, left, right = (operand.detach().cpu().numpy() for operand in operands)
        return torch.from_numpy(sum(bias, left @ right)).to(operands[0].device)


class AllOperators(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map(numbers_of, args), **tree_map(numbers_of, kwargs or {}))
        is_real = torch.is_tensor(result) and result.dtype == torch.float32
        return cls(result) if is_real else result


def numbers_of(item):
    return item.numbers if isinstance(item, Wrapper) else item


def unwrapped(item):
    return item.numbers.float() * item.scale if isinstance(item, Wrapper) else item


def quantised(kind, multiply=torch.mm):
    weight = kind(torch.randint(-127, 128, (8, 8), dtype=torch.int8), 0.003)
    model, inputs = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8)), torch.randn(6, 4)
    return (lambda: model[1](multiply(model[0](inputs), weight).tanh()).square().mean()), model


def trained(loss_fn, model, watching=True):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    with gradaudit.watch(model, on_finding=nothing) if watching else nullcontext() as watch:
        for _ in range(3):
            optimizer.zero_grad()
            loss_fn().backward()
            optimizer.step()
    return watching and watch.report


in_both = pytest.mark.parametrize("judge", [gradaudit.audit, trained], ids=["audit", "watch"])


@in_both
@pytest.mark.parametrize("kind", [Wrapper, InNumPy])
@pytest.mark.parametrize(
    "multiply", [torch.mm, F.linear, lambda x, w: F.linear(x, w, x[0])], ids=["mm", "t", "bias"]
)
def test_a_frozen_quantised_weight_is_consistent(judge, kind, multiply):
    assert_clean(judge(*quantised(kind, multiply)))


@in_both
def test_a_subclass_that_breaks_the_backward_of_an_operator(judge):
    finding = only_error(judge(*quantised(NeverTransposed)), "wrong-backward")
    assert "aten.mm" in finding.label and set(finding.parameters) == {"0.weight", "0.bias"}


def test_a_watch_changes_no_bit():
    models = []
    for watching in (False, True):
        torch.manual_seed(0)
        loss_fn, model = quantised(Wrapper)
        trained(loss_fn, model, watching)
        models.append(list(model.parameters()))
    assert all(map(torch.equal, *models))


def product_of_wrappers(factor):
    """As in float8 training, the wrappers live only inside a Function."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, left, right):
            ctx.save_for_backward(left, right)
            return torch.mm(Wrapper(left.to(torch.float8_e4m3fn)), Wrapper(right * 2, 0.5))

        @staticmethod
        def backward(ctx, gradient):
            left, right = ctx.saved_tensors
            return factor * gradient @ right.T, left.T @ gradient

    return Product


@in_both
@pytest.mark.parametrize("factor", [1, -1, 2])
def test_wrappers_inside_a_function(judge, factor):
    model, inputs, product = nn.Linear(32, 32), torch.randn(16, 32), product_of_wrappers(factor)
    report = judge(lambda: product.apply(model(inputs), model.weight).square().mean(), model)
    if factor == 1:
        assert_clean(report)
    else:
        only_error(report, "wrong-backward")


@in_both
def test_a_weight_that_is_wrapped_behind_autograds_back_is_detached(judge):
    model, inputs = nn.Linear(4, 4), torch.randn(6, 4)
    report = judge(lambda: torch.mm(model(inputs), Wrapper(model.weight * 2)).sin().sum(), model)
    assert only_error(report, "detached").parameters == ["weight"]


@in_both
def test_a_trained_wrapper_that_supports_all_operators(judge):
    model = two_layers()
    model[0].weight = nn.Parameter(AllOperators(model[0].weight.detach()))
    assert_clean(judge(*regression(model)))


def test_a_trained_wrapper_with_few_operators_is_inconclusive_and_unharmed():
    numbers, inputs = torch.randn(4, 4), torch.randn(6, 4)
    weight = nn.Parameter(Wrapper(numbers.clone()))
    report = gradaudit.audit(lambda: torch.mm(inputs, weight).sin().sum(), [weight])
    assert report.verdict == "inconclusive", str(report)
    assert torch.equal(weight.numbers, numbers)


def test_copies_comparisons_and_checksums_go_by_what_a_wrapper_holds():
    wrapper = Wrapper(torch.randn(4, 4), 0.5)
    copy = copy_of(wrapper)
    assert (
        copy.scale == 0.5 and same_bits(copy, wrapper) and checksums([copy]) == checksums([wrapper])
    )
    wrapper.numbers[2, 1] += 1
    assert not same_bits(copy, wrapper) and checksums([copy]) != checksums([wrapper])
    overwrite(wrapper, copy)
    assert torch.equal(wrapper.numbers, copy.numbers)


def test_a_watch_does_not_break_expanded_weights():
    model = nn.Linear(3, 2)
    with gradaudit.watch(model, on_finding=nothing):
        call_for_per_sample_grads(model)(torch.randn(4, 3)).sum().backward()
    assert model.weight.grad_sample.shape == (4, 2, 3)


def float8_training(recipe="tensorwise", dtype=torch.float32):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    model = convert_to_float8_training(two_layers().to(dtype), config=config)
    inputs = torch.randn(16, 32, dtype=dtype)
    return (lambda: (model(inputs) - 0.3).square().mean()), model


@pytest.mark.slow
@in_both
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torchao_float8_training_is_consistent(judge, recipe, dtype):
    assert_clean(judge(*float8_training(recipe, dtype)))


@pytest.mark.slow
@in_both
@pytest.mark.parametrize("factor", [-1, 1.5])
def test_torchao_float8_training_with_a_wrong_backward(judge, factor, monkeypatch):
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args as product

    right = product.backward
    monkeypatch.setattr(product, "backward", staticmethod(lambda ctx, g: right(ctx, factor * g)))
    only_error(judge(*float8_training()), "wrong-backward")


@pytest.mark.slow
@in_both
@pytest.mark.parametrize(("rows", "blocks"), [(64, (16, 4)), (256, (64, 256)), (4096, (64, 256))])
def test_torchao_nf4_weights(judge, rows, blocks):
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

    weight = to_nf4(torch.randn(rows, 64) / 8, *blocks)
    model, inputs = nn.Linear(4, 64), torch.randn(6, 4)
    assert_clean(judge(lambda: linear_nf4(model(inputs), weight).tanh().mean(), model))
    report = judge(lambda: linear_nf4(model(inputs) * model.bias.detach(), weight).mean(), model)
    assert [finding.parameters for finding in errors(report)] == [["bias"]]
