"""Ranks as threads, on a store in memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from gradaudit import UsageError
from gradaudit.distributed.registry import RankRegistry
from gradaudit.distributed.step_vote import StepVote
from gradaudit.watching.verdict import APPLY, Decision


def skip(reason, rank=None):
    return Decision("skip", reason, rank=rank)


def test_all_hear_the_same_objection_and_the_store_stays_small():
    store = dist.HashStore()
    voters = [StepVote(RankRegistry(store, rank, 3)) for rank in range(3)]
    keys_at_first = store.num_keys()

    def votes(rank):
        return [voters[rank].vote(skip(f"no {n}") if n % 5 == rank else APPLY) for n in range(20)]

    with ThreadPoolExecutor(3) as pool:
        heard = list(pool.map(votes, range(3)))
    expected = [skip(f"no {step}", step % 5) if step % 5 < 3 else APPLY for step in range(20)]
    assert heard == [expected] * 3
    assert store.num_keys() <= keys_at_first + 3


def test_an_error_outweighs_a_doubt():
    store = dist.HashStore()

    def vote(rank):
        return StepVote(RankRegistry(store, rank, 3)).vote(
            Decision("skip", f"from {rank}", rank == 2)
        )

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(vote, range(3))) == [Decision("skip", "from 2", True, 2)] * 3


@pytest.mark.parametrize(
    "leave", [lambda registry: registry.sign("finished"), lambda registry: registry.run_out(0)]
)
def test_a_rank_that_has_left_is_not_waited_for(leave):
    store = dist.HashStore()
    leave(RankRegistry(store, 1, 2))
    assert StepVote(RankRegistry(store, 0, 2)).vote(skip("no")) == skip("no", 0)


def test_a_rank_without_a_guard_is_an_error(monkeypatch):
    monkeypatch.setattr("gradaudit.numerics.thresholds.PATIENCE_SECONDS", 0.0)
    with pytest.raises(UsageError, match="rank 1 has no guard"):
        StepVote(RankRegistry(dist.HashStore(), 0, 2)).vote(APPLY)


def test_no_rank_waits_for_one_that_has_given_up_on_captures():
    store = dist.HashStore()
    first, second = (StepVote(RankRegistry(store, rank, 2), "capture") for rank in range(2))
    with pytest.raises(UsageError, match="has not come to this step"):
        first.first_objection(None, False, patience=0.01)
    first.withdraw()
    assert second.first_objection("a spike", False) == "a spike"
    with pytest.raises(UsageError, match="has not come to this step"):
        second.first_objection(None, True)
