"""Compiles the stand-in's C++ on demand, and keeps the library for later runs."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).with_name("cpp")
CACHE = Path(__file__).parents[2] / ".standin_cache"
FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-Wall", "-Wextra")


class UnavailableError(RuntimeError):
    """The stand-in cannot work on this machine. Its tests are skipped, with the reason."""


class BuildError(RuntimeError):
    """There is a compiler, and it failed."""


def built_library():
    """Return the path of the library for these sources and tools, compiled if it is new."""
    _check_platform()
    compiler = _find_compiler()
    library = CACHE / f"standin-{_fingerprint(compiler)}.so"
    if not library.exists():
        CACHE.mkdir(exist_ok=True)
        with FileLock(CACHE / "lock"):
            if not library.exists():  # another process may have built it while this one waited
                _compile(compiler, library)
    return library


def _check_platform():
    if sys.platform != "linux":
        raise UnavailableError(f"the stand-in needs Linux, and this is {sys.platform}")
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        raise UnavailableError(
            f"the stand-in needs a CPU build of torch, and this one is built for {accelerator}"
        )


def _find_compiler():
    command = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(command[0]) is None:
        raise UnavailableError(f"the stand-in needs a C++ compiler, and {command[0]} was not found")
    return command


def _fingerprint(compiler):
    """Hash all that the library depends on."""
    tools = (torch.__version__, torch.version.git_version, compiler, FLAGS)
    digest = hashlib.sha256(repr(tools).encode())
    for source in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compile(compiler, library):
    """Compile under another name first, so that no process loads half a library."""
    root = Path(torch.__file__).parent
    unfinished = library.with_suffix(".part")
    command = [
        *compiler,
        *FLAGS,
        *("-isystem", root / "include"),
        *("-idirafter", Path(sys.prefix) / "include"),  # where conda keeps torch's headers
        SOURCES / "standin.cpp",
        *("-L", root / "lib", "-lc10", "-ltorch_cpu"),
        *("-o", unfinished),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise BuildError(f"the stand-in did not compile:\n{result.stdout}{result.stderr}")
    sys.stderr.write(result.stderr)
    unfinished.replace(library)
