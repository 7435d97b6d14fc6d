"""What a guard does with a step, whatever the loop and the optimizer."""

import copy
import threading
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import gradaudit
from gradaudit.live.audit import Auditor
from gradaudit.watching.tripwires.tripwires import Tripwires
from tests.fixtures import disguised_zero_loss as disguised
from tests.fixtures import late_terms as late
from tests.fixtures.devices import run_device
from tests.fixtures.late_terms import assert_same_weights, train
from tests.fixtures.loops import mse, network, plain_steps
from tests.fixtures.training import life_term, nothing, seeded_toy, task_loss
from tests.support import assert_clean, only_error

ACTIONS = ["stop", "skip", "drop"]


def guard(model, optimizer=None, action="skip", **options):
    return gradaudit.guard(model, optimizer, action, on_finding=nothing, **options)


def refused(report):
    return [(refusal.step, refusal.outcome) for refusal in report.refused]


def with_penalties(model, step):
    faint = 1e-12 * model.head.weight.square().sum()
    warmed_up = max(step - 20, 0) / 10 * model.hidden.weight.square().mean()
    unused = 0 * sum(parameter.sum() for parameter in model.parameters())
    return task_loss(model) + 0.01 * model.table.weight.abs().mean() + faint + warmed_up + unused


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("loss", [late.without_term, with_penalties])
def test_an_honest_run_is_bit_identical(loss, action):
    trained = train(loss, 30, action)
    assert_same_weights(trained.model, train(loss, 30).model)
    assert trained.report.verdict == "consistent" and not trained.report.refused


@pytest.mark.parametrize("action", ACTIONS)
def test_an_honest_term_that_wakes_is_applied(action):
    def hinge(model, step):
        return task_loss(model) + (model.head.bias - (9 if step < 15 else 0)).relu().sum()

    trained = train(hinge, 25, action)
    assert_clean(trained.report)
    assert_same_weights(trained.model, train(hinge, 25).model)
    assert not trained.report.refused


def test_stop_raises_every_time_and_leaves_no_gradient_to_apply():
    trained = train(late.joining(0), 25, "stop", goes_on=True)
    assert trained.raised_at == list(range(25)) and not trained.moved_at
    assert all(parameter.grad is None for parameter in trained.model.parameters())
    assert only_error(trained.report, "phantom-gradient").count == 25


def test_the_error_carries_the_report():
    model = seeded_toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with (
        pytest.raises(gradaudit.InconsistentGradientError, match="step 0 stopped") as raised,
        gradaudit.guard(model, optimizer),
    ):
        (task_loss(model) + life_term(model)).backward()
        optimizer.step()
    assert refused(raised.value.report) == [(0, "stopped")]


@pytest.mark.parametrize("action", ["skip", "drop"])
def test_twenty_steps_held_back_in_a_row_raise(action):
    def detached_in_the_model(model, step):
        return model(torch.arange(8)).square().mean() * model.head.bias.detach().sum()

    trained = train(detached_in_the_model, 30, action)
    assert trained.raised_at == [19] and not trained.moved_at
    assert refused(trained.report) == [*((step, "skipped") for step in range(19)), (19, "stopped")]


@pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
def test_drop_never_cuts_the_main_term():
    def loss(model, step):
        task = model(torch.arange(8)).square().mean() * model.head.bias.detach().sum()
        return task + model.table.weight.square().mean()

    assert not train(loss, 3, "drop").moved_at


@pytest.mark.parametrize("term", disguised.TERMS)
def test_drop_sees_through_every_disguise(term):
    trained = train(late.joining(0, lambda model: term(late.board(model))), 4, "drop")
    assert_same_weights(trained.model, train(late.without_term, 4).model)


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
def test_a_term_of_zero_from_a_copy_that_looks_like_a_rollout(action):
    def loss(model, step):
        copied = model.head.weight.detach() * torch.ones(model.head.weight.shape)
        return task_loss(model) + (model.head.weight - copied).sum()

    trained = train(loss, 4, action)
    assert trained.moved_at == ([2, 3] if action == "drop" else [])
    assert [refusal.step for refusal in trained.report.refused][:2] == [0, 1]


@pytest.mark.parametrize("action", ACTIONS)
def test_a_critic_and_stored_returns_are_no_faulty_terms(action):
    def run(guarded):
        torch.manual_seed(0)
        maker, critic = nn.Linear(8, 8), network()
        optimizers = [torch.optim.Adam(part.parameters()) for part in (critic, maker)]
        with guard([maker, critic], optimizers, action) if guarded else nullcontext() as run:
            with torch.no_grad():
                returns = critic(states := torch.randn(8, 8)) + 1
            for _ in range(4):
                critic.zero_grad()
                loss = (
                    critic(states).tanh().square().mean() + (critic(states) - returns).abs().mean()
                )
                made = maker(torch.randn(8, 8))
                (loss + critic(made.detach()).mean()).backward()
                optimizers[0].step()
                maker.zero_grad()
                (-critic(made).mean()).backward()
                optimizers[1].step()
        return nn.ModuleList([maker, critic]), run and run.report

    models, report = run(guarded=True)
    assert report.verdict == "consistent" and not report.refused, str(report)
    assert_same_weights(models, run(guarded=False)[0])


def test_drop_keeps_the_other_terms():
    def loss(model, step, with_term=True):
        hidden = model.hidden(model.table(torch.randint(24, (4,))))
        terms = [task_loss(model), hidden.square().mean()]
        terms[1:1] = [disguised.constant_coefficient(hidden)] if with_term and step >= 12 else []
        return torch.stack(terms).sum() / 2

    expected = train(lambda model, step: loss(model, step, with_term=False), 20)
    assert_same_weights(train(loss, 20, "drop").model, expected.model)


@pytest.mark.parametrize("begin", [0, 12])
def test_drop_cuts_a_term_with_a_backward_of_its_own(begin):
    def loss(model, step):
        if step >= begin:
            life_term(model).backward()
        return task_loss(model)

    expected = train(late.without_term, 18)
    assert_same_weights(train(loss, 18, "drop").model, expected.model)


def test_drop_leaves_a_backward_that_only_measures_its_gradient():
    def loss(model, step):
        if step == 12:
            model(torch.arange(8)).softmax(-1).amax(-1).sum().backward()
            assert model.head.bias.grad.any()
            model.zero_grad()
        return task_loss(model)

    assert not train(loss, 15, "drop").report.refused


@pytest.mark.parametrize("action", ACTIONS)
def test_a_graph_that_has_failed_an_audit_is_not_let_through_on_an_earlier_one(action):
    def loss(model, step):
        if step % 10:
            return task_loss(model)
        scaled = model.head.weight * 1.0
        scaled.register_hook(lambda gradient: gradient * (2 if step >= 20 else 1))
        return task_loss(model) + scaled.square().mean()

    trained = train(loss, 35, action, every=20, goes_on=True)
    assert [refusal.step for refusal in trained.report.refused if refusal.step > 1] == [20, 30]


def test_drop_with_accumulation_and_a_scaler():
    def run(with_term):
        model, scaler = seeded_toy(), torch.amp.GradScaler(run_device(), init_scale=2.0**24)
        optimizer = torch.optim.AdamW(model.parameters())
        with guard(model, optimizer, "drop") as guarded:
            for step in range(24):
                for _ in range(4):
                    term = late.gate(16, step) * life_term(model) if with_term else 0
                    with torch.autocast(run_device(), torch.float16):
                        task = task_loss(model)
                    scaler.scale((task + term) / 4).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return model, guarded.report

    (model, report), (expected, honest) = run(with_term=True), run(with_term=False)
    assert_same_weights(model, expected)
    assert refused(report) == [(step, "trimmed") for step in range(16, 20)]
    assert honest.verdict == "consistent" and not honest.refused, str(honest)


class SignMomentum(torch.optim.Optimizer):
    """It fails on a gradient of None, and moves weights without any."""

    def __init__(self, parameters):
        super().__init__(parameters, {"count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                momentum.lerp_(parameter.grad, 0.1)
                parameter.mul_(0.999).sub_(momentum.sign(), alpha=0.01 / group["count"])


class CountingAdam(torch.optim.Adam):
    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 0.99
        return super().step(closure)


def with_batch_norm():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), network())


@pytest.mark.parametrize("spoiled", [0, 13])
@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
        SignMomentum,
        CountingAdam,
    ],
)
def test_a_nan_batch_is_as_if_it_had_never_come(make, spoiled):
    batches = list(torch.randn(18, 6, 8))
    model = with_batch_norm()
    expected = copy.deepcopy(model)

    def run(model, optimizer, batches):
        for batch in batches:
            model(batch).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()

    run(expected, make(expected.parameters()), batches)
    batches.insert(spoiled, torch.full((6, 8), torch.nan))
    with guard(model, optimizer := make(model.parameters())) as guarded:
        run(model, optimizer, batches)
    assert_same_weights(model, expected)
    assert refused(guarded.report) == [(spoiled, "skipped")]
    assert only_error(guarded.report, "non-finite").step == spoiled


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.LBFGS, CountingAdam])
@pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
def test_a_step_with_a_closure(make):
    model = seeded_toy(dropout=0.0)
    expected, optimizer = copy.deepcopy(model), make(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := task_loss(model) + life_term(model)).backward()
        return loss

    with guard(model, optimizer) as guarded:
        assert optimizer.step(closure) > 0
    assert_same_weights(model, expected)
    assert refused(guarded.report) == [(0, "skipped")] and model.head.bias.grad.any()


def test_a_subclass_that_edits_gradients_on_its_way_to_the_step():
    class Editing(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].grad.neg_()
            super().step()

    model = network()
    expected, optimizer = copy.deepcopy(model), Editing(model.parameters(), lr=0.1)
    with pytest.raises(gradaudit.InconsistentGradientError), guard(model, optimizer) as guarded:
        plain_steps(model, optimizer, 30)
    assert_same_weights(model, expected)
    assert len(guarded.report.refused) == 20


def test_two_optimizers_on_one_backward_decide_alike():
    model = seeded_toy()
    matrices, others = ([p for p in model.parameters() if (p.dim() > 1) == k] for k in (1, 0))
    optimizers = [torch.optim.AdamW(matrices), torch.optim.SGD(others, lr=0.1)]
    with guard(model, optimizers) as guarded:
        for step in range(15):
            before = copy.deepcopy(model)
            model.zero_grad()
            late.joining(12)(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
            if step >= 12:
                assert_same_weights(model, before)
    assert refused(guarded.report) == [(step, "skipped") for step in (12, 13, 14)]


@pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
def test_updates_by_hand_find_zeros():
    model = seeded_toy()
    expected = copy.deepcopy(model)
    with guard(model) as guarded:
        (task_loss(model) + life_term(model)).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    assert_same_weights(model, expected)
    assert refused(guarded.report) == [(0, "skipped")]


def test_a_fault_of_the_loop_is_held_back_too():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(gradaudit.InconsistentGradientError), guard(model, optimizer, "stop") as run:
        for _ in range(3):
            before = copy.deepcopy(model)
            mse(model).backward()
            optimizer.step()
    assert_same_weights(model, before)
    assert refused(run.report) == [(1, "stopped")]


def test_stop_also_stops_for_an_error_in_a_gradient_that_was_cleared():
    model = seeded_toy()
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), copy.deepcopy(model)
    with pytest.raises(gradaudit.InconsistentGradientError), guard(model, optimizer, "stop") as run:
        (task_loss(model) + life_term(model)).backward()
        optimizer.zero_grad()
        task_loss(model).backward()
        optimizer.step()
    assert refused(run.report) == [(0, "stopped")]
    assert_same_weights(model, before)


def test_a_skipped_step_leaves_weights_that_the_optimizer_has_displaced_to_that_optimizer():
    """SAM climbs, calls its closure, and climbs down. To undo that would strand the weights."""

    class Climbing(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure):
            parameters = self.param_groups[0]["params"]
            start = [parameter.clone() for parameter in parameters]
            torch._foreach_add_(parameters, 0.25)
            torch.enable_grad()(closure)()
            for parameter, old in zip(parameters, start, strict=True):
                parameter.copy_(old - 0.1 * parameter.grad)

    model = seeded_toy()
    optimizer, before = Climbing(model.parameters(), {}), copy.deepcopy(model)
    with pytest.warns(gradaudit.GradientWarning, match="no step"), guard(model, optimizer) as run:
        optimizer.step(lambda: (task_loss(model) + life_term(model)).backward())
    assert refused(run.report) == [(0, "skipped")]
    assert_same_weights(model, before)


class TestItFailsClosed:
    @pytest.mark.parametrize("action", ACTIONS)
    @pytest.mark.parametrize("broken", [(Auditor, "audit_backward"), (Tripwires, "inspect")])
    def test_when_its_own_work_fails(self, broken, action, monkeypatch):
        monkeypatch.setattr(*broken, lambda *_: 1 / 0)
        trained = train(late.without_term, 25, action)
        assert not trained.moved_at and trained.raised_at == [19]
        assert "ZeroDivisionError" in trained.report.refused[0].reason
        assert trained.report.verdict == "inconclusive"

    @pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
    def test_when_the_tape_does_not_fit(self, full_disk):
        trained = train(late.without_term, 3, "drop")
        assert not trained.moved_at and len(trained.report.refused) == 3
        assert "max_memory" in trained.report.unchecked[0]

    @pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
    def test_on_gradients_from_elsewhere(self):
        model = network()
        expected, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
        with guard(model, optimizer) as guarded:
            gradients = torch.autograd.grad(mse(model), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
        assert_same_weights(model, expected)
        assert "no backward" in guarded.report.refused[0].reason

    def test_on_steps_inside_backward(self):
        model = network()
        expected, optimizer = copy.deepcopy(model), torch.optim.SGD([model[0].bias], lr=0.1)
        model[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        with pytest.raises(gradaudit.UsageError, match="inside backward"), guard(model, optimizer):
            mse(model).backward()
        assert_same_weights(model, expected)

    @pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
    def test_on_a_step_in_another_thread(self):
        model, heard = network(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step():
            with pytest.raises(gradaudit.UsageError, match="another thread") as raised:
                optimizer.step()
            heard.append(raised)

        with guard(model, optimizer):
            thread = threading.Thread(target=step)
            thread.start()
            thread.join()
        assert heard


@pytest.mark.parametrize("action", ["halt", None, True])
def test_an_unknown_action(action):
    with pytest.raises(gradaudit.UsageError, match="unknown action"):
        gradaudit.guard(network(), action=action)


def test_refused_steps_are_saved_and_shown(tmp_path):
    report = train(late.joining(3), 6, "drop", every=1, path=tmp_path / "out.json").report
    assert gradaudit.Report.load(tmp_path / "out.json").refused == report.refused
    assert "steps 3 to 5 trimmed: phantom-gradient in the term at" in str(report)
    assert "<td>steps 3 to 5</td><td>trimmed</td>" in report.to_html()
