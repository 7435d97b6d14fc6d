"""What trips a wire, and the honest loops that look like it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradaudit.watching.scheduler import BUDGETS, Reason
from tests.fixtures import disguised_zero_loss as disguised
from tests.fixtures import late_terms as late
from tests.fixtures.late_terms import train
from tests.fixtures.training import life_term, task_loss
from tests.support import assert_clean, errors, only_error


@pytest.fixture(autouse=True)
def _no_random_audits(monkeypatch):
    monkeypatch.setattr("gradaudit.watching.scheduler.AUDIT_TIME_SHARE", 1e-12)


def erased(tensor):
    return (2.0**30 + tensor) - 2.0**30


def test_a_term_made_only_of_known_operations():
    def loss(model, step):
        offsets = [0.0, 2.0**30] if step >= 12 else [0.0]
        return task_loss(model) + sum(((c + model.head.bias) - c).exp().sum() for c in offsets)

    assert only_error(train(loss, 15, "watch").report, "phantom-gradient").step == 12


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_term_that_joins_inside_a_checkpoint(reentrant):
    def loss(model, step):
        def block(hidden):
            hidden = model.hidden(hidden)
            return hidden + erased(model.hidden.bias) if step >= 12 else hidden

        hidden = checkpoint(block, model.table(torch.arange(8)), use_reentrant=reentrant)
        return model.head(model.norm(hidden)).square().mean()

    trained = train(loss, 15, "skip")
    assert only_error(trained.report, "phantom-gradient").step == 12
    assert trained.moved_at == list(range(12))


def test_a_path_that_is_detached_later():
    def loss(model, step):
        weight = model.head.weight.detach() if step >= 12 else model.head.weight
        return task_loss(model) + weight.square().mean()

    assert only_error(train(loss, 15, "watch").report, "detached").step == 12


def test_a_gated_surrogate_is_not_taken_for_a_warm_up():
    def loss(model, step):
        bias = model.head.bias
        return task_loss(model) + late.gate(12, step) * (1 + bias - bias.detach()).sum()

    trained = train(loss, 14, "skip")
    assert only_error(trained.report, "detached").step == 12
    assert trained.moved_at == list(range(12))


def test_a_term_too_small_to_see_that_grows():
    def loss(model, step):
        bias = model.head.bias
        slope = 1.0 if step >= 12 else 0.0
        return task_loss(model) + 1e-12 * bias.square().sum() + slope * (bias - bias.detach()).sum()

    assert only_error(train(loss, 15, "watch").report, "detached").step == 12


def test_a_gate_that_opens_for_one_step_is_unchecked():
    report = train(lambda m, step: task_loss(m) + (step == 12) * life_term(m), 20, "watch").report
    (item,) = report.unchecked
    assert "now sends gradient" in item and item.endswith("(first at step 12)")


def test_a_term_on_every_hundredth_step_is_met_on_its_first_visit():
    def loss(model, step):
        return task_loss(model) + (life_term(model) if step % 100 == 12 else 0)

    report = train(loss, 215, "watch").report
    assert only_error(report, "phantom-gradient").step == 12 and not report.unchecked


def test_an_attack_that_no_step_uses_needs_no_audit():
    def loss(model, step):
        if step == 12:
            model(torch.arange(8)).softmax(-1).amax(-1).sum().backward()
            model.zero_grad()
        return task_loss(model)

    assert not train(loss, 16, "watch").report.unchecked


def test_trips_beyond_the_budget_are_unchecked(monkeypatch):
    for reason in (Reason.TRIPWIRE, Reason.NEW_HEAD):
        monkeypatch.setitem(BUDGETS, reason, BUDGETS[reason]._replace(requests=0))
    report = train(late.joining(12), 20, "watch").report
    assert report.verdict == "inconclusive" and report.coverage.checks["audit"] == 2


def test_recording_does_not_make_a_graph_look_new():
    def loss(model, step):
        scores = model(torch.randint(24, (6, 2))).transpose(0, 1).reshape(2, 6, 4, 8).flatten(2)
        targets = torch.randint(1, 32, (2, 3))
        return F.ctc_loss(scores.transpose(0, 1).log_softmax(-1), targets, [6, 6], [3, 3])

    report = train(loss, 6, "stop").report
    assert_clean(report)
    assert not report.refused and report.coverage.checks["audit"] == 2


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.usefixtures("repeatable")
def test_a_last_batch_of_one(is_compiled):
    def build():
        torch.compiler.reset()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        return torch.compile(layer, backend="aot_eager") if is_compiled else layer

    def loss(model, step):
        return model(torch.randn(1 if step == 12 else 3, 5, 8)).square().mean()

    trained = train(loss, 13, "stop", build)
    assert trained.report.verdict == "consistent" and not trained.report.refused, str(
        trained.report
    )
    late.assert_same_weights(trained.model, train(loss, 13, None, build).model)


class TestDormantPhantoms:
    def test_in_a_term_it_is_a_warning_until_it_wakes(self):
        report = train(late.gated(100), 3, "watch").report
        assert report.verdict == "consistent"
        assert {(f.rule, f.severity) for f in report.findings} == {("phantom-gradient", "warning")}
        assert report.findings[0].regions == {"hidden.weight": [((0, 4), (0, 4))]}

    @pytest.mark.parametrize("term", [disguised.plain, disguised.through_exp, erased])
    def test_inside_a_layer_it_is_an_error_at_once(self, term):
        def loss(model, step):
            hidden = model.table(torch.arange(8))[:, :8] + 0.0 * term(late.board(model))
            return task_loss(model) * hidden.square().mean()

        assert errors(train(loss, 1, "watch").report)[0].rule == "phantom-gradient"

    @pytest.mark.parametrize(
        "branch",
        [
            lambda hidden: (hidden - 100).relu(),
            lambda hidden: (hidden + 100).sigmoid(),
            lambda hidden: torch.log(1 + torch.exp(hidden - 40)),
            lambda hidden: torch.exp(torch.full_like(hidden, -torch.inf) - hidden),
            lambda hidden: (hidden + torch.finfo(hidden.dtype).min).exp(),
            lambda hidden: hidden / hidden,
            lambda hidden: (hidden * 1e-3).round(),
            lambda hidden: 1 + 1e-3 * hidden.bfloat16(),
        ],
    )
    def test_an_honest_constant_behind_a_closed_gate(self, branch):
        def loss(layer, step):
            hidden = layer(torch.randn(4, 8))
            return (hidden + 0.0 * branch(hidden)).square().mean()

        assert_clean(train(loss, 1, "watch", lambda: nn.Linear(8, 8)).report)
