"""What the processes of one run of a compared program are told, and how they say they are done."""

from dataclasses import dataclass
from pathlib import Path

_RUNNING, _DONE = "running", ".done"


class ProgramError(Exception):
    """A program has failed. ``output`` is the end of what it printed."""

    def __init__(self, message: str, output: list[str]) -> None:
        super().__init__(message)
        self.output = output


@dataclass(frozen=True)
class Launch:
    folder: Path  # for this run's own files
    steps: int
    # The folder of the reference's first run. Every other run takes its gradients and weights from
    # there once it has stored its own, so that no difference is carried into a later step.
    leader: Path | None = None
    is_eager: bool = False
    jitter: tuple[int, int] | None = None  # its seed and sign

    def begin(self) -> None:
        self.folder.mkdir()
        (self.folder / _RUNNING).touch()

    def end(self) -> None:
        (self.folder / _RUNNING).unlink(missing_ok=True)

    @property
    def has_ended(self) -> bool:
        """True also once the command has been killed, since its folder goes with it."""
        return not (self.folder / _RUNNING).exists()

    def mark_done(self, rank: int, ranks: int) -> None:
        """``ranks`` is how many must be done before the program can be ended."""
        (self.folder / f"{rank}-{ranks}{_DONE}").touch()

    @property
    def is_done(self) -> bool:
        needed = [int(path.stem.partition("-")[2]) for path in self.folder.glob(f"*{_DONE}")]
        return bool(needed) and len(needed) >= min(needed)
