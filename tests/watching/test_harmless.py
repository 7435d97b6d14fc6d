"""Fifty steps give the same bits with and without a watch, and no finding."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradaudit
from tests.fixtures.training import assert_harmless, seeded_toy, task_loss, train, watched

STEPS = 50


class Subclass(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


OPTIMIZERS = {
    "momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "adamw": torch.optim.AdamW,
    "fused": partial(torch.optim.AdamW, fused=True),
    "subclass": partial(Subclass, lr=0.1),
}


def plain(model, optimizer):
    train(model, optimizer, STEPS)


def clipped_by(clip):
    return lambda model, optimizer: train(
        model, optimizer, STEPS, after_backward=lambda _: clip(model)
    )


def accumulated_with_schedule(model, optimizer):
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        for _ in range(3):
            loss = task_loss(model) / 3
            assert loss.item() > 0
            loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad(set_to_none=False)


def scaled(model, optimizer):
    device = torch.empty(0).device.type
    scaler = torch.amp.GradScaler(device, init_scale=2.0**22, growth_interval=10)
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = task_loss(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def with_evaluation_and_audits(model, optimizer):
    def evaluate(step):
        with torch.no_grad():
            for _ in range(300 if step == 4 else 1):
                task_loss(model).item()
        if step == 9:
            gradaudit.assert_consistent(lambda: task_loss(model), model)

    train(model, optimizer, STEPS, after_step=evaluate)


def checkpointed(model, optimizer):
    norm = model.norm.forward
    model.norm.forward = lambda x: checkpoint(norm, x, use_reentrant=True)
    train(model, optimizer, STEPS)


def in_a_closure(model, optimizer):
    def closure():
        optimizer.zero_grad()
        with torch.device(model.head.weight.device):
            (loss := task_loss(model)).backward()
        return loss

    for _ in range(STEPS):
        optimizer.step(closure)


LOOPS = {
    "norm_clipping": clipped_by(lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1)),
    "partial_clipping": clipped_by(lambda m: nn.utils.clip_grad_norm_(m.head.parameters(), 0.1)),
    "value_clipping": clipped_by(lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.01)),
    "hand_written_clipping": clipped_by(lambda m: [p.grad.data.mul_(0.3) for p in m.parameters()]),
} | {
    loop.__name__: loop
    for loop in (
        accumulated_with_schedule,
        scaled,
        with_evaluation_and_audits,
        checkpointed,
        in_a_closure,
    )
}
CASES = [(name, "plain") for name in OPTIMIZERS] + [("adamw", name) for name in LOOPS]


@pytest.mark.parametrize(("optimizer_name", "loop"), [*CASES, ("fused", "scaled")])
def test_plain_loops(optimizer_name, loop):
    def run(watching):
        model = seeded_toy()
        optimizer = OPTIMIZERS[optimizer_name](model.parameters())
        with watched(model, optimizer, watching, every=5) as watch:
            LOOPS.get(loop, plain)(model, optimizer)
        return model, watching and watch.report

    report = assert_harmless(run, audited=7)
    assert report.coverage.steps == STEPS or loop == "scaled"


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("whole_loss", [False, True], ids=["module", "function"])
@pytest.mark.needs("Inductor")
@pytest.mark.slow
def test_compiled_with_inductor(dropout, whole_loss, request):
    torch.use_deterministic_algorithms(True, warn_only=True)  # else a GPU adds in any order
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))

    def run(watching):
        torch.compiler.reset()
        model = seeded_toy(dropout=dropout)
        loss_of = torch.compile(task_loss) if whole_loss and dropout else task_loss
        compiled = (
            torch.compile(lambda x: model(x), fullgraph=True)
            if whole_loss
            else torch.compile(model)
        )
        optimizer = torch.optim.AdamW(model.parameters())
        with watched(model, optimizer, watching, every=5) as watch:
            for step in range(STEPS):
                with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                    loss = loss_of(compiled if loss_of is task_loss else model)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return model, watching and watch.report

    report = assert_harmless(run, audited=10)
    assert report.coverage.checks["compiler-changed"] == 10


def test_two_optimizers_that_clear_their_own_gradients():
    def run(watching):
        model = seeded_toy()
        body = [p for name, p in model.named_parameters() if "head" not in name]
        groups = [body, list(model.head.parameters())]
        optimizers = [torch.optim.SGD(group, lr=0.1) for group in groups]
        with watched(model, optimizers, watching) as watch:
            for _ in range(5):
                optimizers[0].zero_grad()
                task_loss(model).backward()
                optimizers[0].step()
                optimizers[1].zero_grad()
                task_loss(model).backward(inputs=groups[1])
                optimizers[1].step()
        return model, watching and watch.report

    assert assert_harmless(run, audited=5).coverage.steps == 5


def test_a_data_loader_with_workers_and_hand_written_updates():
    def run(watching):
        model = seeded_toy()
        with watched(model, None, watching) as watch:
            for _ in torch.utils.data.DataLoader(range(4), num_workers=1):
                task_loss(model).backward()
                with torch.no_grad():
                    for parameter in model.parameters():
                        parameter -= 0.1 * parameter.grad
                model.zero_grad()
        return model, watching and watch.report

    if torch.empty(0).is_cuda:
        pytest.skip("a data loader needs the CPU as the default device")
    assert_harmless(run, audited=4)


def test_torch_is_left_as_it_was():
    def state():
        patched = torch.Tensor.backward, torch.autograd.backward, torch.optim.Optimizer.__init__
        return patched, torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()

    model, before = seeded_toy(), state()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(ZeroDivisionError), watched(model, optimizer):
        train(model, optimizer, 3, extra=lambda step: 1 / (2 - step))
    assert state() == before and not optimizer._optimizer_step_post_hooks


def test_a_backward_that_was_imported_before_the_watch_leaves_no_mode_behind():
    backward, model = torch.autograd.backward, torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    modes = torch._C._len_torch_function_stack()
    with gradaudit.watch(model, optimizer, every=1) as run:
        for _ in range(3):
            optimizer.zero_grad()
            backward(model(torch.randn(4, 3)).square().sum())
            optimizer.step()
    assert run.report.verdict == "consistent"
    assert torch._C._len_torch_function_stack() == modes


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_sparse_parameter_is_judged(is_detached):
    model = torch.nn.ParameterList([torch.eye(4).to_sparse()])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradaudit.watch(model, optimizer, on_finding=lambda _: None) as run:
        for _ in range(3):
            optimizer.zero_grad()
            hidden = torch.sparse.mm(model[0], torch.randn(4, 3))
            (hidden * (hidden.detach() if is_detached else hidden)).sum().backward()
            optimizer.step()
    assert run.report.verdict == ("mismatch" if is_detached else "consistent")
