"""Runs first in every Python process of a job, and hands it to gradaudit once it imports torch.

That Python may be an old one, or lack gradaudit. So this file stands alone, keeps to the syntax
of 3.7, and imports nothing slow.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

JOB_VARIABLE = "GRADAUDIT_JOB"
FOLDER_VARIABLE = "GRADAUDIT_JOB_FOLDER"
UNWATCHED_SUFFIX = ".unwatched"
ISOLATED = "it was started with -E, -I or -S"
_EMPTY_PATH_VARIABLE = "GRADAUDIT_PYTHONPATH_WAS_EMPTY"
_ENTRY_POINT = "gradaudit.cli.process_watch"  # of whichever gradaudit that Python has
# A run inside this one starts it, and it never trains.
_FOLDER_REMOVER = os.sep.join(("gradaudit", "cli", "startup", "remove_job_folder.py"))  # noqa: PTH118
_HERE = os.path.dirname(__file__)  # noqa: PTH120


class AfterImport:
    """Calls ``then`` when a top-level module has been imported, or at once if it already is."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then
        self._searching = False
        if name in sys.modules:
            then()
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Have the usual finders find the module, and notice when its loader is done."""
        if name != self._name or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                self.cancel()
                self._then()

            loader.exec_module = exec_module
        return spec


def path_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to set in an environment, so that a Python that starts in it runs this file."""
    path = environment.get("PYTHONPATH", "")
    if _HERE in path.split(os.pathsep):
        return {}
    return {
        "PYTHONPATH": _HERE + os.pathsep + path if path else _HERE,
        _EMPTY_PATH_VARIABLE: "" if path else "1",
    }


def follow_subprocesses(job: Mapping[str, str]) -> None:
    """Give the job's variables also to a Python that starts with an environment of its own."""
    popen: Any = sys.modules["subprocess"].Popen
    original = popen._execute_child

    def execute_child(self: Any, command: Any, *arguments: Any) -> None:
        executable, preexec_fn, close_fds, pass_fds, cwd, environment, *rest = arguments
        given = os.environ if environment is None else environment
        words = [str(word) for word in command] if isinstance(command, (list, tuple)) else []
        program = os.path.basename(words[0]) if words else ""  # noqa: PTH119
        is_python = program.lower().startswith("python")
        if is_python and skips_this_file(words[1:]):
            if not any(word.endswith(_FOLDER_REMOVER) for word in words):
                mark_unwatched(job[FOLDER_VARIABLE], words[0], ISOLATED)
        elif is_python or JOB_VARIABLE in given:
            completed = {**job, **given, **path_variables(given)}
            environment = environment if completed == dict(given) else completed
        options = executable, preexec_fn, close_fds, pass_fds, cwd, environment
        original(self, command, *options, *rest)

    popen._execute_child = execute_child


def mark_unwatched(folder: str, python: str, why: str) -> None:
    """Leave an unchecked item for the report. If the job has ended, there is none to add to."""
    path = folder + os.sep + os.urandom(8).hex() + UNWATCHED_SUFFIX
    try:
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:  # noqa: PTH123
            file.write(f"a process of {python}, which may have trained: {why}")
    except OSError:
        pass


def skips_this_file(arguments: list[str]) -> bool:
    for argument in arguments:
        if not argument.startswith("-") or argument.startswith(("-c", "-m")):
            return False
        if not argument.startswith(("--", "-W", "-X")) and set(argument) & set("EIS"):
            return True
    return False


def _follow_this_process(job: Mapping[str, str]) -> None:
    from importlib import import_module

    try:
        import_module(_ENTRY_POINT).follow_this_process(job[JOB_VARIABLE])
    except Exception as error:
        why = f"it imported torch, and could not load gradaudit ({error})"
        mark_unwatched(job[FOLDER_VARIABLE], sys.executable, why)


def _main() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    if os.environ.get(_EMPTY_PATH_VARIABLE) and os.environ.get("PYTHONPATH") != _HERE:
        # Without us, PYTHONPATH=$PYTHONPATH:src has an empty entry, for the current folder.
        sys.path.append("")
    if JOB_VARIABLE in os.environ and FOLDER_VARIABLE in os.environ:
        job = {name: os.environ[name] for name in (JOB_VARIABLE, FOLDER_VARIABLE)}
        AfterImport("torch", lambda: _follow_this_process(job))
        AfterImport("subprocess", lambda: follow_subprocesses(job))
    # Now the user's own. If there is none, Python expects the ImportError.
    del sys.modules[__name__]
    __import__(__name__)


if __name__ == "sitecustomize":
    _main()
