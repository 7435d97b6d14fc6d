"""Starts, pauses and ends the recording, as the loop goes from backward to step and on."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gradaudit.torch_api import private
from gradaudit.watching.audits.live_recording import LiveRecording
from gradaudit.watching.own_work import OwnWork
from gradaudit.watching.tracked import Tracked


class Recorder:
    """Its methods change torch's modes, so they must not be called from ``OwnWork.checks``."""

    def __init__(self, work: OwnWork, new_recording: Callable[[], LiveRecording]) -> None:
        self.recording: LiveRecording | None = None
        self.graph_left = False  # the recording is kept for a later backward
        self.joined_midway = True  # a graph may have been half built before it began
        self.in_compiled_code = False
        self._work, self._new_recording = work, new_recording
        self._recordings: weakref.WeakSet[LiveRecording] = weakref.WeakSet()
        self._listen_again: bool | None = None  # after compiled code; True if passively

    def listen(self, passive: bool = False) -> None:
        """A ``passive`` recording only hears which lines write to which tensors."""
        if self.in_compiled_code:
            self._listen_again = passive
            return
        self.stop()
        with self._work.audit():
            self.recording = self.recording or self._new_recording()
            self._recordings.add(self.recording)
            self.recording.passive = passive
            self.recording.start()

    def stop(self) -> None:
        self._listen_again = None
        if self.recording is not None and self.recording.started:
            with self._work.audit():
                self.recording.stop()
        self._remove_stray_modes()

    def discard(self) -> None:
        self.joined_midway = self.joined_midway or self.graph_left
        self.graph_left, self._listen_again = False, None
        if self.recording is not None:
            with self._work.audit():
                recording, self.recording = self.recording, None
                recording.stop()
                recording.release()
        self._remove_stray_modes()

    def _remove_stray_modes(self) -> None:
        for recording in list(self._recordings):
            recording.remove_stray_mode()

    def turn_off(self) -> None:
        self.discard()
        self.joined_midway = True

    def after_backward(self, retained: bool, may_be_reused: bool) -> None:
        recording, self.graph_left = self.recording, False
        if recording is not None and may_be_reused:
            self.graph_left = bool(recording.safely(recording.reopen_if_needed, retained))
        if not self.graph_left:
            # A graph that outlives its tape would look like one that was never recorded.
            self.joined_midway = recording is None or recording.outlived
            self.discard()

    def before_update(self, parameters: Sequence[Tracked], keeps_tape: bool) -> None:
        """The tape is kept if another optimizer has yet to take its turn on it."""
        if self.recording is not None and keeps_tape:
            self.stop()
            self.recording.safely(self.recording.retire, {p.name: p.tensor for p in parameters})
        elif not private.in_backward():
            self.discard()

    def enter_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.in_compiled_code = True
        if self.recording is not None and self.recording.started:
            self._listen_again = self.recording.passive
            with self._work.audit():
                self.recording.enter_compiled(function, args, kwargs)

    def leave_compiled(self, result: Any) -> None:
        self.in_compiled_code = False
        if self.recording is not None:
            with self._work.audit():
                self.recording.leave_compiled(result)
        if self._listen_again is not None:
            self.listen(self._listen_again)
