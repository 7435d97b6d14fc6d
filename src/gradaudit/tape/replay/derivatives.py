"""The derivative of one recorded operation, at its recorded values."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import compress

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import norm_on_device
from gradaudit.numerics.tensors import dense, like_layout
from gradaudit.report.failures import raise_if_out_of_memory
from gradaudit.tape.graph import Kind, Op, Value, identity
from gradaudit.tape.memory.offload import DeviceKernelsOnly
from gradaudit.tape.operators import GATHERS, TAKE_SAVED_STATISTICS, traits_of
from gradaudit.tape.replay.formulas import RULES
from gradaudit.tape.replay.forward import ReplayError, execute, narrowed, precisions_for, run
from gradaudit.tape.replay.point import Gradients, Point
from gradaudit.torch_api.interrupts import deliver_interrupts

_STALLING_ADDENDS = 2**20  # a float32 sum of this many starts to drop its addends


class NoDerivativeError(ReplayError):
    """Autograd has no formula for an operation, so it passes nothing back."""


def vjp(op: Op, grad_outputs: Gradients, point: Point) -> Gradients:
    """The gradient of each input that depends on weights, given those of the outputs."""
    deliver_interrupts()
    if op.func is identity or op.kind is Kind.DETACH:
        return [grad_outputs[0], *[None] * (len(op.inputs) - 1)]
    name = op.traits.name
    first = grad_outputs[0]
    others = grad_outputs[1:]
    only_first = first is not None and (not others or all(other is None for other in others))
    if name in RULES and only_first and point.precision and _is_real_and_dense(op):
        assert first is not None
        gradients = RULES[name](op, first, point)
        if gradients is not None:
            return gradients
    # Views are linear, so their derivative is the same at any values.
    inputs = _placeholders(op, point) if op.kind is Kind.VIEW else list(map(point.value, op.inputs))
    widest = point.precision
    if widest and name in GATHERS and _may_stall(op):
        widest = Precision.DOUBLE
    failure: Exception | None = None
    for precision in precisions_for(op, widest):
        try:
            given = narrowed(op, inputs, precision) if precision < point.precision else inputs
            return _vjp_by_autograd(op, given, grad_outputs, precision)
        except NoDerivativeError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            failure = error
    raise ReplayError(str(failure)) from failure


def jvp(op: Op, inputs: Sequence[Tensor], changes: Gradients) -> Tensor:
    """The change of the first output that the derivative predicts, at the recorded values."""
    moving = [change for change in changes if change is not None]
    is_plain_sum = op.traits.name == "add" and len(op.args) == 2 and not op.kwargs
    if is_plain_sum and len(moving) == 1:  # the commonest case by far
        return moving[0].to(op.outputs[0].device).expand(op.outputs[0].shape)
    try:
        return _jvp_by_double_backward(op, inputs, changes)
    except (RuntimeError, ValueError) as error:  # no second derivative, as of flash attention
        raise_if_out_of_memory(error)
    if op.traits.pointwise:
        return _pointwise_jvp(op, inputs, changes)
    return _jvp_by_differences(op, inputs, changes)


def _pointwise_jvp(op: Op, inputs: Sequence[Tensor], changes: Gradients) -> Tensor:
    """Each element has a slope of its own, which a first derivative gives."""
    shape = op.outputs[0].shape
    expanded = [tensor.expand(shape) for tensor in inputs]
    ones = torch.ones(shape, device=op.outputs[0].device)
    slopes = _vjp_by_autograd(op, expanded, [ones], Precision.SINGLE)
    total = torch.zeros_like(ones)
    for slope, change in zip(slopes, changes, strict=True):
        if slope is not None and change is not None:
            total = total + slope * change
    return total


def _jvp_by_differences(op: Op, inputs: Sequence[Tensor], changes: Gradients) -> Tensor:
    """Central differences in the widest precision, with a step that suits the inputs' size."""
    device = op.outputs[0].device
    shares = [
        (norm_on_device(d) / _or_one(norm_on_device(x))).to(device)
        for x, d in zip(inputs, changes, strict=True)
        if d is not None
    ]
    step = thresholds.JVP_STEP / _or_one(torch.stack(shares).max())
    ends = []
    for signed_step in (step, -step):
        moved = [
            x if d is None else Precision.DOUBLE.cast(x) + signed_step * Precision.DOUBLE.cast(d)
            for x, d in zip(inputs, changes, strict=True)
        ]
        ends.append(run(op, moved, Precision.DOUBLE)[0])
    return ((ends[0] - ends[1]) / (2 * step)).to(Precision.SINGLE.dtype(op.outputs[0].dtype))


def _or_one(size: Tensor) -> Tensor:
    return size.masked_fill(size == 0, 1.0)


def _jvp_by_double_backward(op: Op, inputs: Sequence[Tensor], changes: Gradients) -> Tensor:
    with torch.enable_grad():
        leaves = [
            t if change is None else Precision.SINGLE.cast(t).detach().requires_grad_()
            for t, change in zip(inputs, changes, strict=True)
        ]
        output = execute(op, leaves, Precision.SINGLE)[0]
        grad_outputs = torch.zeros_like(output, requires_grad=True)
        moving = [(x, d) for x, d in zip(leaves, changes, strict=True) if d is not None]
        gradients = torch.autograd.grad(
            output, [x for x, _ in moving], grad_outputs, create_graph=True, materialize_grads=True
        )
        flux = sum(
            (dense(g).conj() * d).real.sum() for g, (_, d) in zip(gradients, moving, strict=True)
        )
        return torch.autograd.grad(flux, grad_outputs, materialize_grads=True)[0]  # type: ignore[arg-type]


def _vjp_by_autograd(
    op: Op, inputs: Sequence[Tensor], grad_outputs: Gradients, precision: Precision
) -> Gradients:
    varies = [
        value.depends_on_weights and not _is_saved_statistic(op, value) for value in op.inputs
    ]
    with torch.enable_grad():
        leaves = [
            precision.cast(tensor).detach().requires_grad_() if wanted else tensor
            for tensor, wanted in zip(inputs, varies, strict=True)
        ]
        outputs = execute(op, leaves, precision)
    pairs = [(y, g) for y, g in zip(outputs, grad_outputs, strict=False) if g is not None]
    if not all(y.requires_grad and "NotImplemented" not in _node_name(y) for y, _ in pairs):
        raise NoDerivativeError("it has no derivative")
    seeds, wrt = [_matching(g, y) for y, g in pairs], list(compress(leaves, varies))
    with nullcontext() if precision else DeviceKernelsOnly():
        found = iter(torch.autograd.grad([y for y, _ in pairs], wrt, seeds, allow_unused=True))
    gradients = [next(found) if wanted else None for wanted in varies]
    return [None if g is None else dense(g) for g in gradients]


def _is_saved_statistic(op: Op, value: Value) -> bool:
    """Whether it is a side output of the forward whose backward this operation is."""
    name = op.traits.name
    if name not in TAKE_SAVED_STATISTICS:
        return False
    while value.op is not None and value.op.kind is Kind.DETACH:
        value = value.op.inputs[0]
    maker = value.op
    if maker is None or value is maker.outputs[0]:
        return False
    return traits_of(maker.func).name.removesuffix("_forward") == name.removesuffix("_backward")


def _node_name(tensor: Tensor) -> str:
    return tensor.grad_fn.name() if tensor.grad_fn else ""


def _matching(gradient: Tensor, output: Tensor) -> Tensor:
    gradient = gradient.to(output.dtype)
    return like_layout(gradient, output)


def _placeholders(op: Op, point: Point) -> list[Tensor]:
    """Return inputs with the right layouts, without loading or converting the recorded ones."""
    return [_placeholder(value, point, is_read=not op.traits.builtin) for value in op.inputs]


def _placeholder(value: Value, point: Point, is_read: bool) -> Tensor:
    """A collective reads its inputs, and passes no gradient where new memory holds a NaN."""
    dtype = point.dtype_of(value)
    if value.stored is None:
        return torch.zeros(value.shape, dtype=dtype, device=value.device)
    if not value.is_strided or (value.dtype == dtype and not value.stored.is_spilled):
        return value.recorded.to(dtype)
    new = torch.empty_strided(value.shape, value.stored.stride(), dtype=dtype, device=value.device)
    return new.zero_() if is_read else new


def _may_stall(op: Op) -> bool:
    """Whether enough addends could meet in one element to stall a float32 sum."""
    return sum(v.shape.numel() for v in op.inputs[1:]) > _STALLING_ADDENDS


def _is_real_and_dense(op: Op) -> bool:
    for value in (*op.inputs, op.outputs[0]):
        if value.dtype.is_complex or value.layout is not torch.strided:
            return False
    return not op.traits.out_names
