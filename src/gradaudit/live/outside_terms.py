"""Terms of a loss that are computed outside torch, after numbers from the model have left it.

A penalty that is computed in NumPy is such a term, and so is a constant beside a logging line.
No tape shows what Python has done in between. So a term is cleared by how it behaves over steps,
and one that never is leaves the run inconclusive.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gradaudit.live.python_constants import Constant, Site, constants_of
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.unchecked import UncheckedItem
from gradaudit.tape.graph import Escape, Kind, Op, Tape, Value, ancestors
from gradaudit.tape.origin import Origin
from gradaudit.tape.replay.forward import contents

_ADDITIONS = ("add", "sub", "rsub")
_FILLS = ("full", "full_like", "new_full", "fill", "scalar_tensor")
_LINEAR = (*_ADDITIONS, "neg", "sum", "mean", "stack", "cat", "clone", "_to_copy")
_MOST_STEPS_AWAITED = 6  # enough for a formula to show, and for a recording to meet a rare term
_MOST_TERMS, _MOST_VALUES = 256, 1024


class Standing(Enum):
    """What the steps so far say of a constant, and of the single numbers that were read."""

    FOLLOWS = auto()  # it is made from them, which is a finding
    UNDECIDED = auto()
    INDEPENDENT = auto()


class _Addend(NamedTuple):
    """A part of the loss that depends on no weight, as far as the tape shows."""

    joined_by: Op
    constants: list[Constant]  # the numbers from Python that it is made of
    numbers: tuple[float, ...]  # theirs if they are single numbers, or else its own sum
    earliest_read: int = 0  # the serial from which on a read can have gone into it


@dataclass
class _History:
    read_at: Origin
    joined_at: Origin
    first_step: int
    last_step: int = -1
    steps: int = 0
    # For each hash of its numbers, a hash of what had been read when it first had them.
    seen: dict[int, int] = field(default_factory=dict)
    has_stayed: bool = False  # or come back, while the numbers that were read have changed
    is_open: bool = True


class OutsideTerms:
    """``standing_of`` judges a constant by the formulas that single numbers allow."""

    def __init__(self, acceptance: Acceptance, standing_of: Callable[[Constant], Standing]) -> None:
        self.awaits_return = False  # of a term of the last audit, which another step may settle
        self._acceptance, self._standing_of = acceptance, standing_of
        self._histories: dict[Site, _History] = {}
        self._data: set[Site] = set()  # where a recording has shown the term to be made by torch

    def note(
        self, tape: Tape, reads: Mapping[Escape, list[float]], step: int, is_replay: bool
    ) -> None:
        """Enter the terms of one backward. ``reads`` has the first numbers of each read.

        A replay does not show where a tensor without weights came from. So one that joins after an
        array has left torch is in doubt, until a recording meets it.
        """
        if not reads and not self._histories:
            return
        joined: Counter[Site] = Counter()  # one line may add many, as ``sum`` does
        for addend in _addends_without_weights(tape):
            # By line, since Python moves the instruction of a built-in's call once it is warm.
            joined[line := addend.joined_by.origin.line()] += 1
            site = line, joined[line]
            made = max((c.op.serial for c in addend.constants), default=addend.joined_by.serial)
            serials = range(addend.earliest_read, made + 1)
            earlier = {read: own for read, own in reads.items() if read.serial in serials}
            array = _last_array(earlier)
            if addend.constants and earlier:
                self._enter(site, addend, earlier, array, step)
            elif not is_replay:
                self._data.add(site)
                self._histories.pop(site, None)
            elif array is not None and site not in self._data:
                self._enter(site, addend, earlier, array, step)

    def unsettled(self) -> list[UncheckedItem]:
        """Return an unchecked item for each term that no step has cleared or convicted."""
        return [
            UncheckedItem(
                f"the term that joins the loss{term.joined_at.at_line()}: it sends no gradient, "
                f"and may be made from numbers that leave torch{term.read_at.at_line()}; "
                "audit() can judge it",
                step=term.first_step,
            )
            for term in self._histories.values()
            if term.is_open
        ]

    def _enter(
        self,
        site: Site,
        addend: _Addend,
        reads: Mapping[Escape, list[float]],
        array: Escape | None,
        step: int,
    ) -> None:
        standings = set(map(self._standing_of, addend.constants))
        read_at, joined_at = (array or [*reads][-1]).origin, addend.joined_by.origin
        if Standing.FOLLOWS in standings or any(map(self._is_accepted, (read_at, joined_at))):
            self._histories.pop(site, None)
            return
        if site not in self._histories and len(self._histories) >= _MOST_TERMS:
            return
        term = self._histories.setdefault(site, _History(read_at, joined_at, step))
        if step != term.last_step and len(term.seen) < _MOST_VALUES:
            read = hash(tuple(map(tuple, reads.values())))
            term.has_stayed |= term.seen.setdefault(hash(addend.numbers), read) != read
            term.last_step, term.steps = step, term.steps + 1
        # No formula can be tried on an array.
        may_follow = len(term.seen) == 1 or array is not None or Standing.UNDECIDED in standings
        is_undecided = may_follow and not term.has_stayed
        self.awaits_return |= is_undecided and term.steps < _MOST_STEPS_AWAITED
        # Many losses are a score's complement, as 1 - dice is. That is in doubt once it changes.
        is_complement = addend.joined_by.traits.name == "rsub" and len(term.seen) == 1
        term.is_open = is_undecided and not is_complement

    def _is_accepted(self, origin: Origin) -> bool:
        return self._acceptance.reason("detached", origin.scopes(), (), origin.mark) is not None


def _last_array(reads: Mapping[Escape, Sequence[float]]) -> Escape | None:
    """Return the last read by a line that has taken several numbers out, at once or in a loop."""
    counts: Counter[Site] = Counter()
    for read, numbers in reads.items():
        counts[read.origin.instruction()] += len(numbers)
    return next((r for r in reversed([*reads]) if counts[r.origin.instruction()] > 1), None)


def _addends_without_weights(tape: Tape) -> Iterator[_Addend]:
    """Yield each that is not zero."""
    forward = (op for op in ancestors(tape.live, tape.seeds) if any(map(_varies, op.inputs)))
    forward_begins = next((op.serial for op in forward), 0)
    for op in _linear_tail(tape):
        if op.traits.name in _ADDITIONS:
            for constant in constants_of(op):
                if constant.argument == 1 and constant.numbers[0]:
                    yield _Addend(op, [constant], (*constant.numbers,))
        elif op.traits.name not in ("stack", "cat"):
            continue
        for value in op.inputs:
            if value.continuous and not _varies(value) and (number := _total(value)):
                constants = list(_made_in_python(tape, value))
                if any(len(constant.numbers) > 1 for constant in constants):
                    # An array is data, such as a batch, unless a read in this forward precedes it.
                    yield _Addend(op, constants, (number,), forward_begins)
                else:
                    numbers = tuple(constant.numbers[0] for constant in constants)
                    yield _Addend(op, constants, numbers or (number,))


def _linear_tail(tape: Tape) -> Iterator[Op]:
    """Yield the last operations of the loss, through which it is a weighted sum of their inputs."""
    pending, seen = [value.op for value in tape.seeds], set[Op]()
    while pending:
        op = pending.pop()
        if op is not None and op not in seen and op.function_call is None and _is_linear(op):
            seen.add(op)
            yield op
            pending += [value.op for value in op.inputs if _varies(value)]


def _is_linear(op: Op) -> bool:
    if op.traits.name not in ("mul", "div"):
        return op.traits.name in _LINEAR or op.kind is Kind.VIEW
    varying = [value for value in op.inputs if _varies(value)]
    is_scaled = all(value.shape.numel() == 1 for value in op.inputs if not _varies(value))
    return is_scaled and len(varying) == 1 and (op.traits.name == "mul" or _varies(op.inputs[0]))


def _made_in_python(tape: Tape, value: Value) -> Iterator[Constant]:
    """Yield the numbers from Python behind a value, but for factors, which are its coefficients."""
    for op in ancestors(tape.live, [value]):
        is_one_number = op.traits.name in _ADDITIONS and op.outputs[0].shape.numel() == 1
        if is_one_number or op.traits.name in ("lift_fresh", *_FILLS):
            yield from constants_of(op)


def _varies(value: Value) -> bool:
    return value.depends_on_weights


def _total(value: Value) -> float:
    return float(contents(value).real.sum())
