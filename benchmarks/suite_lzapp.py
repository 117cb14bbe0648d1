"""One run of lzapp with no config, or with another algorithm and nothing else."""

import contextlib
import functools
import io
import tempfile
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from suite_records import LZAPP_AGENT, LearningCurve, ResultRow
from task_table import MAX_EPISODE_STEPS, Task, create_env

import lzapp


class CurveCallback(pl.Callback):
    """Records the learning curve, and excludes validation from the run's time."""

    def __init__(self, curve: LearningCurve, stops_early: bool = False) -> None:
        """With `stops_early`, stop at the confirmed threshold or the task's time limit."""
        self.curve, self.stops_early, self.steps = curve, stops_early, 0

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        self.steps, task = module.data.env_steps, self.curve.task
        self.curve.after_update(
            self.steps, lambda *arguments: evaluate_agent(module.agent(), task, *arguments)
        )
        if self.stops_early:
            is_timed_out = self.curve.get_point(self.steps).cpu_seconds > task.max_seconds
            trainer.should_stop |= self.curve.is_confirmed or is_timed_out

    def on_validation_start(self, *_: Any) -> None:
        self.curve.validation_timer.start()

    def on_validation_end(self, *_: Any) -> None:
        self.curve.validation_timer.stop()


def evaluate_agent(agent: Any, task: Task, episodes: int, seed: int) -> list[float]:
    """Return the returns of an agent or a checkpoint on `episodes` episodes."""
    env = functools.partial(create_env, task.scored_env)  # as an id, it would lose its own limit
    return lzapp.evaluate(agent, env, episodes, seed, val_max_steps=MAX_EPISODE_STEPS)["return"]


def fit_agent(env: str, root: Path | str, callbacks: list[pl.Callback], **options: Any) -> Path:
    """Train on `env` and return the run directory, which also holds the printed output."""
    trainer = {"default_root_dir": root, "accelerator": "cpu", "enable_progress_bar": False}
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        run_directory = lzapp.fit(env, trainer=trainer | {"callbacks": callbacks}, **options).folder
    (run_directory / "printed.txt").write_text(output.getvalue(), encoding="utf-8")
    return run_directory


@functools.cache
def warm_up() -> None:
    """Trigger lazy imports and load the search kernel before anything is timed."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        fit_agent("CartPole-v1", temporary_directory, [], data={"env_steps": 64, "validations": 1})


def run_lzapp(task: Task, agent: str, seed: int, output_directory: Path | None) -> ResultRow:
    """Train lzapp, or its algorithm `agent`, on `task`, and return its row."""
    warm_up()
    model: dict[str, Any] = {"network": {"memory": True}} if task.group == "memory" else {}
    if agent != LZAPP_AGENT:
        model["algorithm"] = agent
    with tempfile.TemporaryDirectory() as temporary_directory:
        callback = CurveCallback(
            LearningCurve(task, seed), stops_early=agent != LZAPP_AGENT and task.kind != "chance"
        )
        name = f"{task.name}-{agent}-{seed}"
        run_directory = fit_agent(
            task.env,
            output_directory or temporary_directory,
            [callback],
            seed=seed,
            name=name,
            model=model,
        )
        returns = functools.partial(evaluate_agent, run_directory / "last.ckpt", task)
        return callback.curve.finish(agent, callback.steps, returns)
