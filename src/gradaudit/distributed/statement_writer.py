"""Puts one optimizer's record into the statement that this rank sends to the others."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from gradaudit.distributed.crossings import Crossings
from gradaudit.distributed.ddp import Declared
from gradaudit.distributed.deliveries import Delivery
from gradaudit.distributed.sketch import narrowest_dtype, sketch_of
from gradaudit.distributed.statement import (
    Message,
    ParameterEntry,
    Sketch,
    Statement,
    group_id,
    packed,
)
from gradaudit.distributed.zero import Partition
from gradaudit.live.tracked import Tracked
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.torch_api import deepspeed, distributed
from gradaudit.torch_api.optimizers import has_stock_step
from gradaudit.watching import events
from gradaudit.watching.step_record import StepRecord

_FOREIGN = (events.GradientKept, events.GradientLeftOver, events.GradientReused)


@dataclass
class OwnShare:
    """What this rank has seen of one backward, beyond what a single process would."""

    deliveries: dict[str, Delivery] | None = None  # on a compared step
    crossings: Crossings | None = None  # on an audited one


class StatementWriter:
    """It remembers how the weights began, and what audits have seen of the loss."""

    def __init__(self, rank: int, declared: Declared) -> None:
        self.declared = declared
        self.crossings: Crossings | None = None  # the latest that needed other ranks
        self._rank = rank
        self._beginnings: dict[str, tuple[Sketch, bool]] = {}
        self._groups: set[int] = set()
        self._regions: dict[str, int] = {}
        self._messages: list[Message] = []

    def uses_new_messages(self, shares: list[OwnShare]) -> bool:
        """Return whether the loss uses what came by a route that no statement has shown."""
        return not _routes_to_the_loss(_messages_in(shares)) <= _routes_to_the_loss(self._messages)

    def write(
        self, record: StepRecord, shares: list[OwnShare], partitions: Mapping[int, Partition]
    ) -> Statement:
        """Return the statement. It also lists what is in no optimizer, which another may step."""
        applied = record.applied
        audited = {n: each.crossings for n, each in enumerate(shares) if each.crossings is not None}
        for crossings in audited.values():
            self._groups |= crossings.groups
            self._regions |= crossings.regions
            self.crossings = crossings if crossings.true is not None else self.crossings
        trainable = [p for p in record.parameters if p.tensor.requires_grad]
        entries = [
            self._entry(parameter, record, shares, partitions.get(parameter.key))
            for parameter in (*trainable, *record.in_no_optimizer)
        ]
        statement = Statement(entries)
        _mark_cut_gradients(statement.entries, record)
        statement.is_followed = all(b.deliveries is not None for b in shares) and not any(
            isinstance(event, _FOREIGN) for event in record.events
        )
        if record.all(events.Unscaled) and applied and applied[-1].scale is not None:
            statement.loss_scale = float(applied[-1].scale)
        statement.is_rescaled = any(parameter.is_partitioned for parameter in trainable)
        self._messages = _messages_in(shares) if audited else self._messages
        statement.messages, statement.is_audited = self._messages, bool(audited)
        statement.groups = sorted(self._groups)
        statement.is_model_parallel = bool(self._groups) or self.crossings is not None
        statement.has_lossy_hook = self.declared.has_lossy_hook
        statement.audited = [n for n, c in audited.items() if c.true is not None or not c.groups]
        for crossings in audited.values():
            statement.crosses |= crossings.true is not None
            statement.loss, statement.multipliers = crossings.loss, crossings.multipliers
        if all(backward.means for backward in applied):
            for term, mean in ((t, m) for b in applied for t, m in b.means.items() if m.count):
                statement.means.setdefault(term, []).append((mean.count, mean.share))
        return statement

    def _entry(
        self,
        parameter: Tracked,
        record: StepRecord,
        shares: list[OwnShare],
        partition: Partition | None,
    ) -> ParameterEntry:
        name, tensor = parameter.name, parameter.tensor
        is_held = parameter not in record.in_no_optimizer
        if parameter.is_partitioned:
            part = final_part = _part_in_zero(tensor)
            nothing = torch.zeros(thresholds.SKETCH_SIZE, dtype=torch.float64, device="cpu")
            weight, final = partition or (nothing, nothing)
        else:
            weight, part = sketch_of(tensor, self._rank)
            final, final_part = torch.zeros_like(weight), part
            if tensor.grad is not None:
                final, final_part = sketch_of(tensor.grad, self._rank)
        if name not in self._beginnings:
            numbers = parameter.weight.flatten()
            self._beginnings[name] = packed(weight), bool((numbers == numbers[:1]).all())
        first_weight, began_constant = self._beginnings[name]
        is_stepped = parameter.is_partitioned or (tensor.grad is not None and is_held)
        sketches = first_weight, packed(weight), packed(final) if is_stepped else None
        entry = ParameterEntry(name, *sketches, final_part.whole, part.whole, began_constant)
        if record.optimizer is not None and not parameter.is_partitioned:
            entry.has_own_rule = not has_stock_step(type(record.optimizer))
        entry.after = entry.final  # unless a backward has been seen to leave another
        entry.declared = self.declared.groups.get(parameter.key)
        if entry.declared is None and part.mesh:
            entry.declared = group_id(part.mesh)
        entry.is_private, entry.region = (
            parameter.key in self.declared.private,
            self._regions.get(name),
        )
        entry.whole_after = entry.whole
        _add_deliveries(entry, parameter, shares)
        _add_changes(entry, parameter, record)
        return entry


def _messages_in(shares: list[OwnShare]) -> list[Message]:
    """Join the messages of a step's audits into one list."""
    messages: list[Message] = []
    for crossings in filter(None, (share.crossings for share in shares)):
        start = len(messages)
        for message in crossings.messages:
            messages.append(replace(message, made_from=[start + n for n in message.made_from]))
    return messages


def _routes_to_the_loss(messages: list[Message]) -> set[tuple[int, int | str, int | None]]:
    return {(message.group, message.tag, message.peer) for message in messages if message.is_used}


def _part_in_zero(tensor: Tensor) -> distributed.Part:
    members = deepspeed.members_of(tensor)
    return distributed.Part((), min(members), mesh=members)


def _add_deliveries(entry: ParameterEntry, parameter: Tracked, shares: list[OwnShare]) -> None:
    gradient, dtypes = parameter.gradient, {parameter.tensor.dtype}
    own, audited, true = [], [], []
    for share in shares:
        delivery = (share.deliveries or {}).get(entry.name) or Delivery()
        own.append(delivery.own)
        entry.gross, dtypes = entry.gross + delivery.gross, dtypes | delivery.dtypes
        if delivery.after is not None:
            entry.after, entry.whole_after = packed(delivery.after), delivery.whole_after
        crossings = share.crossings
        if crossings is not None and crossings.true is not None:
            derived, noise = crossings.true.get(entry.name, (None, 0.0))
            audited.append(delivery.own)
            true.append(derived)
            entry.noise += noise
            entry.is_scaled |= entry.name in crossings.scaled
        elif crossings is not None and not crossings.groups:
            audited.append(delivery.own)
            true.append(delivery.own)
    entry.delivered, entry.audited, entry.true = map(_total, (own, audited, true))
    dtypes |= set() if gradient is None else narrowest_dtype(gradient)
    entry.rounding = max(map(eps, dtypes))
    smallest = max(torch.finfo(dtype).tiny * eps(dtype) for dtype in dtypes)
    ranks = distributed.world_size()
    entry.underflow = (
        smallest * math.sqrt(deepspeed.whole_shape(parameter.tensor).numel()) * ranks * len(shares)
    )


def _add_changes(entry: ParameterEntry, parameter: Tracked, record: StepRecord) -> None:
    for event in record.events:
        if not isinstance(event, events.ParameterEvent) or parameter not in event.parameters:
            continue
        if isinstance(event, events.GradientEdited):
            entry.is_edited = True
        elif isinstance(event, events.Rescaled):
            entry.rescaled_by *= event.factor
        elif isinstance(event, events.Clipped) and not (event.by_value or event.already_used):
            entry.clipped_by *= event.coefficient or 1.0


def _mark_cut_gradients(entries: list[ParameterEntry], record: StepRecord) -> None:
    """Mark what was clipped by value after a sum by hand, which hides what that sum was."""
    if record.all(events.GradientEdited):
        clips = (clip for clip in record.all(events.Clipped) if clip.by_value)
        cut = {parameter.name for clip in clips for parameter in clip.parameters}
        for entry in entries:
            entry.is_cut = entry.name in cut


def _total(sketches: Iterable[Tensor | None]) -> Sketch | None:
    present = [sketch for sketch in sketches if sketch is not None]
    return packed(torch.stack(present).sum(0)) if present else None
