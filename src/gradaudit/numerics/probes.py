"""Chooses the directions along which a black box is measured."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.black_box import BlackBox, Measurement, Outcome, Probe
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.reductions import dot, finite, rms, rows
from gradaudit.numerics.slopes import Slope
from gradaudit.report.unchecked import UncheckedError


class Result(NamedTuple):
    measurement: Measurement
    elements: Tensor | None = None  # a mask, if only these were moved


def measure(box: BlackBox, indices: list[int]) -> Result:
    """The most telling measurement of the gradients of these inputs."""
    found, one_input_of_a_kernel = [], box.kernel and len(indices) == 1
    for probe in _whole_tensor_probes(box, indices):
        found.append(box.compare(probe))
        if found[-1].outcome is Outcome.DIFFERS:
            narrowed = _narrowed(box, indices[0], probe) if one_input_of_a_kernel else None
            return narrowed or Result(found[-1])
    agreeing = [one for one in found if one.outcome is Outcome.AGREES]
    if not agreeing and not box.confined:
        box.confined = True  # a probability of exactly 1 cannot move both ways
        return measure(box, indices)
    if not agreeing:
        return Result(found[0])
    noise = min(one.noise for one in agreeing)
    if one_input_of_a_kernel and _one_element_would_drown(box, indices[0], noise):
        return next(_wrong_small_sets(box, indices[0]), Result(agreeing[0]))
    return Result(agreeing[0])


def slopes_along(box: BlackBox, index: int) -> list[Slope]:
    """Return the differences, at one usual step, along those probes that stay in the domain."""
    precision = box.sampler.widest_precision()
    assert precision is not None
    step, probes = box.usual_step(precision), _whole_tensor_probes(box, [index])
    return list(filter(None, (box.slope(probe.direction, step, precision) for probe in probes)))


def points_along_probes(
    box: BlackBox, indices: list[int], on_ladder: bool
) -> Iterator[tuple[list[Tensor], Precision]]:
    """Yield the inputs that ``measure`` tries first, or those that it tries ``on_ladder``."""
    precision = box.sampler.widest_precision()
    assert precision is not None
    steps = box.steps(precision) if on_ladder else [box.usual_step(precision)]
    for probe, step, sign in product(_whole_tensor_probes(box, indices), steps, (1, -1)):
        yield box.sampler.moved(probe.direction, sign * step, precision), precision


def _narrowed(box: BlackBox, index: int, probe: Probe) -> Result | None:
    """A few elements, if all the others are right along the probe that differed."""
    with suppress(UncheckedError):  # the fault stands; only its elements are less precise
        for result in _wrong_small_sets(box, index):
            assert result.elements is not None
            rest = [part if part is None else part * ~result.elements for part in probe.direction]
            if box.compare(replace(probe, direction=rest)).outcome is Outcome.AGREES:
                return result
    return None


def _one_element_would_drown(box: BlackBox, index: int, noise: float) -> bool:
    claimed = box.claimed[index]
    if claimed is None:
        return False
    return rms(finite(claimed) * box.scale(index)) < thresholds.CLEAR_OF_NOISE * noise


def _wrong_small_sets(box: BlackBox, index: int) -> Iterator[Result]:
    for elements in _small_sets(box, index):
        direction = _along(box, {index: _pattern(box, index, 0) * elements})
        local = box.compare(Probe(direction, coherent=True, local=True))
        if local.outcome is Outcome.DIFFERS:
            yield Result(local, elements)


def _whole_tensor_probes(box: BlackBox, indices: list[int]) -> Iterator[Probe]:
    """The direction in which the claim predicts the most, then random ones."""
    claims = {index: box.claimed[index] for index in indices}
    signs = {n: finite(claim).sgn() for n, claim in claims.items() if claim is not None}
    if any(sign.any() for sign in signs.values()):
        yield Probe(_along(box, signs), coherent=True)
    random_probes = 1 if len(indices) > 1 else 2  # all inputs together are only a first screen
    for seed in range(random_probes):
        yield Probe(_along(box, {index: _pattern(box, index, seed) for index in indices}))


def _small_sets(box: BlackBox, index: int) -> Iterator[Tensor]:
    """Masks of the few elements that are most often wrong."""
    claimed = box.claimed[index]
    if claimed is None or claimed.numel() < 2:
        return
    yield _corners(claimed)
    if (claimed == 0).any():  # as a masked store leaves them
        yield claimed == 0
    yield from _outliers(box, index, claimed)


def _corners(like: Tensor) -> Tensor:
    """The first and the last element, and those at the other ends of the first and last row."""
    mask = torch.zeros(like.shape, dtype=torch.bool, device=like.device)
    table = rows(mask)
    table[0, 0] = table[0, -1] = table[-1, 0] = table[-1, -1] = True
    return mask


def _outliers(box: BlackBox, index: int, claimed: Tensor) -> Iterator[Tensor]:
    """The element, and the row, in which output and claim part the most.

    That points at a fault only if the kernel works element by element, or row by row. Otherwise it
    is a harmless guess, which the measurement clears.
    """
    precision = box.sampler.widest_precision()
    assert precision is not None
    direction = _along(box, {index: _pattern(box, index, 0)})
    found = box.sampler.sample(direction, box.usual_step(precision), precision)
    move = found.moves[index] if found else None
    if found is None or move is None:
        return
    alike = [output for output in found.outputs if output.centre.shape == claimed.shape]
    if not alike:
        return
    gap = dot(claimed, move) - sum(dot(output.gradient, output.change) for output in alike)
    size = (
        sum(dot(output.gradient.abs(), output.size) for output in alike) + dot(claimed, move).abs()
    )
    size = size + rms(size)  # large outputs round coarsely, and would always be the outliers
    element = torch.zeros(claimed.numel(), dtype=torch.bool, device=claimed.device)
    element[finite(gap / size).abs().argmax()] = True
    yield element.view(claimed.shape)
    if math.prod(claimed.shape[:-1]) > 1:
        row = torch.zeros_like(rows(element.view(claimed.shape)))
        row[finite(rows(gap).sum(1) / rows(size).sum(1)).abs().argmax()] = True
        yield row.view(claimed.shape)


def _pattern(box: BlackBox, index: int, seed: int) -> Tensor:
    return draw(box.inputs[index], seed_of(seed, index), away_from_zero=True)


def _along(box: BlackBox, patterns: dict[int, Tensor]) -> list[Tensor | None]:
    return [patterns[n] * box.scale(n) if n in patterns else None for n in range(len(box.inputs))]
