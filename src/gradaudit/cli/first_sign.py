"""Waits for the first sign that a script trains, without importing anything before the script does.

A script may set variables that torch reads when it is imported, or when it first compiles.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class FirstSign(ExitStack):
    """Calls ``start`` once: with the first optimizer, or with None after a backward."""

    def __init__(self, start: Callable[[Any], None]) -> None:
        super().__init__()
        self._start: Callable[[Any], None] | None = start
        self._searching = False
        if "torch" in sys.modules:
            self._patch_torch()
        else:
            sys.meta_path.insert(0, self)
            self.callback(self._leave_meta_path)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Have the usual finders find torch, and hear when its loader is done."""
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                self._patch_torch()

            loader.exec_module = exec_module
        return spec

    def _leave_meta_path(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def _patch_torch(self) -> None:
        from gradaudit.torch_api.patches import Patch, applied

        self._leave_meta_path()
        patches = {
            Patch.OPTIMIZER_INIT: lambda original: self._then_start(original, is_optimizer=True),
            Patch.AUTOGRAD_BACKWARD: lambda original: self._then_start(
                original, is_optimizer=False
            ),
        }
        self.enter_context(applied(patches))

    def _then_start(self, original: Callable[..., None], is_optimizer: bool) -> Callable[..., None]:
        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            from gradaudit.torch_api import private

            if self._start is not None and not private.in_backward():
                start, self._start = self._start, None
                self.close()
                start(args[0] if is_optimizer else None)

        return call
