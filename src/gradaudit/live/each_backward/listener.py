"""Records a piece of code, and has each ``backward`` in it audited."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.live.audit import analysing
from gradaudit.live.backward_hook import BackwardCall, BackwardHook, after_each_call
from gradaudit.live.each_backward.leaf_audit import LeafAuditor
from gradaudit.live.each_backward.leaf_recording import LeafRecording
from gradaudit.live.own_work import OwnWork, Work
from gradaudit.live.recorder import Recorder
from gradaudit.report import intent
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.report import Report
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.patches import Patch

# A fixture's optimizer may serve many tests.
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class BackwardListener(BackwardHook):
    """A failure of ours becomes an unchecked item, and never reaches the code that is observed."""

    def __init__(self, acceptance: Acceptance) -> None:
        work = OwnWork(self._handle_failure)
        super().__init__(work, Recorder(work, partial(LeafRecording, MemoryBudget())))
        self.calls = 0
        self._auditor = LeafAuditor(acceptance)
        self._unchecked = self._auditor.log.unchecked

    @property
    def report(self) -> Report:
        return self._auditor.report(self.calls)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Observe the block. In a later one, what this one computed is data, or else a graph."""
        with ExitStack() as stack:
            with self._unchecked.guard("everything"):
                self.attach(stack)
                intent.listeners.append(_ignore_mark)  # so that a mark outlasts each recording
                stack.callback(intent.stop_listening, _ignore_mark)
                stack.callback(self._end_block)
                self._resume()
            yield

    def give_up_waiting(self) -> None:
        self._work.audit(self._auditor.give_up_waiting)

    def close(self) -> None:
        self._recorder.discard()
        self.give_up_waiting()

    @property
    def _recording(self) -> LeafRecording | None:
        recording = self._recorder.recording
        return recording if isinstance(recording, LeafRecording) else None

    def _patches(self) -> dict[Patch, Any]:
        return super()._patches() | {
            Patch.OPTIMIZER_INIT: after_each_call(lambda optimizer, _: _optimizers.add(optimizer)),
            Patch.SCALER_SCALE: after_each_call(self._note_scaler),
        }

    def _is_active(self) -> bool:
        return super()._is_active() and self._is_alone() and not private.in_backward()

    def _pause(self) -> None:
        self._recorder.stop()

    def _resume(self) -> None:
        if self._is_active():
            self._recorder.start()

    def _others_changed(self) -> None:
        """Step aside while a watch runs. The modes of our thread can be changed only from it."""
        if self._work.is_users_thread():
            self._recorder.discard()
            self._resume()

    def _end_block(self) -> None:
        self._recorder.stop()
        recording = self._recording
        if recording is not None and not (recording.holds_a_graph or recording.compiled_calls):
            self._recorder.discard()

    def _handle_failure(self, work: Work, error: BaseException) -> None:
        if not isinstance(error, Exception):
            raise error
        self._unchecked.mark_failure(work.value, error)

    def _note_scaler(self, scaler: Any, _: object) -> None:
        self._auditor.has_scaler |= scaler.is_enabled()

    def _backward(self, call: BackwardCall, run: Callable[[], None]) -> None:
        origin, recording = Origin.here(), self._recording
        if recording is None or self._obstacle(call) is not None:
            self._missed_backward(call, run)
            return
        self._recorder.stop()
        has_run = False
        try:
            with ExitStack() as stack:
                leaves = self._work.audit(_observe, recording, call, stack) or []
                self._work.in_users_backward = True
                stack.callback(setattr, self._work, "in_users_backward", False)
                run()
            self.calls, has_run = self.calls + 1, True
            self._work.audit(self._audit, recording, origin, leaves)
        finally:
            # One that raises has no gradient to judge. Tests often try again on the same graph.
            self._recorder.after_backward(call.retained or not has_run, may_be_reused=True)
            self._resume()

    def _missed_backward(self, call: BackwardCall, run: Callable[[], None]) -> None:
        work = self._work
        if work.is_running or work.in_users_backward or private.in_backward() or not work.is_on():
            run()
            return
        item = f"the backward{Origin.here().at_line()}: {self._obstacle(call)}"
        try:
            run()
        finally:
            self._resume()
        self.calls += 1
        self._unchecked.mark(item)

    def _obstacle(self, call: BackwardCall) -> str | None:
        """Say why a backward cannot be audited, if it cannot."""
        if not self._work.is_users_thread():
            return "it runs in another thread"
        if not self._is_alone():
            return "a watch is running, which has a report of its own"
        if not all(isinstance(item, Tensor) for item in (*call.roots, *(call.inputs or ()))):
            return "it starts or ends at an edge of the graph"
        if not all(item.is_leaf for item in call.inputs or () if isinstance(item, Tensor)):
            return "its inputs are not all leaves"
        if private.is_tracing() or any(root.is_meta for root in call.roots):
            return "it is only traced, or its tensors have no values"
        if self._recorder.in_compiled_code:
            return "it is called from compiled code"
        return None if self._recording and self._is_active() else "nothing was recorded"

    def _audit(self, recording: LeafRecording, origin: Origin, leaves: list[Tensor]) -> None:
        with (
            warnings.catch_warnings(action="ignore"),  # a test may count them, or make them errors
            private.no_dispatch_modes(),
            analysing(leaf.device for leaf in leaves),
        ):
            self._auditor.audit(recording, origin, leaves, list(_optimizers))


def _observe(recording: LeafRecording, call: BackwardCall, stack: ExitStack) -> list[Tensor]:
    """Observe the backward until the stack is closed. Return the leaves that it will reach."""
    recording.end_for(call.roots, call.seeds, call.inputs or None)
    recording.observe_backward(stack)
    inputs = [item for item in call.inputs or () if isinstance(item, Tensor)]
    return inputs or [*Graph.behind(call.roots).leaves, *(t for t in call.roots if t.is_leaf)]


def _ignore_mark(_: intent.Mark) -> None: ...
