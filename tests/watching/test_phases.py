"""Each optimizer has first audits of its own, and every backward is accounted for."""

import gc
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from gradaudit.live import own_work
from tests.fixtures.devices import run_device
from tests.fixtures.loops import (
    adamw,
    assert_finds,
    assert_honest,
    assert_inconclusive,
    mse,
    network,
    plain_steps,
    sgd,
)
from tests.fixtures.scripts import watch_everything
from tests.fixtures.training import watched
from tests.support import assert_clean, only_error


def penalised_steps(model, optimizer, steps=4):
    for _ in range(steps):
        optimizer.zero_grad()
        (mse(model) + model[0].weight.detach().square().sum()).backward()
        optimizer.step()


@pytest.fixture(autouse=True)
def no_sampled_audits(monkeypatch):
    monkeypatch.setattr("gradaudit.watching.scheduler.AUDIT_TIME_SHARE", 1e-9)


@pytest.mark.parametrize("made_early", [False, True])
@pytest.mark.parametrize("every", [None, 1000])
def test_a_second_optimizer(made_early, every):
    def loop(model):
        second = adamw(model) if made_early else None
        plain_steps(model, sgd(model), 30)
        penalised_steps(model, second or adamw(model))

    assert assert_finds("detached", "error", loop, every=every).step == 30


def test_an_optimizer_that_steps_rarely():
    def loop(model):
        often, rarely = sgd(model[2]), sgd(model[0])
        for step in range(36):
            often.zero_grad()
            model[2](torch.randn(16)).square().sum().backward()
            often.step()
            if step % 12 == 11:
                penalised_steps(model, rarely, 1)

    assert assert_finds("detached", "error", loop).step == 11


def test_the_single_step_of_a_second_optimizer():
    def loop(model):
        second = adamw(model)
        plain_steps(model, sgd(model), 30)
        penalised_steps(model, second, 1)

    assert assert_finds("detached", "error", loop).step == 30


def test_folds_count_on_and_let_go_of_their_models():
    def folds():
        earlier = []
        for _ in range(4):
            model = network()
            optimizer = adamw(model)
            assert all(weight() is None for weight in earlier)
            plain_steps(model, optimizer, 3)
            earlier.append(weakref.ref(model[0].weight))

    adamw(network())  # torch's own first one stays in a cycle, from an import
    gc.disable()
    try:
        with watch_everything() as run:
            folds()
    finally:
        gc.enable()
    assert_clean(run.report)
    assert str(run.report.coverage) == "8 audited of 12 steps: 212 weights in 4 tensors"


def test_an_optimizer_for_every_task_does_not_keep_earning_audits():
    def loop(model):
        for _ in range(50):
            plain_steps(model, sgd(model), 1)

    assert assert_honest(loop).coverage.checks["audit"] < 40


def test_models_and_tensors_go_by_their_variables():
    def train(accept=None):
        with watch_everything(accept=accept) as run:
            actor, critic, log_alpha = network(), network(), torch.ones((), requires_grad=True)
            optimizers = sgd(actor), sgd(critic), torch.optim.SGD([log_alpha])
            loss = mse(actor) + mse(critic) + log_alpha.square()
            (loss + critic[0].bias.detach().sum() * log_alpha.detach()).backward()
            for optimizer in optimizers:
                optimizer.step()
        return run.report

    assert set(only_error(train(), "detached").parameters) == {"critic.0.bias", "log_alpha"}
    numbered = ["Sequential1.0.bias", "optimizer2.params[0]"]  # as in released accept entries
    assert_clean(train({"rule": "detached", "parameters": numbered, "reason": "meant"}))


def test_one_of_two_optimizers_never_steps():
    def loop(model):
        first, _forgotten = sgd(model[0]), sgd(model[2])
        plain_steps(model, first)

    assert_inconclusive("has never stepped", loop)


def test_an_optimizer_stops_stepping():
    def loop(model):
        optimizer = sgd(model)
        for step in range(40):
            optimizer.zero_grad()
            mse(model).backward()
            if step < 20:
                optimizer.step()

    assert_inconclusive("has stopped stepping", loop)


def test_nothing_moves_weights_that_have_no_optimizer():
    def loop(model):
        for _ in range(5):
            mse(model).backward()

    assert_inconclusive("nothing has moved", loop)


def test_backward_calls_that_measure_before_and_after_training():
    def loop(model):
        for _ in range(3):
            mse(model).backward()
        plain_steps(model, sgd(model))
        for _ in range(20):
            model(torch.randn(8)).sum().backward()

    assert_honest(loop)


@pytest.mark.parametrize("faulty", [False, True])
def test_plain_tensors_that_are_updated_by_hand(faulty):
    with watch_everything() as run:
        weight = torch.randn(4, requires_grad=True)
        for _ in range(8):
            (weight.square().sum() + (weight.detach() if faulty else weight).sum()).backward()
            weight.data -= 0.1 * weight.grad
            weight.grad = None
    assert [(f.rule, f.parameters) for f in run.report.findings] == [
        ("detached", ["weight"])
    ] * faulty
    assert not run.report.unchecked


def stepping_in_backward(model):
    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    optimizers = {p: torch.optim.AdamW([p]) for p in model.parameters()}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(12):
        mse(model).backward()


def test_optimizers_that_step_inside_backward():
    report = assert_honest(stepping_in_backward)
    assert (report.coverage.steps, report.coverage.checks["audit"]) == (12, 2)


def test_hooks_are_heard_on_autograds_own_threads(monkeypatch):
    """On an accelerator a backward runs on another thread than its caller."""

    def get_ident():
        return threading.get_ident() + (torch._C._current_graph_task_id() != -1)

    monkeypatch.setattr(own_work, "threading", SimpleNamespace(get_ident=get_ident))
    assert assert_honest(stepping_in_backward).coverage.checks["lost-update"] >= 10


def test_training_in_another_thread():
    def loop(model):
        plain_steps(model, optimizer := sgd(model), 3)

        def work():
            with torch.device(run_device()):  # each thread has a default device of its own
                plain_steps(model, optimizer)

        worker = threading.Thread(target=work)
        worker.start()
        worker.join()
        plain_steps(model, optimizer, 3)

    assert_inconclusive("another thread", loop)


def test_another_model_is_none_of_a_watchs_business():
    model, other = network(), network()
    with watched(model, None) as run:
        penalised_steps(other, sgd(other))
        plain_steps(model, sgd(model))
    assert_clean(run.report)


def test_a_critic_outside_the_watch_may_detach_the_watched_generator():
    generator, critic = network(), nn.Linear(4, 1)
    for_generator, for_critic = sgd(generator), sgd(critic)
    with watched(generator, for_generator) as run:
        for noise in torch.randn(3, 8, 8):
            for_critic.zero_grad()
            critic((fake := generator(noise)).detach()).square().mean().backward()
            for_critic.step()
            for_generator.zero_grad()
            critic(fake).mean().backward()
            for_generator.step()
    assert_clean(run.report)
    assert run.report.coverage.checks["audit"] == 3


@pytest.mark.parametrize("period", [16, 100])
def test_a_penalty_that_comes_now_and_then(period):
    def loop(model):
        optimizer = sgd(model)
        for _ in range(3):
            plain_steps(model, optimizer, period - 1)
            penalised_steps(model, optimizer, 1)

    assert assert_finds("detached", "error", loop).step == period - 1


def test_a_leftover_gradient_through_one_line():
    def loop(model):
        maker, critic = sgd(model[0]), sgd(model[2])
        for _ in range(3):
            for optimizer, make in ((maker, model[0]), (critic, lambda _: torch.randn(8, 16))):
                model[2](make(torch.randn(8, 8))).square().mean().backward()  # cause
                optimizer.step()
                optimizer.zero_grad()

    assert_finds("gradient-changed", "error", loop)


def test_optimizers_that_step_at_different_rates_with_one_loss():
    def loop(model):
        often, rarely = sgd(model[0]), sgd(model[2])
        for step in range(12):
            mse(model).backward()
            for optimizer in (often, rarely) if step % 3 == 2 else (often,):
                optimizer.step()
                optimizer.zero_grad()

    assert_honest(loop)


def test_an_optimizer_for_each_parameter_that_is_made_after_the_first_backward():
    def loop(model):
        optimizers = {}
        for _ in range(6):
            mse(model).backward()
            for parameter in model.parameters():
                if parameter not in optimizers:
                    optimizers[parameter] = torch.optim.Adam([parameter])
                optimizers[parameter].step()
            model.zero_grad()

    assert assert_honest(loop).coverage.steps == 6


def test_a_lazy_layer():
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.LazyLinear(4))

    assert_honest(lambda model: plain_steps(model, adamw(model)), build)


def test_folds_that_reset_one_model():
    def loop(model):
        for _ in range(3):
            optimizer = adamw(model)
            model[0].reset_parameters()
            plain_steps(model, optimizer, 3)

    assert_honest(loop)


@pytest.mark.parametrize("clears", [True, False])
def test_updates_by_hand_after_two_micro_batches(clears):
    def loop(model):
        for _ in range(4):
            mse(model).backward()
            mse(model).backward()
            for parameter in model.parameters():
                parameter.data -= parameter.grad.mul_(0.1)
                parameter.grad.mul_(not clears)

    assert_honest(loop) if clears else assert_finds("gradient-changed", "error", loop)


def test_work_before_the_first_step_does_not_pass_for_a_later_graph():
    def loop(model):
        optimizer = sgd(model)
        model[0].weight.sum()  # as many nodes as the penalty adds
        plain_steps(model, optimizer, 15)
        penalised_steps(model, optimizer, 2)

    assert assert_finds("detached", "error", loop).step == 15


def test_a_load_that_assigns_leaves_the_optimizer_with_stale_copies():
    def loop(model):
        plain_steps(model, optimizer := adamw(model), 3)
        model.load_state_dict(network().state_dict(), assign=True)
        plain_steps(model, optimizer, 1)

    assert assert_finds("never-trained", "error", loop).step == 3


@pytest.mark.parametrize("shares_its_groups", [True, False])
def test_a_scalers_skip_counts_for_the_optimizer_inside_a_wrapper_alone(shares_its_groups):
    """An optimizer of a later stage holds some of the same parameters, and has not stepped."""

    def loop(model):
        inner = sgd(model)
        later = torch.optim.SGD(model[0].parameters()) if shares_its_groups else None
        groups = [group if shares_its_groups else dict(group) for group in inner.param_groups]
        wrapper = SimpleNamespace(param_groups=groups, step=inner.step)
        scaler = torch.amp.GradScaler(run_device(), init_scale=4.0)
        for step in range(6):
            inner.zero_grad()
            scaler.scale(mse(model) * (torch.inf if step in (2, 3) else 1)).backward()
            scaler.step(wrapper)
            scaler.update()
        del later

    assert assert_honest(loop).coverage.steps == 6
