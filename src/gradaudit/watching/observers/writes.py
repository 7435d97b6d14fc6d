"""Remembers the lines that write to weights, so that an edit can be blamed on one."""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import partial

from torch import Tensor
from torch.nn.parameter import is_lazy

from gradaudit.live.inventory import Inventory
from gradaudit.live.tracked import Tracked
from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import is_plain
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.distributed import inner

_ACCOUNTED_FOR = ("torch.nn.utils.clip_grad", "torch.amp.grad_scaler")

Log = Collection[tuple[int, Origin]]  # the memory or the parameter, and who wrote to it


class WeightWrites:
    """A write is known by the memory that it touches, and an assignment by its parameter.

    Those inside a model are seen only on recorded steps, so their lines stand for the other steps.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._memory: set[int] | None = None
        self._log: deque[tuple[int, Origin]] = deque(maxlen=thresholds.MOST_WRITES)
        self._in_models: dict[int, Origin] = {}

    @property
    def has_any(self) -> bool:
        return bool(self._log)

    def weights_may_have_moved_in_memory(self) -> None:
        self._memory = None

    def is_weight(self, tensor: Tensor) -> bool:
        if self._memory is None:
            self._memory = {memory_key(parameter.tensor) for parameter in self._inventory.tracked}
        return memory_key(tensor) in self._memory

    def written(self, tensors: Iterable[Tensor], in_a_model: bool) -> None:
        self._add([memory_key(tensor) for tensor in tensors if self.is_weight(tensor)], in_a_model)

    def assigned(self, parameter: Tensor, in_a_model: bool) -> None:
        self._memory = None
        self._add([id(parameter)], in_a_model)

    def forget(self, parameters: Collection[Tracked]) -> None:
        if self._log:
            places = _places_of(parameters)
            kept = [entry for entry in self._log if entry[0] not in places]
            self._log = deque(kept, thresholds.MOST_WRITES)

    def lines_so_far(self) -> Callable[[Iterable[Tracked]], Origin | None]:
        """Return a function that names the line which has most likely edited some parameters."""
        return partial(_line_of_edit, [*self._in_models.items(), *self._log])

    def _add(self, places: list[int], in_a_model: bool) -> None:
        if places and not is_accounted_for(origin := Origin.here()):
            if in_a_model and len(self._in_models) < thresholds.MOST_WRITES:
                self._in_models.update(dict.fromkeys(places, origin))
            self._log.extend((place, origin) for place in places)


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


def _places_of(parameters: Iterable[Tracked]) -> set[int]:
    return {place for p in parameters for place in (p.key, memory_key(p.tensor))}


def _line_of_edit(log: Log, parameters: Iterable[Tracked]) -> Origin | None:
    """Return the last of the lines that wrote to these parameters and to the fewest others."""
    places = _places_of(parameters)
    touched: dict[object, set[int]] = {}
    origins: dict[object, Origin] = {}
    for place, origin in log:
        line = origin.instruction()
        touched.setdefault(line, set()).add(place)
        if place in places:
            origins[line] = origin
    if not origins:
        return None
    return origins[min(reversed(origins), key=lambda line: len(touched[line] - places))]
