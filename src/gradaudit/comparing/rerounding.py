"""Runs code with other rounding, to measure how much rounding moves its results.

Two right implementations part where they add up many numbers, and where they narrow a dtype. Moving
those results by about one rounding makes everything after them round anew, as other kernels would.
"""

import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradaudit.comparing.sample import Jitter
from gradaudit.numerics.noise import eps, jitter_amplitude
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.reductions import sample
from gradaudit.numerics.tensors import flat_tensors, is_dense_block, is_plain
from gradaudit.tape.operators import PRODUCTS, SMOOTH, Traits, traits_of
from gradaudit.tape.replay.domains import has_domain, require_domain
from gradaudit.tape.replay.jitter import product_rounding
from gradaudit.torch_api import private
from gradaudit.torch_api.distributed import is_working_out_shapes, is_wrapper

# Parts of the names of operators, and of their backward.
_OTHER_PRODUCTS = ("convolution", "attention", "_mm", "addbmm", "_trilinear", "rnn", "lstm", "_fft")
_SUMS = ("sum", "mean", "var", "std", "norm", "softmax", "loss", "embedding_dense_backward")
_TYPICAL_OVER_QUARTILE = 3.0  # the root mean square of a bell curve, over its lowest quarter
_QUARTILES = 4
_USUAL_ROUNDINGS = 4

Listener = Callable[[Traits, tuple[Any, ...], dict[str, Any]], None]


class Rerounding(private.TorchDispatchMode):
    """``before_draw`` is told of each operator that may draw random numbers."""

    supports_higher_order_operators = True

    def __init__(self, jitter: Jitter, before_draw: Listener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rounding = 0.0  # of the coarsest result so far
        self.is_smooth = True  # until an operator may have taken a decision on a rounded number
        self._jitter, self._before_draw = jitter, before_draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs = traits_of(func), kwargs or {}
        if any(map(is_wrapper, types)):
            return NotImplemented  # we then see what it does with this rank's part
        if not traits.builtin or types or is_working_out_shapes():
            self.is_smooth &= traits.view or traits.communicates
            return func(*args, **kwargs)
        if traits.seeded or has_domain(traits.name):
            with private.unobserved():
                if traits.seeded:
                    self._before_draw(traits, args, kwargs)
                if has_domain(traits.name):
                    require_domain(traits, args)
        result = func(*args, **kwargs)
        self.is_smooth = self.is_smooth and _is_smooth(traits, args, result)
        if not (traits.view or traits.written) and _rounds(traits, args, result):
            # A forward also returns statistics and workspaces, which its backward must get back.
            results = flat_tensors(result)[: None if "backward" in traits.name else 1]
            with private.unobserved():
                for tensor in filter(_can_be_moved, results):
                    self._move(tensor, traits.name)
        return result

    def _move(self, tensor: Tensor, operator: str) -> None:
        """Whole numbers stay, since they may be counts or masks, and so do infinities."""
        rounding = min(eps(tensor.dtype), eps(torch.bfloat16))  # float8 only stores
        wide = Precision.SINGLE.cast(tensor)
        reach = wide.abs().mul_(self._amplitude(rounding))
        if _is_product(operator):  # its error is that of its terms, also where they cancel
            inner = max(eps(wide.dtype), product_rounding(operator, tensor))
            reach += self._amplitude(inner) * _typical_size(wide)
            rounding = max(rounding, inner)
        self.rounding = max(self.rounding, rounding)
        reach.mul_(wide.frac().sign_().abs_()).nan_to_num_(0.0, 0.0, 0.0)
        # By form and not by turn, so that a checkpoint's second forward repeats its first.
        form = zlib.crc32(f"{operator}{tuple(tensor.shape)}".encode())
        direction = draw(tensor, seed_of(self._jitter.seed, form), away_from_zero=True)
        wide.addcmul_(reach, direction, value=self._jitter.sign)
        if wide is not tensor:
            tensor.copy_(wide)

    def _amplitude(self, rounding: float) -> float:
        """The first seed stands for a usual kernel, and later ones for the least exact.

        If the first explains every difference, the verdict is that much sharper.
        """
        widest = jitter_amplitude(rounding)
        return widest if self._jitter.seed else min(widest, _USUAL_ROUNDINGS * rounding)


def _is_smooth(traits: Traits, args: Any, result: Any) -> bool:
    """A kernel that torch does not see begins with empty memory, and may decide anything."""
    if traits.uninitialised:
        return False
    if traits.view or "backward" in traits.name or not any(map(_is_rounded, flat_tensors(args))):
        return True
    return traits.name in SMOOTH and all(map(_is_rounded, flat_tensors(result)[:1]))


def _is_rounded(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _rounds(traits: Traits, args: Any, result: Any) -> bool:
    if traits.name == "_to_copy":
        return bool(args[0].is_floating_point() and result.itemsize < args[0].itemsize)
    return _is_product(traits.name) or (_is_sum(traits.name) and not traits.seeded)


@cache
def _is_product(operator: str) -> bool:
    return operator in PRODUCTS or any(part in operator for part in _OTHER_PRODUCTS)


@cache
def _is_sum(operator: str) -> bool:
    """A softmax is left as it is, since what follows may rely on its range."""
    is_bounded = operator in ("_softmax", "_safe_softmax")
    return any(part in operator for part in _SUMS) and not is_bounded


def _can_be_moved(tensor: Tensor) -> bool:
    has_numbers = tensor.is_floating_point() and tensor.numel() > 0 and not tensor.is_meta
    return has_numbers and is_plain(tensor) and is_dense_block(tensor)


def _typical_size(tensor: Tensor) -> Tensor:
    """From the lowest quarter, since much of a tensor of attention scores may be a mask."""
    sizes = sample(tensor).abs().sort().values
    return _TYPICAL_OVER_QUARTILE * sizes[len(sizes) // _QUARTILES]
