"""Selects a run's final weights: the averaged ones, if validation finds them no worse."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence

from lzapp.datamodules.envs.rng import fork_global_rng
from lzapp.datamodules.seeding import derive_seed
from lzapp.errors import LzappError
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.learner import Learner
from lzapp.lightning_modules.learner_module import LearnerModule
from lzapp.lightning_modules.weight_averaging import use_averaged_weights


class _ValidationInterrupted(Exception):
    """A signal stopped the evaluation before all of its episodes ended."""


def can_select_final_weights(module: LearnerModule) -> bool:
    """Return whether the run plays validation episodes, on which weights can be compared."""
    settings = module.data.settings
    return bool(module.trainer.enable_validation and settings.env and settings.val_episodes)


def select_final_weights(module: LearnerModule) -> None:
    """Replace trained weights by their average where its validation return is no lower.

    It does nothing before the run's last update, or without averaged weights. If the comparison is
    interrupted, nothing changes, and a resumed run repeats it. Every rank must call it.
    """
    if not (can_select_final_weights(module) and module.loop.is_finished):
        return
    try:
        accepted = _find_accepted_learners(module)
    except _ValidationInterrupted:
        return
    update_count = module.loop.update_count
    for name, learner in module.learners.items():
        if learner in accepted:
            learner.apply_averaged_weights(update_count)
            if module.spaces.players == 2 and learner.settings.arena.matches:
                seed = derive_seed(module.data.seed, "arena", update_count)
                _, is_promoted = learner.play_promotion_match(
                    update_count, seed, module.data.rank_info
                )
                if is_promoted:
                    module.record_promotions({name})
        learner.averager.clear()


def _find_accepted_learners(module: LearnerModule) -> list[Learner]:
    """Return the learners whose averaged weights pass.

    A member of a team must pass alone, since the team's return may not depend on it. The team must
    then pass with the averaged weights of all such members.
    """
    learners = [learner for learner in module.learners.values() if learner.averager.sample_count]
    if len(module.members) > 1:
        learners = [
            learner
            for learner in learners
            if _is_average_no_worse(module, [learner], learner.get_validation_agent)
        ]
    if learners and _is_average_no_worse(module, learners, module.get_validation_agent):
        return learners
    return []


def _is_average_no_worse(
    module: LearnerModule, learners: Sequence[Learner], get_agent: Callable[[], Agent]
) -> bool:
    """Compare the averaged weights of `learners` with the trained ones, on the same episodes."""
    trained_returns = _measure_returns(module, get_agent)
    with contextlib.ExitStack() as stack:
        for learner in learners:
            stack.enter_context(use_averaged_weights(learner.network, learner.averager.weights))
            learner.broadcast_buffers()
        try:
            averaged_returns = _measure_returns(module, get_agent)
        except LzappError as error:
            # The trained weights have just completed these episodes, so the average is at fault:
            # for example, its actions made a simulator diverge.
            if module.trainer.world_size > 1:  # the other ranks are waiting in a collective
                raise
            print(f"lzapp: The averaged weights are rejected. {error}", file=sys.stderr)
            return False
    # The step budget of an evaluation may admit fewer episodes of one of the two.
    count = min(len(trained_returns), len(averaged_returns))
    return math.fsum(averaged_returns[:count]) >= math.fsum(trained_returns[:count])


def _measure_returns(module: LearnerModule, get_agent: Callable[[], Agent]) -> list[float]:
    """Return the validation episodes' returns in seed order, the same on all ranks."""
    evaluator = module.data.evaluator
    episode_count = module.data.settings.val_episodes
    with fork_global_rng(evaluator.seed, evaluator.rank_info.rank):
        scores = evaluator.compute_scores(get_agent(), module.device, episode_count)
    if not scores:
        raise _ValidationInterrupted
    # A subclass's agent may depend on more than the weights, such as on a promotion.
    if get_agent == module.get_validation_agent and not module.overrides_agent:
        module.cached_scores[module.hash_weights()] = scores
    return scores["return"]
