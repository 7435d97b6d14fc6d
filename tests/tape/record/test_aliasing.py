"""Tensors alias and change; the values on the tape must do neither."""

import pytest
import torch

from gradaudit.numerics.precision import Precision
from gradaudit.tape.replay.forward import replayed_values
from tests.fixtures.tapes import op_named, record, tape_of


def write_in_place(w):
    y = w.exp().clone()
    return y.mul_(2).add_(w).sum()


def write_through_a_view(w):
    y = w.clone()
    y[0].mul_(w[1])
    return y.square().sum()


def read_through_an_older_view(w):
    y = w.clone()
    column = y[:, 1]
    y.mul_(3)
    return column.square().sum()


def overlapping_writes(w):
    y = torch.zeros(5)
    y[:3] = w[0]
    y[2:] = w[1].sin()
    return (y * torch.arange(5)).sum()


def reshape_in_place(w):
    return (w.clone().t_() * torch.arange(2)).sum()


@pytest.mark.parametrize(
    "loss",
    [
        write_in_place,
        write_through_a_view,
        read_through_an_older_view,
        overlapping_writes,
        reshape_in_place,
    ],
)
def test_the_tape_computes_the_same_function_at_other_weights(loss):
    tape, other = tape_of(loss, w=torch.randn(2, 3, requires_grad=True)), torch.randn(2, 3)
    moved = {tape.weights["w"]: other}
    (replayed,) = replayed_values(tape.live, moved, [*tape.seeds], Precision.RECORDED)
    assert torch.equal(replayed, loss(other))


@pytest.mark.parametrize("size", [4, 100_000], ids=["copied", "borrowed"])
def test_a_constant_keeps_the_contents_that_were_read(size):
    constant = torch.ones(size)

    def loss(w):
        total = (w + constant).sum()
        constant.zero_()
        return total

    recording = record(loss, w=torch.ones((), requires_grad=True))
    assert op_named(recording.tape, "add").inputs[1].recorded.eq(1).all()
    originals = [old.load() for new, old in recording.builder.aliasing.originals() if new.dim()]
    assert originals[-1].eq(1).all()


def test_a_write_through_numpy_is_noticed():
    def loss(w):
        y = (w + 1).cpu()
        y.detach().numpy()[0] = 7
        return y.square().sum()

    tape = tape_of(loss, w=torch.zeros(2, requires_grad=True))
    assert tape.raw_writes and op_named(tape, "pow").inputs[0].recorded.tolist() == [7, 1]
