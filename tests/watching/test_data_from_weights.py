"""Values that come from the weights and are rightly constants, beside those that are not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fixtures.loops import (
    adamw,
    assert_finds,
    assert_honest,
    mse,
    network,
    reports_of,
    sgd,
)
from tests.support import errors


def with_rollouts(store, epochs=2):
    def loop(model):
        optimizer = adamw(model)
        for _ in range(3):
            states, advantages = torch.randn(8, 8), torch.randn(8, 4)
            old = store(model, states)
            for _ in range(epochs):
                for rows in torch.randperm(8).chunk(2):
                    optimizer.zero_grad()
                    (-(model(states[rows]) - old[rows]).exp() * advantages[rows]).mean().backward()
                    optimizer.step()

    return loop


@torch.no_grad()
def in_a_buffer(model, states):
    buffer = torch.zeros(8, 4)
    for row, state in enumerate(states):
        buffer[row] = model(state)
    return buffer


def in_a_list(model, states):
    return torch.stack([model(state).detach() for state in states])


def as_numbers(model, states):
    return torch.tensor([model(state).tolist() for state in states])


@pytest.mark.parametrize("every", [None, 1])
@pytest.mark.parametrize("store", [in_a_buffer, in_a_list, as_numbers])
def test_a_stored_rollout(store, every):
    assert_honest(with_rollouts(store), every=every)


@pytest.mark.parametrize("steps", [1, 4])
def test_a_branch_that_is_computed_anew_without_gradients_for_each_step(steps):
    def loop(model):
        optimizer = sgd(model)
        for x in torch.randn(steps, 8, 8):
            with torch.no_grad():  # cause
                hidden = model[0](x)
            optimizer.zero_grad()
            model[2](hidden + model[0](x)).square().mean().backward()
            optimizer.step()

    assert assert_finds("detached", "error", loop).step == 0


def test_a_penalty_that_is_computed_once_and_kept():
    def loop(model):
        optimizer = sgd(model)
        penalty = model[0].weight.detach().square().sum()  # cause
        for _ in range(3):
            optimizer.zero_grad()
            (mse(model) + penalty).backward()
            optimizer.step()

    assert_finds("detached", "error", loop)


def test_norms_that_leave_torch_and_come_back_as_a_term():
    def loop(model):
        optimizer = sgd(model)
        for _ in range(3):
            norms = torch.tensor([parameter.norm().item() for parameter in model.parameters()])
            optimizer.zero_grad()
            (mse(model) + norms.sum()).backward()
            optimizer.step()

    assert assert_finds("detached", "error", loop).step == 0


def caching(chunks=(0, 1), in_parts=False, noise=0.0):
    def loop(model):
        optimizer = sgd(model)
        for x in torch.randn(4, 8, 8):
            optimizer.zero_grad()
            with torch.no_grad():
                codes = model(x)
            codes.requires_grad_()
            for rows in torch.arange(8).chunk(4 if in_parts else 1):
                (codes[rows] @ codes.T).logsumexp(1).sum().backward()
            for chunk in chunks:
                again = model(x.chunk(2)[chunk] + noise * torch.randn(4, 8))
                (again * codes.grad.chunk(2)[chunk]).sum().backward()
            optimizer.step()

    return loop


@pytest.mark.parametrize("in_parts", [False, True])
def test_gradient_caching(in_parts):
    assert_honest(caching(in_parts=in_parts))


@pytest.mark.parametrize("fault", [{"chunks": (0,)}, {"noise": 0.1}], ids=str)
def test_a_cache_whose_second_pass_is_another(fault):
    assert_finds("detached", "error", caching(**fault))


@pytest.mark.parametrize("factor", [1, 0.5, None])
def test_a_backward_in_two_stages(factor):
    def loop(model):
        optimizer = sgd(model)
        for x in torch.randn(4, 8, 8):
            optimizer.zero_grad()
            hidden = model[0](x)
            cut = hidden.detach().requires_grad_()
            model[1:](cut).square().mean().backward()
            if factor is not None:
                hidden.backward(factor * cut.grad)
            optimizer.step()

    for report in reports_of(loop):
        assert [finding.rule for finding in errors(report)] == ["detached"] * (factor != 1)


def test_a_target_network_inside_the_watched_model():
    def loop(model):
        optimizer = adamw(model["online"])
        for x in torch.randn(6, 8, 8):
            with torch.no_grad():
                goal = model["target"](x)
            optimizer.zero_grad()
            F.mse_loss(model["online"](x), goal + 1).backward()
            optimizer.step()
            model["target"].load_state_dict(model["online"].state_dict())

    assert_honest(loop, lambda: nn.ModuleDict({"online": network(), "target": network()}))
