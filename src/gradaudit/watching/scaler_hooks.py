"""Follows a gradient scaler: its factor, its unscaling, and the steps that it skips."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer

from gradaudit.live.backward_hook import after_each_call, uncompiled
from gradaudit.numerics.tensors import flat_tensors
from gradaudit.report.report import InconsistentGradientError
from gradaudit.torch_api import scalers
from gradaudit.torch_api.patches import Patch
from gradaudit.watching.events import Backward, Unscaled
from gradaudit.watching.monitor import Monitor
from gradaudit.watching.optimizers import WatchedOptimizer
from gradaudit.watching.step_record import Outcome
from gradaudit.watching.verdict import APPLY, Decision


class ScalerHooks:
    def __init__(self, monitor: Monitor, deliver: Callable[[Decision], None]) -> None:
        self._monitor, self._deliver, self._work = monitor, deliver, monitor.work

    def patches(self) -> dict[Patch, Any]:
        return {
            Patch.SCALER_SCALE: after_each_call(self._mark_scale),
            Patch.SCALER_UNSCALE: self._around_unscale,
            Patch.SCALER_STEP: self._around_step,
        }

    def _is_observed(self, scaler: Any) -> bool:
        return scaler.is_enabled() and self._work.is_users_turn()

    def _mark_scale(self, scaler: Any, scaled: Any) -> None:
        if self._is_observed(scaler):
            self._work.check(scalers.mark_loss_scale, scaler, flat_tensors(scaled))

    def _around_unscale(self, original: Callable[..., None]) -> Callable[..., None]:
        observers = self._monitor.observers

        @wraps(original)
        def unscale_(scaler: Any, optimizer: Optimizer) -> None:
            is_observed = self._is_observed(scaler)
            if is_observed:
                self._recover_from_our_error(scaler, optimizer)
                self._work.check(observers.before_unscaling, optimizer)
            original(scaler, optimizer)
            if is_observed:
                self._work.check(observers.after_unscaling, optimizer)

        return uncompiled(unscale_)

    def _around_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_observed(scaler):
                return original(scaler, optimizer, *args, **kwargs)
            self._recover_from_our_error(scaler, optimizer)
            counts = {each: each.steps for each in self._monitor.optimizers.watched}
            try:
                result = original(scaler, optimizer, *args, **kwargs)
            except InconsistentGradientError:
                scalers.take_scale_back(optimizer)
                raise
            if all(each.steps == count for each, count in counts.items()):
                self._count_skipped_step(scaler, optimizer)
            return result

        return step

    def _recover_from_our_error(self, scaler: Any, optimizer: Optimizer) -> None:
        """Let the scaler take new gradients, if an error of ours has kept it from its ``update``.

        It would otherwise raise on every later step, or take scaled gradients for unscaled ones.
        """
        optimizers = self._monitor.optimizers
        if not any(each.was_interrupted for each in optimizers.watched):
            return
        for each in self._work.check(optimizers.behind, optimizer) or ():
            if each.was_interrupted and _has_scaled_gradients(each):
                each.was_interrupted = False
                scalers.expect_scaled_gradients(scaler, optimizer)

    def _count_skipped_step(self, scaler: Any, optimizer: Optimizer) -> None:
        """Count a skipped step, unless a wrapper has only held it back for accumulation."""
        monitor = self._monitor

        def skipped() -> list[WatchedOptimizer]:
            has_overflowed = scalers.found_overflow(scaler, optimizer)
            return monitor.optimizers.behind(optimizer) if has_overflowed else []

        overflowed = self._work.check(skipped) or []
        decisions = [monitor.whole_step(each, Outcome.OVERFLOWED) for each in overflowed]
        if overflowed:
            monitor.follow_plan()
        self._deliver(next((each for each in decisions if each.kind == "stop"), APPLY))


def _has_scaled_gradients(optimizer: WatchedOptimizer) -> bool:
    """Return whether a backward has run since its last step and since it was last unscaled."""
    events = [event for event in optimizer.events if isinstance(event, Backward | Unscaled)]
    return bool(events) and isinstance(events[-1], Backward)
