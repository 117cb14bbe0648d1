"""Evaluates an agent without exploration. The ranks divide the episodes, and each counts once."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch

from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.envs.env_errors import wrap_env_errors
from lzapp.datamodules.envs.env_factory import EnvFactory
from lzapp.datamodules.envs.metrics import FlagMetrics
from lzapp.datamodules.envs.rollout import run_episodes
from lzapp.datamodules.games.arena import ProgressCallback, play_match
from lzapp.datamodules.games.opponents import make_opponent
from lzapp.datamodules.games.solved_positions import read_positions, score_positions
from lzapp.datamodules.policy import Policy
from lzapp.datamodules.seeding import derive_seed
from lzapp.errors import LzappError

EpisodeMetrics = dict[str, float]
Scores = dict[str, list[float]]  # by metric, one entry for each episode, game or position

# The step budget of an evaluation during training is the largest of these three.
MIN_EVALUATION_STEPS = 20_000
MIN_EPISODE_STEPS = 1_000  # times the number of episodes
EVALUATION_FRACTION = 0.1  # of the training budget


def format_number(value: float) -> str:
    """Format `value` with four significant digits, or as an integer from 1,000 on."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def compute_standard_error(values: Sequence[float]) -> float:
    """Return the standard error of the mean, or NaN for fewer than two values."""
    return statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else math.nan


def format_mean_and_error(values: Sequence[float]) -> str:
    """Return "mean +/- standard error", or only the mean if the error is 0 or undefined."""
    mean = format_number(statistics.fmean(values))
    error = compute_standard_error(values)
    return f"{mean} +/- {format_number(float(f'{error:.2g}'))}" if error > 0 else mean


class Evaluator:
    """Plays seeded episodes, or a match against an opponent. Every rank must make each call.

    Args:
        env_factory: The environment or game, and the `data` settings.
        seed: The run's seed.
        rank_info: This process's rank.
        is_budgeted: For use in training. No further episode counts once the earlier ones have
            used the step budget. An episode is never shortened to fit it.

    Attributes:
        should_stop: Polled after each step. Once it returns True, the evaluation is interrupted,
            and returns no episodes.
        last_returns: The returns of the latest `__call__`, in seed order.
        spent_steps: The steps of all evaluations whose mean length exceeded `MIN_EPISODE_STEPS`.
    """

    def __init__(
        self, env_factory: EnvFactory, seed: int, rank_info: RankInfo, is_budgeted: bool = False
    ) -> None:
        self.env_factory = env_factory
        self.seed = derive_seed(seed, "validation")
        self.rank_info = rank_info
        self.is_budgeted = is_budgeted
        self.should_stop: Callable[[], bool] | None = None
        self.last_returns: list[float] = []
        self.spent_steps = 0
        self.flag_metrics = FlagMetrics()
        self.positions = None
        self.opponent = None
        settings = env_factory.settings
        game = env_factory.game
        if settings.positions:
            if not game:
                raise LzappError("data.positions needs a board game.")
            self.positions = read_positions(settings.positions, game)
        if game and game.players == 2:
            name = settings.val_opponent or settings.opponent or "mcts:16"
            self.opponent = make_opponent(name, game)

    @property
    def training_steps(self) -> int:
        """The size of the run: its environment steps, or its updates if it is offline."""
        return self.env_factory.settings.env_steps or self.env_factory.settings.final_updates

    def is_over_budget(self, progress: float) -> bool:
        """Return whether validation has taken more steps than training at `progress`, 0 to 1."""
        return self.is_budgeted and self.spent_steps > progress * self.training_steps

    def __call__(self, agent: Policy, device: torch.device, played: Scores | None = None) -> Scores:
        """Return the scores of `data.val_episodes` and `data.positions`; none if interrupted.

        `played` holds the scores of the episodes, if `agent` has already played them.
        """
        episode_count = self.env_factory.settings.val_episodes
        scores = played or self.compute_scores(agent, device, episode_count)
        if episode_count and not scores:
            return {}
        self.last_returns = scores.get("return", [])
        return scores | self.score_positions(agent, device)

    def compute_scores(self, agent: Policy, device: torch.device, episode_count: int) -> Scores:
        """Return the result of `play_episodes`, grouped by metric."""
        scores = defaultdict(list)
        for episode in self.play_episodes(agent, device, episode_count).values():
            for name, value in episode.items():
                scores[name].append(value)
        return dict(scores)

    def play_episodes(
        self,
        agent: Policy,
        device: torch.device,
        episode_count: int,
        progress_callback: ProgressCallback | None = None,
    ) -> dict[int, EpisodeMetrics]:
        """Play the first `episode_count` episodes or games, or as many as the step budget admits.

        Returns:
            The metrics of all ranks' episodes by index, in seed order; none if interrupted.

        Raises:
            LzappError: The environment or the agent failed.
        """
        game = self.env_factory.game
        if game and self.opponent:
            match = play_match(
                game,
                agent,
                self.opponent,
                episode_count,
                self.seed,
                self.rank_info,
                device,
                progress_callback=progress_callback,
            )
            return dict(enumerate(match.get_episode_metrics()))
        if not episode_count:
            return {}
        min_budget = MIN_EPISODE_STEPS * episode_count
        step_budget = math.inf
        if self.is_budgeted:
            step_budget = max(
                EVALUATION_FRACTION * self.training_steps, MIN_EVALUATION_STEPS, min_budget
            )
        try:
            local_result = self._play_local_episodes(
                agent, device, episode_count, step_budget, progress_callback
            )
        except LzappError as error:
            raise LzappError(f"In validation: {error}") from error
        finished: dict[int, EpisodeMetrics] = {}
        step_count = 0
        for rank_episodes, rank_step_count in self.rank_info.all_gather(local_result):
            finished |= rank_episodes
            step_count += rank_step_count

        episodes = {}
        total_length = 0.0
        for index in range(episode_count):
            if total_length >= step_budget:
                break
            if index not in finished:
                return {}
            episodes[index] = finished[index]
            total_length += finished[index]["length"]
        if total_length > min_budget:
            self.spent_steps += step_count
        self.flag_metrics.fill_missing(list(episodes.values()), ())
        return episodes

    def score_positions(self, agent: Policy, device: torch.device) -> Scores:
        """Return the agent's scores on the solved positions of `data.positions`, if any."""
        game = self.env_factory.game
        if not (game and self.positions):
            return {}
        scores = score_positions(self.positions, game, agent, self.rank_info, device)
        return self.rank_info.all_gather_samples(scores)

    def _play_local_episodes(
        self,
        agent: Policy,
        device: torch.device,
        episode_count: int,
        step_budget: float,
        progress_callback: ProgressCallback | None,
    ) -> tuple[dict[int, EpisodeMetrics], int]:
        """Return this rank's episodes by index, and the number of steps that it took.

        Environment i of n plays episodes i, i + n, and so on, so short ones are not favoured.
        """
        max_envs = self.env_factory.get_max_validation_envs(self.rank_info.world_size)
        env_count = min(episode_count, self.env_factory.settings.val_episodes, max_envs)
        env_ids = self.rank_info.get_shard_indices(env_count)
        episodes: dict[int, EpisodeMetrics] = {}
        if not env_ids:
            return episodes, 0

        def get_quotas(total: int) -> list[int]:
            return [len(range(env_id, total, env_count)) for env_id in env_ids]

        lengths = np.zeros(episode_count, np.int64)
        indices = first_indices = np.array(env_ids)  # of each environment's current episode
        with self.env_factory.open_validation_vec_env(env_ids, self.seed, device) as vec_env:
            vec_env.episode_quota[:] = get_quotas(episode_count)
            with wrap_env_errors():
                vec_env.reset()
            for step in run_episodes(agent, vec_env):
                is_counted = indices < episode_count
                lengths[indices[is_counted]] += ~step.result.is_idle[is_counted]  # type: ignore[index]
                for env_index, episode in step.result.episode_metrics.items():
                    if is_counted[env_index]:
                        episodes[int(indices[env_index])] = episode
                indices = first_indices + env_count * vec_env.episode_indices
                # Stop the episodes whose predecessors have already used the budget.
                admitted_count = int(np.searchsorted(lengths.cumsum(), step_budget)) + 1
                if admitted_count < episode_count:
                    episode_count = admitted_count
                    vec_env.episode_quota[:] = get_quotas(episode_count)
                if progress_callback:
                    progress_callback(len(step.episode_metrics))
                if self.should_stop and self.should_stop():
                    break
        return episodes, int(lengths.sum())
