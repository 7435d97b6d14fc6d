import os
import subprocess
import sys

from tests.support import ROOT, blocks


def test_the_manuals_dump_is_the_real_one(tmp_path):
    found = blocks(ROOT / "docs" / "how-it-works.md")
    (tmp_path / "example.py").write_text(next(b.text for b in found if b.language == "python"))
    environment = os.environ | {"GRADAUDIT_DEBUG": "tape"}
    result = subprocess.run(
        [sys.executable, "example.py"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert next(b.text for b in found if b.language == "log") in result.stderr
    assert "detached paths: 1 causes" in result.stderr
