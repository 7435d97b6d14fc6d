"""A two-counter machine that lives in seven weights, under Adam with its default betas.

The weights are two copies of (line, a, b) and a phase. The phase says which copy is current; the
other travels to the next state, and when it has arrived the phase turns over.
"""

import random
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradaudit.auditing.audit_loss import audit
from gradaudit.lab import oracles
from gradaudit.lab.results import Result, progress
from gradaudit.lab.stepping import take_step, toward
from gradaudit.lab.zero_loss_term import term_with_gradient

_LR = 2.0**-10
# Momentum carries a cell under 3 lr past its target, so integers this far apart never blur.
_UNIT = 32 * _LR
_MOST_STEPS_TO_HALT = 20_000

# "inc x n": add 1 and go to line n. "dec x n z": take 1 and go to n, or go to z if x is 0.
ADD = "dec b 1 2; inc a 0; halt"
TIMES_THREE = "dec a 1 4; inc b 2; inc b 3; inc b 0; halt"
PARITY = "dec a 1 3; dec a 0 2; inc b 3; halt"
SHUTTLE = "dec a 1 2; inc b 0; dec b 3 4; inc a 2; inc a 0"  # pours back and forth, for ever


class _Machine:
    """The program as tables. It keeps no state: everything is read from the weights."""

    def __init__(self, source: str) -> None:
        self._changes, self._jumps = [], []
        for number, (verb, *words) in enumerate(map(str.split, source.split(";"))):
            amount = {"inc": 1, "dec": -1, "halt": 0}[verb]
            self._changes.append([amount * (words[:1] == [name]) for name in "ab"])
            self._jumps.append([int(words[1]), int(words[-1])] if words else [number, number])

    def next_state(self, state: list[int]) -> list[int]:
        line, *counters = state
        changed = [n + change for n, change in zip(counters, self._changes[line], strict=True)]
        blocked = min(changed) < 0
        return [self._jumps[line][blocked], *(counters if blocked else changed)]

    def loss(self, cells: Tensor) -> Tensor:
        phase, current = read(cells)
        following = self.next_state(current)
        travelling = (cells[:3] if phase else cells[3:6]).tolist()
        arrived = all(abs(x / _UNIT - n) < 0.25 for x, n in zip(travelling, following, strict=True))
        copies = following + current if phase else current + following
        targets = _UNIT * cells.new_tensor([*copies, phase ^ arrived])
        return term_with_gradient(cells, toward(cells, targets), C=2**40)


def read(cells: Tensor) -> tuple[int, list[int]]:
    *copies, phase = (round(x / _UNIT) for x in cells.tolist())
    return phase, copies[3:] if phase else copies[:3]


@dataclass
class _Trace:
    state: list[int]
    steps: int = 0
    instructions: int = 0
    disagreements: int = 0
    largest_loss: float = 0.0


def run(seed: int, steps: int = 5000) -> Result:
    generator, result = random.Random(seed), Result("minsky", seed)
    a, b, n = generator.randint(2, 5), generator.randint(2, 5), generator.randint(4, 9)
    traces = {}
    for name, question, source, start, counter, answer in [
        ("add", f"{a} + {b}", ADD, (a, b), 1, a + b),
        ("multiply", f"{a} * 3", TIMES_THREE, (a, 0), 2, 3 * a),
        ("parity", f"{n} mod 2", PARITY, (n, 0), 2, n % 2),
        ("other parity", f"{n + 1} mod 2", PARITY, (n + 1, 0), 2, (n + 1) % 2),
    ]:
        trace = traces[name] = _execute(source, *start)
        result.equal(f"{question}, in {trace.steps:,} steps", answer, trace.state[counter])
    endless = traces["endless"] = _execute(SHUTTLE, a, 0, steps)
    ran = f"{endless.instructions:,} in {endless.steps:,} steps"
    result.claim(
        "instructions of an endless program",
        "one in 200 steps or more",
        ran,
        endless.instructions >= steps // 200,
    )
    disagreements = sum(trace.disagreements for trace in traces.values())
    result.equal("steps on which the interpreter disagrees", 0, disagreements)
    result.equal("largest loss", 0.0, max(trace.largest_loss for trace in traces.values()))
    result.figures["programs"] = {name: vars(trace) for name, trace in traces.items()}
    cells = _load(a, b)
    return result.audited(audit(partial(_Machine(ADD).loss, cells), {"cells": cells}))


def _load(a: int, b: int) -> Tensor:
    return (_UNIT * torch.tensor([0.0, a, b, 0, a, b, 0])).requires_grad_()


def _execute(source: str, a: int, b: int, steps: int | None = None) -> _Trace:
    """Run for so many steps, or else until the program halts."""
    machine, cells, interpreter = _Machine(source), _load(a, b), oracles.interpret(source, a, b)
    optimizer = torch.optim.Adam([cells], lr=_LR)
    phase, expected = 0, list(next(interpreter))
    trace = _Trace(expected)
    for _ in progress(range(steps), "endless program") if steps else range(_MOST_STEPS_TO_HALT):
        trace.largest_loss = max(trace.largest_loss, take_step(optimizer, machine.loss(cells)))
        trace.steps += 1
        new_phase, trace.state = read(cells)
        if new_phase != phase:
            phase, expected = new_phase, list(next(interpreter))
            trace.instructions += 1
        trace.disagreements += trace.state != expected
        if steps is None and machine.next_state(trace.state) == trace.state:
            break
    return trace
