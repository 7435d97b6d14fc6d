import pytest
import torch

import gradaudit
from tests.support import assert_clean, is_marked, only_error


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, upstream):
        return upstream


def by_detach(x):
    return x + (x.round() - x).detach()


def by_hook(x):
    x = x.clone()
    x.register_hook(torch.neg)
    return x


def build(surrogate, fault=None):
    weight, x = torch.randn(4, 4, requires_grad=True), torch.randn(8, 4)

    def faulty(h):
        return h * h.detach().cos()  # cause

    def loss_fn():
        h = x @ weight
        h = surrogate(faulty(h) if fault == "before" else h)
        return (faulty(h) if fault == "after" else h).square().mean()

    return loss_fn, {"encoder.weight": weight}


@pytest.mark.parametrize("surrogate", [by_detach, Round.apply, by_hook])
def test_intended_excuses_its_cause_alone(surrogate):
    assert gradaudit.audit(*build(surrogate)).verdict == "mismatch"
    marked = gradaudit.intended("straight-through")(surrogate)
    report = gradaudit.audit(*build(marked))
    assert_clean(report)
    assert [(f.severity, f.reason) for f in report.findings] == [("intended", "straight-through")]
    for fault in ("before", "after"):
        assert is_marked(only_error(gradaudit.audit(*build(marked, fault)), "detached"))


@pytest.mark.parametrize(
    ("entry", "verdict"),
    [
        ({"rule": "detached", "module": __name__}, "consistent"),
        ({"rule": "detached", "parameters": ["encoder.*"]}, "consistent"),
        ({"rule": "detached", "parameters": "encoder"}, "consistent"),
        ({"rule": "detached", "parameters": ["decoder.*"]}, "mismatch"),
        ({"rule": "detached", "module": "_pytest"}, "mismatch"),
        ({"rule": "wrong-backward", "module": __name__}, "mismatch"),
    ],
)
def test_accept_entries(entry, verdict):
    report = gradaudit.audit(*build(by_detach), accept=[entry | {"reason": "by design"}])
    assert report.verdict == verdict


def test_accepting_weights_leaves_their_other_faults():
    accept = [{"rule": "wrong-backward", "parameters": ["*"], "reason": "by design"}]
    report = gradaudit.audit(*build(Round.apply, "after"), accept=accept)
    assert is_marked(only_error(report, "detached"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_entries_in_the_nearest_pyproject(tmp_path, monkeypatch, encoding):
    entry = '[[tool.gradaudit.accept]]\r\nrule="detached"\nparameters=["encoder"]\nreason="café"'
    (tmp_path / "pyproject.toml").write_bytes(entry.encode(encoding))
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    assert gradaudit.assert_consistent(*build(by_detach)).findings[0].reason == "café"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[tool.gradaudit.acept]]", "did you mean 'accept'"),
        ("[[tool.grad-audit.accept]]", "misspelling"),
        ('[[tool.gradaudit.accept]]\nrule="detatched"\nreason="r"', "did you mean 'detached'"),
        ('[[tool.gradaudit.accept]]\nmodul="m"', "did you mean 'module'"),
        ('[[tool.gradaudit.accept]]\nrule="detached"\nmodule="m"', "needs a reason"),
        ('[[tool.gradaudit.accept]]\nrule="detached"\nreason="r"', "module or parameters"),
        ("[tool.gradaudit", "cannot read the settings"),
    ],
)
def test_bad_settings_are_named(tmp_path, monkeypatch, text, message):
    (tmp_path / "pyproject.toml").write_text(text)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gradaudit.UsageError, match=message):
        gradaudit.audit(*build(by_detach))


def test_intended_needs_a_reason():
    with pytest.raises(gradaudit.UsageError, match="needs a reason"):
        gradaudit.intended(by_detach)


def test_intended_does_not_break_a_full_graph():
    def marked(x):
        with gradaudit.intended("straight-through"):
            return by_detach(x)

    compiled, x = torch.compile(marked, backend="eager", fullgraph=True), torch.randn(4)
    assert torch.equal(compiled(x), by_detach(x))
    assert_clean(gradaudit.audit(*build(compiled)))


def test_assert_consistent_shows_the_report():
    with pytest.raises(AssertionError, match=r"error\[detached\]") as raised:
        gradaudit.assert_consistent(*build(by_detach))
    assert raised.value.report.verdict == "mismatch"
