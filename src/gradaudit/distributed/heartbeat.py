"""Tells a rank that has died in an audit from one that only takes longer over it.

Each rank has a counter in the store. It is odd while the rank is at work, and then keeps rising.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gradaudit.distributed.registry import RankRegistry

_HEARTBEAT_SECONDS = 0.25
SILENCE_SECONDS = 3.0  # after which a rank counts as dead; a garbage collection is over sooner


@contextmanager
def beating(registry: RankRegistry) -> Iterator[None]:
    """Let the others know that this rank is alive until the block ends."""
    key, has_ended = _key(registry.rank), threading.Event()

    def beat() -> None:
        with suppress(RuntimeError):  # the store has gone, which the audit will find out too
            while not has_ended.wait(_HEARTBEAT_SECONDS):
                registry.store.add(key, 2)

    thread = threading.Thread(target=beat, name="gradaudit heartbeat", daemon=True)
    registry.store.add(key, 1)
    try:
        thread.start()
        yield
    finally:
        has_ended.set()
        with suppress(RuntimeError):
            registry.store.add(key, 1)


class HeartbeatMonitor:
    """Listens to one other rank. Only this rank's clock is used."""

    def __init__(self, registry: RankRegistry, rank: int) -> None:
        self.has_stopped = False
        self._store, self._key = registry.store, _key(rank)
        self._count: int | None = None
        self._asked = self._heard = time.monotonic()

    def listen(self) -> None:
        now = time.monotonic()
        if now - self._asked < _HEARTBEAT_SECONDS:
            return
        self._asked, count = now, self._store.add(self._key, 0)
        if count != self._count or count % 2 == 0:
            self._count, self._heard = count, now
        self.has_stopped = now - self._heard > SILENCE_SECONDS


def _key(rank: int) -> str:
    return f"heartbeat/{rank}"
