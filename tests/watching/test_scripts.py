"""Each script for one process in tests/runs gets its label's verdict and line, and its output."""

import subprocess
import sys

import pytest
import torch
import torch._functorch.config

from gradaudit import Report
from tests.fixtures.on_ranks.launch import torchrun
from tests.fixtures.scripts import assert_is_as_labelled, labels, run_here
from tests.support import ROOT, command

RUNS = ROOT / "tests" / "runs"
FOLDERS = ("loop", "stacks", "every-step", "guard")
SCRIPTS = sorted(path for name in FOLDERS for path in RUNS.glob(f"{name}/*.py"))
FORMS = [(script, False) for script in SCRIPTS]
FORMS += [(script, True) for script in SCRIPTS if '"--fixed"' in script.read_text()]
# They are about signals, imports or the end of a process.
NEED_A_PROCESS = {
    "honest_environment_set_before_import",
    "honest_excepthook_saves",
    "honest_lightning_sigterm",
    "honest_chained_sigterm_handler",
    "honest_pickles_own_class_at_exit",
    "penalty_detached_then_hard_exit",
}
TAKE_LONG = {
    "honest_compiled_dropout_differs_from_eager",
    "honest_compiled_dropout_on_ranks",
    "kernel_offset_wraps_on_long_input",
    "log_of_zero_late",
    "step_never_called",
}
# Their repaired forms too change the process for good.
REPLACE_A_KERNEL = {"builtin_backward_misreads_layout"}


def by_command(script, arguments, folder):
    line = [sys.executable, script, *arguments]
    saved = folder / "report.json"
    result = command("run", "--json", saved, *labels(script)["OPTIONS"], *line[1:], cwd=folder)
    if "print(" in script.read_text():
        plain = subprocess.run(line, cwd=folder, capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (plain.returncode, plain.stdout), result.stderr
    return Report.load(saved)


def on_ranks(script, arguments, folder):
    saved, label = folder / "report.json", labels(script)
    line = "-m", "gradaudit", "run", "--json", saved, *label["OPTIONS"], script, *arguments
    torchrun(*line, ranks=label["RANKS"])
    return Report.load(saved)


def in_this_process(script, arguments):
    options = dict([labels(script)["OPTIONS"]] if labels(script)["OPTIONS"] else [])
    every, action = int(options.get("--every", 0)) or None, options.get("--guard")
    output, report = run_here(script, arguments, every=every, action=action)
    assert not (action and report.refused), str(report)
    assert not output or output == run_here(script, arguments, watching=False)[0]
    return report


@pytest.fixture(autouse=True)
def torch_and_accelerate_as_new():
    from accelerate.state import AcceleratorState, GradientState

    with torch._functorch.config.patch(activation_memory_budget=1.0):
        yield
    torch.compiler.reset()
    if "addcmul_" in vars(torch.Tensor):
        del torch.Tensor.addcmul_
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def marks_of(script):
    text = script.read_text()
    ranks = labels(script).get("RANKS", 1)
    starts_processes = script.stem in NEED_A_PROCESS | REPLACE_A_KERNEL or ranks > 1
    marks = [pytest.mark.slow] if starts_processes or script.stem in TAKE_LONG else []
    if 'accelerator="cpu"' in text or "shuffle=True" in text:
        marks.append(pytest.mark.default_device_is_the_host)
    if script.stem == "honest_compiled_dropout_differs_from_eager":
        marks.append(pytest.mark.needs("Inductor"))
    return marks


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize(
    ("script", "fixed"),
    [pytest.param(s, fixed, id=s.stem + "-fixed" * fixed, marks=marks_of(s)) for s, fixed in FORMS],
)
def test_script(script, fixed, tmp_path):
    arguments = ["--fixed"] * fixed
    if labels(script).get("RANKS", 1) > 1:
        report = on_ranks(script, arguments, tmp_path)
    elif script.stem in REPLACE_A_KERNEL or (script.stem in NEED_A_PROCESS and not fixed):
        report = by_command(script, arguments, tmp_path)
    else:
        report = in_this_process(script, arguments)
    assert_is_as_labelled(script, fixed, report)
