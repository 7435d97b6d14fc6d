"""Names a torch that gradaudit cannot work with, before anything relies on it."""

from pkgutil import resolve_name
from typing import Any

import torch

from gradaudit.report.errors import UsageError

PRIVATE_NAMES = (
    "torch._C.DisableTorchFunction",
    "torch._C.DisableTorchFunctionSubclass",
    "torch._C.DispatchKey",
    "torch._C._AutoDispatchBelowADInplaceOrView",
    "torch._C._DisableAutocast",
    "torch._C._DisableTorchDispatch",
    "torch._C._disabled_torch_function_impl",
    "torch._C._SetExcludeDispatchKeyGuard",
    "torch._C._autograd._get_sequence_nr",
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._current_graph_task_id",
    "torch._C._functions.AccumulateGrad",
    "torch._C._get_dispatch_mode",
    "torch._C._get_function_stack_at",
    "torch._C._TorchDispatchModeKey.FAKE",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._len_torch_function_stack",
    "torch._C._pop_torch_function_stack",
    "torch._C._push_on_torch_function_stack",
    "torch._C._set_conj",
    "torch._C._set_grad_enabled",
    "torch._C._set_neg",
    "torch._C._set_throw_on_mutable_data_ptr",
    "torch._C._nn.flatten_dense_tensors",
    "torch._foreach_copy_",
    "torch._foreach_norm",
    "torch._ops.HigherOrderOperator",
    "torch._ops.OpOverload",
    "torch._ops.OpOverloadPacket",
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch.Tensor._backward_hooks",
    "torch.Tensor._cdata",
    "torch.Tensor._is_view",
    "torch.Tensor._make_wrapper_subclass",
    "torch.Tensor._post_accumulate_grad_hooks",
    "torch.Tensor._version",
    "torch.UntypedStorage._cdata",
    "torch.autograd._is_checkpoint_valid",
    "torch.autograd.function._SingleLevelFunction",
    "torch.autograd.graph._engine_run_backward",
    "torch.nn.parallel._functions.Broadcast",
    "torch.nn.parallel._functions.Gather",
    "torch.nn.utils.stateless._reparametrize_module",
    "torch.utils._device.DeviceContext",
    "torch._GLOBAL_DEVICE_CONTEXT",
    "torch._C._are_functorch_transforms_active",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.utils._python_dispatch._disable_current_modes",
    "torch.utils._python_dispatch._get_current_dispatch_mode_stack",
    "torch.utils._python_dispatch._pop_mode",
    "torch.utils._python_dispatch._push_mode",
    "torch.utils._pytree.keystr",
    "torch.utils._pytree.tree_flatten_with_path",
    "torch.utils._pytree.tree_leaves",
    "torch.utils._pytree.tree_map",
)


class UnsupportedTorchError(UsageError):
    def __init__(self, problem: str) -> None:
        super().__init__(
            f"gradaudit does not support torch {torch.__version__}: {problem}. It is tested with "
            "torch 2.11 to 2.14; install one of those, or a newer gradaudit"
        )


def resolve(name: str) -> Any:
    """The part of torch with this dotted name."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        raise UnsupportedTorchError(f"it has no {name}") from None


def require_private_names() -> None:
    for name in PRIVATE_NAMES:
        resolve(name)
