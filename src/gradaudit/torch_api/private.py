"""The private parts of torch that gradaudit reads, behind names of our own."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import Node
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map"]

_C: Any = torch._C
OpOverload: Any = torch._ops.OpOverload
HigherOrderOperator: Any = torch._ops.HigherOrderOperator
LeafNode: Any = _C._functions.AccumulateGrad
set_grad_enabled: Callable[..., Any] = _C._set_grad_enabled
no_function_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
function_modes_only: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
next_sequence: Callable[[], int] = _C._autograd._get_sequence_nr
# Whether ``vmap``, ``grad`` or the like runs. Its tensors are wrappers.
in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
_OPERATORS = (OpOverload, torch._ops.OpOverloadPacket)
_MARKS = ("_dynamo_", "_has_dynamo_", "_specialize_on")
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def in_autograd_grad() -> bool:
    """Whether the innermost backward computes only chosen gradients, as ``autograd.grad`` does."""
    return not torch.autograd._is_checkpoint_valid()


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


class unobserved:
    """Our own tensor work: seen by no mode, no autocast and no autograd.

    A watch enters this several times on every step, and a generator would take twice as long.
    """

    def __enter__(self) -> None:
        self._dispatch = _disable_current_modes() if _C._len_torch_dispatch_stack() else None
        self._functions, self._autocast = no_function_modes(), _C._DisableAutocast()
        self._functions.__enter__()
        if self._dispatch is not None:
            self._dispatch.__enter__()
        self._autocast.__enter__()
        self._had_gradients = torch.is_grad_enabled()
        set_grad_enabled(False)

    def __exit__(self, *exception: Any) -> None:
        set_grad_enabled(self._had_gradients)
        self._autocast.__exit__(None, None, None)
        if self._dispatch is not None:
            self._dispatch.__exit__(None, None, None)
        self._functions.__exit__(None, None, None)


def no_dispatch_modes() -> AbstractContextManager[object]:
    # Turning modes off is slow, and during a backward there are seldom any.
    return _disable_current_modes() if _C._len_torch_dispatch_stack() else nullcontext()


@contextmanager
def with_gradients() -> Iterator[None]:
    """Gradients on, even if the audit began under ``no_grad`` or ``inference_mode``."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def leaves_with_paths(tree: object) -> list[tuple[str, object]]:
    """The leaves of nested tuples, lists and dictionaries, each with a path such as ``[0]``."""
    return [(keystr(path), leaf) for path, leaf in tree_flatten_with_path(tree)[0]]


def autocast_devices() -> list[str]:
    """Return the types of device for which autocast is on."""
    return list(filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES))


def default_device() -> torch.device | None:
    """Return the default device, if one is set. torch's own function would run an operator."""
    for place in reversed(range(_C._len_torch_function_stack())):
        if isinstance(mode := _C._get_function_stack_at(place), DeviceContext):
            return mode.device
    return None


def _lowest_free_place(modes: list[Any]) -> int:
    """``set_default_device`` insists on the lowest, but ``with torch.device`` takes the top off."""
    own = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return int(bool(modes) and modes[0] is own)


@contextmanager
def analysing() -> Iterator[None]:
    """Plain arithmetic, whatever the caller has turned on. The user's code may run within it."""
    with ExitStack() as stack:
        for kind in autocast_devices():
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        yield


@contextmanager
def beneath_other_modes(dispatch_mode: Any, function_mode: Any) -> Iterator[None]:
    """Turn two modes on, at the bottom of their stacks.

    A watch starts and stops between the user's own ``with`` blocks, so it cannot rely on nesting.
    """
    stacks = [
        (dispatch_mode, _C._len_torch_dispatch_stack, _pop_mode, _push_mode),
        (
            function_mode,
            _C._len_torch_function_stack,
            _C._pop_torch_function_stack,
            _C._push_on_torch_function_stack,
        ),
    ]
    stacks = [stack for stack in stacks if stack[0] is not None]

    def rebuild(present: bool) -> None:
        for mode, length, pop, push in stacks:
            popped = [pop() for _ in range(length())]
            others = [other for other in reversed(popped) if other is not mode]
            if present:
                others.insert(_lowest_free_place(others), mode)
            for each in others:
                push(each)

    rebuild(present=True)
    try:
        yield
    finally:
        rebuild(present=False)


def remove_function_mode(mode: Any) -> int | None:
    """Take a mode out from among the others, and return its place if it was there."""
    place, modes = None, _pop_function_modes()
    for position, other in enumerate(modes):
        if other is mode:
            place = position
        else:
            _C._push_on_torch_function_stack(other)
    return place


def add_lowest_function_mode(mode: Any) -> None:
    """Turn a mode on beneath all others, whose ``with`` blocks each take the top one off."""
    modes = [mode]
    if _C._len_torch_function_stack():
        modes = [other for other in _pop_function_modes() if other is not mode]
        modes.insert(_lowest_free_place(modes), mode)
    for each in modes:
        _C._push_on_torch_function_stack(each)


def has_function_mode(mode: Any) -> bool:
    """Return whether it is on in this thread. While it handles a call, it is not."""
    return mode in map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))


def insert_function_mode(mode: Any, place: int) -> None:
    modes = _pop_function_modes()
    modes.insert(place, mode)
    for each in modes:
        _C._push_on_torch_function_stack(each)


def _pop_function_modes() -> list[Any]:
    modes: list[Any] = []
    while _C._len_torch_function_stack():
        modes.insert(0, _C._pop_torch_function_stack())
    return modes


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def node_sequence(node: Node) -> int:
    return int(node._sequence_nr())


def output_size(node: Node) -> int:
    """How many elements the operation that made this node gave, in its first result."""
    outputs: list[Any] = node._input_metadata
    return 0 if not outputs or outputs[0].is_nested_tensor else math.prod(outputs[0].shape)


def came_from_a_subgraph(error: Exception) -> bool:
    """``torch.cond`` and its kin compile on the inside, which a recording turns off."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(module.startswith("torch._higher_order_ops") for module in modules)


def is_tracing() -> bool:
    """Whether operators only build a graph or work out shapes, as under ``make_fx``."""
    keys = _C._TorchDispatchModeKey
    modes = map(_C._get_dispatch_mode, (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))
    return any(mode is not None for mode in modes)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def version(tensor: Tensor) -> int:
    return tensor._version


def write_count(tensor: Tensor) -> tuple[int, int]:
    """Differs after a tensor is replaced or written to, except through ``.data``."""
    if type(tensor) is not Tensor:
        tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor._cdata, 0 if tensor.is_inference() else tensor._version


def largest_magnitudes(tensors: list[Tensor]) -> Tensor:
    """One kernel for many tensors of one device. NaN is passed on, and nothing can overflow."""
    return torch.stack(torch._foreach_norm(tensors, math.inf))


def joined_flat(tensors: list[Tensor]) -> Tensor:
    """Their elements in one vector, without a call from Python for each."""
    joined: Tensor = _C._nn.flatten_dense_tensors(tensors)
    return joined


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def is_capturing() -> bool:
    """While a CUDA graph is being captured, nothing runs and nothing may be read."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def sparse_rows(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row of each entry of a sparse tensor, and the entries. Rows may repeat."""
    return tensor._indices()[0], tensor._values()


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """Return the 2-norm of each, in one kernel where a device has one."""
    return list(torch._foreach_norm(tensors))


def is_view_of_tracked(tensor: Tensor) -> bool:
    """Made without gradients, such a view looks like a leaf that requires one, and gets none."""
    return tensor._base is not None and tensor._base.requires_grad


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def pack_hook() -> Callable[..., Any] | None:
    """Return the hook that is given each tensor which autograd saves from now on, if any is."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def accumulation_hooks(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    return tensor._post_accumulate_grad_hooks or {}


def twin_of_parameter(parameter: Tensor) -> Tensor:
    """Return a new leaf on the same memory, with the same hooks of the user's and no others."""
    twin = torch.nn.Parameter(parameter.detach())
    for hook in gradient_hooks(parameter):
        twin.register_hook(hook)
    return twin


def is_alive(node: Node) -> bool:
    """In torch 2.11 a Function's node goes with its last output, even while we hold its context."""
    try:
        return node.next_functions is not None
    except RuntimeError:
        return False


def function_class_of(node: Node | None) -> Any:
    """The Python Function that made this node, if one did."""
    return getattr(node, "_forward_cls", None)


def identity_of_function(cls: Any) -> Hashable:
    """The same for a Function that is defined anew on every call. Each compiled graph differs."""
    code = [getattr(method, "__code__", None) for method in (cls.forward, cls.backward)]
    return cls.__name__, *code, getattr(cls, "_aot_id", None)


def copy_compiler_marks(source: Tensor, target: Tensor) -> None:
    """Give a copy the attributes that ``mark_dynamic`` and its kin set, which guards read."""
    vars(target).update(item for item in vars(source).items() if item[0].startswith(_MARKS))


def is_registered_operator(function: object) -> bool:
    """As those under ``torch.ops`` are."""
    return isinstance(function, _OPERATORS)


def schema_arguments(operator: Any) -> list[Any]:
    return list(operator._schema.arguments)


def overload_name(operator: Any) -> str:
    return str(operator._overloadname)


def attribute_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dictionaries in which a module keeps its attributes, buffers and parameters."""
    tables = [vars(module), module._buffers, module._parameters]
    return [table for table in tables if isinstance(table, dict)]  # a scripted module has others


StateEntry = tuple[str, dict[str, Any], str]
"""A tensor's name in its model, the dictionary that holds it, and its key in that."""


def state_entries(model: torch.nn.Module) -> Iterator[StateEntry]:
    """Yield what ``state_dict`` would, without its hooks, which may wait for other ranks."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers):
            for key, _ in table.items():
                if key not in module._non_persistent_buffers_set:
                    yield f"{prefix}.{key}".removeprefix("."), table, key


def buffer_entries(model: torch.nn.Module) -> Iterator[StateEntry]:
    for prefix, module in model.named_modules():
        if isinstance(module._buffers, dict):  # a scripted module has another kind
            for key in module._buffers:
                yield f"{prefix}.{key}".removeprefix("."), module._buffers, key


def host_multiplies_in_16_bits() -> bool:
    """Return whether the CPU may round the operands of a float32 product, as TF32 does on CUDA."""
    products = getattr(torch.backends.mkldnn, "matmul", None)
    return getattr(products, "fp32_precision", "none") not in ("none", "ieee")


def own_buffers(module: torch.nn.Module) -> list[Tensor]:
    """``module.buffers(recurse=False)``, without its three generators."""
    return [buffer for _, buffer in module._buffers.items() if buffer is not None]


def call_composite_kernel(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator's kernel that is written with other operators. Active modes see those.

    Beneath a mode autograd is off, and with it the step that breaks ``contiguous`` and its kin
    into the operators that they run.
    """
    keys = _C.DispatchKey
    with torch.no_grad(), _C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False):
        return func._op_dk(keys.CompositeExplicitAutograd, *args, **kwargs)
