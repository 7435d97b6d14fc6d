"""Hears every optimizer step, through whatever wrappers, subclasses and nesting it comes."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer

from gradaudit.numerics import thresholds
from gradaudit.torch_api.optimizers import (
    InnermostHooks,
    enclosing_optimizers,
    has_stock_step,
    stock_class,
)
from gradaudit.torch_api.patches import StepPatches
from gradaudit.watching.loop import Loop
from gradaudit.watching.phase import Phase
from gradaudit.watching.step_call import Arguments, StepCall
from gradaudit.watching.updates import Updates

# Our hooks must stay out of the user's compiled graphs.
uncompiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


@dataclass
class _Running:
    """An optimizer whose hooks have begun to fire."""

    optimizer: "weakref.ref[Optimizer]"
    phase: Phase | None = None  # None if it is not watched, or its hooks fire a second time
    call: StepCall | None = None  # its own, or that of the optimizer around it
    wrappers: list["_Wrapper"] = field(default_factory=list)
    has_other_hooks: bool = False

    @property
    def is_outermost(self) -> bool:
        return self.call is not None and self.call.phase is self.phase


@dataclass
class _Wrapper:
    """An object that steps an optimizer and fires no hook, as Lookahead or Accelerate's."""

    phases: "weakref.WeakSet[Phase]" = field(default_factory=weakref.WeakSet)
    stepped: list[Phase] = field(default_factory=list)
    running: bool = False
    has_closure: bool = False
    unheard_calls: int = 0


class StepHooks(ExitStack):
    def __init__(self, loop: Loop, updates: Updates, deliver: Callable[[], None]) -> None:
        super().__init__()
        self._loop, self._updates, self._deliver = loop, updates, deliver
        self._running: list[_Running] = []
        self._hooks: weakref.WeakKeyDictionary[Optimizer, InnermostHooks]
        self._hooks = weakref.WeakKeyDictionary()
        self._wrappers: weakref.WeakKeyDictionary[Any, _Wrapper] = weakref.WeakKeyDictionary()
        self._patched_instances: weakref.WeakSet[Any] = weakref.WeakSet()
        self._step_patches = StepPatches(self)
        self.callback(self._remove_hooks)

    def step_begins(self, optimizer: Optimizer) -> None:
        """Before any of the optimizer's own hooks."""
        running, loop = _Running(weakref.ref(optimizer)), self._loop
        enclosing = self.forget_ended_steps()
        with loop.work.checks():
            is_repeat = any(other.optimizer() is optimizer for other in self._running)
            if not is_repeat and (phase := loop.phases.meet(optimizer)) is not None:
                self._join(running, phase, optimizer, enclosing)
        self._running.append(running)

    def step_ends(self, optimizer: Optimizer) -> None:
        """After all of the optimizer's own hooks."""
        if self._current(optimizer) is None:
            self.forget_ended_steps(also_running=optimizer)
        running = self._running.pop() if self._current(optimizer) else None
        if running is None or running.phase is None or not running.is_outermost:
            return
        loop, phase = self._loop, running.phase
        if running.wrappers and running.has_other_hooks and loop.observers.following:
            with loop.work.checks():
                loop.observers.weights.settle(phase)  # before a wrapper is trusted with them
        for wrapper in running.wrappers:
            wrapper.stepped.append(phase)
            if not wrapper.running:  # we cannot tell when it is done with the weights
                loop.observers.weights.drop_copies(phase.parameters)
                loop.observers.state.drop(phase)
        if self._updates.running_backward is None:
            loop.listen()
            self._deliver()

    def forget_ended_steps(self, also_running: Optimizer | None = None) -> list[Any]:
        """An exception fires no hook. Return the optimizers whose steps are really under way."""
        enclosing = enclosing_optimizers()
        alive = set(map(id, [*enclosing, also_running]))
        while self._running and id(self._running[-1].optimizer() or self) not in alive:
            ended = self._running.pop()
            if ended.call is not None and ended.is_outermost:
                ended.call.abandon()
        return enclosing

    @property
    def any_running(self) -> bool:
        return bool(self._running)

    def _join(
        self, running: _Running, phase: Phase, optimizer: Optimizer, enclosing: list[Any]
    ) -> None:
        if optimizer not in self._hooks:
            hooks = uncompiled(self._before_update), uncompiled(self._after_update)
            self._hooks[optimizer] = InnermostHooks(optimizer, *hooks)
            self._hear_inherited_step(optimizer)
        running.has_other_hooks = self._hooks[optimizer].move_inside(optimizer)
        calls = [other.call for other in self._running if other.call is not None]
        outer = next((call for call in calls if not call.phase.keys.isdisjoint(phase.keys)), None)
        hooked = {id(other.optimizer()) for other in self._running}
        for wrapper in {id(item): item for item in enclosing if id(item) not in hooked}.values():
            if outer is None and wrapper is not optimizer:
                running.wrappers.append(self._meet_wrapper(wrapper, phase))
        running.phase = phase
        running.call = outer or StepCall(self._loop, self._updates, self._deliver, phase)

    def _current(self, optimizer: Optimizer) -> _Running | None:
        is_current = self._running and self._running[-1].optimizer() is optimizer
        return self._running[-1] if is_current and self._loop.is_heard() else None

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        running = self._current(optimizer)
        if running is None or running.call is None or running.phase is None:
            return None
        if running.is_outermost:
            return running.call.enter((args, kwargs))
        return running.call.enter_part(running.phase, (args, kwargs))

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        running = self._current(optimizer)
        if running is None or running.call is None or running.phase is None:
            return
        if running.is_outermost:
            running.call.leave()
        else:
            running.call.leave_part(running.phase)

    def _hear_inherited_step(self, optimizer: Optimizer) -> None:
        stock = stock_class(optimizer)
        if stock is not None and not has_stock_step(type(optimizer)):
            self._step_patches.add(stock, self._around_inherited_step)

    def _around_inherited_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @uncompiled
        def subclass_call(optimizer: Optimizer) -> StepCall | None:
            if not self._loop.is_heard() or has_stock_step(type(optimizer)):
                return None
            own = [r for r in self._running if r.optimizer() is optimizer]
            return own[0].call if own and own[0].is_outermost else None

        @wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            call = subclass_call(args[0])
            if call is None or call.in_inherited_step:
                return original(*args, **kwargs)
            args, kwargs = uncompiled(call.enter_part)(call.phase, (args, kwargs))
            call.in_inherited_step = True
            try:
                result = original(*args, **kwargs)
            finally:
                call.in_inherited_step = False
            uncompiled(call.leave_part)(call.phase)
            return result

        return step

    def _meet_wrapper(self, wrapper: Any, phase: Phase) -> _Wrapper:
        known = self._wrappers.setdefault(wrapper, _Wrapper())
        known.phases.add(phase)
        if known.running:
            if not known.has_closure and self._loop.observers.following:
                self._loop.observers.weights.trust(phase, wrapper)
            return known
        known.unheard_calls += 1
        if known.unheard_calls > thresholds.STEPS_THAT_MAKE_A_HABIT * len(known.phases):
            self._loop.log.unchecked.mark(
                f"weights between steps: the step of {type(wrapper).__name__} is called through a "
                "reference that cannot be observed"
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
        loop = self._loop
        known = self._wrappers.get(wrapper) if loop.is_heard() else None
        if known is None or known.running:
            return None
        known.running, known.has_closure, known.stepped = True, has_closure, []
        if loop.observers.following and not has_closure:
            with loop.work.checks():
                for phase in known.phases:
                    loop.observers.weights.settle(phase)
        return known

    def _wrapper_ends(self, wrapper: Any, known: _Wrapper) -> None:
        loop = self._loop
        stepped, known.running, known.stepped = known.stepped, False, []
        if loop.observers.following and loop.is_heard():
            with loop.work.checks():
                for phase in stepped:
                    loop.observers.weights.trust(phase, wrapper)
                    loop.observers.state.forget_what_changed(phase)

    def _remove_hooks(self) -> None:
        for hooks in list(self._hooks.values()):
            hooks.remove()
        for wrapper in list(self._patched_instances):
            if getattr(wrapper.step, "watched_by", None) is self:
                wrapper.step = wrapper.step.__wrapped__
