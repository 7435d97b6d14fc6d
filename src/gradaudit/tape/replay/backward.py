"""Carries gradients backward along the tape."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import dot, finite, norm
from gradaudit.numerics.tensors import computable
from gradaudit.tape.graph import FunctionCall, Kind, Op, Value, Visibility
from gradaudit.tape.replay import sums
from gradaudit.tape.replay.derivatives import NoDerivativeError, vjp
from gradaudit.tape.replay.forward import ReplayError
from gradaudit.tape.replay.point import Gradients, Point


class BackwardPass:
    """One backward pass over recorded operations.

    ``stops`` says which breaks in autograd's graph to respect; what they hold back is kept in
    ``withheld``. At an ``anchored`` value the pass continues from the gradient that the user's
    backward delivered there, so that each comparison carries only local rounding.
    ``on_failure`` gets each operation at which gradient is lost because it cannot be replayed.
    """

    def __init__(
        self,
        point: Point,
        seeds: Mapping[Value, Tensor] | None = None,
        *,
        stops: Callable[[Op], bool] = lambda op: False,
        anchored: Callable[[Value], bool] = lambda value: False,
        approximated: Collection[FunctionCall] = (),
        on_failure: Callable[[Op, ReplayError], None] = lambda op, error: None,
    ) -> None:
        self.point = point
        self.withheld: dict[Op, dict[Value, Tensor]] = {}
        self.failed: dict[Op, ReplayError] = {}
        self.unknown: set[Value] = set()  # fed by an operation that could not be differentiated
        self.gross: dict[Value, float | Tensor] = {}  # on request, the sum of |contributions|
        self._stops, self._anchored, self._approximated = stops, anchored, approximated
        self._on_failure = on_failure
        self._pending: dict[Value, list[Tensor]] = {}
        self._wider = Precision.DOUBLE if point.precision else Precision.RECORDED
        self._projections: dict[FunctionCall, float] = {}
        for value, gradient in (seeds or {}).items():
            self.add(value, point.precision.cast(gradient))

    def add(self, value: Value, gradient: Tensor, rearranged: bool = False) -> None:
        if not value.depends_on_weights:
            return
        gradient = computable(gradient)
        can_skip = rearranged
        if self.point.is_literal:  # a view spreads nothing, so cleaning can wait for its source
            can_skip = value.op is not None and value.op.kind is Kind.VIEW
        if not can_skip and not self._anchored(value):
            gradient = finite(gradient)  # 0 * inf must not spread to its neighbours
        gradient = self.point.rounded(gradient, value)
        if value in self.gross:
            self.gross[value] = self.gross[value] + gradient.abs()
        parts = self._pending.setdefault(value, [])
        sums.add_part(parts, gradient, self._wider, self.point.is_literal)

    def take(self, value: Value) -> Tensor | None:
        parts = self._pending.pop(value, None)
        if parts is None:
            return None
        total = sums.total(parts, self._wider)
        dtype = self.point.dtype_of(value)
        return total if total.dtype is dtype else computable(total.to(dtype))

    def run(self, ops: Sequence[Op]) -> Iterator[tuple[Value, Tensor | None]]:
        """Yield each weight-dependent value with the sum of what its consumers passed back."""
        for op in reversed(ops):
            grad_outputs: Gradients = []
            has_gradient = False
            for value in op.outputs:
                gradient = self.take(value)
                if op.kind is Kind.ENTER and op.function_call in self._approximated:
                    gradient = self._approximate_at_entry(op.function_call, value)
                if value.depends_on_weights:
                    yield value, gradient
                if self._anchored(value):
                    gradient = observed_grad_at(value, self.point)
                elif value in self.unknown:
                    self.unknown.update(op.inputs)
                grad_outputs.append(gradient)
                has_gradient = has_gradient or gradient is not None
            if op.inputs and has_gradient:
                self._pass_back(op, grad_outputs)

    def weights(self, ops: Sequence[Op]) -> Iterator[tuple[str, Tensor | None]]:
        return ((value.name, gradient) for value, gradient in self.run(ops) if value.name)

    def finish(self, ops: Sequence[Op]) -> "BackwardPass":
        for _ in self.run(ops):
            pass
        return self

    def _pass_back(self, op: Op, grad_outputs: Gradients) -> None:
        first = grad_outputs[0]
        if op.kind is Kind.EXIT and op.function_call in self._approximated and first is not None:
            self._project_at_exit(op, first)
            return
        if op.kind is Kind.REATTACH and first is not None and self._stops(op):
            new, old = op.inputs
            self.add(old, first)
            self.withheld[op] = {new: finite(first), old: -finite(first)}
            return
        try:
            gradients = vjp(op, grad_outputs, self.point)
        except ReplayError as error:
            self.failed[op] = error
            if op.passes_grad and not isinstance(error, NoDerivativeError):
                self.unknown.update(op.inputs)
                self._on_failure(op, error)
            return
        broken = not op.passes_grad and self._stops(op)
        for value, gradient in zip(op.inputs, gradients, strict=True):
            if gradient is None:
                continue
            if broken and value.in_autograd_graph:
                held = self.withheld.setdefault(op, {})
                held[value] = held.get(value, 0) + self.point.rounded(finite(gradient), value)
            else:
                self.add(value, gradient, op.kind is Kind.VIEW and not op.outputs[0].grad_observed)

    # The tape cannot say what a black box does to another gradient. A linear stand-in
    # reaches the same inputs, which is enough to name weights.

    def _project_at_exit(self, op: Op, gradient: Tensor) -> None:
        assert op.function_call is not None
        projection = float(dot(gradient, draw(gradient, op.index, away_from_zero=True)).sum())
        share = projection / (norm(op.outputs[0].observed_grad) or 1.0)
        self._projections[op.function_call] = self._projections.get(op.function_call, 0.0) + share

    def _approximate_at_entry(self, call: FunctionCall | None, value: Value) -> Tensor | None:
        if call is not None and call.visibility is Visibility.COMPILED and value.op is not None:
            value = value.op.inputs[0]  # only the total that its source received was observed
        applied = observed_grad_at(value, self.point)
        if applied is None or call is None or call not in self._projections:
            return None
        return finite(applied) * self._projections[call]


def observed_grad_at(value: Value, point: Point) -> Tensor | None:
    gradient = value.observed_grad
    return None if gradient is None else point.rounded(point.precision.cast(gradient), value)


def local_backward(point: Point) -> BackwardPass:
    """A pass that follows autograd's graph and restarts wherever the backward was observed."""
    return BackwardPass(point, stops=lambda op: True, anchored=attrgetter("grad_observed"))


def up_to_observed_grads(ops: Iterable[Op]) -> list[Op]:
    """These operations and all that lie between them and the next observed gradients."""
    found = set(ops)
    pending = list(found)
    while pending:
        for value in pending.pop().outputs:
            if value.depends_on_weights and not value.grad_observed:
                fresh = [op for op in grad_sources(value) if op not in found]
                found.update(fresh)
                pending += fresh
    return sorted(found, key=lambda op: op.index)


def grad_sources(value: Value) -> list[Op]:
    """The consumers that pass gradient to a value in a pass that follows autograd's graph."""
    return [op for op in value.consumers if op.passes_grad or not value.in_autograd_graph]


def zeros(value: Value, point: Point) -> Tensor:
    return computable(torch.zeros(value.shape, dtype=point.dtype_of(value), device=value.device))
