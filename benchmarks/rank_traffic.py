"""What one compared step sends through the key-value store, simulated for many ranks.

python -m benchmarks.rank_traffic

The ranks take turns in one process, with the product's own code and a store that counts. They
average the gradients of 291 tensors, as many as Llama 3 8B has.
"""

import time
from collections import Counter

import numpy as np
import torch.distributed as dist

from gradaudit.distributed.comparisons import Comparisons
from gradaudit.distributed.registry import RankRegistry
from gradaudit.distributed.statement import ParameterEntry, Statement, packed
from gradaudit.numerics import thresholds
from gradaudit.report.unchecked import Unchecked

TENSORS = 291


class CountingStore:
    def __init__(self):
        self.counts, self._store = Counter(), dist.HashStore()

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self._store, name)(*arguments)
            texts = [item for item in (*arguments, result) if isinstance(item, str | bytes)]
            texts += arguments[0] if name == "check" else []
            self.counts.update(messages=1, bytes=sum(map(len, texts)))
            return result

        return call


def statements(ranks, tensors):
    generator = np.random.default_rng(0)
    weights = list(map(packed, generator.normal(size=(tensors, thresholds.SKETCH_SIZE))))
    delivered = generator.normal(size=(ranks, tensors, thresholds.SKETCH_SIZE))
    means = list(map(packed, delivered.mean(0)))
    for rank in range(ranks):
        entries = []
        for n, (weight, mean, own) in enumerate(zip(weights, means, delivered[rank], strict=True)):
            entry = ParameterEntry(
                f"model.layers.{n}.weight", weight, weight, mean, rank, rank, False, 0
            )
            entry.delivered, entry.gross = packed(own), float(np.linalg.norm(own))
            entry.after, entry.whole_after = mean, rank
            entries.append(entry)
        yield Statement(entries)


def checked_step(ranks, tensors=TENSORS):
    """The messages, their bytes, and the seconds of the rank that judges."""
    store, unchecked, answers = CountingStore(), Unchecked(), []
    everyone = [Comparisons(RankRegistry(store, rank, ranks), unchecked) for rank in range(ranks)]
    store.counts.clear()
    for comparisons, statement in zip(everyone, statements(ranks, tensors), strict=True):
        start = time.perf_counter()
        comparisons.post(0, "0", statement, answers.append)
        seconds = time.perf_counter() - start
        comparisons.poll()
    for comparisons in everyone:
        comparisons.poll()
    assert len(answers) == ranks and not any(a.problems or a.unchecked for a in answers)
    return store.counts["messages"], store.counts["bytes"], seconds


if __name__ == "__main__":
    print("| Ranks | Messages | MB | kB for each rank | Seconds to judge |\n|---|---|---|---|---|")
    for ranks in (2, 8, 512):
        messages, size, seconds = checked_step(ranks)
        each = size / ranks / 1e3
        print(f"| {ranks} | {messages:,} | {size / 1e6:.1f} | {each:.0f} | {seconds:.2f} |")
