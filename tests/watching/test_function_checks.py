"""Single calls of a Function are checked between audits: new kinds at once, others at random."""

import pytest
import torch

from tests.fixtures.twins import assert_unchanged_and_consistent, steps_of, trained
from tests.support import only_error

AT = 14


@pytest.fixture(autouse=True)
def _no_random_audits(monkeypatch):
    monkeypatch.setattr("gradaudit.watching.scheduler.AUDIT_TIME_SHARE", 1e-12)


@pytest.fixture
def no_spot_checks(monkeypatch):
    monkeypatch.setattr("gradaudit.watching.scheduler.SPOT_CHECK_GRACE_SECONDS", -1e9)


def sine(is_wrong=lambda inputs, mode: False, calls=None):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs, mode):
            ctx.save_for_backward(inputs)
            ctx.mode = mode
            if calls is not None:
                calls.append(mode)
            return inputs.sin()

        @staticmethod
        def backward(ctx, upstream):
            (inputs,) = ctx.saved_tensors
            return upstream * inputs.cos() * (2 if is_wrong(inputs, ctx.mode) else 1), None

    return Sine.apply


def inside_a_model(function, rows=32, mode=1):
    """On one step the batch has this many rows, and the Function this argument."""

    class Layer(torch.nn.Linear):
        def forward(self, inputs, mode):
            return function(super().forward(inputs), mode)

    def loss(model, step):
        given = (rows, mode) if step == AT else (32, 1)
        return model(torch.randn(given[0], 8), given[1]).square().mean()

    return steps_of(loss, AT + 3), lambda: Layer(8, 8)


CHANGES = [{"rows": 24}, {"rows": 1}, {"rows": 96}, {"mode": 2}, {"mode": "fast"}, {"mode": -1.0}]


@pytest.mark.usefixtures("no_spot_checks")
@pytest.mark.parametrize("action", ["watch", "skip"])
@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_a_new_size_or_argument_is_checked_on_its_step(change, action):
    loop, build = inside_a_model(
        sine(lambda inputs, mode: (len(inputs), mode) != (32, 1)), **change
    )
    _, report = trained(loop, action, build)
    finding = only_error(report, "wrong-backward")
    assert finding.step == AT and set(finding.parameters) == {"weight", "bias"}
    assert [refusal.step for refusal in report.refused] == [AT] * (action == "skip")


@pytest.mark.parametrize("action", ["watch", "stop"])
@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_an_honest_function_is_checked_without_another_call(change, action):
    loop, build = inside_a_model(sine(calls=(calls := [])), **change)
    report = assert_unchanged_and_consistent(loop, action, build)
    assert len(calls) == 2 * (AT + 3) and report.coverage.checks["spot-check"] > 1


def test_a_spot_check_finds_what_depends_on_values_alone():
    steps = []
    loop, build = inside_a_model(sine(lambda *_: steps.append(None) or len(steps) > 4))
    assert only_error(trained(loop, "watch", build)[1], "wrong-backward").step == 4


@pytest.mark.usefixtures("no_spot_checks")
def test_sizes_that_vary_are_soon_all_known():
    function = sine()
    loop = steps_of(
        lambda model, step: function(model(torch.randn(5 + step % 59, 8)), step / 200).sum(), 200
    )
    assert assert_unchanged_and_consistent(loop, "watch").coverage.checks["spot-check"] < 50
