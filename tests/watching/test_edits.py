"""Edits of gradients and weights: their lines, and the hooks and wrappers that hide them."""

from contextlib import suppress

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn

from tests.fixtures.devices import run_device
from tests.fixtures.loops import (
    adamw,
    assert_finds,
    assert_honest,
    assert_inconclusive,
    mse,
    plain_steps,
    sgd,
)
from tests.fixtures.training import nothing
from tests.support import is_marked


def in_place(parameter):
    parameter.grad[0] += 1  # cause


def through_data(parameter):
    parameter.grad.data.neg_()  # cause


def assigned(parameter):
    parameter.grad = parameter.grad.sign()  # cause


def as_an_output(parameter):
    torch.neg(parameter.grad, out=parameter.grad)  # cause


def cleared(parameter):
    parameter.grad = None  # cause


def clamped(parameter):
    parameter.data.clamp_(-0.1, 0.1)  # cause


def replaced(parameter):
    parameter.data = 0.99 * parameter.data  # cause


def editing(before_step=nothing, after_step=nothing, make_optimizer=adamw, step=None):
    def loop(model):
        optimizer = make_optimizer(model)
        for _ in range(5):
            optimizer.zero_grad()
            mse(model).backward()
            before_step(model[0].weight)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            after_step(model[0].weight)

    return loop


@pytest.mark.parametrize("edit", [in_place, through_data, assigned, as_an_output, cleared])
def test_the_line_of_a_gradients_edit(edit):
    finding = assert_finds("gradient-changed", "error", editing(before_step=edit))
    assert is_marked(finding) and (finding.count, finding.parameters) == (5, ["0.weight"])


@pytest.mark.parametrize("edit", [clamped, replaced])
@pytest.mark.parametrize("when", ["before_step", "after_step"])
def test_the_line_of_a_weights_edit(edit, when):
    finding = assert_finds("weights-changed", "error", editing(**{when: edit}))
    assert is_marked(finding) and finding.parameters == ["0.weight"]


def test_a_small_decay_in_16_bits_is_not_taken_for_rounding():
    def loop(model):
        optimizer = sgd(model, lr=0.5)
        for x in torch.randn(3, 8, 64).bfloat16():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            model.weight.data *= 0.99  # cause

    assert_finds("weights-changed", "error", loop, lambda: nn.Linear(64, 64).bfloat16())


def test_a_pre_hook_that_is_registered_late():
    def loop(model):
        plain_steps(model, optimizer := adamw(model), 3)
        optimizer.register_step_pre_hook(lambda *_: through_data(model[0].weight))
        plain_steps(model, optimizer, 3)

    assert assert_finds("gradient-changed", "error", loop).step == 3


def test_flipped_signs_of_moments_name_their_row():
    def loop(model):
        plain_steps(model, optimizer := adamw(model), 3)
        optimizer.state[model[0].weight]["exp_avg"][5, :2].neg_()
        plain_steps(model, optimizer, 1)

    assert assert_finds("weights-changed", "error", loop).regions == {
        "0.weight": [((5, 6), (0, 8))]
    }


class Lookahead:
    """A wrapper that is no Optimizer at all."""

    def __init__(self, base, before=nothing):
        self.base, self.param_groups, self.before = base, base.param_groups, before
        self.slow = {p: p.detach().clone() for p in base.param_groups[0]["params"]}

    def zero_grad(self):
        self.base.zero_grad()

    def step(self):
        self.before(self.param_groups[0]["params"][0])
        self.base.step()
        for fast, slow in self.slow.items():
            fast.data.copy_(slow.lerp_(fast.detach(), 0.5))


class Chain(torch.optim.Optimizer):
    """One optimizer for matrices and one for the rest."""

    def __init__(self, model, before=nothing):
        super().__init__(model.parameters(), {})
        groups = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
        settings = {"lr": 0.05, "momentum": 0.9, "nesterov": True, "foreach": True}
        self.parts, self.before = [torch.optim.SGD(group, **settings) for group in groups], before

    def step(self):
        self.before(self.param_groups[0]["params"][0])
        for part in self.parts:
            part.step()


class SignDescent(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.01 * parameter.grad.sign()


def accelerated(model):
    wrapper = Accelerator(cpu=run_device() == "cpu").prepare(adamw(model))
    torch.optim.lr_scheduler.StepLR(wrapper, 10)  # which puts a step of its own on the instance
    return wrapper


OPTIMIZERS = {
    "wrapper": lambda model: Lookahead(adamw(model)),
    "two wrappers": lambda model: Lookahead(Lookahead(adamw(model))),
    "nested": Chain,
    "own rule": SignDescent,
    "a wrapper around an own rule": lambda model: Lookahead(SignDescent(model)),
    "accelerate": accelerated,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
class TestWrappers:
    @pytest.fixture(autouse=True)
    def accelerate_as_new(self):
        yield
        AcceleratorState._reset_state(reset_partial_state=True)

    def test_an_honest_loop(self, name):
        report = assert_honest(editing(make_optimizer=OPTIMIZERS[name]))
        assert report.coverage.steps == 5 and report.coverage.checks["weights-changed"] >= 3

    def test_a_gradient_edited_outside(self, name):
        assert_finds("gradient-changed", "error", editing(in_place, nothing, OPTIMIZERS[name]))

    def test_weights_edited_outside(self, name):
        assert_finds("weights-changed", "error", editing(nothing, replaced, OPTIMIZERS[name]))


@pytest.mark.parametrize(
    "make", [lambda m: Lookahead(adamw(m), through_data), lambda m: Chain(m, through_data)]
)
def test_a_wrapper_that_edits_the_gradient(make):
    assert is_marked(assert_finds("gradient-changed", "error", editing(make_optimizer=make)))


def test_a_hook_beneath_a_wrapper_is_not_trusted_with_it():
    def make(model):
        base = adamw(model)
        base.register_step_post_hook(lambda *_: replaced(model[0].weight))
        return Lookahead(base)

    assert_finds("weights-changed", "error", editing(make_optimizer=make))


def test_a_wrapper_whose_step_cannot_be_observed():
    def loop(model):
        wrapper = Lookahead(adamw(model))
        step = wrapper.step
        for _ in range(6):
            wrapper.zero_grad()
            mse(model).backward()
            step()

    assert_inconclusive("the step of Lookahead", loop)


def test_lbfgs_calls_its_closure_many_times():
    def loop(model):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=6, line_search_fn="strong_wolfe")
        x = torch.randn(8, 8)

        def closure():
            optimizer.zero_grad()
            (loss := (model(x) - 1).square().mean()).backward()
            return loss

        for _ in range(12):
            optimizer.step(closure)

    assert assert_honest(loop).coverage.steps == 12


def test_a_step_that_raises_is_survived():
    def loop(model):
        optimizer = adamw(model)
        for rate in (0.01, 0.01, "fast", 0.01, 0.01):
            optimizer.param_groups[0]["lr"] = rate
            with suppress(TypeError):
                plain_steps(model, optimizer, 1)
        plain_steps(model, optimizer, 1)
        replaced(model[0].weight)
        plain_steps(model, optimizer, 1)

    assert assert_finds("weights-changed", "error", loop).step == 6


def test_an_own_rule_may_hold_its_first_steps_back():
    class Waits(SignDescent):
        calls = 0

        def step(self):
            self.calls += 1
            if self.calls > 6:
                super().step()

    assert_honest(lambda model: plain_steps(model, Waits(model), 9))


def test_a_wrapper_that_keeps_entries_of_its_own_in_the_state():
    class Averaging(Lookahead):
        def step(self):
            self.base.step()
            for parameter, state in self.base.state.items():
                state["average"] = parameter.detach().clone()

    def loop(model):
        wrapper = Averaging(adamw(model))
        for _ in range(4):
            plain_steps(model, wrapper, 1)
            wrapper.base.state[model[0].weight]["average"].mul_(2)

    assert_honest(loop)


def test_weights_edited_before_a_step_that_a_scaler_skips():
    def loop(model):
        optimizer, scaler = adamw(model), torch.amp.GradScaler(run_device())
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(mse(model) * (torch.inf if step == 2 else 1)).backward()
            model[0].bias.data += step == 2
            scaler.step(optimizer)
            scaler.update()

    assert assert_finds("weights-changed", "error", loop).step == 2


def test_a_count_of_steps_that_is_reset():
    def loop(model):
        plain_steps(model, optimizer := adamw(model), 3)
        optimizer.state[model[0].weight]["step"].zero_()
        plain_steps(model, optimizer, 1)

    assert assert_finds("weights-changed", "error", loop).parameters == ["0.weight"]
