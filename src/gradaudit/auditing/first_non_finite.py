"""Traces a NaN or infinite loss back to the operation that made it."""

from gradaudit.numerics.reductions import is_non_finite
from gradaudit.tape.graph import Kind, Op, Value
from gradaudit.tape.origin import Origin
from gradaudit.tape.replay.forward import contents


def first_non_finite(root: Value) -> tuple[Origin, str] | None:
    """The place, and what happens there. Only what reaches ``root`` counts."""
    value, reader, makes_nan = root, None, None
    while (op := value.op) is not None and op.kind is not Kind.WEIGHT:
        spoiled = [v for v in op.inputs if v.continuous and is_non_finite(contents(v))]
        with_nan = [v for v in spoiled if _has_nan(v)]
        if spoiled and not with_nan and _has_nan(value):
            makes_nan = op
        if not spoiled:
            # A mask of infinities is meant. The fault is then where it turns into NaN.
            return _made_by(makes_nan if makes_nan and _is_a_mask(op) else op)
        reader = op if op.kind is Kind.COMPUTE else reader
        value = (with_nan or spoiled)[0]
    if makes_nan is not None and value.name is None and makes_nan is not reader:
        return _made_by(makes_nan)
    if reader is None:
        return None
    source = value.name or "a tensor from outside, such as the batch,"
    what = "NaN" if _has_nan(value) else "infinity"
    return reader.origin, f"{source} already holds {what} when {_name(reader)} reads it"


def _made_by(op: Op) -> tuple[Origin, str]:
    what = "NaN" if any(_has_nan(v) for v in op.outputs if v.continuous) else "infinity"
    return op.origin, f"{_name(op)} gives {what} here"


def _is_a_mask(op: Op) -> bool:
    return _name(op) in ("masked_fill", "fill", "full", "full_like", "new_full", "scalar_tensor")


def _has_nan(value: Value) -> bool:
    return bool(contents(value).isnan().any())


def _name(op: Op) -> str:
    return op.traits.name
