"""What a watch and a guard cost at their default settings, and whether memory stays flat.

    python -m benchmarks.watch_overhead [small|tiny|clipped|short|shortest|memory] [device]

Runs taken back to back drift by more than the overhead. So a plain, a watched and a guarded twin,
each in its own process, take short blocks of steps in turns. A fourth takes only fingerprints.
"""

import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.workloads import seconds, small_llama, small_mlp
from gradaudit import guard, watch
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.watching import scheduler


@contextmanager
def fingerprints_alone(model, optimizer):
    """The four passes that the account of an update needs, and nothing else of a watch."""

    def take(*kinds):
        with torch.no_grad():
            for kind in kinds:
                Fingerprints((id(p), getattr(p, kind)) for p in parameters)

    parameters = list(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: take("grad", "grad", "data"))
    optimizer.register_step_post_hook(lambda *_: take("data"))
    yield None


CONTEXTS = {"plain": None, "watch": watch, "guard": guard, "fingerprints": fingerprints_alone}
WORKLOADS = {
    "small": small_llama,
    "tiny": partial(small_llama, batch=4, length=64, width=128),
    "clipped": partial(small_llama, batch=4, length=64, width=128),  # with its gradients clipped
    "short": partial(small_mlp, width=384),
    "shortest": partial(small_mlp, width=128),
}
STEPS, MEMORY_STEPS = 1000, 10_000
# A twin's turn is long enough to warm the caches. After it, its threads spin for a while, which
# would slow the next twin, and so make the overhead on short steps look smaller than it is.
BLOCKS, PAUSE_SECONDS = {"small": 5, "tiny": 10, "clipped": 10, "short": 50, "shortest": 50}, 0.02


def trainer(loss_fn, model, clips=False):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            loss_fn().backward()
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()

    return model, optimizer, steps


def twin(name, size, device, pipe):
    model, optimizer, steps = trainer(*WORKLOADS[size](device=device), clips=size == "clipped")
    steps(3)  # torch's own warm-up, which all pay
    # The budgets are shares of the run's time, and waiting for a turn is no part of a real run.
    waited = 0.0
    scheduler.time = SimpleNamespace(perf_counter=lambda: time.perf_counter() - waited)
    with ExitStack() as stack:
        start = time.perf_counter()
        run = CONTEXTS[name] and stack.enter_context(CONTEXTS[name](model, optimizer))
        pipe.send(time.perf_counter() - start)
        for _ in range(STEPS // BLOCKS[size]):
            start = time.perf_counter()
            pipe.recv()
            waited += time.perf_counter() - start
            pipe.send(seconds(partial(steps, BLOCKS[size])))
    pipe.send(f"{name}: {run.report}\n" if run else "")


def overhead(size, device="cpu"):
    context, pipes, totals = get_context("spawn"), [], []
    for name in CONTEXTS:
        ours, theirs = context.Pipe()
        context.Process(target=twin, args=(name, size, device, theirs)).start()
        pipes.append(ours)
        totals.append(ours.recv())
    for block in range(STEPS // BLOCKS[size]):
        for turn in range(len(pipes)):
            n = (block + turn) % len(pipes)
            time.sleep(PAUSE_SECONDS)
            pipes[n].send(True)
            totals[n] += pipes[n].recv()
    step = 1000 * totals[0] / STEPS
    added = [
        f"{name} {total / totals[0] - 1:.1%}" for name, total in zip(CONTEXTS, totals, strict=True)
    ]
    print(f"{STEPS:,} steps of {step:.3g} ms: {', '.join(added[1:])}")
    print(*(pipe.recv() for pipe in pipes), sep="")


def memory():
    model, optimizer, steps = trainer(*small_llama(layers=1, batch=2, length=16, width=32))
    resident = []
    with watch(model, optimizer, every=50) as run:
        for _ in range(10):
            steps(MEMORY_STEPS // 10)
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]))
    audits, growth = run.report.coverage.checks["audit"], resident[-1] / resident[0]
    print(f"memory, step 10,000 over 1,000, with {audits} audits: {growth:.3f}")


if __name__ == "__main__":
    if sys.argv[1:] == ["memory"]:
        memory()
    else:
        overhead(*sys.argv[1:] or ["small"])
