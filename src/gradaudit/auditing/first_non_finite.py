"""Traces a NaN or infinite loss back to the operation that made it."""

import torch
from torch import Tensor

from gradaudit.numerics.reductions import is_non_finite
from gradaudit.tape.graph import Kind, Op, Tape, Value
from gradaudit.tape.origin import Origin
from gradaudit.tape.replay.forward import contents

_RESHAPES = {"view", "_unsafe_view", "clone", "_to_copy"}


def first_non_finite(root: Value, tape: Tape) -> tuple[Origin, str] | None:
    """The place, and what happens there. Only what reaches ``root`` counts."""
    value, reader, makes_nan = root, None, None
    examples = _size_of_batch(tape)
    while (op := value.op) is not None and op.kind is not Kind.WEIGHT:
        spoiled = [v for v in op.inputs if v.continuous and is_non_finite(contents(v))]
        with_nan = [v for v in spoiled if _has_nan(v)]
        if spoiled and not with_nan and _has_nan(value):
            makes_nan = op
        if not spoiled:
            # A mask of infinities is meant. The fault is then where it turns into NaN.
            return _made_by(makes_nan if makes_nan and _is_a_mask(op) else op, examples)
        reader = op if op.kind is Kind.COMPUTE else reader
        value = (with_nan or spoiled)[0]
    if makes_nan is not None and value.name is None and makes_nan is not reader:
        return _made_by(makes_nan, examples)
    if reader is None:
        return None
    source = value.name or "a tensor from outside, such as the batch,"
    what = "NaN" if _has_nan(value) else "infinity"
    where = "" if value.name else _first_example(contents(value), examples)
    return reader.origin, f"{source} already holds {what} when {_name(reader)} reads it{where}"


def first_example(tensor: Tensor, tape: Tape) -> str:
    """Return words that name the first example of the batch in which it is not finite, if any."""
    return _first_example(tensor, _size_of_batch(tape))


def _first_example(tensor: Tensor, examples: int) -> str:
    """The batch is the first dimension, or the second, or is flattened into the first."""
    if examples < 2 or not tensor.dim() or tensor.layout is not torch.strided:
        return ""
    bad = tensor.isnan() if tensor.isnan().any() else tensor.isinf()
    if len(bad) != examples and bad.shape[1:2] == (examples,) and bad.dim() > 2:
        bad = bad.transpose(0, 1)
    if len(bad) % examples or not bad.any():
        return ""
    return f", first in example {int(bad.reshape(examples, -1).any(1).int().argmax())} of the batch"


def _size_of_batch(tape: Tape) -> int:
    """Return the length of the first data that meets a weight, before any layer flattened it."""
    for op in tape.ops:
        data = [value for value in op.inputs if value.shape and not value.depends_on_weights]
        if data and op.kind is Kind.COMPUTE and any(v.depends_on_weights for v in op.inputs):
            value = data[0]
            while (source := value.op) and source.traits.name in _RESHAPES:
                if len(source.inputs[0].shape) < len(value.shape):
                    break
                value = source.inputs[0]
            return value.shape[0]
    return 0


def _made_by(op: Op, examples: int) -> tuple[Origin, str]:
    spoiled = [value for value in op.outputs if value.continuous and is_non_finite(contents(value))]
    what = "NaN" if any(map(_has_nan, spoiled)) else "infinity"
    where = _first_example(contents(spoiled[0]), examples) if spoiled else ""
    return op.origin, f"{_name(op)} gives {what} here{where}"


def _is_a_mask(op: Op) -> bool:
    return _name(op) in ("masked_fill", "fill", "full", "full_like", "new_full", "scalar_tensor")


def _has_nan(value: Value) -> bool:
    return bool(contents(value).isnan().any())


def _name(op: Op) -> str:
    return op.traits.name
