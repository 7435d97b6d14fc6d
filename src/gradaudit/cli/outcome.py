"""How a command ends: its files, its messages and its exit status."""

import shlex
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from gradaudit.report.errors import UsageError
from gradaudit.report.finding import Severity
from gradaudit.report.home_folder import with_tilde
from gradaudit.report.new_entries import is_worth_accepting
from gradaudit.report.output_files import OutputFile, require_replaceable
from gradaudit.report.printable import printable
from gradaudit.report.project_files import repository_root
from gradaudit.report.report import Report, Verdict
from gradaudit.report.settings import settings_path
from gradaudit.report.standard_error import tell
from gradaudit.views.sarif import sarif
from gradaudit.views.terminal import show
from gradaudit.watching.run_header import launched_rank

JsonOption = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the result as JSON.")
]
HtmlOption = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write the report as a web page.")
]
SarifOption = Annotated[
    Path | None,
    typer.Option("--sarif", metavar="FILE", help="Write the findings as SARIF, for code scanning."),
]
StrictOption = Annotated[bool, typer.Option("--strict", help="Exit with 1 on warnings too.")]
TrustOption = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="Count only these modules' intended marks. May repeat."),
]
MemoryOption = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Memory to work within, such as 4GB. The rest goes to disk."),
]
GuardOption = Annotated[
    str | None,
    typer.Option(metavar="ACTION", help="Keep bad steps from the weights: stop, skip or drop."),
]

USAGE_OR_TOOL_ERROR = 2
INCONCLUSIVE = 3
_STATUS = {Verdict.CONSISTENT: 0, Verdict.MISMATCH: 1, Verdict.INCONCLUSIVE: INCONCLUSIVE}


class Outputs:
    """Where a report goes. Paths are checked, and fixed, before user code can change folder.

    Its ``with`` block holds the files, and begins by removing those of an earlier run. So a
    command that fails leaves none that could pass for its result.
    """

    def __init__(
        self,
        json: Path | None,
        html: Path | None = None,
        inputs: Iterable[Path | None] = (),
        sarif: Path | None = None,
        *,
        is_watch: bool = False,
    ) -> None:
        self._folder, self._saved_as = Path.cwd(), json
        self._rank = launched_rank() if is_watch else None
        self._inputs = [path.resolve() for path in inputs if path is not None]
        taken = set(self._inputs)
        for path in filter(None, (json, html, sarif)):
            if path.resolve() in taken:
                raise UsageError(f"refusing to write over {path}, which this command also uses")
            require_replaceable(path)
            taken.add(path.resolve())
        self.json = None if json is None else OutputFile(json, keeps_earlier=is_watch)
        self.html, self.sarif = (None if p is None else OutputFile(p) for p in (html, sarif))

    def __enter__(self) -> "Outputs":
        for file in filter(None, (self.json, self.html, self.sarif)):
            file.claim(self._rank)
        return self

    def __exit__(self, *_: object) -> None:
        for file in filter(None, (self.json, self.html, self.sarif)):
            file.release()

    def deliver(self, report: Report, script: str = "", saved_as: Path | None = None) -> None:
        """``script`` is the file that was audited, and ``saved_as`` the one that has the report."""
        try:
            show(report, Console(highlight=False))
        finally:  # even if a pipe was closed
            self.save(report, script)
        tell(self.advice(report, saved_as))

    def save(self, report: Report, script: str = "") -> None:
        if self.json is not None:
            self.json.write(report.to_json())
        if self.html is not None:
            self.html.write(report.to_html())
        self.save_sarif(report, script)

    def save_sarif(self, report: Report, script: str = "") -> None:
        if self.sarif is None:
            return
        command = [] if report.run is None else report.run.command
        scripts = [self._folder / name for name in (script, *command) if name.endswith(".py")]
        subjects = [*scripts, settings_path(self._folder), *self._inputs]
        self.sarif.write(sarif(report, repository_root(self._folder), subjects))

    def advice(self, report: Report, saved_as: Path | None = None) -> str:
        """Return a line on how to accept the report's errors, if they may all be deliberate."""
        if not is_worth_accepting(report.findings):
            return ""
        file = saved_as
        if self.json is not None and self._saved_as is not None:
            file = self._saved_as.with_name(self.json.path.name)
        command = f'gradaudit accept {_quoted(file or Path("report.json"))} --reason "why"'
        first = "" if file else "add --json report.json, then "
        return printable(f"if all of this is deliberate, {first}run: {command}") + "\n"


def _quoted(path: Path) -> str:
    """Quote a path for a shell, which expands only a ``~`` that is outside the quotes."""
    name = with_tilde(path.as_posix())  # backslashes would bring quotes that cmd.exe does not know
    return "~/" + shlex.quote(name[2:]) if name.startswith("~/") else shlex.quote(name)


def exit_status(report: Report, strict: bool) -> int:
    warned = any(finding.severity is Severity.WARNING for finding in report.findings)
    return 1 if strict and warned else _STATUS[report.verdict]


@contextmanager
def clear_errors() -> Iterator[None]:
    """Bad input gets one line; an exception in the user's code keeps its traceback."""
    try:
        yield
    except UsageError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(USAGE_OR_TOOL_ERROR) from None
    except (Exception, SystemExit):  # a sys.exit(0) in user code must not read as "consistent"
        traceback.print_exc()
        raise typer.Exit(USAGE_OR_TOOL_ERROR) from None
