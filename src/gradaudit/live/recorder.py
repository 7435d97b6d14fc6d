"""Starts, pauses and ends the recording, as the user's code goes from backward to step and on."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gradaudit.live.own_work import OwnWork
from gradaudit.live.recording import LiveRecording
from gradaudit.live.tracked import Tracked
from gradaudit.torch_api import private


class Recorder:
    """Its methods change torch's modes, so they must not be called within ``OwnWork.check``."""

    def __init__(self, work: OwnWork, new_recording: Callable[[], LiveRecording]) -> None:
        self.recording: LiveRecording | None = None
        self.is_kept = False  # the recording has served a backward, and may serve another
        self.began_midway = True  # a graph may have been half built before the recording began
        self.in_compiled_code = False
        self._work, self._new_recording = work, new_recording
        self._recordings: weakref.WeakSet[LiveRecording] = weakref.WeakSet()
        self._starts_after_compiled_code = self._sits_out = False

    def start(self) -> None:
        if self.in_compiled_code:
            self._starts_after_compiled_code = True
            return
        self.stop()
        self._work.audit(self._start)

    def stop(self) -> None:
        """Take the modes off, and keep the tape."""
        self._starts_after_compiled_code = self._sits_out = False
        if self.recording is not None and self.recording.started:
            self._work.audit(self.recording.stop)
        for recording in list(self._recordings):
            recording.remove_stray_mode()

    def discard(self) -> None:
        """Stop, and free the tape. What the user's code does next is not recorded."""
        self.stop()
        self.is_kept, self.began_midway = False, True
        if self.recording is not None:
            recording, self.recording = self.recording, None
            self._work.audit(recording.release)

    def after_backward(self, retained: bool, may_be_reused: bool) -> None:
        """Keep the tape if a later backward may run through it, as in a GAN's second half."""
        recording = self.recording
        if recording is None:
            self.began_midway = True
            return
        self.is_kept = may_be_reused and bool(recording.safely(recording.reopen, retained))
        if not self.is_kept:
            self.discard()
            # A graph that outlives its tape would look like one that was never recorded.
            self.began_midway = recording.is_outlived

    def before_step(self, parameters: Iterable[Tracked], keeps_tape: bool) -> None:
        """Discard the tape before these move, unless another optimizer has yet to use it."""
        if self.recording is not None and keeps_tape:
            self.stop()
            self.recording.safely(self.recording.retire, parameters)
        elif not private.in_backward():
            began_midway = self.began_midway or self.is_kept
            self.discard()
            self.began_midway = began_midway

    def sit_out_evaluation(self) -> None:
        """Before a model call: take the modes off for a long evaluation, and on again after it."""
        if self.recording is None or not self.recording.is_idle:
            return
        if torch.is_grad_enabled() and self._sits_out:
            self.start()
        elif not torch.is_grad_enabled() and self.recording.started:
            self.stop()
            self.began_midway = self._sits_out = True

    def enter_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.in_compiled_code = True
        if self.recording is not None and self.recording.started:
            self._starts_after_compiled_code = True
            self._work.audit(self.recording.enter_compiled, function, args, kwargs)

    def leave_compiled(self, result: Any) -> None:
        self.in_compiled_code = False
        if self.recording is not None:
            self._work.audit(self.recording.leave_compiled, result)
        if self._starts_after_compiled_code:
            self.start()

    def _start(self) -> None:
        self.recording = self.recording or self._new_recording()
        self._recordings.add(self.recording)
        self.recording.start()
