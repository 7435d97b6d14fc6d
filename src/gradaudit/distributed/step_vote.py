"""Makes all ranks decide alike on a step, through the process group's key-value store.

It needs no collective, so it cannot get out of turn with the user's, and a rank that has left
the run is not waited for.
"""

import json
import math
import time
from dataclasses import replace

from gradaudit.distributed.registry import RankRegistry, wait_until
from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError
from gradaudit.watching.verdict import Decision


class StepVote:
    """``subject`` is what every rank must have to take part: a guard, or a capture."""

    def __init__(self, registry: RankRegistry, subject: str = "guard") -> None:
        self._registry, self._store, self._subject = registry, registry.store, subject
        self._votes = self._joins = self._gone = 0
        self._keys_to_delete: list[str] = []
        registry.sign(subject)

    def vote(self, own: Decision) -> Decision:
        """Wait for every rank. Return the first refusal for an error, or else any refusal."""
        rank = self._registry.rank
        text = None if own.kind == "apply" else json.dumps(vars(replace(own, rank=rank)))
        first = self.first_objection(text, own.is_for_an_error)
        return own if first is None else Decision(**json.loads(first))

    def first_objection(
        self, own: str | None, is_for_an_error: bool, patience: float = math.inf
    ) -> str | None:
        """Wait for every rank. Return the first objection for an error, or else any."""
        registry = self._registry
        if self._joins != registry.joins:  # the ranks have voted unequally often within it
            self._joins, self._votes, self._gone = registry.joins, 0, 0
        topic = f"{self._subject}/{self._joins}/{self._votes}"
        self._votes += 1
        error_key, doubt_key = f"{topic}/error", f"{topic}/doubt"
        if own is not None:
            self._store.compare_set(error_key if is_for_an_error else doubt_key, "", own)
        is_first, has_objections = self._count(topic, own is not None, patience)
        # All ranks have come to this vote, so they have read the last one.
        for key in self._keys_to_delete:
            self._store.delete_key(key)
        keys = [topic, error_key, doubt_key] if has_objections else [topic]
        self._keys_to_delete = keys if is_first else []
        if not has_objections:
            return None
        return str(self._store.get(error_key if registry.has(error_key) else doubt_key).decode())

    def withdraw(self) -> None:
        """Take part no more. Whoever waits for this rank then gets an error."""
        self._registry.sign(f"{self._subject}/withdrawn")

    def _count(self, topic: str, objects: bool, patience: float) -> tuple[bool, bool]:
        """Vote and wait. Return whether this rank was the first, and whether any has objected.

        One counter holds both numbers, so that a step without objections takes one message.
        """
        base, start = self._registry.size + 1, time.monotonic()
        count = first_count = self._store.add(topic, 1 + base * objects)

        def all_have_voted() -> bool:
            nonlocal count
            if count % base + self._gone < self._registry.size:
                count = self._store.add(topic, 0)
            return bool(count % base + self._gone >= self._registry.size)

        while not wait_until(all_have_voted, thresholds.POLL_SECONDS):
            self._look_for_the_absent(time.monotonic() - start, patience)
        return first_count % base == 1, count >= base

    def _look_for_the_absent(self, seconds: float, patience: float) -> None:
        registry, subject = self._registry, self._subject
        if seconds > thresholds.PATIENCE_SECONDS and registry.count(subject) < registry.size:
            rank = min(set(range(registry.size)) - registry.signed(subject).keys())
            raise UsageError(f"rank {rank} has no {subject}; a {subject} must be on every rank")
        is_late = seconds > min(patience, self._store.timeout.total_seconds())
        if is_late or registry.count(f"{subject}/withdrawn"):
            raise UsageError(
                f"a rank has not come to this step; under a {subject} all must step alike"
            )
        self._gone = len(registry.signed("finished").keys() | registry.ran_out().keys())
