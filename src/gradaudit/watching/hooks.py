"""Turns what happens in torch into calls on the monitor.

``step_hooks.py`` does so for an optimizer's ``step``, and ``scaler_hooks.py`` for a scaler.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.optim import Optimizer

from gradaudit.live.backward_hook import (
    BackwardCall,
    BackwardHook,
    Wrap,
    after_each_call,
    uncompiled,
)
from gradaudit.report import intent
from gradaudit.report.errors import UsageError
from gradaudit.torch_api import private, training_hooks
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.function_hooks import require_function_hook_works
from gradaudit.torch_api.optimizers import parameters_of
from gradaudit.torch_api.patches import Patch
from gradaudit.watching.monitor import Monitor
from gradaudit.watching.scaler_hooks import ScalerHooks
from gradaudit.watching.step_hooks import StepHooks
from gradaudit.watching.verdict import Decision

_IN_ANOTHER_THREAD = "training in another thread than the one that the watch began in"


class Hooks(BackwardHook):
    """``deliver`` is called at the places where an exception may reach the user's loop."""

    def __init__(self, monitor: Monitor, deliver: Callable[[Decision], None]) -> None:
        super().__init__(monitor.work, monitor.recorder)
        self._monitor, self._deliver = monitor, deliver
        self._steps = StepHooks(monitor, deliver)

    def attach(self, stack: ExitStack) -> None:
        require_function_hook_works()
        self._work.begin_here()
        super().attach(stack)
        stack.enter_context(self._steps)
        at_border = self._observed(self._monitor.observers.at_intent_border)
        intent.listeners.append(at_border)
        stack.callback(intent.stop_listening, at_border)

    def _patches(self) -> dict[Patch, Any]:
        monitor, observers, check = self._monitor, self._monitor.observers, self._work.check
        return super()._patches() | {
            Patch.OPTIMIZER_INIT: self._after(lambda new, _: monitor.optimizer_made(new)),
            Patch.BEFORE_ANY_STEP: uncompiled(self._step_begins),
            Patch.AFTER_ANY_STEP: uncompiled(self._step_ends),
            **monitor.gradient_hooks.patches(),
            **ScalerHooks(monitor, self._deliver).patches(),
            Patch.SAVE_STATE: self._after(lambda saved, _: check(monitor.state_saved, saved)),
            Patch.LOAD_STATE: self._after(lambda loaded, _: monitor.state_loaded(loaded)),
            Patch.LOAD_WEIGHTS: self._after(lambda model, _: check(monitor.weights_loaded, model)),
            **training_hooks.clipping_patch(self._observed(observers.before_clipping)),
        }

    def _after(self, action: Callable[[Any, Any], object]) -> Wrap:
        def hook(owner: Any, result: Any) -> None:
            if self._is_active():
                action(owner, result)

        return after_each_call(hook)

    def _observed(self, action: Callable[..., None]) -> Callable[..., None]:
        def hook(*args: Any) -> None:
            if self._is_active() and not private.in_backward():
                self._work.check(action, *args)

        return hook

    def _pause(self) -> None:
        self._recorder.discard()
        self._monitor.calls.turn_off()
        self._monitor.observers.plan(is_audited=False)  # which takes their module hook off

    def _take_modes_off(self) -> None:
        self._monitor.take_modes_off()

    def _resume(self) -> None:
        self._work.check(self._monitor.observers.plan, self._monitor.plan.audit)
        self._monitor.follow_plan()

    def _enter_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._monitor.enter_compiled(function, args, kwargs)

    def _leave_compiled(self, result: Any) -> None:
        self._monitor.calls.leave_compiled(result)
        super()._leave_compiled(result)

    def _backward(self, call: BackwardCall, run: Callable[[], None]) -> None:
        if self._steps.running:
            self._steps.forget_ended_steps()
        self._work.in_users_backward = True
        try:
            decision = self._monitor.backward(call, run)
        finally:
            self._work.in_users_backward = False
        self._deliver(decision)

    def _inner_backward(self, call: BackwardCall) -> None:
        self._monitor.inner_backward(call)

    def _missed_backward(self, call: BackwardCall, run: Callable[[], None]) -> None:
        tensors = [root for root in call.roots if isinstance(root, Tensor)]
        self._note_missed(lambda: Graph.behind(tensors).leaves)
        if self._is_active() and any(isinstance(root, GradientEdge) for root in call.roots):
            self._monitor.start_afresh()
            self._monitor.mark_unchecked("a backward that starts from an edge of the graph")
        run()

    def _note_missed(self, trained: Callable[[], list[Tensor]]) -> None:
        """Mark a backward or a step as unchecked, if it is the user's and out of our reach."""
        work, inventory = self._work, self._monitor.inventory
        if not work.is_on() or (work.is_running and private.in_backward()):
            return  # the second is autograd's own thread, in an audit of ours
        if work.is_users_thread():
            if not work.is_running and private.is_capturing():
                self._monitor.met_cuda_graph()
            return
        ours = [parameter for parameter in map(inventory.get, trained()) if parameter is not None]
        if ours or inventory.open_ended:
            self._monitor.mark_unchecked(_IN_ANOTHER_THREAD)
            for parameter in ours:
                parameter.observed.clear()  # or their fingerprints would accuse

    def _step_begins(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_active():
            self._steps.step_begins(optimizer)
        elif self._monitor.action is not None and self._work.is_on():
            self._refuse_missed_step(optimizer)

    def _refuse_missed_step(self, optimizer: Optimizer) -> None:
        inventory = self._monitor.inventory
        is_ours = inventory.open_ended or any(map(inventory.get, parameters_of(optimizer)))
        if is_ours and not self._work.is_users_thread():
            raise UsageError("a guard cannot judge a step in another thread than it began in")
        if is_ours and private.is_capturing():
            raise UsageError("a guard cannot judge the steps that a CUDA graph replays; use watch")

    def _step_ends(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_active():
            self._steps.step_ends(optimizer)
        else:
            self._note_missed(lambda: parameters_of(optimizer))
