"""A term that rounding makes constant is caught in any arithmetic; honest constants are not."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch import nn

import gradaudit
from tests.fixtures import zero_term_grammar as grammar
from tests.support import assert_clean, culprits, errors, only_error


def one_of(choices):
    return st.integers(0, len(choices) - 1)


def toy_state(seed, dtype):
    torch.manual_seed(seed)
    return (0.5 * torch.randn(3, 4)).to(dtype).requires_grad_()


def largest_gradient(term, toy):
    """Of a term that is exactly zero and has a gradient. Any other is not an example."""
    (gradient,) = torch.autograd.grad(term, toy)
    assume(term == 0 and gradient.isfinite().all() and gradient.any())
    return gradient.abs().max().item()


def assert_caught_beside_a_task(term, toy):
    weight, x = torch.randn(4, requires_grad=True), torch.randn(8, 4)
    report = gradaudit.audit(
        lambda: (x @ weight).square().mean() + term(), {"toy": toy, "w": weight}
    )
    assert {finding.rule for finding in errors(report)} == {"phantom-gradient"}, str(report)
    assert culprits(report) == {"toy"}


@settings(max_examples=200, derandomize=True, deadline=None, phases=[Phase.generate])
@given(
    one_of(grammar.ABSORBING),
    st.lists(one_of(grammar.PASSING), max_size=3),
    one_of(grammar.CANCELLING),
    st.sampled_from(
        [(torch.float32, 30), (torch.float32, 40), (torch.bfloat16, 16), (torch.float64, 62)]
    ),
    st.sampled_from([1e-6, 1.0, 1e9]),
)
def test_random_zero_terms_are_caught(absorbing, passing, cancelling, arithmetic, scale):
    dtype, exponent = arithmetic
    toy = toy_state(absorbing, dtype)
    erase = partial(grammar.ABSORBING[absorbing], C=2.0**exponent)

    def term():
        return scale * grammar.zero_term(toy, erase, passing, cancelling)

    largest_gradient(term(), toy)
    assert_caught_beside_a_task(term, toy)


@settings(max_examples=200, derandomize=True, deadline=None, phases=[Phase.generate])
@given(
    one_of(grammar.SATURATING),
    st.lists(one_of(grammar.PASSING), max_size=3),
    one_of(grammar.CANCELLING),
    st.sampled_from(
        [(torch.float32, far) for far in (18.5, 20.0, 30.0)]
        + [(torch.bfloat16, 8.0), (torch.bfloat16, 14.0), (torch.float64, 40.0)]
    ),
    st.sampled_from([1e-6, 1e-4, 1.0, 1e3]),
)
def test_random_saturating_terms_are_caught(saturating, passing, cancelling, arithmetic, gradient):
    """Each is scaled so that its largest gradient is the one drawn."""
    dtype, far = arithmetic
    toy = toy_state(saturating, dtype)
    erase = partial(grammar.SATURATING[saturating], far=far)
    term = partial(grammar.zero_term, toy, erase, passing, cancelling)
    scale = gradient / largest_gradient(term(), toy)
    assert_caught_beside_a_task(lambda: scale * term(), toy)


def test_weights_absorbed_by_a_number_that_moves():
    large, toy = (torch.rand(8).add(1).requires_grad_() for _ in range(2))
    report = gradaudit.audit(
        lambda: (2.0**30 * large + toy).sum() - (2.0**30 * large).sum(),
        {"large": large, "toy": toy},
    )
    assert only_error(report, "phantom-gradient").parameters == ["toy"]


def test_a_frozen_tensor_that_joins_an_honest_one_before_any_sum():
    w, toy = (torch.rand(8, requires_grad=True) for _ in range(2))
    report = gradaudit.audit(
        lambda: (w + (2.0**30 + toy).frac()).square().sum(), {"w": w, "toy": toy}
    )
    assert only_error(report, "phantom-gradient").parameters == ["toy"]


def test_a_watch_catches_a_rewritten_term_and_says_that_it_is_zero():
    model = nn.Linear(4, 4)
    with gradaudit.watch(model, on_finding=print) as run:
        term = (2.0**30 + model.bias).sum() - 4 * 2.0**30
        (model.weight.square().sum() + term).backward()
    (finding,) = run.report.findings
    assert "exactly 0.0" in finding.message and finding.parameters == ["bias"]


HONEST_CONSTANTS = {
    "switched_off": lambda h: 0.0 * h.square().mean(),
    "inactive_hinge": lambda h: (h.square().mean() - 1e4).relu(),
    "probabilities_sum_to_one": lambda h: 10 * (h[0].softmax(0).sum() - 1),
    "unit_length": lambda h: F.normalize(h[0], dim=0).norm() - 1,
    "ratio_to_itself": lambda h: (h[0, 0] / h[0, 0] - 1) * 10,
    "centred_mean": lambda h: (h - h.mean()).mean(),
    "large_constant": lambda h: (h.mean() + 1000) / 1000,
    "near_its_target": lambda h: (h.sigmoid().mean() - 0.5).abs(),
    "empty_mask": lambda h: (h * torch.zeros_like(h)).sum(),
    "sign": lambda h: h.sign().mean(),
    "saturated": lambda h: (100 + h).tanh().mean() - 1,
    "softmax_of_one": lambda h: h[:, :1].softmax(1).log().sum(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", HONEST_CONSTANTS)
def test_honest_terms_that_do_not_move(name, dtype):
    for seed in range(3):
        torch.manual_seed(seed)
        layer, x = nn.Linear(6, 5).to(dtype), torch.randn(16, 6).to(dtype)

        def loss_fn(layer=layer, x=x):
            return layer(x).square().mean() + HONEST_CONSTANTS[name](layer(x))

        assert_clean(gradaudit.audit(loss_fn, layer))


def test_a_kl_term_that_16_bits_erase_says_so():
    encoder, x = nn.Linear(8, 8), torch.randn(16, 8)

    def loss_fn(cast):
        with torch.autocast(x.device.type, torch.bfloat16):
            mean, log_variance = cast(1e-3 * encoder(x)).chunk(2, 1)
            return -0.5 * (1 + log_variance - mean.square() - log_variance.exp()).sum()

    found = errors(gradaudit.audit(lambda: loss_fn(lambda h: h), encoder))
    assert found and all("16 bits" in f.advice and "cast to float32" in f.advice for f in found)
    assert_clean(gradaudit.audit(lambda: loss_fn(torch.Tensor.float), encoder))


def test_a_tail_that_comes_free_and_is_erased_again_is_caught():
    """One element lies at the end of GELU's flat region. Adding 1 erases what a push frees."""
    with torch.device("cpu"):
        drawn = toy_state(7, torch.bfloat16).detach()
    toy = drawn.to(torch.get_default_device()).requires_grad_()
    term = partial(grammar.zero_term, toy, partial(grammar.SATURATING[8], far=14.0), [3], 0)
    scale = 1 / torch.autograd.grad(term(), toy)[0].abs().max().item()
    assert_caught_beside_a_task(lambda: scale * term(), toy)
