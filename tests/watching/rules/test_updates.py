"""What the step itself does: twice, to frozen weights, or not by its own rule."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.fixtures.loops import (
    adamw,
    assert_finds,
    assert_honest,
    mse,
    plain_steps,
    sgd,
)
from tests.fixtures.training import watched
from tests.support import assert_clean, only_error


def test_a_second_step_with_the_same_gradient():
    def loop(model):
        optimizer = sgd(model)
        for _ in range(3):
            plain_steps(model, optimizer, 1)
            optimizer.step()  # cause

    assert_finds("repeated-update", "error", loop)


def test_a_second_step_that_begins_late():
    def loop(model):
        optimizer = adamw(model)
        for step in range(60):
            plain_steps(model, optimizer, 1)
            if step >= 50:
                optimizer.step()  # cause

    assert_finds("repeated-update", "error", loop)


def test_a_layer_in_two_optimizers_that_share_a_backward():
    def loop(model):
        everything, head = sgd(model), adamw(model[2])
        for _ in range(3):
            plain_steps(model, everything, 1)
            head.step()  # cause

    assert assert_finds("repeated-update", "error", loop).parameters == ["2.weight", "2.bias"]


def test_a_layer_in_two_optimizers_with_a_backward_each():
    def loop(model):
        everything, head = sgd(model), adamw(model[2])
        for _ in range(4):
            plain_steps(model, everything, 1)
            plain_steps(model, head, 1)

    assert_honest(loop)


def test_a_second_step_after_the_gradients_are_gone():
    def loop(model):
        optimizer = adamw(model)
        for _ in range(4):
            plain_steps(model, optimizer, 1)
            optimizer.zero_grad()
            optimizer.step()

    assert assert_honest(loop).coverage.steps == 4


def test_tied_weights_are_listed_once():
    def build():
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 4))
        model[2].weight = model[0].weight
        return model

    assert_honest(lambda model: plain_steps(model, adamw(model)), build)


def freezing(make_optimizer, at, keeps_gradient=True):
    def loop(model):
        optimizer = make_optimizer(model)
        for step in range(at + 4):
            if step == at:
                model[0].requires_grad_(False)
            optimizer.zero_grad(set_to_none=not keeps_gradient)
            mse(model).backward()
            optimizer.step()

    return loop


@pytest.mark.parametrize("at", [3, 300])
@pytest.mark.parametrize("optimizer", [adamw, partial(sgd, momentum=0.9)])
def test_a_frozen_layer_that_moves(optimizer, at):
    finding = assert_finds("frozen-moved", "warning", freezing(optimizer, at))
    assert finding.parameters == ["0.weight", "0.bias"] and finding.step == at


def test_a_frozen_layer_without_a_gradient():
    assert_honest(freezing(adamw, 3, keeps_gradient=False))


def test_a_frozen_layer_that_plain_sgd_leaves_alone():
    assert_honest(freezing(sgd, 3))


def test_a_layer_that_is_frozen_between_its_backward_and_its_step():
    def loop(model):
        optimizer = adamw(model)
        for _ in range(4):
            optimizer.zero_grad()
            mse(model.requires_grad_()).backward()
            model.requires_grad_(False)
            optimizer.step()
        model.requires_grad_()

    assert_honest(loop)


STOCK = {
    "Adadelta": {"weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"maximize": True},
    "Adamax": {},
    "ASGD": {"t0": 2},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "nesterov": True},
}
WAYS = [(name, way) for name in STOCK for way in ("plain", "foreach")]
WAYS += [(name, "fused") for name in ("Adagrad", "Adam", "AdamW", "SGD")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("name", "way"), WAYS)
def test_each_stock_optimizer_follows_its_rule(name, way, dtype):
    model = nn.Sequential(nn.Linear(8, 600), nn.Tanh(), nn.Linear(600, 1)).to(dtype)
    options = STOCK[name] | ({} if way == "plain" else {way: True})
    optimizer = getattr(torch.optim, name)(model.parameters(), **options)
    with watched(model, optimizer) as run:
        for x in torch.randn(8, 16, 8, dtype=dtype):
            optimizer.zero_grad()
            model(x).tanh().square().mean().backward()
            optimizer.step()
    assert run.report.coverage.checks["wrong-update"] == 8
    if (name, way, dtype) == ("SGD", "fused", torch.bfloat16) and fused_sgd_skips_elements():
        only_error(run.report, "wrong-update")
    else:
        assert_clean(run.report)


def fused_sgd_skips_elements():
    """Until torch 2.13, on the CPU it updates only the last few elements of a bfloat16 tensor."""
    weight = nn.Parameter(torch.ones(100, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    return bool((weight == 1).any())


def skips_its_last_element(self, *args, **kwargs):
    last = self.flatten()[-1].clone()
    torch._C.TensorBase.addcdiv_(self, *args, **kwargs)
    self.view(-1)[-1] = last
    return self


def is_one_percent_off(self, *args, value):
    return torch._C.TensorBase.addcdiv_(self, *args, value=1.01 * value)


@pytest.mark.parametrize("kernel", [skips_its_last_element, is_one_percent_off])
@pytest.mark.parametrize("subclassed", [False, True])
def test_a_faulty_kernel_in_a_stock_step(kernel, subclassed, monkeypatch):
    class Subclass(torch.optim.AdamW):
        def step(self):
            super().step()

    def loop(model):
        kind = Subclass if subclassed else torch.optim.AdamW
        plain_steps(model, kind(model.parameters(), lr=0.01), 2)

    def build():
        return nn.Sequential(nn.Linear(8, 1001), nn.Linear(1001, 4))

    monkeypatch.setattr(torch.Tensor, "addcdiv_", kernel, raising=False)
    assert len(assert_finds("wrong-update", "error", loop, build).parameters) == 4


def test_a_schedule_and_a_rate_that_is_a_tensor():
    def loop(model):
        optimizer = adamw(model, lr=torch.tensor(0.01))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        for _ in range(8):
            plain_steps(model, optimizer, 1)
            schedule.step()

    assert_honest(loop)


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_a_rule_that_needs_whole_tensors_is_trusted(name):
    def loop(model):
        plain_steps(model, getattr(torch.optim, name)(model.parameters()))

    report = assert_honest(loop, lambda: nn.Linear(8, 4, bias=False))
    assert f"the update rule of {name} was trusted" in report.coverage.notes
