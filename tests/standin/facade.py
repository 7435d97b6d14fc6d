"""Makes ``torch.cuda`` or ``torch.mps`` answer for the stand-in."""

import types
from contextlib import nullcontext

import torch
from torch.accelerator import memory

from tests.standin import native


class Stream:
    """There is one stream and all work is done at once, so these only count waits."""

    device, cuda_stream = None, 0

    def __init__(self, *args, **kwargs): ...
    def wait_stream(self, *args): ...

    wait_event = record = wait = wait_stream

    def record_event(self, event=None):
        return event or Stream()

    def query(self):
        return True

    def synchronize(self, *args):
        native.library.standin_wait()

    def __enter__(self): ...
    def __exit__(self, *exception): ...


def _quietly():
    return torch._C._DisableTorchDispatch()


def _new_storage(cls, *args, **kwargs):
    """A CPU build of torch cannot make or resize another device's storage by itself."""
    if torch.device(kwargs.get("device") or "cpu").type != native.pose:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    with _quietly(), torch._C.DisableTorchFunction():
        return torch.empty(
            args[0] if args else 0, dtype=torch.uint8, device=native.pose
        ).untyped_storage()


def _resize_storage(storage, size):
    if storage.device.type != native.pose:
        return torch._C.StorageBase.resize_(storage, size)
    with _quietly(), torch._C.DisableTorchFunction():
        torch.ops.standin.resize(
            torch.empty(0, dtype=torch.uint8, device=native.pose).set_(storage), size
        )
    return storage


def _no_ranks(*args, **kwargs):  # gloo would crash on these tensors
    raise NotImplementedError("stand-in gap: no process groups")


def _always(value):
    return lambda *args, **kwargs: value


def install():
    state, module = native.state, getattr(torch, native.pose)
    _card = types.SimpleNamespace(
        name="stand-in",
        major=9,
        minor=0,
        multi_processor_count=1,
        warp_size=32,
        memory_clock_rate=1,
        memory_bus_width=1,
        clock_rate=1,
        L2_cache_size=2**20,
    )
    vars(module).update(
        _lazy_init=_always(None),
        init=_always(None),
        set_device=_always(None),
        empty_cache=_always(None),
        is_available=_always(True),
        is_initialized=_always(True),
        _is_in_bad_fork=_always(False),
        device_count=_always(1),
        current_device=_always(0),
        _exchange_device=_always(0),
        _maybe_exchange_device=_always(0),
        _initialized=native.pose != "mps",
        is_bf16_supported=_always(True),
        is_current_stream_capturing=_always(False),
        get_amp_supported_dtype=_always([torch.float16, torch.bfloat16]),
        get_device_properties=lambda device=None: types.SimpleNamespace(
            **vars(_card), total_memory=state.total_bytes
        ),
        get_device_name=_always("stand-in"),
        get_device_capability=_always((9, 0)),
        Stream=Stream,
        Event=type("Event", (Stream,), {}),
        current_stream=_always(Stream()),
        default_stream=_always(Stream()),
        stream=_always(nullcontext()),
        synchronize=lambda device=None: Stream().synchronize(),
        memory_allocated=memory.memory_allocated,
        memory_reserved=memory.memory_reserved,
        max_memory_allocated=memory.max_memory_allocated,
        max_memory_reserved=memory.max_memory_reserved,
        reset_peak_memory_stats=memory.reset_peak_memory_stats,
        memory_stats=memory.memory_stats,
        mem_get_info=lambda device=None: memory.get_memory_info(),
        get_per_process_memory_fraction=lambda device=None: state.allowed_bytes / state.total_bytes,
        set_per_process_memory_fraction=lambda share, device=None: setattr(
            state, "allowed_bytes", int(share * state.total_bytes)
        ),
    )
    if native.pose == "mps":
        torch.backends.mps.is_available, torch.backends.mps.is_built = _always(True), _always(True)
        torch.backends.mps.is_macos_or_newer = _always(True)
        module.recommended_max_memory = lambda: state.total_bytes
        module.current_allocated_memory, module.driver_allocated_memory = (
            (lambda: state.used_bytes),
            (lambda: state.used_bytes),
        )
        _attention = torch.nn.functional.scaled_dot_product_attention

        def _plain_attention(
            q, k, v, attn_mask=None, *args, **kwargs
        ):  # a CPU build cannot choose for MPS
            if q.is_cpu:
                return _attention(q, k, v, attn_mask, *args, **kwargs)
            if attn_mask is not None and attn_mask.dtype == torch.bool:
                attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(
                    ~attn_mask, -torch.inf
                )
            return torch.ops.aten._scaled_dot_product_attention_math(
                q, k, v, attn_mask, *args, **kwargs
            )[0]

        torch.nn.functional.scaled_dot_product_attention = _plain_attention

    generator = torch.ops.standin.default_generator()
    vars(module).update(
        default_generators=(generator,),
        manual_seed=lambda seed: generator.manual_seed(int(seed)),
        manual_seed_all=lambda seed: generator.manual_seed(int(seed)),
        initial_seed=lambda: generator.initial_seed(),
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda new, device=None: generator.set_state(new),
        get_rng_state_all=lambda: [generator.get_state()],
        set_rng_state_all=lambda states: generator.set_state(states[0]),
    )
    generator.manual_seed(torch.initial_seed())
    if native.pose == "cuda":
        vars(torch.cuda.random).update(
            {name: getattr(module, name) for name in torch.cuda.random.__all__}
        )

    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage
    torch.distributed.init_process_group = _no_ranks
