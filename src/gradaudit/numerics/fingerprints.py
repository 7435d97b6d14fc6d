"""A few numbers for each tensor, from one pass over it, that show whether and how it has changed.

A small tensor is its own fingerprint. A larger one gets a seeded projection of each row. That is
linear, so it scales with a clipped gradient, and yet it shows a flipped sign and passes a NaN on.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Parameter

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.readings import Numbers, Reading
from gradaudit.numerics.tensors import computable, dense, held_tensors, is_freed
from gradaudit.torch_api import private
from gradaudit.torch_api.distributed import finished_inner

Flags = NDArray[np.bool_]
Form = tuple[torch.Size, torch.dtype]

_MOST_NUMBERS = 4096  # for one tensor; more rows than this share theirs
_MOST_BLOCKS = 8  # of a matrix's rows, which the host's threads share
_FORMS_REMEMBERED, _LAYOUTS_REMEMBERED = 256, 8
_MAGNITUDES = (0.5, 0.625, 0.75, 0.875)  # exact in every dtype, so that a cast keeps a fingerprint
_ORDINARY_TYPES = (Tensor, Parameter)
_ORDINARY_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64}


class Fingerprints:
    """Those of several tensors at one moment, by key. Taking them does not wait for a device.

    ``with_norms`` takes a second pass, which lets ``allowance`` hold for a gradient of low rank.
    """

    def __init__(self, tensors: Iterable[tuple[int, Tensor]], with_norms: bool = False) -> None:
        self.keys: list[int] = []
        self._forms: list[Form] = []
        self._non_finite: list[int] | None = None
        parts, measured = [], []
        for key, given in tensors:
            tensor = _ordinary(given)
            self.keys.append(key)
            self._forms.append(form := (tensor.shape, tensor.dtype))
            parts.append(_reduction_for(form, tensor.device, tensor.is_sparse)(tensor))
            if with_norms:
                measured.append(private.sparse_rows(tensor)[1] if tensor.is_sparse else tensor)
        self._lengths = list(map(Tensor.numel, parts))
        self._numbers = Reading(_joined(parts))
        self._norms = Reading(_joined(private.norms(measured), torch.stack)) if measured else None

    def __contains__(self, key: int) -> bool:
        return key in self._places

    @property
    def numbers(self) -> Numbers:
        """All of them in a row."""
        return self._numbers.numbers

    def of(self, key: int) -> Numbers:
        return self.numbers[self._places[key][1]]

    def equals(self, other: "Fingerprints") -> bool:
        return self.keys == other.keys and self.numbers.tobytes() == other.numbers.tobytes()

    @np.errstate(all="ignore")
    def is_scaled_from(self, earlier: "Fingerprints", factor: float) -> bool:
        """Return whether this factor, and a few roundings, explain how all of them have changed.

        It looks at all numbers at once, and allows no more than ``allowance`` does. So a step that
        only clips need not judge each tensor, which would cost more than all other checks.
        """
        if factor == 1 and self.equals(earlier):
            return True
        if self.keys == earlier.keys:
            old, forms = earlier.numbers, earlier._forms
        else:
            old = np.concatenate([earlier.of(key) for key in self.keys])
            forms = [earlier.form(key) for key in self.keys]
        if forms != self._forms or not len(old) or len(old) != len(self.numbers):
            return False
        expected = old * factor
        sizes = np.abs(expected)
        layout = _layout(tuple(forms), tuple(self._lengths))
        largest = np.maximum.reduceat(sizes, layout.starts).repeat(layout.lengths)
        allowed = layout.rounding * np.where(layout.is_exact, sizes, largest) + layout.smallest
        return bool((np.abs(self.numbers - expected) <= allowed).all())

    def non_finite(self) -> list[int]:
        if self._non_finite is None:
            is_finite = np.isfinite(self.numbers)
            keys = self.keys if np.count_nonzero(is_finite) < is_finite.size else ()
            self._non_finite = [key for key in keys if not is_finite[self._places[key][1]].all()]
        return self._non_finite

    def form(self, key: int) -> Form:
        return self._forms[self._places[key][0]]

    def is_exact(self, key: int) -> bool:
        """Return whether the fingerprint is the tensor itself."""
        return self.form(key)[0].numel() <= _MOST_NUMBERS

    def norm(self, key: int) -> float:
        """Return the tensor's 2-norm if that was taken, and else an estimate of it."""
        if self._norms is not None:
            return float(self._norms.numbers[self._places[key][0]])
        return self.size_of(key, self.of(key))

    def size_of(self, key: int, numbers: Numbers) -> float:
        """Estimate the 2-norm of a tensor of that form, from its fingerprint."""
        shape, size = self.form(key)[0], float(np.linalg.norm(numbers.astype(np.float64)))
        return size * math.sqrt(shape.numel() / max(len(numbers), 1))

    def allowance(self, key: int, expected: Numbers, rounding: float = 0.0) -> Numbers | float:
        """Return how far rounding may take each number from what a scaling should give.

        ``rounding`` is that of a coarser dtype on the way, if there was one.
        """
        dtype = self.form(key)[1]
        rounding, smallest = max(rounding, eps(dtype)), torch.finfo(dtype).tiny
        if self.is_exact(key):
            return thresholds.ROUNDINGS_OF_A_DIFFERENCE * rounding * np.abs(expected) + smallest
        if dtype is torch.float32 and private.host_multiplies_in_16_bits():
            rounding = max(rounding, eps(torch.bfloat16))
        size = float(np.abs(expected).max(initial=0))
        width = self.form(key)[0].numel() / len(expected)
        if is_low_precision(rounding):
            # At rank one all rows may project to almost nothing, and their rounding not.
            size *= max(self.norm(key) / (self.size_of(key, self.of(key)) or math.inf), 1.0)
        else:  # no row exceeds the norm
            size = max(size, self.norm(key) / math.sqrt(width))
        return _rounding_of_a_row(rounding, width) * size + smallest

    def as_tensor(self, key: int, numbers: Numbers | Flags, like: Tensor) -> Tensor | None:
        """Spread one entry for each number over the elements, if ``like`` has the form for that."""
        shape, entries = self.form(key)[0], torch.from_numpy(numbers)
        if like.shape != shape:
            return None
        if self.is_exact(key):
            return entries.view(shape)
        rows = entries.repeat_interleave(math.ceil(shape[0] / _MOST_NUMBERS))[: shape[0]]
        return rows.view(-1, *[1] * (len(shape) - 1)).expand(shape)

    @cached_property
    def _places(self) -> dict[int, tuple[int, slice]]:
        spans = pairwise(accumulate(self._lengths, initial=0))
        return {
            k: (n, slice(*span)) for n, (k, span) in enumerate(zip(self.keys, spans, strict=True))
        }


class _Layout(NamedTuple):
    """The fingerprints that are not empty, as they lie in a row."""

    starts: NDArray[np.intp]
    lengths: NDArray[np.intp]
    # For each number:
    is_exact: Flags
    rounding: Numbers  # as a share of itself if it is exact, or else of its tensor's largest
    smallest: Numbers


@lru_cache(maxsize=_LAYOUTS_REMEMBERED)
def _layout(forms: tuple[Form, ...], lengths: tuple[int, ...]) -> _Layout:
    is_exact, rounding, smallest = [], [], []
    for (shape, dtype), length in zip(forms, lengths, strict=True):
        is_exact.append(shape.numel() <= _MOST_NUMBERS)
        if is_exact[-1]:
            rounding.append(thresholds.ROUNDINGS_OF_A_DIFFERENCE * eps(dtype))
        else:
            rounding.append(_rounding_of_a_row(eps(dtype), shape.numel() / length))
        smallest.append(torch.finfo(dtype).tiny)
    filled = np.array([length for length in lengths if length], dtype=np.intp)
    by_number = (np.repeat(each, lengths) for each in (is_exact, rounding, smallest))
    return _Layout(filled.cumsum() - filled, filled, *by_number)


def _rounding_of_a_row(rounding: float, width: float) -> float:
    """A long sum gathers roundings, unless it is taken in a finer dtype than its result."""
    if is_low_precision(rounding):
        return thresholds.ROUNDINGS_OF_A_SUM * rounding
    return (thresholds.ROUNDINGS_OF_A_KERNEL + math.sqrt(width)) * rounding


def _ordinary(tensor: Tensor) -> Tensor:
    """Return what this process stores of a tensor, as real numbers that a product takes."""
    is_usual = type(tensor) in _ORDINARY_TYPES and tensor.dtype in _ORDINARY_DTYPES
    if is_usual and tensor.layout is torch.strided and tensor.untyped_storage().nbytes():
        return tensor  # this runs for every parameter, several times on every step
    tensor = finished_inner(tensor).detach()
    if held := held_tensors(tensor):
        return torch.cat([_ordinary(part).flatten().to(tensor.device) for part in held.values()])
    if tensor.is_meta or is_freed(tensor):
        return torch.empty(0, device="cpu")
    has_rows = tensor.is_sparse and tensor.sparse_dim() == 1 and tensor.dim() > 1
    if has_rows and tensor.dtype in _ORDINARY_DTYPES and tensor.shape.numel() > _MOST_NUMBERS:
        return tensor
    tensor = computable(dense(tensor))
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.is_floating_point() else tensor.float()


@lru_cache(maxsize=_FORMS_REMEMBERED)
def _reduction_for(form: Form, device: torch.device, is_sparse: bool) -> Callable[[Tensor], Tensor]:
    """Return the function that takes the fingerprint of such a tensor.

    Every step needs the same few, and for most tensors that is one product.
    """
    shape, dtype = form
    if shape.numel() <= _MOST_NUMBERS:
        return torch.flatten
    if len(shape) == 2 and shape[0] <= _MOST_NUMBERS and not is_sparse:
        return _projection_for(shape, dtype, device)
    return _projected_rows


def _projected_rows(tensor: Tensor) -> Tensor:
    """Return a number for each row, or for each block of rows if there are too many."""
    if tensor.is_sparse:
        rows, entries = private.sparse_rows(tensor)
        tensor = entries.new_zeros(len(tensor)).index_add_(0, rows, _projected(entries.flatten(1)))
    elif tensor.dim() > 1:
        tensor = _projected(tensor.flatten(1))
    if (length := len(tensor)) <= _MOST_NUMBERS:
        return tensor
    width = math.ceil(length / _MOST_NUMBERS)
    blocks, rest = tensor.split([length - length % width, length % width])
    parts = [
        _projected(blocks.reshape(-1, width)),
        *([_projected(rest[None])] if len(rest) else []),
    ]
    return torch.cat(parts)


def _projected(matrix: Tensor) -> Tensor:
    return _projection_for(matrix.shape, matrix.dtype, matrix.device)(matrix)


def _projection_for(
    shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Return the function that multiplies a matrix of that shape with its pattern.

    The host's BLAS does that two to three times as fast for a batch of blocks of rows. An
    accelerator might round such a batch to TF32, and 16 bits do not go through BLAS.
    """
    rows, width = shape
    pattern, blocks = _pattern(width, dtype, device), math.gcd(rows, _MOST_BLOCKS)
    if blocks == 1 or device.type != "cpu" or is_low_precision(eps(dtype)):
        return partial(torch.mv, vec=pattern)
    batch, columns = (blocks, rows // blocks, width), pattern.expand(blocks, 1, width).mT
    return lambda matrix: torch.bmm(matrix.view(batch), columns).view(rows)


@lru_cache(maxsize=_FORMS_REMEMBERED)
def _pattern(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its norm is about 1, so that a row's projection is as large as one of its elements."""
    generator = np.random.default_rng(width)
    numbers = generator.choice(_MAGNITUDES, width) * generator.choice((-1, 1), width)
    with torch.inference_mode(False):
        return torch.from_numpy(numbers / 2 ** (width.bit_length() // 2)).to(dtype).to(device)


def _joined(parts: list[Tensor], join: Callable[[list[Tensor]], Tensor] = torch.cat) -> Tensor:
    if not parts:
        return torch.empty(0, device="cpu")
    if len(set(map(attrgetter("device"), parts))) > 1:
        device = next(part.device for part in parts if not part.is_cpu)
        parts = [part.to(device, non_blocking=True) for part in parts]
    return join(parts)
