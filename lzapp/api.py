"""`lzapp.fit`: runs the `fit` command from a script or a notebook."""

import gc
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lzapp.callbacks.signals import SignalExit
from lzapp.commands.run_options import RunOptions
from lzapp.commands.training import TrainerCLI
from lzapp.configs.data_settings import Settings, to_builtin_types
from lzapp.configs.import_policy import Components, find_component_paths
from lzapp.datamodules.envs.rng import preserve_rng_state
from lzapp.errors import require
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.module import PlanningModule
from lzapp.metrics_csv import read_metrics
from lzapp.run import Run, translate_errors
from lzapp.run_config import CommandLine, Config, merge_sections, parse_model_option

SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")


@dataclass(frozen=True)
class FitResult:
    """The result of `fit`.

    Attributes:
        folder: The run's directory.
        agent: The agent of best.ckpt, on the CPU.
        metrics: The rows of metrics.csv.
    """

    folder: Path
    agent: Agent = field(repr=False)
    metrics: list[dict[str, float]] = field(repr=False)


def fit(
    env: Any = None,
    config: str | Path | Sequence[str | Path] | None = None,
    *,
    seed: int | None = None,
    name: str | None = None,
    ckpt_path: str | Path | None = None,
    init_from: str | Path | None = None,
    checkpoint_every: float | None = None,
    parts: Components = (),
    data: Mapping[str, Any] | None = None,
    model: Mapping[str, Any] | str | type[PlanningModule] | None = None,
    trainer: Mapping[str, Any] | None = None,
) -> FitResult:
    """Train an agent, or resume a run, exactly as `lzapp fit` does.

    Args:
        env: A Gymnasium id, a game, or a class or function that creates either.
        config: A preset or a YAML file, or several, of which later ones take precedence.
        seed: By default the checkpoint's or the config's, or else a random one.
        name: The name of the run's directory.
        ckpt_path: A run's last.ckpt to resume.
        init_from: A checkpoint whose weights initialise a new run.
        checkpoint_every: Seconds between saves of last.ckpt.
        parts: The checkpoint's custom components, named again.
        data: Settings as under `data` in a config file.
        model: Settings as under `model`; or an algorithm's name, or a subclass or its path.
        trainer: Arguments of Lightning's Trainer. Loggers and callbacks may be objects.

    Raises:
        LzappError: If a setting, a file or the environment is invalid.
        KeyboardInterrupt: After an interrupt, once the run has been saved.
    """
    if isinstance(model, str | type):
        model = dict([parse_model_option(model)])
    sections = {"data": data, "model": model, "trainer": trainer}
    for section, values in sections.items():
        require(isinstance(values, Mapping | None), f"{section} must be a dict, not {values!r}.")
    require(isinstance(seed, numbers.Integral | None), f"seed must be whole, not {seed!r}.")
    plain_options, objects = _split_trainer_options(trainer or {})
    parsed = {
        "seed_everything": None if seed is None else int(seed),
        "name": None if name is None else str(name),
        "ckpt_path": ckpt_path and os.fspath(ckpt_path),
        "init_from": init_from and os.fspath(init_from),
        "checkpoint_every": checkpoint_every and float(checkpoint_every),
        "trainer": plain_options,
    }
    files = [config] if isinstance(config, str | os.PathLike) else config or []
    command_line = CommandLine.from_arguments(
        [word for file in files for word in ("--config", os.fspath(file))]
    )
    command_line.config_files.append(
        ("lzapp.fit", {k: v for k, v in parsed.items() if v is not None})
    )
    # These may hold classes and other objects, so they bypass the parser.
    overrides: Config = {"data": dict(data or {}), "model": model or {}}
    if env is not None:
        overrides["data"]["env"] = env
    if parts:
        overrides["parts"] = parts
    try:
        with translate_errors(), _preserve_global_seeds():
            return _run_fit(command_line, overrides, objects)
    except SignalExit as stop:
        if stop.signal_name != "SIGINT":
            raise
    finally:
        gc.collect()  # the Trainer's reference cycles would keep the replay allocated
    raise KeyboardInterrupt


def _run_fit(command_line: CommandLine, overrides: Config, trainer_objects: Config) -> FitResult:
    options = TrainerCLI(RunOptions("fit", command_line))
    run = Run(merge_sections(options.overrides, overrides), is_training=True, from_python=True)
    listed_options = options.get_all_trainer_options() | dict.fromkeys(trainer_objects)
    run.prepare_trainer(listed_options, options.instantiate_trainer_arguments() | trainer_objects)
    run.fit()
    metrics_path = run.directory_path / "metrics.csv"
    metrics = read_metrics(metrics_path) if metrics_path.exists() else []
    return FitResult(run.directory_path, _load_best_agent(run), metrics)


def _load_best_agent(run: Run) -> Agent:
    """Return the agent of best.ckpt, or the final agent if the run saved no checkpoint."""
    path = run.directory_path / "best.ckpt"
    if not path.exists():
        if run.model.members or not run.checkpoint_path:
            return run.model.cpu().agent()
        path = run.checkpoint_path  # the run was already finished, so no network was built
    settings = run.model.settings
    components = find_component_paths({"data": {}, "model": to_builtin_types(settings)})
    module = type(run.model).load_from_checkpoint(
        path,
        env=run.data.env_factory.game,
        parts=list(components.values()),
        **_find_object_settings(settings),
    )
    return module.agent()


def _find_object_settings(settings: Settings) -> Config:
    """Return the settings that hold objects, of which a checkpoint stores only the names."""
    return {
        key: _find_object_settings(value) if isinstance(value, Settings) else value
        for key, value in vars(settings).items()
        if isinstance(value, Settings) or repr(value) != repr(to_builtin_types(value))
    }


def _split_trainer_options(trainer: Mapping[str, Any]) -> tuple[Config, Config]:
    """Return the plain-data options, which the parser validates, and those that hold objects."""

    def is_data(value: Any) -> bool:
        if type(value) in (list, dict):
            return all(map(is_data, value.values() if type(value) is dict else value))
        return value is None or type(value) in (bool, int, float, str)

    def to_plain_value(value: Any) -> Any:
        if isinstance(value, numbers.Real) and hasattr(value, "item"):
            return value.item()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return list(value) if isinstance(value, tuple) else value

    options = {name: to_plain_value(value) for name, value in trainer.items()}
    plain_options = {name: value for name, value in options.items() if is_data(value)}
    return plain_options, {
        name: value for name, value in options.items() if name not in plain_options
    }


@contextmanager
def _preserve_global_seeds() -> Iterator[None]:
    """Restore the global RNGs, which a run seeds. Otherwise a random sweep would repeat itself."""
    environment = {name: os.environ[name] for name in SEED_VARIABLES if name in os.environ}
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with preserve_rng_state(), torch.random.fork_rng(devices=devices):
            yield
    finally:
        for name in SEED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(environment)
