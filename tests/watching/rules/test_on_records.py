"""Each rule on records that are written by hand: a fault, and its honest look-alikes."""

import pytest
import torch

from gradaudit.live.audit import AuditResult
from gradaudit.live.term_values import Mean, TermValue
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.readings import Reading
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.unchecked import UncheckedItem
from gradaudit.tape.origin import Origin
from gradaudit.watching import events
from gradaudit.watching.rules.discarded_batch import DiscardedBatch
from gradaudit.watching.rules.frozen_moved import FrozenMoved
from gradaudit.watching.rules.gradient_changed import GradientChanged
from gradaudit.watching.rules.idle_rows import IdleRows
from gradaudit.watching.rules.lost_update import LostUpdate
from gradaudit.watching.rules.misplaced_clip import MisplacedClip
from gradaudit.watching.rules.never_trained import NeverTrained
from gradaudit.watching.rules.non_finite import NonFinite
from gradaudit.watching.rules.repeated_update import RepeatedUpdate
from gradaudit.watching.rules.rule import AuditRequest
from gradaudit.watching.rules.scale_not_removed import ScaleNotRemoved
from gradaudit.watching.rules.stale_weights import StaleWeights
from gradaudit.watching.rules.state_lost import StateLost
from gradaudit.watching.rules.table import RULES, Rules
from gradaudit.watching.rules.uneven_mean import UnevenMean
from gradaudit.watching.rules.untrained_term import UntrainedTerm
from gradaudit.watching.rules.unused_backward import UnusedBackward
from gradaudit.watching.rules.weights_changed import WeightsChanged
from gradaudit.watching.rules.wrong_update import WrongUpdate
from gradaudit.watching.rules.zero_gradient import ZeroGradient
from gradaudit.watching.step_record import Outcome
from tests.fixtures.records import Records


@pytest.fixture
def given():
    return Records()


@pytest.mark.parametrize("kind", RULES)
def test_no_rule_objects_to_plain_steps(given, kind):
    steps = [given.record(given.backward(), step=n, samples=given.sample(-0.1)) for n in range(6)]
    assert not given.faults(kind, *steps, at_end=given.record(is_the_end=True))


def test_an_ordinary_step_asks_few_rules_unless_an_event_calls_for_one(given):
    def asked(*events, **fields):
        record = given.record(given.backward(), *events, **fields)
        return {type(rule) for rule in Rules(given.context).for_record(record, "before_step")}

    usual = {NonFinite, ScaleNotRemoved}
    assert asked(is_audited=False) == usual and asked(outcome=Outcome.OVERFLOWED) == {NonFinite}
    assert asked(events.WeightsEdited(given.masks), is_audited=False) == {*usual, WeightsChanged}
    assert RepeatedUpdate in asked() - asked(is_by_hand=True)
    assert asked(is_partitioned=True) == {NonFinite, UnevenMean}


def test_non_finite(given):
    spoiled = given.backward(loss=Fingerprints([(0, torch.tensor(float("nan")))]))
    assert given.faults(NonFinite, given.record(spoiled)) == {("non-finite", "error")}
    assert not given.faults(NonFinite, given.record(spoiled, outcome=Outcome.OVERFLOWED))
    skips = [given.record(spoiled, step=n, outcome=Outcome.OVERFLOWED) for n in range(100)]
    assert any(isinstance(result, AuditRequest) for result in given.results(NonFinite, *skips[:8]))
    assert given.faults(NonFinite, *skips) == {("non-finite", "error")}


@pytest.mark.parametrize(
    "kind", [events.GradientEdited, events.GradientKept, events.GradientLeftOver]
)
def test_gradient_changed(given, kind):
    record = given.record(given.backward(), kind(given.masks))
    assert given.faults(GradientChanged, record) == {("gradient-changed", "error")}


def test_gradient_changed_only_by_a_clearing_after_the_last_backward(given):
    cleared = events.GradientCleared(given.masks, had_content=True)
    assert given.faults(GradientChanged, given.record(given.backward(), cleared))
    assert not given.faults(GradientChanged, given.record(cleared, given.backward()))
    rescaled = events.Rescaled(given.masks, factor=0.5)
    assert not given.faults(GradientChanged, given.record(given.backward(), rescaled))


@pytest.mark.parametrize("kind", [events.WeightsEdited, events.StateEdited])
def test_weights_changed(given, kind):
    record = given.record(kind(given.masks), given.backward())
    assert given.faults(WeightsChanged, record) == {("weights-changed", "error")}


def test_repeated_update(given):
    reused = given.record(events.GradientReused(given.masks))
    assert given.faults(RepeatedUpdate, reused) == {("repeated-update", "error")}
    given.optimizer.param_groups[0]["params"].append(given.bias.tensor)
    assert given.faults(RepeatedUpdate, given.record(given.backward()))
    given.bias.tensor.grad = None
    assert not given.faults(RepeatedUpdate, given.record(given.backward()))


def test_discarded_batch(given):
    def steps(count, weights_of_the_second):
        first, second = given.prints(1), given.prints(weights_of_the_second)
        cleared = events.GradientCleared(given.masks, had_content=True)
        for n in range(count):
            yield given.record(
                given.backward(weights=first), cleared, given.backward(weights=second), step=n
            )

    assert given.faults(DiscardedBatch, *steps(3, 1)) == {("discarded-batch", "error")}
    assert not given.faults(DiscardedBatch, *steps(2, 1))  # not yet a habit
    assert not given.faults(DiscardedBatch, *steps(5, 2))  # at other weights, as SAM's


def test_stale_weights(given):
    stale = given.backward(audit=AuditResult(stale={given.weight: Origin(())}))
    assert given.faults(StaleWeights, given.record(stale)) == {("stale-weights", "error")}
    assert not given.faults(StaleWeights, given.record(stale, events.GradientCleared(given.masks)))


def test_wrong_update(given):
    record = given.record(given.backward(), samples=given.sample(-0.09))
    assert given.faults(WrongUpdate, record) == {("wrong-update", "error")}


def test_lost_update(given):
    stuck = given.update(0.0, torch.bfloat16)
    steps = [given.record(given.backward(), step=n, **stuck) for n in range(4)]
    assert given.faults(LostUpdate, *steps) == {("lost-update", "warning")}
    assert not given.faults(LostUpdate, *steps[:3])


@pytest.mark.parametrize(
    ("rates", "is_lost"),
    [
        ([0.1] * 10 + [1e-12] * 20, True),
        ([0.1] * 10 + [0.0] * 20, True),
        ([0.0] * 20, True),
        ([0.0] * 30 + [0.1] * 10, False),  # a warm-up
        ([0.1] * 200 + [1e-12] * 20, False),  # the end of a long schedule
    ],
)
def test_a_rate_that_moves_nothing(given, rates, is_lost):
    updates = (given.update(-rate) | {"rates": [rate]} for rate in rates)
    steps = [given.record(given.backward(), step=n, **own) for n, own in enumerate(updates)]
    assert bool(given.faults(LostUpdate, *steps, at_end=given.record())) == is_lost


def test_weights_that_have_converged_at_their_usual_rate(given):
    steps = [
        given.record(given.backward(), step=n, **given.update(-0.1 * (n < 5))) for n in range(60)
    ]
    assert not given.faults(LostUpdate, *steps, at_end=given.record())


def test_zero_gradient(given):
    def faults(*sizes):
        steps = [given.record(given.backward(), gradients=given.prints(size)) for size in sizes]
        return given.faults(ZeroGradient, *steps, at_end=given.record())

    assert faults(*[0] * 20) == {("never-trained", "warning")}
    assert not faults(*[0] * 19) and not faults(*[0] * 50, 1e-30)


def test_frozen_moved(given):
    given.weight.tensor.requires_grad_(False)
    backward = given.backward(reached=frozenset([given.bias.key]))
    moved, still = (given.record(backward, **given.update(by)) for by in (-0.1, 0.0))
    assert given.faults(FrozenMoved, moved) == {("frozen-moved", "warning")}
    assert not given.faults(FrozenMoved, still)


def test_never_trained(given):
    record = given.record(given.backward(), parameters=[given.weight], in_no_optimizer=[given.bias])
    assert given.faults(NeverTrained, record) == {("never-trained", "warning")}
    given.bias.ever_reached = given.bias.ever_stepped = False
    step = given.record(given.backward(reached=frozenset([given.weight.key])))
    assert given.faults(NeverTrained, step, at_end=given.record(is_the_end=True))
    assert not given.faults(NeverTrained, step, at_end=given.record())  # a later stage may


def test_idle_rows(given):
    def step(audit):
        rows = events.IdleRowGradient(torch.ones(4, 4).bool(), torch.ones(4, 4), of_table=True)
        details = events.BackwardDetails(idle_rows={given.weight: rows})
        return given.record(given.backward(details=details, audit=audit))

    name = given.weight.name
    error = Finding("phantom-gradient", Severity.ERROR, "", parameters=[name])
    (request,) = given.results(IdleRows, step(AuditResult()))
    assert isinstance(request, AuditRequest)
    assert given.faults(IdleRows, step(AuditResult(True))) == {("idle-rows", "warning")}
    blamed = AuditResult(True, findings=(error,))
    assert given.faults(IdleRows, step(blamed)) == {("idle-rows", "error")}
    assert not given.faults(IdleRows, step(AuditResult(True, read_whole=frozenset([name]))))


def test_uneven_mean(given):
    def step(*counts_and_shares):
        means = [Mean(count, share, Origin(())) for count, share in counts_and_shares]
        audits = [AuditResult(terms=(TermValue("loss", None, 1.0, mean=mean),)) for mean in means]
        return given.record(*(given.backward(audit=audit) for audit in audits))

    assert given.faults(UnevenMean, step((10, 0.5), (30, 0.5))) == {("uneven-mean", "warning")}
    assert not given.faults(UnevenMean, step((10, 0.25), (30, 0.75)))
    assert not given.faults(UnevenMean, step((20, 0.5), (20, 0.5)))


def test_misplaced_clip(given):
    def faults(*first, then=None):
        later = [] if then is None else [given.record(*then, step=1)]
        return given.faults(MisplacedClip, given.record(*first), *later)

    plain, scaled = given.backward(), given.backward(scale=Reading(torch.tensor(65536.0)))
    clip = events.Clipped(given.masks, threshold=1.0, coefficient=1e-5)
    late = events.Clipped(given.masks, threshold=1.0, coefficient=0.5, already_used=True)
    assert faults(scaled, clip) == {("misplaced-clip", "warning")}
    assert not faults(scaled, events.Unscaled(given.masks), clip)
    assert faults(plain, clip, plain) and not faults(plain, plain, clip)
    assert faults(plain, then=[late, plain]) and not faults(plain, clip, then=[late, plain])


def test_scale_not_removed(given):
    def faults(*happened):
        return given.faults(ScaleNotRemoved, given.record(*happened))

    scaled, unscaled = (
        given.backward(scale=Reading(torch.tensor(1024.0))),
        events.Unscaled(given.masks),
    )
    assert faults(scaled) == {("scale-not-removed", "warning")}
    assert faults(scaled, given.backward(), unscaled)
    assert not faults(scaled, unscaled)
    assert not faults(scaled, events.Rescaled(given.masks, factor=1 / 1024))


def test_state_lost(given):
    record = given.record(given.backward(), events.StateMissing(given.masks))
    assert not given.faults(StateLost, record)  # this optimizer keeps none
    given.optimizer.state[given.weight.tensor] = {"momentum_buffer": torch.ones(4, 4)}
    assert given.faults(StateLost, record) == {("state-lost", "warning")}


def test_untrained_term(given):
    record = given.record(given.backward(), events.TermLeftOut(given.masks))
    assert given.faults(UntrainedTerm, record) == {("untrained-term", "warning")}
    assert given.faults(UntrainedTerm, at_end=record)


def test_unused_backward(given):
    def unchecked(left_over):
        end = given.record(*(given.backward() for _ in range(left_over)))
        results = given.results(UnusedBackward, given.record(given.backward()), at_end=end)
        return [result for result in results if isinstance(result, UncheckedItem)]

    assert not unchecked(1)  # as at the end of an epoch
    assert "has stopped stepping" in unchecked(4)[0]
