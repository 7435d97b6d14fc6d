"""Whatever fails inside an audit, a faulty loss is never called consistent."""

import logging
import runpy

import pytest
import torch
import torch.nn.functional as F

import gradaudit
from gradaudit.auditing import examination
from gradaudit.auditing.blame import findings
from tests.auditing.test_no_harm import Stateful, snapshot
from tests.fixtures import disguised_zero_loss as disguised
from tests.fixtures.injection import OutOfMemoryInKernel, OutOfMemoryInOurCall
from tests.support import ROOT, assert_clean, errors, only_error


def case(name):
    return runpy.run_path(str(ROOT / "tests" / "cases" / f"{name}.py"))["build"]


def in_numpy():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(x.detach().cpu().numpy() ** 2).to(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    w = torch.randn(6, requires_grad=True)
    return lambda: Square.apply(w.tanh()).sum(), [w]


# One for each witness that can find an error.
FAULTY = {
    "function": case("fused_loss_ignores_upstream"),
    "black_box": in_numpy,
    "hook": case("hook_halves_state_gradient"),
    "operator": case("ctc_scores_not_normalised"),
    "break": case("kl_term_under_no_grad"),
    "phantom": lambda: disguised.host(disguised.plain),
    "rerun": case("terms_rewrapped_in_new_tensor"),
    "non_finite": case("where_unselected_branch_nan"),
}
QUICK = ("function", "phantom")


@pytest.mark.parametrize("injector", [OutOfMemoryInOurCall, OutOfMemoryInKernel])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in FAULTY]
)
def test_out_of_memory_is_never_consistent(name, injector):
    loss_fn, params = FAULTY[name]()

    def audit(injection):
        with injection.active():
            return gradaudit.audit(loss_fn, params)

    admitted = 0
    for injection in injector.spread_over(audit, 40):
        try:
            report = audit(injection)
        except torch.OutOfMemoryError:  # while the arguments were being read
            continue
        assert report.verdict != "consistent", f"at moment {injection.at}: {report}"
        said = any("out of memory" in item for item in report.unchecked)
        assert said or errors(report), f"at moment {injection.at}: {report}"
        admitted += said
    assert admitted >= 30


@pytest.mark.slow
def test_out_of_memory_leaves_the_model_as_it_was():
    model, outsider = Stateful(), torch.ones((), requires_grad=True)
    model.queue = torch.zeros(8, 4)  # the large one makes each snapshot slow

    def audit(injection):
        with injection.active():
            gradaudit.audit(lambda: outsider * model(), model)

    before = snapshot(model, outsider)
    for injection in OutOfMemoryInOurCall.spread_over(audit, 60):
        audit(injection)
        assert snapshot(model, outsider) == before, f"at moment {injection.at}"


def two_faults():
    w, v = (torch.randn(4, requires_grad=True) for _ in range(2))
    return lambda: w.detach().square().sum() + ((2.0**30 + v) - 2.0**30).sum(), {"w": w, "v": v}


@pytest.mark.parametrize("first", [True, False])
def test_findings_survive_the_failure_of_another_check(monkeypatch, caplog, first):
    def broken(analysis):
        raise KeyError("our bug")

    extra = {broken: "something"}
    checks = extra | examination.CHECKS if first else examination.CHECKS | extra
    monkeypatch.setattr(examination, "CHECKS", checks)
    with caplog.at_level(logging.DEBUG, "gradaudit"):
        report = gradaudit.audit(*two_faults())
    assert {finding.rule for finding in errors(report)} == {"detached", "phantom-gradient"}
    assert report.unchecked == ["something: gradaudit failed: KeyError: 'our bug'"]
    assert ", in broken" in caplog.text  # the traceback


def test_a_cause_that_cannot_be_traced_costs_no_other(monkeypatch):
    def trace(causes, *others, original=findings.trace):
        if any(cause.rule == "detached" for cause in causes):
            raise MemoryError
        return original(causes, *others)

    monkeypatch.setattr(findings, "trace", trace)
    report = gradaudit.audit(*two_faults())
    only_error(report, "phantom-gradient")
    assert any("a suspected detached at" in item for item in report.unchecked)


def test_a_rerun_that_fails_is_not_taken_for_no_effect():
    w = torch.ones(4, requires_grad=True)

    def loss_fn():
        total = w.sum().item()
        if total < 4:
            raise ValueError("out of the domain on one side, however small the step")
        return w.square().sum() + total

    assert gradaudit.audit(loss_fn, [w]).verdict != "consistent"


def test_more_faint_terms_than_the_budget_are_unchecked():
    w = torch.randn(40, requires_grad=True)

    def audit(count):
        def loss_fn():
            return {"task": w.square().sum()} | {n: 1e-9 * w[n] for n in range(count)}

        return gradaudit.audit(loss_fn, [w])

    assert_clean(audit(32))
    assert "only 32 of the 40 terms" in audit(40).unchecked[0]


def test_an_operator_without_a_second_derivative_is_still_probed():
    w = torch.randn(8, requires_grad=True)
    report = gradaudit.audit(lambda: (1e12 * (F.hardsigmoid(w / 1e12) - 0.5)).sum(), [w])
    only_error(report, "phantom-gradient")


def test_a_cancellation_is_found_however_late_it_comes():
    w = torch.randn(8, requires_grad=True)

    def loss_fn():
        shifted = 2.0**30 + w
        for _ in range(600):
            shifted = shifted * 1.0
        return (shifted - 2.0**30).sum()

    only_error(gradaudit.audit(loss_fn, [w]), "phantom-gradient")
