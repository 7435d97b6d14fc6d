"""Records a piece of code, and has each ``backward`` in it audited."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.auditing import running_watches
from gradaudit.numerics.random_state import RandomState
from gradaudit.report import intent
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.report import Report
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private, training_hooks
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.watching.audits.recorder import Recorder
from gradaudit.watching.backward_audit import BackwardCall
from gradaudit.watching.backward_patches import backward_patches
from gradaudit.watching.each_backward import turns
from gradaudit.watching.each_backward.leaf_audit import LeafAuditor
from gradaudit.watching.each_backward.leaf_recording import LeafRecording
from gradaudit.watching.events import Backward
from gradaudit.watching.own_work import OwnWork
from gradaudit.watching.schedule import Schedule
from gradaudit.watching.step_hooks import uncompiled

# A fixture's optimizer may serve many tests.
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class BackwardListener:
    """A failure of ours becomes an unchecked item, and never reaches the code that it hears."""

    def __init__(self, acceptance: Acceptance) -> None:
        self.calls = 0
        self._auditor = LeafAuditor(acceptance)
        self._unchecked = self._auditor.log.unchecked
        self._work = OwnWork(self._unchecked, Schedule(None), lambda: self.calls, lambda: None)
        self._recorder = Recorder(self._work, partial(LeafRecording, MemoryBudget()))
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._is_on = self._in_backward = False

    @property
    def report(self) -> Report:
        return self._auditor.report(self.calls)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """It may be entered again. What an earlier block computed is then data, or else a graph."""
        with ExitStack() as stack:
            with self._unchecked.guard("everything"):
                self._attach(stack)
            yield

    def give_up_waiting(self) -> None:
        with self._work.audit():
            self._auditor.give_up_waiting()

    def close(self) -> None:
        self._recorder.discard()
        self.give_up_waiting()

    def _attach(self, stack: ExitStack) -> None:
        stack.enter_context(applied(self._patches()))
        stack.enter_context(turns.taken(self._listen_afresh))
        running_watches.suspenders.append(self._suspended)
        stack.callback(running_watches.suspenders.remove, self._suspended)
        intent.listeners.append(_hear_nothing)  # so that a mark outlasts each recording
        stack.callback(intent.stop_listening, _hear_nothing)
        stack.callback(self._pause)
        self._is_on = True
        self._listen()

    def _pause(self) -> None:
        self._is_on = False
        self._recorder.stop()
        recording = self._recording
        if recording is not None and not (recording.holds_a_graph or recording.compiled_calls):
            self._recorder.discard()

    def _patches(self) -> dict[Patch, Any]:
        return {
            **backward_patches(self._if_heard(self._recorder.stop), self._hear_backward),
            Patch.OPTIMIZER_INIT: _after(_optimizers.add),
            Patch.SCALER_SCALE: _after(self._met_scaler),
            Patch.EXPORT: lambda export: self._suspended()(export),
            Patch.GLOBAL_HOOK_WARNING: None,
            **training_hooks.compiled_call_patches(
                self._if_heard(self._recorder.enter_compiled),
                self._if_heard(self._recorder.leave_compiled),
            ),
        }

    @property
    def _recording(self) -> LeafRecording | None:
        recording = self._recorder.recording
        return recording if isinstance(recording, LeafRecording) else None

    def _is_the_users(self) -> bool:
        """Whether what runs now is neither our own work nor a part of a backward."""
        is_inner = self._work.busy or self._in_backward or private.in_backward()
        return self._is_on and os.getpid() == self._process and not is_inner

    def _is_heard(self) -> bool:
        is_our_turn = turns.is_only(self._listen_afresh)
        return is_our_turn and threading.get_ident() == self._thread and self._is_the_users()

    def _if_heard(self, action: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: action(*args) if self._is_heard() else None

    def _listen(self) -> None:
        if self._is_heard():
            self._recorder.listen()

    def _listen_afresh(self) -> None:
        """A watch has begun or ended. The modes of our thread can be changed only from it."""
        if threading.get_ident() == self._thread:
            self._recorder.discard()
            self._listen()

    @contextmanager
    def _suspended(self) -> Iterator[None]:
        """For an export, or an audit that the code asks for itself."""
        if not self._is_on or self._work.busy or threading.get_ident() != self._thread:
            yield
            return
        self._recorder.stop()
        self._work.busy = True
        try:
            yield
        finally:
            self._work.busy = False
            self._listen()

    def _met_scaler(self, scaler: Any) -> None:
        self._auditor.has_scaler |= scaler.is_enabled()

    def _hear_backward(self, call: BackwardCall, run: Callable[[], None]) -> None:
        if not self._is_the_users():
            return run()
        backward = Backward(Origin.here())
        why_not = self._why_not_audited(call)
        if why_not is not None:
            try:
                run()
            finally:
                self._listen()
            self.calls += 1
            return self._unchecked.mark(f"the backward{backward.origin.at_line()}: {why_not}")
        recording, has_run = self._recording, False
        assert recording is not None
        self._recorder.stop()
        try:
            leaves = self._run_observed(recording, call, run)
            self.calls, has_run = self.calls + 1, True
            with self._analysing(leaves):
                self._auditor.audit(recording, backward, leaves, list(_optimizers))
        finally:
            # One that raises has no gradient to judge. Tests often try again on the same graph.
            self._recorder.after_backward(call.retained or not has_run, may_be_reused=True)
            self._listen()

    def _why_not_audited(self, call: BackwardCall) -> str | None:
        if threading.get_ident() != self._thread:
            return "it runs in another thread"
        if not self._is_heard():
            return "a watch is running, which has a report of its own"
        if not all(isinstance(item, Tensor) for item in (*call.roots, *(call.inputs or ()))):
            return "it starts or ends at an edge of the graph"
        if not all(item.is_leaf for item in call.inputs or () if isinstance(item, Tensor)):
            return "its inputs are not all leaves"
        if private.is_tracing() or any(root.is_meta for root in call.roots):
            return "it is only traced, or its tensors have no values"
        if self._recorder.in_compiled_code:
            return "it is called from compiled code"
        return "nothing was recorded" if self._recording is None else None

    def _run_observed(
        self, recording: LeafRecording, call: BackwardCall, run: Callable[[], None]
    ) -> list[Tensor]:
        """Return the leaves that it reaches."""
        inputs = [item for item in call.inputs or () if isinstance(item, Tensor)]
        leaves: list[Tensor] = []
        with ExitStack() as stack:
            with self._work.audit():
                leaves = inputs or [*call.leaves(), *(t for t in call.roots if t.is_leaf)]
                recording.end_for(call.roots, call.seeds, inputs)
                stack.enter_context(recording.backward())
                for compiled in recording.compiled_calls:
                    recording.safely(compiled.observe_backward, stack, recording.safely_unobserved)
            self._in_backward = True
            stack.callback(setattr, self, "_in_backward", False)
            run()
        return leaves

    @contextmanager
    def _analysing(self, leaves: list[Tensor]) -> Iterator[None]:
        """A test may count warnings, or turn them into errors."""
        with (
            self._work.audit(),
            warnings.catch_warnings(action="ignore"),
            private.no_dispatch_modes(),
            private.analysing(),
            RandomState(leaf.device for leaf in leaves).revisited(),
        ):
            yield


def _hear_nothing(_: intent.Mark) -> None: ...


def _after(hear: Callable[[Any], None]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A patch that tells ``hear`` of each object on which the method has run."""
    hear = uncompiled(hear)

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(owner, *args, **kwargs)
            if not torch.compiler.is_compiling():
                hear(owner)
            return result

        return method

    return wrap
