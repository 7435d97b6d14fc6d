"""Hooks and writes that begin to change a backward after the first audits, in a known graph."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from tests.fixtures.twins import assert_unchanged_and_consistent, steps_of, trained
from tests.support import errors

pytestmark = pytest.mark.usefixtures("repeatable")
AT = 12


@pytest.fixture(autouse=True)
def _no_random_audits(monkeypatch):
    monkeypatch.setattr("gradaudit.watching.scheduler.AUDIT_TIME_SHARE", 1e-12)


def build():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 4))


def assert_found_and_refused(loss):
    assert errors(trained(steps_of(loss), "watch", build)[1])
    report = trained(steps_of(loss), "skip", build)[1]
    assert [refusal.step for refusal in report.refused] == [*range(AT, 16)], str(report)


def registering(first=lambda *_: None, later=lambda *_: None):
    """``first`` is given the last layer, and a list that is not empty from step ``AT`` on."""
    is_late = []

    def loss(model, step):
        is_late[:] = [True] * (step >= AT)
        step == 0 and first(model[3], is_late)
        step == AT and later(model[3])
        return model(torch.randn(8, 8)).square().mean()

    return loss


def doubling(layer, is_late=True):
    layer.register_full_backward_hook(lambda _, sent, __: (2 * sent[0],) if is_late else None)


def looking(layer, *_):
    layer.register_full_backward_hook(lambda _, sent, __: (sent[0].data.norm(), None)[1])


def zeroing_through_data(layer, is_late):
    layer.weight.register_hook(lambda g: (is_late and g.data[0].zero_(), None)[1])


HOOKS = {
    "a function of torch's": {"later": lambda layer: layer.weight.register_hook(torch.sign)},
    "one in Python": {"later": lambda layer: layer.weight.register_hook(F.relu)},
    "a partial": {"later": lambda m: m.bias.register_hook(partial(torch.clamp, max=0))},
    "a module's, that wakes": {"first": doubling},
    "a module's second": {"first": looking, "later": doubling},
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_that_begins_to_change_a_gradient(name):
    assert_found_and_refused(registering(**HOOKS[name]))


@pytest.mark.default_device_is_the_host
def test_one_that_writes_through_data():
    assert_found_and_refused(registering(zeroing_through_data))


@pytest.mark.parametrize("action", ["watch", "stop"])
@pytest.mark.parametrize("when", ["first", "later"])
def test_a_hook_of_a_module_that_only_looks(when, action):
    assert_unchanged_and_consistent(steps_of(registering(**{when: looking})), action, build)


def saving_with(hooks):
    def loss(model, step):
        with hooks() if step >= AT else nullcontext():
            return model(torch.randn(8, 8)).square().mean()

    return loss


def checkpointing(**options):
    def loss(model, step):
        call = partial(checkpoint, model, use_reentrant=False, **options) if step >= AT else model
        return call(torch.randn(8, 8)).square().mean()

    return loss


def test_saved_tensors_begin_to_be_compressed():
    assert_found_and_refused(saving_with(lambda: saved_tensors_hooks(torch.sign, lambda t: t)))


def test_a_checkpoint_joins_that_draws_its_dropout_anew():
    assert_found_and_refused(checkpointing(preserve_rng_state=False))


@pytest.mark.parametrize("action", ["watch", "stop"])
@pytest.mark.parametrize(
    "loss",
    [
        saving_with(lambda: saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)),
        saving_with(save_on_cpu),
        checkpointing(),
    ],
    ids=["copies", "offloading", "a checkpoint"],
)
def test_saved_tensors_that_come_back_as_they_were(loss, action):
    assert_unchanged_and_consistent(steps_of(loss), action, build)


def writing(write):
    def loss(model, step):
        shares = model(torch.randn(8, 8)).softmax(1)
        total = shares[:, 0].mean()
        step >= AT and write(shares, total)
        return total

    return loss


@pytest.mark.parametrize(
    "write",
    [lambda shares, _: shares.data[2:].mul_(3), lambda _, total: total.data.fill_(0)],
    ids=["a saved tensor", "the loss"],
)
def test_a_result_is_overwritten_before_backward(write):
    assert_found_and_refused(writing(write))


@pytest.mark.parametrize("action", ["watch", "stop"])
def test_a_copy_of_it_is(action):
    loss = writing(lambda shares, total: (shares.data.clone().mul_(3), (total.data * 2).add_(1)))
    assert_unchanged_and_consistent(steps_of(loss), action, build)
