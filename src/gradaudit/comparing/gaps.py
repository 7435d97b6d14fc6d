"""How far the candidate's tensors are from the reference's, and how far rounding may take them."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from gradaudit.auditing.compiled.rounding import MARGIN
from gradaudit.numerics.noise import eps, is_low_precision, jitter_amplitude
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import finite, is_non_finite, norm

K = TypeVar("K", bound=Hashable)

_MOST_DIRECTIONS = 256  # over which noise is taken to spread: that of a gradient has a low rank
_SAFE_NORMS = 1e-15, 1e15  # between these, no square that counts leaves the range of float32


class Offset(NamedTuple):
    """A difference, split into its part along the expected tensor and the rest.

    A wrong scale lies all along that tensor, where scattered rounding errors nearly cancel.
    """

    along: float = 0.0
    across: float = 0.0

    @property
    def whole(self) -> float:
        return math.hypot(*self)

    def or_more(self, other: "Offset") -> "Offset":
        return Offset(max(abs(self.along), abs(other.along)), max(self.across, other.across))


@dataclass
class Gap:
    size: float  # the norm of the reference's tensor
    offset: Offset  # of the candidate's from it; infinite if only one has a NaN somewhere
    elements: int
    is_finite: bool  # the reference's tensor
    floor: Offset = field(default_factory=Offset)  # the rounding that needs no measuring
    noise: list[Offset] = field(default_factory=lambda: [Offset(), Offset()])  # of each side

    @property
    def joint_noise(self) -> Offset:
        return Offset(*map(math.hypot, *self.noise))

    @property
    def limit(self) -> Offset:
        noise = self.joint_noise
        # A few samples may all miss one direction, so it gets its part of the whole noise.
        along = max(noise.along, noise.whole / math.sqrt(min(self.elements or 1, _MOST_DIRECTIONS)))
        return self.floor.or_more(Offset(MARGIN * along, MARGIN * noise.whole))

    @property
    def differs(self) -> bool:
        limit = self.limit
        return abs(self.offset.along) > limit.along or self.offset.across > limit.across

    @property
    def relative_error(self) -> float:
        return share(self.offset.whole, self.size)

    def allow(self, along: float, across: float) -> None:
        self.floor = self.floor.or_more(Offset(along, across))

    def allow_for(self, rounding: float) -> None:
        """Allow what no jitter shows: one rounding in every element, as of a constant factor."""
        if is_low_precision(rounding):  # a single number has no others to average with
            least = rounding * (2 if self.elements == 1 else 1) * self.size
        else:
            least = MARGIN * jitter_amplitude(rounding) * self.size
        self.allow(least, least)


class Gaps(Generic[K]):
    """The gap of each tensor. Only two are loaded at a time."""

    def __init__(
        self, reference: Mapping[K, Tensor], candidate: Mapping[K, Tensor], keys: Iterable[K]
    ) -> None:
        self.by_key = {key: _gap(reference[key], candidate[key]) for key in keys}
        self.advisory: set[K] = set()  # measured as all are, but no reason to measure or to accuse

    def differing(self) -> list[K]:
        return [key for key, gap in self.by_key.items() if gap.differs and key not in self.advisory]

    def add_noise(self, side: int, plain: Mapping[K, Tensor], jittered: Mapping[K, Tensor]) -> None:
        """Take in how far other rounding has moved one side's results."""
        for key, gap in self.by_key.items():
            if key in plain and key in jittered:
                expected, found = plain[key], jittered[key]
                if expected.shape == found.shape:
                    gap.noise[side] = gap.noise[side].or_more(offset_of(found, expected)[0])


class Totals(NamedTuple):
    """Norms over several tensors, as if they were one."""

    size: float
    error: float
    noise: float
    limit: float
    factor: float  # by which the reference's tensors come nearest to the candidate's

    @staticmethod
    def of(gaps: Collection[Gap]) -> "Totals":
        size = math.hypot(*(gap.size for gap in gaps))
        return Totals(
            size,
            math.hypot(*(gap.offset.whole for gap in gaps)),
            math.hypot(*(gap.joint_noise.whole for gap in gaps)),
            math.hypot(*(max(gap.limit) for gap in gaps)),
            1 + (sum(gap.offset.along * gap.size for gap in gaps) / size**2 if size else 0.0),
        )


def share(part: float, whole: float) -> float:
    return part / whole if whole else (math.inf if part else 0.0)


def side_by_side(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return both flat, on one device, and as real numbers of one dtype of at least 32 bits."""
    if first.device != second.device:
        first, second = first.cpu(), second.cpu()
    first, second = _real(first), _real(second)
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def are_same_weights(first: Tensor, second: Tensor) -> bool:
    """Return whether they are equal, or casts of the same numbers to two dtypes."""
    if first.shape != second.shape:
        return False
    formats = [torch.finfo(t.dtype) for t in (first, second) if first.dtype != second.dtype]
    rounding = max((each.eps for each in formats), default=0.0)
    smallest = max((each.tiny * each.eps for each in formats), default=0.0)
    return torch.allclose(*side_by_side(first, second), rounding, smallest, equal_nan=True)


def offset_of(found: Tensor, expected: Tensor) -> tuple[Offset, float]:
    """Return the offset over the elements that are finite in both, and the expected norm."""
    found, expected = side_by_side(found, expected)
    difference = found - expected
    whole, size = (float(torch.linalg.vector_norm(each)) for each in (difference, expected))
    if not all(_SAFE_NORMS[0] < each < _SAFE_NORMS[1] for each in (whole, size)):
        difference, expected = finite(difference), finite(expected)
        whole, size = (norm(each) if each.any() else 0.0 for each in (difference, expected))
    if not (whole and size):
        return Offset(0.0, whole), size
    cosine = float(torch.dot(difference.div_(whole), expected / size).clamp(-1, 1))
    return Offset(cosine * whole, math.sqrt(1 - cosine**2) * whole), size


def _gap(expected: Tensor, found: Tensor) -> Gap:
    continuous = [t.dtype for t in (expected, found) if t.is_floating_point() or t.is_complex()]
    found, expected = side_by_side(found, expected)
    offset, size = offset_of(found, expected)
    is_finite = not is_non_finite(expected)
    has_nan = not is_finite or is_non_finite(found)
    if has_nan and not torch.equal(found.isfinite(), expected.isfinite()):
        offset = Offset(0.0, math.inf)
    gap = Gap(size, offset, expected.numel(), is_finite)
    if continuous:
        gap.allow_for(max(map(eps, continuous)))
    return gap


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return Precision.SINGLE.cast(tensor if tensor.is_floating_point() else tensor.float()).flatten()
