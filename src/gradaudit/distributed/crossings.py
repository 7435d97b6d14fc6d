"""What an audit has seen of how one rank's loss depends on the others."""

from dataclasses import dataclass, field

from torch import Tensor

from gradaudit.distributed.statement import Message
from gradaudit.numerics import thresholds
from gradaudit.tape.origin import Origin


@dataclass
class Site:
    """A line at which a gradient may have gone wrong between ranks."""

    rule: str
    origin: Origin
    label: str
    upstream: int  # a bit for each weight whose gradient passes through it
    ratio: float | None = None  # of the gradient that it passed on to the true one
    meets: str | None = None  # the weight that a value meets here, with no collective before it
    scales: bool = False  # its backward multiplies the gradient by a constant


@dataclass
class Crossings:
    loss: float
    multipliers: list[float] = field(default_factory=list)
    groups: set[int] = field(default_factory=set)
    bits: dict[str, int] = field(default_factory=dict)  # of the weights
    regions: dict[str, int] = field(default_factory=dict)
    sites: list[Site] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    scaled: set[str] = field(default_factory=set)  # the weights behind a factor in backward
    # For each weight a sketch and its noise; None if the rank's own backward needs no other's.
    true: dict[str, tuple[Tensor, float]] | None = None

    def suspect(self, names: list[str], shards: list[str], ratio: float | None) -> Site | None:
        """Return the site that most of these weights lie behind: a scaling, or with fewest others.

        Without a ``ratio`` a sum is known to be missing, so no site that has one is meant.
        """
        wrong, own = sum(self.bits.get(name, 0) for name in set(names)), set(shards)

        def likelihood(site: Site) -> tuple[int, bool, int, float]:
            off = thresholds.USELESS_ERROR_SHARE if site.meets else 1.0
            if site.ratio is not None and ratio is not None:
                off = abs(site.ratio / ratio - 1)
            behind = site.upstream
            return (behind & wrong).bit_count(), site.scales, -(behind & ~wrong).bit_count(), off

        sites = [s for s in self.sites if s.meets in own or (s.meets is None and ratio is not None)]
        return max((s for s in sites if s.upstream & wrong), key=likelihood, default=None)
