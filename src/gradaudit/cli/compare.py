"""The command that compares the first steps of two programs."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from gradaudit.cli.compared_program import ComparedProgram
from gradaudit.cli.outcome import (
    HtmlOption,
    JsonOption,
    Outputs,
    SarifOption,
    StrictOption,
    clear_errors,
    exit_status,
)
from gradaudit.cli.process_reports import new_folder
from gradaudit.comparing.launch import ProgramError
from gradaudit.report.errors import UsageError
from gradaudit.report.printable import printable
from gradaudit.report.report import ReportOrigin
from gradaudit.report.standard_error import tell


def compare(
    reference: Annotated[str, typer.Argument(help='The command as it was, such as "train.py".')],
    candidate: Annotated[str, typer.Argument(help="The command that should take the same steps.")],
    steps: Annotated[int, typer.Option(metavar="N", help="How many steps to compare.")] = 3,
    json: JsonOption = None,
    html: HtmlOption = None,
    sarif: SarifOption = None,
    strict: StrictOption = False,
) -> None:
    """Check that two programs take the same first steps, and then end them.

    Each command, in quotes, is a script, -m MODULE or a launcher such as torchrun.
    """
    with clear_errors():
        if steps < 1:
            raise UsageError(f"--steps must be at least 1, not {steps}")
        theirs, ours = (
            ComparedProgram(reference, "reference"),
            ComparedProgram(candidate, "candidate"),
        )
    with clear_errors(), Outputs(json, html, [*ours.files, *theirs.files], sarif) as outputs:
        from gradaudit.comparing.programs import compare_programs

        folder = Path(new_folder())
        try:
            report = compare_programs((theirs.run, ours.run), steps, folder)
        except ProgramError as error:
            tell("".join(f"{printable(line)}\n" for line in error.output))
            raise UsageError(f"{error}; the end of its output is above") from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        report.origin = ReportOrigin.here({"reference": theirs.shown, "candidate": ours.shown})
        outputs.deliver(report)
    raise typer.Exit(exit_status(report, strict))
