"""The stand-in is built once and on demand, and a run says why when it cannot be."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests import standin
from tests.standin import build
from tests.support import ROOT

# Most of these start another process, so one pose is enough.
pytestmark = pytest.mark.standin("cuda")
FOLDER = Path(__file__).parent
COMPILER = os.environ.get("CXX") or "c++"


def run_pytest(*arguments, compiler=COMPILER):
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", *arguments],
        cwd=ROOT,
        env=os.environ | {"CXX": compiler},
        capture_output=True,
        text=True,
    )


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Build as a process would that has neither the library nor the device yet."""
    monkeypatch.setattr(build, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: None)


@pytest.fixture
def small_source(empty_cache, tmp_path, monkeypatch):
    """A header of a library that builds at once, and says so in a warning."""
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    (tmp_path / "standin.cpp").write_text('#include "part.h"\n')
    header = tmp_path / "part.h"
    header.write_text('#warning "compiling"\n')
    return header


def test_the_tests_of_the_stand_in_pass_as_mps():
    result = run_pytest("--standin", "mps", "--quirks", "late_copies", FOLDER)
    assert result.returncode == 0, result.stdout
    assert " passed" in result.stdout


def test_without_a_compiler_every_test_is_skipped():
    result = run_pytest("--standin", "cuda", "tests/test_layout.py", compiler="no-such-compiler")
    assert result.returncode == 0, result.stderr
    assert "needs a C++ compiler, and no-such-compiler was not found" in result.stdout
    assert " passed" not in result.stdout


def test_a_failing_compile_is_an_error_with_the_compilers_output():
    compiler = f"{COMPILER} -include no_such_header.h"
    result = run_pytest("--standin", "cuda", "tests/test_layout.py", compiler=compiler)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "did not compile" in result.stderr
    assert "no_such_header.h" in result.stderr


def test_an_unknown_quirk_is_an_error():
    result = run_pytest("--standin", "cuda", "--quirks", "tf32,atomic", "tests/test_layout.py")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "no quirk 'atomic'" in result.stderr


def test_it_is_unavailable_where_torch_has_an_accelerator():
    # The installed stand-in is just what a CUDA build of torch looks like.
    with pytest.raises(standin.UnavailableError, match="this one is built for cuda"):
        build.built_library()


def test_it_is_unavailable_on_other_platforms(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(standin.UnavailableError, match="needs Linux, and this is win32"):
        build.built_library()


def test_workers_that_start_together_compile_once(small_source, capsys):
    with ThreadPoolExecutor(3) as pool:
        builds = [pool.submit(build.built_library) for _ in range(3)]
    (library,) = {each.result() for each in builds}
    assert library.exists()
    assert capsys.readouterr().err.count("warning:") == 1


def test_a_new_source_or_torch_is_compiled_anew(small_source, monkeypatch):
    libraries = {build.built_library()}
    small_source.write_text("")
    libraries.add(build.built_library())
    monkeypatch.setattr(torch, "__version__", "99.0")
    libraries.add(build.built_library())
    assert len(libraries) == 3


@pytest.mark.slow
def test_it_compiles_without_a_warning(empty_cache, capsys):
    assert build.built_library().exists()
    assert capsys.readouterr().err == ""
