"""Copies to the host that return before they have landed."""

import pytest
import torch

import gradaudit
from tests import standin
from tests.fixtures.loops import assert_honest, network, sgd
from tests.support import assert_clean, is_marked, only_error

pytestmark = pytest.mark.accelerator


@pytest.fixture(autouse=True)
def _late_copies():
    if standin.is_installed():
        with standin.quirks("late_copies"):
            yield
    else:
        yield


def moved(tensor):
    return tensor.to("cpu", non_blocking=True)


def copied_into_a_buffer(tensor):
    buffer = torch.zeros(tensor.shape, device="cpu")
    return buffer.copy_(tensor, non_blocking=True)


def loss_on_the_host(model, batch, to_host, is_cut=False):
    outputs = to_host(model(batch))
    torch.accelerator.synchronize()
    if is_cut:
        outputs = outputs * outputs.detach()  # cause
    return (outputs - 1).square().mean()


@pytest.mark.parametrize("to_host", [moved, copied_into_a_buffer])
def test_a_loss_that_ends_on_the_host(to_host):
    model, batch = network(), torch.randn(8, 8)
    assert_clean(gradaudit.audit(lambda: loss_on_the_host(model, batch, to_host), model))
    report = gradaudit.audit(lambda: loss_on_the_host(model, batch, to_host, is_cut=True), model)
    assert is_marked(only_error(report, "detached")) and not report.unchecked


@pytest.mark.parametrize("to_host", [moved, copied_into_a_buffer])
def test_a_loop_whose_loss_ends_on_the_host(to_host):
    def loop(model):
        optimizer = sgd(model)
        for _ in range(4):
            optimizer.zero_grad()
            loss_on_the_host(model, torch.randn(8, 8), to_host).backward()
            optimizer.step()

    assert_honest(loop)
