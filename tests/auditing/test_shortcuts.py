"""The honest path batches its reads and skips a second tape. Neither may hide anything."""

import ctypes

import numpy as np
import pytest
import torch
from torch import nn

import gradaudit
from gradaudit.auditing.loss import Loss
from gradaudit.tape.operators import traits_of
from gradaudit.tape.record.listeners import OperatorListener
from tests.support import assert_clean, is_marked, only_error


def test_an_honest_loss_is_called_twice_and_taped_once(monkeypatch):
    w, table, calls = torch.randn(4, requires_grad=True), torch.randn(4), []
    monkeypatch.delattr(Loss, "rerun")

    def loss_fn():
        calls.append(w.sum().item())
        return (w * table + torch.tensor([1.0, 2, 3, 4])).clamp(min=-9.0).square().sum()

    assert_clean(gradaudit.audit(loss_fn, [w]))
    assert len(calls) == 2 and calls[0] != calls[1]


@pytest.mark.parametrize("has_penalty", [False, True])
def test_a_second_call_needs_no_tape_whether_or_not_it_runs_a_backward(has_penalty, monkeypatch):
    """Autograd detaches each output that it saves, and the second call may save none."""
    w, x = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
    monkeypatch.delattr(Loss, "rerun")

    def loss_fn():
        score = (w * x).tanh().exp().sum()
        if has_penalty:
            return torch.autograd.grad(score, x, create_graph=True)[0].square().sum()
        return score

    assert_clean(gradaudit.audit(loss_fn, [w]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("place", [(7, slice(3)), (-1, -1)])
def test_a_few_erased_elements_among_very_many_are_found(dtype, place):
    w = torch.rand(401, 401, dtype=dtype, requires_grad=True)
    offset = torch.zeros_like(w)
    offset[place] = 128 / torch.finfo(dtype).eps

    def loss_fn():
        erased = w + offset  # cause
        return (erased - offset).sum()

    finding = only_error(gradaudit.audit(loss_fn, [w]), "phantom-gradient")
    assert is_marked(finding)


WAYS_BACK = {
    "argument": lambda w, number: w * number,
    "keyword": lambda w, number: torch.add(w, w, alpha=number),
    "new tensor": lambda w, number: w * torch.tensor([number]),
    "array": lambda w, number: w * torch.from_numpy(np.full(4, number, "float32")).to(w.device),
    "filled": lambda w, number: w * torch.zeros(4).fill_(number),
    "in a list": lambda w, number: torch.cat([w, torch.tensor([number])]).square(),
}


@pytest.mark.parametrize("name", WAYS_BACK)
def test_a_number_that_moves_is_seen_however_it_comes_back(name):
    w = torch.rand(4).add(1).requires_grad_()

    def loss_fn():
        number = w.square().sum().item()  # cause
        return WAYS_BACK[name](w, number).sum()

    assert is_marked(only_error(gradaudit.audit(loss_fn, [w]), "detached"))


def test_a_number_that_comes_back_through_an_old_pointer_and_a_detach_is_seen():
    w, scale = torch.rand(4, device="cpu").add(1).requires_grad_(), torch.ones(4, device="cpu")
    array = scale.numpy()

    def loss_fn():
        array[:] = w.square().sum().item()  # cause
        return (w * scale.detach()).sum()

    assert is_marked(only_error(gradaudit.audit(loss_fn, [w]), "detached"))


def test_a_write_through_an_old_pointer_is_not_missed():
    """The array was made before the audit, so only the comparison of contents can tell."""
    w, scale = torch.rand(4, device="cpu").add(1).requires_grad_(), torch.ones(4, device="cpu")
    array = scale.numpy()

    def loss_fn():
        array[:] = 1
        first = w + scale
        array[:] = 3
        return (first + w * scale).sum()

    assert_clean(gradaudit.audit(loss_fn, [w]))


def read_unseen(tensor):
    """The first number of a tensor, as a C++ extension reads it: no mode hears of that."""
    return ctypes.c_float.from_address(tensor.untyped_storage().data_ptr()).value


LAYERS = {
    "mm": lambda: (nn.Linear(6, 5, bias=False), torch.randn(4, 6)),
    "addmm": lambda: (nn.Linear(6, 5), torch.randn(4, 6)),
    "convolution": lambda: (nn.Conv1d(2, 3, 3), torch.randn(4, 2, 6)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("comes_back", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_an_unseen_read_behind_a_product_is_a_fault_if_it_comes_back(name, comes_back, dtype):
    layer, x = (each.to("cpu", dtype) for each in LAYERS[name]())

    def loss_fn():
        hidden = layer(x).relu_().float()
        number = read_unseen(hidden.square().sum())
        return hidden.sum() * (number if comes_back else 2.0)

    report = gradaudit.audit(loss_fn, layer)
    if comes_back:
        only_error(report, "detached")
    else:
        assert_clean(report)


@pytest.mark.needs_room
@pytest.mark.parametrize("name", LAYERS)
def test_the_second_call_does_not_compute_a_product_again(name, monkeypatch):
    layer, x = LAYERS[name]()
    computed, run = [], OperatorListener._run

    def noting_names(listener, func, args, kwargs):
        computed.append(traits_of(func).name)
        return run(listener, func, args, kwargs)

    monkeypatch.setattr(OperatorListener, "_run", noting_names)
    assert_clean(gradaudit.audit(lambda: layer(x).square().sum(), layer))
    assert computed.count("sum") == 2 and computed.count(name) == 1


@pytest.mark.needs_room
def test_a_product_has_the_shape_of_its_operands_when_a_move_selects_other_rows():
    first, second, x = nn.Linear(6, 6), nn.Linear(6, 3), torch.randn(200, 6)
    shapes = []

    def loss_fn():
        hidden = first(x)
        chosen = hidden[hidden[:, 0] > 0]
        result = second(chosen)
        shapes.append((len(chosen), len(result)))
        return result.square().sum()

    assert_clean(gradaudit.audit(loss_fn, nn.ModuleList([first, second])))
    assert len(set(shapes)) > 1 and all(given == made for given, made in shapes)


@pytest.mark.parametrize("comes_back", [False, True])
def test_the_second_call_follows_attention_and_puts_generators_back(comes_back):
    w, own = (
        torch.randn(1, 2, 6, 8, requires_grad=True),
        torch.Generator(torch.get_default_device()),
    )
    values, before = torch.randn(1, 2, 6, 8), (own.get_state(), torch.get_rng_state())

    def loss_fn():
        scale = w.abs().mean().item() if comes_back else 0.8
        mixed = nn.functional.scaled_dot_product_attention(w, w.flip(2), values, scale=scale)
        return (mixed - torch.rand(mixed.shape, generator=own)).square().sum()

    report = gradaudit.audit(loss_fn, [w])
    assert [finding.rule for finding in report.findings] == ["detached"] * comes_back
    assert not report.unchecked
    assert all(map(torch.equal, before, (own.get_state(), torch.get_rng_state())))
