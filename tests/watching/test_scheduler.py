"""The scheduler alone. An optimizer is any key to it, and nothing here runs torch."""

from types import SimpleNamespace

import pytest

from gradaudit.live.audit import AuditResult
from gradaudit.tape.origin import Origin
from gradaudit.watching import scheduler as module
from gradaudit.watching.events import Backward, GradientFates
from gradaudit.watching.scheduler import BUDGETS, Plan, Reason, Scheduler, StepSampler

NOTHING, COMPARED, AUDITED = Plan(), Plan(compare=True), Plan(compare=True, audit=True)


class Never(StepSampler):
    def choose(self, step, steps_watched):
        return Plan()


def quiet(is_guarded=False, fates=None):
    scheduler = Scheduler(None, fates or GradientFates(), is_guarded)
    scheduler.use_by_default(Never())
    return scheduler


def backward(is_audited=True):
    return Backward(Origin(()), audit=AuditResult(is_complete=is_audited))


def plans(scheduler, steps, optimizer="adam", can_audit=True):
    """Take these steps as planned, and return the plans."""
    taken = []
    for step in steps:
        taken.append(plan := scheduler.plan([step]))
        scheduler.step_ended(optimizer, step)
        scheduler.consume(optimizer, plan.compare, [backward(plan.audit and can_audit)])
    return taken


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        (Reason.NEW_OPTIMIZER, [AUDITED] * 2 + [COMPARED] * 8),
        (Reason.CHANGE, [AUDITED, COMPARED, COMPARED]),
        (Reason.FOLLOW_UP, [AUDITED]),
        (Reason.RAISED_ERROR, [AUDITED] * 2),
    ],
)
def test_each_reason_gets_its_steps_and_no_more(reason, expected):
    scheduler = quiet()
    assert scheduler.request(reason, "adam")
    assert plans(scheduler, range(15)) == expected + [NOTHING] * (15 - len(expected))


def test_every_nth_step_ignores_changes_and_another_sampler():
    scheduler = Scheduler(3, GradientFates())
    scheduler.use_by_default(Never())
    assert not scheduler.request(Reason.CHANGE, "adam")
    assert plans(scheduler, range(6)) == [AUDITED, NOTHING, NOTHING] * 2


def test_a_budget_runs_out_for_each_source_and_comes_back_slowly():
    scheduler = quiet()
    granted = [scheduler.request(Reason.CHANGE, "adam") for _ in range(4)]
    assert granted == [True, True, True, False]
    assert scheduler.request(Reason.CHANGE, "adam", source="another line")
    plans(scheduler, range(2000))
    assert [scheduler.request(Reason.CHANGE, "adam") for _ in range(2)] == [True, False]


def test_an_audit_that_a_step_could_not_have_is_tried_again_but_not_for_ever():
    scheduler = quiet()
    scheduler.request(Reason.FOLLOW_UP, "adam")
    assert plans(scheduler, range(40), can_audit=False) == [AUDITED] * 32 + [NOTHING] * 8


def test_a_request_sleeps_while_its_optimizer_does_not_step():
    scheduler = quiet()
    scheduler.request(Reason.NEW_OPTIMIZER, "later stage")
    assert plans(scheduler, range(4)) == [AUDITED] * 2 + [NOTHING] * 2
    assert plans(scheduler, [4, 5], "later stage") == [NOTHING, AUDITED]


def test_a_trip_is_awaited_until_it_is_withdrawn():
    scheduler = quiet()
    scheduler.request_return_of("new graph", 100)
    assert [scheduler.plan([step]).audit for step in (101, 139, 140)] == [True, True, False]
    scheduler.withdraw("new graph")
    assert scheduler.plan([101]) == NOTHING


def test_a_rare_trip_is_awaited_in_its_rhythm():
    scheduler = quiet()
    scheduler.request_return_of("lazy penalty", 100)
    scheduler.request_return_of("lazy penalty", 200)
    assert [step for step in range(201, 400) if scheduler.awaits_a_trip(step)] == [299, 300, 301]


@pytest.mark.parametrize("is_guarded", [False, True])
def test_only_a_guards_trips_have_no_budget(is_guarded):
    scheduler = quiet(is_guarded)
    assert not scheduler.grant_audit(50, ["adam"], (), has_tripped=False)
    granted = sum(scheduler.grant_audit(50, ["adam"], (), has_tripped=True) for _ in range(100))
    assert granted == (100 if is_guarded else BUDGETS[Reason.TRIPWIRE].requests)


def test_one_site_is_audited_twice_in_a_step_and_a_cleared_gradient_does_not_count():
    scheduler = quiet(fates=(fates := GradientFates()))
    scheduler.request(Reason.FOLLOW_UP, "adam")
    first, second = backward(), backward()
    for each in (first, second):
        assert scheduler.grant_audit(0, ["adam"], each.site, has_tripped=False)
        scheduler.backward_ended(each)
    assert not scheduler.grant_audit(0, ["adam"], first.site, has_tripped=False)
    assert scheduler.grant_audit(0, ["adam"], "another site", has_tripped=False)
    fates.note_cleared([first])
    assert scheduler.grant_audit(0, ["adam"], first.site, has_tripped=False)


def test_a_loop_that_never_steps_does_not_stay_recorded():
    scheduler = Scheduler(1, GradientFates())
    for _ in range(256):
        assert scheduler.plan([0]) == AUDITED
        scheduler.backward_ended(backward(is_audited=False))
    assert scheduler.plan([0]) == NOTHING


def test_sampled_audits_take_their_share_of_the_time_at_irregular_gaps(monkeypatch):
    clock = [1.0]
    monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    sampler, audited = StepSampler(), []
    sampler._random.seed(0)
    for step in range(10, 100_000):
        clock[0] += 1.0
        if sampler.choose(step, step).audit:
            audited.append(step)
            sampler.charge(2.0)
    assert 2.0 * len(audited) / clock[0] == pytest.approx(module.AUDIT_TIME_SHARE, rel=0.2)
    assert len({b - a for a, b in zip(audited, audited[1:], strict=False)}) > 50
