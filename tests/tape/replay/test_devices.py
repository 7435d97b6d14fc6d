"""What an accelerator needs, as far as a CPU can show it."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import gradaudit
from gradaudit.tape.graph import Kind, Op, Value
from gradaudit.tape.operators import traits_of
from gradaudit.tape.origin import Origin
from gradaudit.tape.record import listeners
from gradaudit.tape.replay.jitter import rounding_of

aten = torch.ops.aten


@pytest.mark.parametrize(("conv", "rnn"), [("tf32", "ieee"), ("ieee", "tf32"), ("none", "none")])
def test_each_operator_reads_its_own_tf32_flag(conv, rnn, request):
    for settings, flag in ((torch.backends.cudnn.conv, conv), (torch.backends.cudnn.rnn, rnn)):
        request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
        settings.fp32_precision = flag
    output = replace(Value.like(torch.zeros(1)), device=torch.device("cuda"))
    for func, flag in ((aten.convolution.default, conv), (aten._cudnn_rnn.default, rnn)):
        op = Op(Kind.COMPUTE, func, [], [output], Origin(()))
        assert rounding_of(op) == (2.0**-10 if flag == "tf32" else 2.0**-23)


LOOKUPS = {
    "embedding": lambda table, index: F.embedding(index, table),
    "index": lambda table, index: table[index],
    "index_select": lambda table, index: table.index_select(0, index),
    "gather": lambda table, index: table.gather(0, index[:, None]),
    "nll_loss_forward": lambda table, index: F.nll_loss(table[:2], index),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_moved_weights_hand_no_kernel_an_index_out_of_range(name, monkeypatch):
    table, position = torch.randn(4, 4, requires_grad=True), torch.full((2,), 3.9999)
    position.requires_grad_()
    reached, refused = [], []

    def call(func, *args, original=listeners.call_interruptibly, **kwargs):
        try:
            return original(func, *args, **kwargs)
        except (IndexError, RuntimeError):
            reached.append(traits_of(func).name)
            raise

    def loss_fn():
        index = position.long()
        refused.append(max(index.tolist()) > 3)
        return LOOKUPS[name](table, index).sum() + position.sum() + 0 * position.sum().item()

    monkeypatch.setattr(listeners, "call_interruptibly", call)
    gradaudit.audit(loss_fn, [table, position])
    assert any(refused) and not reached
