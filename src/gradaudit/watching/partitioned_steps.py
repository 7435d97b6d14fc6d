"""Hears the steps of DeepSpeed's ZeRO, which takes gradients away from the model's parameters.

Its phase holds those parameters all the same. What the optimizer inside it is given is sketched as
parts of their gradients, so the ranks can compare it with what their backward calls delivered.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.report.errors import UsageError
from gradaudit.torch_api import deepspeed
from gradaudit.torch_api.optimizers import parameters_of
from gradaudit.torch_api.patches import StepPatches
from gradaudit.watching.events import Backward
from gradaudit.watching.inventory import instances_of
from gradaudit.watching.loop import Loop
from gradaudit.watching.phase import Phase
from gradaudit.watching.ranks.sketch import sketch
from gradaudit.watching.step_record import Partition
from gradaudit.watching.updates import Updates

_NO_GUARD = (
    "a guard cannot hold back a step of DeepSpeed's ZeRO, which owns the gradients; use watch"
)
_NOTE = "under DeepSpeed's ZeRO, the update itself and the weights between steps were trusted"


class ZeRO:
    """Stands for a ZeRO optimizer, as if that stepped the model's own parameters."""

    def __init__(self, zero: Any) -> None:
        self.param_groups = [{"params": deepspeed.parameters_of(zero)}]
        self.defaults = zero.optimizer.defaults


class PartitionedSteps(ExitStack):
    def __init__(self, loop: Loop, updates: Updates, deliver: Callable[[], None]) -> None:
        super().__init__()
        self._loop, self._updates, self._deliver = loop, updates, deliver
        self._known: weakref.WeakKeyDictionary[Any, tuple[Any, Phase]] = weakref.WeakKeyDictionary()
        self._step_patches = StepPatches(self)

    def before_backward(self, backward: Backward, leaves: Callable[[], Sequence[Tensor]]) -> None:
        loop, kind = self._loop, deepspeed.optimizer_class()
        if kind is None:
            return
        with loop.work.checks():
            if loop.plan.check and any(map(self._is_new, leaves())):
                optimizers: list[Any] = instances_of(kind)
                for zero in optimizers:
                    self._meet(zero)
            scales = {deepspeed.loss_scale(zero) for zero in self._known}
            if len(scales) == 1 and scales != {1.0}:
                backward.scale = torch.tensor(scales.pop())
        if self._known and loop.guard is not None:
            raise UsageError(_NO_GUARD)

    def _is_new(self, leaf: Tensor) -> bool:
        tracked = self._loop.inventory.get(leaf)
        return deepspeed.is_partitioned(leaf) and tracked is not None and not tracked.is_partitioned

    def _meet(self, zero: Any) -> None:
        loop = self._loop
        if zero in self._known or not any(map(loop.inventory.get, deepspeed.parameters_of(zero))):
            return
        stand_in: Any = ZeRO(zero)
        self._known[zero] = stand_in, loop.phases.take_over(zero.optimizer, stand_in)
        hook = partial(self._before_inner_step, weakref.ref(zero))
        self.callback(zero.optimizer.register_step_pre_hook(hook).remove)
        self._step_patches.add(type(zero), self._around_step)
        loop.log.note(_NOTE)

    def _around_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def step(zero: Any, *args: Any, **kwargs: Any) -> Any:
            if zero not in self._known or not self._loop.is_heard():
                return original(zero, *args, **kwargs)
            _, phase = self._known[zero]
            self._updates.begin_partitioned(phase)
            try:
                result = original(zero, *args, **kwargs)
            except BaseException:
                self._updates.abandon(phase)
                raise
            self._updates.end_partitioned(phase, skipped=deepspeed.has_overflowed(zero))
            self._deliver()
            return result

        return step

    def _before_inner_step(self, zero: Callable[[], Any], inner: Optimizer, *_: Any) -> None:
        loop = self._loop
        if not loop.is_heard():
            return
        with loop.work.checks():
            record = self._known[zero()][1].record
            if record.update is None or not record.checked:
                return
            for flat in (tensor for tensor in parameters_of(inner) if tensor.grad is not None):
                for fragment in deepspeed.fragments_in(flat, zero()):
                    weight, gradient = (_sketch(t, fragment) for t in (flat, flat.grad))
                    record.update.partitions[id(fragment.parameter)] = Partition(weight, gradient)


def _sketch(flat: Any, fragment: deepspeed.Fragment) -> Tensor:
    """Whole rows around the fragment, with zeros for the elements that other ranks hold."""
    shape, part = deepspeed.whole_shape(fragment.parameter), flat.detach()[fragment.in_partition]
    row = max(shape[1:].numel(), 1)
    first_row, before = divmod(fragment.start, row)
    rows = torch.nn.functional.pad(part, (before, -(before + len(part)) % row))
    offsets = (first_row, *[0] * len(shape[1:]))
    return sketch(rows.view(len(rows) // row, *shape[1:]), offsets, shape or (1,))
