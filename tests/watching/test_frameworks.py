import copy

import pytest
import torch
import transformers as hf

from gradaudit import Report
from tests.fixtures.devices import quiet_trainer, run_device
from tests.fixtures.honest_models import tiny_llama, tiny_mixtral, word_tokenizer
from tests.fixtures.scripts import watch_everything
from tests.fixtures.torch_state import global_state
from tests.fixtures.training import assert_harmless, seeded_toy, task_loss, watched
from tests.support import assert_clean, is_marked

pytestmark = [pytest.mark.default_device_is_the_host, pytest.mark.usefixtures("repeatable")]
QUIET = quiet_trainer()


def test_trainer_with_lora(tmp_path):
    import peft

    from gradaudit.integrations.huggingface import WatchCallback

    def run(watching):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
        model = peft.get_peft_model(tiny_llama(), config)
        data = [{"input_ids": row, "labels": row} for row in torch.randint(128, (64, 8))]
        settings = hf.TrainingArguments(
            tmp_path, max_steps=50, gradient_accumulation_steps=2, **QUIET
        )
        callback = WatchCallback(every=10)
        hf.Trainer(model, settings, train_dataset=data, callbacks=[callback] * watching).train()
        return model, watching and callback.report

    assert assert_harmless(run, audited=5).coverage.steps == 50


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate_with_a_mixture_of_experts(precision):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def run(watching):
        AcceleratorState._reset_state(reset_partial_state=True)
        torch.manual_seed(0)
        accelerator, model = (
            Accelerator(cpu=run_device() == "cpu", mixed_precision=precision),
            tiny_mixtral(num_hidden_layers=1),
        )
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        with watched(model, optimizer, watching, every=10) as watch:
            for tokens in torch.randint(128, (50, 1, 4), device=accelerator.device):
                accelerator.backward(model(tokens, labels=tokens).loss)
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        AcceleratorState._reset_state(reset_partial_state=True)
        return model, watching and watch.report

    assert assert_harmless(run, audited=5).coverage.checks["idle-rows"] == 5


def test_lightning(tmp_path):
    import lightning

    from gradaudit.integrations.lightning import WatchCallback

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.toy = seeded_toy()

        def training_step(self, batch):
            loss = task_loss(self.toy)
            self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def run(watching):
        model, callback = Task(), WatchCallback(every=5)
        trainer = lightning.Trainer(
            accelerator=run_device(),
            devices=1,
            max_steps=50,
            gradient_clip_val=0.5,
            callbacks=[callback] * watching,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
        )
        trainer.fit(model, torch.utils.data.DataLoader(range(20)))
        return model, watching and callback.report

    assert assert_harmless(run, audited=10).coverage.checks["gradient-changed"] == 50


def toy_trainer(folder, callbacks, **settings):
    data = [{"input_ids": row, "labels": row} for row in torch.randint(128, (64, 8))]
    arguments = hf.TrainingArguments(folder, **QUIET | settings)
    return hf.Trainer(
        tiny_llama(num_hidden_layers=1), arguments, train_dataset=data, callbacks=callbacks
    )


def test_a_trainer_that_fails_lets_go_and_its_resume_counts_on(tmp_path):
    from gradaudit.integrations.huggingface import WatchCallback

    class Fails(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 3:
                raise KeyError

    path, settings = (
        tmp_path / "report.json",
        {"max_steps": 5, "save_strategy": "steps", "save_steps": 2},
    )
    trainer = toy_trainer(tmp_path, [WatchCallback(every=1, path=path), Fails()], **settings)
    before = global_state()
    with pytest.raises(KeyError):
        trainer.train()
    assert global_state() == before and Report.load(path).run.exception == "KeyError"
    trainer = toy_trainer(tmp_path, [WatchCallback(every=1, path=path)], **settings)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_clean(report := Report.load(path))
    assert not report.findings and report.ledger[0].steps == [0, 1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [False, True])
def test_sft_and_then_dpo_are_both_audited(tmp_path, faulty):
    import datasets
    import trl

    class Dpo(trl.DPOTrainer):
        def compute_loss(self, model, *args, **kwargs):
            penalty = model.lm_head.weight.detach().square().mean() if faulty else 0  # cause
            return super().compute_loss(model, *args, **kwargs) + penalty

    texts = ["w5 w6 w7", "w8 w9", "w5 w9 w9 w6", "w7"] * 4
    pairs = {"prompt": texts, "chosen": [" w3 w4"] * 16, "rejected": [" w8"] * 16}
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": False}
    settings |= {"max_steps": 12} | QUIET
    with watch_everything() as run:
        model, tokenizer = tiny_llama(num_hidden_layers=1), word_tokenizer()
        data = datasets.Dataset.from_dict({"text": texts})
        trl.SFTTrainer(
            model,
            trl.SFTConfig(tmp_path, **settings),
            train_dataset=data,
            processing_class=tokenizer,
        ).train()
        Dpo(
            model,
            copy.deepcopy(model),
            args=trl.DPOConfig(tmp_path, **settings),
            train_dataset=datasets.Dataset.from_dict(pairs),
            processing_class=tokenizer,
        ).train()
    report = run.report
    assert not report.unchecked and report.coverage.steps == 24, str(report)
    assert {step for entry in report.ledger for step in entry.steps} >= {0, 1, 12, 13}
    assert [(is_marked(f), f.step) for f in report.findings] == [(True, 12)] * faulty, str(report)
