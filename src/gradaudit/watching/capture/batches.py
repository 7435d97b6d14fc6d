"""Keeps copies of what went into each backward, until its step has been judged.

They are copies because a loop may fill one buffer again for each micro-batch, and a layer may work
in place on its input.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn

from gradaudit.capturing.manifest import CallEntry, MicroBatchEntry
from gradaudit.capturing.values import Encoder, decode
from gradaudit.live.calls.noted_call import Forward, NotedCall
from gradaudit.live.inventory import plain_name, unwrapped
from gradaudit.numerics.digests import name_of_dtype
from gradaudit.numerics.random_state import GlobalRandomState
from gradaudit.torch_api.call_settings import CallSettings
from gradaudit.watching.observers.buffers import Buffers


class Copied:
    """A nested value, with copies of its tensors."""

    def __init__(self, value: Any) -> None:
        encoder = Encoder(lambda t: t.detach().clone().requires_grad_(t.requires_grad))
        self._encoded, self._tensors = encoder.encode(value, ""), encoder.tensors

    def value(self) -> Any:
        return decode(self._encoded, self._tensors.__getitem__)


@dataclass(frozen=True)
class KeptCall:
    module: ref[nn.Module] | None  # None for a compiled function
    arguments: Copied
    random_state: GlobalRandomState
    settings: CallSettings
    grad_enabled: bool
    buffers: dict[int, Tensor]  # as they were before the step's forward


@dataclass(frozen=True)
class MicroBatch:
    calls: list[KeptCall]
    tensors: Copied
    loss: Copied


class Batches:
    def __init__(self, buffers: Buffers, is_weight: Callable[[Tensor], bool]) -> None:
        self._buffers, self._is_weight = buffers, is_weight
        self._calls: WeakKeyDictionary[NotedCall, KeptCall] = WeakKeyDictionary()
        self._copies_of_buffers: dict[int, Tensor] = {}
        self._has_begun = False  # the step's forward

    def before_call(self, call: NotedCall, args: Any, kwargs: Any) -> None:
        assert isinstance(call.random, GlobalRandomState)
        if not self._has_begun:
            self._copies_of_buffers, self._has_begun = self._buffers.copies(), call.grad_enabled
        how = call.random, call.settings, call.grad_enabled, self._copies_of_buffers
        module = None if call.module is None else ref(call.module)
        self._calls[call] = KeptCall(module, Copied((tuple(args), dict(kwargs))), *how)

    def behind(self, forward: Forward, roots: Sequence[Tensor]) -> MicroBatch:
        """Return what has led to a backward that is about to run."""
        operands = {
            id(tensor): tensor
            for call, inputs in forward.calls.items()
            for tensor in (() if call in self._calls else inputs.others)
            if not (isinstance(tensor, nn.Parameter) or self._is_weight(tensor))
        }
        calls = [self._calls[call] for call in forward.calls if call in self._calls]
        losses = [root.detach() for root in roots]
        loss = losses[0] if len(losses) == 1 else losses
        return MicroBatch(calls, Copied(list(operands.values())), Copied(loss))

    def step_ended(self) -> None:
        self._has_begun = False


def describe_batch(
    batch: MicroBatch, number: int, encoder: Encoder, models: Sequence[nn.Module]
) -> MicroBatchEntry:
    paths = {
        m: plain_name(path) for model in models for path, m in unwrapped(model).named_modules()
    }
    calls = []
    for index, call in enumerate(batch.calls):
        where = f"batches/{number}/calls/{index}"
        module = None if call.module is None else call.module()
        entry = CallEntry(
            "" if module is None else paths.get(unwrapped(module), type(module).__name__),
            encoder.encode(call.arguments.value(), where),
            encoder.encode(call.random_state.as_table(), f"{where}/random"),
            {kind: name_of_dtype(dtype) for kind, dtype in call.settings.autocast},
            call.grad_enabled,
        )
        calls.append(entry)
    tensors = encoder.encode(batch.tensors.value(), f"batches/{number}/tensors")
    return MicroBatchEntry(calls, tensors, encoder.encode(batch.loss.value(), f"batches/{number}"))
