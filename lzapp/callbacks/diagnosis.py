# mypy: disable-error-code="override"
"""The final report of a run: its score, and suggested settings if the agent did not learn."""

import statistics
from collections.abc import Iterator, Sequence

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from lzapp.callbacks.model_selection import (
    ModelSelectionCallback,
    PairedDifference,
    ValidationResult,
)
from lzapp.datamodules.baselines import RandomPolicy, compute_values_and_returns
from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.envs.rng import fork_global_rng
from lzapp.datamodules.evaluation import Evaluator, Scores, format_mean_and_error, format_number
from lzapp.datamodules.games.arena import play_match
from lzapp.datamodules.games.opponents import RandomOpponent
from lzapp.datamodules.replay.storage import RUNNING, TERMINATED, Transitions
from lzapp.errors import LzappError
from lzapp.lightning_modules.module import PlanningModule

# These sample sizes decide most comparisons with random play.
MIN_EPISODES = 5
MIN_GAMES = 16
SIGNIFICANCE_Z = 2.5  # standard errors
MEMORY_OPTION = "--model.network.memory true"
TEACHER_OPTION = "--data.teacher module:function"


class DiagnosisCallback(Callback):
    """Compares the trained agent with random play, and suggests settings if it is no better.

    The comparison runs in `create_report`: on one rank, after all checkpoints are saved.
    """

    def __init__(self, model_selection: ModelSelectionCallback) -> None:
        self.model_selection = model_selection
        self.constant_reward: float | None = None  # set if every step in replay has this reward

    def on_train_end(self, trainer: Trainer, pl_module: PlanningModule) -> None:
        """Record what the report needs from all ranks, before Lightning's teardown."""
        self.module = pl_module
        self.data = pl_module.data
        self.device = pl_module.device
        self.update_count = trainer.global_step
        self.data.settle()
        storage = pl_module.loop.replay.storage
        indices = torch.arange(storage.capacity_per_env, device=storage.device)
        is_filled = (indices < storage.write_counts[:, None]).flatten()
        rewards = _find_distinct_rewards(storage.transitions, is_filled)
        if self.data.dataset:
            rewards += _find_distinct_rewards(self.data.dataset.storage.transitions, True)
        distinct_rewards = set().union(*self.data.rank_info.all_gather(rewards))
        self.constant_reward = distinct_rewards.pop() if len(distinct_rewards) == 1 else None

    def create_report(self, is_finished: bool, has_checkpoints: bool) -> list[str]:
        """Return the result line followed by any diagnosis lines, or nothing without a score.

        Args:
            is_finished: Whether the run used its whole budget. If not, only its score is reported.
            has_checkpoints: Whether to report the agent in best.ckpt instead of the last one.
        """
        latest = self.model_selection.latest_result
        is_finished_game = self.module.spaces.players == 2 and is_finished and self.module.scores
        if not (latest or is_finished_game):
            return []
        assert self.data.seed is not None
        self.evaluator = Evaluator(
            self.data.env_factory, self.data.seed, RankInfo(), is_budgeted=True
        )
        warnings = self._describe_truncated_episodes()
        if not latest:
            with fork_global_rng(self.evaluator.seed):
                return [*self._report_game_result(), *warnings]

        best = self.model_selection.best_history[-1] if has_checkpoints else latest
        subject = "best.ckpt" if has_checkpoints else "the last agent"
        summary = f"{subject} scores {format_mean_and_error(best.returns)}"
        episode_count = len(best.returns)
        if episode_count != self.data.settings.val_episodes:
            summary += " in 1 episode" if episode_count == 1 else f" in {episode_count:,} episodes"
        if best.update != self.update_count:
            latest_score = format_mean_and_error(latest.returns)
            summary += f" (from update {best.update:,}; the last agent {latest_score})"
        if not is_finished:
            return [summary, *warnings]
        try:
            with fork_global_rng(self.evaluator.seed):
                return [*self._report_against_random(best, summary), *warnings]
        except LzappError as error:  # training itself has succeeded
            return [f"{summary}; the comparison with random play failed. {error}", *warnings]

    def _describe_truncated_episodes(self) -> list[str]:
        """Return a line on the last validation's episodes that hit the step limit, if any did."""
        scores = self.module.scores
        flags = scores.get("cut", [])
        if not any(flags):
            return []
        line = (
            f"{sum(flags):.0f} of {len(flags)} episodes in the last validation did not end, and "
            f"were cut at {max(scores['length']):,.0f} steps: their returns are partial."
        )
        if not self.data.env_factory.game:
            line += " data.val_max_steps sets the limit."
        return [line]

    def _report_game_result(self) -> Iterator[str]:
        """Play against a random opponent: a strong one beats good and untrained agents alike."""
        agent = self.module.get_validation_agent()
        game = self.data.env_factory.game
        assert game is not None
        returns: list[float] = []
        for game_count in (MIN_GAMES, 4 * MIN_GAMES):
            seed = self.evaluator.seed + game_count
            match = play_match(game, agent, RandomOpponent(), game_count, seed, device=self.device)
            returns += match.returns
            has_learned = _is_significantly_better(returns, [0.0] * len(returns))
            if has_learned:
                break
        yield f"the last agent scores {format_mean_and_error(returns)} against random play"
        if not has_learned:
            yield f"It does not clearly beat random play. Try {self._longer_run_option}."

    def _report_against_random(self, best: ValidationResult, summary: str) -> Iterator[str]:
        has_learned, random_returns = self._compare_with_random(best)
        is_improving = self._is_improving(statistics.fmean(random_returns))
        is_online = self.data.settings.env_steps > 0
        longer_run = self._longer_run_option
        summary += f", and random play {format_mean_and_error(random_returns)}"
        if has_learned and is_improving:
            summary += f"; it is still improving, so try {longer_run}"
        yield summary
        if has_learned:
            return
        if self.constant_reward is not None:
            reward = format_number(self.constant_reward)
            yield f"No reward was seen: every step in replay paid {reward}."
            if is_online:
                yield (
                    f"Show it the way with {TEACHER_OPTION}, reward progress, or try {longer_run}."
                )
            else:
                yield "Add episodes that reach a reward to the dataset."
            return
        if is_improving:
            yield "It does not clearly beat random play, but is still improving."
            yield f"Try {longer_run}."
        else:
            yield "It does not clearly beat random play."
            if is_online:
                yield f"Try {longer_run}, or a rule that works as {TEACHER_OPTION}."
            else:
                yield f"Try {longer_run}, or logs with more varied actions."
        yield from self._report_value_estimates()

    def _evaluate_random_policy(self, episode_count: int) -> Scores:
        policy = RandomPolicy(self.module.spaces.actions, self.evaluator.seed)
        return self.evaluator.compute_scores(policy, self.device, episode_count)

    def _compare_with_random(self, best: ValidationResult) -> tuple[bool, list[float]]:
        """Return whether `best` significantly beats a random policy, and that policy's returns.

        The sample grows in up to three stages, only while the comparison is inconclusive.
        """
        settings = self.data.settings
        returns = best.returns
        random_scores = self._evaluate_random_policy(min(MIN_EPISODES, len(returns)))
        random_returns = random_scores["return"]
        if PairedDifference.from_returns(returns, random_returns).exceeds(2 * SIGNIFICANCE_Z):
            return True, random_returns

        episode_budget = int(settings.env_steps / 10 / statistics.fmean(random_scores["length"]))
        episode_count = min(len(returns), max(settings.val_episodes, episode_budget))
        if episode_count > MIN_EPISODES:
            random_returns = self._evaluate_random_policy(episode_count)["return"]

        difference = PairedDifference.from_returns(returns, random_returns)
        is_inconclusive = difference.exceeds(1) and not difference.exceeds(SIGNIFICANCE_Z)
        if is_inconclusive and best.update == self.update_count:
            random_returns = self._evaluate_random_policy(4 * episode_count)["return"]
            agent = self.module.get_validation_agent()
            returns = self.evaluator.compute_scores(agent, self.device, 4 * episode_count)["return"]
        return _is_significantly_better(returns, random_returns), random_returns

    def _is_improving(self, random_mean: float) -> bool:
        """Return whether roughly the last fifth of the run brought a significant gain.

        That gain must also exceed a tenth of the agent's total gain over `random_mean`.
        """
        *history, last = self.model_selection.best_history
        earlier = [result for result in history if result.update <= 0.85 * self.update_count]
        if last.update != self.update_count:
            return False
        if not earlier or earlier[-1].update < 0.6 * self.update_count:
            return False
        if len(set(last.returns)) == 1:  # constant returns are most likely the maximum
            return False
        min_gain = 0.1 * (statistics.fmean(last.returns) - random_mean)
        gains = (PairedDifference.from_returns(last.returns, result.returns) for result in earlier)
        return all(gain.exceeds(SIGNIFICANCE_Z) and gain.mean > min_gain for gain in gains)

    def _report_value_estimates(self) -> Iterator[str]:
        settings = next(iter(self.module.learners.values())).settings
        discount = settings.search.discount
        values, returns = compute_values_and_returns(
            self.evaluator, self.module.get_validation_agent(), discount, MIN_EPISODES, self.device
        )
        yield (
            f"It predicts a discounted return of {format_mean_and_error(values)}, "
            f"and gets {format_mean_and_error(returns)}."
        )
        if not settings.network.memory:
            yield f"If an observation hides part of the state, try {MEMORY_OPTION}."
        length = statistics.fmean(self.module.scores.get("length", [0]))
        if length > 1 and discount**length < 0.05:
            horizon = format_number(1 / (1 - discount))
            yield f"It looks about {horizon} steps ahead, in episodes of {format_number(length)}."
            yield f"If rewards come late, try --model.search.discount {1 - 1 / length:.5g}."

    @property
    def _longer_run_option(self) -> str:
        settings = self.data.settings
        if settings.env_steps:
            return f"--data.env_steps {3 * settings.env_steps}"
        return f"--data.final_updates {3 * settings.final_updates}"


def _find_distinct_rewards(transitions: Transitions, is_filled: Tensor | bool) -> list[float]:
    """Return enough of the rewards where `is_filled` to tell whether any two differ."""
    is_running = (transitions.step_type == RUNNING) & is_filled
    rewards = transitions.reward[is_running].unique()[:2].tolist()
    if (transitions.step_type == TERMINATED).any():
        rewards.append(0.0)  # the reward of the absorbing state
    return rewards


def _is_significantly_better(returns: Sequence[float], baseline: Sequence[float]) -> bool:
    return PairedDifference.from_returns(returns, baseline).exceeds(SIGNIFICANCE_Z)
