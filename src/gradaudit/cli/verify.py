"""The command that holds a checkpoint against the report of its run."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from gradaudit.cli.outcome import INCONCLUSIVE, clear_errors
from gradaudit.report.printable import printable
from gradaudit.report.report import Report
from gradaudit.views import wording

_LIMITS = (
    "This does not prove that the data, the loss or the configuration files are harmless, that no "
    "fault escaped the checks, or that the report is genuine: sign it with the weights."
)


def verify(
    checkpoint: Annotated[
        str, typer.Argument(help="A weights file, a model folder, an adapter or a Hub name.")
    ],
    report: Annotated[Path, typer.Option(metavar="FILE", help="The run's report, as JSON.")],
    base: Annotated[
        str | None, typer.Option(metavar="CHECKPOINT", help="What the run should have begun from.")
    ] = None,
) -> None:
    """Check that these are a run's weights, and that no error reached them."""
    with clear_errors():
        saved = Report.load(report)
        from gradaudit.diffing.checkpoint import open_checkpoint
        from gradaudit.verifying.claims import Answer, check_claims, worst

        weights = open_checkpoint(checkpoint, "the checkpoint")
        first = None if base is None else open_checkpoint(base, "the base")
        claims = check_claims(weights, saved, first)
    colours = {Answer.YES: "bold green", Answer.UNKNOWN: "bold yellow", Answer.NO: "bold red"}
    marks = {Answer.YES: "ok", Answer.UNKNOWN: "unknown", Answer.NO: "failed"}
    answer = worst(claims)
    lines = [Text.assemble((answer.value, colours[answer]), f": {printable(checkpoint)}")]
    for claim in claims:
        mark = f"{marks[claim.answer]:<9}", colours[claim.answer]
        lines.append(Text.assemble(f"  {claim.subject:<9}", mark, printable(claim.reason)))
    facts = [] if base else [("base", "not checked; give --base")]
    facts += wording.provenance_facts(saved)
    lines += [Text(f"  {key:<9}{printable(text)}", "dim") for key, text in facts]
    Console(highlight=False).print(Text("\n").join([*lines, Text(_LIMITS)]), soft_wrap=True)
    raise typer.Exit({Answer.YES: 0, Answer.NO: 1, Answer.UNKNOWN: INCONCLUSIVE}[answer])
