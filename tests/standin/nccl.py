"""Process groups that pose as NCCL's, with gloo beneath.

As with NCCL, they refuse host tensors, a result is there only after ``wait()``, and a group's
sequence number leaves out sends and receives.
"""

import warnings
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

_VERSION = 2 << 32 | 27 << 16  # 2.27.0, as torch packs it
_POINT_TO_POINT = ("send", "recv_")
_COLLECTIVES = (
    "allreduce_",
    "allreduce_coalesced_",
    "allgather_",
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
    "alltoall_",
    "alltoall_base_",
    "broadcast_",
    "reduce_",
    "scatter_",
    "gather_",
    "barrier",
)

_messages = Counter()  # how many sends and receives each group has started
_works = []  # C++ does not keep their Python halves alive


@contextmanager
def _unheard():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


class _Work(dist.Work):
    """gloo works on copies. They reach the user's tensors when the user waits."""

    def __init__(self, inner, results, copies):
        super().__init__()
        self._inner, self._results, self._copies = inner, results, copies
        _works.append(self)

    def wait(self, timeout=None):
        if self._inner is not None:
            with _unheard():
                self._inner.wait()
                for result, copy in zip(self._results, self._copies, strict=True):
                    torch.ops.standin.host_view(result).copy_(copy)
            self._inner, self._results, self._copies = None, [], []
        return True

    def get_future(self):
        future, results = torch.futures.Future(), self._results
        self.wait()
        future.set_result(results)
        return future


@cache
def _on_the_host(group):
    """Return a group that sends host tensors through the same connections."""
    twin, gloo = dist.ProcessGroup(group.rank(), group.size()), dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(torch.device("cpu"), gloo, group._get_backend(torch.device("cuda")))
    return twin


def _communicate(name, *args):
    """Each of these operators writes to its first argument, except a send."""
    operator = getattr(torch.ops.c10d, name).default
    place = [argument.name for argument in operator._schema.arguments].index("process_group")
    group = dist.ProcessGroup.unbox(args[place])
    _messages[group] += name in _POINT_TO_POINT
    for tensor in tree_leaves(args[:place]):
        if not tensor.is_cuda or tensor.is_sparse:
            raise ValueError("Tensors must be CUDA and dense")
    with _unheard():
        copies = tree_map_only(torch.Tensor, _host_copy, args[:place])
        result = operator(*copies, _on_the_host(group).boxed(), *args[place + 1 :])
    inner = dist.Work.unbox(result[1] if isinstance(result, tuple) else result)
    written = ([], []) if name == "send" else (tree_leaves(args[0]), tree_leaves(copies[0]))
    work = _Work(inner, *written).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def _host_copy(tensor):
    return torch.ops.standin.host_view(tensor).clone()


def _new_group(original, size, rank, ranks, backend, *args, **kwargs):
    if backend not in ("nccl", "undefined"):
        return original(size, rank, ranks, backend, *args, **kwargs)
    kwargs.pop("device_id", None)
    group, store = original(size, rank, ranks, dist.Backend("cuda:gloo"), *args, **kwargs)
    if group in c10d._world.pg_map:
        c10d._world.pg_map[group] = dist.Backend.NCCL, store
    return group, store


def install(stack):
    """Give ``init_process_group`` the backend ``nccl``, until the stack is closed."""
    library = stack.enter_context(torch.library._scoped_library("c10d", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for name in (*_COLLECTIVES, *_POINT_TO_POINT):
            library.impl(name, partial(_communicate, name), "CUDA")
    c10d._new_process_group_helper = partial(_new_group, c10d._new_process_group_helper)
    c10d.default_pg_nccl_timeout = c10d.default_pg_timeout
    torch._C._nccl_version = lambda: _VERSION
    torch._C._nccl_version_suffix = bytes
    # DDP's statistics need a timer that only a CUDA build has.
    dist.Logger.set_runtime_stats_and_log = lambda logger: None
    with_messages = dist.ProcessGroup._get_sequence_number_for_group
    dist.ProcessGroup._get_sequence_number_for_group = lambda group: (
        with_messages(group) - _messages[group]
    )
