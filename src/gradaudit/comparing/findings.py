"""Puts the differences in the loss and the gradient of one step into one finding."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from gradaudit.comparing.chance import have_same_examples, unequal_draws
from gradaudit.comparing.gaps import Gap, Totals, offset_of, share, side_by_side
from gradaudit.comparing.layers import Layers, Parting, Stage
from gradaudit.comparing.measurement import FROM_THE_FORWARD, Measurement
from gradaudit.comparing.sample import Key, Place, Quantity, Step
from gradaudit.numerics.affected_weights import whole_shapes
from gradaudit.numerics.reductions import finite
from gradaudit.numerics.regions import heat_map
from gradaudit.report.finding import Finding, Severity, percent

RULE = "reference-mismatch"
_MOST_NAMED = 3
_NEAR_A_COUNT = 0.005
_MOSTLY_A_FACTOR = 0.1  # the share of a difference that such a factor may leave


class Cause(NamedTuple):
    finding: Finding
    place: Place | None
    is_certain: bool = False  # no random draws could have given this


def cause_in_gradient(measurement: Measurement, layers: Layers, step: Step) -> Cause:
    """Return the one cause of all that differs before the update."""
    differing = {
        quantity: [key for key, gap in measurement.of(quantity, step).items() if gap.differs]
        for quantity in FROM_THE_FORWARD
    }
    if keys := differing[Quantity.GRADIENT]:
        finding = finding_for(measurement, keys)
        factor = common_factor(measurement, Quantity.GRADIENT, step)
    else:
        (key, *_) = differing[Quantity.NORM] or differing[Quantity.LOSS]
        finding, factor = _finding_for_a_number(measurement, key), None
    if losses := _both_numbers(measurement, Key(Quantity.LOSS, step)):
        agreement = losses if differing[Quantity.LOSS] else "the loss agrees"
        finding.evidence = "; ".join(filter(None, [agreement, finding.evidence]))
    place = measurement.plain[1].place_of(Quantity.LOSS, step, finding.parameters)
    if _ranks_share_their_batch(measurement, step):
        finding.message += ": all ranks read the same examples"
        finding.advice = "give each rank its own part of the data, as DistributedSampler does"
        return Cause(finding, place, is_certain=True)
    if any(_ranks_disagree(measurement, key) for key in keys):
        finding.message += ": the ranks do not hold the same gradient"
        finding.advice = "look for a missing all-reduce, or a forward that bypasses DDP"
        return Cause(finding, place, is_certain=True)
    if factor is not None:
        finding.message = f"the gradient is {factor.text} times the reference's"
        finding.advice = "look at what the loss is divided by: micro-batches, ranks or tokens"
    is_certain = factor is not None and factor.is_a_count
    is_scaled_loss = factor is not None and factor.is_exact and differing[Quantity.LOSS]
    parting = None if is_scaled_loss else _first_module(measurement, layers, differing)
    if parting and not (parting.stage is Stage.INPUT and _is_reordered(measurement, parting, step)):
        _blame_module(finding, parting)
        return Cause(finding, parting.call.place, is_certain)
    finding.advice = finding.advice or _what_else_is_known(measurement, layers, step)
    return Cause(finding, place, is_certain)


def chance_behind(measurement: Measurement, step: Step) -> str | None:
    """Return an unchecked item, if unequal random draws may be all that differs."""
    theirs, ours = measurement.jittered
    why = unequal_draws(measurement.plain, (theirs[0], ours[0]), step)
    return why and (
        f"the differences: {why}, so they may be chance; turn dropout off, and give both sides "
        "the same seed and the same examples"
    )


def finding_for(measurement: Measurement, keys: list[Key]) -> Finding:
    """Describe tensors of one quantity and step that differ. Those that differ most come first."""
    gaps, (quantity, step, *_) = measurement.gaps.by_key, keys[0]
    worst: dict[str, Key] = {}
    for key in sorted(keys, key=lambda key: -gaps[key].relative_error):
        worst.setdefault(key.name, key)
    theirs, ours = (sample.tensors for sample in measurement.plain)
    affected = whole_shapes({name: theirs[key].shape for name, key in worst.items()})
    for name, key in list(worst.items())[:_MOST_NAMED]:
        affected.heat[name] = heat_map(_magnitudes(ours[key], theirs[key]))
    totals = measurement.totals(quantity, step)
    summary = f"the {quantity} of {{weights}} is not the reference's"
    finding = affected.finding(RULE, Severity.ERROR, summary)
    finding.step, finding.label = step, f"the {quantity} differs"
    if math.isinf(totals.error):
        finding.message += ": only one of them is finite"
        return finding
    finding.error, finding.noise = totals.error, totals.noise
    if totals.size:
        finding.relative_error = totals.error / totals.size
        finding.message += f" (off by {percent(finding.relative_error)})"
    named = list(worst.items())[:_MOST_NAMED]
    most = ", ".join(f"{name} ({_error_of(gaps[key])})" for name, key in named)
    finding.evidence = f"it differs most in {most}"
    if (first := gaps[named[0][1]]).size:
        finding.evidence += f", where rounding explains {percent(max(first.limit) / first.size)}"
    return finding


class Factor(NamedTuple):
    text: str
    is_exact: bool  # rounding explains all that it leaves
    is_a_count: bool = False  # or one over a count. Other batches can give a parallel gradient too


def common_factor(measurement: Measurement, quantity: Quantity, step: Step) -> Factor | None:
    """Return the one number by which all of the candidate's tensors are off, if there is one."""
    gaps = measurement.of(quantity, step)
    totals, (theirs, ours) = Totals.of(gaps.values()), measurement.plain
    scale = totals.factor
    is_scaled = abs(scale - 1) * totals.size > totals.error / 2
    if not (is_scaled and math.isfinite(totals.error) and scale):
        return None
    pairs = (side_by_side(ours.tensors[key], theirs.tensors[key]) for key in gaps)
    left = math.hypot(*(offset_of(found, scale * expected)[0].whole for found, expected in pairs))
    limit = totals.limit * max(abs(scale), 1)
    if left <= limit < totals.error:
        times = max(abs(scale), 1 / abs(scale))
        is_whole = round(times) > 1 and abs(times / round(times) - 1) <= _NEAR_A_COUNT
        return Factor(_as_factor(scale), is_exact=True, is_a_count=is_whole)
    is_mostly = left <= _MOSTLY_A_FACTOR * min(totals.error, abs(scale) * totals.size)
    return Factor(f"about {_as_factor(scale)}", is_exact=False) if is_mostly else None


def _as_factor(scale: float) -> str:
    """With enough digits to tell it from 1."""
    digits = 3 + max(-math.ceil(math.log10(abs(scale - 1))), 0)
    return f"{scale:.{digits}g}"


def _first_module(
    measurement: Measurement, layers: Layers, differing: Mapping[Quantity, list[Key]]
) -> Parting | None:
    """If the losses differ, a backward that differs too is only a consequence."""
    is_compiled = any(sample.has_compiled_code for sample in measurement.plain)
    # Modules are seen eagerly, so they cannot answer for the gradient that compiled code gave.
    weights = [] if is_compiled else [key.name for key in differing[Quantity.GRADIENT]]
    parting = layers.first_in_forward()
    return parting or (None if differing[Quantity.LOSS] else layers.first_in_backward(weights))


def _blame_module(finding: Finding, parting: Parting) -> None:
    name, gap = parting.call.name, parting.gap
    error = "" if gap is None else f" ({_error_of(gap, 'off by ')})"
    finding.evidence = "; ".join(filter(None, [finding.message, finding.evidence]))
    finding.advice = ""
    if parting.stage is Stage.INPUT:
        finding.message = f"the input of {name} is not the reference's{error}"
        finding.label = "no module before this call differs"
        finding.advice = "look at the batch, and at the code between the modules"
    elif parting.stage is Stage.FORWARD:
        finding.message = f"the output of {name} is not the reference's{error}"
        finding.label = "its input agrees, and its output does not"
    else:
        finding.message = f"the backward of {name} is not the reference's{error}"
        finding.label = "the gradient that it gets agrees, and what it makes of that does not"
    if parting.other_arguments:
        finding.advice = f"these arguments of it differ too: {', '.join(parting.other_arguments)}"


def _finding_for_a_number(measurement: Measurement, key: Key) -> Finding:
    """Describe a loss, or a norm before clipping, that differs though the gradient agrees."""
    theirs, ours = (float(sample.tensors[key]) for sample in measurement.plain)
    gap = measurement.gaps.by_key[key]
    message = f"the loss is not the reference's ({_error_of(gap, 'off by ')})"
    finding = Finding(RULE, Severity.ERROR, message, step=key.step, label="the loss differs")
    finding.evidence = "the gradient agrees"
    if key.quantity is Quantity.NORM and math.isfinite(gap.relative_error):
        times = _as_factor(ours / theirs)
        finding.message = f"before clipping, the gradient is {times} times the reference's"
        finding.evidence, finding.label = "clipping hides that on this step", "the gradient differs"
        finding.advice = "look at what the loss is divided by: micro-batches, ranks or tokens"
    if math.isfinite(gap.relative_error):
        finding.error, finding.noise = gap.offset.whole, gap.joint_noise.whole
        finding.relative_error = gap.relative_error
    return finding


def _both_numbers(measurement: Measurement, key: Key) -> str:
    if key not in measurement.gaps.by_key:
        return ""
    theirs, ours = (float(sample.tensors[key]) for sample in measurement.plain)
    return f"the loss is {ours:.6g}, and the reference's {theirs:.6g}"


def _ranks_share_their_batch(measurement: Measurement, step: Step) -> bool:
    """Ranks may share a batch on purpose, if it is the reference's whole batch."""
    theirs, ours = (sample.examples.get(step, []) for sample in measurement.plain)
    are_alike = len(ours) > 1 and len(set(ours)) == 1 and bool(ours[0])
    return are_alike and len(frozenset().union(*theirs)) > len(ours[0])


def _ranks_disagree(measurement: Measurement, key: Key) -> bool:
    """Return whether the candidate's copies of a tensor differ, and the reference's do not."""
    if not key.replica:
        return False
    theirs, ours = (
        offset_of(sample.tensors[key], sample.tensors[key._replace(replica=0)])[0].whole
        for sample in measurement.plain
    )
    return not theirs and ours > max(measurement.gaps.by_key[key].limit)


def _is_reordered(measurement: Measurement, parting: Parting, step: Step) -> bool:
    """Return whether a batch differs only in the order of its rows, which is no cause."""
    is_batch = not any(excerpt.requires_grad for excerpt in list(parting.call.tensors.values())[:1])
    return is_batch and have_same_examples(*measurement.plain, step)


def _what_else_is_known(measurement: Measurement, layers: Layers, step: Step) -> str:
    outputs = layers.outputs()
    if outputs and not any(gap.differs for _, gap in outputs):
        if any(sample.has_compiled_code for sample in measurement.plain):
            return "run eagerly, no module differs: look at the loss, and at the compiled code"
        return "no module that both sides call alike differs: look at the loss and its labels"
    if not all(sample.calls.get(step) for sample in measurement.plain):
        return ""
    if have_same_examples(*measurement.plain, step):
        return (
            "both read the same examples in other batches: look at how much each counts in the "
            "loss, and at layers that mix examples, as a batch norm does"
        )
    return "the sides lay out their batches differently, or read other examples"


def _error_of(gap: Gap, prefix: str = "") -> str:
    if math.isinf(gap.offset.whole):
        return "not finite on one side"
    return prefix + percent(share(gap.offset.whole, gap.size)) if gap.size else "0 in the reference"


def _magnitudes(ours: Tensor, theirs: Tensor) -> Tensor:
    found, expected = side_by_side(ours, theirs)
    return finite(found - expected).abs().view(*theirs.shape, -1).amax(-1)
