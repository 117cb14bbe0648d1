"""A `VecEnv` over a `Game`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.envs.vec_env import EnvFrame, RawStepResult, VecEnv, VecEnvArgs
from lzapp.datamodules.games.chance import step_to_decision
from lzapp.datamodules.games.game import Game, sample_openings
from lzapp.datamodules.policy import Policy
from lzapp.datamodules.seeding import make_generator
from lzapp.errors import require

MAX_OPENING_ATTEMPTS = 100


class GameVecEnv(VecEnv):
    """Plays a batch of games, by self-play or against a fixed opponent.

    Args:
        game: The rules.
        opponent: Its moves are part of a step. The agent changes sides with each episode.
        opening_moves: The maximum number of random moves with which a game starts.
        args: The arguments of `VecEnv`.
    """

    def __init__(
        self, game: Game, opponent: Policy | None, opening_moves: int, *args: *VecEnvArgs
    ) -> None:
        super().__init__(*args)
        self.game = game
        self.opponent = opponent
        self.opening_moves = opening_moves
        # On the CPU, since control flow depends on rewards, terminations and the player to move.
        self.state = game.initial(self.num_envs, torch.Generator())

    def _make_generator(self, purpose: str) -> torch.Generator:
        return make_generator(
            self.seed,
            purpose,
            self.env_ids[0],
            self.episode_indices.tobytes(),
            self.episode_lengths.tobytes(),
        )

    def _create_frame(self) -> EnvFrame:
        game = self.game
        state = self.state
        return EnvFrame((game.observe(state),), game.legal(state), state, game.player(state).long())

    def _reset_envs(self, env_mask: np.ndarray) -> EnvFrame:
        rows = torch.from_numpy(env_mask).nonzero()[:, 0]
        generator = self._make_generator("opening")
        self.state = self.state.clone()
        for _ in range(MAX_OPENING_ATTEMPTS):
            self.state[rows] = sample_openings(self.game, len(rows), self.opening_moves, generator)
            _, done = self._play_opponent_moves(rows, generator)
            rows = rows[done]  # retry the games that the opponent has already ended
            if not len(rows):
                break
        require(not len(rows), "The opponent ends every game before the agent can move.")
        return self._create_frame()

    def _step_envs(self, action: Tensor) -> RawStepResult:
        generator = self._make_generator("dice")
        state, reward, done = step_to_decision(self.game, self.state, action.cpu(), generator)
        self.state = state.clone()
        reward = reward.float().clone()
        done = done.clone()
        if self.opponent:
            rows = (~done).nonzero()[:, 0]
            generator = self._make_generator("opponent")
            opponent_reward, done[rows] = self._play_opponent_moves(rows, generator)
            reward[rows] -= opponent_reward
        truncated = np.zeros(self.num_envs, bool)
        is_cut = self.game.is_truncated(self.state).numpy()
        return RawStepResult(
            self._create_frame(),
            reward.numpy(),
            done.numpy(),
            truncated,
            {},
            is_truncated_by_limit=is_cut,
        )

    def _play_opponent_moves(
        self, rows: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Play the opponent's turns in `rows`. Return its total rewards, and which games ended."""
        game = self.game
        total_reward = torch.zeros(len(rows))
        done = torch.zeros_like(rows, dtype=torch.bool)
        if not self.opponent or not len(rows):
            return total_reward, done
        agent_players = torch.tensor((self.episode_indices + self.env_ids) % 2)[rows]
        for _ in range(game.max_moves):
            is_opponent_turn = ~done & (game.player(self.state[rows]) != agent_players)
            if not is_opponent_turn.any():
                break
            state = self.state[rows[is_opponent_turn]]
            action = self.opponent.select_actions(
                game.create_agent_input(state), False, generator
            ).action
            self.state[rows[is_opponent_turn]], reward, done[is_opponent_turn] = step_to_decision(
                game, state, action, generator
            )
            total_reward[is_opponent_turn] += reward
        return total_reward, done

    def _get_env_state(self, env_index: int) -> dict[str, Any]:
        return {"position": self.state[env_index].clone()}

    def _restore_episodes(self, states: Sequence[dict[str, Any]]) -> np.ndarray:
        self.state = torch.stack([state["position"] for state in states])
        frame = self._to_device(self._create_frame())
        step = torch.tensor([state["length"] for state in states], device=self.device)
        self.agent_input = self._create_initial_input(frame)._replace(step=step)
        self.player = frame.player
        return np.ones(len(states), bool)
