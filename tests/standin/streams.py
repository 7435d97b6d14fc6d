"""``torch.cuda``'s streams and events, on torch's generic ones. cpp/streams.h finds their races."""

from contextlib import contextmanager

import torch


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, device="cuda", priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, enable_timing=enable_timing)


def current_stream(device=None):
    return _with_id(torch.accelerator.current_stream().stream_id)


def default_stream(device=None):
    return _with_id(0)


def _with_id(stream_id):
    kind = torch.accelerator.current_stream().device_type
    return Stream(stream_id=stream_id, device_index=0, device_type=kind)


@contextmanager
def stream(chosen):
    """Make a stream the current one for the block. None leaves it as it is."""
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(before if chosen is None else chosen)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)
