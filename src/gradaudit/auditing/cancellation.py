"""Finds where a later operation cancels the large number that absorbed a stuck element.

Stuck elements are moved by one representable step, and that step is followed forward. Where it
becomes a large share of a result, the large number has gone and only its rounding is left.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.shake import Carrying, Stuck, shaken_replay
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import mostly
from gradaudit.numerics.tensors import computable
from gradaudit.tape.graph import Kind, Op, Value
from gradaudit.tape.replay.forward import ReplayError, contents, run


@dataclass(frozen=True)
class _Sources:
    """The stuck tensors whose steps have reached a value."""

    bits: int  # one for each position in the list of candidates
    widespread: bool  # any of them
    magnitude: float  # the least of their typical sizes
    rounding: float  # the finest of their dtypes

    def __or__(self, other: "_Sources") -> "_Sources":
        return _Sources(
            self.bits | other.bits,
            self.widespread or other.widespread,
            min(self.magnitude, other.magnitude),
            min(self.rounding, other.rounding),
        )


@dataclass(eq=False)
class _Cancellation:
    """Elements of a later tensor in which the step is large."""

    value: Value
    mask: Tensor
    size: Tensor
    bits: int


def cancelled(candidates: list[Stuck], carrying: Carrying, analysis: Analysis) -> list[Stuck]:
    """The candidates whose absorbing number is cancelled later.

    One pass moves them all, which clears an honest model however deep it is. Only those that it
    leaves under suspicion are followed alone.
    """
    search = _Search(candidates, carrying, analysis)
    found = list(search.within_their_operation())
    immediate = _bits_of(found)
    found += search.follow([n for n in range(len(candidates)) if not immediate >> n & 1])
    rigid = _not_following_the_weights(found, analysis)
    certain = _bits_of([one for one in rigid if one.bits.bit_count() == 1])
    doubtful = _bits_of(rigid) & ~certain
    alone: list[_Cancellation] = []
    budget = thresholds.PASSES_TO_FOLLOW_ALONE * len(analysis.tape.live) + search.operations
    for n in range(len(candidates)):
        if not doubtful >> n & 1:
            continue
        if search.operations > budget:
            analysis.unchecked.mark("values that rounding erases: too many to follow each alone")
            break
        alone += search.follow([n])
    certain |= _bits_of(_not_following_the_weights(alone, analysis))
    return [stuck for n, stuck in enumerate(candidates) if certain >> n & 1]


class _Search:
    def __init__(self, candidates: list[Stuck], carrying: Carrying, analysis: Analysis) -> None:
        self._candidates, self._carrying, self._analysis = candidates, carrying, analysis
        self.operations = 0  # how many have been run so far

    def within_their_operation(self) -> Iterator[_Cancellation]:
        """One operation can both absorb and cancel. Then its result is far finer than the loss."""
        for n, stuck in enumerate(self._candidates):
            stored = contents(stuck.value)
            step = (computable(_toward_zero(stored)) - computable(stored)).abs()
            promised = stuck.predicted.abs()
            swallowed = stuck.mask & (promised > thresholds.FAR_ABOVE_RESOLUTION * step)
            if swallowed.any():
                yield _Cancellation(stuck.value, swallowed, promised[swallowed], 1 << n)

    def follow(self, positions: list[int]) -> list[_Cancellation]:
        starts: dict[Op, list[int]] = {}
        for n in positions:
            starts.setdefault(self._candidates[n].op, []).append(n)
        queue = sorted((op.index, op) for op in starts)
        queued = set(starts)
        moved: dict[Value, tuple[Tensor, _Sources]] = {}
        found: list[_Cancellation] = []
        while queue:
            op = heapq.heappop(queue)[1]
            if any(value in moved for value in op.inputs):
                found += self._run(op, moved)
            for n in starts.get(op, ()):
                self._step(n, moved)
            for value in op.inputs:
                if value.consumers[-1] is op:
                    moved.pop(value, None)
            for value in filter(moved.__contains__, op.outputs):
                for consumer in set(value.consumers) - queued:
                    queued.add(consumer)
                    heapq.heappush(queue, (consumer.index, consumer))
        return found

    def _step(self, position: int, moved: dict[Value, tuple[Tensor, _Sources]]) -> None:
        """Step from the recorded contents, so that a chain of stuck sums does not add steps up."""
        stuck = self._candidates[position]
        stored = contents(stuck.value)
        neighbour = _toward_zero(stored)
        half = stuck.mask & (draw(stored, position) > 0)
        if not half.any() and position % 2:  # or two stuck scalars would step alike, and cancel
            neighbour = _toward_zero(neighbour)
        magnitude = float(computable(stored)[stuck.mask].abs().median())
        own = _Sources(1 << position, stuck.widespread, magnitude, eps(stored.dtype))
        earlier, sources = moved.get(stuck.value, (stored, own))
        chosen = half if half.any() else stuck.mask
        stepped = torch.where(chosen, computable(neighbour), computable(earlier))
        moved[stuck.value] = (stepped.to(stored.dtype), sources | own)

    def _run(self, op: Op, moved: dict[Value, tuple[Tensor, _Sources]]) -> Iterator[_Cancellation]:
        """Add the outputs that still carry the step to ``moved``, and yield those that cancel."""
        self.operations += 1
        arriving = [moved[value] for value in op.inputs if value in moved]
        sources = arriving[0][1]
        for _, other in arriving[1:]:
            sources |= other
        try:
            inputs = [moved[v][0] if v in moved else contents(v) for v in op.inputs]
            outputs = run(op, inputs, Precision.RECORDED)
        except ReplayError as error:
            self._analysis.mark_not_replayable(op, error)
            return
        for value, tensor in zip(op.outputs, outputs, strict=False):
            if not value.depends_on_weights or tensor.layout is not torch.strided:
                continue
            if op.kind is Kind.COMPUTE:
                # Scattered elements keep their identity only while the shape lasts.
                same_shape = any(stepped.shape == value.shape for stepped, _ in arriving)
                changed = (tensor != contents(value)) & ~contents(value).isnan()
                if not (same_shape or sources.widespread) or not changed.any():
                    continue
                cancellation = self._cancellation_at(value, tensor, changed, sources)
                if cancellation is not None:
                    yield cancellation
                    continue
                if not _still_large(tensor, changed, sources, op):
                    continue
            moved[value] = (tensor, sources)

    def _cancellation_at(
        self, value: Value, tensor: Tensor, changed: Tensor, sources: _Sources
    ) -> _Cancellation | None:
        gradient = self._carrying.get(value)
        mask = None if gradient is None else changed & (gradient != 0)
        if mask is None or not mask.any():
            return None
        new, old = (Precision.SINGLE.cast(t[mask]) for t in (tensor, contents(value)))
        size = (new - old).abs().nan_to_num(torch.inf)
        rounding = max(sources.rounding, eps(value.dtype))
        share = min(thresholds.MAJORITY, thresholds.FAR_ABOVE_ROUNDING * rounding)
        if mostly(size >= share * old.abs()):
            return _Cancellation(value, mask, size, sources.bits)
        return None


def _bits_of(cancellations: list[_Cancellation]) -> int:
    bits = 0
    for cancellation in cancellations:
        bits |= cancellation.bits
    return bits


def _still_large(tensor: Tensor, changed: Tensor, sources: _Sources, op: Op) -> bool:
    """Whether a later step could still cancel what absorbed the operand."""
    traits = op.traits
    if traits.pointwise or traits.name == "_to_copy":
        return True
    typical = float(computable(tensor)[changed].abs().median())
    return typical >= sources.magnitude / thresholds.FAR_ABOVE_RESOLUTION


def _toward_zero(tensor: Tensor) -> Tensor:
    if tensor.itemsize == 1:  # float8 has no nextafter
        bits = tensor.view(torch.uint8)
        return torch.where(bits << 1 == 0, bits + 1, bits - 1).view(tensor.dtype)
    return torch.nextafter(tensor, (tensor == 0).to(tensor.dtype))


def _not_following_the_weights(
    cancellations: list[_Cancellation], analysis: Analysis
) -> list[_Cancellation]:
    """The cancellations that dwarf what the shake does to the same elements.

    A difference of two close values also magnifies rounding, but it follows the weights.
    """
    waiting: dict[Value, list[_Cancellation]] = {}
    for cancellation in cancellations:
        waiting.setdefault(cancellation.value, []).append(cancellation)
    if not waiting:
        return []
    rigid = []
    for op, _, outputs in shaken_replay(analysis):
        for value, tensor in zip(op.outputs, outputs, strict=False):
            for cancellation in waiting.pop(value, ()):
                change = computable(tensor) - computable(contents(value))
                if mostly(
                    cancellation.size > thresholds.DOMINANCE * change[cancellation.mask].abs()
                ):
                    rigid.append(cancellation)
        if not waiting:
            break
    return rigid
