"""A number that leaves torch is judged by how a constant behaves beside it, over steps."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import gradaudit
from tests.fixtures.loops import network
from tests.fixtures.twins import assert_unchanged_and_consistent, steps_of, trained
from tests.support import is_marked, only_error


def with_factor(factor, steps=24):
    """``factor`` is given the number that was read, and the step."""

    def loss(model, step):
        error = F.mse_loss(model(torch.randn(8, 8)), torch.randn(8, 4))
        number = error.item()  # cause
        return error * factor(number, step)

    return steps_of(loss, steps)


MADE_FROM_IT = {
    "itself": (lambda number, _: number, 0),
    "its reciprocal": (lambda number, _: 1 / (number + 1e-8), 3),
    "a bounded formula": (lambda number, _: math.tanh(number), 15),
    "from a late step on": (lambda number, step: 2 * number if step >= 12 else 1.0, 20),
}
INDEPENDENT = {
    "many digits": lambda *_: math.log(2 * math.pi),
    "a warm-up": lambda _, step: min((step + 1) / 17, 1.0),
    "a cosine": lambda _, step: math.cos(step / 20),
    "a random share": lambda *_: random.betavariate(2, 2),
    "a decision": lambda number, _: 0.5 if number > 1 else 0.25,
}


@pytest.mark.parametrize("name", MADE_FROM_IT)
def test_a_constant_that_is_made_from_it(name):
    factor, at_the_latest = MADE_FROM_IT[name]
    _, report = trained(with_factor(factor), "watch")
    finding = only_error(report, "detached")
    assert finding.step <= at_the_latest and is_marked(finding) and not report.unchecked


@pytest.mark.parametrize("action", ["watch", "stop"])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_a_constant_that_is_not(name, action):
    assert_unchanged_and_consistent(with_factor(INDEPENDENT[name]), action)


def test_a_sum_of_numbers_from_two_lines():
    def loss(model, step):
        first = model[0].weight.norm().item()
        second = model[2].weight.abs().sum().item()
        return model(torch.randn(8, 8)).square().mean() + (0.1 * first + 0.02 * second)

    report = trained(steps_of(loss), "watch")[1]
    assert {name for finding in report.findings for name in finding.parameters} == {
        "0.weight",
        "2.weight",
    }


def test_a_weight_that_is_logged_while_it_still_equals_a_constant():
    def build():
        model = network()
        model.temperature = torch.nn.Parameter(torch.tensor(0.07))
        return model

    def loss(model, step):
        model.temperature.item()
        prior = (model.temperature - torch.tensor(0.07)).square()
        return (model(torch.randn(8, 8)) * model.temperature).square().mean() + prior

    assert_unchanged_and_consistent(steps_of(loss), "stop", build)


def test_it_can_be_accepted():
    model, entry = network(), {"rule": "detached", "reason": "a baseline", "module": __name__}
    with gradaudit.guard(model, accept=entry) as run:
        with_factor(lambda number, _: number)(model)
    assert [finding.severity for finding in run.report.findings] == ["intended"]
    assert run.report.verdict == "consistent" and not run.report.refused
