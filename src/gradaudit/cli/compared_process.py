"""Has a process of a compared program record its steps, from its first sign of training."""

import sys
from collections.abc import Callable
from typing import Any

from gradaudit.cli.first_sign import FirstSign
from gradaudit.comparing.launch import Launch

_alive: list[object] = []  # until the process ends, or their patches would be undone


def record_this_process(launch: Launch) -> None:
    def start(optimizer: Any, has_trained: bool) -> Callable[..., None]:
        from gradaudit.comparing.step_recorder import StepRecorder
        from gradaudit.tape.origin import mark_audit_boundary

        mark_audit_boundary("multiprocessing.process")
        _alive.append(recorder := StepRecorder(launch, optimizer, has_trained))
        recorder.install()
        return recorder.tracer.enter

    _alive.append(FirstSign(start, may_inherit="multiprocessing" in " ".join(sys.orig_argv)))
