"""Where in the source an operation was asked for."""

import inspect
import linecache
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, groupby, islice, pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from gradaudit.report.finding import Location
from gradaudit.report.intent import Mark, current_mark, within_mark
from gradaudit.report.scope import Scope, Statement, function_name
from gradaudit.report.trust import is_installed
from gradaudit.torch_api.device_threads import waiting_caller
from gradaudit.torch_api.private import in_backward

_DEEPEST_STACK = 64  # frames kept for each operation; a user's line is always nearer than this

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
    "IPython",
    "multiprocessing",
    "_pytest",
    "pluggy",
    "unittest",
}


_audit_boundaries = {"IPython.core.interactiveshell"}  # it runs a notebook's cells
_user_packages: set[str] = set()
_replaying: dict[FrameType, "Origin"] = {}

T = TypeVar("T")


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


@dataclass(slots=True, eq=False, repr=False)
class Origin:
    """A call stack, innermost first, and the enclosing ``intended`` block."""

    # Flat triples of code, instruction and globals: one object for the collector, not sixty.
    # After them may come one more such tuple, of callers that other origins share.
    flat: tuple[Any, ...]
    mark: Mark | None = None
    inside: "Origin | None" = None  # if the line opens a block, the operation within that

    @staticmethod
    def here(skipped: int = 0) -> "Origin":
        """A caller may skip frames that it knows to be ours: new ones are slow to look at."""
        if _replaying and (replayed := _replayed_origin(sys._getframe(skipped).f_back)):
            return replayed
        flat, caller = _flat_stack(sys._getframe(skipped).f_back), waiting_caller()
        if caller is None:
            return Origin(flat, current_mark())
        return Origin(flat + _flat_stack(caller.frame), current_mark(within=caller.thread))

    @property
    def frames(self) -> Iterator[tuple[CodeType, int, str]]:
        for code, instruction, namespace in self._triples():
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
                outer = islice(self._triples(), depth, None)
                return replace(self, flat=tuple(chain.from_iterable(outer)))
        return None

    def line(self) -> tuple[str, int] | None:
        frames = self._user_frames()
        return (frames[0].code.co_filename, _position(frames[0])[0]) if frames else None

    def at_line(self) -> str:
        """The words " at file:line" for a sentence, or nothing if no line is the user's."""
        line = self.line()
        return f" at {cell_of(line[0]) or line[0]}:{line[1]}" if line else ""

    def instruction(self) -> tuple[str, int, int] | None:
        """A cheap key for the calling expression."""
        for code, instruction, namespace in self._triples():
            if not _is_plumbing(namespace.get("__name__", "")):
                return code.co_filename, code.co_firstlineno, instruction
        return None

    def calls(self) -> list[tuple[str, int]]:
        """The user's lines on the stack."""
        return [(frame.code.co_filename, _position(frame)[0]) for frame in self._user_frames()]

    def functions(self) -> set[CodeType]:
        """The user's functions on the stack."""
        return {frame.code for frame in self._user_frames()}

    def locations(self) -> list[Location]:
        """The user's line, then the way there: where each file was entered, or left."""
        runs = [list(run) for _, run in groupby(self._user_frames(), lambda f: f.code.co_filename)]
        frames = [*runs[0][:1], *runs[0][1:][-1:]] if runs else []
        if len(runs) == 1:
            frames = runs[0]
        frames = [*frames, *(run[0] for run in runs[1:])]
        # However deep a library is, the line that called into it is kept.
        own = next((f for f in frames if not is_installed(f.code.co_filename)), None)
        shown = frames[:_MOST_LOCATIONS]
        return list(map(_locate, shown if own is None or own in shown else [*shown[:-1], own]))

    def scopes(self) -> set[Scope]:
        """The functions that hold the line itself: its callers do not count."""
        names, is_blamed = set(), True
        frames = map(Frame._make, chain(self.frames, [(None, 0, "")]))
        for frame, caller in pairwise(frames):
            code, statement = frame.code, None
            if is_blamed:
                line = _position(frame)[0]
                statement = Statement(code, line, caller.module, self._line_inside(code))
            names.add(Scope(frame.module, function_name(code), code.co_filename, statement))
            if not _is_plumbing(frame.module):
                is_blamed = False
                if frame.instruction >= 0:
                    break
        return names

    def _line_inside(self, code: CodeType) -> int | None:
        frames = map(Frame._make, self.inside.frames if self.inside else ())
        return next((_position(frame)[0] for frame in frames if frame.code is code), None)

    def _triples(self) -> Iterator[tuple[CodeType, int, dict[str, Any]]]:
        flat = self.flat
        while flat:
            yield from zip(flat[::3], flat[1::3], flat[2::3], strict=False)
            flat = flat[-1] if len(flat) % 3 else ()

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
        self._callers: dict[FrameType, tuple[Any, ...]] = {}  # outermost frame first

    def here(self, skipped: int = 0) -> Origin:
        if in_backward():  # perhaps on a device thread, whose callers are another thread's
            return Origin.here(1 + skipped)
        callers, new_frames = self._callers, []
        frame = sys._getframe(skipped).f_back
        while frame is not None and frame not in callers:
            new_frames.append(frame)
            frame = frame.f_back
        while callers and next(reversed(callers)) is not frame:
            callers.popitem()  # it has returned
        flat: tuple[Any, ...] = ()
        if frame is not None:
            flat = frame.f_code, frame.f_lasti, frame.f_globals, callers[frame]
        for frame in reversed(new_frames):
            # While a frame lives its callers stand still, unless others can resume it.
            if not frame.f_code.co_flags & _RESUMABLE:
                callers[frame] = flat
            flat = frame.f_code, frame.f_lasti, frame.f_globals, flat
        return Origin(flat, current_mark())

    def forget(self) -> None:
        self._callers.clear()


def as_if_at(origin: Origin, function: Callable[..., T], /, *args: Any) -> T:
    """Call a function. Within it, origins name ``origin``'s lines in place of our own callers."""
    frame = sys._getframe()
    _replaying[frame] = origin
    try:
        return function(*args)
    finally:
        del _replaying[frame], frame


def _replayed_origin(frame: FrameType | None) -> Origin | None:
    flat: list[Any] = []
    while frame is not None and frame not in _replaying:
        flat += frame.f_code, frame.f_lasti, frame.f_globals
        frame = frame.f_back
    if frame is None:
        return None
    outer = _replaying[frame]
    return Origin((*flat, outer.flat), within_mark(current_mark(), outer.mark))


def any_is_compiled(origins: Iterable[Origin]) -> bool:
    codes = (code for flat in _distinct_stretches(origins) for code in flat[:-1:3])
    return any(code.co_name == "compile_wrapper" for code in codes)


def installed_packages_in(origins: Iterable[Origin]) -> set[str]:
    """Return the import names of those with code on any of these stacks, plumbing aside."""
    files: dict[str, str] = {}
    for flat in _distinct_stretches(origins, until=_audit_boundaries):
        files |= {str(each.get("__name__")): each.get("__file__") or "" for each in flat[2::3]}
    modules = [
        name for name, file in files.items() if not _is_plumbing(name) and is_installed(file)
    ]
    return {module.partition(".")[0] for module in modules}


def _distinct_stretches(
    origins: Iterable[Origin], until: Container[str] = ()
) -> Iterator[tuple[Any, ...]]:
    """Yield the frames of all, and the callers that several origins share only once.

    A stack ends at a frame of one of the modules in ``until``.
    """
    seen: set[int] = set()
    for origin in origins:
        flat = origin.flat
        while flat and id(flat) not in seen:
            seen.add(id(flat))
            names = (each.get("__name__") for each in flat[2::3]) if until else ()
            end = next((3 * depth for depth, name in enumerate(names) if name in until), None)
            yield flat[:end]
            flat = flat[-1] if len(flat) % 3 and end is None else ()


def _flat_stack(frame: FrameType | None) -> tuple[Any, ...]:
    flat: list[Any] = []
    for _ in range(_DEEPEST_STACK):
        if frame is None:
            break
        flat += frame.f_code, frame.f_lasti, frame.f_globals
        frame = frame.f_back
    return tuple(flat)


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
    code, module = frame.code, str(frame.module)
    file, qualname = code.co_filename, function_name(code)
    return Location(file, line, code.co_name, source, columns, module, qualname, cell_of(file))


def cell_of(file: str) -> str:
    """Return the name under which a notebook shows this file, or "" if it is no cell."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    name_of = getattr(getattr(get_shell(), "compile", None), "format_code_name", lambda _: None)
    label_and_name = name_of(file)
    return label_and_name[1] if label_and_name else ""
