"""Steps that were not recorded: the loss head is replayed, and a guard calls the model again."""

import random
import subprocess
import sys
import weakref
from dataclasses import dataclass

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradaudit
from tests.fixtures.devices import run_device
from tests.fixtures.loops import mse, network
from tests.fixtures.scripts import watch_everything
from tests.fixtures.twins import (
    ACTIONS,
    assert_same_bits,
    assert_unchanged_and_consistent,
    steps_of,
    trained,
)
from tests.support import errors, is_marked, only_error

pytestmark = pytest.mark.usefixtures("repeatable")
AT = 12


@pytest.fixture(autouse=True)
def _no_random_audits(monkeypatch):
    monkeypatch.setattr("gradaudit.watching.scheduler.AUDIT_TIME_SHARE", 1e-12)


def on_one_step(term):
    """The term is given the model, its output and its input."""

    def loss(model, step):
        inputs = torch.randn(8, 8)
        outputs = model(inputs)
        task = F.mse_loss(outputs, inputs[:, :4])
        return task + term(model, outputs, inputs) if step == AT else task

    return loss


def in_place(model, outputs, inputs):
    total = torch.zeros(8, 4)
    for rows in (torch.arange(6), torch.arange(3, 8)):
        total[rows] += outputs[rows].tanh()
    total[0].mul_(outputs[1])
    return total.square().mean()


def log_sum_exp(model, outputs, inputs):
    top = outputs.max(1, keepdim=True).values.detach()
    return ((outputs - top).exp().sum(1, keepdim=True).log() + top).mean()


def log_sum_exp_by_number(model, outputs, inputs):
    top = outputs.max().item()
    return (outputs - top).exp().sum().log() + top


def logged(model, outputs, inputs):
    with torch.no_grad():
        (outputs.argmax(1) == 0).float().mean().item()
        chosen = outputs.abs() > outputs.abs().mean().item()
    return 0.123456 * (outputs * chosen).mean()


def confident(model, outputs, inputs):
    return F.cross_entropy(300 * outputs, outputs.argmax(1))


def in_low_precision(model, outputs, inputs):
    with torch.autocast(run_device(), torch.bfloat16):
        return (outputs @ model[2].weight).float().square().mean()


HONEST = {
    "weight decay": lambda model, *_: sum(p.square().sum() for p in model.parameters()) / 100,
    "dropout": lambda _, outputs, __: F.dropout(outputs, 0.5).square().mean(),
    "a sample": lambda _, outputs, __: (outputs + torch.randn_like(outputs)).abs().mean(),
    "a second forward": lambda model, _, inputs: model(-inputs).square().mean(),
    "no gradient at all": lambda _, outputs, __: (outputs * 0).sum(),
    "in place": in_place,
    "log-sum-exp": log_sum_exp,
    "log-sum-exp by a number": log_sum_exp_by_number,
    "logged": logged,
    "confident": confident,
    "low precision": in_low_precision,
}


@pytest.mark.parametrize("action", ["watch", *ACTIONS])
@pytest.mark.parametrize("name", HONEST)
def test_an_honest_term_on_one_step(name, action):
    report = assert_unchanged_and_consistent(steps_of(on_one_step(HONEST[name])), action)
    assert report.coverage.checks["loss-head" if action == "watch" else "second-call"] == 1


def through_data(model, outputs, inputs):
    return model[0].weight.data.square().sum()  # cause


def detached_output(model, outputs, inputs):
    return outputs.detach().square().mean()  # cause


def detached_target(model, outputs, inputs):
    return F.mse_loss(outputs, outputs.detach().flip(0))  # cause


def under_no_grad(model, outputs, inputs):
    with torch.no_grad():  # cause
        return model(-inputs).square().mean()


def through_a_number(model, outputs, inputs):
    return 0.1 * outputs.mean() / outputs.std().item()  # cause


def through_a_new_tensor(model, outputs, inputs):
    return torch.tensor([p.norm().item() for p in model.parameters()]).sum()  # cause


def erased(model, outputs, inputs):
    return ((2.0**30 + outputs) - 2.0**30).sum()  # cause


FAULTY = [through_data, detached_output, detached_target, under_no_grad, through_a_number]
FAULTY += [through_a_new_tensor, erased]


@pytest.mark.parametrize("term", FAULTY)
def test_a_watch_finds_a_faulty_term_on_its_one_step(term):
    model, report = trained(steps_of(on_one_step(term)), "watch")
    (finding,) = errors(report)
    assert finding.step == AT and is_marked(finding) and not report.unchecked, str(report)
    assert "0.weight" in finding.parameters
    assert_same_bits(model, trained(steps_of(on_one_step(term)))[0])


@pytest.mark.parametrize("term", FAULTY)
def test_a_guard_keeps_it_from_the_weights(term):
    model, report = trained(steps_of(on_one_step(term)), "skip")
    assert [refusal.step for refusal in report.refused] == [AT] and is_marked(errors(report)[0])
    assert_same_bits(model, trained(steps_of(on_one_step(term), leaves_out=[AT]))[0])


@pytest.mark.parametrize("gate", [float, lambda number: torch.tensor(float(number))])
def test_a_cut_term_is_a_warning_at_weight_zero_and_an_error_once_it_counts(gate):
    def loss(model, step):
        hidden = model[:2](torch.randn(8, 8))
        cut = hidden.detach().square().mean()  # cause
        return model[2](hidden).square().mean() + gate(step >= AT) * cut

    found = [
        (f.severity, f.step, is_marked(f)) for f in trained(steps_of(loss), "watch")[1].findings
    ]
    assert found == [("error", AT, True), ("warning", 0, True)]


@pytest.mark.parametrize("detaches_first", [False, True])
def test_the_order_of_two_lines_decides_nothing(detaches_first):
    def loss(model, step):
        inputs = torch.randn(8, 8)
        lines = [lambda: model[0](inputs).detach(), lambda: model[2](torch.randn(8, 16))]
        results = [line() for line in (lines if detaches_first else lines[::-1])]
        hidden, outputs = results if detaches_first else results[::-1]
        return (outputs * hidden[:, :4]).mean()

    with pytest.raises(gradaudit.InconsistentGradientError, match="step 0 stopped"):
        trained(steps_of(loss), "stop")


@dataclass
class Outputs:
    distribution: torch.distributions.Distribution
    value: torch.Tensor


class Changing(nn.Module):
    """It has all that a second call must repeat or undo, and gains a branch on one step."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.middle, self.rare, self.last = middle, nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, inputs, *, is_rare):
        jitter = 1 + (random.random() + numpy.random.rand()) / 10  # noqa: NPY002
        hidden = F.dropout(self.norm(self.first(inputs * jitter)), 0.2)
        hidden = self.middle(hidden) + (self.rare(hidden).sigmoid() if is_rare else 0)
        return Outputs(torch.distributions.Normal(self.last(hidden), 1.0), hidden.mean())


class Checkpointed(nn.Linear):
    is_reentrant = False

    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=self.is_reentrant)


class Reentrant(Checkpointed):
    is_reentrant = True


def compiled_layer():
    torch.compiler.reset()
    return torch.compile(nn.Linear(8, 8), backend="aot_eager")


MIDDLES = {
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "checkpoint": lambda: Checkpointed(8, 8),
    "reentrant checkpoint": lambda: Reentrant(8, 8),
    "compiled": compiled_layer,
}


def likelihood(model, step):
    outputs = model(torch.randn(8, 8), is_rare=step == AT)
    return outputs.value.square() - outputs.distribution.log_prob(torch.randn(8, 4)).mean()


@pytest.mark.parametrize("action", ["stop", "drop"])
@pytest.mark.parametrize("name", MIDDLES)
def test_a_second_call_repeats_the_first_and_leaves_no_trace(name, action):
    loop, build = steps_of(likelihood), lambda: Changing(MIDDLES[name]())
    assert assert_unchanged_and_consistent(loop, action, build).coverage.checks["second-call"] == 1


class Tagged(torch.Tensor):
    """A subclass as fastai's are."""


def test_a_second_call_with_a_tensor_subclass_and_a_loss_that_is_logged_late():
    earlier = []

    def loss(model, step):
        if step and earlier:
            earlier.pop().item()
        model[0].requires_grad_(step >= AT)
        total = model(torch.randn(8, 8)).as_subclass(Tagged).square().mean()
        earlier.append(total.clone())
        return total + (model(torch.randn(8, 8)).sigmoid().mean() if step == AT + 3 else 0)

    report = assert_unchanged_and_consistent(steps_of(loss), "stop")
    assert report.coverage.checks["second-call"]


@pytest.mark.parametrize("action", ["watch", "stop"])
def test_a_block_with_a_default_device_around_each_step(action):
    def loop(model):
        optimizer, outside = torch.optim.AdamW(model.parameters()), torch.empty(1).device
        for step in range(AT + 2):
            inputs = torch.randn(8, 8)
            with torch.device("meta"):
                model.zero_grad()
                outputs = model(inputs)
                (outputs.square() if step < AT else outputs.exp()).mean().backward()
            assert torch.empty(1).device == outside
            optimizer.step()

    assert_unchanged_and_consistent(loop, action)


@pytest.mark.parametrize("keep", [torch.Tensor.item, torch.Tensor.detach])
def test_a_logged_number_does_not_keep_a_large_output_alive(keep):
    def loss(model, step):
        outputs = model(torch.randn(10_000, 8))
        memory, logged = weakref.ref(outputs.untyped_storage()), keep(outputs.mean())
        del outputs
        is_freed = memory() is None
        assert step < 2 or is_freed, logged
        return mse(model)

    assert_unchanged_and_consistent(steps_of(loss, 5), "stop")


def test_a_large_output_that_is_detached_on_one_step():
    def loss(model, step):
        hidden = model[:2](torch.randn(2000, 8))
        hidden = hidden.detach() if step == AT else hidden  # cause
        return model[2](hidden).square().mean()

    finding = only_error(trained(steps_of(loss), "watch")[1], "detached")
    assert finding.step == AT and is_marked(finding)


@pytest.mark.parametrize("action", ["watch", "stop"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_model_is_exported_between_steps(strict, action):
    def loss(model, step):
        if step in (1, 4):
            torch.export.export(model, (torch.randn(2, 8),), strict=strict)
        return mse(model)

    assert_unchanged_and_consistent(steps_of(loss, 6), action)


@pytest.mark.parametrize("action", ["watch", "stop"])
def test_a_transform_of_torch_func_between_steps(action):
    def loss(model, step):
        if step == 4:
            torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(torch.randn(2, 8))
        return mse(model)

    assert_unchanged_and_consistent(steps_of(loss, 6), action)


EXPORTS_LATE = """
import sys, torch, gradaudit
from torch.export import export
model, inputs = torch.nn.Linear(4, 2), torch.ones(3, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with gradaudit.guard(model, optimizer) as run:
    assert "torch.export._trace" not in sys.modules
    for step in range(5):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        if step == 2:
            export(model, (inputs,), strict=True)
assert run.report.verdict == "consistent"
"""


def test_the_exporter_is_not_imported_until_the_run_uses_it():
    subprocess.run([sys.executable, "-c", EXPORTS_LATE], check=True)


class NamedOtherwise(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def descend(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.1 * weight.grad

    step = descend


@pytest.mark.parametrize("action", ["watch", "stop"])
def test_a_step_that_is_defined_under_another_name(action):
    def loop(model):
        optimizer = NamedOtherwise(model.parameters())
        for _ in range(6):
            optimizer.zero_grad()
            optimizer.step(lambda: mse(model).backward())

    assert assert_unchanged_and_consistent(loop, action).coverage.steps == 6


def test_without_an_optimizer_a_guard_begins_at_train():
    model = network()
    with watch_everything(action="stop") as run:
        model.train()
        for _ in range(3):
            model.zero_grad()
            model[2](torch.randn(8, 8) @ model[0].weight.T + model[0].bias).mean().backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
    assert run.report.verdict == "consistent" and not run.report.refused, str(run.report)
    assert run.report.coverage.steps == 3


class WithSideEffects(nn.Module):
    """It counts and prints its calls, and hands a tensor to the loss through a global."""

    stored = None

    def __init__(self, detaches_at=None):
        super().__init__()
        self.layers, self.calls, self.detaches_at = network(), 0, detaches_at

    def forward(self, inputs):
        hidden = self.layers[:2](inputs)
        WithSideEffects.stored = hidden.square().mean()
        print("call", self.calls)
        hidden = hidden.detach() if self.calls == self.detaches_at else hidden
        self.calls += 1
        return self.layers[2](hidden) * min(self.calls / 20, 1)


STORED = {
    "nothing": lambda step: 0,
    "from the start": lambda step: WithSideEffects.stored,
    "late": lambda step: WithSideEffects.stored if step >= AT else 0,
    "on one step": lambda step: WithSideEffects.stored if step == AT else 0,
    "detached on one step": lambda step: WithSideEffects.stored.detach() if step == AT else 0,
}


@pytest.mark.parametrize(
    ("name", "detaches_at", "verdict"),
    [
        ("nothing", None, "consistent"),
        ("from the start", None, "consistent"),
        ("late", None, "consistent"),
        ("on one step", None, "inconclusive"),
        ("detached on one step", None, "mismatch"),
        ("nothing", AT, "inconclusive"),
        ("from the start", AT, "inconclusive"),
    ],
)
def test_a_watch_never_calls_a_model_again(name, detaches_at, verdict, capsys):
    loop = steps_of(lambda model, step: mse(model) + STORED[name](step))
    expected, _ = trained(loop, None, lambda: WithSideEffects(detaches_at))
    printed = capsys.readouterr().out
    model, report = trained(loop, "watch", lambda: WithSideEffects(detaches_at))
    assert capsys.readouterr().out == printed and model.calls == expected.calls
    assert_same_bits(model, expected)
    assert report.verdict == verdict, str(report)


def test_a_guard_holds_back_what_a_second_call_cannot_repeat_and_says_why():
    _, report = trained(steps_of(lambda model, _: mse(model)), "skip", lambda: WithSideEffects(AT))
    (refusal,) = report.refused
    assert refusal.step == AT and "another loss when it is called again" in refusal.reason
    assert report.verdict == "inconclusive"


def test_if_the_second_call_differs_a_new_term_is_judged_in_the_head():
    loop = steps_of(on_one_step(HONEST["weight decay"]))
    report = assert_unchanged_and_consistent(loop, "stop", WithSideEffects)
    assert (report.coverage.checks["second-call"], report.coverage.checks["loss-head"]) == (0, 1)


class Logarithm(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.log())  # cause


@pytest.mark.parametrize("action", ["watch", "skip"])
@pytest.mark.parametrize("shape", [(6, 8), (6, 5, 8)], ids=str)
def test_a_nan_names_its_operation_line_and_example_on_any_step(shape, action):
    if action == "watch" and run_device() != "cpu":
        pytest.skip("a watch does not wait for a device, and learns of the NaN too late")

    def loss(model, step):
        inputs = torch.rand(shape) + 1
        inputs[4:, ..., 2] *= -1 if step == AT else 1
        return model(inputs).square().mean()

    finding = only_error(trained(steps_of(loss), action, lambda: Logarithm(8, 4))[1], "non-finite")
    assert finding.step == AT and is_marked(finding)
    assert finding.label == "log gives NaN here, first in example 4 of the batch"


def hooked(hook, on):
    def loss(model, step):
        hidden = model[:2](torch.randn(8, 8))
        if step == AT:
            (hidden if on == "tensor" else hidden.grad_fn).register_hook(hook)
        return model[2](hidden).square().mean()

    return steps_of(loss)


@pytest.mark.parametrize("action", ["watch", "stop"])
@pytest.mark.parametrize("on", ["tensor", "node"])
def test_a_hook_that_only_looks(on, action):
    assert_unchanged_and_consistent(hooked(lambda *_: None, on), action)


@pytest.mark.parametrize(
    ("hook", "on"), [(lambda g: -g, "tensor"), (lambda sent, _: (2 * sent[0],), "node")]
)
def test_a_hook_that_changes_the_gradient_of_one_step(hook, on):
    assert trained(hooked(hook, on), "watch")[1].verdict != "consistent"
    assert [refusal.step for refusal in trained(hooked(hook, on), "skip")[1].refused] == [AT]


def test_nothing_keeps_an_output_through_backward_or_an_evaluation():
    model, alive = network(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def outputs(rows):
        result = model(torch.randn(rows, 8))
        alive.append(torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage()))
        return result

    with gradaudit.guard(model, optimizer):
        for step in range(6):
            optimizer.zero_grad()
            loss = F.cross_entropy(outputs(8), torch.randint(4, (8,)))
            loss.backward()
            assert step < 2 or alive[-1].expired()
            optimizer.step()
        with torch.no_grad():
            total = sum(outputs(2**19).sum() for _ in range(8))
        assert total.isfinite() and sum(not each.expired() for each in alive) <= 3
