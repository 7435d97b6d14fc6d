"""What gradaudit needs to know of ``torch.distributed``, and torch does not say in public."""

from collections.abc import Hashable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit.torch_api.self_check import resolve

# By name, since importing DTensor takes longer than a small audit does.
_INNER_TENSOR = {"DTensor": "_local_tensor", "AsyncCollectiveTensor": "elem"}
_SHAPE_AND_OFFSETS = "torch.distributed.tensor._utils:compute_local_shape_and_global_offset"
_REDUCTIONS = ("sum", "avg", "product", "min", "max")  # in the order of torch's codes


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if is_initialized() else 0


def _c10d() -> Any:
    return dist.distributed_c10d


def shared_store(prefix: str) -> Any:
    """Our own corner of the default process group's key-value store."""
    return _c10d().PrefixStore(prefix, _c10d()._get_default_store())


def is_wrapper(kind: type) -> bool:
    """Whether such a tensor holds an ordinary one, as a DTensor holds this rank's part."""
    return kind.__name__ in _INNER_TENSOR


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def is_partial(tensor: Any) -> bool:
    """Return whether it is a DTensor whose ranks hold summands, and not slices."""
    return is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements)


def inner(tensor: Tensor) -> Tensor:
    """The ordinary tensor within. A collective may still be writing to it."""
    while (attribute := _INNER_TENSOR.get(type(tensor).__name__)) is not None:
        tensor = getattr(tensor, attribute)
    return tensor


def finished_inner(tensor: Any) -> Tensor:
    """The ordinary tensor within, once the collective that makes it has finished."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    part: Tensor = tensor.trigger_wait() if is_wrapper(type(tensor)) else tensor
    return part


def whole_tensor(tensor: Any) -> Tensor:
    """Gather a DTensor, which all of its ranks must do together. The result has no graph."""
    tensor = tensor.detach()
    return finished_inner(tensor.full_tensor() if is_dtensor(tensor) else tensor)


def placements_of(tensor: Any) -> Hashable:
    return tuple(tensor.placements) if is_dtensor(tensor) else None


class Part(NamedTuple):
    """Where a rank's part of a tensor lies, and who else has one."""

    offsets: tuple[int, ...]
    whole: int  # the lowest of the ranks whose parts add up to one whole tensor
    share: float = 1.0  # with which this part counts in that sum
    mesh: tuple[int, ...] = ()  # all ranks that are declared to hold this tensor


def part_of(tensor: Any, rank: int) -> Part:
    if not is_dtensor(tensor):
        return Part((0,) * tensor.dim(), rank)
    mesh, placements = tensor.device_mesh, tensor.placements
    _, offsets = resolve(_SHAPE_AND_OFFSETS)(tensor.shape, mesh, placements)
    places = zip(mesh.get_coordinate(), placements, strict=True)
    siblings = mesh.mesh[tuple(n if p.is_replicate() else slice(None) for n, p in places)]
    share = 1.0
    for dimension, placement in enumerate(placements):
        if placement.is_partial() and placement.reduce_op == "avg":
            share /= mesh.size(dimension)
    everyone = tuple(sorted(mesh.mesh.flatten().tolist()))
    return Part(tuple(offsets), int(siblings.min()), share, everyone)


def window_of(whole: Tensor, offsets: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Return the view of a whole tensor that one rank's part fills."""
    return whole[tuple(slice(at, at + size) for at, size in zip(offsets, shape, strict=True))]


def own_part(whole: Tensor, like: Tensor) -> Tensor:
    """Return the view of a whole tensor that this rank holds of another, which may be sharded."""
    return window_of(whole, part_of(like, rank()).offsets, inner(like).shape)


def is_flattened(tensor: Tensor) -> bool:
    """Return whether the first FSDP keeps it in a flat buffer, of which each rank has a stretch."""
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param")


def frozen_in_place(models: Iterable[nn.Module]) -> WeakIdKeyDictionary:
    """The frozen parameters whose memory no sharding will free. FSDP frees what it gathers."""
    found = WeakIdKeyDictionary()
    for model in models:
        kinds = {base.__name__ for module in model.modules() for base in type(module).__mro__}
        if kinds.isdisjoint(("FSDPModule", "FullyShardedDataParallel")):
            found.update((p, None) for p in model.parameters() if not p.requires_grad)
    return found


def is_working_out_shapes() -> bool:
    """DTensor runs each new operator on fake tensors first."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def members_of(group: Any) -> tuple[int, ...]:
    """The ranks of a process group, as an operator or a user names it, in the group's order."""
    if isinstance(group, str):
        group = _c10d()._resolve_process_group(group)
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return tuple(dist.get_process_group_ranks(group))


def all_groups() -> set[tuple[int, ...]]:
    """The members of each process group that this rank is in."""
    return set(map(members_of, _own_groups()))


def _own_groups() -> list[Any]:
    return [g for g in _c10d()._world.pg_group_ranks if isinstance(g, dist.ProcessGroup)]


def reduction_name(reduction: Any) -> str:
    if isinstance(reduction, str):
        return reduction
    code = reduction.op()
    return _REDUCTIONS[code] if code < len(_REDUCTIONS) else "another"


def collectives_started() -> int:
    """On all process groups of this rank. It shows communication where no mode is listening."""
    return sum(map(_sequence_number, _own_groups()))


def _sequence_number(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # only gloo, NCCL, UCC and XCCL count
        return 0


def new_gloo_group(store: Any, name: str, index: int, size: int, seconds: float) -> Any:
    """Unknown to torch's own tables, so it changes no name or count of the user's groups."""
    own_store = _c10d().PrefixStore(name, store)
    return dist.ProcessGroupGloo(own_store, index, size, timedelta(seconds=seconds))


def communication_hook(wrapper: Any) -> Any:
    """The function that a DDP wrapper calls in place of its own average, if any."""
    return wrapper._comm_hooks[0][0] if wrapper._comm_hooks else None


def averaged_parameters(wrapper: Any) -> set[int]:
    """The ids of those that a DDP wrapper was not told to ignore."""
    named = wrapper.module.named_parameters()
    return {id(tensor) for name, tensor in named if name not in wrapper.parameters_to_ignore}
