"""The backward pass of the sum of all ranks' losses, on this rank's tape."""

from collections.abc import Collection

from torch import Tensor

from gradaudit.auditing.kernels import gradients_on_copies
from gradaudit.distributed.lockstep import WHAT, Exchange, Lockstep
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.collectives import EXTREMES, Collective, joined, split_like
from gradaudit.tape.graph import FunctionCall, Kind, Op, Tape, Value
from gradaudit.tape.replay.backward import BackwardPass, zeros
from gradaudit.tape.replay.forward import ReplayError, contents
from gradaudit.tape.replay.point import Gradients, Point


def exchanges_of(tape: Tape) -> list[Exchange]:
    """Return the exchanges of one backward pass, in order."""
    exchanges = []
    for op in reversed(tape.live):
        if isinstance(collective := op.func, Collective):
            length = sum(value.shape.numel() for value in op.inputs[: collective.inputs])
            exchanges += [(collective, length)] * (2 if collective.reduction in EXTREMES else 1)
    return exchanges


class JobBackward(BackwardPass):
    """It passes all breaks but ``stops``, and takes the ``trusted`` Functions at their word."""

    def __init__(
        self,
        tape: Tape,
        point: Point,
        lockstep: Lockstep,
        stops: Collection[Op],
        trusted: Collection[FunctionCall],
    ) -> None:
        super().__init__(point, tape.seeds, stops=stops.__contains__, on_failure=_give_up)
        self._collectives, self._lockstep, self._trusted = tape.collectives, lockstep, trusted
        self._grad_outputs: dict[FunctionCall, dict[Value, Tensor | None]] = {}

    def take(self, value: Value) -> Tensor | None:
        op = value.op
        if op is not None and op.kind is Kind.ENTER and op.function_call in self._grad_outputs:
            self._run_on_copies(op.function_call)
        gradient = super().take(value)
        if gradient is None and op in self._collectives:  # the others wait for it all the same
            return zeros(value, self.point)
        return gradient

    def _pass_back(self, op: Op, grad_outputs: Gradients) -> None:
        if isinstance(op.func, Collective):
            self._exchange(op, op.func, [g for g in grad_outputs if g is not None])
        elif op.kind is Kind.EXIT and (call := op.function_call) and call in self._trusted:
            self._grad_outputs.setdefault(call, {})[op.outputs[0]] = grad_outputs[0]
        else:
            super()._pass_back(op, grad_outputs)

    def _exchange(self, op: Op, collective: Collective, grad_outputs: list[Tensor]) -> None:
        inputs = op.inputs[: collective.inputs]
        gradient = self._lockstep.adjoint(joined(grad_outputs))
        if collective.reduction in EXTREMES:  # the ranks that tie share it
            own, extreme = (joined(list(map(contents, side))) for side in (inputs, op.outputs))
            wins = (own == extreme).to(gradient.dtype)
            gradient = gradient * wins / self._lockstep.adjoint(wins).clamp(min=1)
        if not self._stops(op):
            parts = split_like(gradient, [value.shape for value in inputs])
            for value, part in zip(inputs, parts, strict=True):
                self.add(value, part)

    def _run_on_copies(self, call: FunctionCall | None) -> None:
        assert call is not None and call.rerun_forward is not None
        grad_outputs = list(map(self._grad_outputs.pop(call).get, call.outputs))
        gradients = gradients_on_copies(call.rerun_forward, grad_outputs)
        for value, gradient in zip(call.inputs, gradients, strict=True):
            if gradient is not None:
                self.add(value, self.point.precision.cast(gradient))


def _give_up(op: Op, error: ReplayError) -> None:
    raise UncheckedError(f"{WHAT}: {op.traits.name}{op.origin.at_line()} cannot be run again")
