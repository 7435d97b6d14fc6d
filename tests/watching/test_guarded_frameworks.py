import pytest
import torch
import transformers as hf

from gradaudit import InconsistentGradientError, UsageError
from tests.fixtures import disguised_zero_loss as disguised
from tests.fixtures.devices import quiet_trainer, run_device
from tests.fixtures.honest_models import tiny_llama
from tests.fixtures.late_terms import assert_same_weights
from tests.fixtures.training import life_term, nothing, seeded_toy, task_loss

pytestmark = [pytest.mark.default_device_is_the_host, pytest.mark.usefixtures("repeatable")]


def with_trainer(folder, first_with_term, guard):
    from gradaudit.integrations.huggingface import WatchCallback

    class Trainer(hf.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            loss = super().compute_loss(model, *args, **kwargs)
            if self.state.global_step < first_with_term:
                return loss
            return loss + disguised.plain(model.lm_head.weight[:8, :8])

    torch.manual_seed(0)
    model = tiny_llama(num_hidden_layers=1)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(128, (64, 8))]
    quiet = quiet_trainer()
    settings = hf.TrainingArguments(folder, max_steps=8, gradient_accumulation_steps=3, **quiet)
    callbacks = [WatchCallback(guard=guard, on_finding=nothing)] if guard else []
    Trainer(model, settings, train_dataset=data, callbacks=callbacks).train()
    return model, guard and callbacks[0].report


def with_lightning(folder, first_with_term, guard):
    import lightning

    from gradaudit.integrations.lightning import WatchCallback

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.toy = seeded_toy()

        def training_step(self, batch):
            has_term = self.global_step >= first_with_term
            return task_loss(self.toy) + (life_term(self.toy) if has_term else 0)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    task = Task()
    callbacks = [WatchCallback(guard=guard, on_finding=nothing)] if guard else []
    lightning.Trainer(
        accelerator=run_device(),
        devices=1,
        barebones=True,
        max_steps=8,
        accumulate_grad_batches=3,
        gradient_clip_val=0.5,
        callbacks=callbacks,
        default_root_dir=folder,
    ).fit(task, torch.utils.data.DataLoader(range(24)))
    return task, guard and callbacks[0].report


@pytest.mark.parametrize("train", [with_trainer, with_lightning])
def test_a_callback_drops_a_term_that_joins(train, tmp_path):
    model, report = train(tmp_path, 5, "drop")
    assert_same_weights(model, train(tmp_path, 8, None)[0])
    assert [(r.step, r.outcome) for r in report.refused] == [(n, "trimmed") for n in (5, 6, 7)]
    assert report.verdict == "mismatch" and not report.unchecked


@pytest.mark.parametrize("train", [with_trainer, with_lightning])
def test_a_callback_stops(train, tmp_path):
    with pytest.raises(InconsistentGradientError, match="step 0 stopped"):
        train(tmp_path, 0, "stop")


@pytest.mark.filterwarnings("ignore::gradaudit.GradientWarning")
@pytest.mark.parametrize("train", [with_trainer, with_lightning])
def test_a_callback_that_has_skipped_every_step_raises(train, tmp_path):
    with pytest.raises(InconsistentGradientError, match="applied none of its steps"):
        train(tmp_path, 0, "skip")


def test_an_unknown_action_fails_before_training():
    from gradaudit.integrations.huggingface import WatchCallback

    with pytest.raises(UsageError, match="did you mean 'drop'"):
        WatchCallback(guard="drops")
