import gc
import os
import re
import sys
import tempfile
from io import FileIO
from pathlib import Path
from traceback import extract_tb

import pytest
import torch

import gradaudit
from gradaudit.tape.memory import spare
from tests import standin
from tests.fixtures.devices import choose_device, run_device

# Tests run two at a time; and ninja and the gradaudit command live beside the interpreter.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for the fixture ``repeatable``
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
torch.set_num_threads(1)
# A warning that torch gives once would fail whichever test a worker happens to run first.
torch.set_warn_always(True)
pytest.register_assert_rewrite("tests.support", "tests.fixtures.training", "tests.fixtures.loops")
WHY_NO_STANDIN = pytest.StashKey[str]()
# How the stand-in refuses what it lacks, and how torch does for a backend without kernels.
GAPS = {
    r"the stand-in lacks [^\n]+": r"\g<0>",
    r"from the 'Sparse\w+' backend": "the stand-in lacks sparse tensors",
    r"MPS framework doesn't support float64": "MPS lacks float64",
}


def pytest_addoption(parser):
    parser.addoption("--device", help="default device for tensors, such as cuda")
    parser.addoption("--spill", action="store_true", help="keep every stored tensor on disk")
    parser.addoption("--standin", choices=standin.POSES, help="run on a stand-in for this device")
    parser.addoption("--quirks", default="", help=f"some of {','.join(standin.QUIRKS)}")


def pytest_configure(config):
    """Install the stand-in before any test module is imported, and make it the run's device."""
    pose = config.getoption("--standin")
    quirks = [name for name in config.getoption("--quirks").split(",") if name]
    choose_device(pose or config.getoption("--device"))
    if pose is None:
        if quirks:
            raise pytest.UsageError("--quirks needs --standin")
        return
    if config.getoption("--device") not in (None, pose):
        raise pytest.UsageError("--standin sets the device: leave out --device")
    try:
        standin.install(pose, quirks)
    except standin.UnavailableError as error:
        config.stash[WHY_NO_STANDIN] = str(error)
    except (standin.BuildError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None
    else:
        config.option.device = pose


def _reason_to_skip(item):
    """Say what this run lacks for the test, or return None."""
    config = item.config
    if WHY_NO_STANDIN in config.stash:
        return config.stash[WHY_NO_STANDIN]
    pose = config.getoption("--standin")
    for marker in item.iter_markers("standin"):
        poses = marker.args or standin.POSES
        if pose not in poses:
            return f"needs --standin {' or '.join(poses)}"
    for marker in item.iter_markers("accelerator"):
        if run_device() == "cpu":
            return "needs a device: pass --device or --standin"
        if marker.args and run_device() not in marker.args:
            return f"needs a device of type {' or '.join(marker.args)}"
    if pose is not None and (marker := item.get_closest_marker("needs")):
        return f"the stand-in lacks {marker.args[0]}"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if reason := _reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip a test whose own code meets a gap of the stand-in, and name the gap."""
    try:
        return (yield)
    except (NotImplementedError, TypeError) as error:
        for pattern, reason in GAPS.items():
            if (gap := re.search(pattern, str(error))) and _was_called_by_the_test(error):
                pytest.skip(gap.expand(reason))
        raise


def _was_called_by_the_test(error):
    """Whether the failing operator was the test's own. gradaudit's modes only pass those on."""
    files = [Path(frame.filename) for frame in extract_tb(error.__traceback__)]
    ours = [path for path in files if not path.is_relative_to(sys.prefix)]
    callers = [path for path in ours if not path.name.endswith(("listeners.py", "interrupts.py"))]
    return not callers[-1].is_relative_to(Path(gradaudit.__file__).parent)


@pytest.fixture(autouse=True, scope="module")
def _without_old_objects():
    """A watch searches the heap for optimizers, and the libraries of other tests make it huge."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded_on_device(request):
    device = request.config.getoption("--device")
    torch.manual_seed(0)
    if device is not None and "default_device_is_the_host" not in request.keywords:
        torch.set_default_device(device)
    yield
    if device is not None:
        torch.set_default_device(None)


@pytest.fixture(scope="session")
def device():
    """The type of the run's device, such as "cuda" or "cpu"."""
    return run_device()


@pytest.fixture
def repeatable(device, monkeypatch):
    """A GPU's kernels add in any order, so that even two plain runs differ in their last bits."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    torch.use_deterministic_algorithms(device != "cpu")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def without_tf32():
    """On a GPU, convolutions and recurrent layers round their factors to TF32 by default."""
    cudnn = torch.backends.cudnn
    with cudnn.flags(
        cudnn.enabled, cudnn.benchmark, deterministic=cudnn.deterministic, allow_tf32=False
    ):
        yield


@pytest.fixture
def everything_spilled(monkeypatch):
    monkeypatch.setattr("gradaudit.tape.memory.budget.SMALLEST_SPILLED_BYTES", 1)
    monkeypatch.setattr("gradaudit.tape.memory.budget.BYTES_BEFORE_MEASURING", 0)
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
