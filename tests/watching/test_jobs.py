"""Whole jobs on gloo: collectives, reductions, sharding, guards and ranks that fail."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest

from gradaudit import Report
from tests.fixtures.on_ranks import collectives, experts, four, messages, reductions, sharded
from tests.fixtures.on_ranks.launch import ENVIRONMENT, assert_as_labelled, results_in, torchrun
from tests.fixtures.on_ranks.loop import scenarios_of
from tests.fixtures.scripts import assert_is_as_labelled, labels
from tests.support import ROOT, assert_clean, command

SLOW = pytest.mark.slow
# These run in CI, in one launch: each way for ranks to meet, honest and faulty.
SAMPLE = {
    "differentiable_all_gather": "collectives",
    "gather_without_gradients": "collectives",
    "tensor_parallel": "collectives",
    "tensor_parallel_that_sums_twice": "collectives",
    "fully_sharded_and_clipped": "sharded",
    "one_shard_of_a_gradient_negated": "sharded",
    "activations": "messages",
    "hook_that_keeps_the_first_ranks_gradient": "reductions",
}
SCENARIOS = [
    pytest.param(module, name, marks=[] if name in SAMPLE else [SLOW], id=name)
    for module in (collectives, reductions, sharded, messages, experts, four)
    for name in scenarios_of(module)
]
SCRIPTS = sorted((ROOT / "tests" / "runs" / "ranks").glob("*.py"))
FORMS = [(script, []) for script in SCRIPTS]
FORMS += [(script, ["--fixed"]) for script in SCRIPTS if '"--fixed"' in script.read_text()]
UNDER_TORCHRUN = [script for script in SCRIPTS if labels(script)["RANKS"] == 2]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Each rank's results from a module of fixtures. A start is slow, so each is made once."""

    @cache
    def launch(module, *arguments, ranks=2, environment=()):
        folder = tmp_path_factory.mktemp("ranks")
        name = f"tests.fixtures.{module}"
        torchrun("-m", name, folder, *arguments, ranks=ranks, environment=environment)
        return results_in(folder, ranks)

    return launch


@pytest.mark.parametrize(("module", "name"), SCENARIOS)
def test_scenario(launched, module, name):
    if name in SAMPLE:
        results = launched("on_ranks", *(f"{file}:{each}" for each, file in SAMPLE.items()))
    elif module is four:
        results = launched("on_ranks", "four", ranks=4)
    elif module in (messages, experts):
        results = launched("on_ranks", "messages", "experts")
    else:
        results = launched("on_ranks", "collectives", "reductions", "sharded")
    assert_as_labelled(getattr(module, name), [of_rank[name] for of_rank in results])


@SLOW
def test_a_process_group_that_is_made_after_the_optimizer(tmp_path):
    saved = tmp_path / "report.json"
    torchrun(
        "-m", "gradaudit", "run", "--json", saved, "-m", "tests.fixtures.on_ranks.optimizer_first"
    )
    assert_clean(Report.load(saved))


@SLOW
@pytest.mark.parametrize(
    "name",
    ["reductions:float16_compression", "sharded:fully_sharded_in_bfloat16_with_accumulation"],
)
def test_a_job_of_one_rank(launched, name):
    ((same_bits, text),) = launched("on_ranks", name, ranks=1)[0].values()
    assert_clean(Report.load(text))
    assert same_bits


@SLOW
@pytest.mark.parametrize(
    ("script", "arguments"), [pytest.param(s, a, id=s.stem + "".join(a)) for s, a in FORMS]
)
def test_script(launched, script, arguments, tmp_path):
    if script in UNDER_TORCHRUN:
        results = launched("on_ranks.scripts", *UNDER_TORCHRUN)
        report = Report.load(results[0][" ".join([script.stem, *arguments])])
    else:
        line = "run", "--json", "report.json", script, *arguments
        result = command(*line, cwd=tmp_path, env=os.environ | ENVIRONMENT)
        assert result.returncode == 0, result.stderr
        report = Report.load(tmp_path / "report.json")
    assert_is_as_labelled(script, bool(arguments), report)


@pytest.mark.parametrize("kind", ["fsdp", "dtensor", "by hand"])
@pytest.mark.parametrize("action", ["honest", "stop", "skip", "drop"])
@pytest.mark.slow
def test_a_guard_on_a_sharded_model(launched, kind, action):
    for of_rank in launched("on_ranks.guarded"):
        same_bits, raised_at, text = of_rank[f"{kind}, {action}"]
        report = Report.load(text)
        assert same_bits and raised_at == ([12, 13] if action == "stop" else [])
        if action == "honest":
            assert_clean(report)
        assert [refusal.step for refusal in report.refused] == [12, 13] * (action != "honest")
        assert any("skips the whole step" in note for note in report.coverage.notes) == (
            action == "drop"
        )


@pytest.mark.slow
def test_a_guard_holds_back_every_step_that_lacks_a_sum_over_ranks(launched):
    for of_rank in launched("on_ranks.guarded"):
        stays_untrained, _, text = of_rank["missing sum"]
        assert stays_untrained and len(Report.load(text).refused) == 16


@pytest.mark.slow
def test_a_guard_with_uneven_inputs(launched):
    for of_rank in launched("on_ranks.guarded"):
        same_bits, _, text = of_rank["uneven"]
        report = Report.load(text)
        assert_clean(report)
        assert same_bits and not report.refused and report.coverage.steps == 15


@pytest.mark.parametrize(
    ("how", "error", "item"),
    [
        ("killed in an exchange", "RuntimeError", "the connection to another rank failed"),
        *(
            pytest.param(*case, marks=SLOW)
            for case in [
                ("fails in an exchange", None, "another rank could not derive its part"),
                ("interrupted in an exchange", "RuntimeError", "could not derive its part"),
                ("killed before the exchanges", "RuntimeError", "stopped in the middle of its"),
                ("killed as the audit begins", "RuntimeError", "stopped in the middle of its"),
                ("fails before the exchanges", None, "did not audit the same backward"),
                ("killed at the end", None, "rank 1: dead, or too late"),
                ("late", None, "rank 1: dead, or too late"),
                ("not watched", None, "rank 1: not watched"),
            ]
        ),
    ],
)
def test_the_first_rank_fares_as_it_would_without_a_watch(how, error, item, tmp_path):
    """Where its peer has died, its own next collective raises. Otherwise it trains to the end."""
    result, report = first_of_two_ranks(how, tmp_path)
    assert result.get("error") == error and (error or result["same_bits"])
    assert report.verdict == "inconclusive" and any(item in each for each in report.unchecked)


@SLOW
def test_a_rank_that_is_only_slow_is_waited_for(tmp_path):
    result, report = first_of_two_ranks("slow before the exchanges", tmp_path)
    assert result["same_bits"]
    assert_clean(report)


def first_of_two_ranks(how, tmp_path):
    line = [sys.executable, "-m", "tests.fixtures.on_ranks.failing", tmp_path]
    options = {"cwd": ROOT, "env": os.environ | ENVIRONMENT}
    ranks = [subprocess.Popen([*line, str(rank), how], **options) for rank in (0, 1)]
    try:
        statuses = [rank.wait(timeout=120) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    result = json.loads((tmp_path / "0.json").read_text())
    assert statuses[0] == 0
    return result, Report.load(result["report"])


@SLOW
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(
    ("variant", "rule"),
    [
        ("honest", None),
        ("bfloat16", None),
        ("llama", None),
        ("term", "phantom-gradient"),
        ("lost", "gradient-changed"),
    ],
)
def test_deepspeed(launched, stage, variant, rule):
    for of_rank in launched("zero_stages", 1, 2, 3, environment=(("DS_ACCELERATOR", "cpu"),)):
        same_bits, text = of_rank[f"{stage}:{variant}"]
        report = Report.load(text)
        assert same_bits and not report.unchecked
        assert {finding.rule for finding in report.findings} == {rule} - {None}, str(report)
