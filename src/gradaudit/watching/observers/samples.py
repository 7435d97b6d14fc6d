"""Takes some elements of each parameter around its update, to see what the step did to them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.numerics import thresholds
from gradaudit.numerics.reductions import sample
from gradaudit.torch_api.distributed import placements_of
from gradaudit.watching.step_record import Update, UpdateSample
from gradaudit.watching.tracked import Tracked, local


def sample_before(
    update: Update,
    optimizer: Optimizer,
    parameters: Sequence[Tracked],
    stock: type | None,
    with_state: bool,
) -> None:
    """``stock`` is the class whose rule is about to run, if it is one of torch's own."""
    by_key = {parameter.key: parameter for parameter in parameters}
    scale = getattr(optimizer, "grad_scale", None)  # a fused step divides by it
    listed: set[int] = set()
    for group in optimizer.param_groups:
        settings = {key: _plain(item) for key, item in group.items() if key != "params"}
        for tensor in group["params"]:
            if tensor.grad is None or id(tensor) not in by_key or not local(tensor).numel():
                continue
            if placements_of(tensor.grad) != placements_of(tensor):
                continue  # the step itself gets the rest of this rank's gradient from the others
            is_ordinary = id(tensor) not in listed and not tensor.grad.is_sparse
            listed.add(id(tensor))
            gradient = _elements(tensor.grad)
            gradient = gradient if scale is None else gradient / float(scale)
            state = _state(optimizer, tensor) if stock and with_state else None
            update.samples[by_key[id(tensor)]] = UpdateSample(
                _elements(tensor), gradient, settings, stock if is_ordinary else None, state
            )


def sample_after(update: Update) -> None:
    for parameter, taken in update.samples.items():
        if taken.new_weight is None:
            taken.new_weight = _elements(parameter.tensor)


def _state(optimizer: Optimizer, tensor: Tensor) -> dict[str, Any]:
    state = optimizer.state.get(tensor, {})
    return {k: _elements(item) if isinstance(item, Tensor) else item for k, item in state.items()}


def _elements(tensor: Tensor) -> Tensor:
    tensor = local(tensor)
    if tensor.numel() > thresholds.SAMPLED_ELEMENTS:
        flat = tensor.flatten()  # a kernel's faults gather in its last, partial block
        tensor = torch.cat([sample(flat), flat[-thresholds.LAST_ELEMENTS_SAMPLED :]])
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _plain(setting: Any) -> Any:
    if type(setting) is tuple:
        return tuple(map(_plain, setting))
    return setting.item() if isinstance(setting, Tensor) and setting.numel() == 1 else setting
