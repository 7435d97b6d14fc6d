import random
from contextlib import nullcontext

import numpy
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradaudit
from gradaudit.tape.record.listeners import OperatorListener


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4, max_norm=0.5)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.register_buffer("average", torch.zeros(4))
        self.register_buffer("queue", torch.zeros(300, 300))
        self.generator = torch.Generator(self.queue.device).manual_seed(1)

    def forward(self):
        self.layers[0].weight.data = self.layers[0].weight.data.clamp(-0.3, 0.3)
        hidden = self.layers(self.table(torch.arange(8)))
        self.average = 0.9 * self.average + 0.1 * hidden.detach().mean(0)
        self.queue[:8, :4] = hidden.detach()
        noise = torch.rand(4, generator=self.generator) + random.random() + numpy.random.rand()  # noqa: NPY002
        return (hidden * noise).square().mean() + hidden.sum().item()


def snapshot(model, outsider):
    tensors = [*model.parameters(), *model.buffers(), outsider]
    tensors += [t.grad for t in tensors if t.grad is not None]
    return (
        [(id(t), t.data_ptr(), t.tolist()) for t in tensors],
        torch.get_rng_state().tolist(),
        model.generator.get_state().tolist(),
        random.getstate(),
        numpy.random.get_state()[1].tolist(),  # noqa: NPY002
        numpy.random.get_state()[2],  # noqa: NPY002
    )


def fail(_):
    raise KeyError("the user's own bug")


@pytest.mark.parametrize("as_module", [True, False])
@pytest.mark.parametrize("failure", [None, "forward", "backward"])
def test_everything_is_bit_for_bit_what_it_was(failure, as_module):
    model, outsider = Stateful(), torch.ones((), requires_grad=True)
    model.layers[0].bias.grad, outsider.grad = torch.randn(4), torch.tensor(3.0)
    if failure == "backward":
        model.table.weight.register_hook(fail)

    def loss_fn():
        loss = outsider * model()
        return fail(loss) if failure == "forward" else loss

    before = snapshot(model, outsider)
    with pytest.raises(KeyError) if failure else nullcontext():
        gradaudit.audit(loss_fn, model if as_module else dict(model.named_parameters()))
    assert snapshot(model, outsider) == before


def test_a_pending_backward_still_runs():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), torch.randn(8, 4)
    (expected,) = torch.autograd.grad(model(x).square().sum(), model[0].weight)
    pending = model(x).square().sum()
    gradaudit.audit(lambda: model(x).square().sum(), model)
    pending.backward()
    assert torch.equal(model[0].weight.grad, expected)


def test_an_optimizer_that_steps_inside_backward_is_not_stepped():
    weight = torch.randn(4, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    gradaudit.assert_consistent(lambda: weight.square().sum(), [weight])
    assert not optimizer.state
    weight.square().sum().backward()
    assert optimizer.state


def test_a_compiled_model_still_compiles_afterwards():
    graphs, x = [], torch.randn(3, 4)
    model = torch.compile(
        nn.Linear(4, 2), backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )
    report = gradaudit.assert_consistent(lambda: model(x).sum(), model)
    assert "compiled" in report.coverage.notes[0]
    model(x)
    assert len(graphs) == 1


class DomainSpy(TorchDispatchMode):
    """A GPU would not survive these calls."""

    def __init__(self):
        super().__init__()
        self.calls = self.outside = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is torch.ops.aten.binary_cross_entropy:
            self.calls += 1
            self.outside += not ((args[0] >= 0) & (args[0] <= 1)).all()
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("squash", [torch.sigmoid, lambda w: w.abs() / 20])
def test_no_kernel_is_given_a_probability_outside_its_domain(squash):
    w = torch.tensor([-20.0, -3.0, 0.5, 6.0, 20.0], requires_grad=True)
    targets = torch.tensor([0.0, 1, 0, 1, 1])
    with DomainSpy() as spy:
        gradaudit.audit(lambda: torch.nn.functional.binary_cross_entropy(squash(w), targets), [w])
    assert spy.calls > 2 and spy.outside == 0


def test_memory_that_was_only_lent_is_not_written_to_afterwards():
    w, memory = torch.ones(3, requires_grad=True), bytearray(b"abc")

    def loss_fn():
        memory[:] = b"abc"
        total = torch.frombuffer(memory, dtype=torch.uint8).sum().item()
        memory[:] = b"new"  # as if it had been freed and given to someone else
        return (total * w).sum()

    assert gradaudit.audit(loss_fn, [w]).verdict == "consistent"
    assert memory == b"new"


def test_an_assertion_on_the_device_never_sees_moved_values_that_fail_it(monkeypatch):
    """On a GPU it would end every later use of the device."""
    layer, x, seen = nn.Linear(6, 5), torch.randn(8, 6), []
    usual, run = layer(x).detach(), OperatorListener._run

    def noting_assertions(listener, func, args, kwargs):
        if "_assert_async" in str(func):
            seen.append(bool(args[0]))
        return run(listener, func, args, kwargs)

    def loss_fn():
        result = layer(x)
        torch._assert_async((result - usual).abs().max() < 0.05)
        return result.square().sum()

    monkeypatch.setattr(OperatorListener, "_run", noting_assertions)
    assert gradaudit.audit(loss_fn, layer).verdict == "consistent"
    assert seen and all(seen)
