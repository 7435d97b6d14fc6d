"""Runs a script or module the way that ``python`` would."""

import runpy
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

from gradaudit.report.errors import UsageError

_INTERRUPTED = 130


class Script:
    def __init__(self, arguments: list[str]) -> None:
        self._is_module = arguments[0] == "-m"
        if self._is_module and len(arguments) == 1:
            raise UsageError("-m needs the name of a module")
        self._name, *self._arguments = arguments[self._is_module :]
        if self._name.startswith("-"):
            raise UsageError(f"no such option: {self._name}; see gradaudit run --help")
        if not self._is_module and not Path(self._name).exists():
            raise UsageError(f"there is no file {self._name}")
        sys.path.insert(
            0, str(Path.cwd() if self._is_module else Path(self._name).resolve().parent)
        )
        if self._is_module and find_spec(self._name.partition(".")[0]) is None:
            raise UsageError(f"there is no module {self._name}")

    def run(self) -> int:
        """Return the status that Python would have exited with."""
        sys.argv = [self._name, *self._arguments]
        try:
            if self._is_module:
                runpy.run_module(self._name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(str(Path(self._name).absolute()), run_name="__main__")
        except SystemExit as leaving:
            if leaving.code is None or isinstance(leaving.code, int):
                return leaving.code or 0
            print(leaving.code, file=sys.stderr)
            return 1
        except BaseException as error:
            trace = error.__traceback__
            while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
                trace = trace.tb_next
            traceback.print_exception(type(error), error, trace)
            return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0
