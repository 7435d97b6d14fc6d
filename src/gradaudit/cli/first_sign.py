"""Waits for the first sign that a script trains, without importing anything before the script does.

A script may set variables that torch reads when it is imported, or when it first compiles.
"""

import multiprocessing
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from gradaudit.cli.startup.sitecustomize import AfterImport


class FirstSign(ExitStack):
    """Calls ``start`` once: with the first optimizer, or with None after a backward.

    A process that ``may_inherit`` an optimizer, by a fork or a pickle, looks for one at its first
    forward. The worker of a data loader never starts.
    """

    def __init__(self, start: Callable[[Any], None], may_inherit: bool = False) -> None:
        super().__init__()
        self._start: Callable[[Any], None] | None = start
        self._may_inherit = may_inherit
        self._forward_hook = self.enter_context(ExitStack())
        self.callback(setattr, self, "_start", None)  # a wrapper may outlive its patch
        self.callback(AfterImport("torch", self._patch_torch).cancel)

    def _patch_torch(self) -> None:
        from gradaudit.torch_api.patches import Patch, applied

        patches = {
            Patch.OPTIMIZER_INIT: partial(self._then_start, is_optimizer=True),
            Patch.AUTOGRAD_BACKWARD: partial(self._then_start, is_optimizer=False),
        }
        self.enter_context(applied(patches))
        if self._may_inherit:
            hook = {Patch.BEFORE_ANY_MODULE: self._before_forward, Patch.GLOBAL_HOOK_WARNING: None}
            self._forward_hook.enter_context(applied(hook))

    def _then_start(self, original: Callable[..., None], is_optimizer: bool) -> Callable[..., None]:
        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if not is_optimizer:
                self._start_once(None)
            elif not _is_importing_script():
                self._start_once(args[0])

        return call

    def _before_forward(self, *_: Any) -> None:
        import torch

        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or _is_importing_script():
            return
        self._forward_hook.close()
        if _is_loader_worker():
            return
        from gradaudit.live.inventory import instances_of

        if optimizers := instances_of(torch.optim.Optimizer):
            self._start_once(optimizers[0])

    def _start_once(self, optimizer: Any) -> None:
        from gradaudit.torch_api import private

        if self._start is not None and not private.in_backward():
            start = self._start
            self.close()
            if not _is_loader_worker():
                start(optimizer)


def _is_importing_script() -> bool:
    """A spawned process runs the script's top level before it is told what it is for."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def _is_loader_worker() -> bool:
    from torch.utils.data import get_worker_info

    return get_worker_info() is not None
