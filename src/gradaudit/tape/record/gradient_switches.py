"""Follows where the user's code turns gradients off and on."""

import sys
from types import FrameType

from gradaudit.tape.origin import Origin

_DEEPEST_SWITCHES = 64  # a bare set_grad_enabled() is never left, and a loop may call it for ever


class GradientSwitches:
    """Remembers the ``with`` line or the decorator that has turned gradients off."""

    def __init__(self) -> None:
        self.turned_off_at: Origin | None = None
        self._outer: list[Origin | None] = []

    def note(self, enabled: bool) -> None:
        """Call it from a function mode, when that meets ``set_grad_enabled``."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and _belongs_to_a_mode(frame):
            frame = frame.f_back
        leaving, origin = False, Origin.here()
        while frame is not None and frame.f_globals.get("__name__", "").startswith("torch."):
            leaving = leaving or frame.f_code.co_name == "__exit__"
            if frame.f_code.co_name == "decorate_context":
                origin = origin.at_definition(frame.f_locals["func"], decorator=True)
                break
            if frame.f_globals["__name__"] == "torch.utils.checkpoint":
                return  # its backward recomputes with gradients on
            frame = frame.f_back
        if leaving:
            self.turned_off_at = self._outer.pop() if self._outer else None
        else:
            self._outer = [*self._outer[-_DEEPEST_SWITCHES:], self.turned_off_at]
            self.turned_off_at = None if enabled else self.turned_off_at or origin


def _belongs_to_a_mode(frame: FrameType) -> bool:
    is_ours = frame.f_globals.get("__name__", "").startswith(("gradaudit.tape", "gradaudit.live"))
    return is_ours or frame.f_code.co_name == "__torch_function__"
