"""Functions that compute out of the tape's sight, in a running loop."""

import numpy
import pytest
import torch
from torch import nn

from gradaudit.watching.scheduler import Plan, StepSampler
from tests.fixtures.late_terms import assert_same_weights, train
from tests.support import assert_clean, only_error


def softplus(calls, slope=lambda upstream: 1.0, side_effect=lambda: None):
    class Softplus(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs):
            calls.append(inputs.shape)
            side_effect()
            ctx.save_for_backward(inputs)
            values = numpy.logaddexp(inputs.detach().cpu().numpy(), 0)
            return torch.as_tensor(values, device=inputs.device)

        @staticmethod
        def backward(ctx, upstream):
            slopes = slope(upstream) * ctx.saved_tensors[0].sigmoid()
            return upstream.mul_(slopes)  # as fused kernels do

    return Softplus.apply


def stack():
    return nn.ModuleList(nn.Linear(8, 8) for _ in range(3))


def loss_with(activation):
    def loss(model, step):
        hidden = torch.randn(7 - 2 * (step % 2), 8)
        for layer in model:
            hidden = activation(layer(hidden))
        return hidden.square().mean()

    return loss


@pytest.fixture
def no_time_to_repeat(monkeypatch):
    monkeypatch.setattr("gradaudit.auditing.kernels.KERNEL_TIME_SHARE", 0.0)
    monkeypatch.setattr("gradaudit.auditing.kernels.KERNEL_GRACE_SECONDS", 0.0)


@pytest.fixture
def every_step_is_sampled(monkeypatch):
    monkeypatch.setattr(StepSampler, "choose", lambda *_: Plan(compare=True, audit=True))


@pytest.mark.parametrize("action", ["watch", "stop", "drop"])
def test_an_honest_kernel_is_consistent_and_changes_no_bit(action):
    def run(action):
        count, generator = torch.zeros(()), numpy.random.default_rng(0)
        activation = softplus([], side_effect=lambda: (count.add_(1), generator.random()))
        return train(loss_with(activation), 6, action, stack), int(count), generator.random()

    (trained, *state), (expected, *expected_state) = run(action), run(None)
    assert_clean(trained.report)
    assert_same_weights(trained.model, expected.model)
    assert state == expected_state and not trained.report.refused


@pytest.mark.usefixtures("no_time_to_repeat", "every_step_is_sampled")
def test_it_is_measured_once_for_all_layers_and_for_batches_of_one_class():
    once, often = [], []
    train(loss_with(softplus(once)), 1, "watch", stack)
    report = train(loss_with(softplus(often)), 6, "watch", stack).report
    assert len(once) - 3 == len(often) - 18 > 0
    assert (report.coverage.checks["kernels"], report.coverage.checks["audit"]) == (1, 6)


@pytest.mark.usefixtures("no_time_to_repeat", "every_step_is_sampled")
def test_another_kind_of_input_is_measured_too():
    activation = softplus([])

    def loss(model, step):
        return activation(model[0](torch.randn(4, 8)).to(dtypes[step])).square().mean()

    dtypes = [torch.float32, torch.float32, torch.float64]
    report = train(loss, 3, "watch", lambda: stack()[:1]).report
    assert report.coverage.checks["kernels"] == 2


@pytest.mark.usefixtures("no_time_to_repeat")
@pytest.mark.parametrize("action", ["watch", "drop"])
@pytest.mark.parametrize("short_layer", [0, 1, 2])
def test_with_every_1_no_call_stands_for_another(action, short_layer):
    """The backward is wrong in one call of one step, which differs from the others only in size."""
    activation = softplus([], slope=lambda upstream: 1.5 if len(upstream) < 4 else 1.0)

    def loss(model, step):
        rows = [3 if (step, place) == (2, short_layer) else 4 for place in range(3)]
        outputs = (layer(torch.randn(n, 8)) for layer, n in zip(model, rows, strict=True))
        return sum(activation(output).square().mean() for output in outputs)

    report = train(loss, 4, action, stack, every=1).report
    assert only_error(report, "wrong-backward").step == 2


@pytest.mark.usefixtures("every_step_is_sampled")
def test_a_kernel_that_goes_wrong_is_met_by_a_later_audit():
    slopes = []
    activation = softplus([], slope=lambda _: slopes[-1])

    def loss(model, step):
        slopes.append(1.0 if step < 2 else 1.5)
        return loss_with(activation)(model, step)

    report = train(loss, 4, "watch", stack).report
    assert only_error(report, "wrong-backward").step == 2


def test_an_overwrite_counts_where_it_spoils_a_gradient():
    activation = softplus([])
    residual = loss_with(lambda hidden: activation(hidden) + hidden.tanh())
    swapped = loss_with(lambda hidden: hidden.tanh() + activation(hidden))
    assert_clean(train(residual, 2, "watch", stack).report)  # tanh has used the gradient by then
    assert train(swapped, 2, "watch", stack).report.verdict == "mismatch"


def test_a_kernel_that_reads_its_weight_through_the_module():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, bias, layer):
            return torch.as_tensor(3 * layer.bias.detach().cpu().numpy(), device=bias.device)

        @staticmethod
        def backward(ctx, upstream):
            return 3 * upstream, None

    def loss(layer, step):
        return (layer(torch.randn(4, 8)) + Scaled.apply(layer.bias, layer)).square().mean()

    trained = train(loss, 3, "watch", lambda: nn.Linear(8, 8))
    assert_clean(trained.report)
    assert_same_weights(trained.model, train(loss, 3, None, lambda: nn.Linear(8, 8)).model)


def test_a_kernel_with_a_collective_is_never_called_again():
    calls, distributed = [], torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        activation = softplus(calls, side_effect=lambda: distributed.all_reduce(torch.ones(1)))
        report = train(loss_with(activation), 2, "watch", stack).report
    finally:
        distributed.destroy_process_group()
    assert len(calls) == 6
    assert report.verdict == "inconclusive" and "holds a collective" in report.unchecked[0]
