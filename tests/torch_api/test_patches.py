import ast
import subprocess
import sys
import warnings
from contextlib import ExitStack, nullcontext

import pytest
import torch

import gradaudit
from gradaudit.torch_api import function_hooks, patches, self_check
from gradaudit.torch_api.patches import Attribute, Patch, applied
from tests.fixtures.torch_state import global_state
from tests.fixtures.training import seeded_toy, task_loss, train, watched
from tests.support import ROOT


@pytest.fixture
def run_once():
    """A model and its optimizer, after torch has done what it does on first use."""
    model = seeded_toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watched(model, optimizer):
        train(model, optimizer, 1)
    gradaudit.audit(lambda: task_loss(model), model)
    return model, optimizer


def harmless(patch):
    if isinstance(patch.value, Attribute):
        return lambda original: lambda *args, **kwargs: original(*args, **kwargs)
    return lambda *_: None


@pytest.mark.parametrize("patch", list(Patch), ids=lambda patch: patch.name)
def test_each_patch_shows_in_torch_and_is_undone(patch):
    before = global_state()
    given = {Patch.FUNCTION_LOOKUP: lambda _: lambda cls, name: type.__getattribute__(cls, name)}
    with applied({patch: given.get(patch) or harmless(patch)}):
        assert global_state() != before
    assert global_state() == before


@pytest.mark.parametrize("leaving", [None, ZeroDivisionError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("entry", ["audit", "watch"])
def test_every_exit_undoes_everything(run_once, entry, leaving):
    model, optimizer = run_once

    def loss_fn():
        loss = task_loss(model)
        if leaving:
            raise leaving
        return loss

    before = global_state()
    with pytest.raises(leaving) if leaving else nullcontext():
        if entry == "audit":
            gradaudit.audit(loss_fn, model)
        else:
            with watched(model, optimizer):
                train(model, optimizer, 2, extra=lambda step: loss_fn() if step else 0)
    assert global_state() == before


def test_a_watch_that_cannot_apply_one_patch_applies_none(run_once, monkeypatch):
    monkeypatch.delattr(torch._dynamo.eval_frame, "_maybe_set_eval_frame")
    before = global_state()
    message = "does not support torch .* has no torch._dynamo.eval_frame._maybe_set_eval_frame"
    with pytest.raises(gradaudit.UsageError, match=message), watched(*run_once):
        pass
    assert global_state() == before


def test_two_watches_may_end_in_either_order(run_once):
    before = global_state()
    first, second = ExitStack(), ExitStack()
    first.enter_context(watched(*run_once))
    second.enter_context(watched(*run_once))
    first.close()
    second.close()
    assert global_state()["functions"] == before["functions"]


def test_a_filter_that_the_user_adds_meanwhile_stays():
    with warnings.catch_warnings():
        with applied({Patch.GLOBAL_HOOK_WARNING: None}):
            warnings.filterwarnings("ignore", "the user's own")
        assert warnings.filters[0][1].pattern == "the user's own"


def test_a_torch_without_a_private_name_is_named():
    program = "import torch, gradaudit; del torch._C._DisableAutocast; gradaudit.audit"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f"support torch {torch.__version__}: it has no torch._C._Disable" in result.stderr


def test_a_patch_that_hears_nothing_is_named(monkeypatch):
    function_hooks.require_function_hook_works.cache_clear()
    monkeypatch.setattr(function_hooks, "applied", lambda _: patches.applied({}))
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(gradaudit.UsageError, match="custom autograd Function cannot be observed"):
        gradaudit.audit(w.sum, [w])


def test_the_self_check_knows_each_private_import():
    for path in (ROOT / "src" / "gradaudit" / "torch_api").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Attribute) and ast.unparse(node).startswith("_C."):
                names = [f"torch.{ast.unparse(node)}"]
            for name in (name for name in names if "._" in name):
                assert any(known.startswith(name) for known in self_check.PRIVATE_NAMES), name
