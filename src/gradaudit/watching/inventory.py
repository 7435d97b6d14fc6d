"""The models and optimizers of a run, and the names of their parameters."""

import gc
import re
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from gradaudit.report.errors import UsageError

T = TypeVar("T")
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_forward_module)\.")


class Inventory:
    """Without a model it takes in every model and optimizer of the process."""

    def __init__(self, model: object, optimizer: object) -> None:
        self.open_ended = model is None
        self._held = _each(model, nn.Module, "model")  # those that are found are not kept alive
        self._models = [weakref.ref(held) for held in self._held]
        self._given = [_unwrapped(o) for o in _each(optimizer, Optimizer, "optimizer")]
        self._optimizers: list[weakref.ref[Optimizer]] = [weakref.ref(o) for o in self._given]
        self.parameters: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}
        self._owned: set[int] = set()  # by a model
        self._searched_for: set[int] = set()  # already searched for
        if not self.open_ended:
            self.refresh()
            if not self.parameters:
                raise UsageError("the model has no trainable parameter to watch")
            if not self._given:
                self.search_optimizers()

    @property
    def models(self) -> list[nn.Module]:
        return [model for ref in self._models if (model := ref()) is not None]

    @property
    def known_optimizers(self) -> list[Optimizer]:
        return [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer in self.known_optimizers if self.watches(optimizer)]

    def watches(self, optimizer: Optimizer) -> bool:
        if self._given:
            return optimizer in self._given
        return self.open_ended or any(id(p) in self._names for p in parameters_of(optimizer))

    def meet(self, optimizer: Optimizer) -> None:
        if _unwrapped(optimizer) is optimizer and optimizer not in self.known_optimizers:
            self._optimizers = [weakref.ref(o) for o in (*self.known_optimizers, optimizer)]

    def search_optimizers(self) -> None:
        for optimizer in instances_of(Optimizer):
            if hasattr(optimizer, "param_groups"):
                self.meet(optimizer)

    def name_of(self, tensor: Tensor) -> str | None:
        """FSDP swaps parameters in for each forward, so a new one is looked for again."""
        if isinstance(tensor, nn.Parameter) and not self._is_settled(tensor):
            self._name_parameters()
            if id(tensor) not in self._owned and self.open_ended:
                self._adopt_owner(tensor)
                self.parameters = self._name_parameters()
            self._searched_for.add(id(tensor))
        return self._names.get(id(tensor))

    def refresh(self) -> None:
        self._names, self._owned = {}, set()
        self._searched_for &= {id(p) for o in self.optimizers for p in parameters_of(o)}
        self.parameters = self._name_parameters()

    def in_a_model(self, parameter: Tensor) -> bool:
        return id(parameter) in self._owned

    def named(self, optimizer: Optimizer) -> dict[str, Tensor]:
        names = ((self._names.get(id(p)), p) for p in parameters_of(optimizer))
        return {name: p for name, p in names if name is not None}

    def _is_settled(self, tensor: Tensor) -> bool:
        return id(tensor) in self._owned or id(tensor) in self._searched_for

    def _name_parameters(self) -> dict[str, Tensor]:
        found: dict[int, tuple[str, Tensor]] = {}
        models = [(m, dict(_without_parallelism(m).named_parameters())) for m in self.models]
        models = [(m, {n: p for n, p in own.items() if p.requires_grad}) for m, own in models]
        taken: set[str] = set()
        for number, (model, own) in enumerate(models):
            clash = not taken.isdisjoint(own)  # the first keeps its names, which are in use
            taken.update(own)
            prefix = f"{type(model).__name__}{number}." if clash else ""
            for name, parameter in own.items():
                found.setdefault(id(parameter), (prefix + _WRAPPERS.sub("", name), parameter))
        self._names.update((key, name) for key, (name, _) in found.items())
        self._owned.update(found)
        for number, optimizer in enumerate(self.optimizers):
            for index, loose in enumerate(parameters_of(optimizer)):
                if id(loose) not in found and loose.requires_grad:
                    name = self._names.setdefault(id(loose), f"optimizer{number}.params[{index}]")
                    found[id(loose)] = (name, loose)
        return dict(found.values())

    def _adopt_owner(self, parameter: Tensor) -> None:
        """Take in the largest module that holds a parameter which the loss uses."""
        modules = [module for module in instances_of(nn.Module) if "_modules" in vars(module)]
        inner = {id(child) for module in modules for child in module.children()}
        roots = (module for module in modules if id(module) not in inner)
        owners = [root for root in roots if any(p is parameter for p in root.parameters())]
        if owners:
            self._models.append(weakref.ref(max(owners, key=lambda m: len([*m.parameters()]))))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def local(tensor: Tensor) -> Tensor:
    """This rank's own part of a tensor, dense and outside autograd."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    return tensor.to_dense() if tensor.is_sparse else tensor


def instances_of(kind: type[T]) -> list[T]:
    # By type(), since isinstance would wake lazy proxies.
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]


def _without_parallelism(model: nn.Module) -> nn.Module:
    model = getattr(model, "_orig_mod", model)
    return model.module if isinstance(model, DistributedDataParallel | DataParallel) else model


def _unwrapped(optimizer: Any) -> Optimizer:
    """Accelerate and Lightning hand out wrappers; hooks fire on what is inside."""
    while isinstance(
        inner := vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer")), Optimizer
    ):
        optimizer = inner
    found: Optimizer = optimizer
    return found


def _each(given: Any, kind: type[T], what: str) -> list[T]:
    if given is None or isinstance(given, kind):
        return [] if given is None else [given]
    items = given.values() if isinstance(given, dict) else given
    items = list(items) if isinstance(items, Iterable) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise UsageError(
                f"{what} must be a torch {kind.__name__} or several, not {type(item).__name__}"
            )
    return items
