"""What surrounds the loss in an update: schedules, clipping, and the checks for NaN."""

import contextlib
import types

import pytest
import pytorch_lightning as pl
import torch
import toys
from run_helpers import SHORT_RUN_SETTINGS, create_trainer, train_module
from torch.optim.optimizer import register_optimizer_step_post_hook

import lzapp
from lzapp.datamodules.replay.buffer import ReplayBuffer, TargetBuffer
from lzapp.lightning_modules.learner import Learner

TEN_UPDATES = SHORT_RUN_SETTINGS | {"env_steps": 80, "warmup_steps": 40, "updates_per_step": 0.25}


def record_optimizer_steps(read, model):
    readings = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: readings.append(read(optimizer))):
        train_module(toys.Counter, model, **TEN_UPDATES)
    return readings


@pytest.mark.parametrize(
    ("decay", "final_factors"), [("linear", [0.75, 0.5, 0.25]), ("step", [0.1, 0.1, 0.1])]
)
def test_learning_rate_warms_up_and_decays(decay, final_factors):
    optimizer = {"lr": 0.01, "warmup": 0.4, "decay_from": 0.6, "decay": decay}
    rates = record_optimizer_steps(
        lambda optimizer: optimizer.param_groups[0]["lr"], {"optimizer": optimizer}
    )
    assert rates == pytest.approx([0.01 * x for x in [0.25, 0.5, 0.75, 1, 1, 1, 1, *final_factors]])


def test_priority_beta_anneals_to_one(monkeypatch):
    sample, betas = TargetBuffer.sample_batch, []

    def record_beta(learner_replay, count, beta, *rest):
        betas.append(beta)
        return sample(learner_replay, count, beta, *rest)

    monkeypatch.setattr(TargetBuffer, "sample_batch", record_beta)
    train_module(toys.Counter, {"targets": {"priority_beta": 0.5}}, **TEN_UPDATES)
    assert betas == pytest.approx([0.5 + 0.05 * update for update in range(10)])


def test_gradients_are_clipped_per_member():
    def get_gradient_norms(optimizer):
        grads = ([weight.grad for weight in group["params"]] for group in optimizer.param_groups)
        return [float(torch.nn.utils.get_total_norm(group)) for group in grads]

    limits = {"a": 0.01, "b": 0.03, "c": 1e9}
    members = {name: {"optimizer": {"max_grad_norm": limit}} for name, limit in limits.items()}
    for a, b, c in record_optimizer_steps(get_gradient_norms, {"members": members}):
        assert (a, b) == pytest.approx((0.01, 0.03), rel=1e-3) and c > 0.1


def test_side_stream_is_ordered_with_weight_syncs_and_priority_updates(monkeypatch):
    events = []

    class FakeSideStream:
        def wait_for_main_stream(self):
            events.append("wait")

        @contextlib.contextmanager
        def use_stream(self):
            events.append("(")
            yield
            events.append(")")

    def record_calls(owner, method, event):
        original = getattr(owner, method)

        def record_and_call(*args):
            events.append(event)
            return original(*args)

        monkeypatch.setattr(owner, method, record_and_call)

    def save_checkpoint(trainer, *_):
        if trainer.global_step == 3:
            trainer.save_checkpoint("midway.ckpt")

    record_calls(ReplayBuffer, "add_segment", "add")
    record_calls(TargetBuffer, "find_stalest_indices", "reanalyse")
    record_calls(TargetBuffer, "update_priorities", "priorities")
    record_calls(TargetBuffer, "sample_batch", "sample")
    record_calls(Learner, "forward", "loss;")
    hooks = pl.callbacks.LambdaCallback(
        on_train_start=lambda _, module: setattr(module.loop, "side_stream", FakeSideStream()),
        on_train_batch_end=save_checkpoint,
    )
    model = {"targets": {"acting_every": 2, "target_every": 2, "reanalyse": 512}}
    trainer = create_trainer(max_steps=4, callbacks=[hooks])
    train_module(toys.Counter, model, trainer=trainer, lag=0, **TEN_UPDATES)
    assert " ".join(events).split("; ")[1:] == [
        "( add reanalyse ) priorities sample wait loss",
        "wait ( add reanalyse ) priorities sample wait loss",  # with new weights
        "priorities wait ( add reanalyse ) sample wait loss;",  # after a save
    ]


class NonCpuTensor(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("nan_source", ["loss/value", "the weights"])
@pytest.mark.parametrize("trigger", ["log_every_n_steps", "val_check_interval", "save"])
def test_deferred_nan_check_runs_before_logging_validation_or_saving(
    nan_source, trigger, monkeypatch
):
    forward, counter = Learner.forward, types.SimpleNamespace(update=-1)

    def inject_nan(learner, *arguments):
        losses, counter.update = forward(learner, *arguments), counter.update + 1
        if counter.update == 2 and nan_source == "loss/value":
            losses.terms["value"] = torch.tensor(torch.nan)
            losses = losses._replace(total=losses.total + torch.nan)
        if counter.update == 3 and nan_source == "the weights":
            next(learner.parameters()).register_hook(lambda grad: grad * torch.nan)
        return losses._replace(total=losses.total.as_subclass(NonCpuTensor))

    def save_checkpoint(trainer, *_):
        if trigger == "save" and trainer.global_step == 4:
            trainer.save_checkpoint("nan.ckpt")

    monkeypatch.setattr(Learner, "forward", inject_nan)
    options = {} if trigger == "save" else {trigger: 4}
    trainer = create_trainer(
        callbacks=[pl.callbacks.LambdaCallback(on_train_batch_end=save_checkpoint)], **options
    )
    with pytest.raises(
        lzapp.LzappError, match=f"At update {2 + (nan_source == 'the weights')} .*{nan_source}"
    ):
        train_module(toys.Counter, trainer=trainer, **TEN_UPDATES)
    assert counter.update == 3 and not trainer.lightning_module.scores
