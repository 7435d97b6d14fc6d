"""What is decided for one backward stays on its view, and never changes the recorded tape."""

import pytest
import torch

from gradaudit.live.listeners import TensorListener
from gradaudit.live.recording import LiveRecording
from gradaudit.tape.memory.budget import MemoryBudget


def state_of(tape):
    values = [value for op in tape.ops for value in op.inputs + op.outputs]
    return dict(tape.weights), [
        (id(v), v.name, v.depends_on_weights, v.stored_grad) for v in values
    ]


@pytest.fixture
def recorded():
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    names = {id(a): "a", id(b): "b"}
    recording = LiveRecording(lambda t: names.get(id(t)), MemoryBudget(None), TensorListener())
    recording.start()
    try:
        loss = a.exp().sum() + b.sin().sum()
    finally:
        recording.stop()
    yield recording, loss, a
    recording.release()


def operators_on_weights(tape):
    return {op.traits.name for op in tape.live if op.inputs and op.inputs[0].depends_on_weights}


def test_a_backward_for_some_inputs_takes_the_other_weights_for_constants(recorded):
    recording, loss, a = recorded
    recording.end_for([loss], [None], [a])
    assert set(recording.view.tape.weights) == {"a"}
    assert {"exp", "sin"} & operators_on_weights(recording.view.tape) == {"exp"}
    recording.end_for([loss], [None], None)
    assert {"exp", "sin"} <= operators_on_weights(recording.view.tape)


def test_gradients_and_cut_terms_stay_off_the_recorded_tape(recorded):
    recording, loss, _ = recorded
    recording.end_for([loss], [None], None)
    before = state_of(recording.tape)
    (total,) = recording.view.tape.seeds
    recording.leave_out([total.op.inputs[1]], nodes=())
    with recording.backward():
        loss.backward()
    assert "sin" not in operators_on_weights(recording.view.tape)
    assert recording.view.tape.weights["a"].stored_grad is not None
    assert state_of(recording.tape) == before
