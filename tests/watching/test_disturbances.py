"""A watch under what can happen to a run: errors that are caught, signals, CUDA graphs."""

import linecache
import signal
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import gradaudit
from gradaudit.watching.observers.gradients import GradientObserver
from tests.fixtures.loops import adamw, assert_honest, mse, network, plain_steps, sgd
from tests.fixtures.training import watched
from tests.support import errors

FAULTS = {
    "in the loss": (lambda model: model[0].bias.detach().sum(), lambda model: None),
    "in the gradient": (lambda model: 0, lambda model: model[0].bias.grad.neg_()),
    "nan": (lambda model: torch.nan * model[0].bias.sum(), lambda model: None),
}


@pytest.mark.parametrize("every", [None, 1])
@pytest.mark.parametrize("name", FAULTS)
def test_raise_stops_every_bad_step_and_no_good_one(name, every):
    (term, edit), model, raised = FAULTS[name], network(), []
    optimizer = adamw(model)
    with watched(model, optimizer, on_finding="raise", every=every) as run:
        for step in range(30):
            before, is_bad = model[0].weight.detach().clone(), step < 25
            try:
                optimizer.zero_grad()
                (mse(model) + (term(model) if is_bad else 0)).backward()
                is_bad and edit(model)
                optimizer.step()
            except gradaudit.InconsistentGradientError:
                raised.append(step)
            assert torch.equal(before, model[0].weight) == is_bad
    assert raised == list(range(25)) and len(errors(run.report)) == 1


def test_a_step_after_a_backward_that_raised_is_stopped_too():
    model = network()
    with watched(model, optimizer := sgd(model), on_finding="raise"):
        with pytest.raises(gradaudit.InconsistentGradientError):
            (mse(model) + model[0].bias.detach().sum()).backward()
        with pytest.raises(gradaudit.InconsistentGradientError):
            optimizer.step()


@pytest.mark.filterwarnings("always::gradaudit.GradientWarning")
def test_a_closed_stderr_stops_nothing(monkeypatch, tmp_path):
    (closed := (tmp_path / "log").open("w")).close()
    monkeypatch.setattr(sys, "stderr", closed)
    monkeypatch.setattr("warnings.showwarning", lambda text, *_: sys.stderr.write(str(text)))
    model = network()
    with watched(model, optimizer := sgd(model), on_finding="warn") as run:
        (mse(model) + model[0].bias.detach().sum()).backward()
        optimizer.step()
    assert run.report.verdict == "mismatch" and run.report.coverage.steps == 1


def test_a_warning_points_at_the_users_line():
    model = network()
    with (
        pytest.warns(gradaudit.GradientWarning) as caught,
        watched(model, optimizer := sgd(model), on_finding="warn"),
    ):
        (mse(model) + model[0].bias.detach().sum()).backward()
        optimizer.step()
    assert caught[0].filename == __file__
    assert "backward()" in linecache.getline(__file__, caught[0].lineno)


def test_no_signal_handler_is_installed(tmp_path):
    model, before = network(), signal.getsignal(signal.SIGTERM)
    with watched(model, optimizer := sgd(model), path=tmp_path / "report.json"):
        plain_steps(model, optimizer, 1)
        assert signal.getsignal(signal.SIGTERM) is before


def test_what_a_signal_handler_raises_inside_our_checks_reaches_the_loop(monkeypatch):
    def time_out(*_):
        raise TimeoutError

    model, previous = network(), signal.signal(signal.SIGUSR1, time_out)
    monkeypatch.setattr(
        GradientObserver, "report_changes", lambda *_, **__: signal.raise_signal(signal.SIGUSR1)
    )
    try:
        with pytest.raises(TimeoutError), watched(model, optimizer := sgd(model)):
            plain_steps(model, optimizer, 1)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_nothing_is_read_while_a_cuda_graph_is_captured(monkeypatch):
    model, capturing = network(), [False]
    monkeypatch.setattr("gradaudit.torch_api.private.is_capturing", lambda: capturing[0])
    with watched(model, optimizer := sgd(model)) as run:
        plain_steps(model, optimizer, 2)
        capturing[0] = True
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            plain_steps(model, optimizer, 1)
        capturing[0] = False
        plain_steps(model, optimizer, 2)
    operators = {event.name for event in profile.events()}
    assert "aten::addmm" in operators
    assert operators.isdisjoint({"aten::_local_scalar_dense", "aten::equal", "aten::nonzero"})
    assert run.report.verdict == "inconclusive" and "CUDA graph" in run.report.unchecked[0]


ROUTES = {
    "svdvals": torch.linalg.svdvals,
    "eigvalsh": lambda x: torch.linalg.eigvalsh(x @ x.T),
    "cond": torch.linalg.cond,
    "spectral": lambda x: torch.linalg.matrix_norm(x, 2),
    "nuclear": lambda x: x.norm(p="nuc"),
}


@pytest.mark.parametrize("name", ROUTES)
def test_linear_algebra_keeps_its_bits(name):
    def loop(model):
        optimizer = sgd(model)
        for x in torch.randn(3, 40, 40):
            optimizer.zero_grad()
            (mse(model) * ROUTES[name](x).mean().log() * 7).backward()
            optimizer.step()

    assert_honest(loop, every=1)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("use", ["frozen", "evaluated"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors is in prototype stage")
@pytest.mark.usefixtures("repeatable")
def test_attention_keeps_its_fast_path(use, padded):
    def build():
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2).requires_grad_(use != "frozen")
        return nn.ModuleList([encoder, nn.Linear(8, 1)])

    def loop(model):
        encoder, head = model
        optimizer = sgd(model)
        padding = torch.arange(6) >= torch.tensor([[6], [3]]) if padded else None
        for x in torch.randn(3, 2, 6, 8):
            with torch.no_grad() if use == "evaluated" else nullcontext():
                features = encoder.eval()(x, src_key_padding_mask=padding)
            if use == "evaluated":
                evaluations.append(features)
                features = encoder.train()(x, src_key_padding_mask=padding)
            optimizer.zero_grad()
            head(features).square().mean().backward()
            optimizer.step()

    evaluations = []
    assert_honest(loop, build, every=1)
    assert all(map(torch.equal, evaluations, evaluations[3:]))


def test_a_parameter_whose_memory_is_freed_is_never_read():
    model, gathered = network(), nn.Parameter(torch.ones(10**6))
    gathered.untyped_storage().resize_(0)
    with watched(model, optimizer := torch.optim.SGD([*model.parameters(), gathered])) as run:
        plain_steps(model, optimizer, 3)
    assert [(f.rule, f.parameters) for f in run.report.findings] == [
        ("never-trained", ["gathered"])
    ]


def test_a_solver_that_fills_uninitialised_memory():
    import torchdiffeq

    def loop(model):
        optimizer, times = adamw(model), torch.tensor([0.0, 1.0])
        torch.full((3, 4, 7), torch.nan)  # which the allocator hands out again
        states = torchdiffeq.odeint(
            lambda _, y: model(y).tanh(), torch.randn(3, 4), times, rtol=1e-7, atol=1e-8
        )
        states[-1].square().mean().backward()
        optimizer.step()

    assert_honest(loop, lambda: nn.Linear(4, 4))
