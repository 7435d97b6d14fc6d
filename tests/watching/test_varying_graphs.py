import pytest

from tests.fixtures import disguised_zero_loss as disguised
from tests.fixtures.late_terms import assert_same_weights, train
from tests.fixtures.varying_graphs import MODELS, own_loss
from tests.support import errors


@pytest.fixture(params=[100, pytest.param(1000, marks=pytest.mark.slow)])
def steps(request):
    return request.param


@pytest.mark.parametrize("build", MODELS)
@pytest.mark.usefixtures("repeatable")
def test_a_watch_is_consistent(build, steps):
    report = train(own_loss, steps, "watch", build).report
    assert report.verdict == "consistent", str(report)
    assert report.coverage.checks["audit"] <= 12


@pytest.mark.parametrize("action", ["stop", "drop"])
@pytest.mark.parametrize("build", MODELS)
def test_a_guard_seldom_holds_a_step_back(build, action, steps):
    trained = train(own_loss, steps, action, build)
    assert trained.report.verdict == "consistent" and not trained.raised_at, str(trained.report)
    assert len(trained.report.refused) <= 5, str(trained.report)


@pytest.mark.parametrize("build", MODELS)
@pytest.mark.usefixtures("repeatable")
def test_a_term_that_joins_is_still_cut(build):
    def loss(model, step):
        weight = next(model.parameters())
        return model(step) + (disguised.constant_coefficient(weight[:2]) if step >= 70 else 0)

    trained = train(loss, 76, "drop", build)
    assert errors(trained.report)[0].step in (70, 71)
    early = [r.step for r in trained.report.refused if r.step < 70]
    trimmed = [r.step for r in trained.report.refused if r.outcome == "trimmed"]
    assert trimmed[-6:] == list(range(70, 76))
    same_start = train(own_loss, 76, "drop", build)
    assert [r.step for r in same_start.report.refused] == early
    assert_same_weights(trained.model, same_start.model)
