"""Where DeepSpeed's ZeRO keeps each parameter. Its optimizer steps flat partitions of them."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.torch_api import distributed, private


class Fragment(NamedTuple):
    """The stretch of a flattened parameter that lies in one of this rank's partitions."""

    parameter: Tensor
    start: int  # in the parameter
    in_partition: slice


def optimizer_class() -> type | None:
    """The base of all stages, if the script has imported it."""
    return getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "ZeROOptimizer", None)


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")


def parameters_of(zero: Any) -> list[Tensor]:
    lists = (getattr(zero, name, []) for name in ("bit16_groups", "bf16_groups", "fp16_groups"))
    return [parameter for group in next(filter(None, lists), []) for parameter in group]


def whole_shape(parameter: Tensor) -> torch.Size:
    """In stage 3 a parameter is empty, except while its layer runs."""
    return getattr(parameter, "ds_shape", parameter.shape)


def stored_part(parameter: Tensor) -> Tensor:
    part = getattr(parameter, "ds_tensor", None)
    return parameter if part is None else part


def members_of(parameter: Any) -> tuple[int, ...]:
    """The ranks among which it is partitioned."""
    in_stage_3 = hasattr(parameter, "_z3_optimizer")
    group = parameter.ds_process_group if in_stage_3 else parameter._dp_group
    return distributed.members_of(group or torch.distributed.group.WORLD)


def loss_scale(zero: Any) -> float:
    return float(getattr(zero, "loss_scale", 1.0))


def has_overflowed(zero: Any) -> bool:
    return bool(getattr(zero, "overflow", False))


def fragments_in(partition: Tensor, zero: Any) -> Iterator[Fragment]:
    parameters: list[Any] = parameters_of(zero)
    for parameter in parameters:
        if hasattr(parameter, "_z3_optimizer"):
            group, offset, length = zero.grad_position[zero.get_param_id(parameter)]
            if zero.fp32_partitioned_groups_flat[group] is partition:
                start = length * members_of(parameter).index(torch.distributed.get_rank())
                without_padding = min(length, max(parameter.ds_numel - start, 0))
                yield Fragment(parameter, start, slice(offset, offset + without_padding))
        elif (mapping := parameter._hp_mapping) is not None:
            place = mapping.hp_fragment_address
            if private.storage_id(mapping.hp_fragment) == private.storage_id(partition):
                stretch = slice(place.start, place.start + place.numel)
                yield Fragment(parameter, mapping.lp_fragment_address.start, stretch)
