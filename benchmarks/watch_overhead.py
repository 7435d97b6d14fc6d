"""What a watch and a guard cost at their default settings, and whether memory stays flat.

    python -m benchmarks.watch_overhead [device]

Runs taken back to back drift by more than the overhead. So a plain, a watched and a guarded twin, each
in its own process, take short blocks of steps in turns.
"""

import sys
import time
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.workloads import seconds, small_llama
from gradaudit import guard, watch

CONTEXTS = {"plain": None, "watch": watch, "guard": guard}
STEPS, BLOCK, MEMORY_STEPS = (1000, 3000), 5, 10_000


def trainer(**size):
    loss_fn, model = small_llama(**size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            loss_fn().backward()
            optimizer.step()

    return model, optimizer, steps


def twin(name, device, pipe):
    model, optimizer, steps = trainer(batch=4, length=64, width=128, device=device)
    steps(3)  # torch's own warm-up, which both pay
    with ExitStack() as stack:
        start = time.perf_counter()
        run = CONTEXTS[name] and stack.enter_context(CONTEXTS[name](model, optimizer))
        pipe.send(time.perf_counter() - start)
        while pipe.recv():
            pipe.send(seconds(partial(steps, BLOCK)))
    pipe.send(f"{name}: {run.report}\n" if run else "")


def overhead(device):
    context, pipes, totals = get_context("spawn"), [], []
    for name in CONTEXTS:
        ours, theirs = context.Pipe()
        context.Process(target=twin, args=(name, device, theirs)).start()
        pipes.append(ours)
        totals.append(ours.recv())
    for block in range(1, STEPS[-1] // BLOCK + 1):
        for turn in range(len(pipes)):
            n = (block + turn) % len(pipes)
            pipes[n].send(True)
            totals[n] += pipes[n].recv()
        if (steps := block * BLOCK) in STEPS:
            step = 1000 * totals[0] / steps
            watched, guarded = (total / totals[0] - 1 for total in totals[1:])
            print(f"{steps:,} steps of {step:.0f} ms: watch {watched:.1%}, guard {guarded:.1%}")
    for pipe in pipes:
        pipe.send(False)
    print(*(pipe.recv() for pipe in pipes), sep="")


def memory():
    model, optimizer, steps = trainer(layers=1, batch=2, length=16, width=32)
    resident = []
    with watch(model, optimizer, every=50) as run:
        for _ in range(10):
            steps(MEMORY_STEPS // 10)
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]))
    audits, growth = run.report.coverage.checks["audit"], resident[-1] / resident[0]
    print(f"memory, step 10,000 over 1,000, with {audits} audits: {growth:.3f}")


if __name__ == "__main__":
    overhead(*sys.argv[1:] or ["cpu"])
    if not sys.argv[1:]:
        memory()
