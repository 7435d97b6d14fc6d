"""Turns each call of an optimizer's ``step`` into the monitor's ``before_step`` and ``after_step``.

The call may come through wrappers, subclasses and other optimizers. Who answers for a change of
the weights depends on that:

- A stock optimizer answers for its update alone.
- A subclass answers for nothing around the stock step that it inherits.
- An optimizer with a rule of its own is trusted, also around other optimizers that it calls.
- So is a wrapper that fires no hook, as Lookahead or Accelerate's.
- A closure is always the user's code. Lightning runs the whole forward and backward in one.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.live.backward_hook import uncompiled
from gradaudit.numerics import thresholds
from gradaudit.numerics.reductions import sample
from gradaudit.numerics.tensors import same_bits
from gradaudit.torch_api import private
from gradaudit.torch_api.optimizers import (
    InnermostHooks,
    enclosing_optimizers,
    has_stock_step,
    stock_class,
)
from gradaudit.torch_api.patches import StepPatches
from gradaudit.watching.holding_back import HeldBackUpdate, steps_held_back
from gradaudit.watching.monitor import Monitor
from gradaudit.watching.observers.observers import Update
from gradaudit.watching.optimizers import WatchedOptimizer
from gradaudit.watching.step_record import Outcome
from gradaudit.watching.verdict import APPLY, Decision

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepCall:
    """One call of the outermost ``step``. A *part* is an inherited step, or another optimizer's."""

    def __init__(
        self, monitor: Monitor, deliver: Callable[[Decision], None], optimizer: WatchedOptimizer
    ) -> None:
        self.optimizer = optimizer
        self.decision = APPLY  # the one that follows the update
        self.in_inherited_step = False
        self._monitor, self._deliver = monitor, deliver
        self._observers = monitor.observers
        self._is_stock = has_stock_step(type(optimizer.get()))
        self._parts: list[WatchedOptimizer] = []
        self._has_begun = self._is_empty = False
        self._held_back: HeldBackUpdate | None = None
        self._earlier_held_back = steps_held_back(optimizer.get())
        self._samples: list[Tensor] = []  # of the weights, before a closure

    def enter(self, arguments: Arguments) -> Arguments:
        """Begin the step, after the user's own pre-hooks or after its closure."""
        if not self.optimizer.steps:  # between stages, weights may be reset, pruned or merged
            self._observers.weights.forget(self.optimizer.parameters)
        if not self._is_stock:
            self._report_weight_edits()
        return self._once_gradients_are_final(arguments, self._begin)

    def enter_part(self, part: WatchedOptimizer, arguments: Arguments) -> Arguments:
        return self._once_gradients_are_final(arguments, partial(self._begin_part, part))

    def leave_part(self, part: WatchedOptimizer) -> None:
        if self._held_back is not None:
            self._held_back.show_gradients()
        if self.optimizer.record is not None:
            self._parts.append(part)
            self._monitor.work.check(self._observers.after_part, self.optimizer, part)
            self._monitor.note_writes()

    def leave(self) -> None:
        """End the step, before the user's own post-hooks."""
        monitor, optimizer = self._monitor, self.optimizer
        self._begin()  # in case it has not called its closure
        if self._held_back is not None:
            self._held_back.undo()
        if optimizer.record is None:  # the step was empty, or the optimizer has caught our error
            self._observers.forget_weights_and_state(optimizer)
            return
        if self._is_held_back_by_another():
            optimizer.update_record(outcome=Outcome.REFUSED)
        elif optimizer in self._parts:
            self._report_weight_edits()
        elif not self._is_stock:
            monitor.work.check(self._observers.weights.trust, optimizer, optimizer.title)
            if not self._parts:
                monitor.log.note(f"the update rule of {optimizer.title} was trusted")
        self.decision = monitor.after_step(optimizer, Outcome.APPLIED)
        for part in self._parts if monitor.plan.audit else ():
            monitor.work.check(self._observers.state.remember, part)

    def abandon(self) -> None:
        """Close the step, if an exception has ended it."""
        if self._has_begun and self.optimizer.record is not None:
            self._monitor.after_step(self.optimizer, Outcome.RAISED)
            self._monitor.follow_plan()

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        self._is_empty = self._monitor.is_empty_step(self.optimizer)
        if self._is_empty:
            self._monitor.take_modes_off()
            return
        if self._is_stock:
            self._report_weight_edits()
        self._ask_monitor(Update(self.optimizer, self._is_stock))
        if self.optimizer.calls_other_steps:
            self._monitor.note_writes()

    def _begin_part(self, part: WatchedOptimizer) -> None:
        self._begin()
        if self.optimizer.record is None:
            return
        self._monitor.take_modes_off()
        self.optimizer.calls_other_steps = True
        if part is self.optimizer:
            self._report_weight_edits()
        else:
            self._monitor.work.check(
                self._observers.weights.trust, self.optimizer, self.optimizer.title
            )
        inner = part.get()
        is_stock = part is self.optimizer or has_stock_step(type(inner))
        self._ask_monitor(Update(part, is_stock))  # the rule around it may have changed gradients
        if self._held_back is not None and is_stock and inner is not None:
            self._held_back.hide_gradients(inner)

    def _ask_monitor(self, update: Update) -> None:
        try:
            if self._is_held_back_by_another():  # then the gradients are not the real ones
                self._monitor.before_step(self.optimizer, None, Outcome.REFUSED)
                return
            decision = self._monitor.before_step(self.optimizer, update)
            self._deliver(decision)
            if decision.kind == "skip" and self._held_back is None:
                self._hold_back()
        except BaseException:
            self.abandon()
            raise

    def _is_held_back_by_another(self) -> bool:
        """Return whether a guard inside or around this watch has refused the step."""
        held_back = steps_held_back(self.optimizer.get()) - self._earlier_held_back
        return held_back > (self._held_back is not None)

    def _hold_back(self) -> None:
        optimizer = self.optimizer.get()
        assert optimizer is not None
        self._held_back = HeldBackUpdate(optimizer, self._monitor.budget)
        if self._is_stock:
            self._held_back.hide_gradients(optimizer)
            return
        self._held_back.zero_gradients()
        # An optimizer that has displaced the weights will move them back, as SAM does.
        if all(map(same_bits, self._samples, self._sample_weights())):
            self._held_back.save_weights_and_state()

    def _sample_weights(self) -> list[Tensor]:
        with private.unobserved():
            return [sample(parameter.weight).clone() for parameter in self.optimizer.parameters]

    def _report_weight_edits(self) -> None:
        self._monitor.work.check(self._observers.weights.report_edits, self.optimizer)

    def _once_gradients_are_final(
        self, arguments: Arguments, action: Callable[[], None]
    ) -> Arguments:
        """Act now, or after the closure's first call. L-BFGS moves weights between later ones."""
        args, kwargs = arguments
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            action()
            return arguments
        if not (self._is_stock or self._has_begun) and self._monitor.action is not None:
            self._samples = self._samples or self._sample_weights()
        was_called = False

        def observed_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            nonlocal was_called
            if was_called:
                return closure(*closure_args, **closure_kwargs)
            was_called = True
            checks_closure = not self._is_stock and not self._are_weights_displaced()
            result = closure(*closure_args, **closure_kwargs)
            if checks_closure:
                self._report_weight_edits()
            action()
            return result

        if len(args) > 1:
            return (args[0], observed_closure, *args[2:]), kwargs
        kwargs["closure"] = observed_closure  # torch passes on this very dictionary
        return args, kwargs

    def _are_weights_displaced(self) -> bool:
        """Return whether the weights have moved within the step, as SAM's do for its closure."""
        have_moved = self._observers.weights.have_moved
        return self._monitor.work.check(have_moved, self.optimizer.parameters) is not False


@dataclass
class _Wrapper:
    """An object that steps an optimizer and fires no hook."""

    optimizers: "weakref.WeakSet[WatchedOptimizer]" = field(default_factory=weakref.WeakSet)
    stepped: list[WatchedOptimizer] = field(default_factory=list)  # in its present call
    is_running: bool = False
    has_closure: bool = False
    missed_calls: int = 0


@dataclass
class _Running:
    """An optimizer whose hooks have begun to fire."""

    optimizer: "weakref.ref[Optimizer]"
    watched: WatchedOptimizer | None = None  # None if it is not, or its hooks fire a second time
    call: StepCall | None = None  # its own, or that of the optimizer around it
    is_outermost: bool = False
    wrappers: list[_Wrapper] = field(default_factory=list)
    has_other_hooks: bool = False


class StepHooks(ExitStack):
    """Finds the call that each hook belongs to, and the wrappers around it."""

    def __init__(self, monitor: Monitor, deliver: Callable[[Decision], None]) -> None:
        super().__init__()
        self.running: list[_Running] = []  # outermost first
        self._monitor, self._deliver = monitor, deliver
        self._work, self._observers = monitor.work, monitor.observers
        self._hooks: weakref.WeakKeyDictionary[Optimizer, InnermostHooks]
        self._hooks = weakref.WeakKeyDictionary()
        self._wrappers: weakref.WeakKeyDictionary[Any, _Wrapper] = weakref.WeakKeyDictionary()
        self._patched_instances: weakref.WeakSet[Any] = weakref.WeakSet()
        self._step_patches = StepPatches(self)
        self.callback(self._remove_hooks)

    def step_begins(self, optimizer: Optimizer) -> None:
        """Prepare for a step, before any of the optimizer's own hooks."""
        running, enclosing = _Running(weakref.ref(optimizer)), self.forget_ended_steps()
        self._work.check(self._find_call, running, optimizer, enclosing)
        self.running.append(running)

    def step_ends(self, optimizer: Optimizer) -> None:
        """Hand back to the user's loop, after all of the optimizer's own hooks."""
        if self._current(optimizer) is None:
            self.forget_ended_steps(also_running=optimizer)
        running = self.running.pop() if self._current(optimizer) else None
        if running is None or running.call is None or not running.is_outermost:
            return
        watched = running.call.optimizer
        if running.wrappers and running.has_other_hooks:  # before a wrapper is trusted with them
            self._monitor.work.check(self._observers.weights.report_edits, watched)
        for wrapper in running.wrappers:
            wrapper.stepped.append(watched)
            if not wrapper.is_running:  # we cannot tell when it is done with the weights
                self._observers.forget_weights_and_state(watched)
        if not private.in_backward():
            self._monitor.follow_plan()
            self._deliver(running.call.decision)

    def forget_ended_steps(self, also_running: Optimizer | None = None) -> list[Any]:
        """Close the steps that an exception has ended. Return the optimizers that are stepping."""
        enclosing = enclosing_optimizers(filter(None, (r.optimizer() for r in self.running)))
        alive = set(map(id, [*enclosing, also_running]))
        while self.running and id(self.running[-1].optimizer() or self) not in alive:
            ended = self.running.pop()
            if ended.call is not None and ended.is_outermost:
                ended.call.abandon()
        return enclosing

    def _find_call(self, running: _Running, optimizer: Optimizer, enclosing: list[Any]) -> None:
        hooked = [other.optimizer() for other in self.running]
        if optimizer in hooked or (watched := self._monitor.optimizers.add(optimizer)) is None:
            return
        if optimizer not in self._hooks:
            hooks = uncompiled(self._before_update), uncompiled(self._after_update)
            self._hooks[optimizer] = InnermostHooks(optimizer, *hooks)
            if (stock := stock_class(optimizer)) and not has_stock_step(type(optimizer)):
                self._step_patches.add(stock, self._around_inherited_step)
        running.has_other_hooks = self._hooks[optimizer].move_inside(optimizer)
        running.watched = watched
        for other in self.running:
            if other.call is not None and not other.call.optimizer.keys.isdisjoint(watched.keys):
                running.call = other.call
                return
        for wrapper in {id(item): item for item in enclosing}.values():
            if wrapper is not optimizer and id(wrapper) not in map(id, hooked):
                running.wrappers.append(self._meet_wrapper(wrapper, watched))
        running.call, running.is_outermost = StepCall(self._monitor, self._deliver, watched), True

    def _current(self, optimizer: Optimizer) -> _Running | None:
        is_current = self.running and self.running[-1].optimizer() is optimizer
        return self.running[-1] if is_current and self._work.is_users_turn() else None

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        running = self._current(optimizer)
        if running is None or running.call is None or running.watched is None:
            return None
        if running.is_outermost:
            return running.call.enter((args, kwargs))
        return running.call.enter_part(running.watched, (args, kwargs))

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        running = self._current(optimizer)
        if running is None or running.call is None or running.watched is None:
            return
        if running.is_outermost:
            running.call.leave()
        else:
            running.call.leave_part(running.watched)

    def _around_inherited_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @uncompiled
        def subclass_call(optimizer: Optimizer) -> StepCall | None:
            if not self._work.is_users_turn() or has_stock_step(type(optimizer)):
                return None
            own = [each for each in self.running if each.optimizer() is optimizer]
            return own[0].call if own and own[0].is_outermost else None

        @wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            call = subclass_call(args[0])
            if call is None or call.in_inherited_step:
                return original(*args, **kwargs)
            args, kwargs = uncompiled(call.enter_part)(call.optimizer, (args, kwargs))
            call.in_inherited_step = True
            try:
                result = original(*args, **kwargs)
            finally:
                call.in_inherited_step = False
            uncompiled(call.leave_part)(call.optimizer)
            return result

        return step

    def _meet_wrapper(self, wrapper: Any, optimizer: WatchedOptimizer) -> _Wrapper:
        """Trust what a wrapper has done so far, or else patch its ``step`` for the next call."""
        known, name = self._wrappers.setdefault(wrapper, _Wrapper()), type(wrapper).__name__
        known.optimizers.add(optimizer)
        if known.is_running:
            if not known.has_closure:
                self._monitor.work.check(self._observers.weights.trust, optimizer, name)
            return known
        known.missed_calls += 1
        if known.missed_calls > thresholds.STEPS_THAT_MAKE_A_HABIT * len(known.optimizers):
            self._monitor.mark_unchecked(
                f"weights between steps: the step of {name} is called through a reference that "
                "cannot be observed"
            )
        elif "step" not in vars(wrapper):
            self._step_patches.add(type(wrapper), self._around_wrapper_step)
        elif wrapper not in self._patched_instances:  # a scheduler has put its own there
            self._patched_instances.add(wrapper)
            wrapper.step = self._around_wrapper_step(wrapper.step, weakref.ref(wrapper))
        return known

    def _around_wrapper_step(
        self, original: Callable[..., Any], instance: Callable[[], Any] | None = None
    ) -> Callable[..., Any]:
        begins, ends = uncompiled(self._wrapper_begins), uncompiled(self._wrapper_ends)

        @wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            wrapper = args[0] if instance is None else instance()
            has_closure = any(map(callable, [*args[instance is None :], *kwargs.values()]))
            known = begins(wrapper, has_closure)
            try:
                return original(*args, **kwargs)
            finally:
                if known is not None:
                    ends(wrapper, known)

        step.watched_by = self  # type: ignore[attr-defined]
        return step

    def _wrapper_begins(self, wrapper: Any, has_closure: bool) -> _Wrapper | None:
        known = self._wrappers.get(wrapper) if self._work.is_users_turn() else None
        if known is None or known.is_running:
            return None
        known.is_running, known.has_closure, known.stepped = True, has_closure, []
        for optimizer in () if has_closure else known.optimizers:
            self._monitor.work.check(self._observers.weights.report_edits, optimizer)
        return known

    def _wrapper_ends(self, wrapper: Any, known: _Wrapper) -> None:
        stepped, known.is_running, known.stepped = known.stepped, False, []
        for optimizer in stepped if self._work.is_users_turn() else ():
            self._monitor.work.check(
                self._observers.weights.trust, optimizer, type(wrapper).__name__
            )
            self._monitor.work.check(self._observers.state.forget_what_changed, optimizer)

    def _remove_hooks(self) -> None:
        for hooks in list(self._hooks.values()):
            hooks.remove()
        for wrapper in list(self._patched_instances):
            if getattr(wrapper.step, "watched_by", None) is self:
                wrapper.step = wrapper.step.__wrapped__
