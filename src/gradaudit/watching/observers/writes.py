"""On an audited step, remembers the lines that write to weights and to gradients."""

from collections import deque
from collections.abc import Collection, Iterable

from torch import Tensor
from torch.nn.parameter import is_lazy

from gradaudit.live.tracked import Tracked
from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import is_plain
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.distributed import inner

_ACCOUNTED_FOR = ("torch.nn.utils.clip_grad", "torch.amp.grad_scaler")


class Writes:
    """A write is known by the memory that it touches, and an assignment by its parameter."""

    def __init__(self) -> None:
        self._weight_memory: set[int] = set()
        self._to_weights: deque[tuple[int, Origin]] = deque(maxlen=thresholds.MOST_WRITES)
        self._to_others: deque[tuple[int, Origin]] = deque(maxlen=thresholds.MOST_WRITES)

    def watch(self, parameters: Iterable[Tracked]) -> None:
        self._weight_memory = {memory_key(parameter.tensor) for parameter in parameters}

    def written(self, tensors: Iterable[Tensor], origin: Origin) -> None:
        for memory in map(memory_key, tensors):
            log = self._to_weights if memory in self._weight_memory else self._to_others
            log.append((memory, origin))

    def assigned(self, parameter: Tensor, is_gradient: bool, origin: Origin) -> None:
        log = self._to_others if is_gradient else self._to_weights
        log.append((id(parameter), origin))

    def forget_gradients(self) -> None:
        self._to_others.clear()

    def forget_weights(self, parameters: Collection[Tracked]) -> None:
        if self._to_weights:
            places = {place for p in parameters for place in (p.key, memory_key(p.tensor))}
            kept = [entry for entry in self._to_weights if entry[0] not in places]
            self._to_weights = deque(kept, thresholds.MOST_WRITES)

    def line_of_weight_edit(self, parameters: Iterable[Tracked]) -> Origin | None:
        places = {place for p in parameters for place in (p.key, memory_key(p.tensor))}
        return _likeliest(self._to_weights, places)

    def line_of_gradient_edit(self, parameters: Collection[Tracked]) -> Origin | None:
        gradients = [p.tensor.grad for p in parameters if p.tensor.grad is not None]
        places = {p.key for p in parameters} | set(map(memory_key, gradients))
        return _likeliest(self._to_others, places) or line_of_accumulation_hook(parameters)


def line_of_accumulation_hook(parameters: Iterable[Tracked]) -> Origin | None:
    """Backward is not listened to, but there only a hook could have edited a gradient."""
    hooks = (h for p in parameters for h in private.accumulation_hooks(p.tensor).values())
    defined = (Origin(()).at_definition(hook) for hook in hooks)
    return next((origin for origin in defined if origin.flat), None)


def is_accounted_for(origin: Origin) -> bool:
    """Return whether a write is torch's own clipping or unscaling, which the observers follow."""
    return any(map(origin.outside, _ACCOUNTED_FOR))


def memory_key(tensor: Tensor) -> int:
    tensor = inner(tensor)
    has_storage = not is_lazy(tensor) and is_plain(tensor)
    return private.storage_id(tensor) if has_storage else id(tensor)


def _likeliest(log: Iterable[tuple[int, Origin]], places: set[int]) -> Origin | None:
    """Return the last of the lines that wrote to these places and to the fewest others."""
    touched: dict[object, set[int]] = {}
    origins: dict[object, Origin] = {}
    for place, origin in log:
        line = origin.instruction()
        touched.setdefault(line, set()).add(place)
        if place in places and not is_accounted_for(origin):
            origins[line] = origin
    if not origins:
        return None
    return origins[min(reversed(origins), key=lambda line: len(touched[line] - places))]
