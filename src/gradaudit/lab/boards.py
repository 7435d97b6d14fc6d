"""Shows Life boards, in a terminal or as a GIF."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.live import Live
from rich.text import Text
from torch import Tensor

from gradaudit.lab.results import extra
from gradaudit.report.printable import printable

_FRAME_SECONDS = 0.1


def draw_boards(boards: Sequence[Tensor], captions: Sequence[str], ascii_only: bool = False) -> str:
    """Boards side by side, each under its caption."""
    alive, dead = ("##", ". ") if ascii_only else ("██", "· ")
    width = 2 * boards[0].shape[1]
    columns = [
        [caption.ljust(width), *("".join(alive if c > 0.5 else dead for c in row) for row in rows)]
        for caption, rows in zip(captions, (board.tolist() for board in boards), strict=True)
    ]
    return "\n".join("  ".join(parts).rstrip() for parts in zip(*columns, strict=True))


def animate(frames: Sequence[Sequence[Tensor]], names: Sequence[str], console: Console) -> None:
    """Play runs side by side. Each frame holds one board for each name."""
    with Live(console=console, auto_refresh=False) as live:
        for step, boards in enumerate(frames):
            captions = [f"{printable(name)}, step {step}" for name in names]
            picture = draw_boards(boards, captions, console.options.ascii_only)
            live.update(Text(picture, no_wrap=True), refresh=True)
            time.sleep(min(_FRAME_SECONDS, 5 / len(frames)))


def save_gif(frames: Sequence[Sequence[Tensor]], path: Path) -> None:
    image = extra("PIL.Image", "--gif")
    scale = max(1, 200 // len(frames[0][0]))
    pictures = []
    for boards in frames:
        strip = torch.cat([F.pad((b > 0.5).byte(), (1, 1, 1, 1), value=2) for b in boards], dim=1)
        pixels = strip.repeat_interleave(scale, 0).repeat_interleave(scale, 1)
        pictures.append(image.fromarray(pixels.cpu().numpy()))
        pictures[-1].putpalette([255, 255, 255, 31, 78, 140, 228, 231, 236])
    first, *rest = pictures
    first.save(
        path, "GIF", save_all=True, append_images=rest, duration=1000 * _FRAME_SECONDS, loop=0
    )
