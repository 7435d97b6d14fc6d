"""Runs a recorded loss again, compiled or eagerly, at other weights and with other draws."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from gradaudit.auditing.compiled.widening import Widening
from gradaudit.auditing.loss import Loss
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.random_state import devices_in_use, seed_default_generators
from gradaudit.numerics.tensors import dense, is_plain, laid_out, overwrite
from gradaudit.report.failures import failure_of_users_code
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import Kind, Op, Tape
from gradaudit.tape.operators import has_dropout
from gradaudit.tape.origin import any_is_compiled
from gradaudit.tape.replay.jitter import rounding_of
from gradaudit.torch_api import compiler, private

Move = Callable[[str, Tensor], Tensor]
"""Gives the new contents of a weight, from its name and its present contents."""


class Mode(Enum):
    COMPILING = auto()  # compiled, with new graphs where they are needed
    COMPILED = auto()  # with the graphs that exist
    EAGER = auto()
    WIDE = auto()  # eager, in the next wider dtype


@dataclass
class Result:
    """The outputs of one call by name, and the gradients that it gave the weights."""

    values: dict[str, Tensor]
    gradients: dict[str, Tensor]


class CallError(UncheckedError):
    """The user's code raised, in this mode or at these weights."""


class Program:
    """A loss that calls compiled code, with the tape of its eager form."""

    def __init__(self, loss: Loss, tape: Tape, subject: str) -> None:
        self.subject = subject  # of unchecked items
        self.weights = loss.parameters
        self.grad_outputs: dict[str, Tensor] = {}  # those of the first call serve all others
        self.rounding = coarsest_rounding(tape)
        random_ops = list(filter(_draws, tape.ops))
        self.draws_anywhere = bool(random_ops)
        self.draws_when_compiled = any_is_compiled(op.origin for op in random_ops)
        # As a spectral norm does: it updates a buffer, and computes its result from that.
        self.reads_what_it_updates = any(
            op.inputs[index].op is None for op in tape.live for index in op.written
        )
        self._loss = loss

    def run(
        self, mode: Mode, move: Move | None = None, seed: int | None = None, backward: bool = True
    ) -> Result:
        """Call the loss and undo the call. Without a ``seed`` it draws as the recorded call did."""
        with self._loss.unrecorded(), compiler.without_ddp(), compiler.without_our_module_hooks():
            with torch.no_grad():
                for name, weight in self.weights.items():
                    if move is not None and is_plain(weight):
                        overwrite(weight, move(name, weight.detach()).to(weight.dtype))
            if seed is not None:
                seed_default_generators(devices_in_use(self.weights.values()), seed)
            with self._failures_as_unchecked(mode), self._running(mode):
                return self._call(backward)

    def run_jittered(self, amplitude: float, seed: int) -> Result:
        """An eager call whose weights and upstream gradients are all rounded differently."""
        move, exact = jittered(amplitude, seed), self.grad_outputs
        self.grad_outputs = {n: (move(n, g) * (g != 0)).to(g.dtype) for n, g in exact.items()}
        try:
            return self.run(Mode.EAGER, move)
        finally:
            self.grad_outputs = exact

    def _call(self, backward: bool) -> Result:
        outputs = self._loss.outputs()
        with private.unobserved():
            values = {name: dense(out.tensor.detach()).clone() for name, out in outputs.items()}
        if not self.grad_outputs:
            self.grad_outputs = {
                n: o.gradient for n, o in outputs.items() if o.gradient is not None
            }
        if not backward:
            return Result(values, {})
        roots = {n: o.tensor for n, o in outputs.items() if o.tensor.requires_grad}
        names = [
            name
            for name, gradient in self.grad_outputs.items()
            if name in roots and roots[name].shape == gradient.shape
        ]
        if names:
            seeds = [_own_copy(self.grad_outputs[name]) for name in names]
            self._loss.backward_from([roots[name] for name in names], seeds)
        with private.unobserved():
            return Result(values, {name: _gradient(w) for name, w in self.weights.items()})

    def _running(self, mode: Mode) -> AbstractContextManager[object]:
        if mode is Mode.COMPILING:
            return compiler.compiling()
        if mode is Mode.COMPILED:
            return compiler.without_compiling()
        stack = ExitStack()
        stack.enter_context(compiler.eagerly())
        if mode is Mode.WIDE:
            wider = Precision.SINGLE if is_low_precision(self.rounding) else Precision.DOUBLE
            stack.enter_context(Widening(wider))
        return stack

    @contextmanager
    def _failures_as_unchecked(self, mode: Mode) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            why = failure_of_users_code(error)
            how = "compiled" if mode in (Mode.COMPILING, Mode.COMPILED) else "eagerly"
            raise CallError(f"{self.subject}: it fails when it is run {how} ({why})") from error


def coarsest_rounding(tape: Tape) -> float:
    """The relative rounding of the tape's least precise operation."""
    computing = (op for op in tape.live if op.kind in (Kind.COMPUTE, Kind.EXIT) and op.outputs)
    coarsest = max(map(rounding_of, computing), default=0.0) or eps(torch.float32)
    # float8 only stores: what is computed from it has at least the digits of bfloat16.
    return min(coarsest, eps(torch.bfloat16))


def jittered(amplitude: float, seed: int) -> Move:
    """Move each element by up to this share of itself. A negative share gives the opposite move.

    A zero moves too, since it is where ties and kinks are most often met exactly.
    """

    def move(name: str, weight: Tensor) -> Tensor:
        wide = Precision.SINGLE.cast(weight)
        size = torch.where(wide == 0, thresholds.SMALLEST_WEIGHT_SCALE, wide)
        noise = draw(weight, seed_of(seed, sum(name.encode())))
        return torch.where(wide.isfinite(), wide + amplitude * noise * size, wide)

    return move


def _draws(op: Op) -> bool:
    """Attention kernels are marked as random even when their dropout is zero."""
    traits = op.traits
    if not (traits.seeded and traits.builtin):
        return False
    return has_dropout(op.args) if "attention" in traits.name else True


def _own_copy(gradient: Tensor) -> Tensor:
    """With the same strides. A backward may write to the gradient that it is given."""
    with private.unobserved():
        return laid_out(gradient, gradient.stride())


def _gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        return torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
    return dense(weight.grad.detach()).clone()
