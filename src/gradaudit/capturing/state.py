"""The state of models and optimizers: how it is described for a capture, and put back from one.

Tensors go by their names without wrappers, so a step of a compiled or distributed model can be put
into a plain one.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit.capturing.manifest import ModelEntry, OptimizedEntry, OptimizerEntry
from gradaudit.capturing.reading import StepFiles
from gradaudit.capturing.values import Encoder, NotCaptured
from gradaudit.live.inventory import named_parameters, plain_name, unwrapped
from gradaudit.report.errors import UsageError
from gradaudit.report.finding import some_of
from gradaudit.torch_api import distributed
from gradaudit.torch_api.optimizers import parameters_of

Place = tuple[int | None, str]  # a model's number and a name in it
_NOT_SETTINGS = ("params", "param_names")


def describe_model(
    model: nn.Module, number: int, encoder: Encoder, earlier: Mapping[str, Tensor]
) -> ModelEntry:
    """``earlier`` has the buffers that the step's forward may have moved, as they were before."""
    parameters, buffers = named_parameters(model), _named_buffers(model) | dict(earlier)
    return ModelEntry(
        type(unwrapped(model)).__name__,
        {name: encoder.encode(t, f"weights/{number}/{name}") for name, t in parameters.items()},
        {name: encoder.encode(t, f"buffers/{number}/{name}") for name, t in buffers.items()},
        [name for name, tensor in parameters.items() if tensor.requires_grad],
        {name: module.training for name, module in _named_modules(model)},
    )


def describe_optimizer(
    optimizer: Optimizer, number: int, encoder: Encoder, models: Sequence[nn.Module]
) -> OptimizerEntry:
    """Read its tables directly, since ``state_dict`` may run hooks or wait for other ranks."""
    places, entry = _places(enumerate(models)), OptimizerEntry(type(optimizer).__name__, [], [])
    for index, group in enumerate(optimizer.param_groups):
        settings = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
        entry.groups.append(encoder.encode(settings, f"optimizers/{number}/groups/{index}"))
        for parameter in group["params"]:
            model, name = places.get(id(parameter), (None, ""))
            where = f"optimizers/{number}/{name or len(entry.parameters)}"
            state = encoder.encode(optimizer.state.get(parameter, {}), where)
            weight = encoder.encode(parameter, where) if model is None else None
            entry.parameters.append(OptimizedEntry(index, state, model, name, weight))
    return entry


def restore_state(
    files: StepFiles, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]
) -> None:
    """Read and check everything first, and only then write to the user's objects."""
    matched = _match_models(files.manifest.models, models)
    writes = [
        write
        for number, model in matched.items()
        for write in _model_writes(files, files.manifest.models[number], model)
    ]
    places, waiting = _places(matched.items()), list(files.manifest.optimizers)
    for optimizer in optimizers:
        writes += _optimizer_writes(files, waiting, optimizer, places)
    with torch.no_grad():
        for write in writes:
            write()


def _match_models(entries: list[ModelEntry], models: Sequence[nn.Module]) -> dict[int, nn.Module]:
    matched: dict[int, nn.Module] = {}
    for model in models:
        names = named_parameters(model).keys()
        odd = {n: names ^ e.parameters.keys() for n, e in enumerate(entries) if n not in matched}
        if not odd:
            raise UsageError(f"the step holds {len(entries)} model(s), and more were given")
        number = min(odd, key=lambda each: len(odd[each]))
        if odd[number]:
            raise UsageError(
                f"this {type(model).__name__} is not the captured {entries[number].kind}: "
                f"only one of them has {some_of(sorted(odd[number]))}"
            )
        matched[number] = model
    return matched


def _model_writes(
    files: StepFiles, entry: ModelEntry, model: nn.Module
) -> list[Callable[[], None]]:
    parameters, buffers = named_parameters(model), _named_buffers(model)
    weights = {n: _fitting(files.on_host(entry.parameters[n]), t, n) for n, t in parameters.items()}
    stored = {n: files.on_host(value) for n, value in entry.buffers.items() if n in buffers}

    def write() -> None:
        trainable = set(entry.trainable)
        for name, parameter in parameters.items():
            _write(parameter, weights[name])
            parameter.requires_grad_(name in trainable).grad = None
        for name, value in stored.items():
            if isinstance(value, Tensor) and value.shape != buffers[name].shape:  # as a cache
                buffers[name].data = value.to(buffers[name].device)
            else:
                _write(buffers[name], value)
        for name, module in _named_modules(model):
            module.training = entry.training.get(name, module.training)

    return [write]


def _optimizer_writes(
    files: StepFiles, waiting: list[OptimizerEntry], optimizer: Optimizer, places: dict[int, Place]
) -> list[Callable[[], None]]:
    """Its groups may differ from the captured ones. Each gets the settings of its first weight."""
    tensors = parameters_of(optimizer)
    wanted = [places.get(id(tensor), (None, str(n))) for n, tensor in enumerate(tensors)]
    entry = next((each for each in waiting if _by_place(each).keys() >= set(wanted)), None)
    kind = type(getattr(optimizer, "optimizer", optimizer))  # as inside Accelerate's wrapper
    if entry is None or entry.kind not in [base.__name__ for base in kind.__mro__]:
        captured = some_of(each.kind for each in waiting) or "none"
        raise UsageError(f"the step has no {kind.__name__} with these weights; it has {captured}")
    waiting.remove(entry)
    by_place = _by_place(entry)
    own = {id(tensor): by_place[place] for tensor, place in zip(tensors, wanted, strict=True)}
    loose = [
        (tensor, _fitting(files.on_host(own[id(tensor)].weight), tensor, "a weight of no model"))
        for tensor in tensors
        if own[id(tensor)].model is None
    ]
    numbers, groups = {id(tensor): n for n, tensor in enumerate(tensors)}, []
    for group in optimizer.param_groups:
        with files.as_damage():
            firsts = [files.on_host(entry.groups[own[id(t)].group]) for t in group["params"][:1]]
        settings = {k: v for each in firsts for k, v in each.items() if type(v) is not NotCaptured}
        groups.append(group | settings | {"params": [numbers[id(t)] for t in group["params"]]})
    states = {numbers[id(t)]: _sharded_like(t, files.on_host(own[id(t)].state)) for t in tensors}

    def write() -> None:
        for tensor, weight in loose:
            _write(tensor, weight)
            tensor.grad = None
        filled = {number: state for number, state in states.items() if state}
        optimizer.load_state_dict({"state": filled, "param_groups": groups})

    return [write]


def _by_place(entry: OptimizerEntry) -> dict[Place, OptimizedEntry]:
    return {(p.model, p.name or str(n)): p for n, p in enumerate(entry.parameters)}


def _fitting(value: Any, target: Tensor, name: str) -> Any:
    """A frozen weight that could not be stored, as a quantised one, is left as it is."""
    if isinstance(value, NotCaptured) and not target.requires_grad:
        return value
    if not isinstance(value, Tensor):
        raise UsageError(f"{name} could not be captured, so the step cannot be restored")
    if value.shape != target.shape:
        raise UsageError(f"{name} was captured as {list(value.shape)}, not {list(target.shape)}")
    return value


def _write(target: Tensor, whole: Any) -> None:
    if isinstance(whole, Tensor):
        distributed.inner(target).copy_(distributed.own_part(whole, target))


def _sharded_like(parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    for key, value in state.items() if distributed.is_dtensor(parameter) else ():
        if isinstance(value, Tensor) and value.shape == parameter.shape:
            state[key] = torch.empty_like(parameter, dtype=value.dtype)
            _write(state[key], value)
    return state


def _places(models: Iterable[tuple[int, nn.Module]]) -> dict[int, Place]:
    return {
        id(tensor): (number, name)
        for number, model in models
        for name, tensor in named_parameters(model).items()
    }


def _named_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): buffer for name, buffer in unwrapped(model).named_buffers()}


def _named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(plain_name(name), module) for name, module in unwrapped(model).named_modules()]
