"""Ctrl-C at any moment of an audit leaves the model and torch as they were."""

import os
import signal
import sys
from contextlib import suppress

import pytest
import torch

import gradaudit
from gradaudit.diffing.worker import Worker
from tests.auditing.test_no_harm import Stateful, snapshot
from tests.fixtures.injection import Interrupt, InterruptInRestore
from tests.fixtures.torch_state import global_state
from tests.support import assert_clean


@pytest.mark.parametrize("count", [12, pytest.param(150, marks=pytest.mark.slow)])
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


@pytest.fixture(params=["SIGTERM", "SIGALRM"])
def timeout(request):
    """A signal whose handler reads its frame, and raises TimeoutError."""
    if not hasattr(signal, request.param):
        pytest.skip(f"there is no {request.param}")

    def handler(number, frame):
        raise TimeoutError(f"at line {frame.f_lineno}")

    number = signal.Signals[request.param]
    previous = signal.signal(number, handler)
    yield number
    assert signal.signal(number, previous) is handler


@pytest.mark.parametrize("count", [20, pytest.param(300, marks=pytest.mark.slow)])
def test_a_timeout_at_any_moment_reaches_the_caller(timeout, count):
    class Timeout(Interrupt):
        def act(self):
            # Python hands a handler the frame that runs. A real signal would name this tracer's.
            traced = sys._getframe(3)  # beyond act, moment and on_line
            signal.getsignal(timeout)(timeout, traced)

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.randn(3, 4)

    def audit(injection):
        with injection.active():
            gradaudit.audit(lambda: model(x).square().mean(), model)

    injections = Timeout.spread_over(audit, count)
    for injection in injections:
        has_timed_out = False
        try:
            audit(injection)
        except TimeoutError:
            has_timed_out = True
        assert has_timed_out == injection.fired, f"at moment {injection.at}"
    assert sum(injection.fired for injection in injections) > 0.9 * count


@pytest.mark.parametrize("raised", [TimeoutError, RuntimeError])
def test_the_exception_of_a_users_handler_is_not_taken_for_our_failure(timeout, raised):
    w, calls = torch.ones(2, requires_grad=True), []

    def loss_fn():
        calls.append(1)
        try:
            if len(calls) == 2:
                signal.raise_signal(timeout)
        except TimeoutError as error:
            raise error if raised is TimeoutError else raised from None
        return w.sum()

    with pytest.raises(raised):
        gradaudit.audit(loss_fn, [w])
    assert w.tolist() == [1, 1]


def test_a_timeout_ends_the_wait_for_the_diffs_worker(timeout):
    with pytest.raises(TimeoutError), Worker("os:kill", "a step", seconds=60) as worker:
        worker.call(os.getpid(), timeout)


def test_a_loss_may_catch_its_own_timeout(timeout):
    w = torch.ones(2, requires_grad=True)

    def loss_fn():
        with suppress(TimeoutError):
            signal.raise_signal(timeout)
        return w.sum()

    assert_clean(gradaudit.audit(loss_fn, [w]))
