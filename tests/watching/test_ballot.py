"""Ranks as threads, on a store in memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from gradaudit import UsageError
from gradaudit.watching.ballot import Ballot


def test_all_hear_the_same_objections_and_the_store_stays_small():
    store = dist.HashStore()

    def votes(rank):
        ballot = Ballot(store, rank, 3)
        return [ballot.vote(f"no {step}" if step % 5 == rank else None) for step in range(20)]

    with ThreadPoolExecutor(3) as pool:
        heard = list(pool.map(votes, range(3)))
    expected = [{step % 5: f"no {step}"} if step % 5 < 3 else {} for step in range(20)]
    assert heard == [expected] * 3
    assert store.num_keys() == 3 + 1


def test_a_rank_that_has_left_is_not_waited_for():
    store = dist.HashStore()
    Ballot(store, 1, 2)
    store.set("finished/1", "")
    assert Ballot(store, 0, 2).vote("no") == {0: "no"}


def test_a_rank_without_a_guard_is_an_error(monkeypatch):
    monkeypatch.setattr("gradaudit.numerics.thresholds.PATIENCE_SECONDS", 0.0)
    with pytest.raises(UsageError, match="rank 1 has no guard"):
        Ballot(dist.HashStore(), 0, 2).vote(None)
