"""Collection, reanalysis and sampling on worker threads, concurrently with the learner."""

import signal
import sqlite3
import threading
import time

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import toys
from networks import count_search_threads
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    assert_identical,
    create_trainer,
    load_training_state,
    read_metric_column,
    run_command,
    train_module,
)

from lzapp.datamodules.replay.reanalysis import Reanalysis
from lzapp.datamodules.replay.sampler import BatchSampler
from lzapp.datamodules.replay.storage import RUNNING
from lzapp.kernels.execution.workers import ThreadBudget, Worker
from lzapp.lightning_modules import training_loop
from lzapp.lightning_modules.agents.search_agent import SearchAgent

LAGGED_RUN_OPTIONS = f"{TINY_RUN_OPTIONS} --model.targets.reanalyse 200 --data.lag 3"
RUNS = {
    "small replay": "--config cartpole --data.frame_stack 2 --data.capacity 100",
    "shared agent": "--config pendulum --model.targets.target_every 4 --data.max_episode_steps 15",
    "shifted pixels": "--data.env toys:BrightHalf --model.loss.shift 1 --data.segment_steps 3",
    "gated game": "--config tictactoe --model.arena.gate 0.5 --model.search.final_temperature 0.1",
}


def get_worker_names():
    names = (thread.name for thread in threading.enumerate())
    return {name for name in names if name.startswith("lzapp-") and "search" not in name}


def delay_method(monkeypatch, owner, name):
    method = getattr(owner, name)

    def call_after_delay(*arguments):
        time.sleep(0.003)
        return method(*arguments)

    monkeypatch.setattr(owner, name, call_after_delay)


@pytest.mark.parametrize(
    ("name", "slow_method"),
    [
        ("small replay", (BatchSampler, "sample_batches")),
        ("shared agent", (SearchAgent, "select_actions")),
        ("shifted pixels", (BatchSampler, "sample_batches")),
        ("gated game", (SearchAgent, "select_actions")),
    ],
    ids=[*RUNS],
)
def test_threaded_run_equals_single_threaded_run_at_any_speed_and_across_a_resume(
    name, slow_method, cores, monkeypatch
):
    compiled = []
    compute_loss = training_loop.TrainingLoop.compute_loss

    def record_update(loop, batches, update):
        loss = compute_loss(loop, batches, update)
        compiled.append(getattr(update, "__self__", update).was_applied)  # or its `repeat_update`
        return loss

    monkeypatch.setattr(training_loop, "MIN_UPDATES_TO_COMPILE", 0)  # as in a long run
    monkeypatch.setattr(training_loop.TrainingLoop, "compute_loss", record_update)
    reference = run_command(f"fit {LAGGED_RUN_OPTIONS} {RUNS[name]}")
    cores(2)
    delay_method(monkeypatch, *slow_method)
    resumed = run_command(f"fit {LAGGED_RUN_OPTIONS} {RUNS[name]} --trainer.max_steps 7")
    env = "--data.env toys:BrightHalf" if name == "shifted pixels" else ""
    run_command(f"fit --ckpt_path {resumed}/last.ckpt --trainer.accelerator cpu {env}")
    assert_identical(load_training_state(resumed), load_training_state(reference))
    assert compiled == 2 * [False, *[True] * 19]  # the first update makes the optimiser's state
    assert (
        read_metric_column(resumed, "env_steps")[-2:]
        == read_metric_column(reference, "env_steps")[-2:]
    )
    assert not get_worker_names() and torch.get_num_threads() == 2


@pytest.mark.parametrize("change", ["--data.lag 0", "--data.batch_size 6", "--data.capacity 96"])
def test_prefetched_batches_are_resampled_if_the_layout_changes(change, cores, monkeypatch):
    cores(2)
    run_directory = run_command(f"fit {LAGGED_RUN_OPTIONS} --config cartpole --trainer.max_steps 7")
    sampled_updates = set()
    sample_batches = BatchSampler.sample_batches

    def record_update(sampler, update, *arguments):
        sampled_updates.add(update)
        return sample_batches(sampler, update, *arguments)

    monkeypatch.setattr(BatchSampler, "sample_batches", record_update)
    run_command(f"fit --ckpt_path {run_directory}/last.ckpt {change}")
    assert sampled_updates == set(range(7, 20))


def test_learner_updates_while_an_environment_step_blocks(cores):
    step_started = threading.Event()
    update_done = threading.Event()

    class BlockingEnv(toys.Counter):
        def step(self, action):
            if self.steps == 27:  # past the warm-up of 20, and scheduled at update 4
                step_started.set()
                assert update_done.wait(10)
            return super().step(action)

    def synchronize_events(trainer, *_):
        if trainer.global_step == 5:
            assert step_started.wait(10)
        if trainer.global_step == 7:
            update_done.set()

    cores(2)
    trainer = create_trainer(
        callbacks=[pl.callbacks.LambdaCallback(on_train_batch_end=synchronize_events)]
    )
    module = train_module(BlockingEnv, trainer=trainer, **SHORT_RUN_SETTINGS | {"env_steps": 160})
    assert module.loop.update_count == 20


def test_prefetched_segment_is_saved_and_restored(cores):
    options = (
        f"{LAGGED_RUN_OPTIONS} --config cartpole --data.updates_per_step 1.5 --data.env_steps 48"
    )
    options += " --model.targets.acting_every 15 --model.search.final_temperature 0.1"
    reference = run_command(f"fit {options}")
    cores(2)
    resumed = run_command(f"fit {options} --trainer.max_steps 5")
    env_states = torch.load(next(resumed.glob("replay*"))).values()
    assert [len(state["pending_segments"]["segments"]) for state in env_states] == [1] * 4
    cores(1)
    run_command(
        f"fit --ckpt_path {resumed}/last.ckpt --trainer.accelerator cpu --trainer.max_steps 7"
    )
    cores(2)
    run_command(f"fit --ckpt_path {resumed}/last.ckpt --trainer.accelerator cpu")
    assert_identical(load_training_state(resumed), load_training_state(reference))


def test_lost_episode_is_truncated_after_the_prefetched_segment(cores):
    cores(2)
    data = SHORT_RUN_SETTINGS | {"updates_per_step": 1.5}
    module = train_module(toys.Counter, trainer=create_trainer(max_steps=5), **data)
    pipeline = module.loop.pipeline
    storage = pipeline.replay.storage
    initial_counts = storage.write_counts.clone()
    pipeline.collector.vec_env.on_episodes_lost(np.array([True, False, False, False]))
    assert (storage.write_counts > initial_counts).all()
    assert not pipeline.pending_segments.result().segments
    assert storage.transitions.step_type[storage.write_counts[0] - 1] != RUNNING


@pytest.mark.parametrize(("count", "lag", "worker_count"), [(1, 8, 0), (2, 0, 0), (2, 8, 3)])
def test_threads_start_only_with_a_lag_and_a_second_core(count, lag, worker_count, cores):
    cores(count)
    worker_names = set()
    hooks = pl.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: worker_names.update(get_worker_names())
    )
    train_module(
        toys.Counter, lag=lag, trainer=create_trainer(callbacks=[hooks]), **SHORT_RUN_SETTINGS
    )
    assert (
        len(worker_names) == worker_count
        and not get_worker_names()
        and torch.get_num_threads() == count
    )


def test_second_fit_resumes_the_first(cores):
    weights = []
    for count in (1, 2):
        cores(count)
        trainer = create_trainer(max_steps=7, max_epochs=-1)
        module = train_module(
            toys.Counter, trainer=trainer, **SHORT_RUN_SETTINGS | {"env_steps": 160}
        )
        trainer.fit_loop.epoch_loop.max_steps = 20
        trainer.fit(module, datamodule=module.data)
        assert module.loop.update_count == 20
        weights.append(module.state_dict())
    assert_identical(*weights)


def test_additional_cores_are_divided_between_learning_and_reanalysis(cores):
    cores(8)
    assert ThreadBudget.from_available_cores() == (8, 4, 4)
    cores(3)
    model = {"targets": {"reanalyse": 512, "target_every": 5}, "network": {"hidden": 256}}
    runs = [
        train_module(toys.Counter, model, **SHORT_RUN_SETTINGS | {"env_steps": 160})
        for _ in range(2)
    ]
    assert count_search_threads(runs[0].learners["agent"].target._clone_searches) == 2
    assert_identical(*(module.state_dict() for module in runs))


class ThreadBoundEnv(toys.Counter):
    """SQLite rejects any thread but the one that connected."""

    def __init__(self):
        super().__init__()
        self.database = sqlite3.connect(":memory:")

    def step(self, action):
        self.database.execute("select 1")
        return super().step(action)

    def close(self):
        self.database.close()


class SingleInstanceEnv(ThreadBoundEnv):
    """Only one instance may be open at a time."""

    is_open = False

    def __init__(self):
        assert not SingleInstanceEnv.is_open
        super().__init__()
        SingleInstanceEnv.is_open = True

    def close(self):
        super().close()
        SingleInstanceEnv.is_open = False


class MainThreadEnv(toys.Counter):
    """Only the main thread may set a handler."""

    def step(self, action):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return super().step(action)


class GlobalRngEnv(toys.BrightHalf):
    """Samples its reward from PyTorch's global RNG."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + float(torch.rand(())), *rest


@pytest.mark.parametrize("env", [ThreadBoundEnv, SingleInstanceEnv, MainThreadEnv, GlobalRngEnv])
def test_environments_with_thread_constraints_train_as_on_one_core(env, cores):
    data = SHORT_RUN_SETTINGS | {"envs": 1 if env is SingleInstanceEnv else 4, "lag": 8}
    model = {"loss": {"shift": int(env is GlobalRngEnv)}}  # so the learner uses the global RNG too
    weights = []
    for count in (1, 2):
        cores(count)
        trainer = create_trainer(val_check_interval=4)
        module = train_module(env, model, trainer=trainer, **data)
        module.data.close()
        weights.append(module.state_dict())
    assert_identical(*weights)


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (BatchSampler, "sample_batches"),
        (Reanalysis, "write_due_results"),
        (SearchAgent, "_search_shard"),
    ],
)
def test_exception_in_any_worker_propagates_to_the_caller(owner, method, cores, monkeypatch):
    original = getattr(owner, method)
    calls = []

    def fail_on_second_call(*arguments):
        calls.append(threading.current_thread().name)
        if calls.count("lzapp-sampling") + calls.count("lzapp-reanalysis") == 2:
            raise ZeroDivisionError("the cause")
        return original(*arguments)

    monkeypatch.setattr(owner, method, fail_on_second_call)
    cores(2)
    with pytest.raises(ZeroDivisionError, match="the cause"):
        run_command(f"fit {LAGGED_RUN_OPTIONS} --config cartpole")
    assert not get_worker_names() and torch.get_num_threads() == 2


def test_error_in_a_prefetched_step_reports_the_environment_step(cores):
    cores(2)
    fault = "--data.env_kwargs '{fault: raise, fault_after: 30}'"
    with pytest.raises(SystemExit, match=r"step 120: .*the robot fell over"):
        run_command(f"fit --data.env toys:Counter {fault} {TINY_RUN_OPTIONS}")
    assert not get_worker_names()


def test_worker_runs_only_on_close_after_an_exception():
    worker = Worker("test", True)
    done = []
    worker.submit(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        worker.run_blocking(lambda: done.append("job"))
    worker.close(lambda: done.append(threading.current_thread().name))
    assert done == ["lzapp-test"] and not get_worker_names()
