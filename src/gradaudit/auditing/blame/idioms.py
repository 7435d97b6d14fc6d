"""Names the mismatches that people make on purpose, by what was computed.

They stay errors until someone accepts them: the same shape is also a common bug.
"""

from collections.abc import Iterable, Iterator

from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.numerics.reductions import dot, finite, norm
from gradaudit.report.acceptance import IF_DELIBERATE
from gradaudit.tape.graph import Kind, Op, Value

_OPS_IN_A_FORMULA = 12  # from a policy's logarithm, through its ratio, to the advantage

_STRAIGHT_THROUGH = "this is a straight-through estimator"
SYMMETRIC_ONLY = (
    "the operator reads one triangle of a symmetric matrix, and its gradient is right along "
    "symmetric directions only; pass (A + A.mT) / 2" + IF_DELIBERATE
)

_DISTANCES = ("mse_loss", "smooth_l1_loss", "huber_loss")
_PRODUCTS = ("mul", "div", "mm", "bmm", "mv", "dot", "vdot")
_NORMS = ("linalg_vector_norm", "norm", "sqrt")
# They hand on a value in another shape, dtype or scale.
_CARRIERS = ("_to_copy", "clone", "clamp_min", "clamp")


def idiom_of_break(op: Op) -> str:
    found = _cancelling_idiom(op) or _idiom_by_use(op)
    return found + IF_DELIBERATE if found else ""


def idiom_of_backward(
    observed: Tensor | None, expected: Tensor, grad_outputs: Iterable[Tensor]
) -> str:
    if observed is None or not observed.any():
        return "the backward returns no gradient at all"
    if (factor := _factor(observed, expected)) is not None:
        if factor < 0:
            return f"this is a gradient reversal, by a factor of {factor:.3g}" + IF_DELIBERATE
        return f"the gradient is {factor:.5g} times the derivative, in every element"
    grad_outputs = list(grad_outputs)
    if expected.any() or not grad_outputs:
        return ""
    if any(_factor(observed, gradient) for gradient in grad_outputs):
        return _STRAIGHT_THROUGH + IF_DELIBERATE
    return (
        "the forward is a step, whose derivative is zero: this is a surrogate gradient, as for "
        "spikes or binary weights" + IF_DELIBERATE
    )


def idiom_of_draw(ops: Iterable[Op]) -> str:
    """For code whose value comes from a random operator that follows the weights."""
    if not any(op.draws_again and op.traits.builtin for op in ops):
        return ""
    return (
        "this is a random draw, whose gradient is right in expectation and not for one sample, as "
        "with rsample of Gamma, Beta, Dirichlet and StudentT" + IF_DELIBERATE
    )


def _cancelling_idiom(op: Op) -> str:
    """A detached value that cancels the value of its own source, and leaves its gradient."""
    if op.kind is not Kind.DETACH:
        return ""
    source, output = _carried(op.inputs[0]), op.outputs[0]
    for user in output.consumers:
        name, others = _name(user), _other_inputs(user, output)
        if name in ("sub", "div") and source in others:
            return (
                "a value is set against its own detached copy, as in a policy ratio (GRPO, PPO) "
                "or a straight-through estimator: the value is constant and its gradient is not"
            )
        if name == "add" and source.op is not None and _name(source.op) == "sub":
            parts = set(map(_carried, source.op.inputs))  # x + (q - x).detach()
            if not parts.isdisjoint(others):
                return _straight_through(next(iter(parts.intersection(others))))
        if name in ("sub", "rsub"):  # q - x.detach() + x
            for later in user.outputs[0].consumers:
                if _name(later) == "add" and source in map(_carried, later.inputs):
                    return _straight_through(source)
    return ""


def _straight_through(soft: Value) -> str:
    if _name(soft.op) == "_softmax":
        return _STRAIGHT_THROUGH + " around a softmax, as in a hard Gumbel-softmax"
    return _STRAIGHT_THROUGH


def _idiom_by_use(op: Op) -> str:
    """Tell the others apart by the operations at which the value rejoins autograd's graph."""
    joints, on_the_way = _joints(op.outputs[0])
    if not joints:
        return ""
    if all(_is_a_distance(joint) for joint in joints):
        return (
            "this is a detached target, as in a bootstrapped value target or a quantiser's "
            "commitment loss"
        )
    if not all(_name(joint) in _PRODUCTS for joint in joints):
        return ""
    if all(_is_normalised(value) for joint in joints for value in joint.inputs):
        return "this is a stop-gradient on one side of a similarity, as in SimSiam or BYOL"
    last_steps = {_name(_carried(op.inputs[0]).op), *map(_name, on_the_way)}
    if last_steps & {"sub", "rsub"} and any(map(_weighs_a_log_probability, joints)):
        return "this is an advantage: a detached baseline that weights a policy's log-probability"
    if last_steps.intersection(_NORMS):
        return "this is a detached norm, as in DoRA or spectral norm"
    return "this is a detached weighting, as in a focal loss or a quantiser's rotation trick"


def _joints(detached: Value) -> tuple[list[Op], list[Op]]:
    """The operations at which a value rejoins the graph, and those on its way there."""
    pending, joints, on_the_way = [detached], [], []
    seen: set[Op] = set()
    while pending:
        for op in set(pending.pop().consumers) - seen:
            seen.add(op)
            if any(value.in_autograd_graph for value in op.outputs):
                joints.append(op)
            else:
                on_the_way.append(op)
                pending += [value for value in op.outputs if value.depends_on_weights]
    return joints, on_the_way


def _is_a_distance(op: Op) -> bool:
    if _name(op) == "sub":
        users = op.outputs[0].consumers
        return bool(users) and all(_name(user) in ("pow", "abs", *_NORMS) for user in users)
    return _name(op) in _DISTANCES


def _is_normalised(value: Value) -> bool:
    op = _carried(value).op
    while op is not None and op.kind is Kind.DETACH:
        op = _carried(op.inputs[0]).op
    if op is None or _name(op) != "div" or len(op.inputs) != 2:
        return False
    return _name(_carried(op.inputs[1]).op) in _NORMS


def _weighs_a_log_probability(joint: Op) -> bool:
    """A categorical one comes from a logarithm, and a Gaussian one from a squared difference."""
    in_graph = [value for value in joint.inputs if value.in_autograd_graph]
    return any(_name(op) in ("_log_softmax", "log", "logsumexp", "pow") for op in _nearby(in_graph))


def _nearby(values: list[Value]) -> Iterator[Op]:
    """The operations that made these values, and those shortly before them."""
    for _ in range(_OPS_IN_A_FORMULA):
        ops = {op for value in values if (op := _carried(value).op) and value.in_autograd_graph}
        yield from ops
        values = [value for op in ops for value in op.inputs]


def _factor(observed: Tensor, other: Tensor) -> float | None:
    """The number by which ``other`` gives ``observed``, if there is one."""
    if observed.shape != other.shape or not other.any():
        return None
    factor = float(dot(other, observed).sum() / dot(other, other).sum())
    rest = norm(finite(observed - factor * other))
    share = max(2 * eps(observed.dtype), thresholds.INVISIBLE_SHARE)
    return factor if rest <= share * norm(finite(observed)) else None


def _name(op: Op | None) -> str:
    return "" if op is None else op.traits.name


def _other_inputs(op: Op, value: Value) -> list[Value]:
    return [_carried(other) for other in op.inputs if other is not value]


def _carried(value: Value) -> Value:
    """The value before any views, casts and copies."""
    while (op := value.op) is not None:
        is_view = op.kind is Kind.VIEW and len(op.inputs) == 1
        if not is_view and op.kind is not Kind.REATTACH and _name(op) not in _CARRIERS:
            break
        value = op.inputs[0]
    return value
