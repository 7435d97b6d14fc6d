"""NaN and infinity on any step, and the skips and masks that are normal."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradaudit
from tests.fixtures.devices import run_device
from tests.fixtures.loops import (
    adamw,
    assert_finds,
    assert_honest,
    assert_inconclusive,
    mse,
    network,
    plain_steps,
    reports_of,
    sgd,
)
from tests.fixtures.training import nothing, watched
from tests.support import is_marked, only_error

LATE = 70


@pytest.fixture(autouse=True, params=["read at once", "read later"])
def only_first_steps_are_audited(request, monkeypatch):
    """On an accelerator the answers are read later."""
    monkeypatch.setattr("gradaudit.watching.scheduler.AUDIT_TIME_SHARE", 1e-9)
    if request.param == "read later":
        monkeypatch.setattr("gradaudit.numerics.readings.reads_are_free", lambda _: False)


def spoiling(at=LATE, steps=LATE + 5, loss=nothing, before_step=nothing, after_step=nothing):
    def loop(model):
        optimizer = sgd(model)
        for step in range(steps):
            optimizer.zero_grad()
            (mse(model) + (loss(model) if step == at else 0)).backward()
            step == at and before_step(model)
            optimizer.step()
            step == at and after_step(model)

    return loop


def log_of_zero(model):
    logarithm = (model[0].bias * 0).log()  # cause
    return (logarithm * 0).sum()


def root_of_zero(model):
    return (model[0].bias * 0).sum().sqrt()  # cause


def nan_in_the_batch(model):
    return model(torch.full((2, 8), torch.nan)).sum()  # cause


def a_row_that_is_all_masked(model):
    scores = model[0].weight.masked_fill(torch.arange(16).view(-1, 1) == 3, -torch.inf)
    return scores.softmax(1).square().sum()  # cause


SPOILERS = [log_of_zero, root_of_zero, nan_in_the_batch, a_row_that_is_all_masked]


@pytest.mark.parametrize("term", SPOILERS)
def test_the_first_step_is_named(term):
    finding = assert_finds("non-finite", "error", spoiling(loss=term))
    assert finding.step == LATE
    assert finding.count == (1 if term is a_row_that_is_all_masked else 5)  # its gradient is finite


@pytest.mark.parametrize("term", SPOILERS)
def test_on_an_audited_step_the_first_operation_is_named(term):
    finding = assert_finds("non-finite", "error", spoiling(1, 4, term))
    assert finding.step == 1 and is_marked(finding)


@pytest.mark.parametrize("term", [log_of_zero, nan_in_the_batch, a_row_that_is_all_masked])
def test_an_audit_names_the_line_in_its_error(term):
    model = network()
    with pytest.raises(gradaudit.UsageError, match=r"(?s)not finite.*test_non_finite.py.*# cause$"):
        gradaudit.audit(lambda: mse(model) + term(model), model)


def test_an_infinite_loss_with_a_finite_gradient():
    finding = assert_finds("non-finite", "error", spoiling(loss=lambda _: torch.inf))
    assert (finding.step, finding.count) == (LATE, 1) and "the loss is" in finding.message


def test_a_gradient_that_is_spoiled_after_backward():
    loop = spoiling(before_step=lambda model: model[0].bias.grad[:1].fill_(torch.inf))
    for report in reports_of(loop):
        found = {(finding.rule, finding.step) for finding in report.findings}
        assert found == {("non-finite", LATE), ("gradient-changed", LATE)}


def test_weights_that_are_spoiled_after_the_last_step():
    loop = spoiling(steps=LATE + 1, after_step=lambda model: model[0].bias.data[2].fill_(torch.nan))
    assert assert_finds("non-finite", "error", loop).regions == {"0.bias": [((2, 3),)]}


def test_a_step_that_makes_nan_of_finite_gradients():
    def loop(model):
        optimizer = adamw(model, eps=0)
        optimizer.zero_grad()
        model(torch.zeros(2, 8)).sum().backward()
        optimizer.step()  # cause

    assert assert_finds("non-finite", "error", loop).parameters == ["0.weight"]


def test_a_run_that_stops_before_the_step():
    def loop(model):
        plain_steps(model, optimizer := sgd(model), 20)
        optimizer.zero_grad()
        nan_in_the_batch(model).backward()

    assert assert_finds("non-finite", "error", loop).step == 20


def scaled(spoils, steps, fused=False, **settings):
    def loop(model):
        optimizer, scaler = (
            adamw(model, fused=fused),
            torch.amp.GradScaler(run_device(), **settings),
        )
        for step in range(steps):
            optimizer.zero_grad()
            with torch.autocast(run_device(), torch.float16):
                loss = mse(model)
            scaler.scale(loss + (spoils(step) or nothing)(model)).backward()
            scaler.step(optimizer)
            scaler.update()

    return loop


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
class TestScaler:
    def test_it_skips_for_ever(self, fused):
        loop = scaled(lambda step: step >= 5 and root_of_zero, 90, fused)
        for report in reports_of(loop):
            assert only_error(report, "non-finite").step == 5 and not report.unchecked

    def test_it_skips_a_few_batches(self, fused):
        loop = scaled(lambda step: step in (0, 20, 21) and nan_in_the_batch, 25, fused)
        assert assert_honest(loop).coverage.steps == 25

    def test_it_starts_far_too_high(self, fused):
        assert_honest(scaled(nothing, 40, fused, init_scale=2.0**40))

    def test_it_is_still_skipping_when_the_run_ends(self, fused):
        loop = scaled(lambda step: step >= 5 and root_of_zero, 15, fused)
        assert_inconclusive("skipped all of its last steps", loop)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("at", [1, 5, LATE])
def test_a_loop_that_drops_a_nan_batch_itself(at, set_to_none):
    def loop(model):
        optimizer = sgd(model)
        for step in range(at + 4):
            optimizer.zero_grad(set_to_none)
            (nan_in_the_batch if step == at else mse)(model).backward()
            if model[0].weight.grad.isfinite().all():
                optimizer.step()

    assert_honest(loop)


def test_a_parameter_that_begins_with_a_mask_of_infinities():
    def build():
        model = nn.Linear(8, 4)
        model.bias.data[0] = -torch.inf
        return model

    def loop(model):
        optimizer = sgd(model)
        for _ in range(4):
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(8, 8)), torch.randint(1, 4, (8,))).backward()
            optimizer.step()

    assert_honest(loop, build)


def test_raise_comes_before_the_weights_move():
    model = network()
    with (
        pytest.raises(gradaudit.InconsistentGradientError),
        watched(model, None, every=None, on_finding="raise"),
    ):
        spoiling(loss=nan_in_the_batch)(model)
    assert model[0].weight.isfinite().all()
