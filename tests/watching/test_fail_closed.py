"""Whatever fails inside a watch, the training goes on unchanged and the verdict is not green."""

import pytest
import torch

from tests.fixtures.injection import Interrupt, OutOfMemoryInOurCall
from tests.fixtures.torch_state import global_state
from tests.fixtures.training import life_term, seeded_toy, task_loss, train, watched
from tests.support import assert_clean, errors

STEPS = 3


def term_on_one_step(model):
    return {"extra": lambda step: life_term(model) if step == 1 else 0}


def edit_on_one_step(model):
    return {"after_backward": lambda step: step == 1 and model.head.bias.grad.neg_()}


def honest(model):
    return {"after_backward": lambda _: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)}


@pytest.mark.slow
@pytest.mark.parametrize("loop", [term_on_one_step, edit_on_one_step, honest])
def test_out_of_memory_never_stops_the_training(loop):
    def run(injection=None):
        model = seeded_toy()
        optimizer = torch.optim.AdamW(model.parameters())
        with watched(model, optimizer, injection is not None) as watch:
            if injection is None:
                train(model, optimizer, STEPS, **loop(model))
            else:
                with injection.active():
                    train(model, optimizer, STEPS, **loop(model))
        return model.state_dict(), watch and watch.report

    expected, _ = run()
    admitted = 0
    for injection in OutOfMemoryInOurCall.spread_over(run, 70):
        weights, report = run(injection)
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
        admitted += any("out of memory" in item for item in report.unchecked)
        if loop is honest:
            assert not errors(report), f"at moment {injection.at}: {report}"
        else:
            assert report.verdict != "consistent", f"at moment {injection.at}"
    # The others fall between backward and step, in a recording that nothing would have used.
    assert admitted >= 40


class InterruptInStepAudit(Interrupt):
    only_in = ("audit.py", "forward.py", "random_state.py", "compiled_audit.py")


def test_an_interrupt_during_a_steps_audit_leaves_torch_as_it_was():
    def run(injection):
        model = seeded_toy()
        with watched(model, torch.optim.SGD(model.parameters(), lr=0.1)):
            loss = task_loss(model) + life_term(model)
            random_state = torch.get_rng_state()
            try:
                with injection.active():
                    loss.backward()
            finally:
                assert torch.equal(torch.get_rng_state(), random_state)

    injections = InterruptInStepAudit.spread_over(run, 30)
    before = global_state()
    for injection in injections:
        with pytest.raises(KeyboardInterrupt):
            run(injection)
        assert global_state() == before, f"at moment {injection.at}"


def test_terms_beyond_the_ledgers_room_are_entered_as_one():
    model = seeded_toy()
    source = " + ".join(f"bias[{n % 32}].square()" for n in range(40))
    optimizer = torch.optim.SGD([model.head.bias], lr=0.1)
    with watched(model, optimizer) as run:
        loss = eval(source, {"bias": 1 + model.head.bias})  # forty expressions, so forty terms
        loss.backward()
        optimizer.step()
    assert_clean(run.report)
    assert len(run.report.ledger) == 33
    assert sum(entry.values[0] for entry in run.report.ledger) == pytest.approx(loss.item())
