"""This rank's ways of talking to the others."""

from itertools import count

import torch.distributed as dist

from gradaudit.report.unchecked import Unchecked
from gradaudit.torch_api import distributed
from gradaudit.watching.ranks.ballot import Ballot
from gradaudit.watching.ranks.comparisons import Comparisons
from gradaudit.watching.ranks.lockstep import Lockstep
from gradaudit.watching.ranks.roll import Roll

_watches = count()


class Ranks:
    def __init__(self, unchecked: Unchecked, votes: bool) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        store = distributed.shared_store(f"gradaudit/{next(_watches)}")
        self.roll = Roll(store, self.rank, self.size)
        self.comparisons = Comparisons(self.roll, unchecked)
        self.lockstep = Lockstep(self.roll)
        self.ballot = Ballot(self.roll) if votes else None


def is_distributed() -> bool:
    return distributed.world_size() > 1
