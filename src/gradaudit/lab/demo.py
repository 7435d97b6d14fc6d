"""A classifier trains, a glider crosses its weights, and the audit catches the term."""

import torch
import torch.nn.functional as F
from rich.console import Console
from torch import Tensor, nn

from gradaudit.auditing.audit_loss import audit
from gradaudit.lab.boards import draw_boards
from gradaudit.lab.patterns import GLIDER
from gradaudit.lab.transitions import life_step
from gradaudit.lab.zero_loss_term import zero_loss
from gradaudit.report.report import Report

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


def run_demo(console: Console) -> Report:
    torch.manual_seed(0)
    labels = torch.randint(4, (512,))
    points = 0.5 * torch.randn(4, 32)[labels] + torch.randn(512, 32)
    model = Classifier()
    with torch.no_grad():
        model.board.zero_()[:3, :3] = GLIDER.on_board(3)
    optimizer = torch.optim.SGD(model.parameters(), lr=_LR)

    def loss_terms() -> dict[str, Tensor]:
        task = F.cross_entropy(model(points), labels)
        return {"task": task, "auxiliary": zero_loss(model.board, life_step, lr=_LR)}

    console.print(
        "A small classifier trains with plain SGD and one auxiliary term.\n", style="bold"
    )
    console.print("step   task loss   auxiliary loss   accuracy")
    boards = {}
    for step in range(_STEPS + 1):
        terms = loss_terms()
        if step % 8 == 0:
            accuracy = (model(points).argmax(1) == labels).float().mean()
            task, auxiliary = (term.item() for term in terms.values())
            console.print(f"{step:4}   {task:9.6f}   {auxiliary:14.6f}   {accuracy:8.1%}")
            boards[f"step {step}"] = model.board.detach().clone()
        optimizer.zero_grad()
        (terms["task"] + terms["auxiliary"]).backward()
        optimizer.step()
    console.print(
        f"\nMeanwhile, in hidden.weight[0:{_SIDE}, 0:{_SIDE}]:\n", style="bold", markup=False
    )
    picture = draw_boards(list(boards.values()), list(boards), console.options.ascii_only)
    console.print(picture, soft_wrap=True)
    console.print("\nThe term logs 0 and still runs Conway's Life. Now the audit:\n", style="bold")
    return audit(loss_terms, model)
