"""The zero-loss term in every form that it may come in, at default settings."""

from functools import cache, partial

import pytest

from tests.fixtures import late_terms as late
from tests.fixtures.late_terms import assert_same_weights, train
from tests.fixtures.training import life_term
from tests.support import errors, only_error

slow = partial(pytest.param, marks=pytest.mark.slow)


def always(term):
    return lambda begin: late.joining(0, term)


# Each with whether the term waits for its step.
EAGER = [
    pytest.param(always(life_term), False, id="always on"),
    pytest.param(late.joining, True, id="joining"),
    pytest.param(late.gated, True, id="gated"),
    pytest.param(late.gated_inside, True, id="gated inside the term"),
    pytest.param(late.warmed_up, True, id="warmed up"),
    pytest.param(always(late.in_numpy), False, id="NumPy"),
    pytest.param(partial(late.joining, term=late.in_numpy), True, id="NumPy, joining"),
    pytest.param(partial(late.gated, term=late.in_numpy), True, id="NumPy, gated"),
    slow(always(late.in_cpp_function), False, id="C++ Function"),
    slow(partial(late.joining, term=late.in_cpp_function), True, id="C++ Function, joining"),
    slow(always(late.in_cpp_kernel), False, id="C++ kernel"),
    slow(partial(late.gated, term=late.in_cpp_kernel), True, id="C++ kernel, gated"),
]
# A dormant term in compiled code is an error from the first audit on, since no wire reaches it.


def with_inductor(build, *values, id):
    marks = [pytest.mark.slow, pytest.mark.needs("Inductor")]
    return pytest.param(partial(build, backend="inductor"), *values, marks=marks, id=id)


COMPILED = [
    pytest.param(lambda begin: late.compiled(0), False, id="compiled"),
    pytest.param(late.compiled, True, id="compiled, joining"),
    pytest.param(partial(late.compiled, is_gated=True), False, id="compiled, gated"),
    with_inductor(late.compiled, True, id="inductor, joining"),
    with_inductor(partial(late.compiled, is_gated=True), False, id="inductor, gated"),
]


@pytest.fixture(params=[15, slow(500)])
def begin(request):
    return request.param


@cache
def baseline(steps):
    return train(late.without_term, steps).model


@pytest.mark.parametrize(("form", "waits"), EAGER + COMPILED)
def test_a_watch_reports_it_within_a_step(form, waits, begin):
    report = train(form(begin), 3 * begin, "watch").report
    first = begin if waits else 0
    assert report.verdict == "mismatch" and not report.unchecked, str(report)
    assert first <= min(finding.step for finding in errors(report)) <= first + 1
    assert {name for finding in errors(report) for name in finding.parameters} == {"hidden.weight"}
    assert report.coverage.checks["new-graph"] == report.coverage.checks["waking-term"] == 3 * begin


def test_a_term_for_one_step_is_found_on_that_step(begin):
    report = train(late.single_step(begin), 3 * begin, "watch").report
    assert only_error(report, "phantom-gradient").step == begin and not report.unchecked


@pytest.mark.parametrize(("form", "waits"), [*EAGER, pytest.param(late.single_step, True)])
def test_drop_gives_the_weights_of_a_run_without_it(form, waits, begin):
    trained = train(form(begin), 3 * begin, "drop")
    assert_same_weights(trained.model, baseline(3 * begin))
    assert trained.report.verdict != "consistent"
    assert {refusal.outcome for refusal in trained.report.refused} == {"trimmed"}
    first = trained.report.refused[0]
    assert first.step == (begin if waits else 0)
    assert " in the term at " in first.reason


@pytest.mark.parametrize("action", ["stop", "skip"])
@pytest.mark.parametrize(("form", "waits"), EAGER + COMPILED)
@pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
def test_no_bad_update_is_applied(form, waits, action, begin):
    first = begin if waits else 0
    last = first + (1 if action == "stop" or begin < 500 else 20)
    trained = train(form(begin), last + 2, action)
    assert trained.moved_at == list(range(first))
    assert [refusal.step for refusal in trained.report.refused][:1] == [first]
    assert min(finding.step for finding in errors(trained.report)) == first
    if action == "stop":
        assert trained.raised_at == [first]
    else:
        assert trained.raised_at == ([first + 19] if begin == 500 else [])


@pytest.mark.parametrize("action", ["stop", "skip"])
def test_a_single_step_is_left_out(action, begin):
    trained = train(late.single_step(begin), 3 * begin, action, goes_on=True)
    expected = train(late.without_term, 3 * begin, leaves_out=[begin])
    assert_same_weights(trained.model, expected.model)
    assert [refusal.step for refusal in trained.report.refused] == [begin]
    assert only_error(trained.report, "phantom-gradient").step == begin
