"""The models and parameters of a run, and the names that reports give them."""

import gc
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit.live.tracked import Tracked
from gradaudit.live.variables import models_and_tensors
from gradaudit.report.errors import UsageError
from gradaudit.torch_api.deepspeed import whole_shape
from gradaudit.torch_api.distributed import is_dtensor
from gradaudit.torch_api.optimizers import fires_hooks, parameters_of

T = TypeVar("T")
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_forward_module)\.")


@dataclass
class _Model:
    prefix: str
    numbered_prefix: str
    parameters: list[Tracked] = field(default_factory=list)


class Inventory:
    """Without a given model it is ``open_ended``: it takes in every model that is trained.

    It keeps none of those alive.
    """

    def __init__(self, model: object, optimizer: object) -> None:
        self.open_ended = model is None
        self.given_models = each_of(model, nn.Module, "model")
        self.given_optimizers = each_of(optimizer, Optimizer, "optimizer")
        self.sizes: dict[str, int] = {}  # of all that has ever been trainable
        # Accept entries may also use numbered names, such as optimizer0.params[0].
        self.aliases: dict[str, str] = {}
        self._tracked: weakref.WeakValueDictionary[int, Tracked] = weakref.WeakValueDictionary()
        self._models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()
        self._not_in_models: set[int] = set()  # the ids of parameters, as of the last scan
        self._gathered = WeakIdKeyDictionary()  # FSDP's stand-ins for shards, with their names
        self._given_keys = {id(p) for given in self.given_optimizers for p in parameters_of(given)}
        keys = {id(given): str(key) for key, given in model.items()} if type(model) is dict else {}
        for given in self.given_models:
            self._adopt(given, keys.get(id(given)))
        if not self.open_ended and not self._tracked:
            raise UsageError("the model has no trainable parameter to watch")

    @property
    def models(self) -> list[nn.Module]:
        return list(self._models)

    @property
    def tracked(self) -> list[Tracked]:
        return list(self._tracked.values())

    @property
    def by_name(self) -> dict[str, Tracked]:
        """The trainable parameters. Of two with one name, the one that its model holds now."""
        trainable = [p for p in self.tracked if p.tensor.requires_grad]
        return {p.name: p for p in sorted(trainable, key=lambda p: p.in_model)}

    @property
    def has_lazy_parameters(self) -> bool:
        """Whether any gets its shape in the first forward, which then cannot be recorded."""
        return any(nn.parameter.is_lazy(parameter.tensor) for parameter in self.tracked)

    def get(self, tensor: Tensor) -> Tracked | None:
        return self._tracked.get(id(tensor))

    def parameters_in(self, model: nn.Module) -> list[Tracked]:
        return self._models[model].parameters

    def name_of(self, tensor: Tensor) -> str | None:
        """Return a parameter's name. An unknown one is looked for, since FSDP swaps them in."""
        if self._gathered and (name := self.name_of_gathered(tensor)) is not None:
            return name
        is_new = isinstance(tensor, nn.Parameter) and id(tensor) not in self._not_in_models
        if is_new and self.get(tensor) is None:
            self._scan_models()
            self._not_in_models.add(id(tensor))
        found = self.get(tensor)
        return None if found is None else found.name

    def name_of_gathered(self, tensor: Tensor) -> str | None:
        name: str | None = self._gathered.get(tensor)
        return name

    def watches(self, optimizer: Optimizer, optimizer_is_known: bool) -> bool:
        tensors = parameters_of(optimizer)
        if self.open_ended or not self._given_keys.isdisjoint(map(id, tensors)):
            return True
        if not optimizer_is_known:
            self._scan_models()
        return any(self.get(tensor) is not None for tensor in tensors)

    def find_optimizers(self) -> list[Optimizer]:
        """Return all optimizers in the process that fire hooks, which wrappers do not."""
        return [o for o in instances_of(Optimizer) if fires_hooks(o) and hasattr(o, "param_groups")]

    def track(self, tensors: Sequence[Tensor], numbered: str = "") -> list[Tracked]:
        """Name these tensors, and know them for as long as the caller keeps the result.

        ``numbered`` names the optimizer that lists them, for those that have no better name.
        """
        tracked = [self._tracked.setdefault(id(tensor), Tracked(tensor)) for tensor in tensors]
        if not all(parameter.name for parameter in tracked):
            self._scan_models()
        if not all(parameter.name for parameter in tracked):
            self._name_from_variables(tracked, numbered)
        return list(dict.fromkeys(tracked))

    def refresh(self) -> None:
        self._not_in_models.clear()
        self._scan_models()

    def _scan_models(self) -> None:
        held: list[Tracked] = []
        for model, entry in list(self._models.items()):
            parameters = []
            for name, tensor in named_parameters(model).items():
                if tensor.requires_grad or id(tensor) in self._tracked:
                    parameter = self._tracked.setdefault(id(tensor), Tracked(tensor))
                    self._name(parameter, entry.prefix + name, entry.numbered_prefix + name)
                    parameters.append(parameter)
            self._remember_gathered(entry.parameters, parameters)
            entry.parameters = parameters
            held += parameters
        in_models = set(held)
        for parameter in self.tracked:
            parameter.in_model = parameter in in_models
            parameter.ever_in_model |= parameter.in_model

    def _remember_gathered(self, earlier: list[Tracked], now: list[Tracked]) -> None:
        """Name FSDP's gathered parameters, which a model holds only while their layer runs."""
        shards = {p.name: p for p in now if is_dtensor(p.tensor)}
        for parameter in earlier if shards else ():
            if shards.get(parameter.name, parameter) is not parameter:
                self._gathered[parameter.tensor] = parameter.name

    def _name(self, parameter: Tracked, name: str, alias: str) -> None:
        if not parameter.name:
            parameter.name, self.aliases[name] = name, alias
        if parameter.tensor.requires_grad and not nn.parameter.is_lazy(parameter.tensor):
            self.sizes[parameter.name] = whole_shape(parameter.tensor).numel()

    def _adopt(self, model: nn.Module, variable: str | None) -> None:
        """Name a model's parameters. If their names are taken, prefix the model's variable."""
        own = named_parameters(model)
        keys = set(map(id, own.values()))
        self._scan_models()
        others = [p for p in self.tracked if p.name and p.key not in keys]
        entry = _Model("", "")
        if any(p.in_model and p.name in own for p in others):
            if variable is None:
                variable = _variable_names(models_and_tensors()).get(id(model))
            taken = {other.prefix.removesuffix(".") for other in self._models.values()}
            entry.prefix = unique_name(variable or type(model).__name__, taken) + "."
            entry.numbered_prefix = f"{type(model).__name__}{len(self._models)}."
        for other in others:  # its model is gone, as after a fold of a cross-validation
            if not other.in_model and other.name.removeprefix(entry.prefix) in own:
                other.name = unique_name(other.name, {p.name for p in others})
        self._models[model] = entry
        self._scan_models()

    def _name_from_variables(self, tracked: list[Tracked], numbered: str) -> None:
        variables = models_and_tensors()
        names = _variable_names(variables)
        modules = [item for _, item in variables if isinstance(item, nn.Module)]
        if self.open_ended:
            self._adopt_owners(tracked, modules, names)
            nameless = (p.tensor for p in tracked if not p.name and p.key not in names)
            if any(isinstance(tensor, nn.Parameter) for tensor in nameless):
                self._adopt_owners(tracked, instances_of(nn.Module), names)
        for module in modules:
            for name, tensor in named_parameters(module).items():
                names.setdefault(id(tensor), f"{names.get(id(module), 'self')}.{name}")
        taken = {parameter.name for parameter in self.tracked}
        for index, parameter in enumerate(tracked):
            if not parameter.name:
                alias = f"{numbered}.params[{index}]" if numbered else f"tensor[{index}]"
                self._name(parameter, unique_name(names.get(parameter.key, alias), taken), alias)
                taken.add(parameter.name)

    def _adopt_owners(
        self, tracked: list[Tracked], modules: list[nn.Module], names: Mapping[int, str]
    ) -> None:
        """Take in the largest modules that hold any of these."""
        built = [module for module in modules if "_modules" in vars(module)]
        inner = {id(child) for module in built for child in module.children()}
        roots = {m: set(map(id, m.parameters())) for m in built if id(m) not in inner}
        for model in sorted(roots, key=lambda root: -len(roots[root])):
            if any(not p.name and p.key in roots[model] for p in tracked):
                self._adopt(model, names.get(id(model), type(model).__name__))


def instances_of(kind: type[T]) -> list[T]:
    # By type(), since isinstance would wake lazy proxies.
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]


def _variable_names(variables: Iterable[tuple[str, object]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for name, item in variables:
        if name != "self":
            names.setdefault(id(item), name)
    return names


def unique_name(name: str, taken: set[str]) -> str:
    candidates = (name if number == 1 else f"{name}#{number}" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    if "_modules" not in vars(model):  # its constructor has only just begun
        return {}
    return {plain_name(name): tensor for name, tensor in unwrapped(model).named_parameters()}


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside the wrappers of ``torch.compile`` and of data parallelism."""
    model = getattr(model, "_orig_mod", model)
    inner = model.module if isinstance(model, DistributedDataParallel | DataParallel) else model
    return getattr(inner, "_orig_mod", inner)


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def each_of(given: Any, kind: type[T], what: str) -> list[T]:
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
