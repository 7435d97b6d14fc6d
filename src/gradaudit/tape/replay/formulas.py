"""Derivatives written out, where autograd's would be slow or would not use the recorded values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradaudit.tape.graph import Kind, Op, Value
from gradaudit.tape.replay.forward import contents
from gradaudit.tape.replay.point import Gradients, Point

aten: Any = torch.ops.aten

# These rules use the recorded output, as the user's backward does, so that its rounding is
# counted as noise and not as an error.


def _tanh(op: Op, gradient: Tensor, point: Point) -> Gradients:
    return [aten.tanh_backward(gradient, point.value(op.outputs[0]))]


def _sigmoid(op: Op, gradient: Tensor, point: Point) -> Gradients:
    return [aten.sigmoid_backward(gradient, point.value(op.outputs[0]))]


def _softmax(op: Op, gradient: Tensor, point: Point) -> Gradients:
    output = point.value(op.outputs[0])
    # A rounded softmax does not sum to 1, and so seems to care about a shift of its input.
    if not point.is_literal:
        total = output.sum(op.args[1], keepdim=True)
        output = point.rounded(output / total.where(total > 0, 1), op.outputs[0])
    return [aten._softmax_backward_data(gradient, output, op.args[1], gradient.dtype)]


def _log_softmax(op: Op, gradient: Tensor, point: Point) -> Gradients:
    output = point.value(op.outputs[0])
    if point.is_literal:
        return [aten._log_softmax_backward_data(gradient, output, op.args[1], gradient.dtype)]
    shares = point.rounded(output.softmax(op.args[1]), op.outputs[0])
    return [gradient - shares * gradient.sum(op.args[1], keepdim=True)]


def _batch_norm(op: Op, gradient: Tensor, point: Point) -> Gradients | None:
    _, weight, bias, _, _, training, _, epsilon = op.args
    if not training:
        return None
    x, *saved = (point.value(value) for value in (op.inputs[0], *op.outputs[1:]))
    scale = None if weight is None else point.value(op.inputs[weight.index])
    wanted = [True, weight is not None, bias is not None]
    found = aten.native_batch_norm_backward(
        gradient, x, scale, None, None, *saved, True, epsilon, wanted
    )
    return _for_inputs(op, found, wanted)


def _layer_norm(op: Op, gradient: Tensor, point: Point) -> Gradients:
    x, *saved = (point.value(value) for value in (op.inputs[0], *op.outputs[1:]))
    affine = [None if slot is None else point.value(op.inputs[slot.index]) for slot in op.args[2:4]]
    wanted = [True, *(part is not None for part in affine)]
    found = aten.native_layer_norm_backward(gradient, x, op.args[1], *saved, *affine, wanted)
    return _for_inputs(op, found, wanted)


def _for_inputs(op: Op, found: Gradients, wanted: list[bool]) -> Gradients:
    gradients = [gradient for gradient, present in zip(found, wanted, strict=True) if present]
    return gradients + [None] * (len(op.inputs) - len(gradients))


def _dropout(op: Op, gradient: Tensor, point: Point) -> Gradients | None:
    chance, training = op.args[1:3]
    if training is False or chance >= 1:
        return None
    return [gradient * contents(op.outputs[1]) / (1 - chance)]


def _renormalised_rows(op: Op, gradient: Tensor, point: Point) -> Gradients:
    """Autograd has no formula for an embedding's ``max_norm``."""
    limit, order = op.args[2:4]
    rows = contents(op.inputs[1]).unique()
    with torch.enable_grad():
        chosen = point.value(op.inputs[0])[rows].detach().requires_grad_()
        (through,) = torch.autograd.grad(chosen.renorm(order, 0, limit), chosen, gradient[rows])
    moved = (contents(op.inputs[0])[rows] != contents(op.outputs[0])[rows]).any(1, keepdim=True)
    return [gradient.index_put((rows,), through.where(moved, gradient[rows])), None]


# These spare running the costly forward again.


def _product(op: Op, gradient: Tensor, point: Point) -> Gradients | None:
    if op.kwargs or len(op.args) != len(op.inputs):
        return None
    *bias, left, right = op.inputs
    gradients: Gradients = [
        gradient.sum_to_size(b.shape) if b.depends_on_weights else None for b in bias
    ]
    gradients.append(gradient @ point.value(right).mT if left.depends_on_weights else None)
    if not right.depends_on_weights:
        return [*gradients, None]
    if right.stored is not None and right.stored.stride()[-2] == 1:  # a transposed weight
        return [*gradients, (gradient.mT @ point.value(left)).mT]
    return [*gradients, point.value(left).mT @ gradient]


# These spare a trip through autograd, which costs more than the commonest operations themselves.


def _reshape(op: Op, gradient: Tensor, point: Point) -> Gradients | None:
    source = op.inputs[0]
    if op.kind is Kind.VIEW and source.dtype != op.outputs[0].dtype:
        return None  # the same bits, read as another dtype
    gradient = torch.reshape(gradient, source.shape)  # the method parses a shape twice as slowly
    dtype = point.dtype_of(source)
    is_alike = gradient.dtype is dtype and gradient.device == source.device
    return [gradient if is_alike else gradient.to(source.device, dtype)]


def _transpose(op: Op, gradient: Tensor, point: Point) -> Gradients:
    transpose = op.traits.binding or op.func
    return [transpose(gradient, *op.args[1:])]  # it undoes itself


def _add(op: Op, gradient: Tensor, point: Point) -> Gradients | None:
    if op.kwargs or len(op.args) != 2 or not _on_one_device(op):
        return None
    return [_summed(gradient, value) if value.depends_on_weights else None for value in op.inputs]


def _multiply(op: Op, gradient: Tensor, point: Point) -> Gradients | None:
    if len(op.inputs) != 2 or not _on_one_device(op):
        return None
    left, right = op.inputs
    return [
        _summed(gradient * point.value(right), left) if left.depends_on_weights else None,
        _summed(gradient * point.value(left), right) if right.depends_on_weights else None,
    ]


def _negate(op: Op, gradient: Tensor, point: Point) -> Gradients:
    return [-gradient]


def _square(op: Op, gradient: Tensor, point: Point) -> Gradients | None:
    if len(op.inputs) != 1 or op.args[1] != 2:
        return None
    return [gradient * (2 * point.value(op.inputs[0]))]


def _rsqrt(op: Op, gradient: Tensor, point: Point) -> Gradients:
    return [gradient / -2 * point.value(op.inputs[0]).rsqrt().pow(3)]


def _silu(op: Op, gradient: Tensor, point: Point) -> Gradients:
    return [aten.silu_backward.default(gradient, point.value(op.inputs[0]))]


def _mean(op: Op, gradient: Tensor, point: Point) -> Gradients | None:
    source, result = op.inputs[0].shape, op.outputs[0].shape
    if op.kwargs or len(source) != len(result) or not source.numel():  # only with keepdim
        return None
    return [gradient.expand(size=source) / (source.numel() // result.numel())]


def _slice(op: Op, gradient: Tensor, point: Point) -> Gradients:
    whole = gradient.new_zeros(size=op.inputs[0].shape)
    op.func(whole, *op.args[1:], **op.kwargs).copy_(gradient)
    return [whole]


def _concatenate(op: Op, gradient: Tensor, point: Point) -> Gradients | None:
    dim = op.args[1] if len(op.args) > 1 else 0
    if op.kwargs or any(len(value.shape) != gradient.dim() for value in op.inputs):
        return None
    parts = gradient.split_with_sizes([value.shape[dim] for value in op.inputs], dim)
    pairs = zip(parts, op.inputs, strict=True)
    return [part if value.depends_on_weights else None for part, value in pairs]


def _summed(gradient: Tensor, value: Value) -> Tensor:
    return gradient if gradient.shape == value.shape else gradient.sum_to_size(size=value.shape)


def _on_one_device(op: Op) -> bool:
    return op.inputs[0].device == op.inputs[-1].device


def _attention_on_cpu(op: Op, gradient: Tensor, point: Point) -> Gradients | None:
    """From the recorded output, which spares a second forward."""
    query, key, value, *mask = op.inputs
    is_widened = point.dtype_of(query) is not query.dtype
    if not point.is_literal or is_widened or any(each.depends_on_weights for each in mask):
        return None
    dropout = op.args[3] if len(op.args) > 3 else 0.0
    is_causal = op.args[4] if len(op.args) > 4 else False
    found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient,
        *map(contents, (query, key, value, *op.outputs)),
        dropout,
        is_causal,
        attn_mask=contents(mask[0]) if mask else None,
        scale=op.kwargs.get("scale"),
    )
    return [*found, *[None] * len(mask)]


RULES: dict[str, Callable[[Op, Tensor, Point], Gradients | None]] = {
    **dict.fromkeys(
        ("view", "_unsafe_view", "unsqueeze", "squeeze", "clone", "_to_copy"), _reshape
    ),
    "t": _transpose,
    "transpose": _transpose,
    "add": _add,
    "mul": _multiply,
    "neg": _negate,
    "pow": _square,
    "rsqrt": _rsqrt,
    "silu": _silu,
    "mean": _mean,
    "slice": _slice,
    "cat": _concatenate,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "_softmax": _softmax,
    "_safe_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "native_batch_norm": _batch_norm,
    "native_layer_norm": _layer_norm,
    "native_dropout": _dropout,
    "_scaled_dot_product_flash_attention_for_cpu": _attention_on_cpu,
    "embedding_renorm": _renormalised_rows,
    "mm": _product,
    "bmm": _product,
    "addmm": _product,
}
