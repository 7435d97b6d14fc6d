"""A built-in backward kernel is measured once for each operator, dtype, layout and device."""

import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

import gradaudit
from gradaudit.auditing.checks import operators
from tests.support import assert_clean, errors, is_marked, only_error


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(operators, "_kernels_found_right", set())


@contextmanager
def device_kernel(name, kernel):
    """Replace one of torch's kernels, as a device's own library does."""
    key = torch.zeros(()).device.type.upper()
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, kernel, key)
        yield


def silu_backward(is_wrong):
    def kernel(upstream, x):
        slope = x.sigmoid() * (1 + x * (1 - x.sigmoid()))
        return upstream * slope * (1.2 if is_wrong(upstream, x) else 1)

    return kernel


def audit_silu(rows=5, dtype=torch.float32, prepare=lambda x: x):
    w, target = torch.randn(rows, 7, dtype=dtype, requires_grad=True), torch.randn(rows, 7)

    def loss_fn():
        y = F.silu(prepare(2 * w))  # cause
        return (y * target).sum()

    return gradaudit.audit(loss_fn, {"w": w})


def transposed(x):
    return x.T.contiguous().T


FAULTS = {
    "layout": (lambda _, x: not x.is_contiguous(), {"prepare": transposed}),
    "gaps": (lambda _, x: not x.is_contiguous(), {"prepare": lambda x: x.repeat(1, 2)[:, ::2]}),
    "dtype": (lambda _, x: x.dtype is torch.bfloat16, {"dtype": torch.bfloat16}),
    "large": (lambda _, x: not x.is_contiguous(), {"prepare": transposed, "rows": 9001}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_is_wrong_for_one_kind_of_input(fault):
    is_wrong, options = FAULTS[fault]
    with device_kernel("silu_backward", silu_backward(is_wrong)):
        assert_clean(audit_silu())
        for _ in range(2):  # a fault is not remembered as a measurement that is done
            finding = only_error(audit_silu(**options), "wrong-backward")
            assert is_marked(finding) and finding.parameters == ["w"]
    assert_clean(audit_silu(**options))


def test_a_kernel_that_is_wrong_in_one_mode():
    def kernel(upstream, x, *, approximate="none"):
        slope = (1 + torch.erf(x / 2**0.5)) / 2 + x * (-x * x / 2).exp() / (2 * torch.pi) ** 0.5
        return upstream * slope * (1 if approximate == "none" else 0.9)

    w = torch.randn(6, requires_grad=True)
    with device_kernel("gelu_backward", kernel):
        assert_clean(gradaudit.audit(lambda: F.gelu(w).sum(), [w]))
        assert errors(gradaudit.audit(lambda: F.gelu(w, approximate="tanh").sum(), [w]))


def test_a_kernel_is_measured_once_and_on_small_inputs(monkeypatch):
    measured = []

    class Counting(operators.BlackBox):
        def __init__(self, function, inputs, *args, **kwargs):
            measured.append(max(tensor.numel() for tensor in inputs))
            super().__init__(function, inputs, *args, **kwargs)

    monkeypatch.setattr(operators, "BlackBox", Counting)
    assert_clean(audit_silu(rows=9001))
    assert 0 < max(measured) < 1000
    measured.clear()
    assert_clean(audit_silu(rows=12))
    assert not measured


def test_a_gradient_of_zero_does_not_use_up_the_measurement():
    w = torch.randn(6, requires_grad=True)
    with device_kernel("silu_backward", silu_backward(lambda *_: True)):
        assert_clean(gradaudit.audit(lambda: 0 * F.silu(w).sum(), [w]))
        only_error(gradaudit.audit(lambda: F.silu(w).sum(), [w]), "wrong-backward")


def test_an_operator_whose_backward_never_runs_is_not_measured():
    w = (3 * torch.rand(6)).requires_grad_()
    # A power of -1 has no slope, and none is asked of it.
    assert_clean(gradaudit.audit(lambda: ((-1) ** w.detach().floor() * w).sum(), [w]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length_scale", [0.1, 0.03, 0.02, 0.01])
def test_a_cholesky_factor_of_covariances_that_are_mostly_tiny(length_scale, dtype):
    for seed in range(3):
        torch.manual_seed(seed)
        x, y = torch.rand(11, 1, dtype=dtype), torch.randn(11, 1, dtype=dtype)
        raw = torch.tensor([length_scale, 0.01], dtype=dtype).log().requires_grad_()

        def loss_fn(x=x, y=y, raw=raw):
            covariances = (-((x - x.T) / raw[0].exp()).square() / 2).exp()
            root = torch.linalg.cholesky(covariances + raw[1].exp() * torch.eye(11))
            whitened = torch.linalg.solve_triangular(root, y, upper=False)
            return whitened.square().sum() / 2 + root.diagonal().log().sum()

        assert_clean(gradaudit.audit(loss_fn, [raw]))
