"""What a test can ask of the stand-in: counts of its work, its quirks, and the card's size."""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from tests.standin import native, quirk_kernels

# Each quirk, with the poses that have it. README.md says what they do.
QUIRKS = {
    "dirty": ("cuda", "mps"),
    "late_copies": ("cuda", "mps"),
    "tf32": ("cuda",),
    "atomics": ("cuda",),
    "cudnn_attention": ("cuda",),
}
# The quirks that C++ reads from the shared state.
NATIVE_QUIRKS = ("dirty", "late_copies", "cudnn_attention")
# The quirks that take over some operators, with their kernels.
QUIRK_KERNELS = {"tf32": quirk_kernels.TF32, "atomics": quirk_kernels.ATOMICS}
COUNTERS = ("waits", "to_host", "to_device", "bytes_to_host", "bytes_to_device", "kernels")
# A kernel's error can run to many lines, and its start is enough to tell it from others.
LONGEST_REASON = 100

_open_counts = []


@dataclass
class Counts:
    """What the device did in a block."""

    waits: int = 0
    to_host: int = 0
    to_device: int = 0
    bytes_to_host: int = 0
    bytes_to_device: int = 0
    kernels: int = 0
    # Counts by ("sync" or "error", the reason, "file:line" or None).
    places: Counter = field(default_factory=Counter)


@contextmanager
def counted(under=None):
    """Yield the ``Counts`` of the block, which are filled in when it ends.

    With ``under``, ``places`` counts the waits and the kernels' errors by their innermost frame
    in a file whose path holds that text.
    """
    state = _state()
    counts = Counts()
    before = {name: getattr(state, name) for name in COUNTERS}
    if under is not None:
        _open_counts.append((under, counts))
        native.library.standin_listen(_record_place)
    try:
        yield counts
    finally:
        if under is not None:
            _open_counts.pop()
        if not _open_counts:
            native.library.standin_listen(None)
        for name in COUNTERS:
            setattr(counts, name, getattr(state, name) - before[name])


@native.Listener
def _record_place(kind, reason):
    caller = sys._getframe().f_back
    for under, counts in _open_counts:
        place = _innermost_place(caller, under)
        counts.places[kind.decode(), reason.decode()[:LONGEST_REASON], place] += 1


def _innermost_place(frame, under):
    while frame is not None:
        path = frame.f_code.co_filename
        if under in path:
            return f"{path.split(under)[-1]}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def check_quirks(names, pose):
    """Raise ``ValueError`` unless the stand-in has all these quirks in this pose."""
    known = [name for name, poses in QUIRKS.items() if pose in poses]
    for name in names:
        if name not in known:
            raise ValueError(
                f"as {pose} the stand-in has no quirk {name!r}; it has {', '.join(known)}"
            )


@contextmanager
def quirks(*names):
    """Turn these quirks on for the block, beside those that are on already."""
    state = _state()
    check_quirks(names, native.pose)
    with ExitStack() as undo:
        for name in set(names) - native.active_quirks:
            native.active_quirks.add(name)
            undo.callback(native.active_quirks.remove, name)
            if name in NATIVE_QUIRKS:
                setattr(state, name, True)
                undo.callback(setattr, state, name, False)
            if name in QUIRK_KERNELS:
                undo.enter_context(native.kernels_in_python(QUIRK_KERNELS[name]))
        yield


@contextmanager
def card(size_in_bytes):
    """Give the card this much memory in all for the block. Tensors that exist count against it."""
    state = _state()
    before = state.total_bytes, state.allowed_bytes
    state.total_bytes = state.allowed_bytes = int(size_in_bytes)
    try:
        yield
    finally:
        state.total_bytes, state.allowed_bytes = before


def _state():
    if not native.is_installed():
        raise RuntimeError(
            "the stand-in is not installed: mark the test `standin`, or call standin.install()"
        )
    return native.state
