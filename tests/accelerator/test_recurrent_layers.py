"""cuDNN's recurrent layers: one kernel, a flat buffer of weights and a hidden dropout state."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import gradaudit
from gradaudit.lab import life_step, zero_loss
from tests.fixtures.loops import adamw, assert_honest
from tests.support import assert_clean, culprits, is_marked, only_error

pytestmark = pytest.mark.accelerator("cuda")
LAYERS = {
    "lstm": partial(nn.LSTM, num_layers=2, dropout=0.3),
    "projected": partial(nn.LSTM, proj_size=4, bidirectional=True),
    "gru": partial(nn.GRU, num_layers=2, dropout=0.3, bias=False),
    "relu": partial(nn.RNN, nonlinearity="relu"),
}
each_layer = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)


def loss_of(layer, inputs):
    outputs, _ = layer(inputs)
    return (outputs.data if isinstance(outputs, tuple) else outputs).float().sub(1).square().mean()


def test_the_layer_runs_in_cudnn():
    outputs, _ = nn.LSTM(6, 8)(torch.randn(5, 3, 6))
    assert "CudnnRnn" in outputs.grad_fn.name()


@each_layer
@pytest.mark.parametrize("form", ["padded", "packed", "float16"])
def test_an_honest_layer_is_consistent(build, form):
    layer, inputs = build(6, 8), torch.randn(5, 3, 6)
    if form == "packed":
        inputs = pack_padded_sequence(inputs, torch.tensor([5, 4, 2], device="cpu"))

    def loss():
        with torch.autocast("cuda", torch.float16, enabled=form == "float16"):
            return 64 * loss_of(layer, inputs)

    assert_clean(gradaudit.audit(loss, layer))


@each_layer
def test_a_term_on_a_weight_in_the_flat_buffer_is_caught(build):
    layer, inputs = build(6, 8), torch.randn(5, 3, 6)
    report = gradaudit.audit(
        lambda: loss_of(layer, inputs) + zero_loss(layer.weight_hh_l0[:4, :4], life_step), layer
    )
    assert only_error(report, "phantom-gradient") and culprits(report) == {"weight_hh_l0"}


def test_a_detach_before_a_frozen_layer_in_eval_mode_is_found():
    """cuDNN has no backward in eval mode, and the audit must differentiate it all the same."""
    first, inputs = nn.Linear(6, 6), torch.randn(5, 3, 6)
    frozen = nn.LSTM(6, 8, 2, dropout=0.3).requires_grad_(False).eval()

    def loss():
        hidden = first(inputs)
        return hidden.square().mean() + loss_of(frozen, hidden.detach())  # cause

    report = gradaudit.audit(loss, first)
    assert is_marked(only_error(report, "detached")) and not report.unchecked, str(report)


@each_layer
def test_a_watch_leaves_the_dropout_as_it_was(build):
    def loop(layer):
        optimizer = adamw(layer)
        for _ in range(4):
            optimizer.zero_grad()
            loss_of(layer, torch.randn(5, 3, 6)).backward()
            optimizer.step()

    assert_honest(loop, partial(build, 6, 8))
