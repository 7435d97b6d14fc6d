"""A report as one self-contained web page."""

import base64
import hashlib
from functools import cache
from html import escape
from importlib.resources import files

import jinja2

from gradaudit.report.printable import printable
from gradaudit.report.report import Report, Verdict
from gradaudit.report.rules import RULES
from gradaudit.views import charts, timeline, wording

_HEADLINES = {
    Verdict.CONSISTENT: "In all that was checked, what moves the weights is what it should be.",
    Verdict.MISMATCH: "Something moves the weights other than the derivative of the loss.",
    Verdict.INCONCLUSIVE: "No fault was found, but not everything could be judged.",
}
_HEADLINES_OF_A_DIFF = _HEADLINES | {
    Verdict.CONSISTENT: "In all that was checked, the data and weight decay explain what moved.",
    Verdict.MISMATCH: "Some weights changed in a way that training on this data does not explain.",
}
_HEADLINES_OF_A_COMPARISON = _HEADLINES | {
    Verdict.CONSISTENT: "In all that was compared, rounding explains what differs.",
    Verdict.MISMATCH: "The candidate is not the same step as the reference.",
}


def page(report: Report) -> str:
    script = _asset("page.js")
    return _template().render(
        report=report,
        headline=wording.outcome_of_guard(report) or _headlines(report)[report.verdict],
        last_step=timeline.last_step(report),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def notebook_frame(report: Report) -> str:
    """In a frame, so that the page and the notebook keep their own styles."""
    height = 640 if report.findings or report.movement or report.run else 300
    return (
        f'<iframe title="gradaudit report" sandbox="allow-scripts" srcdoc="{escape(page(report))}" '
        f'style="width:100%;height:{height}px;border:0;resize:vertical"></iframe>'
    )


def _headlines(report: Report) -> dict[Verdict, str]:
    if report.differences:
        return _HEADLINES_OF_A_COMPARISON
    return _HEADLINES_OF_A_DIFF if report.movement else _HEADLINES


def _visible(value: object) -> object:
    """Control characters show as escapes, so that no name can hide or reverse its neighbours."""
    return value if hasattr(value, "__html__") else printable(str(value))


@cache
def _asset(name: str) -> str:
    return (files("gradaudit.views") / "assets" / name).read_text(encoding="utf-8")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.finalize = _visible
    environment.globals.update(wording=wording, charts=charts, timeline=timeline, rules=RULES)
    return environment.from_string(_asset("page.html"))
