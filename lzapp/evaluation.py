"""`lzapp.evaluate`: the episodes of `lzapp validate`, without a Trainer or a run directory."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from lzapp.configs.data_settings import DataSettings
from lzapp.configs.import_policy import Components, find_untrusted_env_imports
from lzapp.configs.nested import merge_nested
from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.envs.factories import EnvFactory, GameEnvFactory, create_env_factory
from lzapp.datamodules.envs.rng import fork_global_rng
from lzapp.datamodules.evaluation import Evaluator, Scores
from lzapp.datamodules.games.arena import ProgressCallback
from lzapp.errors import require
from lzapp.kernels.execution.devices import CPU
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.compatibility import apply_trained_encoding
from lzapp.loading import load

PROGRESS_DELAY_SECONDS = 2.0  # before progress is shown


def evaluate(
    agent: Agent | str | Path,
    env: Any = None,
    episodes: int = 100,
    seed: int = 0,
    *,
    parts: Components = (),
    **data: Any,
) -> Scores:
    """Play evaluation episodes, as `lzapp validate` does.

    Args:
        agent: An agent or a team, or the path of a checkpoint or a team file.
        env: As `data.env`. By default the agent's own, unless that would import your code.
        episodes: The number of episodes or games.
        seed: The seed of the episodes, as `seed_everything`.
        parts: If `agent` is a path, the custom components that it may import, as in `lzapp.load`.
        data: Any other `data` setting. The rest are those that the agent was trained with.

    Returns:
        For each metric, one value for each episode or game; NaN where an episode lacks it.

    Raises:
        LzappError: If an argument is invalid, or the environment does not match the agent.
    """
    require(type(seed) is int and 0 <= seed < 2**64, f"seed must be from 0 to 2**64, not {seed!r}.")
    require("val_episodes" not in data, "Give the number of episodes as episodes=.")
    if isinstance(agent, str | Path):
        agent = load(agent, env=env, parts=parts)
    require(
        isinstance(agent, Agent),
        f"lzapp.evaluate needs an agent or a checkpoint's path, not {type(agent).__name__}.",
    )
    overrides = {"positions": None, **data, "val_episodes": episodes}
    if env is not None:
        overrides["env"] = env
    min_episodes = 0 if overrides["positions"] else 1
    require(
        isinstance(episodes, int | float) and episodes >= min_episodes,
        f"episodes must be at least 1, not {episodes!r}.",
    )
    with fork_global_rng(seed):
        env_factory = create_agent_env_factory(agent, overrides)
    return evaluate_agent(agent, env_factory, seed)


def evaluate_agent(agent: Agent, env_factory: EnvFactory, seed: int) -> Scores:
    """Return the scores of `agent` on the validation episodes and positions of `env_factory`."""
    episode_count = env_factory.settings.val_episodes
    with _show_progress(episode_count) as progress_callback:
        evaluator = Evaluator(env_factory, seed, RankInfo())
        # In a new session a team starts at its first turn, and the caller's state is unchanged.
        session = agent.session()
        device = getattr(agent, "device", CPU)
        with fork_global_rng(evaluator.seed, evaluator.rank_info.rank):
            episodes = evaluator.play_episodes(session, device, episode_count, progress_callback)
            position_scores = evaluator.score_positions(session, device)
    rows = episodes.values()
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name, math.nan) for row in rows] for name in names} | position_scores


def create_agent_env_factory(agent: Agent, overrides: Mapping[str, Any]) -> EnvFactory:
    """Return a factory for the agent's training environment, with `data` settings overridden.

    Raises:
        LzappError: If no environment is known, if a saved setting imports code and is not in
            `overrides`, or if the environment's spaces do not match the agent's.
    """
    saved = agent.data_config or agent.spaces.observation_settings
    settings = DataSettings.resolve(merge_nested(saved, dict(overrides)))
    if agent.game and not {"env", "env_kwargs"} & overrides.keys():  # the game is already checked
        env_factory: EnvFactory = GameEnvFactory(settings, agent.game)
    else:
        require(settings.env, "Name the environment as env=.")
        untrusted_imports = find_untrusted_env_imports({"data": saved}) if "env" in saved else {}
        for key, value in untrusted_imports.items():
            name = key.removeprefix("data.")
            require(
                name in overrides,
                "The agent's run names code that lzapp may not import by itself. If you trust it, "
                f"name it again: add {name}={value!r}",
            )
        env_factory = create_env_factory(settings)
    env_factory.apply_settings(settings)
    apply_trained_encoding(env_factory, agent.spaces)
    return env_factory


@contextmanager
def _show_progress(episode_count: int) -> Iterator[ProgressCallback]:
    """Yield a callback that advances a progress bar on stderr.

    Episodes run in parallel and may all end late, so the bar counts vector steps too.
    """
    console = Console(stderr=True)
    show_time = time.monotonic() + PROGRESS_DELAY_SECONDS
    columns = (MofNCompleteColumn(), "episodes, step {task.fields[step]:,}", TimeElapsedColumn())
    bar = Progress("evaluating", BarColumn(), *columns, console=console, transient=True)
    task = bar.add_task("", total=episode_count, step=0)
    is_interactive = console.is_terminal or console.is_jupyter
    vector_steps = itertools.count(1)

    def progress_callback(finished_count: int) -> None:
        bar.update(task, advance=finished_count, step=next(vector_steps))
        if is_interactive and time.monotonic() >= show_time:
            bar.start()

    try:
        yield progress_callback
    finally:
        if bar.live.is_started:
            bar.stop()
