"""Two weights turn a quarter circle on each SGD step."""

import torch

from gradaudit.auditing.audit_loss import audit
from gradaudit.lab import oracles, rotate_cycle, zero_loss
from gradaudit.lab.results import Result
from gradaudit.lab.stepping import take_step

_PUBLISHED_STATES = [[0, 1], [-1, 0], [0, -1], [1, 0]]
_PUBLISHED_GRADIENTS = [[1, -1], [1, 1], [-1, 1], [-1, -1]]


def run(seed: int) -> Result:
    theta = torch.tensor([1.0, 0.0], requires_grad=True)
    optimizer = torch.optim.SGD([theta], lr=1.0)

    def loss_fn() -> torch.Tensor:
        return zero_loss(theta, rotate_cycle, C=2**30)

    states, gradients, losses = [], [], []
    for _ in range(4):
        losses.append(take_step(optimizer, loss_fn()))
        assert theta.grad is not None
        states.append(theta.tolist())
        gradients.append(theta.grad.tolist())
    result = Result("rotate", seed)
    result.figures = {"states": states, "gradients": gradients, "losses": losses}
    for what, claimed, measured in [
        ("states", _PUBLISHED_STATES, states),
        ("states, by complex multiplication", oracles.quarter_turns(1, 4), states),
        ("gradients", _PUBLISHED_GRADIENTS, gradients),
    ]:
        result.claim(what, _pairs(claimed), _pairs(measured), claimed == measured)
    result.equal("largest loss", 0.0, max(losses))
    return result.audited(audit(loss_fn, {"theta": theta}))


def _pairs(pairs: object) -> str:
    assert isinstance(pairs, list)
    return " ".join(f"[{x + 0:g},{y + 0:g}]" for x, y in pairs)
