"""A refused step is announced, and leaves the loop, its scaler and other watches able to go on."""

import copy
from contextlib import ExitStack, nullcontext, suppress

import pytest
import torch

import gradaudit
from gradaudit.report.report import Refusal
from gradaudit.watching.refusal_notices import RefusalNotices
from tests.fixtures.loops import adamw, mse, network, plain_steps, sgd
from tests.fixtures.training import nothing

FAULTY_STEP = 1


def guard(model, action="skip"):
    return gradaudit.guard(model, action=action, every=1, on_finding=nothing)


def loss_of(model, is_faulty):
    return mse(model) + (model[0].bias.detach().square().sum() if is_faulty else 0)


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def notices(capsys):
    return capsys.readouterr().err.splitlines()


def test_a_refusal_is_announced_before_its_step_returns(capsys):
    model, heard = network(), []
    with guard(model):
        optimizer = sgd(model)
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model, step == FAULTY_STEP).backward()
            optimizer.step()
            heard.append(notices(capsys))
    assert [len(lines) for lines in heard] == [0, 1, 0]
    assert heard[1][0].startswith("gradaudit: the guard skipped step 1: detached: ")


def test_an_honest_run_is_silent(capsys):
    model = network()
    with guard(model):
        plain_steps(model, sgd(model))
    assert not notices(capsys)


def test_what_was_left_untold_is_told_at_the_end(capsys):
    model = network()
    with guard(model):
        optimizer = sgd(model)
        for step in range(13):
            optimizer.zero_grad()
            loss_of(model, step > 0).backward()
            optimizer.step()
        assert len(notices(capsys)) == 6
    (last,) = notices(capsys)
    assert "skipped step 12, the last of 7 refusals since its last notice" in last


def tell_of(steps, seconds_per_step):
    now = 0.0
    told = RefusalNotices(lambda: now)
    for step in steps:
        now = step * seconds_per_step
        told.add(Refusal(step, "skipped", "a reason"))
        told.tell_if_due()


def test_frequent_refusals_are_summed_up(capsys):
    tell_of(range(1000), seconds_per_step=0.125)
    lines = notices(capsys)
    assert len(lines) == 5 + 1 + 4 and "the last of 240 refusals" in lines[-1]


def test_rare_refusals_are_each_told_at_once(capsys):
    tell_of(range(0, 20_000, 1000), seconds_per_step=0.125)
    assert sum("skipped step" in line for line in notices(capsys)) == 20


def test_a_reason_cannot_steer_the_terminal(capsys):
    told = RefusalNotices()
    told.add(Refusal(3, "trimmed", "the term at \x1b[2J.py:1", rank=1))
    told.tell_now()
    expected = "gradaudit: the guard trimmed step 3 for rank 1: the term at \\x1b[2J.py:1"
    assert notices(capsys) == [expected]


def with_one_loss(*optimizers):
    return [optimizers]


def in_turns(*optimizers):
    return [[optimizer] for optimizer in optimizers]


TURNS = {
    "plain": lambda model: with_one_loss(sgd(model)),
    "fused": lambda model: with_one_loss(sgd(model, fused=True)),
    "one loss": lambda model: with_one_loss(sgd(model[2]), sgd(model[0])),
    "in turns": lambda model: in_turns(sgd(model[2]), sgd(model[0])),
}


@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("catches_at", ["iteration", "step"])
@pytest.mark.parametrize("name", TURNS)
def test_a_scaler_goes_on_after_a_caught_stop(device, name, catches_at, unscales):
    """The last turn of one step is faulty. The plain run leaves that turn out by itself."""

    def catching(place):
        return suppress(*[gradaudit.InconsistentGradientError] * (place == catches_at))

    def take_turn(scaler, optimizers, loss):
        own = [p for optimizer in optimizers for p in optimizer.param_groups[0]["params"]]
        scaler.scale(loss).backward(inputs=own)
        for optimizer in optimizers if unscales else ():
            scaler.unscale_(optimizer)
        for optimizer in optimizers:
            with catching("step"):
                scaler.step(optimizer)

    def run(is_guarded):
        torch.manual_seed(0)
        turns = TURNS[name](model := network())
        scaler = torch.amp.GradScaler(device, 1024.0)
        with guard(model, "stop") if is_guarded else nullcontext() as guarded:
            for step in range(4):
                with catching("iteration"):
                    for optimizers in turns:
                        model.zero_grad()
                        is_faulty = step == FAULTY_STEP and optimizers is turns[-1]
                        loss = loss_of(model, is_faulty)
                        if is_guarded or not is_faulty:
                            take_turn(scaler, optimizers, loss)
                    if is_guarded or step != FAULTY_STEP or len(turns) > 1:
                        scaler.update()
        return model, guarded

    (model, guarded), (expected, _) = run(True), run(False)
    assert [refusal.step for refusal in guarded.report.refused] == [FAULTY_STEP]
    assert_same_weights(model, expected)


def test_a_missing_update_still_raises_torchs_own_error(device):
    model, scaler = network(), torch.amp.GradScaler(device)
    optimizer = sgd(model)
    with guard(model), pytest.raises(RuntimeError, match="has already been called"):
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(mse(model)).backward()
            scaler.step(optimizer)


def to_none(optimizer):
    optimizer.zero_grad()


def in_place(optimizer):
    optimizer.zero_grad(set_to_none=False)


def through_data(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad.data.zero_()


def subclass(model, afterwards):
    class Subclass(torch.optim.AdamW):
        def step(self, closure=None):
            super().step()
            afterwards(self)

    return Subclass(model.parameters())


def own_rule(model, afterwards):
    class OwnRule(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(0.05 * parameter.grad)
            afterwards(self)

    return OwnRule(model.parameters(), {})


@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("clear", [to_none, in_place, through_data])
@pytest.mark.parametrize("make", [subclass, own_rule])
def test_gradients_that_a_skipped_optimizer_clears_stay_cleared(make, clear):
    def run(is_guarded):
        torch.manual_seed(0)
        optimizer = make(model := network(), clear)
        with guard(model) if is_guarded else nullcontext() as guarded:
            for step in range(4):
                loss = loss_of(model, step == FAULTY_STEP)
                if is_guarded or step != FAULTY_STEP:
                    loss.backward()
                    optimizer.step()
        return model, guarded

    (model, guarded), (expected, _) = run(True), run(False)
    assert [finding.rule for finding in guarded.report.findings] == ["detached"]
    assert_same_weights(model, expected)


@pytest.mark.needs("sparse tensors")
@pytest.mark.parametrize("afterwards, is_cleared", [(in_place, True), (nothing, False)])
def test_a_sparse_gradient_is_cleared_or_put_back_too(afterwards, is_cleared):
    table = torch.nn.Embedding(10, 4, sparse=True)
    optimizer = own_rule(table, afterwards)
    with guard(table) as guarded:
        for step in range(FAULTY_STEP + 1):
            optimizer.zero_grad()
            rows = table(torch.tensor([1, 2, 1]))
            (rows.square().sum() + (step == FAULTY_STEP) * rows.detach().sum()).backward()
            optimizer.step()
    assert [refusal.step for refusal in guarded.report.refused] == [FAULTY_STEP]
    assert bool(table.weight.grad.to_dense().any()) is not is_cleared


@pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
@pytest.mark.parametrize("make", [subclass, own_rule])
def test_gradients_that_a_skipped_optimizer_leaves_are_put_back(make):
    optimizer = make(model := network(), nothing)
    with guard(model) as guarded:
        loss_of(model, is_faulty=True).backward()
        before = [copy.deepcopy(parameter.grad) for parameter in model.parameters()]
        optimizer.step()
    assert guarded.report.refused and all(gradient.any() for gradient in before)
    torch.testing.assert_close([p.grad for p in model.parameters()], before, rtol=0, atol=0)


@pytest.mark.parametrize("order", [("watch", "guard"), ("guard", "watch")])
@pytest.mark.parametrize("make", [adamw, lambda model: subclass(model, nothing)])
def test_a_watch_beside_a_skipping_guard_finds_only_the_fault(make, order):
    optimizer = make(model := network())
    runs = {"watch": gradaudit.watch(model, every=1, on_finding=nothing), "guard": guard(model)}
    with ExitStack() as stack:
        for name in order:
            stack.enter_context(runs[name])
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model, step == FAULTY_STEP).backward()
            optimizer.step()
    for run in runs.values():
        assert [finding.rule for finding in run.report.findings] == ["detached"], str(run.report)
        assert not run.report.unchecked
