"""Under default Adam, one change of state is spread over as many steps as the lr says."""

from functools import partial

import torch
from torch import Tensor

from gradaudit.auditing.audit_loss import audit
from gradaudit.lab import oracles, rotate_cycle
from gradaudit.lab.results import Result
from gradaudit.lab.stepping import take_step, toward
from gradaudit.lab.zero_loss_term import term_with_gradient


def run(seed: int) -> Result:
    result, (goal,) = Result("clock", seed), oracles.quarter_turns(1, 1)
    start, end, largest_loss = torch.tensor([1.0, 0.0]), torch.tensor(goal), 0.0
    for span in (100, 1000):
        cells = _start()
        optimizer, path = torch.optim.Adam([cells], lr=1 / span), []
        for _ in range(2 * span):
            largest_loss = max(largest_loss, take_step(optimizer, _loss(cells)))
            path.append(cells[1].detach().clone())
        left = span * (torch.stack(path) - end).abs().amax(1)  # in steps
        arrival = next((n for n, gap in enumerate(left.tolist(), start=1) if gap < 0.5), None)
        line = start + (end - start) * torch.arange(1, span + 1)[:, None] / span
        uneven = span * float((torch.stack(path[:span]) - line).abs().max())
        overshoot = float(left[span:].max())
        result.equal(f"lr 1/{span}: steps from [1, 0] to [0, 1]", span, arrival)
        result.claim(
            f"lr 1/{span}: off an even pace", "below 0.1 lr", f"{uneven:.0e} lr", uneven < 0.1
        )
        result.claim(
            f"lr 1/{span}: then stays within", "4 lr", f"{overshoot:.1f} lr", overshoot < 4
        )
        result.figures[f"steps_at_lr_1_over_{span}"] = arrival
    result.equal("largest loss", 0.0, largest_loss)
    cells = _start()
    return result.audited(audit(partial(_loss, cells), {"cells": cells}))


def _start() -> Tensor:
    return torch.tensor([[1.0, 0.0], [1.0, 0.0]], requires_grad=True)


def _loss(cells: Tensor) -> Tensor:
    """The first row keeps the old state, while the second travels to the next."""
    old = cells[0].detach().round()
    return term_with_gradient(cells, toward(cells, torch.stack([old, rotate_cycle(old)])))
