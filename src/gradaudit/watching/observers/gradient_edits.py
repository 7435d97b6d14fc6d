"""Finds which of the lines that wrote to the gradients did more than rescale or clip them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from math import isclose

import torch
from torch import Tensor

from gradaudit.live.tracked import Tracked
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.origin import Origin
from gradaudit.watching.observers.rescaling import beyond_rescaling

_COLLECTIVES = "torch.distributed.distributed_c10d"


@dataclass
class _Effect:
    """What one line has done to one gradient."""

    origin: Origin
    factor: float = 1.0
    is_edit: bool = False  # no factor explains it
    height: float | None = None  # at which it was cut, if that explains it


@dataclass
class EditTrail:
    """The lines that have written to one gradient since it was last as expected."""

    before: StoredTensor  # the gradient when the present writer began
    writer: Origin | None = None
    effects: dict[object, _Effect] = field(default_factory=dict)  # by line
    has_unrecorded_write: bool = False  # before the first line, as by a hook or through NumPy

    def is_new_writer(self, writer: Origin) -> bool:
        return self.writer is None or self.writer.line() != writer.line()

    def note_writer(self, writer: Origin, gradient: Tensor | None, budget: MemoryBudget) -> None:
        """Note that a new line is about to write. The one before it is judged now, by its result.

        ``gradient`` is given only if it differs from ``before``.
        """
        if gradient is not None:
            self.has_unrecorded_write |= self.writer is None
            self.judge_writer(gradient)
            self.before = budget.copy(gradient)
        self.writer = writer

    def judge_writer(self, gradient: Tensor) -> None:
        if self.writer is not None and not self.before.matches(gradient):
            factor, masks = beyond_rescaling({None: (self.before, gradient)})
            effect = self.effects.setdefault(self.writer.line(), _Effect(self.writer))
            effect.factor *= factor
            effect.is_edit |= bool(masks)
            effect.height = _height_of_cut(self.before.load(), gradient)


def editing_lines(
    trails: dict[Tracked, EditTrail], followed: Collection[Tracked]
) -> Iterator[tuple[Origin, list[Tracked]]]:
    """Yield each line that did more than scale or cut all gradients alike, with its parameters.

    ``followed`` are all parameters of the step that have a gradient to scale.
    """
    by_line: dict[object, dict[Tracked, _Effect]] = {}
    for parameter, trail in trails.items():
        if (gradient := parameter.gradient) is not None:
            trail.judge_writer(gradient)
        for line, effect in trail.effects.items():
            by_line.setdefault(line, {})[parameter] = effect
    for effects in by_line.values():
        heights = {effect.height for effect in effects.values()}
        if len(heights) == 1 and None not in heights:
            continue
        factors = [effects[p].factor if p in effects else 1.0 for p in followed]
        rounding = thresholds.ROUNDINGS_OF_A_SUM * max(eps(p.tensor.dtype) for p in effects)
        is_uniform = all(isclose(factor, factors[0], rel_tol=rounding) for factor in factors)
        changed = [p for p, e in effects.items() if e.is_edit or (e.factor != 1 and not is_uniform)]
        # Whether a collective gives the right average is for the ranks to judge together.
        if changed and not effects[changed[0]].origin.outside(_COLLECTIVES):
            yield effects[changed[0]].origin, changed


def _height_of_cut(before: Tensor, after: Tensor) -> float | None:
    """Return the height at which clipping by value turns one gradient into the other, or None."""
    if after.is_complex() or not (height := float(after.abs().max())):
        return None
    return height if torch.equal(before.clamp(-height, height).to(after.dtype), after) else None
