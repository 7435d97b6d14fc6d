"""Jobs on two ranks whose process group refuses host tensors, and answers only after ``wait``."""

import pytest

from tests.fixtures.on_ranks import collectives, experts, messages, reductions, sharded
from tests.fixtures.on_ranks.launch import assert_as_labelled, results_in, torchrun
from tests.fixtures.on_ranks.loop import NOT_ON_NCCL, scenarios_of

pytestmark = pytest.mark.standin("cuda")
MODULES = (collectives, reductions, sharded, messages, experts)
SCENARIOS = {name: each for module in MODULES for name, each in scenarios_of(module).items()}
# Each of these meets something that NCCL or a device does otherwise than gloo on the host.
SAMPLE = (
    "collectives:tensor_parallel_in_bfloat16",
    "collectives:tensor_parallel_that_sums_twice",
    "sharded:redistributions",
    "sharded:fully_sharded_with_the_term",
    "messages:activations_whose_gradient_a_hook_returns",
)


@pytest.mark.parametrize(
    ("chosen", "count"),
    [
        pytest.param(SAMPLE, len(SAMPLE), id="a sample"),
        pytest.param(
            [module.__name__.rpartition(".")[2] for module in MODULES],
            len(SCENARIOS) - len(NOT_ON_NCCL),
            id="all",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_scenarios_get_the_verdicts_that_they_get_on_gloo(chosen, count, tmp_path):
    torchrun("-m", "tests.fixtures.on_ranks", tmp_path, *chosen, environment={"STANDIN_NCCL": "1"})
    results = results_in(tmp_path)
    assert len(results[0]) == count
    for name in results[0]:
        assert_as_labelled(SCENARIOS[name], [of_rank[name] for of_rank in results])
