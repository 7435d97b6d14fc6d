"""Numbers that leave torch and come back into the loss as constants.

A constant that stays while a number changes is not made from it. One that equals the number, or
follows it by a formula from step to step, is a detached path. A schedule does neither.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import DETACHED, Cause
from gradaudit.live.outside_terms import OutsideTerms, Standing
from gradaudit.live.python_constants import (
    Constant,
    Site,
    constants_of,
    first_numbers,
    reads_that_count,
)
from gradaudit.live.rollouts import rejoins_as_a_number
from gradaudit.numerics import dependence
from gradaudit.numerics.random_pool import draw
from gradaudit.report.acceptance import Acceptance
from gradaudit.tape.graph import Escape, Kind, Op, Value, ancestors, lies_within
from gradaudit.tape.record.view import TapeView
from gradaudit.tape.replay.point import Point

_MOST_STEPS = 16  # after which a constant that still seems to follow has no simple formula
_MOST_SUMMANDS = 4  # lines whose numbers are tried as a weighted sum
_MOST_SITES = 4096
_LABEL = "this number leaves torch, and comes back into the loss as a constant"


@dataclass
class _History:
    """One site's constant, on the steps on which it had changed."""

    first_step: int
    steps: list[int] = field(default_factory=list)
    constants: list[float] = field(default_factory=list)
    numbers: list[dict[tuple[Site, str], float]] = field(default_factory=list)  # read before it
    is_independent: bool = False
    has_stayed: bool = False  # since its last entry
    sources: list[Site] = field(default_factory=list)  # once it is known to be made from them
    last_equal: tuple[int, float] | None = None  # the step, and the number

    def note_whether_it_has_changed(self, has_changed: bool) -> None:
        """Start again when a constant that has stayed begins to move, as after a warm-up."""
        if has_changed and self.has_stayed:
            self.steps, self.constants, self.numbers, self.is_independent = [], [], [], False
        self.has_stayed = not has_changed


class ReturnedNumbers:
    """``terms`` keeps those terms of the loss on which no formula can decide."""

    def __init__(self, acceptance: Acceptance) -> None:
        self.needs_another_step = False  # to decide on a constant that the last audit has seen
        self.used_since: int | None = None  # the first step of one that it has just decided on
        self.terms = OutsideTerms(acceptance, self._standing_of)
        self._histories: dict[Site, _History] = {}

    def check(
        self, view: TapeView, step: int, is_replay: bool, analysis: Analysis
    ) -> Iterator[Cause]:
        """Enter this step's constants, and yield a cause for each read that one is made from."""
        self.needs_another_step, self.used_since, tape = False, None, view.tape
        self.terms.awaits_return = False
        # To this loss, what only another optimizer's weights decide is a constant.
        reads = {e: first_numbers(e.value) for e in tape.escapes if e.value.depends_on_weights}
        if not reads:
            # A doubted term that is there although nothing was read is not made from a read.
            self.terms.note(tape, reads, step, is_replay)
            return
        if len(self._histories) > _MOST_SITES:
            self._histories.clear()
        first_read = {n: escape for escape in reversed(reads) for n in reads[escape]}
        uses: dict[Escape, list[Constant]] = {}
        for op in ancestors(tape.live, tape.seeds):
            if op.serial < next(iter(reads)).serial or lies_within(op, analysis.black_boxes):
                continue
            for constant in constants_of(op):
                history = self._histories.setdefault(constant.site, _History(step))
                was_known = bool(history.sources)
                sources = self._equal_reads(constant, history, first_read, view, step)
                sources = sources or self._followed_reads(constant, history, reads, step)
                if sources and not was_known and history.first_step < step:
                    self.used_since = history.first_step
                for source in sources:
                    uses.setdefault(source, []).append(constant)
        self.terms.note(tape, reads, step, is_replay)
        for escape in reads_that_count(uses, view):
            ops = [constant.op for constant in uses[escape]]
            reach = partial(_everywhere, escape.value)
            cause = Cause("detached", escape.origin, DETACHED, _LABEL, ops, reach, exact=False)
            cause.evidence = f"the constant{ops[0].origin.at_line()} is made from it"
            yield cause

    def _standing_of(self, constant: Constant) -> Standing:
        history = self._histories.get(constant.site)
        if history is not None and history.sources:
            return Standing.FOLLOWS
        if history is None or history.is_independent:
            return Standing.INDEPENDENT
        has_too_few_steps = 0 < len(history.steps) < dependence.FEWEST_STEPS
        return Standing.UNDECIDED if has_too_few_steps else Standing.INDEPENDENT

    def _equal_reads(
        self,
        constant: Constant,
        history: _History,
        first_read: dict[float, Escape],
        view: TapeView,
        step: int,
    ) -> list[Escape]:
        """Return the reads that gave this very constant, unless that may be chance or data."""
        found = [first_read.get(number) for number in constant.numbers]
        sources = list(dict.fromkeys(e for e in found if e and e.serial <= constant.op.serial))
        if None in found or not sources:
            return []
        earlier, number = history.last_equal, constant.numbers[0]
        if earlier is None or earlier[0] != step:
            history.last_equal = step, number
        if earlier is not None and earlier[1] == number and not history.sources:
            return []  # both stay
        is_computed = all(_is_computed(escape.value) for escape in sources)
        is_certain = is_computed and any(map(dependence.is_no_coincidence, constant.numbers))
        is_again = earlier is not None and earlier[0] == step - 1
        if (
            history.sources
            or is_again
            or (is_certain and not _may_be_data(constant, sources, view))
        ):
            history.sources = [escape.origin.instruction() for escape in sources]
            return sources
        self.needs_another_step = True
        return []

    def _followed_reads(
        self, constant: Constant, history: _History, reads: dict[Escape, list[float]], step: int
    ) -> list[Escape]:
        if constant.argument is None and len(constant.numbers) > 1:
            return []
        number, is_new_step = constant.numbers[0], history.steps[-1:] != [step]
        has_changed = history.constants[-1:] != [number]
        if is_new_step and not history.sources:
            history.note_whether_it_has_changed(has_changed)
        if history.is_independent:
            history.constants = [number]
            return []
        latest, numbers = _read_before(constant.op, reads)
        if is_new_step and has_changed and not history.sources:
            history.steps.append(step)
            history.constants.append(number)
            history.numbers.append(numbers)
            _decide(history)
            self.needs_another_step |= not (history.sources or history.is_independent)
        return [latest[site] for site in history.sources if site in latest]


def _read_before(
    op: Op, reads: dict[Escape, list[float]]
) -> tuple[dict[Site, Escape], dict[tuple[Site, str], float]]:
    """Return each line's latest read before an operation, and its last number and their sum."""
    latest: dict[Site, Escape] = {}
    numbers: dict[tuple[Site, str], float] = {}
    for escape, read in reads.items():
        if escape.serial <= op.serial and read and math.isfinite(sum(read)):
            site = escape.origin.instruction()
            latest[site], numbers[site, "last"] = escape, read[0]
            numbers[site, "sum"] = numbers.get((site, "sum"), 0.0) + sum(read)
    return latest, numbers


def _decide(history: _History) -> None:
    """Find the lines that a constant is made from, or that there are none, once steps can tell."""
    constants, steps = history.constants, history.steps
    keys = [key for key in history.numbers[0] if all(key in each for each in history.numbers)]
    series = {key: [each[key] for each in history.numbers] for key in keys}
    sums = {site: own for (site, kind), own in series.items() if kind == "sum"}
    sums = sums if 1 < len(sums) <= _MOST_SUMMANDS else {}
    followed = (
        key for key, own in series.items() if dependence.is_function_of(constants, own, steps)
    )
    history.sources = [site for site, _ in followed][:1]
    if (
        not history.sources
        and sums
        and dependence.is_weighted_sum_of(constants, [*sums.values()], steps)
    ):
        history.sources = list(sums)
    may_follow = any(dependence.moves_with(constants, own) for own in series.values())
    may_be_a_sum = bool(sums) and len(steps) < len(sums) + dependence.FEWEST_STEPS - 1
    is_open = (may_follow or may_be_a_sum) and len(steps) < _MOST_STEPS
    history.is_independent = not (history.sources or is_open)


def _is_computed(value: Value) -> bool:
    """A weight may still hold the very number that was typed for it."""
    while value.op is not None and value.op.kind in (Kind.VIEW, Kind.DETACH):
        value = value.op.inputs[0]
    return value.name is None


def _may_be_data(constant: Constant, sources: list[Escape], view: TapeView) -> bool:
    """Return whether it is a batch from a forward of its own, as a stored rollout is."""
    if constant.argument is not None or rejoins_as_a_number(constant.op.outputs):
        return False
    return view.tape.differentiated().isdisjoint(escape.value for escape in sources)


def _everywhere(value: Value, point: Point) -> dict[Value, Tensor]:
    return {value: point.precision.cast(draw(value, seed=0, away_from_zero=True))}
