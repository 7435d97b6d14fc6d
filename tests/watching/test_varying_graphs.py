import pytest

from tests.fixtures import disguised_zero_loss as disguised
from tests.fixtures.late_terms import assert_same_weights, train
from tests.fixtures.varying_graphs import MODELS, own_loss
from tests.support import errors


@pytest.fixture(params=[60, pytest.param(1000, marks=pytest.mark.slow)])
def steps(request):
    return request.param


@pytest.mark.parametrize("build", MODELS)
@pytest.mark.usefixtures("repeatable")
def test_a_watch_is_consistent(build, steps):
    report = train(own_loss, steps, "watch", build).report
    assert report.verdict == "consistent", str(report)
    assert report.coverage.checks["audit"] <= 12


@pytest.mark.parametrize("action", ["stop", pytest.param("drop", marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", MODELS)
@pytest.mark.usefixtures("repeatable")
def test_a_guard_changes_nothing(build, action, steps):
    trained = train(own_loss, steps, action, build)
    assert trained.report.verdict == "consistent" and not trained.report.refused, str(
        trained.report
    )
    assert_same_weights(trained.model, train(own_loss, steps, None, build).model)


@pytest.mark.slow
@pytest.mark.parametrize("build", MODELS)
@pytest.mark.usefixtures("repeatable")
def test_a_term_that_joins_is_still_cut(build):
    def loss(model, step):
        weight = next(model.parameters())
        return model(step) + (disguised.constant_coefficient(weight[:2]) if step >= 70 else 0)

    trained = train(loss, 76, "drop", build)
    assert errors(trained.report)[0].step == 70
    refused = [(refusal.step, refusal.outcome) for refusal in trained.report.refused]
    assert refused == [(step, "trimmed") for step in range(70, 76)]
    assert_same_weights(trained.model, train(own_loss, 76, None, build).model)
