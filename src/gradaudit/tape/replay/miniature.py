"""Makes a small copy of a recorded operation, on ordinary values, to test its kernels with.

The copy calls the same operator in the same mode, dtypes, memory layouts and device, so it reaches
the same kernels. It is cheap however large the model is, and its values avoid the kinks, ties and
flat regions that make a real point hard to measure.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.tensors import as_integers, laid_out
from gradaudit.tape.flags import Inquiry, either
from gradaudit.tape.graph import Op, Slot, Value
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.replay.forward import ReplayError, contents, run
from gradaudit.tape.replay.layouts import ALIGNMENT
from gradaudit.tape.replay.special_kernels import SPECIAL_KERNELS
from gradaudit.torch_api.private import schema_arguments

_MOST_ELEMENTS = 2**14  # of one input; sizes are cut until all fit
_BLOCK = 8  # a cut size keeps its remainder by this, since kernels choose their path by it
# The least and largest magnitude, and whether both signs occur. Each suits other domains.
_RANGES = ((0.1, 3.9, True), (0.1, 0.9, False), (1.1, 3.9, False))
_GRADIENT_RANGE = (0.5, 1.0, True)
_SCALAR_MAGNITUDES = (1 / 16, 4)  # no dtype absorbs the values above in such a number, or overflows
_SCALAR_TYPES = ("number", "Optional[number]", "float", "Optional[float]", "Tensor")
_LARGEST_MODE = 3  # an integer argument up to this may choose a kernel; a larger one is a size
_LAYOUTS_REMEMBERED = 4096
_LAST_BITS = 0b111

_EXPANDED, _DENSE, _SPACED = "expanded", "dense", "spaced"
Layout = tuple[tuple[int, str], ...]
"""The dimensions longer than 1, innermost first, each with how it follows on the one before."""


def kernel_signature(op: Op) -> Hashable:
    """Return what chooses an operation's kernels: operator, mode, device, dtypes and layouts."""
    tensors = [(v.dtype, v.depends_on_weights, _layout(v.shape, v.stride)) for v in op.inputs]
    first = op.outputs[0]
    modes = map(_mode, (*op.args, *op.kwargs.values()))
    # A list of tensors, as for cat, may have any length.
    inputs = dict.fromkeys(tensors) if op.args and type(op.args[0]) is list else tensors
    return id(op.func), first.device, _gradient_layout(first), *modes, *inputs


def miniature(op: Op) -> Inquiry[Op | None]:
    """Return the small copy, or None if the operator takes none of the values tried."""
    if op.traits.name in SPECIAL_KERNELS:
        # Their offsets and batch sizes must fit their tensors, and a GPU does not check that first.
        return None
    sizes = _smaller_sizes(op)
    for value_range in _RANGES:
        copy = _copy(op, sizes, value_range)
        results = [contents(value) for value in copy.outputs] if copy else []
        if results and results[0].numel() and not (yield either(map(torch.isnan, results))):
            return copy
    return None


def ordinary_gradient(value: Value, recorded: Value) -> Tensor:
    """Return a gradient for an output of the copy, laid out as the recorded one's was."""
    numbers = _numbers(value, seed_of(1, 0), _GRADIENT_RANGE)
    return _in_layout(numbers, _gradient_layout(recorded))


def _mode(argument: Any) -> Hashable:
    kind = type(argument)
    if kind is Slot:
        return Slot
    if kind is int:
        return max(min(argument, _LARGEST_MODE), -_LARGEST_MODE)
    if kind is list:
        return tuple([_mode(item) for item in argument if type(item) is not Slot])
    if kind is float or kind is complex:
        return bool(argument)  # as a dropout that is on or off
    return argument if kind is bool or kind is str or argument is None else kind.__name__


def _gradient_layout(value: Value) -> Layout:
    return () if value.stored_grad is None else _layout(value.shape, value.stored_grad.stride())


@lru_cache(maxsize=_LAYOUTS_REMEMBERED)
def _layout(shape: Sequence[int], stride: Sequence[int] | None) -> Layout:
    if stride is None:
        return ()
    layout, covered = [], 1
    for dim in sorted((d for d, size in enumerate(shape) if size > 1), key=stride.__getitem__):
        spacing = _DENSE if stride[dim] == covered else _SPACED
        layout.append((dim, spacing if stride[dim] else _EXPANDED))
        covered = stride[dim] * shape[dim] or covered
    return tuple(layout)


def _in_layout(tensor: Tensor, layout: Layout) -> Tensor:
    stride, covered = list(tensor.contiguous().stride()), 1
    if {dim for dim, _ in layout} != {dim for dim, size in enumerate(tensor.shape) if size > 1}:
        return tensor.contiguous()  # nothing was recorded, or the cut has changed an output's shape
    for dim, spacing in layout:
        padded = (covered // ALIGNMENT + 1) * ALIGNMENT
        stride[dim] = {_EXPANDED: 0, _DENSE: covered, _SPACED: padded}[spacing]
        covered = stride[dim] * tensor.shape[dim] or covered
    return laid_out(tensor, tuple(stride))


def _smaller_sizes(op: Op) -> dict[int, int]:
    """Cut the largest sizes first. Equal sizes stay equal, and a cut that fails is left out."""
    sizes: dict[int, int] = {}
    for size in sorted({size for value in op.inputs for size in value.shape}, reverse=True):
        fits = all(math.prod(_cut(value.shape, sizes)) <= _MOST_ELEMENTS for value in op.inputs)
        if fits or size < 2 * _BLOCK:
            break
        tried = sizes | {size: _BLOCK + size % _BLOCK}
        if _copy(op, tried, _RANGES[0]) is not None:
            sizes = tried
    return sizes


def _cut(shape: Sequence[int], sizes: Mapping[int, int]) -> torch.Size:
    return torch.Size(sizes.get(size, size) for size in shape)


def _copy(op: Op, sizes: Mapping[int, int], value_range: tuple[float, float, bool]) -> Op | None:
    inputs = [_input(value, n, sizes, value_range) for n, value in enumerate(op.inputs)]
    types = {argument.name: str(argument.type) for argument in schema_arguments(op.func)}
    args = [_argument(a, kind, sizes) for a, kind in zip(op.args, types.values(), strict=False)]
    kwargs = {name: _argument(argument, types[name], sizes) for name, argument in op.kwargs.items()}
    if op.traits.name == "embedding":
        args[2:3] = [-1]  # no padding row: it gets no gradient by design
    copy = replace(op, inputs=inputs, args=tuple(args), kwargs=kwargs, function_call=None)
    # The copy's values are not the recorded ones, so its indices must be checked as new.
    tensors = [value.recorded.detach() for value in inputs]
    try:
        results = run(copy, tensors, Precision.RECORDED)
    except ReplayError:
        return None
    copy.outputs = [Value.like(result, StoredTensor(result)) for result in results]
    return copy if len(results) == len(op.outputs) else None


def _input(
    value: Value, seed: int, sizes: Mapping[int, int], value_range: tuple[float, float, bool]
) -> Value:
    copy = Value.like(value)
    copy.shape, copy.depends_on_weights = _cut(value.shape, sizes), value.depends_on_weights
    if value.continuous:
        least, largest, is_signed = value_range  # a constant may be a variance or a class weight
        tensor = _numbers(copy, seed, (least, largest, is_signed and value.depends_on_weights))
    else:
        tensor = contents(value)[tuple(map(slice, copy.shape))]
        if sizes and tensor.dtype is not torch.bool:  # an index must fit the sizes as cut
            tensor = tensor.where(tensor < _BLOCK, tensor % _BLOCK)
    tensor = _in_layout(tensor, _layout(value.shape, value.stride))
    copy.stored, copy.stride = StoredTensor(tensor), tensor.stride()
    return copy


def _numbers(like: Value, seed: int, value_range: tuple[float, float, bool]) -> Tensor:
    least, largest, is_signed = value_range
    pattern = draw(like, seed)
    numbers = least + (largest - least) * pattern.abs()
    numbers = numbers.copysign(pattern) if is_signed else numbers
    if like.dtype.is_complex:
        return torch.complex(numbers, draw(like, seed_of(2, seed))).to(like.dtype)
    # In 16 bits, numbers would often be whole, or equal to another input's, where floor and maximum
    # have their steps. So each input gets odd last bits of its own.
    bits = as_integers(numbers.to(like.dtype))
    return (bits & ~_LAST_BITS | (2 * seed + 1) & _LAST_BITS).view(like.dtype)


def _argument(argument: Any, schema_type: str, sizes: Mapping[int, int]) -> Any:
    if type(argument) is list:
        return [_argument(item, schema_type, sizes) for item in argument]
    if type(argument) not in (int, float) or not 0 < abs(argument) < math.inf:
        return argument
    if schema_type not in _SCALAR_TYPES:
        return sizes.get(argument, argument)
    least, largest = _SCALAR_MAGNITUDES
    return type(argument)(math.copysign(min(max(abs(argument), least), largest), argument))
