"""Who takes part, as the process group's key-value store has it. Each question is one message."""

import time
from collections.abc import Callable
from typing import Any

from gradaudit.numerics import thresholds

_FIRST_POLL_SECONDS = 5e-5  # ranks reach a step together, so a vote is seldom waited for


class RankRegistry:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.joins = 0  # how many of DDP's join() blocks have ended
        self.sign("present")

    @property
    def patience(self) -> float:
        """Well within the user's timeout, since another rank may be in a collective meanwhile."""
        timeout: float = self.store.timeout.total_seconds()
        return min(thresholds.PATIENCE_SECONDS, timeout / 4)

    def sign(self, name: str, remark: object = "") -> int:
        """Put this rank on a list. Return how many are on it."""
        self.store.append(f"{name}/list", f"{self.rank}:{remark} ")
        return int(self.store.add(name, 1))

    def count(self, name: str) -> int:
        return int(self.store.add(name, 0))

    def signed(self, name: str) -> dict[int, str]:
        """Return the ranks on a list, with their remarks. It grows with them, so read it seldom."""
        lines = self.store.get(f"{name}/list").decode().split() if self.count(name) else []
        return {int(rank): remark for rank, _, remark in (line.partition(":") for line in lines)}

    def has(self, key: str) -> bool:
        return bool(self.store.check([key]))

    def run_out(self, steps: int) -> None:
        """Say that this rank has no more batches within ``join()``, and only shadows the others."""
        self.sign(f"joined/{self.joins}", steps)

    def ran_out(self) -> dict[int, int]:
        """Return the ranks that have run out of batches, each with the steps that it took."""
        return {rank: int(steps) for rank, steps in self.signed(f"joined/{self.joins}").items()}


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Poll until the condition holds or time is up. Ranks mostly come together, so begin fast."""
    deadline, pause = time.monotonic() + seconds, _FIRST_POLL_SECONDS
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, thresholds.POLL_SECONDS)
    return True
