"""Rules of the source that import-linter cannot state."""

import ast
import re

import pytest

from tests.support import ROOT

SOURCE = ROOT / "src" / "gradaudit"
JUDGING = ("numerics", "tape", "auditing", "live", "watching", "distributed", "diffing")
JUDGING += ("comparing",)
# Their numbers belong to file formats, and decide nothing about a model.
FILE_READERS = ("files.py", "worker.py")
# Indices, dimensions, halves and squares, and the widths of dtypes in bytes.
PLAIN_NUMBERS = range(5)


def files(*packages):
    return sorted(path for package in packages for path in (SOURCE / package).rglob("*.py"))


@pytest.mark.parametrize("package", JUDGING)
def test_private_torch_is_used_in_torch_api_alone(package):
    for path in files(package):
        code = ast.unparse(ast.parse(path.read_text()))
        uses = re.findall(r"\btorch(?:\.\w+)*\._[a-zA-Z]\w*|from torch\S* import .*\b_\w+", code)
        operators = [use for use in uses if use.startswith("torch.ops.")]
        assert uses == operators, path


@pytest.mark.parametrize("package", JUDGING)
def test_no_function_holds_a_threshold(package):
    inline = []
    for path in files(package):
        if path.name in FILE_READERS:
            continue
        for function in ast.walk(ast.parse(path.read_text())):
            if not isinstance(function, ast.FunctionDef):
                continue
            for node in ast.walk(function):
                number = node.value if isinstance(node, ast.Constant) else None
                if isinstance(number, int | float) and number not in PLAIN_NUMBERS:
                    inline.append(f"{path.name}:{node.lineno}: {number}")
    assert not inline


def test_every_threshold_is_shared_by_several_files():
    defined = re.findall(
        r"\b[A-Z][A-Z\d_]+(?=.* = )", (SOURCE / "numerics/thresholds.py").read_text()
    )
    texts = [path.read_text() for path in files(*JUDGING)]
    users = {
        n: sum(bool(re.search(rf"thresholds\.{n}\b", text)) for text in texts) for n in defined
    }
    assert [name for name, count in users.items() if count < 2] == []
