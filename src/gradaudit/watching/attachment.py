"""Connects a ``Loop`` to torch, and disconnects it again."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.optim import Optimizer

from gradaudit.auditing import running_watches
from gradaudit.report import intent
from gradaudit.report.errors import UsageError
from gradaudit.torch_api import private, training_hooks
from gradaudit.torch_api.function_hooks import require_functions_are_heard
from gradaudit.torch_api.interrupts import interrupts_deferred
from gradaudit.torch_api.optimizers import found_overflow, parameters_of
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.watching.backward_audit import BackwardCall
from gradaudit.watching.backward_patches import backward_patches
from gradaudit.watching.backwards import Backwards
from gradaudit.watching.between_steps import BetweenSteps
from gradaudit.watching.loop import Loop
from gradaudit.watching.partitioned_steps import PartitionedSteps
from gradaudit.watching.step_hooks import StepHooks, uncompiled
from gradaudit.watching.updates import Updates

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class Attachment(ExitStack):
    """``deliver`` runs at points where an exception may reach the user's loop."""

    def __init__(self, loop: Loop, deliver: Callable[[], None]) -> None:
        super().__init__()
        self._loop, self._deliver = loop, deliver
        self._updates = Updates(loop)
        partitioned = self.enter_context(PartitionedSteps(loop, self._updates, deliver))
        self._backwards = Backwards(loop, self._updates, partitioned)
        self._between = BetweenSteps(loop)
        self._steps = StepHooks(loop, self._updates, deliver)
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._in_backward = self._closed = False
        require_functions_are_heard()
        self.enter_context(applied(self._patches()))  # nothing after this can fail
        self.enter_context(self._steps)
        loop.is_heard = self._is_heard
        border = self._if_heard(self._between.intent_border)
        running_watches.suspenders.append(loop.suspended)
        self.callback(running_watches.suspenders.remove, loop.suspended)
        intent.listeners.append(border)
        self.callback(intent.stop_listening, border)
        self.callback(setattr, self, "_closed", True)

    def __exit__(self, *exception: Any) -> bool:
        with interrupts_deferred():
            return bool(super().__exit__(*exception))

    def _patches(self) -> dict[Patch, Any]:
        loop, between = self._loop, self._between
        on_ranks = {
            Patch.SET_DEFAULT_GROUP: self._around(after=lambda *_: loop.meet_process_group()),
            Patch.JOIN_EXIT: self._around_join,
        }
        return {
            **backward_patches(self._stop_recording, self._hear_backward),
            Patch.OPTIMIZER_INIT: self._around(after=lambda optimizer, *_: loop.meet(optimizer)),
            Patch.BEFORE_ANY_STEP: uncompiled(self._step_begins),
            Patch.AFTER_ANY_STEP: uncompiled(self._step_ends),
            Patch.SCALER_SCALE: self._around(after=between.scaled),
            Patch.SCALER_UNSCALE: self._around_unscale,
            Patch.SCALER_STEP: self._around_scaler_step,
            Patch.SAVE_STATE: self._around(after=lambda saved, _: between.state_saved(saved)),
            Patch.LOAD_STATE: self._around(after=lambda loaded, _: between.state_loaded(loaded)),
            Patch.LOAD_WEIGHTS: self._around(after=lambda model, _: between.weights_loaded(model)),
            Patch.GLOBAL_HOOK_WARNING: None,
            **(on_ranks if torch.distributed.is_available() else {}),
            **training_hooks.clipping_patch(self._if_heard(between.clipping)),
            **training_hooks.compiled_call_patches(
                self._outside_backward(loop.enter_compiled),
                self._outside_backward(loop.recorder.leave_compiled),
            ),
        }

    def _is_on(self) -> bool:
        return not self._closed and os.getpid() == self._process

    def _is_our_thread(self) -> bool:
        """On an accelerator, autograd runs our backward's hooks on threads of its own."""
        in_our_backward = self._in_backward and private.in_backward()
        return threading.get_ident() == self._thread or in_our_backward

    def _is_heard(self) -> bool:
        if self._loop.work.busy or not self._is_on() or not self._is_our_thread():
            return False
        if private.is_capturing():
            self._loop.met_cuda_graph()
            return False
        return True

    def _if_heard(self, action: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: action(*args) if self._is_heard() else None

    def _outside_backward(self, action: Callable[..., None]) -> Callable[..., None]:
        return self._if_heard(lambda *args: None if self._in_backward else action(*args))

    def _around(self, after: Callable[[Any, Any], None]) -> Wrap:
        """Tell ``after`` of a method's object and its result."""
        hear = uncompiled(self._if_heard(after))

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
                result = original(owner, *args, **kwargs)
                if not torch.compiler.is_compiling():
                    hear(owner, result)
                return result

            return method

        return wrap

    def _stop_recording(self) -> None:
        if not self._in_backward and self._is_heard():
            self._loop.recorder.stop()

    def _hear_backward(self, call: BackwardCall, run: Callable[[], None]) -> None:
        if self._in_backward and self._is_our_thread():
            self._backwards.run_inner(call.roots)
            return run()
        if not self._is_heard() or not all(isinstance(root, Tensor) for root in call.roots):
            self._note_unheard_backward(list(call.roots))
            return run()
        if self._steps.any_running:
            self._steps.forget_ended_steps()
        self._in_backward = True
        try:
            self._backwards.run(call, run)
        finally:
            self._in_backward = False
        return self._deliver()

    def _note_unheard_backward(self, roots: list[Any]) -> None:
        if not self._is_on():
            return
        if not self._is_our_thread():
            nodes = [root.grad_fn for root in roots if getattr(root, "grad_fn", None)]
            self._note_other_thread(private.leaves_behind(nodes))
        elif not self._loop.work.busy and any(isinstance(root, GradientEdge) for root in roots):
            self._loop.log.unchecked.mark("a backward that starts from an edge of the graph")
            self._loop.observers.start_afresh()

    def _note_other_thread(self, tensors: list[Tensor]) -> None:
        inventory = self._loop.inventory
        if self._loop.work.busy and private.in_backward():
            return  # autograd's own thread, in an audit of ours
        if inventory.open_ended or any(inventory.get(tensor) for tensor in tensors):
            item = "training in another thread than the one that the watch began in"
            self._loop.log.unchecked.mark(item)
            for parameter in filter(None, map(inventory.get, tensors)):
                parameter.memory.clear()  # or the copies would accuse

    def _step_begins(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_heard():
            self._steps.step_begins(optimizer)
        elif self._loop.guard is not None and self._is_on():
            self._refuse_unheard_step(optimizer)

    def _refuse_unheard_step(self, optimizer: Optimizer) -> None:
        inventory = self._loop.inventory
        is_ours = inventory.open_ended or any(map(inventory.get, parameters_of(optimizer)))
        if is_ours and not self._is_our_thread():
            raise UsageError("a guard cannot judge a step in another thread than it began in")
        if is_ours and private.is_capturing():
            raise UsageError("a guard cannot judge the steps that a CUDA graph replays; use watch")

    def _step_ends(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_heard():
            self._steps.step_ends(optimizer)
        elif self._is_on() and not self._is_our_thread():
            self._note_other_thread(parameters_of(optimizer))

    def _around_join(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def leave(join: Any, kind: Any, *details: Any) -> Any:
            is_heard = kind is None and self._is_heard()
            if is_heard:
                self._between.ran_out_of_batches()
            result = original(join, kind, *details)
            if is_heard:
                self._between.all_ran_out_of_batches()
            return result

        return leave

    def _around_unscale(self, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def unscale_(scaler: Any, optimizer: Optimizer) -> None:
            is_heard = scaler.is_enabled() and self._is_heard()
            if is_heard:
                self._between.unscaling(optimizer)
            original(scaler, optimizer)
            if is_heard:
                self._between.unscaled(optimizer)

        return uncompiled(unscale_)

    def _around_scaler_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not scaler.is_enabled() or not self._is_heard():
                return original(scaler, optimizer, *args, **kwargs)
            counts = {phase: phase.updates for phase in self._loop.phases}
            result = original(scaler, optimizer, *args, **kwargs)
            if all(phase.updates == count for phase, count in counts.items()):
                self._scaler_skipped(scaler, optimizer)
            return result

        return step

    def _scaler_skipped(self, scaler: Any, optimizer: Optimizer) -> None:
        phases = []
        with self._loop.work.checks():
            # Else a wrapper has held the step back, as for accumulation.
            phases = (
                self._loop.phases.behind(optimizer) if found_overflow(scaler, optimizer) else []
            )
        for phase in phases:
            self._updates.skipped(phase)
        self._deliver()
