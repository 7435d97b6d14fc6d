"""Observes the steps of DeepSpeed's ZeRO, which takes gradients away from the model's parameters.

A stand-in optimizer holds those parameters all the same. What the optimizer inside ZeRO is given
is sketched as parts of their gradients, so the ranks can compare it with what backward delivered.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.distributed.sketch import sketch
from gradaudit.live.inventory import instances_of
from gradaudit.report.errors import UsageError
from gradaudit.torch_api import deepspeed
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.optimizers import parameters_of
from gradaudit.torch_api.patches import StepPatches
from gradaudit.watching.monitor import Monitor
from gradaudit.watching.optimizers import WatchedOptimizer
from gradaudit.watching.step_record import Outcome
from gradaudit.watching.verdict import Decision

_NO_GUARD = (
    "a guard cannot hold back a step of DeepSpeed's ZeRO, which owns the gradients; use watch"
)
_NOTE = "under DeepSpeed's ZeRO, the update itself and the weights between steps were trusted"


class ZeRO:
    """Stands for a ZeRO optimizer, as if that stepped the model's own parameters."""

    def __init__(self, zero: Any) -> None:
        self.param_groups = [{"params": deepspeed.parameters_of(zero)}]
        self.defaults = zero.optimizer.defaults
        self.state: dict[Tensor, Any] = {}


class Partition(NamedTuple):
    """Sketches of the part of one parameter that this rank steps."""

    weight: Tensor
    gradient: Tensor


class ZeroSteps(ExitStack):
    def __init__(self, monitor: Monitor, deliver: Callable[[Decision], None]) -> None:
        super().__init__()
        self.partitions: dict[int, Partition] = {}  # of the step under way, by parameters' keys
        self._monitor, self._deliver = monitor, deliver
        self._known: weakref.WeakKeyDictionary[Any, tuple[ZeRO, WatchedOptimizer]]
        self._known = weakref.WeakKeyDictionary()
        self._step_patches = StepPatches(self)

    def before_backward(self, graph: Graph) -> Tensor | None:
        """Find the ZeRO optimizers that own its leaves. Return their loss scale, if any."""
        if deepspeed.optimizer_class() is None:
            return None
        scale = self._monitor.work.check(self._find_optimizers_and_scale, graph)
        if self._known and self._monitor.action is not None:
            raise UsageError(_NO_GUARD)
        return scale

    def _find_optimizers_and_scale(self, graph: Graph) -> Tensor | None:
        kind = deepspeed.optimizer_class()
        if kind is not None and self._monitor.plan.compare and any(map(self._is_new, graph.leaves)):
            optimizers: list[Any] = instances_of(kind)
            for zero in optimizers:
                self._add(zero)
        scales = {deepspeed.loss_scale(zero) for zero in self._known}
        return torch.tensor(scales.pop()) if len(scales) == 1 and scales != {1.0} else None

    def _is_new(self, leaf: Tensor) -> bool:
        tracked = self._monitor.inventory.get(leaf)
        return deepspeed.is_partitioned(leaf) and tracked is not None and not tracked.is_partitioned

    def _add(self, zero: Any) -> None:
        monitor = self._monitor
        is_ours = any(map(monitor.inventory.get, deepspeed.parameters_of(zero)))
        if zero in self._known or not is_ours:
            return
        stand_in: Any = ZeRO(zero)
        self._known[zero] = stand_in, monitor.optimizers.replace(zero.optimizer, stand_in)
        hook = partial(self._before_inner_step, weakref.ref(zero))
        self.callback(zero.optimizer.register_step_pre_hook(hook).remove)
        self._step_patches.add(type(zero), self._around_step)
        monitor.log.note(_NOTE)

    def _around_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        monitor = self._monitor

        @wraps(original)
        def step(zero: Any, *args: Any, **kwargs: Any) -> Any:
            if zero not in self._known or not monitor.work.is_users_turn():
                return original(zero, *args, **kwargs)
            _, optimizer = self._known[zero]
            monitor.pause_recording(optimizer)
            try:
                result = original(zero, *args, **kwargs)
                # Only now has every partition been seen.
                outcome = Outcome.OVERFLOWED if deepspeed.has_overflowed(zero) else Outcome.APPLIED
                decision = monitor.whole_step(optimizer, outcome)
            finally:
                self.partitions = {}
                monitor.follow_plan()
            self._deliver(decision)
            return result

        return step

    def _before_inner_step(self, zero: Callable[[], Any], inner: Optimizer, *_: Any) -> None:
        if self._monitor.plan.compare and self._monitor.work.is_users_turn():
            self._monitor.work.check(self._sketch_partitions, zero(), inner)

    def _sketch_partitions(self, zero: Any, inner: Optimizer) -> None:
        for flat in (tensor for tensor in parameters_of(inner) if tensor.grad is not None):
            for fragment in deepspeed.fragments_in(flat, zero):
                weight, gradient = (_sketch(tensor, fragment) for tensor in (flat, flat.grad))
                self.partitions[id(fragment.parameter)] = Partition(weight, gradient)


def _sketch(flat: Any, fragment: deepspeed.Fragment) -> Tensor:
    """Sketch the whole rows around a fragment, with zeros for what other ranks hold."""
    shape, part = deepspeed.whole_shape(fragment.parameter), flat.detach()[fragment.in_partition]
    row = max(shape[1:].numel(), 1)
    first_row, before = divmod(fragment.start, row)
    rows = torch.nn.functional.pad(part, (before, -(before + len(part)) % row))
    offsets = (first_row, *[0] * len(shape[1:]))
    return sketch(rows.view(len(rows) // row, *shape[1:]), offsets, shape or (1,))
