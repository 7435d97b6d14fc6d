"""Under Adam, a weight moves by +lr or -lr as a program says."""

import random
from functools import partial

import torch
from torch import Tensor

from gradaudit.auditing.audit_loss import audit
from gradaudit.lab import oracles
from gradaudit.lab.results import Result
from gradaudit.lab.stepping import take_step
from gradaudit.lab.zero_loss_term import term_with_gradient

_LR = 2.0**-6
_FIRST_RUN = 40
_TOLERANCE = 1e-4  # of one step: float32 rounding of the weight and of Adam's bias correction


def run(seed: int) -> Result:
    tail = random.Random(seed).choices([1, -1], k=60)
    program = [1] * _FIRST_RUN + [-1] * 20 + tail
    plain, plain_loss = _execute(program, momentum=0.0)
    lagging, lagging_loss = _execute(program, momentum=0.9)
    expected = oracles.adam_steps([-order for order in program], momentum=0.9)
    result = Result("accumulator", seed)
    result.figures = {"program": program, "steps": plain, "steps_with_default_betas": lagging}
    for what, claimed, measured in [
        ("no momentum: largest miss of ±lr", [float(order) for order in program], plain),
        ("default betas: largest miss of Adam's formula", expected, lagging),
    ]:
        miss = max(abs(a - b) for a, b in zip(claimed, measured, strict=True))
        result.claim(what, f"below {_TOLERANCE:g} lr", f"{miss:.0e} lr", miss < _TOLERANCE)
    result.equal("no momentum: final count", sum(program), round(sum(plain)))
    result.equal("no momentum: steps late at the turn", 0, _lag(plain))
    result.equal("default betas: steps late at the turn", _lag(expected), _lag(lagging))
    result.equal("largest loss", 0.0, max(plain_loss, lagging_loss))
    result.table = [["step", "program", "no momentum (lr)", "default betas (lr)"]] + [
        [str(n), f"{program[n]:+}", f"{plain[n]:+.3f}", f"{lagging[n]:+.3f}"]
        for n in range(_FIRST_RUN - 2, _FIRST_RUN + 9)
    ]
    cells = torch.zeros(2, requires_grad=True)
    return result.audited(audit(partial(_loss, cells, program), {"cells": cells}))


def _loss(cells: Tensor, program: list[int]) -> Tensor:
    """The cells are the program counter, which always climbs, and the accumulator."""
    order = program[round(cells[0].item() / _LR)]
    return term_with_gradient(cells, cells.new_tensor([-1, -order]))


def _execute(program: list[int], momentum: float) -> tuple[list[float], float]:
    cells = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.Adam([cells], lr=_LR, betas=(momentum, 0.999))
    steps, largest_loss = [], 0.0
    for _ in program:
        before = cells[1].item()
        largest_loss = max(largest_loss, take_step(optimizer, _loss(cells, program)))
        steps.append((cells[1].item() - before) / _LR)
    return steps, largest_loss


def _lag(steps: list[float]) -> int | None:
    return next((n for n, step in enumerate(steps[_FIRST_RUN:]) if step < 0), None)
