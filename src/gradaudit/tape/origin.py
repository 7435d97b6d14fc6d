"""Where in the source an operation was asked for."""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, groupby, islice
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, NamedTuple

from gradaudit.numerics import thresholds
from gradaudit.report.finding import Location
from gradaudit.report.intent import Mark, current_mark

_OUR_PACKAGE = __name__.partition(".")[0]
_MOST_LOCATIONS = 4
_DEFINITION, _DECORATOR = -1, -2
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PLUMBING = {
    "torch",
    _OUR_PACKAGE,
    "contextlib",
    "functools",
    "runpy",
    "importlib",
    "multiprocessing",
}


_audit_boundaries: set[str] = set()
_user_packages: set[str] = set()


def mark_audit_boundary(module: str) -> None:
    """Name a module that calls the user's loss. The frames beyond it are not part of that loss."""
    _audit_boundaries.add(module)


def mark_as_user_code(package: str) -> None:
    """Let findings point into a package of ours, as they do into the user's own code."""
    _user_packages.add(package)


class Frame(NamedTuple):
    code: CodeType
    instruction: int
    module: str


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Origin:
    """A call stack, innermost first, and the enclosing ``intended`` block."""

    # Flat triples of code, instruction and globals: one object for the collector, not sixty.
    flat: tuple[Any, ...]
    mark: Mark | None = None

    @staticmethod
    def here(skipped: int = 0) -> "Origin":
        """A caller may skip frames that it knows to be ours: new ones are slow to look at."""
        flat: list[Any] = []
        frame: FrameType | None = sys._getframe(1 + skipped)
        for _ in range(thresholds.DEEPEST_STACK):
            if frame is None:
                break
            flat += frame.f_code, frame.f_lasti, frame.f_globals
            frame = frame.f_back
        return Origin(tuple(flat), current_mark())

    @property
    def frames(self) -> Iterator[tuple[CodeType, int, str]]:
        parts = iter(self.flat)
        for code, instruction, namespace in zip(parts, parts, parts, strict=True):
            yield code, instruction, namespace.get("__name__", "")

    def at_definition(self, function: Callable[..., Any], decorator: bool = False) -> "Origin":
        """This origin, pointing at the first line of a function if it is the user's."""
        function = inspect.unwrap(getattr(function, "func", function))
        code = getattr(function, "__code__", None)
        module = getattr(function, "__module__", None) or ""
        if code is None or _is_plumbing(module):
            return self
        return replace(
            self,
            flat=(code, _DECORATOR if decorator else _DEFINITION, {"__name__": module}, *self.flat),
        )

    def outside(self, module: str) -> "Origin | None":
        """The place that called into ``module``, if this stack passes through it."""
        for depth, frame in enumerate(self.frames):
            if frame[2] == module:
                return replace(self, flat=self.flat[3 * depth :])
        return None

    def line(self) -> tuple[str, int] | None:
        frames = self._user_frames()
        return (frames[0].code.co_filename, _position(frames[0])[0]) if frames else None

    def at_line(self) -> str:
        """The words " at file:line" for a sentence, or nothing if no line is the user's."""
        line = self.line()
        return f" at {line[0]}:{line[1]}" if line else ""

    def instruction(self) -> tuple[str, int, int] | None:
        """A cheap key for the calling expression."""
        for code, instruction, module in self.frames:
            if not _is_plumbing(module):
                return code.co_filename, code.co_firstlineno, instruction
        return None

    def calls(self) -> list[tuple[str, int]]:
        """The user's lines on the stack."""
        return [(frame.code.co_filename, _position(frame)[0]) for frame in self._user_frames()]

    def locations(self) -> list[Location]:
        """The user's line, then the way there: where each file was entered, or left."""
        runs = [list(run) for _, run in groupby(self._user_frames(), lambda f: f.code.co_filename)]
        frames = [*runs[0][:1], *runs[0][1:][-1:]] if runs else []
        if len(runs) == 1:
            frames = runs[0]
        return [
            _locate(frame) for frame in [*frames, *(run[0] for run in runs[1:])][:_MOST_LOCATIONS]
        ]

    def modules(self) -> set[str]:
        """The modules that hold the line itself: its callers do not count."""
        names = set()
        for _, instruction, module in self.frames:
            names.add(module)
            if not _is_plumbing(module) and instruction >= 0:
                break
        return names

    def _user_frames(self) -> list[Frame]:
        frames: list[Frame] = []
        for frame in map(Frame._make, self.frames):
            if not _is_plumbing(frame.module):
                frames.append(frame)
            elif frames and frame.module in _audit_boundaries:
                break  # what called the audit is not part of the loss
        return frames


class OriginsInTurn:
    """``Origin.here`` for one operation after another, which share most of their callers.

    It keeps the last one's frames, and so their variables, until the next call or ``forget``.
    """

    def __init__(self) -> None:
        self._last: tuple[list[FrameType], tuple[Any, ...]] = [], ()

    def here(self, skipped: int = 0) -> Origin:
        last_frames, last_flat = self._last
        frames: list[FrameType] = []
        flat: tuple[Any, ...] = ()
        frame: FrameType | None = sys._getframe(1 + skipped)
        while frame is not None and len(frames) < thresholds.DEEPEST_STACK:
            frames.append(frame)
            flat += frame.f_code, frame.f_lasti, frame.f_globals
            # While a frame lives its callers stand still, unless others can resume it.
            if frame in last_frames and not frame.f_code.co_flags & _RESUMABLE:
                depth = last_frames.index(frame) + 1
                frames += last_frames[depth:]
                flat += last_flat[3 * depth :]
                break
            frame = frame.f_back
        self._last = frames, flat
        return Origin(flat[: 3 * thresholds.DEEPEST_STACK], current_mark())

    def forget(self) -> None:
        self._last = [], ()


def any_is_compiled(origins: Iterable[Origin]) -> bool:
    codes = chain.from_iterable(origin.flat[::3] for origin in origins)
    return "compile_wrapper" in map(attrgetter("co_name"), codes)


@cache
def _is_plumbing(module: str) -> bool:
    return module.partition(".")[0] in _PLUMBING and not module.startswith(tuple(_user_packages))


def _position(frame: Frame) -> tuple[int, tuple[int, int] | None]:
    if frame.instruction < 0:
        first = frame.code.co_firstlineno
        while frame.instruction == _DEFINITION and _text(frame, first).lstrip().startswith("@"):
            first += 1
        return first, None
    line, last, start, stop = next(islice(frame.code.co_positions(), frame.instruction // 2, None))
    if line is None:
        return frame.code.co_firstlineno, None
    return line, (start, stop) if line == last and start is not None and stop is not None else None


def _text(frame: Frame, line: int) -> str:
    return linecache.getline(frame.code.co_filename, line).rstrip()


def _locate(frame: Frame) -> Location:
    line, columns = _position(frame)
    source = _text(frame, line)
    if columns is not None:  # Python counts columns in bytes
        start, stop = (len(source.encode()[:n].decode(errors="ignore")) for n in columns)
        columns = (start, stop)
    return Location(frame.code.co_filename, line, frame.code.co_name, source, columns)
