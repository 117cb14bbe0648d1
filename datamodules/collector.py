"""Collects experience: the actors and the explorer step a vector environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.envs.env_errors import wrap_env_errors
from lzapp.datamodules.envs.env_factory import EnvFactory
from lzapp.datamodules.exploration.explorer import ExplorationContext
from lzapp.datamodules.exploration.validated_explorer import ValidatedExplorer
from lzapp.datamodules.offline.teacher import Teacher
from lzapp.datamodules.policy import Actors, PolicyOutput, RecurrentState
from lzapp.datamodules.pytree import move_to_device, tree_map, tree_where
from lzapp.datamodules.replay.storage import (
    RUNNING,
    TERMINATED,
    TRUNCATED,
    Segment,
    Transitions,
    create_transitions,
)
from lzapp.datamodules.seeding import derive_seed, make_generator
from lzapp.errors import LzappError

# One time step of a `Segment`: transitions, each learner's policy output, and `is_present`.
SegmentRow = tuple[Transitions, tuple[PolicyOutput, ...], Tensor]


class Collector:
    """Owns this rank's training environments, and returns their steps as segments.

    Args:
        env_factory: The environment and the `data` settings.
        env_ids: The indices of this rank's environments among `data.envs`.
        run_seed: Determines the episodes, whichever rank plays them.
        rank_seed: Determines the searches and the exploration.
        device: The device of the observations.

    Attributes:
        teacher: Selects the warm-up's actions instead of the explorer.
        has_warm_start: Whether the run has a teacher, a dataset or initial weights.
    """

    teacher: Teacher | None = None
    has_warm_start = False

    def __init__(
        self,
        env_factory: EnvFactory,
        env_ids: range,
        run_seed: int,
        rank_seed: int,
        device: torch.device,
    ) -> None:
        self.settings = env_factory.settings
        self.seed = rank_seed
        self.explorer = ValidatedExplorer(self.settings, env_factory.spaces, len(env_ids))
        with wrap_env_errors():
            self.vec_env = env_factory.create_vec_env(env_ids, run_seed, True, device)
            self.vec_env.reset()
        self.recurrent_states: dict[int, RecurrentState] = {}  # by learner, for those with memory
        self._episode_metrics: list[dict[str, float]] = []

    def collect_segment(
        self, vector_steps: range, actors: Actors, progress: float, is_warmup: bool
    ) -> Segment:
        """Step every environment once for each of `vector_steps`.

        Args:
            vector_steps: Counted from the start of the run. They seed search and exploration.
            actors: The policies that act.
            progress: The completed fraction of the run, over which exploration decays.
            is_warmup: Whether the teacher or the explorer selects all actions.

        Raises:
            LzappError: An environment or a component failed. The message names the step.
        """
        explore_fraction = 1.0 if is_warmup else self.settings.random_share * (1 - progress)
        teacher = self.teacher if is_warmup else None
        rows: list[SegmentRow] = []
        for step in vector_steps:
            try:
                rows += self._collect_vector_step(step, actors, explore_fraction, progress, teacher)
            except LzappError as error:
                env_step = step * self.settings.envs
                raise LzappError(f"At environment step {env_step:,}: {error}") from error
        stacked = tree_map(lambda *fields: torch.stack(fields), *rows)
        return Segment(*stacked, actors.weight_versions)

    def _collect_vector_step(
        self,
        vector_step: int,
        actors: Actors,
        explore_fraction: float,
        progress: float,
        teacher: Teacher | None,
    ) -> list[SegmentRow]:
        """Return the step's row and, if any episode ended, a row of final observations."""
        vec_env = self.vec_env
        device = vec_env.device
        agent_input = vec_env.agent_input
        player = vec_env.player
        is_active = torch.from_numpy(~vec_env.is_idle)
        generator = make_generator(self.seed, "search", vector_step, device=device)
        outputs = actors.run_policies(agent_input, self.recurrent_states, generator)
        context = ExplorationContext(
            actors.merge_actions(outputs, vector_step),
            agent_input,
            outputs,
            explore_fraction,
            progress,
            derive_seed(self.seed, "explorer", vector_step),
            self.has_warm_start,
        )
        action = teacher(vec_env, context) if teacher else self.explorer.choose(context)
        self.recurrent_states = {
            index: state
            for index, output in enumerate(outputs)
            if (state := output.get_recurrent_state(action))
        }
        with wrap_env_errors():
            result = vec_env.step(action)
        if not teacher:
            self.explorer.observe(result)
        for episode in result.episode_metrics.values():
            self._episode_metrics.append(_rename_capped(episode, vec_env.episode_limit.max_steps))

        reward = move_to_device(torch.tensor(result.reward, dtype=torch.float32), device)
        transitions = create_transitions(vec_env.spaces, agent_input, player, action, reward)
        row = (transitions, outputs, is_active)
        if not (result.terminated.any() or result.truncated.any()):
            return [row]

        final = result.final
        if final.legal is not None:  # a final observation may have no legal action
            final = final._replace(legal=final.legal | ~final.legal.any(1, keepdim=True))
        if result.truncated.any():
            # Targets bootstrap from the value at a truncation. A terminal state cannot be
            # searched, so its predecessor fills its row of the batch.
            is_terminal = move_to_device(torch.from_numpy(result.terminated), device)
            search_input = tree_where(is_terminal, agent_input, final)
            outputs = actors.run_policies(search_input, self.recurrent_states, generator)
        step_type = torch.tensor(
            TERMINATED * result.terminated + TRUNCATED * result.truncated, dtype=torch.uint8
        )
        final_transitions = create_transitions(
            vec_env.spaces, final, result.final_player, action, reward * 0
        )._replace(step_type=move_to_device(step_type, device))
        return [row, (final_transitions, outputs, step_type != RUNNING)]

    def take_episode_metrics(self) -> list[dict[str, float]]:
        """Return the metrics of the episodes that have ended since the previous call."""
        episodes = self._episode_metrics
        self._episode_metrics = []
        return episodes

    def state_dict(self) -> list[dict[str, Any]]:
        """Return each environment's open episode, explorer state and recurrent states."""
        states = []
        pairs = zip(self.vec_env.state_dict(), self.explorer.state_dict(), strict=True)
        for env_index, (episode, explorer) in enumerate(pairs):
            recurrent_states = {
                learner_index: [field[env_index].to("cpu", copy=True) for field in state]
                for learner_index, state in self.recurrent_states.items()
            }
            states.append(
                {"episode": episode, "explorer": explorer, "recurrent_states": recurrent_states}
            )
        return states

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> np.ndarray:
        """Restore the result of `state_dict`.

        Returns:
            bool [envs]: True where the open episode could not be restored, and has restarted.
        """
        self.explorer.load_state_dict([state["explorer"] for state in states])
        for learner_index in states[0]["recurrent_states"]:
            fields = zip(
                *(state["recurrent_states"][learner_index] for state in states), strict=True
            )
            self.recurrent_states[learner_index] = RecurrentState(
                *(torch.stack(field).to(self.vec_env.device) for field in fields)
            )
        with wrap_env_errors():
            return self.vec_env.load_state_dict([state["episode"] for state in states])

    def reset_episodes(self, vector_steps: int) -> None:
        """Start new episodes, skipping every episode seed that `vector_steps` can have used."""
        self.vec_env.episode_indices += vector_steps
        with wrap_env_errors():
            self.vec_env.reset()


def _rename_capped(episode: dict[str, float], max_steps: int | None) -> dict[str, float]:
    """Keep an episode that `data.episode_cap` cut before `max_steps` out of the mean return."""
    if "cut" not in episode or episode["length"] == max_steps:
        return episode
    return {"cut": True, "cut_return": episode["return"], "cut_length": episode["length"]}
