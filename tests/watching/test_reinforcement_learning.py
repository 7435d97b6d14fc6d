"""stable-baselines3's algorithms, unchanged. ``make test-slow`` installs them."""

from contextlib import nullcontext

import pytest
import torch

import gradaudit
from tests.fixtures.scripts import watch_everything
from tests.fixtures.training import nothing

pytestmark = pytest.mark.slow

ALGORITHMS = {
    "PPO": ("CartPole-v1", {"n_steps": 32, "batch_size": 16, "n_epochs": 3}),
    "PPO with long rollouts": ("Pendulum-v1", {"n_steps": 200, "batch_size": 100, "n_epochs": 3}),
    "DQN": ("CartPole-v1", {"learning_starts": 40, "target_update_interval": 50}),
    "SAC": ("Pendulum-v1", {"learning_starts": 340, "batch_size": 32}),
}


@pytest.mark.parametrize("every", [None, 7])
@pytest.mark.parametrize("given", [False, True], ids=["run", "watch"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_nothing_but_deliberate_stop_gradients(name, given, every):
    import stable_baselines3

    def train(watching):
        environment, settings = ALGORITHMS[name]
        everything = watch_everything(every) if watching and not given else nullcontext()
        with everything as run:
            kind = getattr(stable_baselines3, name.split()[0])
            agent = kind("MlpPolicy", environment, seed=0, device="cpu", **settings)
            own = gradaudit.watch(agent.policy, every=every, on_finding=nothing)
            with own if watching and given else nullcontext(run) as run:
                agent.learn(400)
        return agent.policy.state_dict(), run and run.report

    (expected, _), (weights, report) = train(False), train(True)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert not report.unchecked and report.coverage.checks["audit"] >= 2, str(report)
    for finding in report.findings:
        assert finding.rule == "detached" and "if that is meant" in finding.advice, str(report)
