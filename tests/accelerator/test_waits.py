"""The host waits for the device seldom, and no more often for a deeper model."""

import numpy
import pytest
import torch

import gradaudit
from benchmarks import waits
from tests.fixtures.loops import mse, network, sgd
from tests.fixtures.training import nothing
from tests.support import only_error

pytestmark = pytest.mark.standin("cuda")


@pytest.mark.default_device_is_the_host
@pytest.mark.needs_room
@pytest.mark.parametrize("mode", waits.MOST_ON_AN_ORDINARY_STEP)
def test_the_extra_waits_on_a_llama(mode):
    waits.loop(1, mode, 1, {})  # a process's first audit also measures the built-in kernels
    shallow, deep = (waits.extra_waits(waits.loop, depth, mode) for depth in (1, 3))
    assert shallow.ordinary == waits.MOST_ON_AN_ORDINARY_STEP[mode]
    assert max(shallow) <= waits.MOST_ON_ANY_STEP
    assert deep == shallow


@pytest.mark.slow
@pytest.mark.default_device_is_the_host
@pytest.mark.needs_room
@pytest.mark.parametrize("job", ["float16-fused", "bfloat16-fused"])
def test_a_deep_model_with_rounding_in_many_layers_waits_no_more_often(job):
    """A round of questions may be added, but not a wait for each layer that is in doubt."""
    train = waits.JOBS[job]
    train(1, "watch", 1, {})
    (shallow, _), (deep, _) = (train(depth, "watch", 1, {}) for depth in (12, 48))
    assert max(deep) <= max(shallow) + 5


@pytest.mark.default_device_is_the_host
@pytest.mark.needs_room
def test_the_waits_of_an_audit():
    (_, shallow), (_, deep) = waits.audits(1), waits.audits(3)
    assert deep == shallow <= 30


def test_a_watch_reports_a_nan_soon_after_a_step_that_it_did_not_wait_for():
    model, found_at = network(), []
    optimizer, step = sgd(model), 0
    with gradaudit.watch(model, every=1000, on_finding=lambda _: found_at.append(step)) as watch:
        for step in range(40):
            optimizer.zero_grad()
            (mse(model) * (torch.nan if step == 15 else 1)).backward()
            optimizer.step()
    assert only_error(watch.report, "non-finite").step == 15 and 15 <= found_at[0] <= 26


def test_a_write_through_an_old_pointer_is_found_one_step_later():
    """A recording learns of it only when the loss is complete, and cannot use that tape."""
    model, targets = network(), torch.zeros(8, 4)
    optimizer, alias = sgd(model), torch.ops.standin.host_view(targets).numpy()
    with gradaudit.watch(model, optimizer, on_finding=nothing) as watch:
        for step in range(4):
            optimizer.zero_grad()
            outputs = model(torch.randn(8, 8))
            targets.zero_()
            alias[:] = numpy.arange(4) + step
            (outputs - targets).square().mean().backward()
            optimizer.step()
    assert watch.report.verdict == "consistent", str(watch.report)
    assert watch.report.coverage.checks["audit"] == 2
