"""The derivative of one recorded operation, at its recorded values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradaudit.tape.graph import Kind, Op, Slot, Value
from gradaudit.tape.operators import GATHERS, traits_of
from gradaudit.tape.replay import (
    Precision,
    ReplayError,
    contents,
    execute,
    identity,
    narrowed,
    precisions_for,
)
from gradaudit.tape.tensors import dense

Gradients = list[Tensor | None]
aten: Any = torch.ops.aten


class NoDerivativeError(ReplayError):
    """Autograd has no formula for an operation, so it passes nothing back."""


class Point:
    """Where derivatives are taken: at the recorded values, unless a subclass says otherwise."""

    precision = Precision.SINGLE
    # A rounded softmax does not sum to 1, and so seems to care about a shift of its input.
    renormalises = True

    def value(self, value: Value) -> Tensor:
        return self.precision.cast(contents(value))

    def rounded(self, tensor: Tensor, like: Value) -> Tensor:
        """A tensor that the user's backward would have held in the dtype of ``like``."""
        return tensor


def pullback(op: Op, upstream: Gradients, point: Point) -> Gradients:
    """The gradient of each active input, given those of the outputs."""
    if op.func is identity or op.kind is Kind.DETACH:
        return [upstream[0], *[None] * (len(op.inputs) - 1)]
    name = traits_of(op.func).name
    first = upstream[0]
    only_first = first is not None and all(gradient is None for gradient in upstream[1:])
    if name in _RULES and only_first and point.precision and _is_real_and_dense(op):
        assert first is not None
        gradients = _RULES[name](op, first, point)
        if gradients is not None:
            return gradients
    # Views are linear, so their derivative is the same at any values.
    inputs = [_placeholder(v, point) if op.kind is Kind.VIEW else point.value(v) for v in op.inputs]
    widest = point.precision
    if widest and name in GATHERS and _may_stall(op):
        widest = Precision.DOUBLE
    failure: Exception | None = None
    for precision in precisions_for(op, widest):
        try:
            given = narrowed(op, inputs, precision) if precision < point.precision else inputs
            return _through_autograd(op, given, upstream, precision)
        except NoDerivativeError:
            raise
        except Exception as error:
            failure = error
    raise ReplayError(str(failure)) from failure


def pushforward(op: Op, inputs: Sequence[Tensor], changes: Gradients) -> Tensor:
    """The change of the first output that the derivative predicts."""
    with torch.enable_grad():
        leaves = [
            t if change is None else Precision.SINGLE.cast(t).detach().requires_grad_()
            for t, change in zip(inputs, changes, strict=True)
        ]
        output = execute(op, leaves, Precision.SINGLE)[0]
        upstream = torch.zeros_like(output, requires_grad=True)
        moving = [(x, d) for x, d in zip(leaves, changes, strict=True) if d is not None]
        gradients = torch.autograd.grad(
            output, [x for x, _ in moving], upstream, create_graph=True, materialize_grads=True
        )
        flux = sum((g * d).sum() for g, (_, d) in zip(gradients, moving, strict=True))
        return torch.autograd.grad(flux, upstream, materialize_grads=True)[0]  # type: ignore[arg-type]


def _through_autograd(
    op: Op, inputs: Sequence[Tensor], upstream: Gradients, precision: Precision
) -> Gradients:
    with torch.enable_grad():
        leaves = [
            precision.cast(tensor).detach().requires_grad_() if value.active else tensor
            for tensor, value in zip(inputs, op.inputs, strict=True)
        ]
        outputs = execute(op, leaves, precision)
    pairs = [(y, g) for y, g in zip(outputs, upstream, strict=False) if g is not None]
    if not all(y.requires_grad and "NotImplemented" not in _node_name(y) for y, _ in pairs):
        raise NoDerivativeError("it has no derivative")
    wanted = [leaf for leaf, value in zip(leaves, op.inputs, strict=True) if value.active]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in pairs],
            wanted,
            [_matching(g, y) for y, g in pairs],
            allow_unused=True,
        )
    )
    gradients = [next(found) if value.active else None for value in op.inputs]
    return [None if g is None else dense(g) for g in gradients]


def _node_name(tensor: Tensor) -> str:
    return tensor.grad_fn.name() if tensor.grad_fn else ""


def _matching(gradient: Tensor, output: Tensor) -> Tensor:
    gradient = gradient.to(output.dtype)
    return gradient.to_sparse() if output.is_sparse else gradient


def _placeholder(value: Value, point: Point) -> Tensor:
    dtype = point.precision.dtype(value.dtype)
    if value.data is None:
        return torch.zeros(value.shape, dtype=dtype, device=value.device)
    if value.data.dtype == dtype or value.data.layout is not torch.strided:
        return value.data.to(dtype)
    return torch.empty_strided(value.shape, value.data.stride(), dtype=dtype, device=value.device)


def _may_stall(op: Op) -> bool:
    """Whether enough addends could meet in one element to stall a float32 sum."""
    return sum(v.shape.numel() for v in op.inputs[1:]) > 2**20


def _is_real_and_dense(op: Op) -> bool:
    values = [*op.inputs, op.outputs[0]]
    return not traits_of(op.func).out_names and all(
        not v.dtype.is_complex and (v.data is None or v.data.layout is torch.strided)
        for v in values
    )


# These rules use the recorded output, as the user's backward does, so that its rounding is
# counted as noise and not as an error.


def _tanh(op: Op, gradient: Tensor, point: Point) -> Gradients:
    return [aten.tanh_backward(gradient, point.value(op.outputs[0]))]


def _sigmoid(op: Op, gradient: Tensor, point: Point) -> Gradients:
    return [aten.sigmoid_backward(gradient, point.value(op.outputs[0]))]


def _softmax(op: Op, gradient: Tensor, point: Point) -> Gradients:
    output = point.value(op.outputs[0])
    if point.renormalises:
        total = output.sum(op.args[1], keepdim=True)
        output = point.rounded(output / total.where(total > 0, 1), op.outputs[0])
    return [aten._softmax_backward_data(gradient, output, op.args[1], gradient.dtype)]


def _log_softmax(op: Op, gradient: Tensor, point: Point) -> Gradients:
    output = point.value(op.outputs[0])
    if not point.renormalises:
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


# These spare running the costly forward again.


def _product(op: Op, gradient: Tensor, point: Point) -> Gradients | None:
    if op.kwargs or not all(isinstance(argument, Slot) for argument in op.args):
        return None
    *bias, left, right = op.inputs
    gradients: Gradients = [gradient.sum_to_size(b.shape) if b.active else None for b in bias]
    gradients.append(gradient @ point.value(right).mT if left.active else None)
    if not right.active:
        return [*gradients, None]
    if right.data is not None and right.data.stride(-2) == 1:  # a transposed weight
        return [*gradients, (gradient.mT @ point.value(left)).mT]
    return [*gradients, point.value(left).mT @ gradient]


_RULES: dict[str, Callable[[Op, Tensor, Point], Gradients | None]] = {
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "_softmax": _softmax,
    "_safe_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "native_batch_norm": _batch_norm,
    "native_layer_norm": _layer_norm,
    "native_dropout": _dropout,
    "mm": _product,
    "bmm": _product,
    "addmm": _product,
}
