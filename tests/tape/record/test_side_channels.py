"""A tensor that passes between reentrant checkpoints is blamed on the line that makes it."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradaudit
from tests.support import assert_clean, errors, is_marked, only_error

# torch says so of a checkpoint inside another, whose forward runs without gradients.
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.save_for_backward(tensor)
        return tensor.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        result = torch.empty_like(tensor)
        result[:3], result[3:] = 2 * tensor[:3], 2 * tensor[3:]
        return result.view(-1, 4)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Blocks(nn.Module):
    def __init__(self, reentrant=True):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.first, self.second = (nn.Linear(4, 4) for _ in range(3))
        self.reentrant, self.inputs, self.kept = reentrant, torch.randn(6, 4), None

    def run(self, block, *tensors):
        return checkpoint(block, *tensors, use_reentrant=self.reentrant)

    def keeps(self, hidden):
        self.kept = self.first(hidden).tanh()  # cause
        return hidden + self.kept

    def reads(self, hidden):
        return hidden + self.second(self.kept)


def side_by_side(model, hidden):
    return model.run(model.reads, model.run(model.keeps, hidden))


def inside_another_checkpoint(model, hidden):
    return model.run(lambda inner: side_by_side(model, inner), hidden)


def inside_two_others(model, hidden):
    return model.run(lambda inner: inside_another_checkpoint(model, inner), hidden)


def inside_and_outside_another(model, hidden):
    return inside_another_checkpoint(model, hidden) * model.kept


def from_a_function(model, hidden):
    def keeps(hidden):
        model.kept = Sine.apply(model.first(hidden))  # cause
        return hidden + model.kept

    return model.run(model.reads, model.run(keeps, hidden))


def through_a_buffer(model, hidden):
    model.kept = torch.zeros(6, 4)

    def keeps(hidden):
        result = model.first(hidden)
        model.kept[:3] = result[:3]  # cause
        return result.tanh()

    return model.run(lambda h: h + model.second(model.kept.clone()), model.run(keeps, hidden))


def filled_on_first_use(model, hidden):
    model.kept = None

    def keeps(hidden):
        if model.kept is None:
            model.kept = model.first(hidden).tanh()  # cause
        return hidden + model.kept

    return model.run(model.reads, model.run(keeps, hidden))


def replaced_by_each_block(model, hidden):
    model.kept = 1

    def block(hidden, layer):
        result = layer(hidden * model.kept).tanh()
        model.kept = hidden + 1  # cause
        return result

    return model.run(block, model.run(block, hidden, model.first), model.second)


def audited(forward, model):
    return gradaudit.audit(lambda: forward(model, model.stem(model.inputs)).square().mean(), model)


SHARED = [
    side_by_side,
    inside_another_checkpoint,
    inside_two_others,
    inside_and_outside_another,
    from_a_function,
    through_a_buffer,
]


@pytest.mark.parametrize("forward", SHARED)
def test_a_shared_tensor_is_detached_at_its_own_line(forward):
    report = audited(forward, Blocks())
    assert is_marked(only_error(report, "detached")) and not report.unchecked, str(report)


@pytest.mark.parametrize("forward", [filled_on_first_use, replaced_by_each_block])
def test_a_channel_that_backward_finds_changed_is_blamed_for_that_too(forward):
    found = errors(audited(forward, Blocks()))
    assert {finding.rule for finding in found} == {"detached", "wrong-backward"}
    assert all(map(is_marked, found))


@pytest.mark.parametrize("forward", [side_by_side, inside_another_checkpoint, from_a_function])
def test_other_checkpoints_keep_the_graph(forward):
    assert_clean(audited(forward, Blocks(reentrant=False)))


def test_what_inner_functions_return_is_no_side_channel():
    def outer(hidden):
        first, second = model.run(lambda h: (h.sin().view(6, 4), model.first(h)), hidden)
        doubled = Doubled.apply(second)
        return model.run(lambda a, b: model.second(a) * b, Sine.apply(first), doubled.T.T)

    model = Blocks()
    assert_clean(audited(lambda model, hidden: model.run(outer, hidden), model))


def test_a_block_that_draws_anew_is_blamed_itself():
    def forward(model, hidden):
        def reads(hidden):
            return nn.functional.dropout(model.reads(hidden))

        kept = model.run(model.keeps, hidden)
        return checkpoint(reads, kept, use_reentrant=True, preserve_rng_state=False)

    found = errors(audited(forward, Blocks()))
    (redrawn,) = (finding for finding in found if finding.rule == "wrong-backward")
    assert "preserve_rng_state" in redrawn.location.source
