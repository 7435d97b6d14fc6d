"""Brings the ranks' statements of a step before one judge, without a collective.

Each rank posts its own, and the last to do so judges and posts an answer for each. So no rank
waits for another, and the messages grow in proportion to the ranks.
"""

from collections.abc import Callable, Iterable

import msgspec

from gradaudit.distributed.judge import judge
from gradaudit.distributed.registry import RankRegistry, wait_until
from gradaudit.distributed.statement import Answer, Statement
from gradaudit.report.unchecked import Unchecked

_MOST_WAITING_COMPARISONS = 64

_TOO_MANY = "gradients across ranks: too many steps wait for another rank"
_NO_ANSWER = "gradients across ranks: a step was not compared, since a rank did not answer"


class Comparisons:
    def __init__(self, registry: RankRegistry, unchecked: Unchecked) -> None:
        self._registry, self._store, self._unchecked = registry, registry.store, unchecked
        self._waiting: dict[str, Callable[[Answer], None]] = {}

    def post(
        self, step: int, subject: str, statement: Statement, on_answer: Callable[[Answer], None]
    ) -> None:
        """``on_answer`` gets the answer in a later ``poll``."""
        registry = self._registry
        if len(self._waiting) >= _MOST_WAITING_COMPARISONS:
            self._unchecked.mark(_TOO_MANY, step)
            return
        topic = f"step/{step}/{subject}"
        self._waiting[topic] = on_answer
        self._store.set(f"{topic}/{registry.rank}", msgspec.msgpack.encode(statement))
        # A rank that has run out of batches has said so before this step's average could finish.
        out = {rank for rank, steps in registry.ran_out().items() if steps <= step}
        if self._store.add(topic, 1) == registry.size - len(out):
            self._judge(topic, set(range(registry.size)) - out, is_complete=True)

    def poll(self) -> None:
        for topic in list(self._waiting):
            key = f"{topic}/answer/{self._registry.rank}"
            if self._registry.has(key):
                answer = msgspec.msgpack.decode(self._store.get(key), type=Answer)
                self._store.delete_key(key)
                self._waiting.pop(topic)(answer)

    def wait_for_the_latest(self) -> None:
        """Wait for the last statement's answer, since a guard must know before the weights move."""
        latest = next(reversed(self._waiting), None)
        if not self._wait(lambda: latest not in self._waiting):
            self._unchecked.mark(_NO_ANSWER)

    def finish(self, is_patient: bool) -> None:
        """Judge the statements that there are, since no more will come."""
        self.poll()
        for topic in list(self._waiting) if is_patient else ():
            posted = self._registry.count(topic)
            if 0 < posted < self._registry.size and self._store.add(f"{topic}/judge", 1) == 1:
                ranks = [
                    r for r in range(self._registry.size) if self._registry.has(f"{topic}/{r}")
                ]
                self._judge(topic, ranks, is_complete=False)
        if self._waiting and not (is_patient and self._wait(lambda: not self._waiting)):
            self._unchecked.mark(_NO_ANSWER)

    def _wait(self, is_answered: Callable[[], bool]) -> bool:
        def poll() -> bool:
            self.poll()
            return is_answered()

        return wait_until(poll, self._registry.patience)

    def _judge(self, topic: str, ranks: Iterable[int], is_complete: bool) -> None:
        keys = {rank: f"{topic}/{rank}" for rank in sorted(ranks)}
        answers = dict.fromkeys(keys, Answer(unchecked=[_NO_ANSWER]))
        with self._unchecked.guard("gradients across ranks"):
            statements = {
                rank: msgspec.msgpack.decode(self._store.get(key), type=Statement)
                for rank, key in keys.items()
            }
            answers = judge(statements, is_complete)
        for rank, answer in answers.items():
            self._store.set(f"{topic}/answer/{rank}", msgspec.msgpack.encode(answer))
        for key in (*keys.values(), topic):
            self._store.delete_key(key)
