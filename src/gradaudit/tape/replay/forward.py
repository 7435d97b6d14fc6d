"""Runs recorded operations again, on other values or in another precision."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import finite
from gradaudit.numerics.tensors import dense, flat_tensors, like_layout
from gradaudit.report.failures import raise_if_out_of_memory
from gradaudit.tape.graph import Kind, Op, Slot, Value
from gradaudit.tape.memory.offload import DeviceKernelsOnly
from gradaudit.tape.operators import ONLY_16_BITS, has_dropout
from gradaudit.tape.replay.domains import has_domain, require_domain
from gradaudit.tape.replay.layouts import in_recorded_layout
from gradaudit.tape.replay.special_kernels import SPECIAL_KERNELS
from gradaudit.torch_api.interrupts import call_interruptibly

# Tiny moves of millions of weights add up to a large one, on which an operation is not linear.
_LARGEST_FIRST_ORDER_MOVE = 1e-6
_ADAPTED_FLAGS = frozenset({"non_blocking", "half_to_float", "compute_log_sumexp"})


class ReplayError(Exception):
    """An operation cannot be run on these values. Running out of memory never becomes one."""


# For each operation and precision: whether its kernel there gives the recorded result.
_sound_kernels: WeakKeyDictionary[Op, dict[Precision, bool]] = WeakKeyDictionary()


def execute(op: Op, inputs: Sequence[Tensor], precision: Precision) -> list[Tensor]:
    """Run one operation in exactly this precision. The inputs are never changed."""
    if precision:
        return _execute(op, inputs, precision)
    with DeviceKernelsOnly():
        return _execute(op, inputs, precision)


def _execute(op: Op, inputs: Sequence[Tensor], precision: Precision) -> list[Tensor]:
    traits = op.traits
    if op.kind is Kind.NOT_REPLAYABLE:
        raise ReplayError(f"{traits.name} communicates or runs a subgraph")
    if traits.seeded and traits.builtin and not op.draws_again:
        return [precision.cast(value.recorded) for value in op.outputs]  # the same draw
    tensors = list(map(precision.cast, inputs) if precision else inputs)
    if traits.binding is not None and not op.kwargs:  # these take tensors and numbers alone
        return [call_interruptibly(traits.binding, *_filled(op.args, tensors))]
    if op.kind is Kind.DETACH:
        return tensors[:1]
    if not traits.builtin and not traits.derivative_trusted:
        copied: Sequence[int] = range(len(tensors))  # its schema may not admit what it writes
    elif traits.writes_undeclared:
        copied = [*op.written, *op.written_undeclared()]
    else:
        copied = op.written
    for index in copied:
        tensors[index] = tensors[index].clone()
    if op.kind is Kind.COMPUTE and not traits.pointwise:
        tensors = list(map(in_recorded_layout, tensors, op.inputs))

    args, kwargs = _filled(op.args, tensors), {}
    if op.kwargs:
        kwargs = dict(zip(op.kwargs, _filled(op.kwargs.values(), tensors), strict=True))
    if precision and not traits.view:  # a dtype among the arguments is a hidden cast
        args = [_widened(argument, op, precision) for argument in args]
        kwargs = {name: _widened(argument, op, precision) for name, argument in kwargs.items()}
    if has_domain(traits.name):
        require_domain(traits, args, check_indices=_has_new_indices(op, inputs))
    _adapt_flags(op, args, kwargs, precision)
    with op.random.revisited() if op.random else nullcontext():
        if traits.name in SPECIAL_KERNELS and not traits.out_names:
            by_name = dict(zip(traits.positions, args, strict=False)) | kwargs
            return SPECIAL_KERNELS[traits.name](op, by_name)
        if traits.builtin and traits.out_names:  # autograd refuses out=
            for name in traits.out_names:
                del kwargs[name]
            return flat_tensors(op.func.overloadpacket(*args, **kwargs))  # type: ignore[attr-defined]
        result = call_interruptibly(op.func, *args, **kwargs)
    if not op.written:
        return flat_tensors(result)
    written = [tensors[index] for index in op.written]
    return written + [t for t in flat_tensors(result) if not any(t is w for w in written)]


def _adapt_flags(op: Op, args: list[Any], kwargs: dict[str, Any], precision: Precision) -> None:
    """Change the few flags that would be wrong in a replay. All others stay as recorded."""
    positions = op.traits.positions
    if _ADAPTED_FLAGS.isdisjoint(positions):
        return
    flags = {"non_blocking": False}  # the result is read at once
    if precision:
        flags["half_to_float"] = False  # the input has been widened already
    if torch.is_grad_enabled():
        flags["compute_log_sumexp"] = True  # attention's backward reads it
    for name, flag in flags.items():
        if name in kwargs:
            kwargs[name] = flag
        elif positions.get(name, len(args)) < len(args):
            args[positions[name]] = flag


def _filled(arguments: Iterable[Any], tensors: Sequence[Tensor]) -> list[Any]:
    filled = list(arguments)
    for position, argument in enumerate(filled):
        if type(argument) is Slot:
            filled[position] = tensors[argument.index]
        elif type(argument) is list:
            filled[position] = _filled(argument, tensors)
    return filled


def _widened(argument: Any, op: Op, precision: Precision) -> Any:
    if isinstance(argument, torch.dtype):
        return precision.on(op.outputs[0].device).dtype(argument)
    return argument


def _has_new_indices(op: Op, inputs: Sequence[Tensor]) -> bool:
    pairs = zip(op.inputs, inputs, strict=True)
    return any(not value.continuous and not value.is_recorded_as(tensor) for value, tensor in pairs)


def precisions_for(op: Op, widest: Precision) -> list[Precision]:
    """What to try, best first: not every operator has a kernel for every dtype."""
    if not widest:
        return [widest]
    traits = op.traits
    if traits.name in ONLY_16_BITS:
        return [Precision.RECORDED]
    if op.draws_again and traits.builtin and _draws_depend_on_dtype(op):
        return [Precision.RECORDED]
    if traits.derivative_trusted or traits.builtin:
        return widest.and_narrower()
    return [precision for precision in widest.and_narrower() if _reproduces(op, precision)]


def _draws_depend_on_dtype(op: Op) -> bool:
    if not any(value.depends_on_weights for value in op.inputs):
        return True  # as those of randn do
    return op.inputs[0].device.type != "cpu" and has_dropout(op.args)


def _reproduces(op: Op, precision: Precision) -> bool:
    """Some kernels accept a dtype that they then misread."""
    if all(precision.dtype(value.dtype) == value.dtype for value in op.inputs):
        return True
    known = _sound_kernels.setdefault(op, {})
    if precision not in known:
        known[precision] = _gives_recorded_result(op, precision)
    return known[precision]


def _gives_recorded_result(op: Op, precision: Precision) -> bool:
    old = contents(op.outputs[0])
    try:
        new = execute(op, [contents(value) for value in op.inputs], precision)[0]
        gap, size = (t.nan_to_num(0, 0, 0).norm() for t in (new - old, old.to(new.dtype)))
    except Exception as error:
        raise_if_out_of_memory(error)
        return False
    # An erased value comes back in a wider dtype, so zero is compared with nothing.
    return bool(gap <= thresholds.USELESS_ERROR_SHARE * size or not size)


def run(op: Op, inputs: Sequence[Tensor], widest: Precision) -> list[Tensor]:
    """Run one operation as widely as its kernels allow."""
    failure: Exception | None = None
    for precision in precisions_for(op, widest):
        try:
            narrow = precision < widest
            given = narrowed(op, inputs, precision) if narrow else inputs
            return execute(op, given, precision)
        except Exception as error:
            raise_if_out_of_memory(error)
            failure = error
    raise ReplayError(str(failure)) from failure


def narrowed(op: Op, inputs: Sequence[Tensor], precision: Precision) -> list[Tensor]:
    return [t.to(precision.dtype(v.dtype)) for t, v in zip(inputs, op.inputs, strict=True)]


def contents(value: Value) -> Tensor:
    """A value's recorded contents. Those that no operation read are rebuilt from their parts."""
    if value.stored is not None:
        return value.stored.load_for_autograd()
    rebuilt: dict[Value, Tensor] = {}
    pending = [value]
    while pending:
        op = pending[-1].op
        assert op is not None
        missing = [v for v in op.inputs if v.stored is None and v not in rebuilt]
        if missing:
            pending += missing
            continue
        inputs = [rebuilt[v] if v.stored is None else v.recorded for v in op.inputs]
        rebuilt.update(zip(op.outputs, run(op, inputs, Precision.RECORDED), strict=True))
        pending.pop()
    return rebuilt[value]


Repair = Callable[[Op, list[Tensor] | None], list[Tensor] | None]


def replay(
    ops: Sequence[Op],
    moved: Mapping[Value, Tensor] | Callable[[Value], Tensor | None],
    precision: Precision,
    *,
    free_decisions: bool = False,
    repair: Repair | None = None,
    start: Collection[Op] = (),
) -> Iterator[tuple[Op, list[Tensor], list[Tensor]]]:
    """Yield each operation that the moved values reach, with its new inputs and outputs.

    Values are dropped after their last use. Integer and boolean results, which hold indices,
    masks and branches, stay as recorded unless ``free_decisions`` is set. ``repair`` may replace
    an operation's outputs; it gets None for those of one that could not run. The operations in
    ``start`` run even if nothing reaches them.
    """
    lookup = moved.get if isinstance(moved, Mapping) else moved
    last_use = {value: op for op in ops for value in op.inputs}
    values: dict[Value, Tensor] = {}
    asked: set[Value] = set()
    for op in ops:
        for value in op.inputs:
            if value not in asked:
                asked.add(value)
                if (given := lookup(value)) is not None:
                    values[value] = given
        read = op.inputs[1:] if op.traits.ignores_self else op.inputs
        reached = not values.keys().isdisjoint(read) or op in start
        if reached or (repair is not None and op.kind is Kind.EXIT):
            inputs = [values[v] if v in values else contents(v) for v in op.inputs]
            outputs = _run_or_repair(op, inputs, precision, repair)
            if outputs is not None:
                for value, tensor in zip(op.outputs, outputs, strict=False):
                    if value in last_use and (free_decisions or value.continuous):
                        values[value] = tensor
                yield op, inputs, outputs
        for value in op.inputs:
            if last_use[value] is op:
                values.pop(value, None)


def _run_or_repair(
    op: Op, inputs: list[Tensor], precision: Precision, repair: Repair | None
) -> list[Tensor] | None:
    if repair is None:
        return run(op, inputs, precision)
    try:
        return repair(op, run(op, inputs, precision))
    except ReplayError:
        return repair(op, None)


def replayed_values(
    ops: Sequence[Op],
    moved: Mapping[Value, Tensor],
    wanted: Sequence[Value],
    precision: Precision,
    *,
    free_decisions: bool = False,
) -> list[Tensor]:
    """The wanted values, after moving others."""
    found, asked = dict(moved), set(wanted)
    for op, _, outputs in replay(ops, moved, precision, free_decisions=free_decisions):
        found.update((v, t) for v, t in zip(op.outputs, outputs, strict=False) if v in asked)
    return [found[value] if value in found else contents(value) for value in wanted]


def first_order_changes(
    ops: Sequence[Op], moves: Mapping[Value, Tensor], wanted: Sequence[Value]
) -> list[Tensor]:
    """Return how the wanted values follow tiny moves of others, by differences in float64.

    Each operation starts from its own recorded inputs. A whole replay in float64 would drift from
    them, and give the slopes at another point.
    """
    last_use: dict[Value, Op | None] = {value: op for op in ops for value in op.inputs}
    last_use |= dict.fromkeys(wanted)
    changes = dict(moves)
    for op in ops:
        if changes.keys().isdisjoint(op.inputs):
            continue
        centres = [(Precision.DOUBLE.cast(contents(v)), changes.get(v)) for v in op.inputs]
        largest = max(_largest_share(d, x) for x, d in centres if d is not None)
        step = _LARGEST_FIRST_ORDER_MOVE / max(largest, _LARGEST_FIRST_ORDER_MOVE)
        if largest and Precision.DOUBLE.on(op.outputs[0].device) is not Precision.DOUBLE:
            step = thresholds.JVP_STEP / largest  # float32 would round a tiny move away
        ahead, behind = (
            run(op, [x if d is None else x + signed * d for x, d in centres], Precision.DOUBLE)
            for signed in (step, -step)
        )
        for value, first, second in zip(op.outputs, ahead, behind, strict=False):
            if value.continuous and value in last_use:
                change = finite(dense(first) - dense(second)) / (2 * step)
                changes[value] = like_layout(change, first)
        for value in op.inputs:
            if last_use[value] is op:
                changes.pop(value, None)
    return [changes[v] if v in changes else torch.zeros_like(contents(v)) for v in wanted]


def _largest_share(change: Tensor, tensor: Tensor) -> float:
    shares = finite(dense(change).abs() / (1 + dense(tensor).abs()))
    return float(shares.max()) if shares.numel() else 0.0
