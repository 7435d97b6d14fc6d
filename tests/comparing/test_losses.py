import random
import subprocess
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradaudit
from gradaudit import Report, UsageError
from gradaudit.comparing.names import partners
from tests.fixtures.compilers import backend
from tests.fixtures.torch_state import global_state
from tests.support import ROOT, assert_clean, is_marked, only_error

RULE = "reference-mismatch"


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Branch(nn.Linear):
    fault = None

    def forward(self, inputs):
        inputs = Halved.apply(inputs) if self.fault == "input" else inputs
        weight = Halved.apply(self.weight) if self.fault == "weight" else self.weight
        return F.linear(inputs, weight, self.bias) * (1.01 if self.fault == "output" else 1)


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Dropout(dropout))
        self.left, self.right, self.head = Branch(32, 32), Branch(32, 32), nn.Linear(32, 4)

    def forward(self, inputs):
        hidden = self.stem(inputs)
        left = self.left(hidden)  # cause
        return self.head(hidden + torch.tanh(left) * self.right(hidden))


@pytest.fixture
def rows():
    return torch.randn(16, 8)


def side(model, rows, parts=1, divisor=None):
    def loss():
        losses = [F.mse_loss(model(part), part[:, :4]) for part in rows.chunk(parts)]
        return sum(losses) / (divisor or parts)

    return loss, model


def assert_inconclusive(report, words):
    assert report.verdict == "inconclusive" and words in report.unchecked[0], str(report)


@pytest.mark.parametrize(
    ("fault", "stage"), [("output", "output"), ("input", "backward"), ("weight", "backward")]
)
def test_the_first_module_that_differs_is_named_with_its_line(rows, fault, stage):
    model = Net()
    other = deepcopy(model)
    other.left.fault = fault
    finding = only_error(gradaudit.compare(side(model, rows), side(other, rows)), RULE)
    assert finding.message.startswith(f"the {stage} of left ") and is_marked(finding)
    assert (finding.parameters == ["left.weight"]) == (fault == "weight")


def test_one_factor_is_named(rows):
    model = Net()
    assert_clean(gradaudit.assert_same(side(model, rows), side(model, rows, 4)))
    with pytest.raises(AssertionError, match="the gradient is 4 times the reference's"):
        gradaudit.assert_same(side(model, rows), side(model, rows, 4, divisor=1))


def test_a_loss_that_differs_by_a_constant(rows):
    loss, model = side(Net(), rows)
    finding = only_error(gradaudit.compare((loss, model), (lambda: loss() + 1, model)), RULE)
    assert "the loss is not" in finding.message and "the gradient agrees" in finding.evidence


def test_a_nan_on_one_side_is_a_mismatch_and_on_both_is_not_judged(rows):
    loss, model = side(Net(), rows)
    spoiled = (lambda: loss() + (0 * model.head.bias).sqrt().sum()), model
    report = gradaudit.compare((loss, model), spoiled)
    assert only_error(report, RULE).parameters == ["head.bias"]
    assert Report.load(report.to_json()) == report and "not finite" in report.to_html()
    assert_inconclusive(gradaudit.compare(spoiled, spoiled), "head.bias")


def test_different_weights_are_refused_by_name(rows):
    model = Net()
    model.stem.requires_grad_(False)
    for name in ("head.bias", "stem.0.weight"):
        other = deepcopy(model)
        other.get_parameter(name).data[0] += 1e-6
        with pytest.raises(UsageError, match=name):
            gradaudit.compare(side(model, rows), side(other, rows))


def test_what_has_no_partner_is_unchecked(rows):
    model = Net()
    other = deepcopy(model)
    other.head.bias.requires_grad_(False)
    assert_inconclusive(gradaudit.compare(side(model, rows), side(other, rows)), "head.bias")


def test_a_wrapper_of_the_users_own(rows):
    model = Net()
    wrapped = nn.ModuleDict({"model": deepcopy(model)})
    wrapped["model"].left.fault = "output"
    report = gradaudit.compare(side(model, rows), (side(wrapped["model"], rows)[0], wrapped))
    assert "the output of left " in only_error(report, RULE).message and not report.unchecked


@pytest.mark.parametrize(
    ("ours", "pairs"),
    [
        (["module._orig_mod.a.w", "module._orig_mod.b.w"], 2),
        (["a._checkpoint_wrapped_module.w", "b.w"], 2),
        (["base_model.model.a.w", "base_model.model.b.w", "temperature"], 2),
        (["x.w", "y.w"], 0),
    ],
)
def test_names_pair_through_prefixes(ours, pairs):
    assert list(partners(["a.w", "b.w"], ours).values()) == ["a.w", "b.w"][:pairs]
    assert list(partners(ours, ["a.w", "b.w"])) == ["a.w", "b.w"][:pairs]


@pytest.mark.usefixtures("repeatable")
def test_equal_draws_are_judged_and_unequal_ones_are_not(rows):
    model = Net(dropout=0.3)
    other = deepcopy(model)
    assert_clean(gradaudit.compare(side(model, rows), side(other, rows)))
    assert_inconclusive(gradaudit.compare(side(model, rows), side(other, rows.flip(0), 2)), "draw")
    other.left.fault = "output"
    only_error(gradaudit.compare(side(model, rows), side(other, rows)), RULE)
    assert_inconclusive(gradaudit.compare(side(model, rows), side(other.eval(), rows)), "only one")


def test_a_gradient_that_is_parallel_by_chance():
    weight = torch.ones(4, requires_grad=True)

    def side(draws):
        return (lambda: weight.sum() * (10 + torch.rand(draws).mean())), [weight]

    assert_inconclusive(gradaudit.compare(side(1), side(50)), "different random numbers")


def test_draws_from_python_are_chance_too(rows):
    loss, model = side(Net(), rows)
    twice = (lambda: loss() * max(random.random(), 1 + random.random())), model
    once = (lambda: loss() + model.head.bias.sum() * random.random()), model
    assert_inconclusive(gradaudit.compare(once, twice), "Python's")


def test_a_side_that_takes_a_new_batch_on_each_call(rows):
    model, batches = Net(), iter(torch.randn(32, 16, 8))
    moving = (lambda: side(model, next(batches))[0]()), model
    assert_inconclusive(gradaudit.compare(side(model, rows), moving), "does not repeat itself")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gradient_that_is_only_rounding(rows, dtype):
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    model, rows = model.to(dtype), rows.to(dtype)
    assert_clean(gradaudit.compare(side(model, rows), side(model, rows.flip(0))))


def test_a_relu_within_a_rounding_of_zero(rows):
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4))
    model[0].bias.data[0] -= model[0](rows)[0, 0].detach()

    def nudged(by):
        shift = torch.zeros(16, 64)
        shift[0, 0] = by
        return (lambda: F.mse_loss(model[1:](model[0](rows) + shift), rows[:, :4])), model

    model[0].bias.data[0] += 2e-7
    assert_clean(gradaudit.compare(nudged(0.0), nudged(-5e-7)))


@pytest.mark.parametrize(
    ("activation", "is_smooth"),
    [(F.silu, True), (F.relu, False), (lambda x: x * (x > 0), False), (lambda x: x.abs(), False)],
)
def test_only_a_kink_takes_more_samples(rows, activation, is_smooth):
    model, calls = nn.Linear(8, 4), []

    def loss(factor):
        calls.append(factor)
        return activation(factor * model(rows)).square().mean()

    only_error(gradaudit.compare((lambda: loss(1.0), model), (lambda: loss(1.001), model)), RULE)
    assert (len(calls) == 4) == is_smooth


def test_the_noise_of_frozen_layers_counts(rows):
    model = Net().bfloat16().requires_grad_(False)
    model.head.bias.requires_grad_()
    wide = deepcopy(model).float()
    assert_clean(gradaudit.compare(side(wide, rows), side(model, rows.bfloat16())))


@pytest.mark.parametrize("wrong", [{}, {"value": 1.01}, {"gradient": 1.01}], ids=str)
def test_compiled_code_runs_compiled(rows, wrong):
    torch.compiler.reset()
    model = Net()
    compiled = torch.compile(model, backend=backend(**wrong))
    report = gradaudit.compare(side(model, rows), side(compiled, rows))
    if wrong:
        assert "compiled code" in only_error(report, RULE).advice
    else:
        assert_clean(report)


@pytest.mark.parametrize("limit", [None, "8KB"])
def test_it_leaves_no_trace(rows, limit):
    model = nn.Sequential(nn.Linear(8, 256), nn.BatchNorm1d(256), nn.Linear(256, 4))
    hidden_leaf = rows.clone().requires_grad_()
    side(model, rows)[0]().backward()

    def candidate():
        return 2 * F.mse_loss(checkpoint(model, hidden_leaf, use_reentrant=True), rows[:, :4])

    def state():
        gradients = [weight.grad for weight in model.parameters()]
        return deepcopy([model.state_dict(), gradients, torch.get_rng_state()])

    gradaudit.compare(side(model, rows), side(model, rows))
    before, torch_before = state(), global_state()
    only_error(gradaudit.compare(side(model, rows), (candidate, model), max_memory=limit), RULE)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert hidden_leaf.grad is None and global_state() == torch_before


def test_a_difference_can_be_accepted(rows):
    model = Net()
    other = deepcopy(model)
    other.left.fault = "output"
    entry = {"rule": RULE, "function": "Net.forward", "reason": "a new gain"}
    report = gradaudit.assert_same(side(model, rows), side(other, rows), accept=[entry])
    assert [finding.reason for finding in report.findings] == ["a new gain"]


def test_inside_a_guard_it_is_no_step(rows):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradaudit.guard(model, optimizer) as run:
        for _ in range(3):
            gradaudit.assert_same(side(model, rows), side(model, rows, 2))
            optimizer.zero_grad()
            side(model, rows)[0]().backward()
            optimizer.step()
    assert run.report.verdict == "consistent" and run.report.coverage.steps == 3


def test_bad_input_and_the_users_own_errors(rows):
    loss, model = side(Net(), rows)
    with pytest.raises(UsageError, match="the candidate must be a function"):
        gradaudit.compare((loss, model), (loss(), model))
    with pytest.raises(ZeroDivisionError):
        gradaudit.compare((loss, model), (lambda: 1 / 0, model))
    unused = (lambda: rows.sum()), model
    assert_inconclusive(gradaudit.compare(unused, unused), "zero on both sides")


@pytest.mark.slow
def test_ddp_against_fsdp2_on_every_rank():
    script = ROOT / "tests/fixtures/compare_on_ranks.py"
    subprocess.run(["torchrun", "--standalone", "--nproc-per-node", "2", script], check=True)
