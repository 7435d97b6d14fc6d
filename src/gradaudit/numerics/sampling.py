"""Evaluates a function of tensors on both sides of one point."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import dot, finite, norm
from gradaudit.numerics.tensors import dense, like_layout
from gradaudit.report.failures import raise_if_out_of_memory
from gradaudit.report.unchecked import UncheckedError

_SMALLEST_RESEMBLANCE = 1e-2  # a wider kernel may differ this much from a float32 one, as TF32 does

Function = Callable[[list[Tensor], Precision], list[Tensor]]
"""Gets tensors in the given precision, and must not change them."""
Direction = Sequence[Tensor | None]
"""For each input, how far each element moves at a step of 1; None if it stays."""


class Sides(NamedTuple):
    """One output behind the point, at it and ahead of it, in float64; and its gradient."""

    behind: Tensor
    centre: Tensor
    ahead: Tensor
    gradient: Tensor

    @property
    def change(self) -> Tensor:
        return finite(self.ahead - self.behind)

    @property
    def size(self) -> Tensor:
        return torch.maximum(finite(self.ahead).abs(), finite(self.behind).abs())


class Sample(NamedTuple):
    moves: list[Tensor | None]  # of each input from one side to the other, after its rounding
    outputs: list[Sides]  # only those that get a gradient


class Sampler:
    def __init__(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        recorded: Sequence[Tensor],
        grad_outputs: Sequence[Tensor | None],
        rounding: float,
        kernel: bool,
    ) -> None:
        self._function, self.inputs, self._kernel = function, inputs, kernel
        self.recorded, self.grad_outputs, self._rounding = recorded, grad_outputs, rounding
        self._centres: dict[Precision, list[Tensor] | None] = {}

    def widest_precision(self) -> Precision | None:
        """The widest in which the function runs, and gives what was recorded."""
        return next((p for p in reversed(Precision) if self._centre(p) is not None), None)

    def coarsest_eps(self, precision: Precision) -> float:
        """Of the dtypes that go in and come out in this precision."""
        dtypes = [precision.on(x.device).dtype(x.dtype) for x in self.inputs]
        dtypes += [precision.on(y.device).dtype(y.dtype) for y in self._centre(precision) or ()]
        return max(eps(dtype) for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)

    def sample(self, direction: Direction, step: float, precision: Precision) -> Sample | None:
        """None if the step leaves the function's domain."""
        centre = self._centre(precision)
        ends = [self.moved(direction, sign * step, precision) for sign in (1, -1)]
        ahead = None if centre is None else self.evaluate(ends[0], precision)
        behind = None if ahead is None else self.evaluate(ends[1], precision)
        if centre is None or ahead is None or behind is None:
            return None
        outputs = []
        for gradient, *sides in zip(self.grad_outputs, behind, centre, ahead, strict=False):
            if len({side.shape for side in sides}) > 1:
                return None
            if gradient is not None:
                b, y, a = map(_wide, sides)
                if ((a + b).isnan() & y.isfinite() & (gradient != 0)).any():
                    return None
                outputs.append(Sides(b, y, a, gradient))
        moves = [
            None if part is None else _wide(a) - _wide(b)
            for part, a, b in zip(direction, *ends, strict=True)
        ]
        return Sample(moves, outputs)

    def rise(self, start: list[Tensor], end: list[Tensor], precision: Precision) -> float:
        """Return how far the weighted outputs move between two points; 0 outside the domain."""
        before, after = (self.evaluate(inputs, precision) for inputs in (start, end))
        if before is None or after is None:
            return 0.0
        return sum(
            float(dot(gradient, _wide(new) - _wide(old)).abs().sum())
            for gradient, old, new in zip(self.grad_outputs, before, after, strict=False)
            if gradient is not None and old.shape == new.shape == gradient.shape
        )

    def moved(self, direction: Direction, step: float, precision: Precision) -> list[Tensor]:
        return [
            x if d is None else like_layout((_wide(x) + step * _wide(d)).to(x.dtype), x)
            for x, d in zip(map(precision.cast, self.inputs), direction, strict=True)
        ]

    def evaluate(self, inputs: list[Tensor], precision: Precision) -> list[Tensor] | None:
        try:
            return self._function(inputs, precision)
        except UncheckedError:
            raise
        except Exception as error:  # no kernel for this dtype, or outside its domain
            raise_if_out_of_memory(error)
            return None

    def _centre(self, precision: Precision) -> list[Tensor] | None:
        if precision not in self._centres:
            outputs = self.evaluate([precision.cast(x) for x in self.inputs], precision)
            triples = zip(outputs or (), self.recorded, self.grad_outputs, strict=False)
            same = all(g is None or self._resembles(new, old) for new, old, g in triples)
            self._centres[precision] = outputs if same else None
        return self._centres[precision]

    def _resembles(self, new: Tensor, old: Tensor) -> bool:
        if not torch.equal(dense(new).isfinite(), dense(old).isfinite()):
            return False
        share = max(thresholds.JITTER_ROUNDINGS * self._rounding, _SMALLEST_RESEMBLANCE)
        gap = finite(_wide(new) - _wide(old))
        if norm(gap) <= share * norm(finite(_wide(old))):
            return True
        # A saturated formula cancels its large input, whose rounding dwarfs the tiny result. Only
        # for a kernel might that be a value which its own dtype erases on purpose.
        rounding_of_input = thresholds.FAR_ABOVE_RESOLUTION * self._rounding
        return not self._kernel and bool((gap.abs() <= rounding_of_input).all())


def _wide(tensor: Tensor) -> Tensor:
    return Precision.DOUBLE.cast(dense(tensor))
