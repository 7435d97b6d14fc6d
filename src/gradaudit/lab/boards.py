"""Shows a Life board in a terminal."""

from collections.abc import Sequence

from torch import Tensor


def draw_boards(boards: Sequence[Tensor], captions: Sequence[str], ascii_only: bool = False) -> str:
    """Boards side by side, each under its caption."""
    alive, dead = ("##", ". ") if ascii_only else ("██", "· ")
    width = 2 * boards[0].shape[1]
    columns = [
        [caption.ljust(width), *("".join(alive if c > 0.5 else dead for c in row) for row in rows)]
        for caption, rows in zip(captions, (board.tolist() for board in boards), strict=True)
    ]
    return "\n".join("  ".join(parts).rstrip() for parts in zip(*columns, strict=True))
