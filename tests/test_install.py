"""The package works when installed elsewhere. Its dependencies are borrowed from this Python."""

import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow
SUITE = """
import sys

import pytest


def test_light(pytestconfig):
    assert pytestconfig.pluginmanager.get_plugin("gradaudit").__file__.startswith(sys.prefix)
    assert "torch" not in sys.modules


@pytest.mark.parametrize("is_faulty", [False, True])
def test_loss(is_faulty):
    import torch

    x = torch.randn(3, requires_grad=True)
    (x * (x.detach() if is_faulty else x)).sum().backward()
"""


def run(*line, cwd):
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_and_plugin_work_outside_the_checkout(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, cwd=ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    scripts = tmp_path / "env" / "bin"
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    run(scripts / "pip", "install", "--no-deps", requirement, cwd=tmp_path)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(scripts / "python", "-c", "import gradaudit as g; print(g.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))
    assert "error[phantom-gradient]" in run(scripts / "gradaudit", "demo", cwd=tmp_path)

    (tmp_path / "test_loss.py").write_text(SUITE)
    # A program may import gradaudit before it starts pytest, and may turn warnings into errors.
    start = (
        "import gradaudit, pytest; raise SystemExit(pytest.main(['-W', 'error', '-k', 'light']))"
    )
    assert "1 passed" in run(scripts / "python", "-c", start, cwd=tmp_path)
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run(scripts / "python", "-m", "pytest", "--gradaudit", "-k", "not light", cwd=tmp_path)
    assert "error[detached]" in failure.value.stdout
    assert "gradaudit: 1 consistent, 1 mismatch" in failure.value.stdout
