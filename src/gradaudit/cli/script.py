"""Runs a script or module the way that ``python`` would."""

import builtins
import pkgutil
import runpy
import sys
import threading
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from signal import Signals
from types import ModuleType

from gradaudit.report.command_line import without_attached_values
from gradaudit.report.errors import UsageError


@dataclass
class Ending:
    """How a script or a program has ended."""

    error: BaseException | None = None
    signal: int | None = None  # that killed a program

    @property
    def code(self) -> object:
        """What to give ``SystemExit`` so that Python ends as it would have."""
        if isinstance(self.error, SystemExit):
            return self.error.code
        return None if self.error is None else 1

    @property
    def failed(self) -> bool:
        return self.code not in (None, 0) or self.signal is not None

    @property
    def failure(self) -> type[BaseException] | None:
        return type(self.error) if self.error is not None and self.failed else None

    @property
    def cause(self) -> str:
        """The name of the exception or signal, if it has failed."""
        if self.signal is not None:
            return next((s.name for s in Signals if s == self.signal), f"signal {self.signal}")
        return self.failure.__name__ if self.failure else ""


class Script:
    def __init__(self, arguments: list[str]) -> None:
        self.command = arguments
        self._is_module = arguments[0] == "-m"
        if self._is_module and len(arguments) == 1:
            raise UsageError("-m needs the name of a module")
        self._name, *self._arguments = arguments[self._is_module :]
        shown = without_attached_values(self._name)
        if self._name.startswith("-"):
            raise UsageError(f"no such option: {shown}; see gradaudit run --help")
        self._path = Path(self._name).absolute()
        if not self._is_module and not self._path.exists():
            raise UsageError(f"there is no file {shown}, and no such program on PATH")
        # A folder or a zip file, with a __main__.py.
        self._is_package = not self._is_module and pkgutil.get_importer(str(self._path)) is not None
        self._take_first_place_on_path()
        if self._is_module and find_spec(self._name.partition(".")[0]) is None:
            raise UsageError(f"there is no module {shown}")

    def run(self) -> Ending:
        """Run it to its end, with its threads. Its module stays, for handlers that run at exit."""
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.modules["__main__"], self._own_main = main, sys.modules["__main__"]
        sys.modules["__mp_main__"] = main  # its name in the pickles of spawned processes
        sys.argv = ["-m" if self._is_module else self._name, *self._arguments]
        ending = Ending()
        try:
            self._execute(main)
        except BaseException as error:
            ending.error = error
        if ending.error is not None and not isinstance(ending.error, SystemExit):
            try:
                _show(ending.error)
            except SystemExit as leaving:  # the script's hook chooses the status
                ending.error = leaving
            except Exception:
                sys.__excepthook__(*sys.exc_info())
        threading._shutdown()  # type: ignore[attr-defined]  # as multiprocessing waits for them
        return ending

    def _take_first_place_on_path(self) -> None:
        if self._is_package:
            first = self._path
        else:
            first = Path.cwd() if self._is_module else self._path.resolve().parent
        if not sys.flags.safe_path:
            sys.path[0] = str(first)
        elif self._is_package:
            sys.path.insert(0, str(first))

    def _execute(self, main: ModuleType) -> None:
        if self._is_module or self._is_package:
            name = self._name if self._is_module else "__main__"
            # The function that Python itself calls. The public ones put the old module back.
            runpy._run_module_as_main(name, self._is_module)  # type: ignore[attr-defined]
            return
        path = str(self._path)
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _show(error: BaseException) -> None:
    """Through the script's own hook, if it has set one, and without our frames."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals.get("__name__") == __name__:
        trace = trace.tb_next
    error = error.with_traceback(trace)
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, trace
    sys.excepthook(type(error), error, trace)
