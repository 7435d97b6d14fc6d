"""A term that is computed outside torch is never consistent. A constant beside a log line is."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F

import gradaudit
from tests.fixtures.loops import network
from tests.fixtures.twins import (
    assert_same_bits,
    assert_unchanged_and_consistent,
    steps_of,
    trained,
)

pytestmark = pytest.mark.usefixtures("repeatable")
WHEN = {
    "always": lambda step: True,
    "late": lambda step: step >= 20,
    "seldom": lambda step: step % 11 == 10,
    "once": lambda step: step == 20,
}


@pytest.fixture(autouse=True)
def _no_random_audits(monkeypatch):
    monkeypatch.setattr("gradaudit.watching.scheduler.AUDIT_TIME_SHARE", 1e-12)


def adding(term, when="always"):
    """The term is given the model's output, its input and the step."""

    def loss(model, step):
        inputs = torch.randn(8, 8)
        outputs = model(inputs)
        errors = F.mse_loss(outputs, inputs[:, :4], reduction="none").mean(1)
        return (errors + term(outputs, inputs, step) if WHEN[when](step) else errors).mean() / 2

    return steps_of(loss, steps=34)


def array(tensor):
    return tensor.detach().cpu().numpy()


OUTSIDE = {
    "a float": lambda out, *_: 0.1 * float(numpy.abs(array(out)).std()),
    "a tensor": lambda out, *_: torch.tensor(array(out).std(), requires_grad=True),
    "an array": lambda out, *_: 0.1 * torch.from_numpy(array(out).std(1)).to(out.device),
    "a running total": lambda out, *_: torch.zeros(1).add_(float(array(out).std())),
    "a list": lambda out, *_: sum(max(row) - min(row) for row in out.tolist()),
    "a loop": lambda out, *_: sum(abs(number.item()) for number in out[0]),
}


def after_logging(term, log=array):
    def logged(outputs, inputs, step):
        log(outputs)
        return term(outputs, inputs, step)

    return logged


def mean(tensor):
    return tensor.mean().item()


HONEST = {
    "a constant": after_logging(lambda *_: math.log(2 * math.pi) / 2),
    "one for each example": after_logging(lambda _, inputs, step: math.pi * (8 - step % 2)),
    "with an epsilon": after_logging(lambda _, inputs, step: (inputs.norm() + 1e-8).log()),
    "a constant tensor": after_logging(lambda *_: torch.tensor(math.pi)),
    "of the data": after_logging(lambda _, inputs, step: inputs.square().mean()),
    "a number of the data": after_logging(lambda _, inputs, step: mean(inputs), log=mean),
    "a schedule": after_logging(lambda _, inputs, step: math.exp(-step / 7), log=mean),
    "a matching": lambda out, inputs, _: (out[:, 0] - inputs[array(out)[:, 0].argsort(), 0]) ** 2,
}


@pytest.mark.parametrize("when", WHEN)
@pytest.mark.parametrize("name", OUTSIDE)
def test_a_term_from_outside_is_unchecked(name, when):
    model, report = trained(adding(OUTSIDE[name], when), "watch")
    (item,) = report.unchecked
    assert report.verdict == "inconclusive" and item.step == next(filter(WHEN[when], range(34)))
    assert f"leave torch at {__file__}:" in item
    assert_same_bits(model, trained(adding(OUTSIDE[name], when))[0])


@pytest.mark.parametrize("order", [1, -1])
def test_one_line_adds_it_and_honest_terms(order):
    def loss(model, step):
        inputs = torch.randn(8, 8)
        outputs = model(inputs)
        terms = [float(array(outputs).std()), inputs.square().mean(), math.pi]
        return sum(terms[::order], outputs.square().mean())

    assert len(trained(steps_of(loss), "watch")[1].unchecked) == 1


@pytest.mark.parametrize(
    ("minuend", "verdict"),
    [(lambda numbers: 1.0, "consistent"), (lambda numbers: float(numbers.std()), "inconclusive")],
    ids=["one", "from outside"],
)
@pytest.mark.parametrize("when", ["always", "late", "seldom"])
def test_a_score_is_subtracted_from_it(minuend, verdict, when):
    def loss(model, step):
        outputs = model(torch.randn(8, 8))
        score = outputs.sigmoid().mean()
        return minuend(array(outputs)) - score if WHEN[when](step) else -score

    assert trained(steps_of(loss, steps=34), "watch")[1].verdict == verdict


def test_a_guard_refuses_no_step_on_a_suspicion():
    report = trained(adding(OUTSIDE["an array"], "late"), "stop")[1]
    assert report.verdict == "inconclusive" and not report.refused


def test_a_scaled_number_on_too_few_steps_for_a_formula():
    loop = adding(lambda out, *_: 0.1 * mean(out.square()), "seldom")
    assert trained(loop, "watch")[1].verdict == "inconclusive"


@pytest.mark.parametrize(("when", "action"), [("always", "watch"), ("late", "stop")])
@pytest.mark.parametrize("name", HONEST)
def test_a_term_that_is_not_made_from_what_was_read(name, when, action):
    assert_unchanged_and_consistent(adding(HONEST[name], when), action)


@pytest.mark.parametrize("action", ["watch", "stop"])
@pytest.mark.parametrize("name", ["a constant", "of the data"])
def test_a_rare_one_is_cleared_when_it_returns(name, action):
    assert_unchanged_and_consistent(adding(HONEST[name], "seldom"), action)


@pytest.mark.parametrize("action", ["watch", "stop"])
@pytest.mark.parametrize("at", [0, 20])
@pytest.mark.parametrize("name", ["a constant", "of the data"])
def test_it_is_cleared_by_a_step_on_which_nothing_is_read(name, at, action):
    """SciPy's optimizers read the weights once, for their starting point."""
    term = {"a constant": lambda _: math.pi, "of the data": lambda x: x.square().mean()}[name]

    def loss(model, step):
        if step == at:
            array(next(model.parameters()))
        inputs = torch.randn(8, 8)
        return model(inputs).square().mean() + (term(inputs) if step >= at else 0)

    assert_unchanged_and_consistent(steps_of(loss, steps=34), action)


def test_it_can_be_accepted():
    model, entry = network(), {"rule": "detached", "reason": "a metric", "module": __name__}
    with gradaudit.watch(model, accept=entry) as run:
        adding(OUTSIDE["a float"])(model)
    assert run.report.verdict == "consistent", str(run.report)
