"""The package works when installed elsewhere. Its dependencies are borrowed from this Python."""

import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def run(*line, cwd):
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs_outside_the_checkout(tmp_path, source):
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
