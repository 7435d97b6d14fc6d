"""A guard that lets no step through says so, and its report is never consistent."""

import warnings

import pytest
import torch

import gradaudit
from gradaudit import GradientWarning, InconsistentGradientError
from gradaudit.integrations.callback import WatchingCallback
from gradaudit.watching.run_header import NO_STEP_APPLIED
from tests.fixtures.devices import run_device
from tests.fixtures.loops import mse, network, plain_steps, sgd
from tests.fixtures.training import nothing
from tests.support import assert_clean


def faulty_steps(model, optimizer, count=3):
    for _ in range(count):
        optimizer.zero_grad()
        (mse(model) * model[0].bias.detach().sum()).backward()
        optimizer.step()


def guard(model, optimizer):
    return gradaudit.guard(model, optimizer, "skip", on_finding=nothing)


def test_a_block_in_which_every_step_is_refused():
    model = network()
    with (
        pytest.warns(GradientWarning, match="applied no step: it saw 3, and refused 3"),
        guard(model, optimizer := sgd(model)) as run,
    ):
        faulty_steps(model, optimizer)
    assert run.report.unchecked == [NO_STEP_APPLIED]


def test_a_guard_on_another_model_than_the_one_that_trains():
    model, other = network(), network()
    with pytest.warns(GradientWarning, match="it saw 0"), guard(other, sgd(other)) as run:
        plain_steps(model, sgd(model))
    assert run.report.verdict == "inconclusive"


def test_an_optimizer_that_is_always_refused_beside_one_that_is_not():
    honest, faulty = network(), network()
    optimizers = [sgd(honest), sgd(faulty)]
    with pytest.warns(GradientWarning, match="no step"), guard([honest, faulty], optimizers):
        for _ in range(3):
            plain_steps(honest, optimizers[0], 1)
            faulty_steps(faulty, optimizers[1], 1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("has_recovered", [False, True])
def test_a_step_that_a_scaler_skips_is_not_applied(fused, has_recovered):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(run_device(), 2.0**127, backoff_factor=2.0**-100)
    with warnings.catch_warnings(record=True) as caught, guard(model, optimizer) as run:
        warnings.simplefilter("always", GradientWarning)
        for _ in range(1 + has_recovered):
            optimizer.zero_grad()
            scaler.scale(1e6 * mse(model)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (NO_STEP_APPLIED in run.report.unchecked) == bool(caught) == (not has_recovered)


@pytest.mark.filterwarnings("error::gradaudit.GradientWarning")
def test_one_applied_step_is_enough():
    model = network()
    with guard(model, optimizer := sgd(model)) as run:
        faulty_steps(model, optimizer)
        plain_steps(model, optimizer, 1)
    assert len(run.report.refused) == 3 and not run.report.unchecked


@pytest.mark.filterwarnings("ignore::gradaudit.GradientWarning")
def test_a_callback_raises_once_at_the_end_and_can_be_used_again():
    model, callback = network(), WatchingCallback(guard="skip")
    callback._start(model, optimizer := sgd(model), 0, [])
    faulty_steps(model, optimizer)
    with pytest.raises(InconsistentGradientError, match="applied none of its steps"):
        callback._stop()
    callback._stop()
    callback._start(model, optimizer, 0, [])
    plain_steps(model, optimizer)
    callback._stop()
    assert_clean(callback.report)
