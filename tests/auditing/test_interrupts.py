"""Ctrl-C at any moment of an audit leaves the model and torch as they were."""

import os
import signal

import pytest
import torch

import gradaudit
from tests.auditing.test_no_harm import Stateful, snapshot
from tests.fixtures.injection import Interrupt, InterruptInRestore
from tests.fixtures.torch_state import global_state


@pytest.mark.parametrize("count", [30, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("injector", [Interrupt, InterruptInRestore])
def test_nothing_is_left_changed(injector, count):
    model, outsider = Stateful(), torch.ones((), requires_grad=True)
    model.queue = torch.zeros(8, 4)  # the large one makes each snapshot slow
    model.layers[0].bias.grad, outsider.grad = torch.randn(4), torch.tensor(3.0)

    def audit(injection):
        with injection.active():
            gradaudit.audit(lambda: outsider * model(), model)

    injections = injector.spread_over(audit, count)
    before = snapshot(model, outsider), global_state()
    for injection in injections:
        interrupted = False
        try:
            audit(injection)
        except KeyboardInterrupt:
            interrupted = True
        assert interrupted == injection.fired, f"at moment {injection.at}"
        assert (snapshot(model, outsider), global_state()) == before, f"at moment {injection.at}"
    assert sum(injection.fired for injection in injections) > 0.9 * count


def test_a_loss_that_hangs_can_be_interrupted():
    w, reached = torch.ones(2, requires_grad=True), []

    def loss_fn():
        os.kill(os.getpid(), signal.SIGINT)
        reached.append("the next line")
        return w.sum()

    with pytest.raises(KeyboardInterrupt):
        gradaudit.audit(loss_fn, [w])
    assert not reached


def test_the_exception_of_a_users_handler_is_not_taken_for_our_failure(request):
    w, calls = torch.ones(2, requires_grad=True), []

    def handler(number, frame):
        raise TimeoutError("preempted")

    previous = signal.signal(signal.SIGTERM, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, previous))

    def loss_fn():
        calls.append(1)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGTERM)
        return w.sum()

    with pytest.raises(TimeoutError):
        gradaudit.audit(loss_fn, [w])
    assert signal.getsignal(signal.SIGTERM) is handler and w.tolist() == [1, 1]
