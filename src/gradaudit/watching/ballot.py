"""Makes all ranks decide alike on a step, through the process group's key-value store.

It needs no collective, so it cannot get out of turn with the user's, and a rank that has left
the run is not waited for.
"""

import json
import time
from typing import Any

from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError


class Ballot:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._others = set(range(size)) - {rank}
        self._votes = 0
        self._keys_to_delete: list[str] = []
        store.set(f"votes/{rank}", "")

    def vote(self, objection: object | None) -> dict[int, Any]:
        """Wait for every rank, and return the objections by rank."""
        topic, own_key = f"vote/{self._votes}", f"vote/{self._votes}/{self._rank}"
        self._votes += 1
        if objection is not None:
            self._store.set(own_key, json.dumps(objection))
        objectors = self._count(topic, objects=objection is not None)
        # All ranks have come to this vote, so they have read the last one.
        for key in self._keys_to_delete:
            self._store.delete_key(key)
        self._keys_to_delete = [] if objection is None else [own_key]
        if self._rank < min(self._others, default=self._size):
            self._keys_to_delete.append(topic)
        if not objectors:
            return {}
        keys = {rank: f"{topic}/{rank}" for rank in range(self._size)}
        found = {rank: key for rank, key in keys.items() if self._store.check([key])}
        return {rank: json.loads(self._store.get(key)) for rank, key in found.items()}

    def _count(self, topic: str, objects: bool) -> int:
        """One counter holds both numbers, so that a step without objections takes one message."""
        base = self._size + 1
        objectors, voters = divmod(self._store.add(topic, 1 + base * objects), base)
        start, pause = time.monotonic(), thresholds.FIRST_POLL_SECONDS
        while voters <= len(self._others):
            time.sleep(pause)
            pause = min(2 * pause, thresholds.POLL_SECONDS)
            if pause == thresholds.POLL_SECONDS:
                self._look_for_the_absent(time.monotonic() - start)
            objectors, voters = divmod(self._store.add(topic, 0), base)
        return int(objectors)

    def _look_for_the_absent(self, seconds: float) -> None:
        if seconds > thresholds.PATIENCE_SECONDS:
            for rank in sorted(self._others):
                if not self._store.check([f"votes/{rank}"]):
                    raise UsageError(f"rank {rank} has no guard; a guard must be on every rank")
        if seconds > self._store.timeout.total_seconds():
            raise UsageError("a rank has not come to this step; under a guard all must step alike")
        self._others = {r for r in self._others if not self._store.check([f"finished/{r}"])}
