"""The monitor, called directly as the hooks would call it. Nothing in torch is patched for it."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from gradaudit.live.backward_hook import BackwardCall
from gradaudit.live.inventory import Inventory
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.unchecked import UncheckedKind
from gradaudit.watching.monitor import Monitor
from gradaudit.watching.observers.observers import Observers, Update
from gradaudit.watching.peers import Peers
from gradaudit.watching.rules.frozen_moved import FrozenMoved
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.step_record import Outcome
from gradaudit.watching.verdict import Decision


class Loop:
    def __init__(self, action, every):
        self.model = nn.Linear(3, 2)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        inventory = Inventory(self.model, self.optimizer)
        self.monitor = Monitor(inventory, RunLog(Acceptance(None, None)), every, action=action)

    def backward(self, change=lambda loss: loss):
        self.optimizer.zero_grad()
        loss = change(self.model(torch.ones(4, 3)).square().mean())
        self.monitor.backward(BackwardCall([loss], [None], None, False), loss.backward)

    def step(self, change=lambda loss: loss, between=lambda: None):
        self.backward(change)
        between()
        monitor, watched = self.monitor, self.monitor.optimizers.find(self.optimizer)
        decision = monitor.before_step(watched, Update(watched, is_stock=True))
        if decision.kind == "apply":
            self.optimizer.step()
        monitor.after_step(watched, Outcome.APPLIED)
        monitor.follow_plan()
        return decision


@contextmanager
def running(action=None, every=1, peers=None):
    loop = Loop(action, every)
    loop.monitor.peers = peers or loop.monitor.peers
    try:
        loop.monitor.begin()
        yield loop
    finally:
        loop.monitor.finish()


def not_a_number(loss):
    return loss * float("nan")


def test_honest_steps_are_applied_counted_and_audited_as_planned():
    with running("stop", every=2) as loop:
        kinds = [loop.step().kind for _ in range(5)]
    report = loop.monitor.report()
    assert kinds == ["apply"] * 5 and report.verdict == "consistent"
    assert (report.coverage.steps, report.coverage.checks["audit"]) == (5, 3)


@pytest.mark.parametrize(("action", "kind"), [(None, "apply"), ("skip", "skip"), ("stop", "stop")])
def test_an_audits_error_is_held_against_its_step(action, kind):
    with running(action) as loop:
        assert loop.step(lambda loss: loss * loss.detach()).kind == kind
    assert [finding.rule for finding in loop.monitor.report().findings] == ["detached"]


def test_each_step_has_its_own_verdict():
    with running("skip") as loop:
        edit = {"between": lambda: loop.model.bias.grad.neg_()}
        kinds = [loop.step(**(edit if step in (1, 3) else {})).kind for step in range(5)]
    assert kinds == ["apply", "skip", "apply", "skip", "apply"]
    assert [refusal.step for refusal in loop.monitor.report().refused] == [1, 3]


def test_the_step_after_a_refusal_is_audited():
    with running("skip", every=100) as loop:
        loop.step()
        assert not loop.monitor.plan.audit
        assert loop.step(not_a_number).kind == "skip"
        assert loop.monitor.plan.audit


@pytest.mark.parametrize("moment", ["before_backward", "after_backward", "before_step"])
def test_a_failure_of_ours_costs_a_guard_that_step_alone(moment, monkeypatch):
    with running("skip") as loop:
        loop.step()
        with monkeypatch.context() as patch:
            patch.setattr(Observers, moment, lambda *_: 1 / 0)
            decision = loop.step()
        assert decision.kind == "skip" and "ZeroDivisionError" in decision.reason
        assert loop.step().kind == "apply"
    report = loop.monitor.report()
    assert report.unchecked[0].kind is UncheckedKind.FAILURE
    assert {item.step for item in report.unchecked} == {1}
    assert not report.findings


def test_a_rule_that_fails_does_not_silence_the_others(monkeypatch):
    monkeypatch.setattr(FrozenMoved, "after_step", lambda *_: 1 / 0)
    with running() as loop:
        loop.step(not_a_number)
    report = loop.monitor.report()
    assert [finding.rule for finding in report.findings] == ["non-finite"]
    assert report.unchecked[0].startswith(FrozenMoved.covers)


def test_an_exception_in_the_users_backward_reaches_the_user_and_the_run_goes_on():
    def raising(loss):
        loss.register_hook(lambda _: 1 / 0)
        return loss

    with running("stop") as loop:
        with pytest.raises(ZeroDivisionError):
            loop.backward(raising)
        assert loop.step().kind == "apply"
    assert not loop.monitor.report().findings


def test_peers_are_asked_in_order_and_have_the_last_word():
    calls = []

    class Objecting(Peers):
        def before_backward(self, *_):
            calls.append("before_backward")

        def join_audit(self, *_):
            calls.append("join_audit")

        def after_backward(self, *_):
            calls.append("after_backward")

        def compare(self, record, results):
            calls.append("compare")
            return results

        def vote(self, decision):
            calls.append(f"vote to {decision.kind}")
            return Decision("skip", "theirs", rank=3)

    with running("skip", peers=Objecting()) as loop:
        assert loop.step().kind == "skip"
    assert calls == ["before_backward", "join_audit", "after_backward", "compare", "vote to apply"]
    assert [(each.reason, each.rank) for each in loop.monitor.report().refused] == [("theirs", 3)]
