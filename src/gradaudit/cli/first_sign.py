"""Waits for the first sign that a script trains, without importing anything before the script does.

A script may set variables that torch reads when it is imported, or when it first compiles.
"""

import multiprocessing
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from gradaudit.cli.startup.sitecustomize import AfterImport

# It is given the optimizer if there is one, and whether a backward has run.
Start = Callable[[Any, bool], Callable[..., None] | None]


class FirstSign(ExitStack):
    """Calls ``start`` once: at the first optimizer, ``train()`` or forward, or after a backward.

    A process that ``may_inherit`` an optimizer, by a fork or a pickle, looks for one then.
    ``start`` returns a function to which a forward is handed, as a pre-hook would. The worker of a
    data loader never starts.
    """

    def __init__(self, start: Start, may_inherit: bool = False) -> None:
        super().__init__()
        self._start: Start | None = start
        self._may_inherit = may_inherit
        self._forward_hook = self.enter_context(ExitStack())
        self.callback(setattr, self, "_start", None)  # a wrapper may outlive its patch
        self.callback(AfterImport("torch", self._patch_torch).cancel)

    def _patch_torch(self) -> None:
        from gradaudit.torch_api.patches import Patch, applied

        patches = {
            Patch.OPTIMIZER_INIT: partial(self._then_start, is_optimizer=True),
            Patch.AUTOGRAD_BACKWARD: partial(self._then_start, is_optimizer=False),
            Patch.TRAINING_MODE: self._start_at_train,
        }
        self.enter_context(applied(patches))
        hook = {Patch.BEFORE_ANY_MODULE: self._before_forward, Patch.GLOBAL_HOOK_WARNING: None}
        self._forward_hook.enter_context(applied(hook))

    def _then_start(self, original: Callable[..., None], is_optimizer: bool) -> Callable[..., None]:
        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if not is_optimizer:
                self._start_once(None, has_trained=True)
            elif not _is_importing_script():
                self._start_once(args[0])

        return call

    def _start_at_train(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Some models, as GPyTorch's, are called in a way that fires no hook."""

        @wraps(original)
        def train(module: Any, mode: bool = True) -> Any:
            if mode is True:
                self._start_with(module)
            return original(module, mode)

        return train

    def _before_forward(self, module: Any, args: Any) -> None:
        if (enter_module := self._start_with(module)) is not None:
            enter_module(module, args, depth=1)

    def _start_with(self, module: Any) -> Callable[..., None] | None:
        import torch

        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or _is_importing_script():
            return None
        if threading.current_thread() is not threading.main_thread() and not self._may_inherit:
            return None
        if self._start is None or not any(p.requires_grad for p in module.parameters()):
            return None
        self._forward_hook.close()
        if _is_loader_worker():
            return None
        from gradaudit.live.inventory import instances_of

        optimizers = instances_of(torch.optim.Optimizer) if self._may_inherit else []
        return self._start_once(optimizers[0] if optimizers else None)

    def _start_once(self, optimizer: Any, has_trained: bool = False) -> Callable[..., None] | None:
        from gradaudit.torch_api import private

        if self._start is None or private.in_backward():
            return None
        start = self._start
        self.close()
        return None if _is_loader_worker() else start(optimizer, has_trained)


def _is_importing_script() -> bool:
    """A spawned process runs the script's top level before it is told what it is for."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def _is_loader_worker() -> bool:
    from torch.utils.data import get_worker_info

    return get_worker_info() is not None
