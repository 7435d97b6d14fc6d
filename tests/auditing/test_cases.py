import ast
import runpy
from pathlib import Path

import pytest
import torch

import gradaudit
from tests import standin
from tests.fixtures.devices import require_checkpoints_to_repeat_draws, run_device
from tests.support import ROOT, assert_clean, culprits, errors, only_error

FILES = sorted((ROOT / "tests" / "cases").rglob("*.py"))
OPERATORS = [path for path in FILES if "def build_op(" in path.read_text()]
CASES = [path for path in FILES if path not in OPERATORS]
REPAIRED = [path for path in CASES if "def build_fixed" in path.read_text()]


def load(name):
    case = runpy.run_path(str(next(path for path in FILES if path.stem == name)))
    if case.get("HOST_ONLY"):
        torch.set_default_device(None)
    return case


def acceptable_lines(path: Path):
    text = path.read_text()
    marked = {n for n, line in enumerate(text.splitlines(), 1) if line.endswith("# cause")}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ClassDef) and marked & set(range(node.lineno, node.end_lineno + 1)):
            marked |= set(range(node.lineno, node.end_lineno + 1))
    return marked


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_verdict_culprits_and_line(path):
    case = load(path.stem)
    if (
        path.stem == "bf16_embedding_sum_stalls"
        and run_device() == "cuda"
        and not standin.is_installed()
    ):
        case |= {"EXPECT": "consistent", "CULPRITS": []}  # CUDA's kernel sums in float32
    report = gradaudit.audit(*case["build"]())
    # Where an inconclusive verdict would do, we still expect to name the fault.
    assert report.verdict == case["EXPECT"].replace("not consistent", "mismatch"), str(report)
    assert culprits(report) == set(case["CULPRITS"])
    for finding in errors(report):
        assert Path(finding.location.file) == path
        assert finding.location.line in acceptable_lines(path)


@pytest.mark.parametrize("path", OPERATORS, ids=lambda path: path.stem)
def test_operators_on_ten_seeds(path):
    case = load(path.stem)
    for seed in range(10):
        fn, inputs = case["build_op"](seed)
        report = gradaudit.audit_op(fn, *inputs)
        assert report.verdict == case["EXPECT"], str(report)
        assert all(finding.location.line in acceptable_lines(path) for finding in errors(report))
        if "build_op_fixed" in case:
            fn, inputs = case["build_op_fixed"](seed)
            assert_clean(gradaudit.audit_op(fn, *inputs))


@pytest.mark.parametrize("path", REPAIRED, ids=lambda path: path.stem)
def test_repaired_form_is_consistent(path):
    if path.stem == "checkpoint_redraws_dropout":
        require_checkpoints_to_repeat_draws()
    assert_clean(gradaudit.audit(*load(path.stem)["build_fixed"]()))


@pytest.mark.parametrize(
    ("case", "name", "features"),
    [
        ("fused_loss_ignores_upstream", "FusedLoss", 2),
        ("per_token_weights_use_first", "TokenLoss", 1),
    ],
)
def test_audit_op_finds_a_misread_upstream_gradient(case, name, features):
    apply = load(case)[name].apply
    inputs = [*(torch.randn(5, 5) for _ in range(features)), torch.randint(5, (5,))]
    only_error(gradaudit.audit_op(apply, *inputs, False), "wrong-backward")
    assert_clean(gradaudit.audit_op(apply, *inputs, True))


def test_audit_op_finds_a_reversed_gradient():
    report = gradaudit.audit_op(load("gradient_reversal")["Flip"].apply, torch.randn(4, 3))
    assert only_error(report, "wrong-backward").parameters == ["inputs[0]"]


def test_audit_op_finds_a_kernel_that_overwrites_its_input():
    apply = load("kernel_overwrites_saved_output")["BufferReusingLoss"].apply
    inputs = torch.randn(8, 5), torch.randint(5, (8,))
    only_error(gradaudit.audit_op(apply, *inputs, False), "wrong-backward")
    assert_clean(gradaudit.audit_op(apply, *inputs, True))


def test_audit_op_accepts_an_implicit_gradient():
    apply = load("honest_bisection_root")["CubicRoot"].apply
    assert_clean(gradaudit.audit_op(apply, torch.randn(16)))


@pytest.mark.parametrize(
    ("case", "phrases"),
    [
        ("gradient_reversal", ["gradient reversal, by a factor of -1"]),
        ("policy_ratio_zero_loss", ["policy ratio"]),
        ("quantiser_straight_through", ["straight-through", "detached target"]),
        ("fused_loss_ignores_upstream", ["4 times the derivative"]),
    ],
)
def test_well_known_mismatches_are_named(case, phrases):
    report = str(gradaudit.audit(*load(case)["build"]()))
    assert all(phrase in report for phrase in phrases), report


def test_a_detached_weighting_is_named_and_a_detached_addend_is_not():
    w = torch.randn(5, requires_grad=True)
    factor = gradaudit.audit(lambda: (w.detach().exp() * w).sum(), [w])
    addend = gradaudit.audit(lambda: (w.detach().exp() + w).sum(), [w])
    assert "detached weighting" in only_error(factor, "detached").advice
    assert not only_error(addend, "detached").advice
