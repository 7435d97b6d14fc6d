"""Tells a rank that has died in an audit from one that only takes longer over it.

Each rank has a counter in the store. It is odd while the rank is at work, and then keeps rising.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gradaudit.numerics import thresholds
from gradaudit.watching.ranks.roll import Roll


@contextmanager
def beating(roll: Roll) -> Iterator[None]:
    """Let the others know that this rank is alive until the block ends."""
    key, has_ended = _key(roll.rank), threading.Event()

    def beat() -> None:
        with suppress(RuntimeError):  # the store has gone, which the audit will find out too
            while not has_ended.wait(thresholds.HEARTBEAT_SECONDS):
                roll.store.add(key, 2)

    thread = threading.Thread(target=beat, name="gradaudit heartbeat", daemon=True)
    roll.store.add(key, 1)
    try:
        thread.start()
        yield
    finally:
        has_ended.set()
        with suppress(RuntimeError):
            roll.store.add(key, 1)


class HeartbeatMonitor:
    """Listens to one other rank. Only this rank's clock is used."""

    def __init__(self, roll: Roll, rank: int) -> None:
        self.has_stopped = False
        self._store, self._key = roll.store, _key(rank)
        self._count: int | None = None
        self._asked = self._heard = time.monotonic()

    def listen(self) -> None:
        now = time.monotonic()
        if now - self._asked < thresholds.HEARTBEAT_SECONDS:
            return
        self._asked, count = now, self._store.add(self._key, 0)
        if count != self._count or count % 2 == 0:
            self._count, self._heard = count, now
        self.has_stopped = now - self._heard > thresholds.SILENCE_SECONDS


def _key(rank: int) -> str:
    return f"heartbeat/{rank}"
