"""A watch, a guard and the pytest plugin judge each compiled call as it really ran."""

import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradaudit
from gradaudit.live.each_backward.listener import BackwardListener
from gradaudit.report.acceptance import Acceptance
from tests.fixtures import compilers
from tests.fixtures.compilers import Net, backend
from tests.support import assert_clean, errors, only_error

RULE = "compiler-changed"
LOSSES = {}


def style(build):
    """Registers a function that takes ``torch.compile`` and gives a model and its loss."""
    LOSSES[build.__name__] = build
    return build


def dropping(*middle):
    return Net(*middle, nn.Dropout(0.3))


@style
def whole_model(compile):
    compiled = compile(model := dropping(nn.BatchNorm1d(16), nn.ReLU()))
    return model, lambda x: compiled(x).square().mean()


@style
def whole_loss_divided_in_place(compile):
    model = dropping()
    compiled = compile(lambda x: model(x).square().mean())
    return model, lambda x: compiled(x).div_(2)


@style
def submodule_compiled_in_place(compile):
    model = nn.Sequential(nn.Linear(8, 8), dropping())
    model[1].compile(**compile.keywords)
    return model, lambda x: model(x).square().mean()


@style
def loss_alone_on_a_slice_given_twice(compile):
    model = Net()
    compiled = compile(lambda a, b: (F.dropout(torch.tanh(a), 0.2) + b).square().mean())
    return model, lambda x: compiled(*[model(x)[:, 1:]] * 2)


@style
def called_twice_under_autocast(compile):
    compiled = compile(model := dropping())

    def loss(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return (compiled(x).square() + compiled(2 * x).square()).float().mean()

    return model, loss


@style
def weights_also_used_outside(compile):
    compiled = compile(model := dropping())
    return model, lambda x: compiled(x).square().mean() + sum(map(torch.norm, model.parameters()))


@style
def weights_that_it_holds_itself(compile):
    model = nn.Linear(8, 4)
    weight, bias = model.weight, model.bias
    compiled = compile(lambda x, bias: F.dropout(torch.tanh(x @ weight.T + bias), 0.2))
    return model, lambda x: compiled(x, bias).square().mean()


@style
def graph_break_and_a_draw_in_python(compile):
    model = dropping(compilers.GraphBreak())
    compiled = compile(lambda x: model(x * random.uniform(1, 2)))
    return model, lambda x: compiled(x).square().mean()


@style
def checkpointed(compile):
    compiled = compile(model := dropping())
    return model, lambda x: checkpoint(compiled, x, use_reentrant=False).square().mean()


@style
def dynamic_batch(compile):
    compiled = compile(model := dropping())

    def loss(x):
        torch._dynamo.mark_dynamic(x, 0)
        return compiled(x).square().mean()

    return model, loss


def train(build, compiler, session=gradaudit.watch, steps=2):
    torch.compiler.reset()
    torch.manual_seed(0)
    random.seed(0)
    model, loss = build(partial(torch.compile, backend=compiler))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with session(model, optimizer) if session else nullcontext() as watch:
        for step in range(steps):
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                value = loss(torch.randn(16, 8))
                value.backward()
            optimizer.step()
            optimizer.zero_grad()
    return [*model.state_dict().values(), torch.get_rng_state()], watch and watch.report


def assert_same_bits(first, second):
    assert all(torch.equal(*pair) for pair in zip(first, second, strict=True))


QUICK = ("loss_alone_on_a_slice_given_twice", "weights_that_it_holds_itself")
STYLES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in LOSSES]


@pytest.mark.parametrize("name", STYLES)
def test_other_draws_than_eager_are_honest_and_unharmed(name):
    compiler = backend(inner="eager", other_draws=True)
    state, report = train(LOSSES[name], compiler, gradaudit.guard)
    assert_clean(report)
    assert report.coverage.checks[RULE] == 2 and "its own differences" in str(report)
    assert_same_bits(state, train(LOSSES[name], compiler, None)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", STYLES)
def test_a_wrong_backward_among_random_draws(name):
    _, report = train(LOSSES[name], backend(gradient=2, other_draws=True), steps=1)
    assert only_error(report, RULE).location.file == __file__ and not report.unchecked


@pytest.mark.filterwarnings("ignore")
def test_a_wrong_value_with_the_right_gradient():
    def build(compile):
        compiled = compile(model := nn.Linear(8, 4))
        loss = compile(lambda y: torch.tanh(y).sum())
        return model, lambda x: loss(compiled(x))

    _, report = train(build, backend(value=1.01, inner="eager"), steps=1)
    assert "different values" in only_error(report, RULE).message


def test_a_sum_that_cancels_in_bfloat16():
    """At a least-squares solution the gradient of the bias is nothing but rounding."""

    def build(compile):
        compiled = compile(model := nn.Linear(8, 4).bfloat16())

        def loss(x):
            output = compiled(x.bfloat16())
            noise = torch.randn(16, 4)
            return F.mse_loss(output, (output.detach() + noise - noise.mean(0)).bfloat16())

        return model, loss

    _, report = train(build, "eager", partial(gradaudit.watch, on_finding=lambda _: None))
    assert RULE not in {finding.rule for finding in report.findings} and not report.unchecked


@pytest.mark.filterwarnings("ignore")
def test_a_hook_on_a_compiled_output_is_not_taken_for_its_gradient():
    def build(compile):
        compiled = compile(model := Net())

        def loss(x):
            output = compiled(x)
            output.register_hook(lambda gradient: 2 * gradient)
            return output.square().sum()

        return model, loss

    assert train(build, "eager", steps=1)[1].verdict == "mismatch"


def test_a_compiled_model_that_is_not_watched():
    def build(compile):
        other, compiled = compile(nn.Linear(8, 8)), compile(model := Net())
        return model, lambda x: compiled(other(x)).square().sum()

    assert_clean(train(build, "eager")[1])


def test_a_guard_stops_before_the_step():
    with pytest.raises(gradaudit.InconsistentGradientError, match=RULE):
        train(whole_model, backend(gradient=2, inner="eager"), gradaudit.guard, steps=1)


@pytest.mark.filterwarnings("ignore")
def test_a_backward_that_is_wrong_only_once():
    factors = [2.0]

    def compiler(graph, _):
        def run(*inputs):
            return [compilers.scaled(*graph(*inputs), 1, factors.pop() if factors else 1)]

        return torch.compiler.disable(run)

    _, report = train(whole_model, compiler, steps=1)
    assert "repeats the same forward" in only_error(report, RULE).message


def test_state_that_the_call_itself_changes():
    class Warming(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            return x * self.calls.add_(1).sqrt()

    def build(compile):
        compiled = compile(model := Net(Warming()))
        return model, lambda x: compiled(x).square().mean()

    state, report = train(build, "eager")
    assert_clean(report)
    assert_same_bits(state, train(build, "eager", None)[0])


def test_within_a_reentrant_checkpoint_it_is_unchecked():
    def build(compile):
        model = nn.Sequential(nn.Linear(8, 8), Net())
        compiled = compile(model[1])
        return model, lambda x: checkpoint(compiled, model[0](x), use_reentrant=True).square().sum()

    _, report = train(build, "eager", steps=1)
    assert report.verdict == "inconclusive" and "use_reentrant=False" in report.unchecked[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("forward", "backward"), [(1, 1), (1.1, 1), (1, 1.1)], ids=["honest", "forward", "backward"]
)
def test_within_a_custom_function(forward, backward):
    def build(_):
        model, function = nn.Linear(8, 4), compilers.tanh_of_compiled_parts(forward, backward)
        return model, lambda x: function(model(x)).square().sum()

    _, report = train(build, None, steps=1)
    assert (report.verdict == "consistent") == (forward == backward), str(report)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_ddp_inside", [False, True])
@pytest.mark.parametrize("gradient", [1, 2])
def test_with_ddp(is_ddp_inside, gradient, request):
    def build(compile):
        model, ddp = dropping(), nn.parallel.DistributedDataParallel
        wrapped = compile(ddp(model)) if is_ddp_inside else ddp(compile(model))
        return model, lambda x: wrapped(x).square().mean()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    compiler = backend(gradient=gradient, other_draws=True)
    state, report = train(build, compiler)
    assert [f.rule for f in errors(report)] == [RULE] * (gradient != 1) and not report.unchecked, (
        str(report)
    )
    assert_same_bits(state, train(build, compiler, None)[0])


@pytest.mark.parametrize("gradient", [1, 2])
def test_each_backward_of_a_test(gradient):
    torch.compiler.reset()
    listener = BackwardListener(Acceptance())
    with listener.listening():
        weight = torch.randn(16, 8, requires_grad=True)
        compiler = backend(gradient=gradient, inner="eager", other_draws=True)
        torch.compile(lambda w: F.dropout(torch.tanh(w)), backend=compiler)(weight).sum().backward()
    listener.close()
    report = listener.report
    assert [f.rule for f in errors(report)] == [RULE] * (gradient != 1) and not report.unchecked, (
        str(report)
    )
