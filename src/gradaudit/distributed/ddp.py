"""What DistributedDataParallel wrappers declare of a run's parameters."""

from dataclasses import dataclass, field
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from gradaudit.distributed.statement import group_id
from gradaudit.live.inventory import Inventory, instances_of
from gradaudit.live.variables import models_and_tensors
from gradaudit.torch_api import distributed

# torch's hooks that compress, quantise or skip the average on purpose.
_LOSSY_HOOKS = tuple(
    f"torch.distributed.algorithms.ddp_comm_hooks.{module}"
    for module in ("powerSGD_hook", "quantization_hooks", "post_localSGD_hook")
)


@dataclass
class Declared:
    groups: dict[int, int] = field(default_factory=dict)  # by the keys of parameters
    private: set[int] = field(default_factory=set)
    hook: Any = None

    @property
    def has_lossy_hook(self) -> bool:
        return getattr(self.hook, "__module__", "") in _LOSSY_HOOKS


def declared_of(inventory: Inventory, keys: set[int]) -> Declared:
    """``gc.freeze()`` hides older objects from the collector, but not from their variables."""
    known = [*inventory.models, *(item for _, item in models_and_tensors())]
    wrappers = {item for item in known if isinstance(item, DistributedDataParallel)}
    declared = Declared()
    for wrapper in wrappers.union(instances_of(DistributedDataParallel)):
        own = keys.intersection(map(id, wrapper.parameters()))
        if own:
            averaged = distributed.averaged_parameters(wrapper)
            group = group_id(distributed.members_of(wrapper.process_group))
            declared.groups.update(dict.fromkeys(own & averaged, group))
            declared.private |= own - averaged
            declared.hook = distributed.communication_hook(wrapper) or declared.hook
    return declared
