"""Decides whether compiled code computes what its eager form does, and words the answer."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from gradaudit.auditing.compiled.differences import find_defect
from gradaudit.auditing.compiled.program import CallError, Mode, Program, Result
from gradaudit.auditing.compiled.rounding import MARGIN, Gap, Rounding, minus, size_of
from gradaudit.numerics.noise import is_low_precision
from gradaudit.numerics.reductions import dot, mostly, norm
from gradaudit.report.finding import Finding, Severity, percent
from gradaudit.report.unchecked import UncheckedError
from gradaudit.torch_api import compiler

RULE = "compiler-changed"
LABEL = "this calls the compiled code"
# Honest compiled code is on one side of eager code this often in a row once in 16 million times.
_SEEDS_FOR_A_BIAS = 24
_REORDERED_SHARE = 1e-6  # what a float32 sum changes by, if threads add in another order

_OTHER_VALUES = "compiled and eager code compute different values from {weights}"
_OTHER_GRADIENTS = "compiled and eager code give {weights} different gradients"
_NOT_REPEATED = "compiled code gives {weights} another gradient when it repeats the same forward"
_NOT_THE_DERIVATIVE = "compiled code gives {weights} a gradient that is not its own derivative"
_MEASURED = (
    "compiled code draws other random numbers than eager code, so its gradient was held against "
    "its own differences"
)
_LEFT_OUT = (
    "compiled code that draws random numbers was not judged for weights whose gradient is "
    "reported, as an error or as intended, not to be the derivative"
)


@dataclass
class Mismatch:
    """``summary`` says ``{weights}`` for the number of elements in ``wrong``."""

    summary: str
    evidence: str
    wrong: dict[str, Tensor | None]  # for each weight a mask, or None for all of it
    errors: dict[str, Tensor] = field(default_factory=dict)
    relative_error: float | None = None


class Comparison:
    """The one judge of compiled code, for an audit, an operator's test, a watch and pytest.

    ``eager_findings`` are those of the audit of the eager form.
    """

    def __init__(self, program: Program, eager_findings: Iterable[Finding]) -> None:
        self.notes: list[str] = []
        self._program = program
        self._not_derivatives = {
            name
            for finding in eager_findings
            if finding.severity is not Severity.WARNING
            for name in finding.parameters
        }
        self._eager = program.run(Mode.EAGER)
        self._rounding = Rounding(program, self._eager)

    def of_a_new_call(self) -> Mismatch | None:
        """Call the compiled code, which compiles it if need be, and judge that call."""
        return self._judge(self._program.run(Mode.COMPILING))

    def of_the_users_call(self, real: Result) -> Mismatch | None:
        """Judge a call that has been made. No new graph is compiled for that."""
        gaps, is_thorough = self._rounding.gaps, not self._program.draws_when_compiled
        values = gaps("values", real, self._eager, is_thorough)
        gradients = gaps("gradients", real, self._eager, is_thorough)
        if not values and not gradients:
            return None
        try:
            again = self._call_again()
        except UncheckedError:
            if values or not is_thorough:
                raise
            return _of_gradients(_OTHER_GRADIENTS, gradients)
        # If the real call has changed state that it reads, only this one starts where eager did.
        is_a_repeat = _are_close(real, again) and not self._program.reads_what_it_updates
        if is_a_repeat and (gradients := gaps("gradients", real, again)):
            return _of_gradients(_NOT_REPEATED, gradients)
        return self._judge(Result(again.values, {n: again.gradients[n] for n in real.gradients}))

    def differs_in(self, result: Result, names: Collection[str]) -> bool:
        """Whether a result's values, or the gradients of these weights, are not the eager ones."""
        if self._rounding.gaps("values", result, self._eager):
            return True
        return not self._rounding.gaps("gradients", result, self._eager).keys().isdisjoint(names)

    def _call_again(self) -> Result:
        if compiler.uses_cuda_graphs():
            raise UncheckedError(
                f"{self._program.subject}: its results are not those of eager code, and with CUDA "
                "graphs another call of it would overwrite them"
            )
        return self._program.run(Mode.COMPILED)

    def _judge(self, compiled: Result) -> Mismatch | None:
        is_random = self._program.draws_when_compiled
        values = self._rounding.gaps("values", compiled, self._eager, not is_random)
        gradients = self._rounding.gaps("gradients", compiled, self._eager, not is_random)
        if is_random:
            values = self._wrong_under_any_draws(values)
        if values:
            return self._of_values(values, compiled, {} if is_random else gradients)
        spoiled = {name: gap for name, gap in gradients.items() if gap.difference is None}
        if spoiled or not is_random:
            return _of_gradients(_OTHER_GRADIENTS, spoiled if is_random else gradients)
        return self._by_differences(compiled, gradients)

    def _by_differences(self, compiled: Result, disputed: dict[str, Gap]) -> Mismatch | None:
        noise = {
            n: gap.noise.whole for n, gap in disputed.items() if n not in self._not_derivatives
        }
        self.notes += [_MEASURED] * bool(noise) + [_LEFT_OUT] * (len(noise) < len(disputed))
        defect = find_defect(self._program, compiled, self._eager, noise) if noise else None
        if defect is None:
            return None
        evidence = (
            f"with its random draws fixed, its value changes {percent(defect.share)} more or less "
            f"than that gradient predicts (noise {percent(defect.noise)})"
        )
        return Mismatch(_NOT_THE_DERIVATIVE, evidence, dict.fromkeys(defect.names))

    def _wrong_under_any_draws(self, values: dict[str, Gap]) -> dict[str, Gap]:
        """The outputs that lie on one side of the eager ones, seed after seed.

        Other draws scatter them to both sides, so honest code is cleared after a few seeds.
        """
        program = self._program
        spoiled = {name: gap for name, gap in values.items() if gap.difference is None}
        has_wide = bool(values) and is_low_precision(program.rounding) and self._rounding.wide
        follows_the_seed = False
        for seed in range(_SEEDS_FOR_A_BIAS):
            if spoiled or not values:
                return spoiled
            try:
                ours = program.run(Mode.COMPILED, seed=seed, backward=False)
                mode = Mode.WIDE if has_wide and seed % 2 else Mode.EAGER
                theirs = program.run(mode, seed=seed, backward=False)
            except CallError:  # these draws take a branch that has no graph
                return {}
            values = {n: g for n, g in values.items() if _leans_the_same_way(n, g, ours, theirs)}
            if mode is Mode.EAGER:
                follows_the_seed |= not _are_close(theirs, self._eager)
        return values if follows_the_seed else {}  # else the code sets a seed of its own

    def _of_values(
        self, values: dict[str, Gap], compiled: Result, gradients: dict[str, Gap]
    ) -> Mismatch:
        name, gap = next(iter(values.items()))
        evidence = f"{name} differs by {gap.distance.whole:.1e} (noise {gap.noise.whole:.0e})"
        if gap.difference is None:
            evidence = f"{name} is missing, has another shape, or is NaN or infinite when compiled"
        used = [n for n in compiled.gradients if self._eager.gradients[n].any()]
        wrong = dict.fromkeys(gradients or used or compiled.gradients)
        return Mismatch(_OTHER_VALUES, evidence, wrong, {}, _relative_error([gap]))


def _of_gradients(summary: str, gaps: dict[str, Gap]) -> Mismatch | None:
    if not gaps:
        return None
    size = math.hypot(*(gap.distance.whole for gap in gaps.values()))
    noise = math.hypot(*(gap.noise.whole for gap in gaps.values()))
    evidence = f"they differ by {size:.1e} (noise {noise:.0e})"
    if math.isinf(size):
        evidence = "the compiled gradient is NaN or infinite"
    wrong = {name: _wrong_elements(gap) for name, gap in gaps.items()}
    errors = {name: gap.difference for name, gap in gaps.items() if gap.difference is not None}
    return Mismatch(summary, evidence, wrong, errors, _relative_error(gaps.values()))


def _wrong_elements(gap: Gap) -> Tensor | None:
    """Those that stand clear of the noise, unless most do."""
    if gap.difference is None:
        return None
    count = gap.difference.numel()
    mask = gap.difference.abs() > MARGIN * gap.noise.whole / math.sqrt(count)
    is_local = gap.distance.whole > MARGIN * gap.noise.whole and not mostly(mask)
    return mask if is_local else gap.difference != 0


def _relative_error(gaps: Collection[Gap]) -> float | None:
    size = math.hypot(*(gap.distance.whole for gap in gaps))
    expected = math.hypot(*(gap.expected for gap in gaps))
    return size / expected if expected and math.isfinite(size) else None


def _leans_the_same_way(name: str, gap: Gap, ours: Result, theirs: Result) -> bool:
    assert gap.difference is not None
    first, second = ours.values.get(name), theirs.values.get(name)
    if first is None or second is None or not first.shape == second.shape == gap.difference.shape:
        return False
    lean = float(dot(gap.difference, minus(first, second)).sum()) / gap.distance.whole
    return lean > MARGIN * gap.noise.whole


def _are_close(first: Result, second: Result) -> bool:
    """Whether two calls gave the same values, but for the order of a sum."""
    return first.values.keys() == second.values.keys() and all(
        tensor.shape == second.values[name].shape
        and norm(minus(tensor, second.values[name])) <= _REORDERED_SHARE * size_of(tensor)
        for name, tensor in first.values.items()
    )
