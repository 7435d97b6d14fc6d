"""The interval that C absorbs, in each dtype and on both sides of zero."""

import torch

from gradaudit.auditing.audit_loss import audit
from gradaudit.lab import oracles, zero_loss
from gradaudit.lab.results import Result
from gradaudit.lab.stepping import take_step

# The dtype, the bits of its significand, the constant and its name.
_CASES = [
    (torch.float64, 53, 2**59, "2**59"),
    (torch.float32, 24, 2**30, "2**30"),
    (torch.float32, 24, 3 * 2**29, "1.5 * 2**30"),
    (torch.bfloat16, 8, 2**9, "2**9"),
    (torch.float16, 11, 2**12, "2**12"),
]


def run(seed: int) -> Result:
    result, intervals, wrong_steps = Result("range", seed), [], 0
    for dtype, bits, constant, name in _CASES:
        predicted = oracles.absorbed_by(constant, bits)
        measured = _edge(constant, dtype, -1), _edge(constant, dtype, 1)
        label = str(dtype).removeprefix("torch.")
        shown = (f"[{low:g}, {high:g}]" for low, high in (predicted, measured))
        result.claim(f"{label}, C = {name}", next(shown), next(shown), predicted == measured)
        intervals.append(
            {"dtype": label, "C": constant, "predicted": predicted, "measured": measured}
        )
        theta = torch.tensor(measured, dtype=dtype, requires_grad=True)
        loss = take_step(torch.optim.SGD([theta], lr=1.0), zero_loss(theta, _halve, C=constant))
        wrong_steps += loss != 0 or theta.tolist() != [end / 2 for end in predicted]
    result.figures["intervals"] = intervals
    result.equal("SGD steps from the ends that go wrong", 0, wrong_steps)
    overflowing = torch.tensor(2.0**30).half()
    result.equal("float16, C = 2**30", "nan", str(((overflowing + 1) - overflowing).item()))
    result.notes.append(
        "The published ranges, magnitudes below 64 in float32 and below 2 in bfloat16, hold for "
        "positive values only: floats are twice as dense below a power of two."
    )
    inside = torch.tensor([-16.0, 32.0], requires_grad=True)
    return result.audited(audit(lambda: zero_loss(inside, _halve, C=2**30), {"theta": inside}))


def _halve(state: torch.Tensor) -> torch.Tensor:
    return state / 2


def _edge(constant: int, dtype: torch.dtype, side: int) -> float:
    """Bisect until the last absorbed value and the first one kept are neighbours."""
    offset = torch.tensor(float(constant), dtype=dtype)
    absorbed, kept = torch.zeros_like(offset), side * offset / 2
    while (middle := (absorbed + kept) / 2) != absorbed and middle != kept:
        absorbed, kept = (middle, kept) if (offset + middle) - offset == 0 else (absorbed, middle)
    return absorbed.item()
