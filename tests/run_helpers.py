"""Ways to run lzapp in a test: under a plain Trainer, through the command, or as a process."""

import multiprocessing
import os
import runpy
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytorch_lightning as pl
import torch
import yaml

import lzapp
from lzapp.cli import main
from lzapp.commands.run_options import parse_fit
from lzapp.commands.training import TrainerCLI
from lzapp.lightning_modules.module import PlanningModule
from lzapp.metrics_csv import read_metrics

TINY_RUN_OPTIONS = (
    "--data.env_steps 160 --data.envs 4 --data.batch_size 8 --data.updates_per_step 0.25 "
    "--data.capacity 400 --data.val_episodes 2 --data.val_max_steps 20 --data.validations 2 "
    "--data.val_opponent random --data.final_updates 0 --model.search.simulations 4 "
    "--model.search.val_simulations 4 --model.arena.games 2 --model.arena.matches 2 "
    "--model.targets.target_every 6 --model.targets.acting_every 4 --trainer.log_every_n_steps 5 "
    "--trainer.accelerator cpu --seed_everything 0"
)
SHORT_RUN_SETTINGS = {
    "env_steps": 64,
    "envs": 4,
    "batch_size": 8,
    "capacity": 400,
    "val_episodes": 4,
}


def create_trainer(**options):
    """Return a CPU Trainer that has no output and saves nothing, unless `options` enable it."""
    disabled = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return pl.Trainer(
        **{"accelerator": "cpu", "max_epochs": 1, **dict.fromkeys(disabled, False), **options}
    )


def train_module(env, model=None, seed=0, trainer=None, **data):
    """Fit `model`, a module or its settings, on `env`, and return the module."""
    pl.seed_everything(seed, verbose=False)
    module = model if isinstance(model, pl.LightningModule) else PlanningModule(**model or {})
    (trainer or create_trainer()).fit(module, datamodule=lzapp.SelfPlayDataModule(env, **data))
    return module


def get_mean_score(module, metric="return"):
    return torch.tensor(module.scores[metric]).mean().item()


def run_command(command):
    """Run the command in this process, and return the latest run's directory."""
    main(shlex.split(command))
    return find_latest_run()


def run_tiny_fit(fit, env=None, config=(), **options):
    """Call `fit` with TINY_RUN_OPTIONS, which override `config` and `data`."""
    tiny = TrainerCLI(parse_fit(shlex.split(TINY_RUN_OPTIONS))).overrides
    Path("tiny.yaml").write_text(yaml.safe_dump(tiny))
    files = [*([config] if isinstance(config, str) else config), "tiny.yaml"]
    data = {**options.pop("data", {}), **tiny["data"]}
    return fit(env, files, data=data, **options)


def find_latest_run():
    return max(Path().glob("*/*/config.yaml"), key=os.path.getmtime, default=Path("a/b")).parent


def get_process_variables():
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    return {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}


def start_process(command, launcher=(), **environment):
    """Start the command in a new interpreter and process group, with `environment` added."""
    return subprocess.Popen(
        [sys.executable, *launcher, "-m", "lzapp", *shlex.split(command)],
        env=os.environ | get_process_variables() | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


class ForkedProcess:
    """Like `start_process`, but a fork of this process, which saves ten seconds of imports.

    It runs no exit handlers. The other ranks of a DDP run are still new interpreters.
    """

    def __init__(self, command):
        reader, writer = os.pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=self._run_command, args=(command, writer))
        self.process.start()
        os.close(writer)
        self.pid, self.stdout = self.process.pid, os.fdopen(reader)

    @staticmethod
    def _run_command(command, writer):
        os.setsid()
        os.environ.update(get_process_variables())
        for descriptor in (1, 2):
            os.dup2(writer, descriptor)
        sys.stdout = sys.stderr = os.fdopen(writer, "w", buffering=1)
        sys.argv[1:] = shlex.split(command)
        runpy.run_module("lzapp", run_name="__main__", alter_sys=True)

    def poll(self):
        self.returncode = self.process.exitcode
        return self.returncode

    def communicate(self, timeout):
        pool = ThreadPoolExecutor(1)
        reading = pool.submit(self.stdout.read)
        pool.shutdown(wait=False)
        output = reading.result(timeout)
        self.stdout.close()
        self.process.join()
        self.poll()
        return output, None


# Autograd starts a thread for each accelerator, after which it refuses to run in a fork.
fork_process = start_process if torch.accelerator.is_available() else ForkedProcess


def wait_for_process(process, status=0):
    """Return the output, after asserting the exit `status`. None accepts any failure."""
    try:
        output = process.communicate(timeout=200)[0]
    except (subprocess.TimeoutExpired, TimeoutError):
        os.killpg(process.pid, 9)
        raise
    assert process.returncode == status or (status is None and process.returncode), output
    return output


def load_checkpoint(run_directory, name="last.ckpt"):
    return torch.load(run_directory / name, weights_only=True)


def read_metric_column(run_directory, name):
    return [row[name] for row in read_metrics(run_directory / "metrics.csv") if name in row]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def load_replay(run_directory):
    shards = [torch.load(path, weights_only=True) for path in run_directory.glob("replay-*.pt")]
    return {env_id: state["replay"] for shard in shards for env_id, state in shard.items()}


def load_training_state(run_directory):
    """Return the weights, optimiser state, frozen agents and replay of last.ckpt."""
    checkpoint = load_checkpoint(run_directory)
    return (
        checkpoint["state_dict"],
        checkpoint["optimizer_states"][0]["state"],
        checkpoint["lzapp"]["training_states"],
        load_replay(run_directory),
    )


def wait_for_checkpoint(process):
    """Block until the latest run has a last.ckpt, and return its directory."""
    while not (find_latest_run() / "last.ckpt").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    return find_latest_run()


class StepObserver(pl.Callback):
    """Appends `global_step` to the class attribute `steps` after each batch."""

    steps = None

    def on_train_batch_end(self, trainer, *_):
        self.steps.append(trainer.global_step)


class SaveRankState(pl.Callback):
    """Writes each rank's final weights and counts to rankN.pt."""

    def on_train_end(self, trainer, module):
        copies = [learner.get_training_state() for learner in module.learners.values()]
        counts = {name: len(values) for name, values in module.scores.items()}
        state = {"weights": module.state_dict(), "copies": copies, "counts": counts}
        torch.save(state | {"promotions": module.promotion_count}, f"rank{trainer.global_rank}.pt")


class AssertWorkerThreads(pl.Callback):
    """Simulates two cores, and asserts that each of two ranks starts its worker threads."""

    def setup(self, *_, **__):
        os.sched_getaffinity = lambda _: range(2)

    def on_train_start(self, trainer, module):
        assert module.loop.pipeline.replay_worker.thread and trainer.world_size == 2
