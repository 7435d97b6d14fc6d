"""The table of everything that gradaudit changes in torch, and the one way to apply it.

    with applied({Patch.TENSOR_BACKWARD: wrap, Patch.BEFORE_ANY_STEP: hook}):
        ...

Either all of the changes are made or none is, and all are undone however the block ends.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

from gradaudit.torch_api.late_imports import once_imported
from gradaudit.torch_api.self_check import resolve

_INHERITED = object()  # stands for an attribute that its owner did not define itself
_owner = cache(resolve)


@dataclass(frozen=True)
class Attribute:
    """Is given ``wrap(original)``, which returns the replacement."""

    owner: str | type
    name: str
    may_be_missing: bool = False

    @contextmanager
    def install(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        owner = _owner(self.owner) if isinstance(self.owner, str) else self.owner
        if not self.may_be_missing and not hasattr(owner, self.name):
            resolve(f"{self.owner}.{self.name}")  # raises, with the name
        with _replaced(owner, self.name, wrap):
            yield


@dataclass(frozen=True)
class AttributeOnceImported(Attribute):
    """Of a module that most runs never import, and that would delay each of them."""

    @contextmanager
    def install(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        with ExitStack() as stack:
            patch = Attribute(self.owner, self.name).install(wrap)
            stack.enter_context(once_imported(str(self.owner), lambda: stack.enter_context(patch)))
            yield


@dataclass(frozen=True)
class GlobalHook:
    """Is given the hook."""

    register: str
    with_kwargs: bool = False
    always_call: bool = False  # also if the forward raises

    @contextmanager
    def install(self, hook: Callable[..., Any]) -> Iterator[None]:
        options = {"with_kwargs": True} if self.with_kwargs else {}
        options |= {"always_call": True} if self.always_call else {}
        handle = _owner(self.register)(hook, **options)
        try:
            yield
        finally:
            handle.remove()
            if self.with_kwargs:  # torch forgets this entry, and then warns of global hooks
                _owner("torch.nn.modules.module._global_forward_hooks_with_kwargs").pop(
                    handle.id, None
                )


@dataclass(frozen=True)
class IgnoredWarning:
    """Is given None. Filters that the user adds in the meantime stay."""

    message: str

    @contextmanager
    def install(self, _: None) -> Iterator[None]:
        before = list(warnings.filters)
        warnings.filterwarnings("ignore", self.message)
        ours = warnings.filters[0]
        filters: Any = warnings.filters
        try:
            yield
        finally:
            if ours not in before and ours in filters:
                filters.remove(ours)


class Patch(Enum):
    # A backward has no hook that comes before it, and a new optimizer has none at all.
    TENSOR_BACKWARD = Attribute("torch.Tensor", "backward")
    AUTOGRAD_BACKWARD = Attribute("torch.autograd", "backward")
    OPTIMIZER_INIT = Attribute("torch.optim.Optimizer", "__init__")
    BEFORE_ANY_STEP = GlobalHook("torch.optim.optimizer:register_optimizer_step_pre_hook")
    AFTER_ANY_STEP = GlobalHook("torch.optim.optimizer:register_optimizer_step_post_hook")
    # Each of torch's clipping functions calls this, however it was imported.
    CLIP_GROUPING = Attribute("torch.nn.utils.clip_grad", "_group_tensors_by_device_and_dtype")
    # Each hook on a tensor or a node gets one, with the table that will hold it.
    NEW_HOOK_HANDLE = Attribute("torch.utils.hooks.RemovableHandle", "__init__")
    SCALER_SCALE = Attribute("torch.amp.GradScaler", "scale")
    SCALER_UNSCALE = Attribute("torch.amp.GradScaler", "unscale_")
    SCALER_STEP = Attribute("torch.amp.GradScaler", "step")
    SAVE_STATE = Attribute("torch.optim.Optimizer", "state_dict")
    LOAD_STATE = Attribute("torch.optim.Optimizer", "load_state_dict")
    LOAD_WEIGHTS = Attribute("torch.nn.Module", "load_state_dict")
    TRAINING_MODE = Attribute("torch.nn.Module", "train")
    AS_SUBCLASS = Attribute("torch.Tensor", "as_subclass")  # no function mode sees it
    # The wrapper of compiled code calls one of these on its first line, and the other on its last.
    SET_EVAL_FRAME = Attribute("torch._dynamo.eval_frame", "set_eval_frame")
    MAYBE_SET_EVAL_FRAME = Attribute("torch._dynamo.eval_frame", "_maybe_set_eval_frame")
    # Since torch 2.13 the wrapper calls this to choose among separate caches of graphs.
    CACHE_REGION = Attribute(
        "torch._dynamo.eval_frame", "set_eval_frame_isolate_recompiles_id", may_be_missing=True
    )
    # Custom Functions: the first until torch 2.13, the second once apply is written in C++.
    FUNCTION_APPLY = Attribute(
        "torch.autograd.function._SingleLevelFunction", "apply", may_be_missing=True
    )
    FUNCTION_LOOKUP = Attribute("torch.autograd.function.FunctionMeta", "__getattribute__")
    # torch.export.export calls this, however it was imported. A strict one fails on global hooks.
    EXPORT = AttributeOnceImported("torch.export._trace", "_export")
    # One rank runs its compiled code again, and the others are not waiting for it.
    DDP_FORWARD = Attribute("torch.nn.parallel.DistributedDataParallel", "forward")
    # init_process_group calls this, however it was imported.
    SET_DEFAULT_GROUP = Attribute("torch.distributed.distributed_c10d", "_update_default_pg")
    # NCCL's sequence number leaves out sends and receives, which all pass through these.
    GROUP_SEND = Attribute("torch.distributed:ProcessGroup", "send")
    GROUP_RECEIVE = Attribute("torch.distributed:ProcessGroup", "recv")
    # A rank that has run out of batches goes there, and shadows the others' collectives.
    JOIN_EXIT = Attribute("torch.distributed.algorithms.join:Join", "__exit__")
    BEFORE_ANY_MODULE = GlobalHook("torch.nn.modules.module.register_module_forward_pre_hook")
    AFTER_ANY_MODULE = GlobalHook(
        "torch.nn.modules.module.register_module_forward_hook", with_kwargs=True
    )
    LEAVING_ANY_MODULE = GlobalHook(
        "torch.nn.modules.module.register_module_forward_hook", always_call=True
    )
    # The hooks above would set this off, though they stay out of compiled code.
    GLOBAL_HOOK_WARNING = IgnoredWarning("Using `torch.compile.module.` when there are global")


def step_of_class(optimizer_class: type) -> Attribute:
    """A ``step`` that fires no hook: a wrapper's, or the stock one that a subclass calls."""
    return Attribute(optimizer_class, "step")


class StepPatches:
    """Patches each class that defines ``step`` once. Lightning subclasses every optimizer."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._patched: set[type] = set()

    def add(self, optimizer_class: type, wrap: Callable[..., Any]) -> None:
        owner = next(base for base in optimizer_class.__mro__ if "step" in vars(base))
        if owner not in self._patched:
            self._patched.add(owner)
            self._stack.enter_context(applied({step_of_class(owner): wrap}))


@contextmanager
def applied(changes: Mapping[Any, Any]) -> Iterator[None]:
    """Apply each ``Patch``, or result of ``step_of_class``, with what it is given."""
    with ExitStack() as stack:
        for patch, given in changes.items():
            entry = patch.value if isinstance(patch, Patch) else patch
            stack.enter_context(entry.install(given))
        yield


@dataclass
class _Layer:
    original: Any
    replacement: Any
    needed: bool = True


_layers: dict[tuple[object, str], list[_Layer]] = {}


@contextmanager
def _replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Two watches may end in any order, so a wrapper stays until those around it have gone."""
    original = vars(owner).get(name, _INHERITED)
    layer = _Layer(original, wrap(getattr(owner, name, None)))
    setattr(owner, name, layer.replacement)
    layers = _layers.setdefault((owner, name), [])
    layers.append(layer)
    try:
        yield
    finally:
        layer.needed = False
        _remove_unneeded(owner, name, layers)


def _remove_unneeded(owner: Any, name: str, layers: list[_Layer]) -> None:
    # If another library has wrapped ours, it still calls ours, which by now only passes calls on.
    while layers and not layers[-1].needed and vars(owner).get(name) is layers[-1].replacement:
        original = layers.pop().original
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
