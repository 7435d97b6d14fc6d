"""Under ``nn.DataParallel`` the forward runs in other threads, where nothing can be recorded."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import parallel

import gradaudit
from gradaudit import Report
from tests.fixtures.data_parallel import build, train, two_replicas
from tests.support import ROOT, assert_clean, command, is_marked, only_error

pytestmark = pytest.mark.standin("cuda")
WAY_OUT = r"DataParallel.*CUDA_VISIBLE_DEVICES=0.*torchrun or accelerate launch"


@pytest.fixture(autouse=True)
def replicas():
    with two_replicas():
        yield


class Detached(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch).detach()


def as_function(model):
    return lambda batch: parallel.data_parallel(model, batch, [0, 0])


def through_a_frozen_critic(model):
    critic = nn.DataParallel(nn.Sequential(nn.Linear(1, 3), nn.Tanh()).requires_grad_(False))
    return lambda batch: critic(model(batch))


def detached_in_the_replicas(model):
    wrapped = nn.DataParallel(Detached(model))
    return lambda batch: model(batch) + wrapped(batch)


def on_one_device(model):
    return nn.DataParallel(model, [0])


def replicas_in_turn(model):
    def forward(batch):
        pairs = zip(parallel.replicate(model, [0, 0]), parallel.scatter(batch, [0, 0]), strict=True)
        return parallel.gather([replica(part) for replica, part in pairs], 0)

    return forward


def beside_a_frozen_teacher(model):
    teacher = nn.DataParallel(copy.deepcopy(model).requires_grad_(False).eval())
    return lambda batch: model(batch) - 2 * teacher(batch)


def with_an_evaluation(model):
    def forward(batch):
        with torch.no_grad():
            nn.DataParallel(model)(batch).mean()
        return model(batch)

    return forward


UNSEEN = [nn.DataParallel, as_function, through_a_frozen_critic]
SEEN = [on_one_device, replicas_in_turn, beside_a_frozen_teacher, with_an_evaluation]


def state_of(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def state_after_plain_training(wrap):
    model, optimizer, batches = build()
    train(wrap(model), optimizer, batches)
    return state_of(model)


def assert_names_the_way_out_once(report):
    assert report.verdict == "inconclusive" and not report.findings
    (item,) = report.unchecked
    assert "DataParallel" in item and "CUDA_VISIBLE_DEVICES=0" in item and "torchrun" in item


@pytest.mark.parametrize("wrap", UNSEEN)
def test_a_guard_refuses_at_the_first_backward(wrap):
    model, optimizer, batches = build()
    with (
        pytest.raises(gradaudit.UsageError, match=WAY_OUT),
        gradaudit.guard(model, optimizer, "skip") as guard,
    ):
        train(wrap(model), optimizer, batches)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not guard.report.refused and guard.report.verdict == "inconclusive"


def test_a_guard_refuses_replicas_that_come_late_and_goes_on_without_them():
    model, optimizer, batches = build()
    with gradaudit.guard(model, optimizer) as guard:
        train(model, optimizer, [*batches, *batches])
        with pytest.raises(gradaudit.UsageError, match=WAY_OUT):
            train(nn.DataParallel(model), optimizer, batches)
        assert not guard.report.refused
        train(model, optimizer, batches)
    assert len(guard.report.refused) <= 1 and not guard.report.findings


def test_a_guard_leaves_another_models_replicas_alone():
    (model, optimizer, batches), (other, its_optimizer, _) = build(), build()
    with gradaudit.guard(model, optimizer) as guard:
        for batch in batches:
            train(model, optimizer, [batch])
            train(nn.DataParallel(other), its_optimizer, [batch])
    assert_clean(guard.report)
    assert state_of(other) == state_after_plain_training(nn.DataParallel)


@pytest.mark.parametrize("wrap", [*UNSEEN, detached_in_the_replicas])
def test_a_watch_says_why_it_is_inconclusive_and_does_no_harm(wrap):
    model, optimizer, batches = build()
    with gradaudit.watch(model, optimizer) as watch:
        train(wrap(model), optimizer, batches)
    assert_names_the_way_out_once(watch.report)
    assert state_of(model) == state_after_plain_training(wrap)


@pytest.mark.parametrize("wrap", UNSEEN)
def test_an_audit_says_why_it_is_inconclusive_and_does_no_harm(wrap):
    model, _, batches = build()
    forward, before = wrap(model), state_of(model)
    assert_names_the_way_out_once(
        gradaudit.audit(lambda: forward(batches[0]).square().mean(), model)
    )
    assert state_of(model) == before


def test_a_fault_outside_the_replicas_is_still_found():
    model, optimizer, batches = build()
    wrapped = nn.DataParallel(model)

    def forward(batch):
        return wrapped(batch) + model[0].weight.detach().square().sum()  # cause

    with gradaudit.watch(model, optimizer, on_finding=lambda _: None) as watch:
        train(forward, optimizer, batches)
    assert is_marked(only_error(watch.report, "detached"))


@pytest.mark.parametrize("wrap", SEEN)
def test_what_can_be_seen_is_guarded_as_ever(wrap):
    model, optimizer, batches = build()
    forward = wrap(model)
    with gradaudit.guard(model, optimizer) as guard:
        train(forward, optimizer, batches)
    assert_clean(guard.report)
    assert state_of(model) == state_after_plain_training(wrap)


@pytest.mark.parametrize("order", ["t", "tm", "mt"])
def test_an_audit_puts_back_buffers_that_another_thread_has_written(order):
    model, _, batches = build()
    before = state_of(model)

    def in_thread(batch):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(model, batch).result()

    calls = [{"t": in_thread, "m": model}[letter] for letter in order]
    report = gradaudit.audit(lambda: sum(f(batches[0]).square().mean() for f in calls), model)
    assert report.verdict == "inconclusive" and state_of(model) == before


def test_an_audit_does_not_keep_the_replicas_of_earlier_calls():
    model, _, batches = build()
    wrapped, alive = nn.DataParallel(model), []

    def loss():
        gc.collect()
        modules = [each for each in gc.get_objects() if type(each) is nn.Sequential]
        alive.append(sum(getattr(each, "_is_replica", False) for each in modules))
        return wrapped(batches[0]).square().mean()

    gradaudit.audit(loss, model)
    assert len(alive) > 1 and max(alive) == alive[0]


@pytest.mark.parametrize("action", [None, "stop"])
def test_the_trainer_on_several_gpus_without_a_launcher(tmp_path, monkeypatch, action):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    from gradaudit.integrations.huggingface import WatchCallback

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 8)).tolist()]
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    settings = TrainingArguments(
        tmp_path, max_steps=3, report_to=[], save_strategy="no", dataloader_pin_memory=False
    )
    callback = WatchCallback(guard=action)
    trainer = Trainer(model, settings, train_dataset=data, callbacks=[callback])
    with torch.device("cpu"):
        if action is None:
            trainer.train()
            assert_names_the_way_out_once(callback.report)
        else:
            with pytest.raises(gradaudit.UsageError, match=WAY_OUT):
                trainer.train()
    assert trainer.state.global_step == (3 if action is None else 0)


@pytest.mark.slow
@pytest.mark.parametrize(("option", "status"), [(["--check"], 3), (["--guard", "skip"], 1)])
def test_a_script_that_is_run(tmp_path, option, status):
    script = ["-m", "tests.fixtures.data_parallel"]
    result = command("run", *option, "--json", tmp_path / "out.json", *script, cwd=ROOT)
    assert result.returncode == status, result.stderr
    report = Report.load(tmp_path / "out.json")
    if "--check" in option:
        assert result.stdout == "trained\n"
        assert_names_the_way_out_once(report)
    else:
        assert result.stdout == "" and "UsageError: a guard cannot judge" in result.stderr
        assert "DataParallel" in report.unchecked[0] and not report.refused
