"""Jobs on two ranks whose process group refuses host tensors, and answers only after ``wait``."""

import pytest

from tests.fixtures.on_ranks import collectives, experts, messages, reductions, sharded
from tests.fixtures.on_ranks.launch import assert_as_labelled, results_in, torchrun
from tests.fixtures.on_ranks.loop import NOT_ON_NCCL, scenarios_of

pytestmark = pytest.mark.standin("cuda")
MODULES = (collectives, reductions, sharded, messages, experts)
SCENARIOS = {name: each for module in MODULES for name, each in scenarios_of(module).items()}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    names = [module.__name__.rpartition(".")[2] for module in MODULES]
    torchrun("-m", "tests.fixtures.on_ranks", folder, *names, environment={"STANDIN_NCCL": "1"})
    return results_in(folder)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_gets_the_verdict_that_it_gets_on_gloo(results, name):
    if name in NOT_ON_NCCL:
        pytest.skip(f"NCCL lacks {NOT_ON_NCCL[name]}")
    assert_as_labelled(SCENARIOS[name], [of_rank[name] for of_rank in results])
