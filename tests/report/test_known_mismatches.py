"""The list of known mismatches: each entry in the real library, and what no entry may cover."""

import importlib
import inspect
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gradaudit
from gradaudit.report import acceptance, known_mismatches
from gradaudit.report.known_mismatches import NEVER_KNOWN, find_known_mismatch
from gradaudit.report.rules import RULES
from tests.fixtures import deliberate_mismatches as libraries
from tests.fixtures.deliberate_mismatches import LOSSES, RUNS
from tests.fixtures.training import nothing
from tests.integrations.test_pytest_plugin import run_pytest
from tests.support import assert_clean, command, is_marked, only_error

ENTRIES = known_mismatches.known_mismatches()
IN_CI = ("torch", "trl", "peft", "transformers")
ON_RANKS_ONLY = "opacus.optimizers.ddpoptimizer"
DORA = "peft.tuners.lora.dora"
LISTED = (
    "weight=weight, lora_weight=lora_weight.detach(), scaling=scaling, adapter_name=adapter_name"
)
SCALE = "mag_norm_scale = (magnitude / weight_norm).view(1, -1)"


def intended(report):
    return [finding for finding in report.findings if finding.severity == "intended"]


def guarded(train, model):
    with gradaudit.guard(model, on_finding=nothing) as guard:
        train()
    assert not guard.report.refused, str(guard.report)
    return guard.report


def with_settings(text, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text(text)
    monkeypatch.chdir(tmp_path)


def test_entries_are_well_formed():
    assert len(set(ENTRIES)) == len(ENTRIES)
    assert {entry.rule for entry in ENTRIES} <= RULES.keys() - set(NEVER_KNOWN)
    assert {entry.distribution for entry in ENTRIES} == LOSSES.keys() | RUNS.keys()
    assert all(entry.inside for entry in ENTRIES if entry.line.startswith("with "))


@pytest.mark.parametrize(
    "distribution",
    [pytest.param(d, marks=() if d in IN_CI else pytest.mark.slow) for d in LOSSES | RUNS],
)
def test_the_real_library_meets_each_entry_and_is_consistent(distribution, monkeypatch):
    met = set()

    def find_and_note(rule, scopes):
        met.add(entry := find_known_mismatch(rule, scopes))
        return entry

    monkeypatch.setattr(acceptance, "find_known_mismatch", find_and_note)
    for cases, judge in ((LOSSES, gradaudit.audit), (RUNS, guarded)):
        for name, build in cases.get(distribution, {}).items():
            torch.manual_seed(0)
            with warnings.catch_warnings(action="ignore"):
                report = judge(*build())
            assert report.verdict == "consistent" and intended(report), f"{name}\n{report}"
    own = [e for e in ENTRIES if e.distribution == distribution and e.module != ON_RANKS_ONLY]
    assert [entry for entry in own if entry not in met] == []


@pytest.mark.slow
def test_opacus_on_two_ranks(tmp_path):
    launch = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    script, path = "tests/fixtures/private_on_ranks.py", tmp_path / "report.json"
    result = command("run", "--guard", "stop", "--json", path, *launch, script)
    assert result.returncode == 0, result.stderr
    modules = {finding.location.module for finding in intended(gradaudit.Report.load(path))}
    assert modules == {"opacus.optimizers.optimizer", ON_RANKS_ONLY}


def dora_run(**options):
    loss_fn, model = libraries.dora(**options)
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for _ in range(5):
            optimizer.zero_grad()
            loss_fn().backward()
            optimizer.step()

    return train, model


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(dora_run, id="DoRA"),
        pytest.param(lambda: dora_run(kind="transposed", dropout=0.1), id="DoRA as on GPT-2"),
        pytest.param(lambda: libraries.policy_run("GRPO"), id="GRPO"),
        pytest.param(lambda: libraries.opacus_run(steps=40), id="Opacus", marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("repeatable")
def test_a_guard_lets_it_train_bit_for_bit(build):
    train, plain = build()
    before = [parameter.clone() for parameter in plain.parameters()]
    train()
    torch.manual_seed(0)
    train, model = build()
    report = guarded(train, model)
    assert_clean(report)
    assert len(intended(report)) == 1
    assert all(map(torch.equal, plain.parameters(), model.parameters()))
    assert not all(map(torch.equal, before, model.parameters()))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
def test_an_edit_beside_opacus_is_an_error_and_no_step_of_it_passes():
    model, optimizer, train = libraries.private_training(steps=6)

    def edit(_):
        optimizer.params[0].grad[0, 0] += 1  # cause

    optimizer.attach_step_hook(edit)
    with gradaudit.guard(model, action="skip", on_finding=nothing) as guard:
        train()
    assert is_marked(only_error(guard.report, "gradient-changed"))
    assert [finding.location.function for finding in intended(guard.report)] == ["add_noise"]
    assert len(guard.report.refused) == 6


@pytest.mark.slow
def test_the_plugin_passes_it(tmp_path):
    (tmp_path / "test_sample.py").write_text(
        "import torch\n"
        "def test_sample():\n"
        "    logits = torch.randn(4, 4, requires_grad=True)\n"
        "    torch.nn.functional.gumbel_softmax(logits, hard=True)[:, 0].sum().backward()\n"
    )
    result = run_pytest(tmp_path, "--gradaudit")
    assert result.returncode == 0 and "1 consistent" in result.stdout, result.stdout


@pytest.fixture
def dora_from(tmp_path):
    """Audit DoRA with its source edited, and installed by the given distribution."""

    def audit(old="", new="", distribution="peft", in_memory=False):
        loss_fn, model = libraries.dora()
        original = Path(inspect.getfile(importlib.import_module(DORA))).read_text()
        edited = original.replace(old, new, 1)
        assert (edited != original) == bool(old)
        relative = DORA.replace(".", "/") + ".py"
        (file := tmp_path / "site-packages" / relative).parent.mkdir(parents=True)
        file.write_text(original if in_memory else edited)
        if distribution is not None:
            (metadata := tmp_path / "site-packages" / f"{distribution}-9.dist-info").mkdir()
            (metadata / "RECORD").write_text(f"{relative},,\n")
        namespace = {"__name__": DORA}
        exec(compile(edited, str(file), "exec"), namespace)
        for module in model.modules():
            if type(module).__name__ == "DoraLinearLayer":
                module.__class__ = namespace["DoraLinearLayer"]
        return gradaudit.audit(loss_fn, model)

    return audit


def test_another_release_with_the_same_line_is_covered(dora_from):
    report = dora_from(SCALE, f"# a new comment\n        {SCALE}")
    assert_clean(report)
    assert intended(report)[0].reason.endswith("(a known mismatch of peft)")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lora_result = lora_B(lora_A(x))", "lora_result = lora_B(lora_A(x).detach())  # cause"),
        (
            SCALE,
            f"{SCALE}\n        mag_norm_scale = mag_norm_scale * mag_norm_scale.detach()  # cause",
        ),
        (SCALE, f"with torch.no_grad():  # cause\n            {SCALE}"),
    ],
    ids=["beside", "downstream", "no_grad"],
)
def test_a_second_detach_in_a_listed_function_is_an_error(dora_from, old, new):
    report = dora_from(old, new)
    assert is_marked(only_error(report, "detached"))
    assert [finding.location.source.strip() for finding in intended(report)] == [LISTED]


def test_a_second_detach_with_the_text_of_a_listed_line_is_an_error(dora_from):
    repeat = (
        "kept, weight_norm = weight_norm, magnitude\n"
        "        weight_norm = weight_norm.detach()\n"
        "        magnitude, weight_norm = weight_norm, kept\n"
    )
    finding = only_error(dora_from(SCALE, f"{repeat}        {SCALE}"), "detached")
    assert finding.location.source.strip() == "weight_norm = weight_norm.detach()"


@pytest.mark.parametrize(
    "options",
    [
        {"old": "lora_weight.detach(), scaling", "new": "lora_weight.detach() * 1, scaling"},
        {"old": "lora_weight.detach(), s", "new": "lora_weight.detach() * 1, s", "in_memory": True},
        {"distribution": None},
        {"distribution": "my_fork"},
    ],
    ids=["changed line", "patched in memory", "own module", "another distribution"],
)
def test_only_the_installed_line_is_covered(dora_from, options):
    report = dora_from(**options)
    assert only_error(report, "detached").location.module == DORA and not intended(report)


def hard_choice(w):
    return (F.gumbel_softmax(w, hard=True) * torch.arange(4.0)).sum()


def test_a_fault_on_the_line_that_calls_a_listed_function_is_an_error():
    w = torch.randn(4, 4, requires_grad=True)
    report = gradaudit.audit(lambda: (F.gumbel_softmax(w, hard=True) * w.detach()).sum(), [w])
    finding = only_error(report, "detached")
    assert finding.location.source[slice(*finding.location.columns)] == "w.detach()"
    assert len(intended(report)) == 1


def test_a_hidden_term_beside_a_listed_line_is_an_error():
    w = torch.randn(4, 4, requires_grad=True)
    report = gradaudit.audit(lambda: hard_choice(w) + ((2.0**30 + w) - 2.0**30).sum(), [w])
    only_error(report, "phantom-gradient")


def test_a_hidden_term_before_a_listed_line_is_an_error():
    w = torch.randn(4, 4, requires_grad=True)
    report = gradaudit.audit(lambda: hard_choice(w + ((2.0**30 + w) - 2.0**30)), [w])
    only_error(report, "phantom-gradient")


def test_a_hidden_term_inside_a_model_that_grpo_trains_is_an_error():
    loss_fn, model = libraries.grpo()
    norm = model.model.norm
    norm.register_forward_hook(lambda *call: call[2] + ((2.0**30 + norm.weight) - 2.0**30))
    only_error(gradaudit.audit(loss_fn, model), "phantom-gradient")


@pytest.mark.parametrize("rule", NEVER_KNOWN)
def test_not_even_an_entry_covers_a_phantom_or_a_nan(rule, monkeypatch):
    seen, w = [], torch.randn(4, 4, requires_grad=True)
    monkeypatch.setattr(acceptance.Acceptance, "apply", lambda *call: seen.append(call[2]))
    gradaudit.audit(lambda: hard_choice(w), [w])
    entry = find_known_mismatch("detached", seen[0])
    monkeypatch.setattr(known_mismatches, "known_mismatches", lambda: [replace(entry, rule=rule)])
    assert find_known_mismatch(rule, seen[0]) is None


def test_a_listed_block_covers_only_its_listed_statements(monkeypatch):
    shortened = [replace(e, inside=e.inside.rpartition("\n")[2]) for e in ENTRIES]
    monkeypatch.setattr(known_mismatches, "known_mismatches", lambda: shortened)
    report = gradaudit.audit(*libraries.normalised(torch.nn.utils.spectral_norm))
    only_error(report, "detached")


@pytest.mark.slow
def test_a_general_helper_is_covered_only_when_its_library_calls_it():
    from vector_quantize_pytorch.vector_quantize_pytorch import straight_through

    w = torch.randn(4, requires_grad=True)
    report = gradaudit.audit(lambda: w.sin().sum() + straight_through(w.square().sum(), 0), [w])
    only_error(report, "detached")


def test_one_setting_turns_the_list_off(tmp_path, monkeypatch):
    with_settings("[tool.gradaudit]\nknown_mismatches = false", tmp_path, monkeypatch)
    only_error(gradaudit.audit(*libraries.dora()), "detached")
    with pytest.raises(gradaudit.InconsistentGradientError):
        guarded(*dora_run())


@pytest.mark.parametrize(
    ("line", "message"),
    [('known_mismatches = "no"', "true or false"), ("known-mismatches = false", "did you mean")],
)
def test_a_bad_setting_is_refused(line, message, tmp_path, monkeypatch):
    with_settings(f"[tool.gradaudit]\n{line}", tmp_path, monkeypatch)
    with pytest.raises(gradaudit.UsageError, match=message):
        gradaudit.audit(*libraries.dora())


def test_trust_does_not_affect_the_list():
    assert_clean(gradaudit.audit(*libraries.dora(), trust=[]))


def test_an_own_entry_for_a_listed_line_gives_its_reason_and_gets_no_note():
    entry = {"rule": "detached", "module": DORA, "reason": "ours"}
    report = gradaudit.audit(*libraries.dora(), accept=[entry])
    assert [finding.reason for finding in report.findings] == ["ours"]
    assert not any("matches nothing" in note for note in report.coverage.notes)
