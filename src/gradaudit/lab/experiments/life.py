"""Conway's Life on a torus of weights, one generation for each SGD step."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import torch
from rich.console import Console
from torch import Tensor

from gradaudit.auditing.audit_loss import audit
from gradaudit.lab import life_step, oracles, patterns, zero_loss
from gradaudit.lab.boards import animate, save_gif
from gradaudit.lab.patterns import live_cells
from gradaudit.lab.results import Result, extra
from gradaudit.lab.stepping import take_step

_SIDE = 19
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_RATES = (1.0, 0.3, 0.01)


@dataclass
class _Run:
    boards: list[Tensor]
    cell_errors: int
    largest_loss: float

    @property
    def period(self) -> int | None:
        later = enumerate(self.boards[1:], start=1)
        return next((n for n, board in later if torch.equal(board, self.boards[0])), None)


def run(
    seed: int,
    pattern: Path | None = None,
    steps: int | None = None,
    size: int | None = None,
    lr: float | None = None,
    gif: Path | None = None,
) -> Result:
    if gif is not None:
        extra("PIL.Image", "--gif")
    chosen = [patterns.PULSAR, patterns.PENTADECATHLON, patterns.GLIDER]
    if pattern is not None:
        chosen = [patterns.read_pattern(pattern)]
    side = size or max(_SIDE, *(max(p.shape) + 6 for p in chosen))
    steps = steps or min(4 * side, 200)
    # A glider moves one cell in four steps, so it is home after four times the side.
    periods = {patterns.PULSAR: 3, patterns.PENTADECATHLON: 15, patterns.GLIDER: 4 * side}
    rates = _RATES if lr is None else (lr,)
    result, shown, records = Result("life", seed), [], []
    for one in chosen:
        start = one.on_board(side)
        runs = {(d, r): _play(start.to(_DTYPES[d]), r, steps) for d, r in product(_DTYPES, rates)}
        shown.append(next(iter(runs.values())).boards)
        for (dtype, rate), played in runs.items():
            figures = {"period": played.period, "cell_errors": played.cell_errors}
            records.append({"pattern": one.name, "dtype": dtype, "lr": rate} | figures)
        result.equal(f"{one.name}: wrong cells", 0, sum(r.cell_errors for r in runs.values()))
        result.equal(f"{one.name}: largest loss", 0.0, max(r.largest_loss for r in runs.values()))
        if steps >= periods.get(one, steps + 1) and side >= _SIDE:
            found = ", ".join(sorted({str(r.period) for r in runs.values()}))
            result.equal(f"{one.name}: period", str(periods[one]), found)
    result.figures = {"side": side, "steps": steps, "runs": records}
    result.figures["start_cells"] = {one.name: sorted(one.cells) for one in chosen}
    result.notes.append(
        f"Each pattern ran {steps} steps on a torus of {side} by {side}, in float32 and bfloat16, "
        f"at lr {', '.join(f'{rate:g}' for rate in rates)}."
    )
    frames, console = list(zip(*shown, strict=True)), Console()
    if console.is_terminal and side < console.height:
        fitting = max(1, console.width // (2 * side + 2))
        for first in range(0, len(chosen), fitting):
            part = slice(first, first + fitting)
            animate([frame[part] for frame in frames], [p.name for p in chosen[part]], console)
    if gif is not None:
        save_gif(frames, gif)
    return result.audited(audit(*_loss_at_start(chosen[0].on_board(side), rates[0])))


def _loss_at_start(start: Tensor, lr: float) -> tuple["partial[Tensor]", dict[str, Tensor]]:
    # A still life's update is zero, and would leave the audit nothing to find; so dim its cells.
    board = (start if (life_step(start) != start).any() else 0.9 * start).requires_grad_()
    return partial(zero_loss, board, life_step, lr), {"board": board}


def _play(start: Tensor, lr: float, steps: int) -> _Run:
    board = start.clone().requires_grad_()
    expected, played = live_cells(start), _Run([start > 0.5], 0, 0.0)
    optimizer = torch.optim.SGD([board], lr=max(lr, 0.0))  # zero_loss names a bad lr
    for _ in range(steps):
        loss = take_step(optimizer, zero_loss(board, life_step, lr))
        expected = oracles.life_generation(expected, *board.shape)
        played.boards.append(board > 0.5)
        played.cell_errors += len(live_cells(board) ^ expected)
        played.largest_loss = max(played.largest_loss, loss)
    return played
