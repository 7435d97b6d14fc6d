"""A classifier trains, a glider crosses its weights, the audit catches it, a guard stops it."""

from contextlib import redirect_stderr
from io import StringIO

import torch
import torch.nn.functional as F
from rich.console import Console
from torch import Tensor, nn

from gradaudit.auditing.audit_loss import audit
from gradaudit.lab.boards import draw_boards
from gradaudit.lab.guarded import have_same_weights, under_guard
from gradaudit.lab.patterns import GLIDER
from gradaudit.lab.stepping import take_step
from gradaudit.lab.transitions import life_step
from gradaudit.lab.zero_loss_term import zero_loss
from gradaudit.report.report import Report
from gradaudit.views.terminal import show
from gradaudit.watching.options import Action

_SIDE = 9
_STEPS = 24
_LR = 0.25


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(32, 64)
        self.head = nn.Linear(64, 4)

    @property
    def board(self) -> Tensor:
        return self.hidden.weight[:_SIDE, :_SIDE]

    def forward(self, points: Tensor) -> Tensor:
        logits: Tensor = self.head(self.hidden(points).relu())
        return logits


class _Training:
    """The same model, data and glider each time."""

    def __init__(self, with_term: bool = True) -> None:
        torch.manual_seed(0)
        self._labels = torch.randint(4, (512,))
        self._points = 0.5 * torch.randn(4, 32)[self._labels] + torch.randn(512, 32)
        self.model, self._with_term = Classifier(), with_term
        with torch.no_grad():
            self.model.board.zero_()[:3, :3] = GLIDER.on_board(3)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=_LR)
        self._rows: list[str] = []
        self._boards: dict[str, Tensor] = {}

    def loss_terms(self) -> dict[str, Tensor]:
        task = F.cross_entropy(self.model(self._points), self._labels)
        if not self._with_term:
            return {"task": task, "auxiliary": task.new_zeros(())}
        return {"task": task, "auxiliary": zero_loss(self.model.board, life_step, lr=_LR)}

    def run(self, action: Action | None = None) -> Report:
        """Return the guard's report, if there is a guard."""
        with under_guard(self.model, self._optimizer, action) as guarded:
            for step in range(_STEPS + 1):
                terms = self.loss_terms()
                if step % 8 == 0:
                    self._log(step, terms)
                take_step(self._optimizer, terms["task"] + terms["auxiliary"])
        return guarded.report

    def show(self, console: Console) -> None:
        console.print("step   task loss   auxiliary loss   accuracy", *self._rows, sep="\n")
        where = f"\nMeanwhile, in hidden.weight[0:{_SIDE}, 0:{_SIDE}]:\n"
        console.print(where, style="bold", markup=False)
        boards, captions = list(self._boards.values()), list(self._boards)
        console.print(draw_boards(boards, captions, console.options.ascii_only), soft_wrap=True)

    def _log(self, step: int, terms: dict[str, Tensor]) -> None:
        accuracy = (self.model(self._points).argmax(1) == self._labels).float().mean()
        task, auxiliary = (term.item() for term in terms.values())
        self._rows.append(f"{step:4}   {task:9.6f}   {auxiliary:14.6f}   {accuracy:8.1%}")
        self._boards[f"step {step}"] = self.model.board.detach().clone()


def run_demo(console: Console) -> tuple[Report, bool]:
    """Return the audit's report, and whether the audit and the guard have both done their job."""
    console.print(
        "A small classifier trains with plain SGD and one auxiliary term.\n", style="bold"
    )
    unguarded = _Training()
    unguarded.run()
    unguarded.show(console)
    console.print("\nThe term logs 0 and still runs Conway's Life. Now the audit:\n", style="bold")
    report = audit(unguarded.loss_terms, unguarded.model)
    show(report, console)
    is_caught = any(finding.rule == "phantom-gradient" for finding in report.findings)
    return report, _show_guard(console) and is_caught


def _show_guard(console: Console) -> bool:
    console.print('\nThe same loop under gradaudit.guard(action="drop"):\n', style="bold")
    guarded, baseline = _Training(), _Training(with_term=False)
    with redirect_stderr(StringIO()):  # the refusals are summed up below
        refused = guarded.run("drop").refused
    baseline.run()
    guarded.show(console)
    same = have_same_weights(guarded.model, baseline.model)
    console.print(f"\nThe guard cut the term from {len(refused)} of {_STEPS + 1} steps.")
    if same:
        ending = "The glider is stopped: every weight is as in a run without the term."
    else:
        ending = "The weights differ from those of a run without the term."
    console.print(ending, style="bold", soft_wrap=True)
    return same
