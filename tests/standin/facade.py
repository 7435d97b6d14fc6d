"""Makes ``torch.cuda`` or ``torch.mps`` answer for the stand-in.

Where it can, this supplies the bindings that a CPU build lacks in ``torch._C``, so that torch's
own Python runs above them. It adds no public name that the real module lacks.
``torch.accelerator`` needs nothing from here: it asks the C++ hooks and allocator.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.standin import native, streams

# An H100's, for which torch and other libraries allow every dtype and kernel.
CAPABILITY = (9, 0)


def install():
    """Patch torch for the pose in which the library was loaded."""
    generator = torch.ops.standin.default_generator()
    generator.manual_seed(torch.initial_seed())
    if native.pose == "cuda":
        _pose_as_cuda(generator)
    else:
        _pose_as_mps(generator)
    _patch(torch.UntypedStorage, __new__=staticmethod(_new_storage), resize_=_resize_storage)


def _pose_as_cuda(generator):
    _patch(
        torch._C,
        _cuda_getDevice=_returning(0),
        _cuda_synchronize=_wait,
        _cuda_emptyCache=torch.accelerator.empty_cache,
        _cuda_memoryStats=torch._C._accelerator_getDeviceStats,
        _cuda_resetPeakMemoryStats=torch.accelerator.reset_peak_memory_stats,
        _cuda_resetAccumulatedMemoryStats=torch.accelerator.reset_accumulated_memory_stats,
        _cuda_getMemoryFraction=_memory_fraction,
        _cuda_setMemoryFraction=_set_memory_fraction,
    )
    _patch(
        torch.cuda,
        _initialized=True,
        default_generators=(generator,),
        is_available=_returning(True),
        is_bf16_supported=_returning(True),
        is_current_stream_capturing=_returning(False),
        set_device=_returning(None),
        _exchange_device=_returning(0),
        _maybe_exchange_device=_returning(0),
        _get_device_properties=_device_properties,
        Stream=streams.Stream,
        Event=streams.Event,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        set_stream=torch.accelerator.set_stream,
        stream=streams.stream,
    )
    # Each of these has two homes.
    for module in (torch.cuda, torch.cuda.random):
        _patch(module, device_count=_returning(1))
    for module in (torch.cuda, torch.cuda.memory):
        _patch(module, mem_get_info=_memory_info)


def _pose_as_mps(generator):
    def manual_seed(seed):
        generator.manual_seed(seed)

    def recommended_max_memory():
        return native.state.total_bytes

    _patch(
        torch._C,
        _mps_get_default_generator=_returning(generator),
        _mps_deviceSynchronize=_wait,
        _mps_emptyCache=torch.accelerator.empty_cache,
        _mps_currentAllocatedMemory=torch.accelerator.memory_allocated,
        _mps_driverAllocatedMemory=torch.accelerator.memory_reserved,
        _mps_recommendedMaxMemory=recommended_max_memory,
        _mps_setMemoryFraction=_set_memory_fraction,
    )
    _patch(torch.mps, device_count=_returning(1), manual_seed=manual_seed, Event=streams.Event)
    _patch(
        torch.backends.mps,
        is_built=_returning(True),
        is_available=_returning(True),
        is_macos_or_newer=_returning(True),
        is_macos13_or_newer=_returning(True),
    )


def _patch(owner, **replacements):
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


def _returning(value):
    """Make a function that takes any arguments and returns ``value``."""

    def function(*args, **kwargs):
        return value

    return function


def _wait():
    native.library.standin_wait()


def _device_properties(index):
    major, minor = CAPABILITY
    return SimpleNamespace(
        name="stand-in",
        major=major,
        minor=minor,
        total_memory=native.state.total_bytes,
        # torch's compiler reads these. They only have to be there.
        multi_processor_count=1,
        warp_size=32,
        clock_rate=1,
        memory_clock_rate=1,
        memory_bus_width=1,
        L2_cache_size=2**20,
    )


def _memory_info(device=None):
    return torch.accelerator.get_memory_info(device)


def _memory_fraction(index):
    return native.state.allowed_bytes / native.state.total_bytes


def _set_memory_fraction(fraction, index=0):
    native.state.allowed_bytes = int(fraction * native.state.total_bytes)


def _new_storage(cls, *args, **kwargs):
    """A CPU build of torch cannot make a storage on the device, so take that of a new tensor."""
    if torch.device(kwargs.get("device") or "cpu").type != native.pose:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    size = args[0] if args else 0
    with _unseen_by_modes():
        return torch.empty(size, dtype=torch.uint8, device=native.pose).untyped_storage()


def _resize_storage(storage, size):
    """Nor can it resize one."""
    if storage.device.type != native.pose:
        return torch._C.StorageBase.resize_(storage, size)
    with _unseen_by_modes():
        holder = torch.empty(0, dtype=torch.uint8, device=native.pose).set_(storage)
        torch.ops.standin.resize_storage(holder, size)
    return storage


@contextmanager
def _unseen_by_modes():
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
