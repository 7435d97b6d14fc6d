"""Chooses how code under ``torch.compile`` runs, and leaves torch's caches fit for the user."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import CellType, FrameType, FunctionType
from typing import Any

import torch

from gradaudit.torch_api.patches import Patch, applied
from gradaudit.torch_api.self_check import resolve

WRAPPER_MODULE = "torch._dynamo.eval_frame"


def eagerly() -> AbstractContextManager[object]:
    """Run compiled code as if it had never been compiled."""
    stance: AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance


def without_compiling() -> AbstractContextManager[object]:
    """Run only graphs that exist. A call that needs a new one raises, and changes no cache."""
    stance: AbstractContextManager[object] = torch.compiler.set_stance("fail_on_recompile")
    return stance


@contextmanager
def compiling() -> Iterator[None]:
    """Compile what has no graph yet, also where torch would give up and run it eagerly."""
    config = resolve("torch._dynamo.config")
    with config.patch(recompile_limit=config.accumulated_recompile_limit):
        yield


@contextmanager
def apart_from_the_users_graphs() -> Iterator[None]:
    """Keep new graphs from using up the user's recompiles, or making their shapes dynamic.

    This is for inputs that only an audit would give.
    """
    shapes_seen = resolve("torch._dynamo.pgo.get_code_state")()
    before = dict(shapes_seen)
    shapes_seen.clear()  # so each graph is the one that a first call with these inputs would get
    try:
        with _in_a_cache_of_our_own():
            yield
    finally:
        shapes_seen.clear()
        shapes_seen.update(before)


@contextmanager
def _in_a_cache_of_our_own() -> Iterator[None]:
    """Before torch 2.13 there is one cache for all graphs, and this does nothing."""
    wrapper_module = resolve(WRAPPER_MODULE)
    if not hasattr(wrapper_module, "_next_isolate_recompiles_id"):
        yield
        return
    enter_region = wrapper_module.set_eval_frame_isolate_recompiles_id
    region = _our_region(wrapper_module._next_isolate_recompiles_id)
    redirected = _skipped(lambda wanted: enter_region(region if wanted < 0 else wanted))
    earlier = enter_region(region)
    try:
        with applied({Patch.CACHE_REGION: lambda _: redirected}):
            yield
    finally:
        enter_region(earlier)


@cache
def _our_region(regions: Iterator[int]) -> int:
    return next(regions)


@contextmanager
def without_our_module_hooks() -> Iterator[None]:
    """Take off the global hooks of a running watch, which the compiler would trace and guard."""
    modules = resolve("torch.nn.modules.module")
    hooks, with_kwargs = modules._global_forward_hooks, modules._global_forward_hooks_with_kwargs
    ours = {key for key, hook in hooks.items() if _is_ours(hook)}
    saved = [(table, dict(table)) for table in (hooks, with_kwargs) if ours]
    for table, _ in saved:
        for key in ours:
            table.pop(key, None)
    try:
        yield
    finally:
        for table, entries in saved:
            table.clear()
            table.update(entries)


def _is_ours(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).partition(".")[0] == __name__.partition(".")[0]


def without_ddp() -> AbstractContextManager[None]:
    """Let ``DistributedDataParallel`` call its module alone: no other rank waits for this call."""
    return applied({Patch.DDP_FORWARD: lambda _: _skipped(_call_wrapped_module)})


def _call_wrapped_module(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


def _skipped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the compiler from tracing this function. What it calls is compiled as usual."""
    resolve(WRAPPER_MODULE).skip_code(function.__code__)
    return function


def running_wrapper(frame: FrameType) -> Callable[..., Any]:
    """The compiled function that runs in this frame, to be called again.

    A frame does not refer to its function, so this is a new one with the same code and closure.
    """
    code, variables = frame.f_code, frame.f_locals
    closure = tuple(CellType(variables[name]) for name in code.co_freevars)
    wrapper = FunctionType(code, frame.f_globals, closure=closure)
    vars(wrapper)["__wrapped__"] = variables["fn"]
    return wrapper


def uses_cuda_graphs() -> bool:
    """Whether another call of compiled code could overwrite the results of the last one."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not torch.cuda.is_initialized():
        return False
    return trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None
