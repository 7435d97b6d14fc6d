"""``pytest --gradaudit`` on the tests that other libraries ship in their source distributions.

    python -m benchmarks.library_suites pykeen [FOLDER]

Runs the tests without the flag and with it, and prints both outcomes and the verdict of each. The
library and what it needs go into FOLDER, by default a temporary one, and not into this Python.
"""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple


class Suite(NamedTuple):
    version: str
    tests: list[str]
    needs: list[str]  # for its tests


class Row(NamedTuple):
    own: str  # pytest's outcome without the flag
    audited: str
    verdict: str


SUITES = {
    "pykeen": Suite("1.11.1", ["tests/test_losses.py"], ["unittest-templates"]),
    "gpytorch": Suite("1.15.2", ["test/mlls", "test/likelihoods", "test/functions"], []),
    "pytorch_optimizer": Suite(
        "4.1.1",
        ["tests/test_loss_functions.py", "tests/test_wrapper_optimizers.py"],
        ["pytest-cov"],
    ),
}
OUTCOME = re.compile(r"^(\S+::.+?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b", re.M)
VERDICT = re.compile(r"^(consistent|inconclusive|mismatch): (\S+::.+)$", re.M)


def pip(*arguments):
    line = [sys.executable, "-m", "pip", *map(str, arguments), "--quiet"]
    return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout


def prepare(name, folder):
    """Return the unpacked source. Only what this Python lacks is installed beside it."""
    suite, requirement = SUITES[name], f"{name}=={SUITES[name].version}"
    source = folder / f"{name}-{suite.version}"
    if not source.exists():
        plan = json.loads(pip("install", "--dry-run", "--report=-", requirement, *suite.needs))
        missing = ["{name}=={version}".format(**item["metadata"]) for item in plan["install"]]
        if missing:
            pip("install", "--no-deps", "--upgrade", "--target", folder / "packages", *missing)
        pip("download", "--no-deps", "--no-binary", name, "--dest", folder, requirement)
        with tarfile.open(folder / f"{source.name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return source


def environment(folder):
    # pykeen keeps its data under PYSTOW_HOME.
    settings = {"PYTHONPATH": folder / "packages", "PYSTOW_HOME": folder, "OMP_NUM_THREADS": 1}
    return os.environ | {key: str(value) for key, value in settings.items()}


def run_pytest(name, source, *options):
    line = [sys.executable, "-m", "pytest", "-v", "--color=no", *options, *SUITES[name].tests]
    start = time.perf_counter()
    variables = environment(source.parent)
    result = subprocess.run(line, cwd=source, env=variables, capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    return result.stdout, time.perf_counter() - start


def compare(name, folder):
    """A row for each test, the output under the flag, and the seconds of the two runs."""
    source = prepare(name, folder)
    plain, plain_seconds = run_pytest(name, source)
    audited, seconds = run_pytest(name, source, "--gradaudit")
    own, outcomes = dict(OUTCOME.findall(plain)), dict(OUTCOME.findall(audited))
    verdicts = {test: verdict for verdict, test in VERDICT.findall(audited)}
    rows = {t: Row(own[t], outcomes.get(t, "MISSING"), verdicts.get(t, "no backward")) for t in own}
    return rows, audited, (plain_seconds, seconds)


def main(name, folder):
    rows, output, (plain_seconds, seconds) = compare(name, folder)
    print(output)
    for test, row in rows.items():
        print(f"{row.own:<8}{row.audited:<8}{row.verdict:<14}{test}")
    print("\nwithout the flag, with it, verdict:")
    for row, count in Counter(rows.values()).most_common():
        print(f"{count:>6}  {', '.join(row)}")
    print(f"{plain_seconds:.0f} s without the flag, {seconds:.0f} s with it")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(sys.argv[2] if sys.argv[2:] else temporary).absolute())
