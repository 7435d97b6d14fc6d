import os
import sys
from pathlib import Path

import pytest
import torch

# Tests run two at a time; and ninja and the gradaudit command live beside the interpreter.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
torch.set_num_threads(1)
pytest.register_assert_rewrite("tests.support", "tests.fixtures.training", "tests.fixtures.loops")


def pytest_addoption(parser):
    parser.addoption("--device", help="default device for tensors, such as cuda")


@pytest.fixture(autouse=True)
def _seeded_on_device(request):
    device = request.config.getoption("--device")
    torch.manual_seed(0)
    if device is not None:
        torch.set_default_device(device)
