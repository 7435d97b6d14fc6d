"""Places where a training loop can be overheard, that torch offers no hook for."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import stateless
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradaudit.torch_api.patches import Patch
from gradaudit.torch_api.self_check import UnsupportedTorchError, resolve


def compiled_call_patches(
    entering: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], None],
    leaving: Callable[[Any], None],
) -> dict[Patch, Any]:
    """Patches that hear each outermost call of compiled code, before it looks at the modes."""
    eval_frame = resolve("torch._dynamo.eval_frame")
    _require_known_wrapper()
    running: list[FrameType] = []
    last_line = [0]

    def wrap(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def set_eval_frame(callback: Any) -> Any:
            frame = sys._getframe(1)
            if not running and frame.f_code.co_name == "compile_wrapper":
                prior = original(callback)
                running.append(frame)
                last_line[0] = last_line[0] or max(n or 0 for *_, n in frame.f_code.co_lines())
                entering(*(frame.f_locals[name] for name in ("fn", "args", "kwargs")))
                return prior
            if frame in running and frame.f_lineno == last_line[0]:
                _on_return(running.pop(), leaving)
            return original(callback)

        eval_frame.skip_code(set_eval_frame.__code__)
        return set_eval_frame

    return {Patch.SET_EVAL_FRAME: wrap, Patch.MAYBE_SET_EVAL_FRAME: wrap}


def _require_known_wrapper() -> None:
    """The patches find torch's wrapper by its name, and read its variables."""
    enclosing = resolve("torch._dynamo.eval_frame._TorchDynamoContext").__call__.__code__
    for code in enclosing.co_consts:
        if getattr(code, "co_name", None) == "compile_wrapper":
            used = {*code.co_varnames, *code.co_freevars, *code.co_cellvars, *code.co_names}
            if used >= {"fn", "args", "kwargs", "set_eval_frame"}:
                return
    raise UnsupportedTorchError("calls of compiled code cannot be observed")


def _on_return(frame: FrameType, hear: Callable[[Any], None]) -> None:
    """Pass on what a frame is about to return. Older torch keeps that in no variable."""
    if "result" in frame.f_code.co_varnames or sys.getprofile() is not None:
        hear(frame.f_locals.get("result"))
        return

    def profile(current: FrameType, event: str, result: Any) -> None:
        if current is frame and event == "return":
            sys.setprofile(None)
            hear(result)

    sys.setprofile(profile)


def norm_clipping_patch(heard: Callable[[list[Tensor]], None]) -> dict[Patch, Any]:
    """A patch that hears which parameters ``clip_grad_norm_`` scales, however it was imported."""

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def clip(parameters: Any, *args: Any, **kwargs: Any) -> None:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            heard(parameters)
            original(parameters, *args, **kwargs)

        return clip

    return {Patch.CLIP_BY_NORM: wrap}


def innermost_step_hooks(
    optimizer: Optimizer, before: Callable[..., Any], after: Callable[..., Any]
) -> list[RemovableHandle]:
    """Hooks that enclose the update alone, so that the user's own hooks fall outside them."""
    handles = [optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)]
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(handles[1].id, last=False)
    return handles


def substituted(module: nn.Module, tensors: Mapping[str, Tensor]) -> AbstractContextManager[Any]:
    """Let a module use other parameters and buffers for a while."""
    return stateless._reparametrize_module(module, dict(tensors), tie_weights=True)
