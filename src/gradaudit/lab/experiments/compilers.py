"""Which compilers fold the term away, and what else the same folding breaks."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from gradaudit.auditing.audit_loss import audit
from gradaudit.lab import oracles, rotate_cycle, zero_loss
from gradaudit.lab.back_ends import BACK_ENDS, measure
from gradaudit.lab.fragile_kernels import KAHAN_TERMS, ORBIT_STEPS
from gradaudit.lab.results import Result, progress
from gradaudit.report.errors import UsageError
from gradaudit.report.settings import unknown_name

_REASSOCIATING = {"inductor-unsafe-math", "jax.jit", "c-fast-math"}
_COLUMNS = {
    "kahan": "Kahan",
    "two_sum": "TwoSum",
    "double_double": "double-double",
    "orbit_energy": "orbit energy",
}


def run(seed: int, only: Sequence[str] = ()) -> Result:
    for name in set(only) - set(BACK_ENDS):
        raise UsageError(unknown_name("back end", name, BACK_ENDS))
    ((x, y),) = oracles.quarter_turns(1, 1)
    result, rows = Result("compilers", seed), {}
    result.table = [["back end", "the effect", *_COLUMNS.values()]]
    for name in progress(list(only or BACK_ENDS), "back ends"):
        # Fast-math code can switch its whole process to flush small numbers to zero.
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
            row = rows[name] = pool.submit(measure, name).result()
        claimed = "vanishes" if name in _REASSOCIATING else "survives"
        if "not_run" in row:
            result.table.append([name, "not run", *[""] * len(_COLUMNS)])
            result.claim(name, claimed, f"not run: {row['not_run']}", None)
            continue
        outcomes = {(1 - x, 0 - y): "survives", (0, 0): "vanishes"}
        row["effect"] = outcomes.get(tuple(row["gradient"]), "is garbled")
        result.table.append(
            [name, row["effect"], *(f"{row[key]:.0e}" if row[key] else "0" for key in _COLUMNS)]
        )
        result.equal(name, claimed, row["effect"])
    result.figures["back_ends"] = rows
    result.notes.append(
        f"The numbers are relative errors in float32: of {KAHAN_TERMS:,} tenths summed with "
        "Kahan's compensation and as pairs of floats, of the remainder that TwoSum recovers, and "
        f"of a Kepler orbit's energy after {ORBIT_STEPS:,} compensated leapfrog steps."
    )
    theta = torch.tensor([1.0, 0.0], requires_grad=True)
    return result.audited(audit(lambda: zero_loss(theta, rotate_cycle), {"theta": theta}))
