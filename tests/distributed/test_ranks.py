import json

import pytest

from gradaudit import Report
from tests.fixtures.on_ranks.launch import torchrun
from tests.fixtures.varying_graphs import MODELS
from tests.support import assert_clean, only_error

pytestmark = pytest.mark.slow
HONEST = ["ddp", "static_graph", "fsdp", "by_hand"]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun("-m", "tests.fixtures.train_on_ranks", folder, *HONEST, "one_rank", "beneath")
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert all(same_bits for result in results for same_bits, _ in result.values())
    return {name: Report.load(text) for name, (_, text) in results[0].items()}


@pytest.mark.parametrize("scenario", HONEST)
def test_honest_ranks(reports, scenario):
    assert_clean(reports[scenario])
    audits = 5 + (scenario == "static_graph")  # whose first step has a graph of its own
    assert not reports[scenario].findings and reports[scenario].coverage.checks["audit"] == audits


def test_a_term_on_one_rank_reaches_the_first_ranks_report(reports):
    finding = only_error(reports["one_rank"], "phantom-gradient")
    assert (finding.rank, finding.step, finding.parameters) == (1, 10, ["hidden.weight"])


def test_a_model_called_beneath_its_wrapper(reports):
    finding = only_error(reports["beneath"], "gradient-changed")
    assert finding.step == 0 and len(finding.parameters) == 7


def test_run_under_torchrun(tmp_path):
    torchrun(
        "-m",
        "gradaudit",
        "run",
        "--json",
        tmp_path / "out.json",
        "-m",
        "tests.fixtures.train_script",
        "ranks",
    )
    for name in ("out.json", "out.rank1.json"):
        assert only_error(Report.load(tmp_path / name), "phantom-gradient").rank == 1


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    torchrun("-m", "tests.fixtures.guard_on_ranks", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize(
    ("scenario", "refused", "raised"),
    [
        ("honest", [], []),
        ("stop", [12, 13, 14, 15], [12, 13, 14, 15]),
        ("skip", [12, 13, 14, 15], []),
        ("drop", [12, 13, 14, 15], []),
        ("drop from the start", list(range(20)), []),
    ],
)
def test_neither_rank_applies_a_term_that_is_on_one(guarded, scenario, refused, raised):
    for same_bits, raised_at, text in (results[scenario] for results in guarded):
        report = Report.load(text)
        assert same_bits and raised_at == raised
        assert [(r.step, r.rank) for r in report.refused] == [(step, 1) for step in refused]
        assert report.verdict == ("mismatch" if refused else "consistent")


@pytest.mark.parametrize("action", ["stop", "drop"])
@pytest.mark.parametrize("build", MODELS)
def test_a_guard_changes_nothing_where_the_graph_varies(guarded, build, action):
    for same_bits, text in (results[f"{build.__name__} {action}"] for results in guarded):
        report = Report.load(text)
        assert same_bits and report.verdict == "consistent" and not report.refused, str(report)
        assert report.coverage.checks["second-call"] or build.__name__ == "SeldomIdleExperts"
