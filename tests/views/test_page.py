"""The page in a real browser."""

import os
import shutil
import sys
from dataclasses import replace
from datetime import date

import pytest
import torch
from playwright.sync_api import sync_playwright

import gradaudit
from gradaudit import Report
from gradaudit.report.finding import Location, Severity
from gradaudit.report.report import LedgerEntry, Movement, Refusal
from tests.capturing.test_capture import NAN, skipping, train
from tests.support import ROOT, command

SAMPLES = ROOT / "tests" / "report"
HOSTILE = "<script>document.title='run'</script><img src=x onerror=alert(1)>\"'"


@pytest.fixture(scope="module")
def browser():
    path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if path is None:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on(
        "request", lambda r: r.url.startswith(("data:", tmp_path.as_uri())) or trouble.append(r.url)
    )

    def show(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield show
    page.close()
    assert not trouble


@pytest.fixture
def watched():
    return Report.load(SAMPLES / "v1-watch.json")


def test_a_watched_run(show, watched):
    page = show(watched.to_html())
    assert page.inner_text("h1").lower() == "mismatch"
    assert page.locator("mark").first.inner_text() == "offset + u"
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") >= 2
    assert page.locator(".track").count() == len(watched.findings)
    assert page.locator("polyline").count() == 2 * len(watched.ledger) > 0


def test_a_guarded_run_leads_with_its_outcome(show, tmp_path):
    folder = tmp_path / HOSTILE.replace("/", "")
    entry = {"rule": "detached", "parameters": "w", "reason": HOSTILE}
    _, _, report = train(folder, {20: 50, 25: NAN}, steps=30, begin=skipping, accept=entry)
    page = show(Report.load(report.to_json()).to_html())
    assert page.inner_text("h1") == "Kept out"
    assert "The guard kept this from the weights." in page.inner_text("header")
    rows = page.locator("#timeline td:first-child").all_inner_texts()
    assert rows[0].startswith("loss, log scale")
    assert rows[1:] == ["loss not finite", "audits", "non-finite", "refused", "captured"]
    assert page.locator("#timeline .intended i").count() == 2
    assert folder.name in page.inner_text("#captures") and HOSTILE in page.inner_text("#provenance")
    assert page.locator("script").count() == 1
    watched = train(None, {2: NAN})[2]
    assert "Something moves the weights" in show(watched.to_html()).inner_text("header")


def test_the_report_command_on_a_diff(show, tmp_path):
    assert (
        command("report", SAMPLES / "v1-diff.json", "--html", tmp_path / "out.html").returncode == 1
    )
    assert "lm_head.weight" in show((tmp_path / "out.html").read_text()).inner_text("table")


def test_a_thousand_findings_can_be_searched(show, watched):
    first = watched.findings[0]
    watched.findings = [
        replace(first, parameters=[f"layer{n}.weight"], severity=list(Severity)[n % 2])
        for n in range(1000)
    ]
    page = show(watched.to_html())
    page.select_option("#severity", "warning")
    assert page.inner_text("#shown") == "500 of 1000"
    page.fill("#search", "layer777.")
    page.locator(".finding:visible > summary").click()
    assert "layer777.weight" in page.locator(".finding:visible").inner_text()


@pytest.mark.parametrize("in_notebook", [False, True])
def test_users_text_stays_text(show, watched, in_notebook):
    finding = watched.findings[0]
    finding.heat = {HOSTILE: next(iter(finding.heat.values()))}
    finding.parameters, finding.location = [HOSTILE], Location(HOSTILE, 1, HOSTILE, HOSTILE)
    finding.rule = finding.message = finding.term = finding.reason = HOSTILE
    watched.unchecked, watched.ledger = [HOSTILE], [LedgerEntry(HOSTILE, None, {HOSTILE: 1.0})]
    watched.movement = [Movement(HOSTILE, (1,), HOSTILE)]
    watched.refused = [Refusal(0, "skipped", HOSTILE)]
    page = show(watched._repr_html_() if in_notebook else watched.to_html())
    frame = page.frames[-1]
    assert frame.inner_text("body").count(HOSTILE) >= 10
    assert HOSTILE in frame.inner_text("#refused")
    assert frame.title() == "gradaudit: mismatch" and frame.locator("script").count() == 1


COLOURS = """image => {
  const context = new OffscreenCanvas(image.naturalWidth, 1).getContext("2d");
  context.drawImage(image, 0, 0);
  return [...context.getImageData(0, 0, image.naturalWidth, 1).data];
}"""


def test_a_healthy_diff_is_not_red_and_names_its_script_files_and_date(show, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["compare.py", "--token", "secret"])
    before = {"embed.weight": torch.randn(40, 4)}
    torch.save({"embed.weight": 0.9 * before["embed.weight"]}, tmp_path / "after.pt")
    report = Report.load(gradaudit.diff(before, tmp_path / "after.pt", [1]).to_json())
    page = show(report.to_html())
    header = page.inner_text("header")
    assert "onsistent" in header and "secret" not in report.to_json()
    assert f"compare.py on {date.today()}" in header and str(tmp_path / "after.pt") in header
    assert "most moved row" in page.inner_text(".legend")
    pixels = page.locator("#movement img").evaluate(COLOURS)
    assert pixels and all(red < blue for red, blue in zip(pixels[::4], pixels[2::4], strict=True))


def test_names_in_a_diff_stay_text(show, tmp_path):
    name = f"{HOSTILE}[red]\x1b[2J\u202e\r\ud83d"
    shown = HOSTILE + r"[red]\x1b[2J\u202e\r\ud83d"
    path = tmp_path / "<b>\x1b.pt"
    torch.save({name: torch.full((2,), torch.nan)}, path)
    report = gradaudit.diff({name: torch.ones(2)}, path)
    for copy in (report, Report.load(report.to_json())):
        assert str(copy).count(shown) == 2 and str(copy).replace("\n", "").isprintable()
        page = show(copy.to_html())
        assert page.inner_text("main").count(shown) == 2 and not page.locator("b").count()
        assert r"<b>\x1b.pt" in page.inner_text("header")
