"""In a notebook a finding names the cell, and none of the frames that run the cell."""

import subprocess
import sys

from gradaudit import Report

CELLS = [
    "import torch, gradaudit; model = torch.nn.Linear(4, 1)",
    "def loss():\n    return model.weight.detach().square().sum() + model.weight.sum()",
    """optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with gradaudit.watch(model, optimizer, on_finding=id, path="report.json"):
    loss().backward()
    optimizer.step()""",
]
PROGRAM = f"""
from IPython.core.interactiveshell import InteractiveShell

for cell in {CELLS!r}:
    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
"""


def test_a_finding_names_its_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True)
    report = Report.load(tmp_path / "report.json")
    (error,) = (finding for finding in report.findings if finding.rule == "detached")
    assert [str(place) for place in (error.location, *error.callers)] == ["In[2]:2", "In[3]:3"]
    assert "In[2]:2, in loss()" in str(report) and "ipython" not in str(error).lower()
