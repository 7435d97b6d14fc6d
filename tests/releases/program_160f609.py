"""Uses the whole public interface of the release at commit 160f609. Never edit it to pass.

It works in the current folder, and leaves a report of each kind there.
"""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from safetensors.torch import save_file

import gradaudit
from gradaudit import Finding, Report, UsageError, lab
from gradaudit.integrations.huggingface import WatchCallback as TrainerCallback
from gradaudit.integrations.lightning import WatchCallback as LightningCallback

torch.manual_seed(0)
w = torch.randn(4, 4, requires_grad=True)


def raises(kind, action):
    try:
        action()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def erased():
    return {"task": w.square().sum(), "extra": ((2.0**30 + w) - 2.0**30).sum()}


def weighted():
    return (w.detach().exp() * w).sum()


# audit, and the report
report = gradaudit.audit(loss_fn=erased, params={"w": w}, accept=None)
(finding,) = report.findings
assert isinstance(report, Report) and isinstance(finding, Finding)
assert (report.verdict, report.unchecked, report.coverage.weights) == ("mismatch", [], 16)
assert (finding.rule, finding.severity, finding.term) == ("phantom-gradient", "error", "extra")
assert (finding.parameters, finding.regions) == (["w"], {"w": [((0, 4), (0, 4))]})
assert finding.location.function == "erased" and "2.0**30" in finding.location.source
assert finding.error > 0 and finding.message and finding.evidence and finding.count == 1
assert (finding.step, finding.rank, finding.reason) == (None, None, None)
assert "error[phantom-gradient]" in str(report) and "<html" in report.to_html()
assert Report.load(report.to_json()) == report
Path("audit.json").write_text(report.to_json())
assert Report.load(source=Path("audit.json")) == report
assert Finding("detached", "error", "text", ["w"]).parameters == ["w"]
assert Report([finding], ["something"]).verdict == "mismatch"
assert isinstance(raises(UsageError, lambda: gradaudit.audit(w, [w])), ValueError)

# assert_consistent, and both ways to accept
error = raises(AssertionError, lambda: gradaudit.assert_consistent(weighted, [w]))
assert error.report.findings[0].rule == "detached"
entry = {"rule": "detached", "parameters": ["w"], "reason": "a weighting"}
accepted = gradaudit.assert_consistent(weighted, {"w": w}, accept=[entry])
assert [(f.severity, f.reason) for f in accepted.findings] == [("intended", "a weighting")]
Path("accepted.json").write_text(accepted.to_json())
gradaudit.assert_consistent(gradaudit.intended(reason="a weighting")(weighted), [w])
Path("pyproject.toml").write_text(
    '[[tool.gradaudit.accept]]\nrule = "detached"\nmodule = "__main__"\nreason = "settings"\n'
)
assert gradaudit.audit(weighted, [w]).findings[0].reason == "settings"
Path("pyproject.toml").unlink()


# audit_op, which passes all other keywords on
def reversed_gradient(x, reference, order):
    y = x * reference * order
    y.register_hook(torch.neg)
    return y


report = gradaudit.audit_op(reversed_gradient, torch.randn(3), reference=2, order=3, accept=None)
assert [(f.rule, f.parameters) for f in report.findings] == [("wrong-backward", ["inputs[0]"])]
Path("operator.json").write_text(report.to_json())

# watch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def train_without_zero_grad(**options):
    optimizer.zero_grad()
    with gradaudit.watch(model=model, optimizer=optimizer, **options) as run:
        for _ in range(3):
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    return run.report


heard = []
options = {"every": 1, "path": "watch.json", "max_memory": "1GB", "accept": None}
report = train_without_zero_grad(on_finding=heard.append, **options)
assert [f.rule for f in heard] == ["gradient-changed"] and heard[0].step == 1
assert report.coverage.steps == report.coverage.checks["audit"] == 3
assert report.ledger[0].steps == [0, 1, 2] and Report.load("watch.json") == report
raises(AssertionError, lambda: train_without_zero_grad(on_finding="raise"))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    train_without_zero_grad()
assert any(issubclass(w.category, UserWarning) and "gradaudit" in str(w.message) for w in caught)
for callback in (TrainerCallback(every=5), LightningCallback(path="unused.json")):
    raises(UsageError, lambda callback=callback: callback.report)

# diff
before = {"embed_tokens.weight": torch.randn(16, 4), "lm_head.weight": torch.randn(16, 4)}
after = {name: tensor.clone() for name, tensor in before.items()}
after["embed_tokens.weight"][[0, 9]] += 1
report = gradaudit.diff(before=before, after=after, used_tokens=[0, 1], accept=None)
assert [f.rule for f in report.findings] == ["idle-rows"] and report.movement[0].rows_moved == 2
Path("diff.json").write_text(report.to_json())

# the lab
board = torch.ones(4, 4, requires_grad=True)
assert lab.zero_loss(board, lab.life_step).item() == 0
assert lab.rotate_cycle(torch.ones(3, 2)).shape == (3, 2)
assert not lab.phantom_identity(board).any()

# the command
Path("losses.py").write_text(
    "import torch\ndef build():\n    w = torch.ones(2, requires_grad=True)\n    return w.sum, [w]\n"
)
Path("train.py").write_text(
    "import torch\nm = torch.nn.Linear(2, 1)\no = torch.optim.SGD(m.parameters(), lr=0.1)\n"
    "m(torch.ones(2)).sum().backward()\no.step()\n"
)
Path("tokens.txt").write_text("0\n1\n")
save_file(before, "a.safetensors")
save_file(after, "b.safetensors")
outputs = "--json out.json --html out.html --strict"
for line, status in {
    "--version": 0,
    "explain detached": 0,
    "report audit.json --html out.html --strict": 1,
    f"diff a.safetensors b.safetensors --used-tokens tokens.txt {outputs}": 1,
    f"check losses.py:build {outputs}": 0,
    f"run --every 1 --max-memory 1GB --check {outputs} train.py": 0,
    "lab --help": 0,
}.items():
    result = subprocess.run([sys.executable, "-m", "gradaudit", *line.split()], capture_output=True)
    assert result.returncode == status, (line, result.stderr)
assert json.loads(Path("out.json").read_text())["verdict"] == "consistent"
