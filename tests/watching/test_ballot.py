"""Ranks as threads, on a store in memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from gradaudit import UsageError
from gradaudit.watching.ranks.ballot import Ballot
from gradaudit.watching.ranks.roll import Roll


def test_all_hear_the_same_objection_and_the_store_stays_small():
    store = dist.HashStore()
    ballots = [Ballot(Roll(store, rank, 3)) for rank in range(3)]
    keys_at_first = store.num_keys()

    def votes(rank):
        return [ballots[rank].vote(f"no {n}" if n % 5 == rank else None) for n in range(20)]

    with ThreadPoolExecutor(3) as pool:
        heard = list(pool.map(votes, range(3)))
    expected = [(step % 5, f"no {step}") if step % 5 < 3 else None for step in range(20)]
    assert heard == [expected] * 3
    assert store.num_keys() <= keys_at_first + 3


def test_an_error_outweighs_a_doubt():
    store = dist.HashStore()

    def vote(rank):
        return Ballot(Roll(store, rank, 3)).vote(f"from {rank}", is_error=rank == 2)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(vote, range(3))) == [(2, "from 2")] * 3


@pytest.mark.parametrize(
    "leave", [lambda roll: roll.sign("finished"), lambda roll: roll.run_out(0)]
)
def test_a_rank_that_has_left_is_not_waited_for(leave):
    store = dist.HashStore()
    leave(Roll(store, 1, 2))
    assert Ballot(Roll(store, 0, 2)).vote("no") == (0, "no")


def test_a_rank_without_a_guard_is_an_error(monkeypatch):
    monkeypatch.setattr("gradaudit.numerics.thresholds.PATIENCE_SECONDS", 0.0)
    with pytest.raises(UsageError, match="rank 1 has no guard"):
        Ballot(Roll(dist.HashStore(), 0, 2)).vote(None)
