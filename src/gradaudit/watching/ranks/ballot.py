"""Makes all ranks decide alike on a step, through the process group's key-value store.

It needs no collective, so it cannot get out of turn with the user's, and a rank that has left
the run is not waited for.
"""

import json
import time
from typing import Any

from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError
from gradaudit.watching.ranks.roll import Roll, wait_until


class Ballot:
    def __init__(self, roll: Roll) -> None:
        self._roll, self._store = roll, roll.store
        self._votes = self._joins = self._gone = 0
        self._keys_to_delete: list[str] = []
        roll.sign("guards")

    def vote(self, objection: object | None, is_error: bool = False) -> tuple[int, Any] | None:
        """Wait for every rank. Return one objection with its rank: an error's, if there is one."""
        roll = self._roll
        if self._joins != roll.joins:  # the ranks have voted unequally often within it
            self._joins, self._votes, self._gone = roll.joins, 0, 0
        topic = f"vote/{self._joins}/{self._votes}"
        self._votes += 1
        error_key, doubt_key = f"{topic}/error", f"{topic}/doubt"
        if objection is not None:
            key = error_key if is_error else doubt_key
            self._store.compare_set(key, "", json.dumps([roll.rank, objection]))
        is_first, has_objections = self._count(topic, objects=objection is not None)
        # All ranks have come to this vote, so they have read the last one.
        for key in self._keys_to_delete:
            self._store.delete_key(key)
        keys = [topic, error_key, doubt_key] if has_objections else [topic]
        self._keys_to_delete = keys if is_first else []
        if not has_objections:
            return None
        rank, first = json.loads(self._store.get(error_key if roll.has(error_key) else doubt_key))
        return rank, first

    def _count(self, topic: str, objects: bool) -> tuple[bool, bool]:
        """One counter holds both numbers, so that a step without objections takes one message."""
        base, start = self._roll.size + 1, time.monotonic()
        count = first_count = self._store.add(topic, 1 + base * objects)

        def all_have_voted() -> bool:
            nonlocal count
            if count % base + self._gone < self._roll.size:
                count = self._store.add(topic, 0)
            return bool(count % base + self._gone >= self._roll.size)

        while not wait_until(all_have_voted, thresholds.POLL_SECONDS):
            self._look_for_the_absent(time.monotonic() - start)
        return first_count % base == 1, count >= base

    def _look_for_the_absent(self, seconds: float) -> None:
        roll = self._roll
        if seconds > thresholds.PATIENCE_SECONDS and roll.count("guards") < roll.size:
            rank = min(set(range(roll.size)) - roll.signed("guards").keys())
            raise UsageError(f"rank {rank} has no guard; a guard must be on every rank")
        if seconds > self._store.timeout.total_seconds():
            raise UsageError("a rank has not come to this step; under a guard all must step alike")
        self._gone = len(roll.signed("finished").keys() | roll.ran_out().keys())
