import pytest
import torch

import gradaudit
from gradaudit.tape.graph import Kind, Visibility
from gradaudit.tape.memory.spill import DiskFullError
from tests.fixtures.tapes import op_named, record, tape_of


@pytest.fixture
def w():
    return torch.tensor([1.0, 2.0, 3.0], requires_grad=True)


def test_values_and_gradients_are_those_of_the_users_passes(w):
    tape = tape_of(lambda w: (3 * w).square().sum(), w=w)
    tripled = op_named(tape, "mul").outputs[0]
    assert tripled.recorded.tolist() == [3, 6, 9]
    assert tripled.observed_grad.tolist() == [6, 12, 18]
    assert torch.equal(tape.weights["w"].observed_grad, w.grad) and tape.total == 126


def test_work_without_gradients_is_on_the_tape_and_outside_the_graph(w):
    def loss(w):
        with torch.no_grad():
            scale = w.exp()
        return (scale * w).sum()

    exp = op_named(tape_of(loss, w=w), "exp")
    assert exp.outputs[0].depends_on_weights and not exp.outputs[0].in_autograd_graph
    assert not exp.passes_grad and "no_grad" in exp.grad_switch.locations()[0].source


def test_only_what_the_loss_or_an_escape_needs_is_live(w):
    def loss(w):
        w.sin()
        w.cos().sum().item()
        return w.sum()

    tape = tape_of(loss, w=w)
    assert [escape.value.op.inputs[0].op for escape in tape.escapes] == [op_named(tape, "cos")]
    with pytest.raises(StopIteration):
        op_named(tape, "sin")


@pytest.mark.parametrize(
    ("forward", "visibility"),
    [
        (lambda x: 2 * x, Visibility.RECORDED),
        (lambda x: x.new_tensor((2 * x).tolist()), Visibility.PARTLY_RECORDED),
    ],
)
def test_a_function_is_observed_at_its_own_border(w, forward, visibility):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return 5 * gradient

    (call,) = tape_of(lambda w: (Double.apply(w) + w).sum(), w=w).function_calls
    assert call.visibility is visibility and call.inputs[0].op.kind is Kind.ENTER
    assert call.inputs[0].observed_grad.tolist() == [5, 5, 5] and w.grad.tolist() == [6, 6, 6]


def test_a_tape_without_room_fails_without_touching_the_pass(w, full_disk):
    recording = record(lambda w: w.exp().sum(), w=w)
    assert isinstance(recording.failure, DiskFullError)
    assert torch.equal(w.grad, w.detach().exp())


def test_release_frees_every_tensor(w):
    recording = record(lambda w: w.exp().sum(), w=w)
    value = op_named(recording.tape, "exp").outputs[0]
    recording.release()
    for handle in (value.stored, value.stored_grad):
        with pytest.raises(RuntimeError, match="released"):
            handle.load()


def test_a_node_hook_that_writes_into_a_shared_gradient_does_not_spoil_the_tape():
    w = torch.randn(8, requires_grad=True)

    def loss_fn():
        hidden = w.sin()
        hidden.grad_fn.register_prehook(lambda gradients: (gradients[0].mul_(2),))
        return (hidden + 1).exp().sum()

    (finding,) = gradaudit.audit(loss_fn, [w]).findings
    # The addition hands its gradient on as it is. Without a copy, exp would get the blame.
    assert finding.rule == "wrong-backward"
    assert finding.location.source[slice(*finding.location.columns)] != "(hidden + 1).exp()"
