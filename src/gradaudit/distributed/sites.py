"""Reads from a tape where ranks meet, so that a later answer can be given its line."""

from collections.abc import Iterator

from gradaudit.auditing.blame.cause import Cause
from gradaudit.distributed.crossings import Site
from gradaudit.distributed.replicas import connected
from gradaudit.distributed.scalings import Scalings, only_scales
from gradaudit.tape.graph import FunctionCall, Kind, Op, Tape, Value, differentiating_call

_UNSEEN = "other ranks' losses depend on this rank's value here, and autograd does not see it"
_WRONG = "what comes back through this collective does not fit how the ranks' gradients are joined"
_MEETS = "this value goes on into each rank's own weights, so its gradient needs a sum over ranks"


def sites_of(
    tape: Tape, disputes: list[Cause], bits: dict[str, int], ratios: dict[FunctionCall, float]
) -> list[Site]:
    upstream = _upstream_weights(tape, bits)

    def site(rule: str, op: Op, label: str) -> Site:
        call = differentiating_call(op)
        if call is not None and not call.recomputes:
            return Site(rule, call.origin, label, _behind(call.ops, upstream), ratios.get(call))
        return Site(rule, op.origin, label, _behind([op], upstream))

    sites = [
        site("wrong-backward", op, _WRONG) if op.passes_grad else site("detached", op, _UNSEEN)
        for op in tape.live
        if op in tape.collectives
    ]
    for cause in disputes:
        if cause.origin is not None and tape.collectives.isdisjoint(cause.ops):
            call = differentiating_call(cause.ops[0])
            ratio = None if call is None else ratios.get(call)
            behind = _behind(cause.ops, upstream)
            # Only a hook's factor stands out: a collective that sums equal gradients has one too.
            hooks = {value.hook for op in cause.ops for value in (*op.inputs, *op.outputs)}
            scales = cause.origin in hooks and only_scales(cause)
            sites.append(Site(cause.rule, cause.origin, cause.label, behind, ratio, scales=scales))
    return sites + _meetings(tape, upstream)


def sites_of_scalings(scalings: Scalings, bits: dict[str, int]) -> Iterator[Site]:
    for cause, finding in scalings.items():
        if cause.origin is not None:
            behind = sum(bits[name] for name in finding.parameters)
            yield Site(cause.rule, cause.origin, cause.label, behind, scales=True)


def regions_of(tape: Tape) -> dict[str, int]:
    """Return a number for each weight, the same for those that no collective parts."""
    joining = [op for op in tape.live if not _is_border(op, tape)]
    links = [[v for v in (*op.inputs, *op.outputs) if v.depends_on_weights] for op in joining]
    leaders = connected({value for link in links for value in link}, links)
    numbers: dict[Value, int] = {}
    return {
        name: numbers.setdefault(leaders[weight], len(numbers))
        for name, weight in tape.weights.items()
        if weight in leaders
    }


def _is_border(op: Op, tape: Tape) -> bool:
    """Return whether it parts two regions.

    A Function that communicates in backward alone parts its first input from what follows.
    """
    call = op.function_call
    if op.kind is Kind.ENTER and call in tape.communicating and call and not call.recomputes:
        return op.outputs[0] is call.inputs[0]
    return op in tape.collectives


def _upstream_weights(tape: Tape, bits: dict[str, int]) -> dict[Value, int]:
    upstream = {tape.weights[name]: bit for name, bit in bits.items()}
    for op in tape.live:
        if op.inputs:
            upstream.update(dict.fromkeys(op.outputs, _behind([op], upstream)))
    return upstream


def _behind(ops: list[Op], upstream: dict[Value, int]) -> int:
    behind = 0
    for op in ops:
        for value in op.inputs:
            behind |= upstream.get(value, 0)
    return behind


def _meetings(tape: Tape, upstream: dict[Value, int]) -> list[Site]:
    weight_of = {value: name for name, value in tape.weights.items()}  # also its views and casts
    summed: set[Value] = set()  # a backward that communicates lies just before them
    sites = []
    for op in tape.live:
        if len(op.inputs) == 1 and op.inputs[0] in weight_of:
            weight_of.update(dict.fromkeys(op.outputs, weight_of[op.inputs[0]]))
            continue
        is_entry = op.kind is Kind.ENTER and op.outputs[0] in tape.crossed
        if is_entry or (len(op.inputs) == 1 and op.inputs[0] in summed):
            summed.update(op.outputs if is_entry or _only_passes_on(op) else ())
        weights = [weight_of[value] for value in op.inputs if value in weight_of]
        for value in op.inputs if weights else ():
            if value.op and upstream.get(value) and value not in weight_of and value not in summed:
                place = value.op.origin, _MEETS, upstream[value]
                sites.append(Site("wrong-backward", *place, meets=weights[-1]))
    return sites


def _only_passes_on(op: Op) -> bool:
    return op.kind is not Kind.COMPUTE or op.traits.name in ("clone", "_to_copy")
