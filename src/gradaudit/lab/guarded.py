"""Runs one of the lab's trainings under a guard, and says what came of it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.optim import Optimizer

from gradaudit.lab.results import Result
from gradaudit.report.report import InconsistentGradientError, Report
from gradaudit.watching.options import Action
from gradaudit.watching.session import guard


@dataclass
class Guarded:
    report: Report = field(default_factory=Report)  # once the training has ended


@contextmanager
def under_guard(model: nn.Module, optimizer: Optimizer, action: Action | None) -> Iterator[Guarded]:
    """The block ends quietly where the guard stops it. Without an action it runs unguarded."""
    guarded = Guarded()
    if action is None:
        yield guarded
        return
    run = guard(model, optimizer, action, on_finding=lambda finding: None)
    with suppress(InconsistentGradientError), run:
        yield guarded
    guarded.report = run.report


def have_same_weights(first: nn.Module, second: nn.Module) -> bool:
    return all(map(torch.equal, first.parameters(), second.parameters()))


def claim_nothing_got_through(
    result: Result, action: Action, report: Report, model: nn.Module, expected: nn.Module
) -> Result:
    """``expected`` was trained without the term if the guard drops it, and else not at all."""
    same = have_same_weights(model, expected)
    whose = "the baseline's" if action == "drop" else "those at the start"
    result.equal(f"final weights equal {whose}, bit for bit", True, same)
    result.equal("steps that the guard refused", report.coverage.steps, len(report.refused))
    result.figures |= {"guard": action, "refused": len(report.refused), "same_weights": same}
    return result.audited(report)
