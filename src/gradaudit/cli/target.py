"""Loads the function that ``gradaudit check`` is pointed at."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from gradaudit.report.errors import UsageError
from gradaudit.report.settings import unknown_name


def build_target(target: str) -> tuple[Any, Any, str]:
    """Call ``file.py:build`` or ``module:build``. Return its loss, its parameters and its file."""
    source, colon, name = target.rpartition(":")
    if not colon or not name.isidentifier():
        source, name = target, "build"
    sys.argv = [source]  # the user's module may parse arguments
    is_file = source.endswith(".py") or "/" in source or "\\" in source
    module = _load_file(Path(source)) if is_file else _load_module(source)
    build = getattr(module, name, None)
    if not callable(build):
        own = [n for n, v in vars(module).items() if callable(v) and _defined_in(v, module)]
        problem = unknown_name("function", name, own) if own else f"no function {name!r}"
        raise UsageError(f"{source}: {problem}")
    result = build()
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UsageError(f"{name}() must return (loss_fn, params), not {type(result).__name__}")
    return result[0], result[1], getattr(module, "__file__", None) or ""


def _defined_in(item: object, module: ModuleType) -> bool:
    return getattr(item, "__module__", None) == module.__name__


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    path = path.resolve()
    sys.path[:0] = [str(path.parent), str(Path.cwd())]
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_audited"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _load_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"expected file.py:function or module:function, not {name!r}")
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise  # one of the module's own imports is missing
        raise UsageError(f"there is no module {name}") from None
