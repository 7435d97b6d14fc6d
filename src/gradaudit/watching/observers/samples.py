"""Takes some elements of each parameter around its update, to see what the step did to them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.live.tracked import Tracked, local
from gradaudit.numerics import thresholds
from gradaudit.numerics.joined_copies import moved_together
from gradaudit.numerics.reductions import sample
from gradaudit.torch_api.distributed import placements_of
from gradaudit.torch_api.optimizers import has_stock_step, stock_class
from gradaudit.watching.step_record import UpdateSample

_LAST_ELEMENTS_SAMPLED = 16


def sample_before(
    optimizer: Optimizer, parameters: Sequence[Tracked]
) -> dict[Tracked, UpdateSample]:
    """Sample the parameters that torch's own rule is about to step."""
    kind = stock_class(optimizer)
    stock = kind if kind is not None and has_stock_step(kind) else None
    by_key = {parameter.key: parameter for parameter in parameters}
    scale = getattr(optimizer, "grad_scale", None)  # a fused step divides by it
    samples: dict[Tracked, UpdateSample] = {}
    for group in optimizer.param_groups:
        settings = {key: _plain(item) for key, item in group.items() if key != "params"}
        for tensor in group["params"]:
            if tensor.grad is None or id(tensor) not in by_key or not local(tensor).numel():
                continue
            if placements_of(tensor.grad) != placements_of(tensor):
                continue  # the step itself gets the rest of this rank's gradient from the others
            parameter = by_key[id(tensor)]
            is_ordinary = parameter not in samples and not tensor.grad.is_sparse
            state = _state(optimizer, tensor) if stock else None
            weight, gradient = _elements(tensor), _elements(tensor.grad)
            rule = stock if is_ordinary else None
            samples[parameter] = UpdateSample(weight, gradient, settings, rule, state)
    return _on_host(samples, 1.0 if scale is None else float(scale))


def with_new_weights(samples: Mapping[Tracked, UpdateSample]) -> dict[Tracked, UpdateSample]:
    """Complete the samples that are still waiting for their update."""
    due = [parameter for parameter, taken in samples.items() if taken.new_weight is None]
    weights = zip(due, moved_together(_elements(each.tensor) for each in due), strict=True)
    return {**samples, **{p: replace(samples[p], new_weight=weight) for p, weight in weights}}


def _on_host(samples: dict[Tracked, UpdateSample], scale: float) -> dict[Tracked, UpdateSample]:
    """Bring all their tensors to the host in one copy, and take the scale out of the gradients."""
    parts = [
        (each.weight, each.gradient, *(each.state or {}).values()) for each in samples.values()
    ]
    moved = iter(moved_together(item for own in parts for item in own if isinstance(item, Tensor)))

    def on_host(taken: UpdateSample) -> UpdateSample:
        weight, gradient = next(moved), next(moved)
        state = taken.state and {
            key: next(moved) if isinstance(item, Tensor) else item
            for key, item in taken.state.items()
        }
        gradient = gradient if scale == 1 else gradient / scale
        return replace(taken, weight=weight, gradient=gradient, state=state)

    return {parameter: on_host(taken) for parameter, taken in samples.items()}


def _state(optimizer: Optimizer, tensor: Tensor) -> dict[str, Any]:
    state = optimizer.state.get(tensor, {})
    return {k: _elements(item) if isinstance(item, Tensor) else item for k, item in state.items()}


def _elements(tensor: Tensor) -> Tensor:
    tensor = local(tensor)
    if tensor.numel() > thresholds.SAMPLED_ELEMENTS:
        flat = tensor.flatten()  # a kernel's faults gather in its last, partial block
        tensor = torch.cat([sample(flat), flat[-_LAST_ELEMENTS_SAMPLED:]])
    return tensor.to(memory_format=torch.contiguous_format, copy=True)


def _plain(setting: Any) -> Any:
    if type(setting) is tuple:
        return tuple(map(_plain, setting))
    return setting.item() if isinstance(setting, Tensor) and setting.numel() == 1 else setting
