"""Names the mismatches that people make on purpose, by what was computed.

They stay errors until someone accepts them: the same shape is also a common bug.
"""

from collections.abc import Iterable

from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.numerics.reductions import dot, finite, norm
from gradaudit.tape.graph import Kind, Op, Value
from gradaudit.tape.operators import traits_of

_IF_DELIBERATE = "; if that is meant, accept it with gradaudit.intended() or an accept entry"
_STRAIGHT_THROUGH = "this is a straight-through estimator" + _IF_DELIBERATE
_DISTANCES = ("mse_loss", "smooth_l1_loss", "huber_loss")


def idiom_of_break(op: Op) -> str:
    source, output = _unviewed(op.inputs[0]), op.outputs[0]
    users = output.consumers if op.kind is Kind.DETACH else []
    for user in users:
        name = traits_of(user.func).name
        others = [_unviewed(value) for value in user.inputs if value is not output]
        if name in ("sub", "div") and source in others:
            return (
                "a value is set against its own detached copy, as in a policy ratio (GRPO, PPO) "
                "or a straight-through estimator: the value is constant and its gradient is not"
                + _IF_DELIBERATE
            )
        difference = source.op if source.op and traits_of(source.op.func).name == "sub" else None
        if (
            name == "add"
            and difference
            and not set(others).isdisjoint(map(_unviewed, difference.inputs))
        ):
            return _STRAIGHT_THROUGH
        if name in _DISTANCES and any(value.in_autograd_graph for value in others):
            return "this is a detached target, as in a quantiser's commitment loss" + _IF_DELIBERATE
    if _becomes_a_factor(output):
        return (
            "this is a detached weighting or norm, as in DoRA, spectral norm, Circle loss or a "
            "quantiser's rotation trick" + _IF_DELIBERATE
        )
    return ""


def _becomes_a_factor(detached: Value) -> bool:
    """Whether it rejoins autograd's graph only to scale something."""
    pending, joints = [detached], set()
    seen: set[Op] = set()
    while pending:
        for op in set(pending.pop().consumers) - seen:
            seen.add(op)
            if any(value.in_autograd_graph for value in op.outputs):
                joints.add(traits_of(op.func).name)
            else:
                pending += [value for value in op.outputs if value.depends_on_weights]
    return bool(joints) and joints <= {"mul", "div", "mm", "bmm", "mv", "dot", "vdot"}


def idiom_of_backward(
    applied: Tensor | None, expected: Tensor, grad_outputs: Iterable[Tensor]
) -> str:
    if applied is None or not applied.any():
        return "the backward returns no gradient at all"
    if (factor := _factor(applied, expected)) is not None:
        if factor < 0:
            return f"this is a gradient reversal, by a factor of {factor:.3g}" + _IF_DELIBERATE
        return f"the gradient is {factor:.5g} times the derivative, in every element"
    if not expected.any() and any(_factor(applied, gradient) for gradient in grad_outputs):
        return _STRAIGHT_THROUGH
    return ""


def _factor(applied: Tensor, other: Tensor) -> float | None:
    if applied.shape != other.shape or not other.any():
        return None
    factor = float(dot(other, applied).sum() / dot(other, other).sum())
    rest = norm(finite(applied - factor * other))
    return (
        factor
        if rest <= max(2 * eps(applied.dtype), thresholds.INVISIBLE_SHARE) * norm(finite(applied))
        else None
    )


def _unviewed(value: Value) -> Value:
    while value.op is not None and value.op.kind is Kind.VIEW and len(value.op.inputs) == 1:
        value = value.op.inputs[0]
    return value
