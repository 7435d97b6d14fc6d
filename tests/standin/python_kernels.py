"""What a kernel that is written in Python needs: it sees host tensors, and returns them too."""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map

from tests.standin import native

HALF_DTYPES = (torch.float16, torch.bfloat16)
# For what a GPU leaves to chance. No seed fixes it, and it disturbs nobody's random numbers.
chance = random.Random()


@dataclass
class OnHost:
    """An output that CUDA leaves on the host."""

    tensor: torch.Tensor


@contextmanager
def inside_a_kernel():
    """Modes and autocast see an operator, and never what its kernel does."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
    ):
        yield


class Kernels(dict):
    """Kernels for the device, by the name of their operator."""

    def register(self, name, host_arguments=()):
        """Decorate a function of host tensors to serve as the device's kernel for ``name``.

        ``host_arguments`` are the positions at which the caller may pass a host tensor.
        """

        def decorate(function):
            def kernel(*args, **kwargs):
                with inside_a_kernel(), torch.no_grad():
                    _check_devices(name, args, host_arguments)
                    native.state.kernels += 1
                    return _call_on_host(function, args, kwargs)

            self[name] = torch._disable_dynamo(kernel)  # it would compile the kernel's frames
            return function

        return decorate


def _check_devices(name, args, host_arguments):
    for position, argument in enumerate(args):
        if torch.is_tensor(argument) and argument.is_cpu and position not in host_arguments:
            raise RuntimeError(
                f"Expected all tensors to be on the same device (argument {position} of {name})"
            )


def _call_on_host(function, args, kwargs):
    views = []

    def to_host(argument):
        if not torch.is_tensor(argument):
            return argument
        view = torch.ops.standin.host_view(argument)
        views.append((view, argument))
        return view

    def to_device(result):
        if isinstance(result, OnHost):
            return result.tensor
        if not torch.is_tensor(result):
            return result
        for view, argument in views:
            if result is view:  # an operator that works in place returns its argument
                return argument
        return torch.ops.standin.device_view(result)

    return tree_map(to_device, function(*tree_map(to_host, args), **tree_map(to_host, kwargs)))


def widened(tensor):
    """Return a 16-bit tensor in float32, in which CUDA computes, and anything else as it is."""
    if tensor is not None and tensor.dtype in HALF_DTYPES:
        return tensor.float()
    return tensor


def check_dtype(expected, *tensors):
    """Refuse other dtypes as CUDA's kernels do, where the CPU's often take a mixture."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype != expected:
            raise RuntimeError(f"expected scalar type {expected} but found {tensor.dtype}")


def unwritten(shape, dtype):
    """Return an output that CUDA allocates and does not write: if dirty, new bytes each time."""
    size = math.prod(shape) * dtype.itemsize
    data = chance.randbytes(size) if "dirty" in native.active_quirks else bytes(size)
    return torch.frombuffer(bytearray(data), dtype=dtype).clone().view(shape)


def random_order(count):
    """Return a permutation, for the order in which atomic additions happen to arrive."""
    return torch.tensor(chance.sample(range(count), count), dtype=torch.int64)


def draw_seed():
    """Draw a number from the device's generator, without a wait."""
    return int(torch.ops.standin.host_view(torch.randint(2**62, (), device=native.pose)))


def dropout_mask(shape, probability, seed):
    """Return which elements dropout keeps. The same seed gives the same mask."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float32) >= probability
