"""One call of an optimizer's ``step``, and who answers for the weights at each moment of it.

- A stock optimizer answers for its update alone.
- A subclass answers for nothing around the stock step that it inherits.
- An optimizer with a rule of its own is trusted, also around other optimizers that it calls.
- A closure is always the user's code. Lightning runs the whole forward and backward in one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.numerics.reductions import sample
from gradaudit.numerics.tensors import same_bits
from gradaudit.torch_api import private
from gradaudit.torch_api.optimizers import has_stock_step, stock_class
from gradaudit.watching.guarding.holding_back import HeldBackUpdate
from gradaudit.watching.loop import Loop
from gradaudit.watching.phase import Phase
from gradaudit.watching.updates import Updates

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepCall:
    def __init__(
        self, loop: Loop, updates: Updates, deliver: Callable[[], None], phase: Phase
    ) -> None:
        self.phase = phase
        self.in_inherited_step = False
        self._loop, self._updates, self._deliver = loop, updates, deliver
        self._parts: list[Phase] = []
        self._is_stock = has_stock_step(type(phase.optimizer))
        self._inherited_step_ran = False
        self._begun = self._ended = self._is_empty = False
        self._held_back: HeldBackUpdate | None = None
        self._samples: list[Tensor] | None = None  # of the weights, before a closure

    def enter(self, arguments: Arguments) -> Arguments:
        """After the user's own pre-hooks."""
        if not self.phase.updates:  # between stages, weights may be reset, pruned or merged
            self._loop.observers.weights.drop_copies(self.phase.parameters)
        if not self._is_stock:
            self._settle_weights()
            if self._loop.guard is not None:
                self._samples = self._sample_weights()
        return self._once_gradients_are_final(arguments, self._begin)

    def enter_part(self, part: Phase, arguments: Arguments) -> Arguments:
        """The step that a subclass inherits, or that of an optimizer inside this one."""
        return self._once_gradients_are_final(arguments, partial(self._begin_part, part))

    def leave_part(self, part: Phase) -> None:
        if self._begun and not self._is_empty:
            self._parts.append(part)
            self._updates.end_part(self.phase, part)
            self._listen_for_writes()

    def leave(self) -> None:
        """Before the user's own post-hooks."""
        if not self._begun:  # it has not called its closure
            self._begin()
        loop = self._loop
        self._end()
        if self._held_back is not None:
            self._held_back.undo()
        if self._is_empty:
            with loop.work.checks():
                loop.observers.weights.drop_copies(self.phase.parameters)
                loop.observers.state.drop(self.phase)
            return
        if self._inherited_step_ran:
            self._settle_weights()
        elif not self._is_stock:
            self._trust_weights()
            if not self._parts:
                loop.log.note(f"the update rule of {self.phase.title} was trusted")
        self._updates.end(self.phase, self._parts)

    def abandon(self) -> None:
        if self._begun and not self._ended:
            self._end()
            self._updates.abandon(self.phase)
            self._loop.plan_again()

    def _begin(self) -> None:
        if self._begun:
            return
        self._begun = True
        loop = self._loop
        loop.updating += 1
        if not loop.backwards:
            with loop.work.checks():
                self._is_empty = self._updates.is_empty(self.phase)
        if self._is_empty:
            loop.recorder.stop()
            return
        if self._is_stock:
            self._settle_weights()
        self._updates.begin(self.phase, self.phase, self._stock_class(self.phase, self._is_stock))
        self._ask_guard_and_deliver()
        self._listen_for_writes()

    def _begin_part(self, part: Phase) -> None:
        self._begin()
        if self._is_empty:
            return
        self._loop.recorder.stop()
        self.phase.calls_other_steps = True
        if part is self.phase:
            self._inherited_step_ran = True
            self._settle_weights()
        else:
            self._trust_weights()
        is_stock = part is self.phase or has_stock_step(type(part.optimizer))
        self._updates.begin(self.phase, part, self._stock_class(part, is_stock))
        self._ask_guard_and_deliver()  # the rule around it may have changed the gradients
        if self._held_back is not None and is_stock and part.optimizer is not None:
            self._held_back.hide_gradients(part.optimizer)

    def _hold_back(self) -> None:
        optimizer = self.phase.optimizer
        assert optimizer is not None
        self._held_back = HeldBackUpdate(optimizer, self._loop.budget)
        if self._is_stock:
            self._held_back.hide_gradients(optimizer)
            return
        self._held_back.zero_gradients()
        # An optimizer that has displaced the weights will move them back, as SAM does.
        if all(map(same_bits, self._samples or (), self._sample_weights())):
            self._held_back.save_weights_and_state()

    def _sample_weights(self) -> list[Tensor]:
        with private.unobserved():
            return [sample(parameter.weight).clone() for parameter in self.phase.parameters]

    def _end(self) -> None:
        self._ended = True
        self._loop.updating -= 1
        if not self._is_stock and self._updates.running_backward is None:
            self._loop.recorder.stop()

    def _stock_class(self, phase: Phase, is_stock: bool) -> type | None:
        optimizer: Optimizer | None = phase.optimizer
        kind = stock_class(optimizer) if optimizer is not None and is_stock else None
        return kind if kind is not None and has_stock_step(kind) else None

    def _once_gradients_are_final(
        self, arguments: Arguments, action: Callable[[], None]
    ) -> Arguments:
        """Act now, or after the closure's first call. L-BFGS moves weights between later ones."""
        args, kwargs = arguments
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            action()
            return arguments
        called = False

        def observed_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            nonlocal called
            if called:
                return closure(*closure_args, **closure_kwargs)
            called = True
            checks_closure = not self._is_stock and not self._weights_are_displaced()
            result = closure(*closure_args, **closure_kwargs)
            if checks_closure:
                self._settle_weights()
            action()
            return result

        if len(args) > 1:
            return (args[0], observed_closure, *args[2:]), kwargs
        kwargs["closure"] = observed_closure  # torch passes on this very dictionary
        return args, kwargs

    def _ask_guard_and_deliver(self) -> None:
        try:
            is_refused = self._held_back is None and self._updates.is_refused(self.phase)
            self._deliver()
            if is_refused:
                self._hold_back()
        except BaseException:
            self.abandon()
            raise

    def _listen_for_writes(self) -> None:
        """Only on the way to another step: a rule of its own runs under no mode of ours."""
        in_backward = self._updates.running_backward is not None
        if self.phase.calls_other_steps and self._loop.plan.audit and not in_backward:
            self._loop.recorder.listen(passive=True)

    def _settle_weights(self) -> None:
        if self._loop.observers.following:
            with self._loop.work.checks():
                self._loop.observers.weights.settle(self.phase)

    def _trust_weights(self) -> None:
        if self._loop.observers.following:
            with self._loop.work.checks():
                self._loop.observers.weights.trust(self.phase, self.phase.optimizer)

    def _weights_are_displaced(self) -> bool:
        """SAM calls its closure at other weights, and moves them back afterwards."""
        with self._loop.work.checks():
            return self._loop.observers.weights.have_moved(self.phase.parameters)
        return True
