"""What only a device shows of a watch: its graphs, threads, formats and memory."""

from functools import partial

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradaudit
from tests.fixtures.loops import adamw, assert_honest, mse, network, plain_steps, sgd
from tests.fixtures.training import life_term, nothing, seeded_toy, train, watched
from tests.support import culprits, errors

pytestmark = pytest.mark.accelerator("cuda")


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.needs("CUDA graphs")
def test_a_captured_step_is_left_alone_and_its_replays_are_unchecked():
    def run(watching):
        torch.manual_seed(0)
        model, x = network(), torch.randn(8, 8)
        optimizer, graph = adamw(model, capturable=True), torch.cuda.CUDAGraph()
        side = torch.cuda.Stream()

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        with watched(model, optimizer, watching) as watch:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    step()
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph):
                step()
            for _ in range(3):
                graph.replay()
        return model, watch

    (plain, _), (model, watch) = run(False), run(True)
    assert_same_weights(plain, model)
    assert not watch.report.findings and "CUDA graph" in watch.report.unchecked[0]


@pytest.mark.parametrize("has_term", [False, True])
def test_optimizers_that_step_on_autograds_thread_are_heard(has_term):
    model = seeded_toy()
    optimizers = {p: torch.optim.AdamW([p]) for p in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    with gradaudit.watch(model, on_finding=nothing) as watch:
        for tokens in torch.randint(32, (4, 4, 8)):
            (model(tokens).square().mean() + (life_term(model) if has_term else 0)).backward()
    assert not watch.report.unchecked, str(watch.report)
    assert culprits(watch.report) == ({"hidden.weight"} if has_term else set())


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_wide_model_is_honest_with_and_without_tf32(precision, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = precision

    def build():
        return nn.Sequential(
            nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 4)
        )

    assert_honest(lambda model: plain_steps(model, adamw(model, lr=1e-4, fused=True)), build)


def test_float16_with_a_scaler():
    def loop(model):
        optimizer, scaler = sgd(model), torch.amp.GradScaler(init_scale=1024)
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = mse(model)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    assert_honest(loop)


def test_a_kernel_that_relies_on_the_default_device_is_measured():
    """Inside ``backward``, where a watch calls the kernel again, torch has taken that off."""

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.tensor(numpy.sin(x.detach().cpu().numpy()))

        @staticmethod
        def backward(ctx, upstream):
            return upstream * ctx.saved_tensors[0].cos()

    def loop(model):
        optimizer = sgd(model)
        for _ in range(3):
            optimizer.zero_grad()
            Sine.apply(model(torch.randn(8, 8))).square().mean().backward()
            optimizer.step()

    assert_honest(loop)


def test_a_guard_drops_the_term():
    plain = seeded_toy()
    train(plain, adamw(plain), 8)
    model = seeded_toy()
    with gradaudit.guard(model, optimizer := adamw(model), action="drop", on_finding=nothing):
        train(model, optimizer, 8, extra=lambda _: life_term(model))
    assert_same_weights(plain, model)


def test_probabilities_at_the_edge_set_off_no_assertion():
    scores = torch.tensor([1e-7, 0.5, 1 - 1e-7], requires_grad=True)
    gradaudit.audit(lambda: F.binary_cross_entropy(scores, torch.ones(3)), [scores])
    assert torch.ones(1).item() == 1


@pytest.mark.parametrize("has_term", [False, True])
def test_a_tape_spills_through_the_host_to_the_disk(has_term, monkeypatch):
    monkeypatch.setattr("gradaudit.tape.memory.budget.SMALLEST_SPILLED_BYTES", 1)
    model = seeded_toy()
    with watched(model, optimizer := adamw(model), max_memory="30kB") as watch:
        train(model, optimizer, 4, extra=lambda _: life_term(model) if has_term else 0)
    assert not watch.report.unchecked and bool(errors(watch.report)) == has_term
