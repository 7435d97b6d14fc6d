"""Loads the compiled library, and gives Python its state and its functions."""

import ctypes
from contextlib import ExitStack, contextmanager

import torch

Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)


class State(ctypes.Structure):
    """The counters and switches that C++ shares with Python, in the order of cpp/state.h."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            "waits",
            "to_host",
            "to_device",
            "bytes_to_host",
            "bytes_to_device",
            "kernels",
            "total_bytes",
            "allowed_bytes",
            "dirty",
            "late_copies",
            "cudnn_attention",
        )
    ]


# These three are set by `load`.
pose = None
library = None
state = None
active_quirks = set()
# Holds the blocks that are never left.
until_exit = ExitStack()


def is_installed():
    """Tell whether this process has the stand-in."""
    return pose is not None


def load(path, device_type):
    """Load the library, and register its device with torch as ``device_type``."""
    global pose, library, state
    library = ctypes.CDLL(str(path))
    library.standin_start.restype = ctypes.POINTER(State)
    library.standin_withdraw_host_kernel.restype = ctypes.c_bool
    library.standin_take_generator_was_set.restype = ctypes.c_bool
    state = library.standin_start(device_type.encode()).contents
    pose = device_type


@contextmanager
def kernels_in_python(kernels):
    """Run each named operator through its function for the block, in place of the CPU's kernel."""
    restore = library.standin_restore_host_kernel  # at exit, globals go before the block ends
    withdrawn = [name for name in kernels if library.standin_withdraw_host_kernel(name.encode())]
    try:
        with torch.library._scoped_library("aten", "IMPL") as aten:
            for name, function in kernels.items():
                aten.impl(name, function, pose.upper())
            yield
    finally:
        for name in withdrawn:
            restore(name.encode())
