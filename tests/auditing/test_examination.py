"""Checks only read the tape, so their order does not matter."""

import copy
import dataclasses

import pytest
import torch

import gradaudit
from gradaudit.auditing import audit_loss, examination
from tests.auditing.test_cases import CASES, load
from tests.support import ROOT


def facts(tape):
    values = [value for op in tape.ops for value in (*op.inputs, *op.outputs)]
    records = [tape, *tape.ops, *tape.function_calls, *values]
    fields = [getattr(r, field.name) for r in records for field in dataclasses.fields(r)]
    fields = [copy.copy(f) if isinstance(f, list | set | dict) else f for f in fields]
    tensors = [t for value in values for t in (value.data, value.observed_grad) if t is not None]
    return fields, [tensor.clone() for tensor in tensors]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_tape_is_unchanged_and_the_order_is_free(path, monkeypatch):
    unchanged = []

    def examine(analysis, acceptance):
        fields, tensors = facts(analysis.tape)
        result = examination.examine(analysis, acceptance)
        fields_after, tensors_after = facts(analysis.tape)
        torch.testing.assert_close(tensors_after, tensors, rtol=0, atol=0, equal_nan=True)
        unchanged.append(fields == fields_after)
        return result

    build = load(path.stem)["build"]
    monkeypatch.setattr(audit_loss, "examine", examine)
    forwards = gradaudit.audit(*build())
    monkeypatch.setattr(examination, "CHECKS", dict(reversed(examination.CHECKS.items())))
    backwards = gradaudit.audit(*build())
    assert unchanged == [True, True]
    assert sorted(map(repr, forwards.findings)) == sorted(map(repr, backwards.findings))
    assert sorted(forwards.unchecked) == sorted(backwards.unchecked)


def test_every_check_is_listed():
    files = {path.stem for path in (ROOT / "src/gradaudit/auditing/checks").glob("[a-z]*.py")}
    assert {check.__module__.rpartition(".")[2] for check in examination.CHECKS} == files
