"""What a diff can tell without data, and in a tied table."""

import pytest
import torch

from gradaudit import diff
from tests.support import only_error


@pytest.fixture
def before():
    layers = {f"layers.{n}.weight": 0.02 * torch.randn(64, 32) for n in range(6)}
    biases = {f"layers.{n}.bias": 1e-6 * torch.randn(64) for n in range(6)}
    others = {"embed_tokens.weight": 0.02 * torch.randn(2000, 32), "norm.weight": torch.ones(32)}
    return layers | biases | others | {"bn.running_var": torch.ones(32)}


def trained(before, rate=1e-3):
    return {name: tensor + rate * torch.randn_like(tensor) for name, tensor in before.items()}


def found(before, after, used=None):
    return [(f.rule, *f.parameters) for f in diff(before, after, used).findings]


def test_honest_changes_are_no_outliers(before):
    decaying = {n: t + 1e-3 * 0.6 ** int(n[7]) for n, t in before.items() if n.startswith("layers")}
    last_layer = {"layers.5.weight": trained(before, 5e-3)["layers.5.weight"]}
    new_statistics = {"bn.running_var": 5000 * before["bn.running_var"]}
    from_scratch = trained(before, 0.5)
    for changes in (trained(before), from_scratch, decaying, last_layer, new_statistics):
        assert not found(before, before | changes)


@pytest.mark.parametrize("factor", [1000, 0])
@pytest.mark.parametrize("rate", [0, 1e-4])
def test_a_scaled_layer(before, factor, rate):
    after = trained(before, rate) | {"layers.2.weight": factor * before["layers.2.weight"]}
    assert found(before, after) == [("outlier", "layers.2.weight")]


def test_a_rewritten_row_is_one_finding_with_data_or_without(before):
    table = before["embed_tokens.weight"].clone()
    table[:50] += 1e-3
    table[3] = torch.randn(32)  # a token that was used may move as far as it likes
    after = before | {"embed_tokens.weight": table}
    assert not found(before, after, range(50))
    table[700] = 0.02 * torch.randn(32)
    assert found(before, after, range(50)) == [("idle-rows", "embed_tokens.weight")]
    assert "rows 3, 700 of embed_tokens.weight" in diff(before, after).findings[0].message


def test_a_missing_tensor_is_a_warning_and_a_new_head_a_note(before):
    def without(*names):
        return {name: tensor for name, tensor in before.items() if name not in names}

    for name in ("layers.2.weight", "norm.weight"):
        assert found(before, without(name)) == [("missing-tensor", name)]
    swapped = diff(before | {"head.weight": torch.ones(4, 32)}, before | {"score": torch.ones(2)})
    assert not swapped.findings
    assert {"added: score", "removed: head.weight"} <= set(swapped.coverage.notes)
    assert not found(before | {"lm_head.weight": before["embed_tokens.weight"].clone()}, before)


def test_the_verdict_says_that_a_table_did_not_move(before):
    after = before | {"layers.0.weight": trained(before)["layers.0.weight"]}
    verdict = str(diff(before, after, range(50))).splitlines()[-1]
    assert "only NaN and outliers in the 1 tensor that changed" in verdict
    assert "embed_tokens.weight, which did not move" in verdict


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tied_table(before, dtype):
    def tied(table):
        return dict.fromkeys(("embed_tokens.weight", "lm_head.weight"), table.to(dtype))

    old = before["embed_tokens.weight"]
    along_hidden_states = 2e-3 * torch.rand(2000, 4) @ torch.randn(4, 32)
    new = 0.99 * old + along_hidden_states + 1e-5 * torch.randn_like(old)
    report = diff(tied(old), tied(new), range(50))
    assert not report.findings and "would have shown" in report.unchecked[0]
    new[701] += 2e-3 * torch.randn(32)  # no more than the others move
    finding = only_error(diff(tied(old), tied(new), range(50)), "idle-rows")
    assert finding.regions == {"embed_tokens.weight": [((701, 702), (0, 32))]}


def test_a_tied_table_whose_likely_tokens_move_far_more_than_most(before):
    old = before["embed_tokens.weight"]
    chances = 1 / torch.arange(1, 2001)[:, None] ** 2
    new = old + 5e-3 * chances * torch.randn_like(old)
    sides = [dict.fromkeys(("embed_tokens.weight", "lm_head.weight"), t) for t in (old, new)]
    assert not diff(*sides, range(2)).findings
    new[701] += 0.02
    only_error(diff(*sides, range(2)), "idle-rows")
