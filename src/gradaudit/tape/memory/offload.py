"""Lets gradaudit's own arithmetic go on when its tensors do not fit on the accelerator.

A tensor without room there is an ``OffloadedTensor``: it names the accelerator as its device, and
keeps its numbers on the host. Each operator on it runs on the accelerator if its own operands and
results fit, and otherwise on the host. So no check needs to know where its tensors are.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import Geometry, HostBacked, flat_tensors, is_plain
from gradaudit.report.failures import is_out_of_memory
from gradaudit.tape.memory import spare
from gradaudit.tape.operators import Traits, traits_of
from gradaudit.torch_api import private, wrapper_tensors

_HOST = torch.device("cpu")
_COPY, _CONVERT = torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default
# Results may always take this share of the free memory, so that small ones need no transfers.
_LEAST_SHARE_FOR_RESULTS = 1 / 4
# A result below this share of the free memory is not worth a transfer.
_SMALLEST_OFFLOADED_SHARE = 1 / 256
_SLICES = 8  # so that a few operands and their result take less room than one whole tensor

Arguments = tuple[Sequence[Any], dict[str, Any]]


class OffloadedTensor(HostBacked):
    """A tensor of an accelerator whose numbers are in ``host``, with the same strides."""

    __torch_function__ = wrapper_tensors.no_torch_function

    @staticmethod
    def of(host: Tensor, device: torch.device) -> "OffloadedTensor":
        tensor = wrapper_tensors.new_wrapper(OffloadedTensor, host, device)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run(func, (args, kwargs or {}), None)

    def data_ptr(self) -> NoReturn:
        raise torch.OutOfMemoryError("a kernel's operand does not fit on the device")

    def tolist(self) -> Any:
        return self.host.tolist()


class Workspace(private.TorchDispatchMode):
    """Offloads the results that would take the room of the next large operator.

    ``largest`` gives the size of the largest stored tensor on a device. ``make_way`` spills.
    """

    def __init__(
        self, largest: Callable[[torch.device], int], make_way: Callable[[], None]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.make_way, self._largest = make_way, largest
        self._free_at_first: dict[torch.device, int] = {}
        self._free_at_least: dict[torch.device, int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing compiles under it, so spare each operator that guard

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.no_function_modes():
            return _run(func, (args, kwargs or {}), self)

    def admits(self, device: torch.device, size: int, is_allocated: bool) -> bool:
        """Return whether a tensor may be on the device. The device is asked only if in doubt."""
        if device not in self._free_at_first:
            self._free_at_first[device] = spare.free_memory(device) + is_allocated * size
        at_first = self._free_at_first[device]
        for_operators = min(
            thresholds.TENSORS_AT_WORK * self._largest(device),
            (1 - _LEAST_SHARE_FOR_RESULTS) * at_first,
        )
        free = self._free_at_least.get(device, at_first) - size
        is_small = size < _SMALLEST_OFFLOADED_SHARE * at_first
        if free < for_operators and not is_small:
            free = spare.free_memory(device) - (not is_allocated) * size
        is_admitted = is_small or free >= for_operators
        self._free_at_least[device] = free if is_admitted else free + size
        return is_admitted


class DeviceKernelsOnly:
    """Within this block no operator falls back on the host.

    The host's kernels round differently, so an erased value would seem to move. They also lack
    the faults of the device's own. The count is for all threads, since backward has its own.
    """

    entered: list[None] = []  # noqa: RUF012

    def __enter__(self) -> None:
        self.entered.append(None)

    def __exit__(self, *exception: object) -> None:
        self.entered.pop()


def has_workspace() -> bool:
    return wrapper_tensors.active_mode(Workspace) is not None


def paused() -> AbstractContextManager[None]:
    """Turn the workspace off for the user's code, which must see ordinary tensors and no mode."""
    workspace = wrapper_tensors.active_mode(Workspace)
    return nullcontext() if workspace is None else wrapper_tensors.without_mode(workspace)


@contextmanager
def loading() -> Iterator[Callable[[Tensor, torch.device], Tensor]]:
    """Hide a load from all modes. Yield a function that brings a host tensor to its device."""
    workspace = wrapper_tensors.active_mode(Workspace)

    def bring(host: Tensor, device: torch.device) -> Tensor:
        if device == _HOST:
            return host
        if workspace is None or workspace.admits(device, host.nbytes, is_allocated=False):
            try:
                return _moved(host, device)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        return OffloadedTensor.of(host, device)

    with torch.inference_mode(False), private.unobserved():
        yield bring


def packed_on_host(tensor: Tensor) -> OffloadedTensor:
    """Return what ``clone`` would, a dense block, without taking any room on the device."""
    with private.unobserved():
        host = tensor.host if isinstance(tensor, OffloadedTensor) else _moved(tensor, _HOST)
        return OffloadedTensor.of(host.clone(), tensor.device)


def _run(func: Any, arguments: Arguments, workspace: Workspace | None) -> Any:
    traits, (args, kwargs) = traits_of(func), arguments
    if traits.view or traits.reshapes_in_place:
        return _view(func, arguments)
    if func is _COPY or (func is _CONVERT and kwargs.get("device") == _HOST):
        return _transfer(func, arguments)
    tensors = flat_tensors([args, list(kwargs.values())])
    device = _accelerator_of(tensors, kwargs)
    if device is None:
        return func(*args, **kwargs)
    written = _written(traits, arguments)
    # A kernel that writes one tensor allocates before it writes. One that writes several may not.
    can_be_repeated = traits.builtin and not traits.seeded and len(written) <= 1
    for is_last in (workspace is None, True):
        try:
            result = _on_device(func, arguments, tensors, written)
        except Exception as error:
            if not (is_out_of_memory(error) and can_be_repeated):
                raise
            shortage = str(error)  # the exception itself would keep the operands on the device
        else:
            return result if workspace is None else _placed(result, tensors, workspace)
        if is_last or workspace is None:
            break
        workspace.make_way()
    can_be_sliced = traits.pointwise and not written and any(t.dim() for t in tensors)
    if (DeviceKernelsOnly.entered and not can_be_sliced) or not all(map(is_plain, tensors)):
        raise torch.OutOfMemoryError(shortage)
    try:
        if DeviceKernelsOnly.entered:
            return _in_slices(func, arguments, tensors, device)
        return _on_host(func, arguments, tensors, written, device)
    except (RuntimeError, ValueError, TypeError) as error:  # that says nothing of the device
        raise torch.OutOfMemoryError(shortage) from error


def _view(func: Any, arguments: Arguments) -> Any:
    (source, *rest), kwargs = arguments
    if not isinstance(source, OffloadedTensor):
        return func(source, *rest, **kwargs)
    result = func(source.host, *rest, **kwargs)
    if traits_of(func).reshapes_in_place:
        wrapper_tensors.take_geometry(source, source.host)
        return source
    return _each_tensor(result, lambda view: OffloadedTensor.of(view, source.device))


def _transfer(func: Any, arguments: Arguments) -> Any:
    """Copy straight from and to the host's memory. Such a copy blocks, so that it can be read."""
    args, kwargs = arguments
    if not any(isinstance(argument, OffloadedTensor) for argument in args):
        return func(*args, **kwargs)
    tensors = [t.host if isinstance(t, OffloadedTensor) else t for t in flat_tensors(args)]
    result = func(*tensors, **kwargs)
    return args[0] if func is _COPY else result


def _on_device(
    func: Any, arguments: Arguments, tensors: list[Tensor], written: list[Tensor]
) -> Any:
    away = {id(t): t for t in tensors if isinstance(t, OffloadedTensor)}
    copies = {key: _moved(tensor.host, tensor.device) for key, tensor in away.items()}
    return _on_copies(func, arguments, copies, written, lambda result: result)


def _on_host(
    func: Any,
    arguments: Arguments,
    tensors: list[Tensor],
    written: list[Tensor],
    device: torch.device,
) -> Any:
    args, kwargs = arguments
    _require_room_on_host(max(map(_span_in_bytes, tensors), default=0))
    copies = {
        id(t): t.host if isinstance(t, OffloadedTensor) else _moved(t, _HOST)
        for t in tensors
        if not t.is_cpu
    }
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": _HOST}
    return _on_copies(
        func, (args, kwargs), copies, written, lambda result: OffloadedTensor.of(result, device)
    )


def _in_slices(
    func: Any, arguments: Arguments, tensors: list[Tensor], device: torch.device
) -> OffloadedTensor:
    """Run an elementwise kernel of the device on one slice at a time, and join the results."""
    _require_room_on_host(max(map(_span_in_bytes, tensors)))
    operands = {id(tensor): tensor for tensor in tensors if tensor.dim()}
    on_host = [t.host if isinstance(t, OffloadedTensor) else t.cpu() for t in operands.values()]
    whole = torch.broadcast_tensors(*on_host)
    longest = max(range(whole[0].dim()), key=whole[0].size)
    results = []
    for slices in zip(*(tensor.chunk(_SLICES, longest) for tensor in whole), strict=True):
        copies = {key: part.to(device) for key, part in zip(operands, slices, strict=True)}
        results.append(_on_copies(func, arguments, copies, [], Tensor.cpu))
    return OffloadedTensor.of(torch.cat(results, longest), device)


def _on_copies(
    func: Any,
    arguments: Arguments,
    copies: dict[int, Tensor],
    written: list[Tensor],
    wrap: Callable[[Tensor], Tensor],
) -> Any:
    """Call an operator with copies in place of some operands, and pass on what it wrote to them."""
    args, kwargs = arguments
    if copies:
        args = _each_tensor(args, lambda t: copies.get(id(t), t))
        kwargs = {k: _each_tensor(v, lambda t: copies.get(id(t), t)) for k, v in kwargs.items()}
    result = func(*args, **kwargs)
    originals = {}
    for tensor in written:
        copy = copies.get(id(tensor), tensor)
        target = tensor.host if isinstance(tensor, OffloadedTensor) else tensor
        if copy is not target:
            target.copy_(copy)
        originals[id(copy)] = tensor
    return _each_tensor(result, lambda t: originals[id(t)] if id(t) in originals else wrap(t))


def _placed(result: Any, operands: list[Tensor], workspace: Workspace) -> Any:
    def place(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or tensor.is_cpu or not is_plain(tensor):
            return tensor
        if any(tensor is operand for operand in operands):
            return tensor
        if workspace.admits(tensor.device, _span_in_bytes(tensor), is_allocated=True):
            return tensor
        _require_room_on_host(_span_in_bytes(tensor))
        return OffloadedTensor.of(_moved(tensor, _HOST), tensor.device)

    return _each_tensor(result, place)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a copy with the same strides: one block is sent, gaps included and repeats not."""
    tensor = tensor.resolve_conj().resolve_neg()
    geometry = Geometry.of(tensor)
    block = tensor.as_strided((geometry.span,), (1,)).to(device)
    return block.as_strided(geometry.size, geometry.stride)


def _require_room_on_host(largest: int) -> None:
    """Where the host runs out, a process may be killed instead of getting an exception."""
    needed = thresholds.TENSORS_AT_WORK * largest
    if largest > thresholds.BYTES_BETWEEN_MEASUREMENTS and needed > spare.free_memory(_HOST):
        raise MemoryError("neither the device nor the host has room for the largest tensor")


def _accelerator_of(tensors: list[Tensor], kwargs: dict[str, Any]) -> torch.device | None:
    devices = [kwargs.get("device"), *(tensor.device for tensor in tensors)]
    return next((d for d in devices if d is not None and d.type not in ("cpu", "meta")), None)


def _written(traits: Traits, arguments: Arguments) -> list[Tensor]:
    args, kwargs = arguments
    return flat_tensors([args[n] if n < len(args) else kwargs.get(k) for n, k in traits.written])


def _span_in_bytes(tensor: Tensor) -> int:
    return Geometry.of(tensor).span * tensor.itemsize


def _each_tensor(tree: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(tree, Tensor):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)(_each_tensor(item, change) for item in tree)
    return tree
