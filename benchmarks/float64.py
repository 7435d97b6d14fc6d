"""Runs code in float64 throughout, for checks that take differences."""

import torch
from torch.overrides import TorchFunctionMode

_NARROW = (torch.float32, torch.bfloat16, torch.float16)
_CASTS = (torch.Tensor.float, torch.Tensor.bfloat16, torch.Tensor.half)


class AllInFloat64(TorchFunctionMode):
    """``model.double()`` leaves the casts inside a model, whose rounding drowns a difference."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def wide(item):
            return torch.float64 if isinstance(item, torch.dtype) and item in _NARROW else item

        func = torch.Tensor.double if func in _CASTS else func
        return func(*map(wide, args), **{k: wide(v) for k, v in (kwargs or {}).items()})
