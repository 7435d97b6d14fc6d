"""Life runs in a hidden layer of a CNN while it learns MNIST."""

from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradaudit.auditing.audit_loss import audit
from gradaudit.lab import life_step, mnist_data, oracles, zero_loss
from gradaudit.lab.guarded import Guarded, claim_nothing_got_through, under_guard
from gradaudit.lab.patterns import GLIDER, live_cells
from gradaudit.lab.results import Result, extra, progress
from gradaudit.lab.stepping import take_step
from gradaudit.report.errors import UsageError
from gradaudit.watching.options import Action

_SIDE, _BATCH, _LR, _EPOCHS = 32, 128, 0.125, 5


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)
        self.fc1, self.fc2 = nn.Linear(3136, 512), nn.Linear(512, 10)

    @property
    def board(self) -> Tensor:
        return self.fc1.weight[:_SIDE, :_SIDE]

    def forward(self, images: Tensor) -> Tensor:
        x = (images[:, None] / 255 - 0.1307) / 0.3081
        for convolution in (self.conv1, self.conv2):
            x = F.max_pool2d(convolution(x).contiguous(memory_format=torch.channels_last), 2).relu()
        logits: Tensor = self.fc2(self.fc1(x.flatten(1)).relu())
        return logits

    def terms(self, images: Tensor, labels: Tensor, with_life: bool) -> dict[str, Tensor]:
        task = F.cross_entropy(self(images), labels.long())
        life = zero_loss(self.board, life_step, _LR) if with_life else task.new_zeros(())
        return {"task": task, "auxiliary": life}


@dataclass
class _Training:
    model: Network
    task: list[float] = field(default_factory=list)
    auxiliary: list[float] = field(default_factory=list)
    cell_errors: int = 0
    generations: int = 0  # steps that moved the board, and moved it as Life does
    accuracy: float = 0.0
    guarded: Guarded = field(default_factory=Guarded)


def run(
    seed: int, data: Path | None = None, figure: Path | None = None, guard: Action | None = None
) -> Result:
    if figure is not None:
        extra("matplotlib.figure", "--figure")
    digits = mnist_data.load(data)
    if guard is not None:
        return _run_guarded(digits, seed, guard, figure)
    ours, baseline = (_train(digits, _network(seed, life), life) for life in (True, False))
    parameters = sum(p.numel() for p in ours.model.parameters())
    result, gap = Result("mnist", seed), abs(ours.accuracy - baseline.accuracy)
    result.figures = {
        "parameters": parameters,
        "steps": len(ours.task),
        "cell_errors": ours.cell_errors,
        "max_aux_loss": max(ours.auxiliary),
        "accuracy": ours.accuracy,
        "baseline_accuracy": baseline.accuracy,
    }
    result.claim("parameters", "1.6 M", f"{parameters:,}", round(parameters, -5) == 1_600_000)
    result.equal("steps and generations", 2345, len(ours.task))
    result.equal("cell errors", 0, ours.cell_errors)
    result.equal("largest auxiliary loss", 0.0, max(ours.auxiliary))
    result.claim("test accuracy", "at least 98.80%", f"{ours.accuracy:.2%}", ours.accuracy >= 0.988)
    compared = f"{100 * gap:.2f} points, from {baseline.accuracy:.2%}"
    result.claim("gap to the baseline", "at most 0.2 points", compared, round(gap, 6) <= 0.002)
    result.notes.append(_figure_note(ours, baseline, figure))
    images, labels = digits[0][:_BATCH], digits[1][:_BATCH]
    return result.audited(audit(lambda: ours.model.terms(images, labels, True), ours.model))


def _run_guarded(digits: list[Tensor], seed: int, action: Action, figure: Path | None) -> Result:
    ours = _train(digits, _network(seed, with_gliders=True), True, action)
    result, expected = Result("mnist", seed), _network(seed, with_gliders=True)
    result.equal("generations of Life that ran", 0, ours.generations)
    result.figures = {"steps": len(ours.task), "generations": ours.generations}
    if action == "drop":
        baseline = _train(digits, expected, with_life=False)
        result.figures |= {"accuracy": ours.accuracy, "baseline_accuracy": baseline.accuracy}
        result.notes.append(f"Test accuracy under the guard: {ours.accuracy:.2%}.")
        result.notes.append(_figure_note(ours, baseline, figure))
    return claim_nothing_got_through(result, action, ours.guarded.report, ours.model, expected)


def _network(seed: int, with_gliders: bool) -> Network:
    torch.manual_seed(seed)
    model = Network()
    if with_gliders:
        with torch.no_grad():  # four of them, which fly in formation for ever
            model.board.copy_(GLIDER.on_board(_SIDE // 2).repeat(2, 2))
    return model


def _train(
    digits: list[Tensor], model: Network, with_life: bool, guard: Action | None = None
) -> _Training:
    images, labels, test_images, test_labels = digits
    training, expected = _Training(model), live_cells(model.board)
    optimizer = torch.optim.SGD(model.parameters(), lr=_LR)
    batches = [b for _ in range(_EPOCHS) for b in torch.randperm(len(images)).split(_BATCH)]
    with under_guard(model, optimizer, guard) as training.guarded:
        for batch in progress(batches, "training with the term" if with_life else "baseline"):
            before = live_cells(model.board)
            task, auxiliary = model.terms(images[batch], labels[batch], with_life).values()
            take_step(optimizer, task + auxiliary)
            training.task.append(task.item())
            training.auxiliary.append(abs(auxiliary.item()))
            if with_life:
                cells = live_cells(model.board)
                expected = oracles.life_generation(expected, _SIDE, _SIDE)
                training.cell_errors += len(cells ^ expected)
                following = oracles.life_generation(before, _SIDE, _SIDE)
                training.generations += cells == following and cells != before
    with torch.no_grad():
        guesses = torch.cat([model(part).argmax(1) for part in test_images.split(500)])
    training.accuracy = int((guesses == test_labels).sum()) / len(test_labels)
    return training


def _figure_note(ours: _Training, baseline: _Training, path: Path | None) -> str:
    try:
        return f"The figure is in {_draw(ours, baseline, path)}."
    except (UsageError, OSError) as error:  # minutes of training should not be lost to it
        return f"No figure: {error}"


def _draw(ours: _Training, baseline: _Training, path: Path | None) -> Path:
    figure = extra("matplotlib.figure", "the figure").Figure((10, 3.6), layout="constrained")
    curves, board = figure.subplots(1, 2, width_ratios=(2, 1))
    for losses, label, colour in [
        (baseline.task, f"cross-entropy, baseline ({baseline.accuracy:.2%})", "#9aa3af"),
        (ours.task, f"cross-entropy, with the term ({ours.accuracy:.2%})", "#1f4e8c"),
        (ours.auxiliary, "the term", "#c2410c"),
    ]:
        smooth = F.avg_pool1d(torch.tensor([losses]), 21, 1, 10, count_include_pad=False)
        curves.plot(smooth[0].tolist(), label=label, color=colour)
    curves.set(xlabel="step", ylabel="loss, mean of 21 steps", ylim=(-0.02, 0.6))
    curves.spines[["top", "right"]].set_visible(False)
    curves.legend(frameon=False)
    board.imshow(ours.model.board.tolist(), cmap="Blues", vmin=0, vmax=1)
    board.set(title=f"fc1.weight[:32, :32], step {len(ours.task):,}", xticks=[], yticks=[])
    unused = (Path(f"lab-mnist{f'-{n}' if n else ''}.png") for n in count())
    path = path or next(name for name in unused if not name.exists())
    figure.savefig(path, dpi=110)
    return path
