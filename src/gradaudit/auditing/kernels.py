"""Measures the kernels of a training run on copies, and remembers which were right.

A kernel is a Function that computes out of the tape's sight. An audit of one loss may call any
of the user's code again. In a run, only the kernel itself may be, and not on every audit.
"""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from torch import Tensor

from gradaudit.auditing.generators import generators_within_reach
from gradaudit.auditing.saved_state import SavedState
from gradaudit.report.unchecked import Unchecked
from gradaudit.tape.graph import FunctionCall, Rerun, Tape, lies_within
from gradaudit.tape.origin import mark_audit_boundary
from gradaudit.tape.replay.forward import contents

KERNEL_TIME_SHARE, KERNEL_GRACE_SECONDS = 0.002, 0.5  # for measuring a kernel once more
_MOST_KERNELS_KEPT = 1024  # kinds of call that were found right

mark_audit_boundary(__name__)

Cause = TypeVar("Cause")
Forward = Callable[[list[Tensor]], list[Tensor]]


class Kernels:
    """With ``reuses_results``, a call that was found right stands for later ones of its kind."""

    def __init__(self, reuses_results: bool = True) -> None:
        self.measurements = 0
        self._most_kept = _MOST_KERNELS_KEPT if reuses_results else 0
        self._found_right: dict[Hashable, None] = {}  # the stalest first
        self._start, self._seconds = time.monotonic(), 0.0

    def begin_audit(self, trusts_earlier_ones: bool) -> None:
        """The stalest result is measured again if there is time for that."""
        allowed = KERNEL_TIME_SHARE * (time.monotonic() - self._start)
        if not trusts_earlier_ones:
            self._found_right.clear()
        elif self._found_right and self._seconds < KERNEL_GRACE_SECONDS + allowed:
            del self._found_right[next(iter(self._found_right))]

    def measure(
        self, call: FunctionCall, judge: Callable[[Forward], Cause | None], unchecked: Unchecked
    ) -> Cause | None:
        """``judge`` measures with a given way to call the kernel, and returns a fault or None."""
        rerun = call.rerun_forward
        assert rerun is not None
        # Where all is zero, one call says nothing of the next: that is how a term lies in wait.
        is_typical = _carries_something(call)
        if is_typical and rerun.kind in self._found_right:
            return None
        start, marks = time.monotonic(), unchecked.marks
        state = _state_around(rerun)
        try:
            cause = judge(_forward(rerun, state, moves_originals=False))
            if cause is not None:  # it may read its input through a module, as an adjoint does
                cause = judge(_forward(rerun, state, moves_originals=True))
        finally:
            self._seconds += time.monotonic() - start
            self.measurements += 1
        is_right = cause is None and unchecked.marks == marks
        if is_right and is_typical and len(self._found_right) < self._most_kept:
            self._found_right[rerun.kind] = None
        return cause


def why_not_called_again(call: FunctionCall, tape: Tape) -> str | None:
    if call.rerun_forward is None:
        return "it is a C++ Function that Python cannot call alone; test it with audit_op"
    communicating = (op for op in tape.ops if op.traits.communicates)
    if call in tape.communicating or any(lies_within(op, [call]) for op in communicating):
        return "it holds a collective, and the other ranks are not waiting for another"
    return None


def gradients_on_copies(rerun: Rerun, grad_outputs: list[Tensor | None]) -> list[Tensor | None]:
    """What a Function's backward would deliver, without running the one in the user's graph."""
    with _undone(_state_around(rerun), writes_only=False):
        return rerun.gradients(grad_outputs)


def _carries_something(call: FunctionCall) -> bool:
    gradients = (value.observed_grad for value in call.inputs)
    has_gradient = any(gradient is not None and gradient.any() for gradient in gradients)
    return has_gradient and any(contents(value).any() for value in call.outputs)


def _state_around(rerun: Rerun) -> SavedState:
    return SavedState({}, [], generators_within_reach(*rerun.code_and_arguments))


def _forward(rerun: Rerun, state: SavedState, moves_originals: bool) -> Forward:
    def forward(inputs: list[Tensor]) -> list[Tensor]:
        originals = rerun.originals_moved(inputs) if moves_originals else nullcontext()
        with originals, _undone(state, writes_only=True):
            return rerun(inputs)

    return forward


@contextmanager
def _undone(state: SavedState, writes_only: bool) -> Iterator[None]:
    with state.undone(writes_only) as recording:
        recording.refuses_collectives = True
        yield
