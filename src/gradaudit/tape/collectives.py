"""A collective as a linear map: which elements each member sends to each other one.

A rank's inputs count as one flat vector, and so do its outputs. In an all-gather of three numbers
between two ranks, ``sent`` is ``[0:3, 0:3]`` and ``received`` is ``[0:3, 3:6]``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.numerics.tensors import flat_tensors
from gradaudit.torch_api import distributed

_NOTHING = slice(0, 0)
# Who sends, whether each member gets a part of its own, who receives, and whether parts are added.
_ALL, _ROOT = "all", "root"
_PATTERNS = {
    "all_reduce": (_ALL, False, _ALL, True),
    "all_gather": (_ALL, False, _ALL, False),
    "reduce_scatter": (_ALL, True, _ALL, True),
    "all_to_all": (_ALL, True, _ALL, False),
    "broadcast": (_ROOT, False, _ALL, True),
    "scatter": (_ROOT, True, _ALL, True),
    "gather": (_ALL, False, _ROOT, False),
}
# For each operator: its pattern, the argument that it reads, and the one that it writes, if any.
_OPERATORS = {
    "c10d::allreduce_": ("all_reduce", "tensors", "tensors"),
    "c10d::allreduce_coalesced_": ("all_reduce", "tensors", "tensors"),
    "c10d::allgather_": ("all_gather", "input_tensors", "output_tensors"),
    "c10d::_allgather_base_": ("all_gather", "input_tensor", "output_tensor"),
    "c10d::reduce_scatter_": ("reduce_scatter", "input_tensors", "output_tensors"),
    "c10d::_reduce_scatter_base_": ("reduce_scatter", "input_tensor", "output_tensor"),
    "c10d::alltoall_": ("all_to_all", "input_tensors", "output_tensors"),
    "c10d::alltoall_base_": ("all_to_all", "input", "output"),
    "c10d::broadcast_": ("broadcast", "tensors", "tensors"),
    "c10d::scatter_": ("scatter", "input_tensors", "output_tensors"),
    "c10d::gather_": ("gather", "input_tensors", "output_tensors"),
    "_c10d_functional::all_reduce": ("all_reduce", "input", None),
    "_c10d_functional::all_reduce_": ("all_reduce", "input", "input"),
    "_c10d_functional::all_reduce_coalesced": ("all_reduce", "inputs", None),
    "_c10d_functional::all_gather_into_tensor": ("all_gather", "input", None),
    "_c10d_functional::reduce_scatter_tensor": ("reduce_scatter", "input", None),
    "_c10d_functional::all_to_all_single": ("all_to_all", "input", None),
    "_c10d_functional::broadcast": ("broadcast", "input", None),
    "_c10d_functional::broadcast_": ("broadcast", "input", "input"),
    "_c10d_functional_autograd::all_gather_into_tensor": ("all_gather", "input", None),
    "_c10d_functional_autograd::reduce_scatter_tensor": ("reduce_scatter", "input", None),
    "_c10d_functional_autograd::all_to_all_single": ("all_to_all", "input", None),
}
EXTREMES = ("min", "max")


class Route(NamedTuple):
    """Both ends of a transfer have the same ``members`` and ``tag``."""

    members: tuple[int, ...]  # of its process group
    tag: int | str  # a send's own, or a collective's pattern and dtype
    peer: int | None  # the rank at the other end; None if it may be any member


@dataclass(frozen=True)
class Collective:
    """Called with the inputs, their recorded values and the recorded outputs, it gives the outputs
    as this rank alone can move them: what the other ranks have sent stays as it was.
    """

    pattern: str
    members: tuple[int, ...]
    index: int  # of this rank among them
    reduction: str
    sent: list[slice]  # to each member
    received: list[slice]  # from each; where they overlap, they are reduced
    inputs: int

    @property
    def scale(self) -> float:
        return 1 / len(self.members) if self.reduction == "avg" else 1.0

    @property
    def sends(self) -> bool:
        return any(part != _NOTHING for n, part in enumerate(self.sent) if n != self.index)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        new, old = tensors[: self.inputs], tensors[self.inputs : 2 * self.inputs]
        outputs = tensors[2 * self.inputs :]
        # A maximum that cancels over the job, as in a softmax, need not cancel on one rank.
        is_linear = self.reduction not in EXTREMES
        source = self.sent[self.index] if is_linear else _NOTHING
        target = self.received[self.index] if is_linear else _NOTHING
        change = (joined(new) - joined(old))[source].nan_to_num(0, 0, 0) * self.scale
        flat = joined(outputs)
        moved = [flat[: target.start], flat[target] + change, flat[target.stop :]]
        return split_like(torch.cat(moved), [output.shape for output in outputs])


class CollectiveCall:
    """One call of an operator that ``is_collective``, with its arguments by name."""

    def __init__(self, operator: str, arguments: dict[str, Any], rank: int) -> None:
        self.pattern, read, written = _OPERATORS[operator]
        self.inputs = flat_tensors(arguments[read])
        self.written = None if written is None else flat_tensors(arguments[written])
        self.reduction = distributed.reduction_name(arguments.get("reduce_op", "sum"))
        self._members = members_in(arguments)
        self._index, self._arguments = self._members.index(rank), arguments

    @property
    def route(self) -> Route:
        dtype = next((tensor.dtype for tensor in (*self.inputs, *(self.written or ()))), None)
        return Route(self._members, f"{self.pattern} {dtype}", None)

    def as_linear_map(self, outputs: list[Tensor]) -> Collective:
        senders, sends_parts, receivers, adds = _PATTERNS[self.pattern]
        root = self._arguments.get("root_rank", self._arguments.get("src"))
        sent = self._slices(self.inputs, sends_parts, "input_split_sizes")
        received = self._slices(outputs, not adds, "output_split_sizes")
        for other in range(len(self._members)):
            if (senders is _ROOT and self._index != root) or (receivers is _ROOT and other != root):
                sent[other] = _NOTHING
            if (receivers is _ROOT and self._index != root) or (senders is _ROOT and other != root):
                received[other] = _NOTHING
        place = self._members, self._index
        return Collective(self.pattern, *place, self.reduction, sent, received, len(self.inputs))

    def _slices(self, tensors: list[Tensor], in_parts: bool, rows_argument: str) -> list[slice]:
        members, sizes = len(self._members), [tensor.numel() for tensor in tensors]
        if not in_parts:
            return [slice(0, sum(sizes))] * members
        if rows := self._arguments.get(rows_argument):
            sizes = [count * prod(tensors[0].shape[1:]) for count in rows]
        elif len(sizes) != members:
            sizes = [sum(sizes) // members] * members
        return [slice(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def is_collective(operator: str) -> bool:
    return operator in _OPERATORS


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors]) if tensors else torch.zeros(0)


def split_like(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    parts = flat.split([shape.numel() for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def members_in(arguments: dict[str, Any]) -> tuple[int, ...]:
    """Return the ranks of the process group among an operator's arguments, if there is one."""
    group = arguments.get("process_group", arguments.get("group_name"))
    return () if group is None else distributed.members_of(group)
