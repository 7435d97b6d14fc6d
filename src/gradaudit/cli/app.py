"""The commands and their options."""

import sys
from importlib.metadata import version
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from gradaudit.cli.accept import accept
from gradaudit.cli.compare import compare
from gradaudit.cli.diff import diff
from gradaudit.cli.lab import lab
from gradaudit.cli.outcome import (
    INCONCLUSIVE,
    USAGE_OR_TOOL_ERROR,
    GuardOption,
    HtmlOption,
    JsonOption,
    MemoryOption,
    Outputs,
    SarifOption,
    StrictOption,
    TrustOption,
    clear_errors,
    exit_status,
)
from gradaudit.cli.program import Program, end_by_signal, is_program
from gradaudit.cli.script import Script
from gradaudit.cli.verify import verify
from gradaudit.cli.watched import WatchedJob
from gradaudit.report.errors import UsageError
from gradaudit.report.report import Report, ReportOrigin
from gradaudit.report.rules import RULES
from gradaudit.report.settings import unknown_name
from gradaudit.report.sizes import parse_size

# Plain help: in its tables typer shows a type beside each flag, as if it took a value.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(lab, name="lab")


class _Interrupted(BaseException):
    """Carries a script's KeyboardInterrupt past typer, which would turn it into a status."""


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"gradaudit {version('gradaudit')}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Is what moves my weights really the derivative of the loss I log?

    Exit status: 0 consistent, 1 mismatch, 2 usage or tool error, 3 inconclusive.
    """
    # A name that the terminal cannot encode must not cost the report. A script keeps its stream.
    if context.invoked_subcommand != "run" and isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@app.command()
def demo(json: JsonOption = None) -> None:
    """Train with a loss term that is exactly 0.0 and still moves weights, catch it, stop it."""
    with clear_errors(), Outputs(json) as outputs:
        from gradaudit.lab.demo import run_demo

        report, has_worked = run_demo(Console(highlight=False))
        outputs.save(report)
    raise typer.Exit(0 if has_worked else 1)


@app.command()
def check(
    target: Annotated[str, typer.Argument(help="file.py:build or module:build")],
    max_memory: MemoryOption = None,
    trust: TrustOption = None,
    json: JsonOption = None,
    html: HtmlOption = None,
    sarif: SarifOption = None,
    strict: StrictOption = False,
) -> None:
    """Audit the (loss_fn, params) that a function returns."""
    with clear_errors(), Outputs(json, html, sarif=sarif) as outputs:
        limit = parse_size(max_memory)
        from gradaudit.cli.target import build_target

        loss_fn, params, script = build_target(target)
        from gradaudit.auditing.audit_loss import audit

        report = audit(loss_fn, params, trust=trust or None, max_memory=limit)
        report.origin = ReportOrigin.here({"loss": target})
        outputs.deliver(report, script)
    raise typer.Exit(exit_status(report, strict))


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def run(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="(SCRIPT | -m MODULE | PROGRAM) [ARGS]...", show_default=False),
    ],
    every: Annotated[
        int | None, typer.Option(metavar="N", help="Run every check on each N-th step.")
    ] = None,
    max_memory: MemoryOption = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit by the verdict, not with the script's status.")
    ] = False,
    guard: GuardOption = None,
    capture: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save bad steps there, with their training data."),
    ] = None,
    trust: TrustOption = None,
    json: JsonOption = None,
    html: HtmlOption = None,
    sarif: SarifOption = None,
    strict: StrictOption = False,
) -> None:
    """Watch an unmodified script, or a launcher such as torchrun, and every process it starts.

    Options go before the script or the launcher.
    """
    with clear_errors(), Outputs(json, html, sarif=sarif, is_watch=True) as outputs:
        target = Program(arguments) if is_program(arguments[0]) else Script(arguments)
        watched = WatchedJob(target, outputs, every, max_memory, guard, trust or None, capture)
        report, ending = watched.run()
    if watched.was_stopped and not isinstance(ending.error, KeyboardInterrupt):
        raise typer.Exit(1)
    if report is not None and watched.guard_failures and not ending.failed:
        raise typer.Exit(exit_status(report, strict) or INCONCLUSIVE)
    if check and report is not None:
        failed = ending.failed or watched.files.failure
        raise typer.Exit(USAGE_OR_TOOL_ERROR if failed else exit_status(report, strict))
    if isinstance(ending.error, KeyboardInterrupt):
        raise _Interrupted
    if ending.signal is not None:
        end_by_signal(ending.signal)
    raise SystemExit(ending.code)


app.command()(compare)
app.command()(diff)
app.command()(verify)


@app.command()
def report(
    file: Annotated[Path, typer.Argument(help="A report saved as JSON.")],
    html: HtmlOption = None,
    sarif: SarifOption = None,
    strict: StrictOption = False,
) -> None:
    """Show a saved report, or write it as a web page or as SARIF."""
    with clear_errors(), Outputs(None, html, [file], sarif) as outputs:
        saved = Report.load(file)
        outputs.deliver(saved, saved_as=file)
    raise typer.Exit(exit_status(saved, strict))


app.command()(accept)


@app.command()
def explain(
    rule: Annotated[str | None, typer.Argument(help="Leave out to list the rules.")] = None,
) -> None:
    """Show what a rule means, its usual causes and their fixes."""
    console = Console(highlight=False)
    with clear_errors():
        if rule is not None and rule not in RULES:
            raise UsageError(unknown_name("rule", rule, RULES))
    for name in RULES if rule is None else [rule]:
        console.print(Text.assemble((name, "bold"), f": {RULES[name].meaning}"))
    if rule is not None:
        for heading, items in (("Causes", RULES[rule].causes), ("Fixes", RULES[rule].fixes)):
            console.print(Text(f"\n{heading}", "bold"))
            for item in items:
                console.print(Text(f"  - {item}"))


# Without a short help of its own, a list of commands cuts each summary off at the line's end.
for _command in (*app.registered_commands, *lab.registered_commands):
    _command.short_help = (_command.callback.__doc__ or "").partition("\n")[0]


def main() -> None:
    try:
        app(prog_name="gradaudit")
    except _Interrupted:
        # Python then ends by the signal, as it would have. The traceback has been shown.
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt from None
