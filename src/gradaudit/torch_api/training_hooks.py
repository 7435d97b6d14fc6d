"""Places where a training loop can be observed, that torch offers no hook for."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import stateless

from gradaudit.torch_api import private
from gradaudit.torch_api.compiler import running_wrapper
from gradaudit.torch_api.patches import Patch
from gradaudit.torch_api.self_check import UnsupportedTorchError, resolve

_ADDED_TO_THE_NORM = 1e-6  # by torch, so that it never divides by zero


def compiled_call_patches(
    entering: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], None],
    leaving: Callable[[Any], None],
) -> dict[Patch, Any]:
    """Patches that report each outermost call of compiled code, before it looks at the modes."""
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
                entering(running_wrapper(frame), frame.f_locals["args"], frame.f_locals["kwargs"])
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


def _on_return(frame: FrameType, notify: Callable[[Any], None]) -> None:
    """Pass on what a frame is about to return. Older torch keeps that in no variable."""
    if "result" in frame.f_code.co_varnames or sys.getprofile() is not None:
        notify(frame.f_locals.get("result"))
        return

    def profile(current: FrameType, event: str, result: Any) -> None:
        if current is frame and event == "return":
            sys.setprofile(None)
            notify(result)

    sys.setprofile(profile)


@dataclass
class ClipCall:
    """A clipping that is about to happen: by norm if it has a ``total_norm``, else by value."""

    gradients: list[Tensor]
    threshold: float
    total_norm: Tensor | None

    def coefficient(self) -> Tensor:
        assert self.total_norm is not None
        return (self.threshold / (self.total_norm + _ADDED_TO_THE_NORM)).clamp(max=1.0)


def clipping_patch(listener: Callable[[ClipCall], None]) -> dict[Patch, Any]:
    """A patch that reports torch's clipping functions, by reading their variables."""
    by_norm, by_value = (
        inspect.unwrap(resolve(f"torch.nn.utils.clip_grad.{name}")).__code__
        for name in ("_clip_grads_with_norm_", "clip_grad_value_")
    )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def notify(frame: FrameType) -> None:
        if frame.f_code in (by_norm, by_value):
            given = frame.f_locals
            threshold = given["max_norm" if frame.f_code is by_norm else "clip_value"]
            listener(ClipCall(given["grads"], threshold, given.get("total_norm")))

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def group(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                notify(sys._getframe(1))
            return original(*args, **kwargs)

        return group

    if not {"grads", "max_norm", "total_norm"} <= set(by_norm.co_varnames):
        raise UnsupportedTorchError("gradient clipping cannot be observed")
    return {Patch.CLIP_GROUPING: wrap}


def substituted(module: nn.Module, tensors: Mapping[str, Tensor]) -> AbstractContextManager[Any]:
    """Let a module use other parameters and buffers for a while."""
    return stateless._reparametrize_module(module, dict(tensors), tie_weights=True)


@contextmanager
def no_accumulation_hooks(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Suspend the hooks that run once a gradient is complete, since they may step an optimizer."""
    tables = [private.accumulation_hooks(leaf) for leaf in leaves]
    saved = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)
