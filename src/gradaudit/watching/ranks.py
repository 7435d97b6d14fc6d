"""Lets ranks compare notes without a collective, so that none can ever wait on a failed one."""

import json
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import torch.distributed as dist
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import dot
from gradaudit.report.report import Report
from gradaudit.report.unchecked import Unchecked
from gradaudit.torch_api import private
from gradaudit.watching.ballot import Ballot

_watches = count()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def sketch(gradient: Tensor) -> list[float]:
    """A few random projections, the same on every rank, that stand for a gradient."""
    seeds = range(thresholds.SKETCH_SIZE)
    return [float(dot(gradient, draw(gradient, seed)).sum()) for seed in seeds]


class Ranks:
    """Messages through the process group's key-value store."""

    def __init__(self, unchecked: Unchecked, votes: bool = False) -> None:
        self._unchecked = unchecked
        self.rank, self._size = dist.get_rank(), dist.get_world_size()
        self._store = private.shared_store(f"gradaudit/{next(_watches)}")
        self._store.set(f"present/{self.rank}", "")
        self.ballot = Ballot(self._store, self.rank, self._size) if votes else None
        self._waiting: dict[str, Callable[[list[Any]], None]] = {}

    def compare(self, topic: str, message: Any, judge: Callable[[list[Any]], None]) -> None:
        """Post a message, and call ``judge`` with every rank's once they are all there."""
        self._store.set(f"{topic}/{self.rank}", json.dumps(message))
        if len(self._waiting) < thresholds.MOST_WAITING_COMPARISONS:
            self._waiting[topic] = judge
        else:
            self._unchecked.mark("gradients across ranks: too many steps wait for another rank")

    def poll(self) -> None:
        for topic in list(self._waiting):
            keys = [f"{topic}/{rank}" for rank in range(self._size)]
            if self._store.check(keys):
                self._waiting.pop(topic)([json.loads(self._store.get(key)) for key in keys])
                if self._store.add(f"{topic}/read", 1) == self._size:
                    for key in (*keys, f"{topic}/read"):
                        self._store.delete_key(key)

    def merged(self, own: Callable[[], Report], patient: bool) -> Report:
        """This rank's report together with those of the others that watch."""
        others = [r for r in range(self._size) if r != self.rank and self._has(f"present/{r}")]
        deadline = time.monotonic() + (thresholds.PATIENCE_SECONDS if patient else 0)

        def meet(point: str, message: str = "") -> list[int]:
            self._store.set(f"{point}/{self.rank}", message)
            while time.monotonic() < deadline and not all(
                self._has(f"{point}/{r}") for r in others
            ):
                time.sleep(thresholds.POLL_SECONDS)
            return [rank for rank in others if self._has(f"{point}/{rank}")]

        meet("finished")
        self.poll()
        report = own()
        arrived = meet("report", report.to_json())
        for rank in arrived:
            _absorb(report, Report.load(self._store.get(f"report/{rank}").decode()))
        for rank in set(range(self._size)) - {self.rank, *arrived}:
            report.coverage.notes.append(f"rank {rank} is not in this report")
        if self.rank:
            self._store.set(f"read/{self.rank}", "")
        else:
            meet("read")  # the store may live in this process
        return report

    def _has(self, key: str) -> bool:
        return bool(self._store.check([key]))


def _absorb(report: Report, other: Report) -> None:
    known = {(f.rule, f.severity, f.location, tuple(f.parameters)) for f in report.findings}
    for finding in other.findings:
        if (
            finding.rule,
            finding.severity,
            finding.location,
            tuple(finding.parameters),
        ) not in known:
            report.findings.append(finding)
    report.unchecked += [item for item in other.unchecked if item not in report.unchecked]
    refused = {refusal.step: refusal for refusal in (*other.refused, *report.refused)}
    report.refused = [refused[step] for step in sorted(refused)]
