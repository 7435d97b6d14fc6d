"""The settings under which the user's code was called, so that it can be called under them again.

An audit calls that code later and from elsewhere: after the autocast block has ended, or from
inside ``backward``, where torch has taken the default device off.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from gradaudit.torch_api import private


@dataclass(frozen=True)
class CallSettings:
    """The dtypes of autocast by device type, and the default device if one was set."""

    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    default_device: torch.device | None = None

    @staticmethod
    def now() -> "CallSettings":
        autocast = [(kind, torch.get_autocast_dtype(kind)) for kind in private.autocast_devices()]
        return CallSettings(tuple(autocast), private.default_device())

    def without_autocast(self) -> "CallSettings":
        return CallSettings((), self.default_device)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.default_device is not None and self.default_device != private.default_device():
                stack.enter_context(self.default_device)
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            yield
