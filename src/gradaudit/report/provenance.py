"""What the report of a run vouches for, and what ``verify`` holds a checkpoint against."""

from dataclasses import dataclass, field, replace
from typing import Literal

from gradaudit.report.finding import Box

Moment = Literal["start", "checkpoint", "end"]


@dataclass(frozen=True)
class Digest:
    """The SHA-256 of a tensor's elements, in row-major order. A shard has its ``part``."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    sha256: str
    part: Box = ()


@dataclass(frozen=True)
class Snapshot:
    """A model's parameters and persistent buffers, after ``step`` steps of the run.

    ``gap`` names a change of them before this moment that no judged step accounts for.
    """

    moment: Moment
    step: int
    digests: tuple[Digest, ...]
    gap: str = ""

    @property
    def title(self) -> str:
        if self.moment == "start":
            return "the start" + (f", at step {self.step:,}" if self.step else "")
        where = "the end" if self.moment == "end" else "a checkpoint"
        return f"{where}, after {self.step:,} step{'s' * (self.step != 1)}"


@dataclass
class WeightHistory:
    """The snapshots of one trained model. The ranks of one job give it the same ``key``."""

    key: str
    model: str  # its class
    snapshots: list[Snapshot] = field(default_factory=list)
    dropped: int = 0  # checkpoints, in a run that has made very many


@dataclass(frozen=True)
class Load:
    """The calls of ``load_state_dict`` from one line."""

    into: str  # the class of the module or optimizer
    place: str
    step: int  # of the first
    count: int = 1


@dataclass(frozen=True)
class Breach:
    """The first error that may have reached the weights."""

    step: int
    reason: str


@dataclass
class Provenance:
    guard: Literal["stop", "skip", "drop"] | None = None  # its action; None for a watch
    trust: list[str] = field(default_factory=list)  # whose intended marks counted
    self_excused: list[str] = field(default_factory=list)  # installed ones, by default trust alone
    accept: list[str] = field(default_factory=list)  # the entries in force, with their reasons
    known_mismatches: bool = True  # whether the list of those was in use
    packages: dict[str, str] = field(default_factory=dict)  # whose code computed the loss
    loads: list[Load] = field(default_factory=list)
    breach: Breach | None = None
    weights: list[WeightHistory] = field(default_factory=list)

    def joined(self, other: "Provenance") -> "Provenance":
        """Return what this and another process vouch for together."""
        histories = {history.key: history for history in self.weights}
        for theirs in other.weights:
            ours = histories.get(theirs.key, theirs)
            histories[theirs.key] = replace(ours, snapshots=_joined(ours, theirs))
        breaches = filter(None, (self.breach, other.breach))
        return Provenance(
            self.guard and other.guard,
            list(dict.fromkeys(self.trust + other.trust)),
            list(dict.fromkeys(self.self_excused + other.self_excused)),
            list(dict.fromkeys(self.accept + other.accept)),
            self.known_mismatches or other.known_mismatches,
            dict(sorted((other.packages | self.packages).items())),
            list(dict.fromkeys(self.loads + other.loads)),
            min(breaches, key=lambda breach: breach.step, default=None),
            list(histories.values()),
        )


def _joined(ours: WeightHistory, theirs: WeightHistory) -> list[Snapshot]:
    """Put together the shards that two ranks hold at the same moments."""
    snapshots = {(each.moment, each.step): each for each in ours.snapshots}
    for other in theirs.snapshots:
        own = snapshots.get((other.moment, other.step), other)
        digests = tuple(dict.fromkeys(own.digests + other.digests))
        snapshots[other.moment, other.step] = replace(
            own, digests=digests, gap=own.gap or other.gap
        )
    return list(snapshots.values())
