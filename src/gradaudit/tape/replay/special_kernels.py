"""Replays the operators whose result is not simply a function of their arguments."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradaudit.tape.graph import Op

Arguments = dict[str, Any]


def _recurrent_layers(op: Op, arguments: Arguments) -> list[Tensor]:
    """Run cuDNN's layers on the given weights. The tape holds no flat buffer of them.

    Their backward is refused in eval mode, which differs from training only in its dropout.
    """
    if torch.is_grad_enabled() and not arguments["train"]:
        arguments |= {"train": True, "dropout": 0.0}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part")
        return list(op.func(*arguments.values())[: len(op.outputs)])


def _grouped_product(op: Op, arguments: Arguments) -> list[Tensor]:
    """Run a grouped product, which writes nothing past its last offset, forward or backward.

    New memory holds other numbers on each call. So that part of the result stays as recorded, and
    that part of a gradient is zero.
    """
    offsets, left, right = arguments.get("offs"), arguments["self"], arguments["mat2"]
    if offsets is None:
        return [op.func(*arguments.values())]
    # The offsets divide the one operand that is a matrix, or the dimension that two matrices share.
    left_dim, right_dim = (1, 0) if left.dim() == right.dim() else (0, 1)
    for name, operand, dim in (("self", left, left_dim), ("mat2", right, right_dim)):
        if operand.dim() == 2 and operand.requires_grad and torch.is_grad_enabled():
            arguments[name] = _without_gradient_past(offsets, operand, dim)
    result = op.func(*arguments.values())
    if left.dim() == right.dim():
        return [result]
    is_written = _lies_in_a_group(offsets, result, left_dim if left.dim() == 2 else right_dim)
    return [result.where(is_written, op.outputs[0].recorded.to(result.dtype))]


def _without_gradient_past(offsets: Tensor, matrix: Tensor, dim: int) -> Tensor:
    """Return a view with the same strides, on which the kernel insists."""
    is_read, view = _lies_in_a_group(offsets, matrix, dim), matrix[:]
    view.register_hook(lambda gradient: gradient.where(is_read, 0))
    return view


def _lies_in_a_group(offsets: Tensor, matrix: Tensor, dim: int) -> Tensor:
    places = torch.arange(matrix.shape[dim], device=matrix.device)
    return (places < offsets[-1]).unsqueeze(1 - dim)


SPECIAL_KERNELS: dict[str, Callable[[Op, Arguments], list[Tensor]]] = {
    "_cudnn_rnn": _recurrent_layers,
    "miopen_rnn": _recurrent_layers,
    "_grouped_mm": _grouped_product,
}
"""By operator. Each is given the operation, and its arguments by name in the schema's order."""
