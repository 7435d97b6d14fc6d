"""Terms that are logged as part of the loss and never trained."""

import pytest
import torch

from tests.fixtures.loops import (
    assert_finds,
    assert_honest,
    mse,
    sgd,
)


def logging(log, trains_total=False, after_step=False):
    def loop(model):
        optimizer = sgd(model)
        for _ in range(4):
            task, penalty = mse(model), model[0].weight.square().mean()
            if not after_step:
                log(task, penalty)
            (task + 0.1 * penalty if trains_total else task).backward()
            optimizer.step()
            optimizer.zero_grad()
            if after_step:
                log(task, penalty)

    return loop


TOTALS = {
    "item": lambda task, penalty: (task + 0.1 * penalty).item(),
    "format": lambda task, penalty: f"{(task + penalty) / 4:.3f}",
    "detach": lambda task, penalty: (penalty + task).detach(),
    "detached": lambda task, penalty: (task.detach() + 0.1 * penalty.detach()).item(),
    "stack": lambda task, penalty: torch.stack([task, penalty]).sum().item(),
}
METRICS = {
    "each alone": lambda task, penalty: (task.item(), penalty.item()),
    "times the batch size": lambda task, _: (task * 8).item(),
    "a function of the loss": lambda task, _: task.exp().item(),
    "each detached": lambda task, penalty: [(2 * t.detach()).item() for t in (task, penalty)],
    "a ratio": lambda task, penalty: (penalty / task).item(),
}


@pytest.mark.parametrize("after_step", [False, True])
@pytest.mark.parametrize("name", TOTALS)
def test_a_total_of_which_a_part_is_trained(name, after_step):
    finding = assert_finds("untrained-term", "warning", logging(TOTALS[name], False, after_step))
    assert finding.parameters == ["0.weight"] and f'"{name}"' in finding.location.source


@pytest.mark.parametrize("after_step", [False, True])
@pytest.mark.parametrize("name", TOTALS)
def test_a_total_whose_terms_are_all_trained(name, after_step):
    assert_honest(logging(TOTALS[name], True, after_step))


@pytest.mark.parametrize("after_step", [False, True])
@pytest.mark.parametrize("name", METRICS)
def test_numbers_that_are_read_for_the_log(name, after_step):
    assert_honest(logging(METRICS[name], False, after_step))


def test_each_term_has_a_backward_of_its_own():
    def loop(model):
        optimizer = sgd(model)
        for _ in range(4):
            terms = mse(model), mse(model)
            sum(terms).item()
            for term in terms:
                term.backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_honest(loop)


def test_a_total_over_two_optimizers_of_which_one_steps_rarely():
    def loop(model):
        often, rarely = sgd(model[0]), sgd(model[2])
        for step in range(7):
            first, second = model[0](torch.randn(8)).square().mean(), model[2].weight.square().sum()
            (first + second + model[2].bias.sum()).item()
            model.zero_grad()
            first.backward()
            often.step()
            if step % 3 == 2:
                (second + model[2].bias.square().sum()).backward()
                rarely.step()

    assert_honest(loop)


def test_a_running_total_that_keeps_its_graph():
    def loop(model):
        optimizer, total = sgd(model), 0
        for _ in range(12):
            optimizer.zero_grad()
            (loss := mse(model)).backward()
            optimizer.step()
            total = total + loss
            total.item()

    assert_honest(loop, every=3)
