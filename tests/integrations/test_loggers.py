"""What the callbacks write, as TensorBoard's own reader finds it."""

import csv
import html
import re

import lightning
import pytest
import torch
import transformers as hf
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from torch import nn

from gradaudit import Finding, InconsistentGradientError, Report
from gradaudit.integrations import huggingface
from gradaudit.integrations import lightning as for_lightning
from gradaudit.integrations.metrics import MetricsWriter
from gradaudit.report.report import LedgerEntry
from tests.fixtures.devices import quiet_trainer, run_device
from tests.fixtures.training import nothing
from tests.support import only_error

pytestmark = pytest.mark.default_device_is_the_host
HOSTILE = "<script>alert(1)</script>\n```\n[a](b) **c**\x1b[31m"


class Model(nn.Module):
    """From its third step on, the loss has a detached term."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 1)
        self.register_parameter(HOSTILE, nn.Parameter(torch.ones(2)))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        odd = getattr(self, HOSTILE)
        fit = self.layer(x).square().mean()
        loss = fit + odd.square().sum()
        if self.steps >= 2:
            loss = loss + odd.detach().exp().sum()
        self.steps += 1
        return {"loss": loss}


DATA = [{"x": row} for row in torch.linspace(-1, 1, 64).view(16, 4)]


def run_trainer(folder, callbacks, steps=6, resume=None, logging_steps=1):
    settings = quiet_trainer() | {
        "save_strategy": "steps",
        "save_steps": 4,
        "report_to": "tensorboard",
    }
    arguments = hf.TrainingArguments(
        folder, max_steps=steps, logging_steps=logging_steps, **settings
    )
    trainer = hf.Trainer(model := Model(), arguments, train_dataset=DATA, callbacks=callbacks)
    trainer.train(resume and str(folder / "checkpoint-4"))
    history = [
        {k: v for k, v in row.items() if "train_" not in k} for row in trainer.state.log_history
    ]
    return model, history, len(trainer.callback_handler.callbacks) - len(callbacks)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        self.log("loss", loss := self.model(**batch)["loss"])
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def run_lightning(folder, callbacks, steps=6, resume=None, logging_steps=1, logger=None):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=4)
    trainer = lightning.Trainer(
        accelerator=run_device(),
        devices=1,
        max_steps=steps,
        callbacks=[*callbacks, saver],
        logger=logger or TensorBoardLogger(folder),
        log_every_n_steps=logging_steps,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = torch.utils.data.DataLoader(DATA, batch_size=8)
    trainer.fit(task := Task(), batches, ckpt_path=resume and folder / "step=4.ckpt")
    return task, trainer.callback_metrics, trainer.logged_metrics


class Framework:
    def __init__(self, run, callback, prefix):
        self.run, self._callback, self._prefix = run, callback, prefix + "gradaudit/"

    def callback(self, **options):
        return self._callback(**{"every": 1, "on_finding": nothing} | options)

    def read(self, folder):
        """Our scalars and texts, each by its tag and step."""
        scalars, texts = {}, {}
        for file in sorted(folder.rglob("events.out.*"), key=lambda file: file.stat().st_mtime_ns):
            events = EventAccumulator(str(file), {"tensors": 0}).Reload()
            for tag in events.Tags()["scalars"]:
                if tag.startswith(self._prefix):
                    points = scalars.setdefault(tag.removeprefix(self._prefix), {})
                    points.update({event.step: event.value for event in events.Scalars(tag)})
            if (tag := self._prefix + "findings/text_summary") in events.Tags()["tensors"]:
                texts |= {
                    e.step: e.tensor_proto.string_val[0].decode() for e in events.Tensors(tag)
                }
        return scalars, texts


@pytest.fixture(params=["trainer", "lightning"])
def framework(request):
    if request.param == "trainer":
        return Framework(run_trainer, huggingface.WatchCallback, "train/")
    return Framework(run_lightning, for_lightning.WatchCallback, "")


def test_counts_terms_and_findings_come_at_the_global_step(framework, tmp_path):
    callback = framework.callback()
    model, *logs = framework.run(tmp_path / "watched", [callback])
    scalars, texts = framework.read(tmp_path / "watched")
    assert scalars["errors"] == {1: 0, 2: 0, 3: 1, 4: 1, 5: 1, 6: 1}
    assert scalars["audited_steps"] == {step: step for step in range(1, 7)}
    assert scalars["rules/detached"] == dict.fromkeys(range(3, 7), 1)
    assert set(scalars["unchecked"].values()) == {0} and len(callback.report.ledger) == 3
    for entry in callback.report.ledger:
        steps, tag = [step + 1 for step in entry.steps], entry.term.replace(":", "_")
        assert scalars[f"terms/{tag}"] == pytest.approx(dict(zip(steps, entry.values, strict=True)))
        assert list(scalars[f"shares/{tag}"].values()) == pytest.approx(entry.shares)
    assert list(texts) == [3] and "error[detached]" in texts[3]

    page = markdown_to_safe_html(texts[3])
    assert set(re.findall(r"<(\w+)", page)) == {"pre", "code"} and "\x1b" not in page
    assert r"<script>alert(1)</script>\n```\n[a](b) **c**\x1b[31m" in html.unescape(page)

    plain_model, *plain_logs = framework.run(tmp_path / "plain", [])
    assert all(map(torch.equal, model.parameters(), plain_model.parameters()))
    assert logs == plain_logs


def test_between_audits_only_logging_steps_are_written(framework, tmp_path):
    framework.run(tmp_path, [framework.callback(every=100)], steps=14, logging_steps=6)
    scalars, _ = framework.read(tmp_path)
    assert [step for step in scalars["errors"] if step > 4] == [6, 12, 14]
    assert len(list(tmp_path.rglob("events.out.*"))) == 1  # the end came before the logger closed
    assert all(max(points) <= 4 for tag, points in scalars.items() if tag.startswith("terms/"))


@pytest.mark.parametrize("carried_by", ["path", "callback", None])
def test_a_resumed_run_goes_on_with_the_report_and_the_charts(framework, tmp_path, carried_by):
    options = {"path": tmp_path / "report.json"} if carried_by == "path" else {}
    framework.run(tmp_path, [callback := framework.callback(**options)], steps=5)
    callback = callback if carried_by == "callback" else framework.callback(**options)
    framework.run(tmp_path, [callback], steps=7, resume=True)
    report, (scalars, _) = callback.report, framework.read(tmp_path)
    finding, first = only_error(report, "detached"), 0 if carried_by else 4
    assert (finding.step, finding.last_step) == (max(first, 2), 6)
    assert report.ledger[0].steps == list(range(first, 7)) and report.coverage.steps == 7 - first
    assert (scalars["errors"][7], scalars["audited_steps"][7]) == (1, 7 - first)
    assert ("begins at step 4" in str(report)) == (carried_by is None)


def test_the_finding_that_stops_a_run_is_logged(framework, tmp_path):
    with pytest.raises(InconsistentGradientError):
        framework.run(tmp_path, [framework.callback(guard="stop")])
    scalars, texts = framework.read(tmp_path)
    assert scalars["errors"][2] == scalars["refused_steps"][2] == 1
    assert "error[detached]" in texts[2]


def test_a_logger_that_fails_does_not_stop_the_run(framework, tmp_path, monkeypatch, capsys):
    def add_scalar(self, tag, *_):
        if "gradaudit" in tag:
            raise OSError("no space\x1b")

    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", add_scalar)
    framework.run(tmp_path, [callback := framework.callback()])
    assert only_error(callback.report, "detached").count == 4
    assert capsys.readouterr().err.count(r"a logger has failed (") == 1


def test_lightning_writes_to_a_logger_without_text(tmp_path):
    callback = for_lightning.WatchCallback(every=1, on_finding=nothing)
    run_lightning(tmp_path, [callback], logger=CSVLogger(tmp_path))
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        errors = {row["step"]: row["gradaudit/errors"] for row in csv.DictReader(file)}
    assert errors["6"] == "1"


def test_tags_are_plain_and_stay_apart():
    names = [HOSTILE, "../../a b", "a/b", "a:b", "損失", "é" * 3, "x" * 1000]
    ledger = [LedgerEntry(name, None, {}, [0], [n], [0.5]) for n, name in enumerate(names)]
    writer, report = MetricsWriter(0), Report([Finding("detached", "error", "")], ledger=ledger)
    terms = {tag: n for tag, n in writer.news(report).scalars.items() if "/terms/" in tag}
    assert list(terms.values()) == list(range(len(names)))
    assert all(re.fullmatch(r"gradaudit/terms/\w[\w.-]{0,110}", tag, re.A) for tag in terms)
    assert writer.news(report).scalars == writer.counts and not writer.news(report).text
