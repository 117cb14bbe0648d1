# mypy: disable-error-code="override"
"""Selects the best validated agent: the latest that no earlier best beats significantly.

Training tends to improve an agent, whereas the maximum of noisy scores mostly selects for noise.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from pytorch_lightning import Callback, Trainer

from lzapp.datamodules.envs.rng import fork_global_rng
from lzapp.lightning_modules.module import PlanningModule

# In standard errors, for odds of four to one. It is low because discarding a better agent is the
# costlier error.
SELECTION_Z = 0.84


class ValidationResult(NamedTuple):
    """The validation returns of the agent after `update` updates."""

    update: int
    returns: list[float]  # by episode; all validations of a run use the same seeds in order


class PairedDifference(NamedTuple):
    """The mean difference between two agents' returns on the episodes that both have played."""

    mean: float
    standard_error: float
    first_standard_error: float  # the part of `standard_error` attributable to the first agent

    @classmethod
    def from_returns(cls, first: Sequence[float], second: Sequence[float]) -> Self:
        """Return the statistics of `first - second`, truncated to the shorter sequence."""
        count = min(len(first), len(second))
        first_returns = np.array(first[:count])
        differences = first_returns - second[:count]
        ddof = min(count - 1, 1)
        error = differences.std(ddof=ddof) / math.sqrt(count)
        first_error = first_returns.std(ddof=ddof) / math.sqrt(count)
        return cls(differences.mean(), error, min(first_error, error / math.sqrt(2)))

    def exceeds(self, z_score: float) -> bool:
        """Return whether the mean is more than `z_score` standard errors above zero."""
        return self.mean > z_score * self.standard_error


def is_significantly_worse(returns: Sequence[float], earlier: Sequence[ValidationResult]) -> bool:
    """Return whether any of `earlier` beats `returns`, after correcting for selection bias."""
    if not earlier:
        return False
    # The expected maximum of len(earlier) standard normal samples, by Blom's formula.
    bias = statistics.NormalDist().inv_cdf((len(earlier) - 0.375) / (len(earlier) + 0.25))
    for result in earlier:
        mean, error, first_error = PairedDifference.from_returns(result.returns, returns)
        if mean - bias * first_error > SELECTION_Z * error:
            return True
    return False


class ModelSelectionCallback(Callback):
    """Tracks the best validation result. In two-player games the arena selects instead.

    All ranks see all returns, so they select the same agent.

    Attributes:
        best_history: Each result that was the best when it was added. The last still is.
        latest_result: The result of the last validation, or None if it gave none.
    """

    def __init__(self) -> None:
        self.best_history: list[ValidationResult] = []
        self.latest_result: ValidationResult | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: PlanningModule) -> None:
        """Add the validation's result, with more episodes if `data.val_share` allows them."""
        self.latest_result = None
        scores = pl_module.scores
        if trainer.sanity_checking or pl_module.spaces.players == 2 or "return" not in scores:
            return
        evaluator = pl_module.data.evaluator
        returns = evaluator.last_returns or scores["return"]  # a subclass may bypass the evaluator
        episode_count = _get_episode_budget(trainer, pl_module)
        if episode_count >= 2 * len(returns):
            with fork_global_rng(evaluator.seed, evaluator.rank_info.rank):
                agent = pl_module.get_validation_agent()
                scores = evaluator.compute_scores(agent, pl_module.device, episode_count)
            if not scores:  # interrupted: a resumed run repeats the validation
                return
            returns = scores["return"]
        self.add_result(ValidationResult(trainer.global_step, returns))

    def add_result(self, result: ValidationResult) -> None:
        """Record `result`, and make it the best unless an earlier best is significantly better."""
        self.latest_result = result
        # A run that resumes from before its best.ckpt repeats validations that it has compared.
        is_repeated = self.best_history and result.update <= self.best_history[-1].update
        if not (is_repeated or is_significantly_worse(result.returns, self.best_history)):
            self.best_history.append(result)


def _get_episode_budget(trainer: Trainer, module: PlanningModule) -> int:
    """Return how many episodes fit in this validation's fraction of `data.val_share`.

    That is 0 if the returns have no noise to average out, or if the opponent's cost is unknown.
    """
    settings = module.data.settings
    has_other_opponent = settings.opponent and settings.val_opponent not in (
        None,
        settings.opponent,
    )
    if len(set(module.scores["return"])) == 1 or has_other_opponent:
        return 0
    total_updates = module.loop.schedule.budget_updates
    fraction = min((trainer.val_check_batch or 0) / total_updates, 1)
    cost_ratio = 1.0  # of a validation step to a training step
    for learner in module.learners.values():
        search = learner.settings.search
        cost_ratio = max(cost_ratio, search.for_evaluation().simulations / search.simulations)
    steps = settings.val_share * fraction * max(settings.env_steps, total_updates) / cost_ratio
    return int(steps / statistics.fmean(module.scores["length"]))
