"""Kernels that compute out of the tape's sight."""

import itertools
import os
import pty
import subprocess
import sys

import numpy
import pytest
import torch
import torchdiffeq
from torch import nn

import gradaudit
from gradaudit.auditing import call_budget
from tests.auditing.test_operators import function, in_numpy
from tests.support import assert_clean, named_mask, only_error


def sine_computed_in(dtype):
    return in_numpy(lambda x: torch.from_numpy(x).to(dtype).sin().double().numpy() + x)


@pytest.mark.parametrize(
    ("outside", "inside", "smallest_error"),
    [
        (torch.float64, torch.float32, 1.001),
        (torch.float32, torch.float32, 1.001),
        (torch.float32, torch.float16, 1.2),
        (torch.float32, torch.bfloat16, 1.2),
    ],
    ids=str,
)
def test_a_kernel_is_judged_at_its_real_resolution(outside, inside, smallest_error):
    def kernel(factor):
        return function(
            sine_computed_in(inside), lambda g, x: factor * g * (1 + x.to(inside).cos().to(x))
        )

    for seed in range(3):
        torch.manual_seed(seed)
        x = torch.randn(8, 32, dtype=outside)
        assert_clean(gradaudit.audit_op(kernel(1), x))
    only_error(gradaudit.audit_op(kernel(smallest_error), x), "wrong-backward")


@pytest.mark.parametrize("levels", [1, 16, 100])
def test_a_quantiser_is_not_excused_as_a_coarse_kernel(levels):
    kernel = function(in_numpy(lambda x: (x * levels).round() / levels), lambda g, x: g)
    only_error(gradaudit.audit_op(kernel, torch.randn(40, 40)), "wrong-backward")


def in_float32(formula):
    return lambda x: in_numpy(formula)(x.float()).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor", [0, -1, 2])
@pytest.mark.parametrize("place", [(0, 0), (199, 299), (77, 299), (199, 5)], ids=str)
def test_one_wrong_element_at_an_edge(place, factor, dtype):
    def backward(gradient, x):
        right = gradient * x.cos()
        right[place] *= factor
        return right

    x = (0.3 * torch.randn(200, 300)).to(dtype)
    finding = only_error(
        gradaudit.audit_op(function(in_float32(numpy.sin), backward), x), "wrong-backward"
    )
    named = named_mask(finding, "inputs[0]", x.shape)
    assert named[place] and named.sum() <= 4


def softmax(x):
    return numpy.exp(x) / numpy.exp(x).sum(-1, keepdims=True)


def through_autograd(formula):
    def backward(gradient, x):
        return torch.func.vjp(formula, x.float())[1](gradient.float())[0].to(x.dtype)

    return backward


HONEST = {
    "relu": (lambda x: numpy.maximum(x, 0), torch.relu),
    "softmax": (softmax, lambda x: x.softmax(-1)),
    "tails": (lambda x: softmax(6 * x), lambda x: (6 * x).softmax(-1)),
    "mean_of_abs": (lambda x: numpy.abs(x).mean()[None], lambda x: x.abs().mean()[None]),
    "row_maximum": (lambda x: x.max(-1), lambda x: x.amax(-1)),
    "close_values_sorted": (numpy.sort, lambda x: x.sort().values),
    "cumsum": (lambda x: x.cumsum(-1), lambda x: x.cumsum(-1)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", HONEST)
def test_few_elements_raise_no_alarm_on_honest_kernels(name, dtype):
    forward, formula = HONEST[name]
    for seed in range(3):
        torch.manual_seed(seed)
        kernel = function(in_float32(forward), through_autograd(formula))
        report = gradaudit.audit_op(kernel, torch.randn(30, 100).to(dtype))
        assert not report.findings and (dtype != torch.float32 or not report.unchecked), str(report)


def test_a_small_error_shows_in_a_scalar_that_is_computed_in_float32():
    forward = in_float32(lambda x: numpy.log(numpy.exp(x).sum(-1)).mean()[None])
    backward = through_autograd(lambda x: 1.002 * x.logsumexp(-1).mean()[None])
    report = gradaudit.audit_op(function(forward, backward), torch.randn(4, 16))
    only_error(report, "wrong-backward")


def test_a_slow_kernel_has_a_budget_and_what_it_leaves_is_unchecked(monkeypatch):
    calls = []
    forward = in_numpy(lambda x: calls.append(1) or numpy.sin(x))
    clock = itertools.count(step=10)  # so each call takes ten seconds
    monkeypatch.setattr(call_budget, "monotonic", lambda: next(clock))
    report = gradaudit.audit_op(function(forward, lambda g, x: g * x.cos()), torch.randn(9))
    assert report.verdict == "inconclusive" and "too slow" in report.unchecked[0]
    assert len(calls) <= 12


@pytest.mark.parametrize("on_terminal", [True, False])
@pytest.mark.slow
def test_a_long_audit_shows_progress_on_a_terminal_alone(on_terminal):
    program = (
        "import time, torch, gradaudit\n"
        "from gradaudit.auditing import progress\n"
        "progress.SECONDS_BEFORE_PROGRESS = 0.1\n"
        "w = torch.ones(2, requires_grad=True)\n"
        "gradaudit.audit(lambda: time.sleep(0.6) or w.sum(), [w])\n"
    )
    reader, writer = pty.openpty() if on_terminal else os.pipe()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run([sys.executable, "-c", program], stderr=writer, env=environment, check=True)
    os.write(writer, b"end")
    written = os.read(reader, 100_000)
    assert (b"gradaudit: recording" in written) if on_terminal else written == b"end"


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 14), nn.Tanh(), nn.Linear(14, 3))

    def forward(self, t, y):
        return self.layers(y)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-7)], ids=["32", "64"]
)
@pytest.mark.parametrize("solve", [torchdiffeq.odeint, torchdiffeq.odeint_adjoint])
@pytest.mark.slow
def test_ode_solvers_with_tight_tolerances(solve, dtype, tolerance):
    field, start = Field().to(dtype), torch.randn(4, 3, dtype=dtype)
    times = torch.tensor([0.0, 1.0], dtype=dtype)

    def loss_fn():
        return solve(field, start, times, rtol=tolerance, atol=tolerance / 100)[-1].square().mean()

    assert_clean(gradaudit.audit(loss_fn, field))
