import gc
import os
import sys
import tempfile
from io import FileIO
from pathlib import Path

import pytest
import torch

from gradaudit.numerics import thresholds
from gradaudit.tape.memory import spare

# Tests run two at a time; and ninja and the gradaudit command live beside the interpreter.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
torch.set_num_threads(1)
pytest.register_assert_rewrite("tests.support", "tests.fixtures.training", "tests.fixtures.loops")


def pytest_addoption(parser):
    parser.addoption("--device", help="default device for tensors, such as cuda")
    parser.addoption("--spill", action="store_true", help="keep every stored tensor on disk")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each line of longest.txt is the beginning of some tests' ids."""
    lines = Path(__file__).with_name("longest.txt").read_text().splitlines()[1:]
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(tuple(lines)):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.long)


@pytest.fixture(autouse=True, scope="module")
def _without_old_objects():
    """A watch searches the heap for optimizers, and the libraries of other tests make it huge."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded_on_device(request):
    device = request.config.getoption("--device")
    torch.manual_seed(0)
    if device is not None:
        torch.set_default_device(device)


@pytest.fixture
def everything_spilled(monkeypatch):
    monkeypatch.setattr(thresholds, "SMALLEST_SPILLED_BYTES", 1)
    monkeypatch.setattr(thresholds, "BYTES_BEFORE_MEASURING", 0)
    monkeypatch.setattr(spare, "spare_memory", lambda device: 0)


@pytest.fixture
def full_disk(everything_spilled, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: FileIO("/dev/full", "r+"))


@pytest.fixture(autouse=True)
def _spilled_on_request(request):
    if request.config.getoption("--spill") and "needs_room" not in request.keywords:
        request.getfixturevalue("everything_spilled")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    """After a kernel's assertion every later test would fail. A worker that ends is replaced."""
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
