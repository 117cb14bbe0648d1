"""Checks of a `Game` implementation by random play."""

import pickle
import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.games.chance import (
    CHANCE_LOOP_MESSAGE,
    MAX_CHANCE_STEPS,
    sample_initial_states,
    sample_outcomes,
    step_to_decision,
)
from lzapp.datamodules.games.game import Game, permute_cells, sample_legal_actions
from lzapp.datamodules.seeding import make_generator
from lzapp.errors import LzappError

CHECKED_GAME_COUNT = 16
COMPARED_GAME_COUNT = 64
# The first REPEATED_MOVE_COUNT moves are each repeated REPEAT_COUNT times, to detect randomness.
REPEATED_MOVE_COUNT = 32
REPEAT_COUNT = 16


class GameProperties(NamedTuple):
    """Statistics of a game under random play."""

    has_alternating_turns: bool  # the player changed after every decision
    mean_game_length: float  # in decisions


def check_game(game: Game) -> GameProperties:
    """Play `game` at random, and check every method against the `Game` interface.

    Raises:
        LzappError: A method violates the interface. The message names it.
    """
    return _GameChecker(game).check_random_games(CHECKED_GAME_COUNT)


def find_first_difference(first: Game, second: Game) -> str | None:
    """Return the name of the first member in which two games differ in random play, or None."""
    for name in ("actions", "outcomes", "players", "max_moves"):
        if getattr(first, name) != getattr(second, name):
            return name
    state, second_state = (
        sample_initial_states(game, COMPARED_GAME_COUNT, torch.Generator().manual_seed(0))
        for game in (first, second)
    )
    # The same rules may start from different positions, so only the layout is compared.
    if state.shape != second_state.shape or state.dtype != second_state.dtype:
        return "initial"
    generator = torch.Generator().manual_seed(0)
    for move_index in range(first.max_moves):
        for name in ("legal", "player", "observe"):
            if not torch.equal(getattr(first, name)(state), getattr(second, name)(state)):
                return name
        action = sample_legal_actions(first.legal(state), generator)
        if first.outcomes:
            afterstate = first.step(state, action)[0]
            if not torch.equal(first.chance(afterstate), second.chance(afterstate)):
                return "chance"
        result, second_result = (
            step_to_decision(game, state, action, make_generator(move_index))
            for game in (first, second)
        )
        if not all(map(torch.equal, result, second_result)):
            return "step"
        next_state, _, done = result
        state = next_state[~done]
        if not len(state):
            break
    return None


def _serialize_global_rng_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


class _GameChecker:
    def __init__(self, game: Game) -> None:
        self.game = game
        self.generator = torch.Generator().manual_seed(0)

    def create_error(self, message: str) -> LzappError:
        return LzappError(f"{type(self.game).__name__}.{message}.")

    def require(self, condition: object, message: str) -> None:
        if not condition:
            raise self.create_error(message)

    def call_method(self, name: str, *arguments: object) -> Any:
        """Call a method of the game, which must exist, succeed and not modify its arguments."""
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        copies = [tensor.clone() for tensor in tensors]
        try:
            result = getattr(self.game, name)(*arguments)
        except NotImplementedError as error:
            raise self.create_error(f"{name} is missing") from error
        except Exception as error:
            raise self.create_error(f"{name} raised {type(error).__name__}: {error}") from error
        self.require(all(map(torch.equal, tensors, copies)), f"{name} changes its arguments")
        return result

    def check_tensor(
        self, name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> Tensor:
        self.require(isinstance(value, Tensor), f"{name} is {type(value).__name__}, not a tensor")
        self.require(value.shape == shape, f"{name} has shape {[*value.shape]}, not {[*shape]}")
        self.require(dtype in (None, value.dtype), f"{name} is {value.dtype}, not {dtype}")
        self.require(value.isfinite().all(), f"{name} holds NaN or infinity")
        return value

    def check_random_games(self, count: int) -> GameProperties:
        state = self.check_initial_states(count)
        has_alternating_turns = self.game.players == 2
        decision_count = 0
        for move_index in range(self.game.max_moves):
            player, legal = self.check_decision_nodes(state)
            action = sample_legal_actions(legal, self.generator)
            repeat_count = REPEAT_COUNT if move_index < REPEATED_MOVE_COUNT else 1
            next_state, reward, done = self.check_step(state, action, repeat_count)
            if move_index == 0:
                self.check_symmetries(state, legal, action, next_state)
            next_state, done = self.check_chance_nodes(next_state, done, repeat_count)
            self.check_tactics(state, action, next_state, reward, done)
            decision_count += len(state)
            state = next_state[~done]
            if not len(state):
                break
            next_player, _ = self.check_decision_nodes(state)
            has_alternating_turns &= bool((next_player != player[~done]).all())
        return GameProperties(has_alternating_turns, decision_count / count)

    def check_initial_states(self, count: int) -> Tensor:
        """Check the game's attributes and its start, and return the first decision nodes."""
        game = self.game
        actions = getattr(game, "actions", None)
        self.require(
            isinstance(actions, int) and actions > 0,
            f"actions must be the number of moves, as an int, not {actions!r}",
        )
        self.require(game.players in (1, 2), "players must be 1 or 2")
        state = self.call_method("initial", count, self.generator)
        self.check_tensor("initial", state, (count, *getattr(state, "shape", ())[1:]))
        message = (
            f"outcomes must be the number of chance outcomes, as an int, not {game.outcomes!r}"
        )
        self.require(isinstance(game.outcomes, int) and game.outcomes >= 0, message)
        if game.outcomes:
            self.check_chance_nodes(state, torch.zeros(count, dtype=torch.bool), REPEAT_COUNT)
            state = sample_initial_states(game, count, self.generator)
        elif callable(game.chance) and type(game).chance is not Game.chance:
            self.require(np.shape(self.call_method("chance", state))[1:] == (0,), message)
        text = self.call_method("render", state[0])
        self.require(isinstance(text, str), "render must return text")
        self.observation_shape = getattr(self.call_method("observe", state), "shape", ())[1:]
        if type(game).random_returns is not Game.random_returns:
            returns = self.call_method("random_returns", state, make_generator(0))
            self.check_tensor("random_returns", returns, (count,))
        return state

    def check_decision_nodes(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the player to move and the action mask."""
        observation = self.call_method("observe", state)
        self.check_tensor("observe", observation, (len(state), *self.observation_shape))
        player = self.check_player(state)
        legal = self.call_method("legal", state)
        self.check_tensor("legal", legal, (len(state), self.game.actions), torch.bool)
        self.require(legal.any(1).all(), "legal offers no move, but step has not ended the game")
        return player, legal

    def check_player(self, state: Tensor) -> Tensor:
        player = self.check_tensor("player", self.call_method("player", state), (len(state),))
        self.require({*player.tolist()} <= {*range(self.game.players)}, "player is not 0 or 1")
        return player

    def check_chance_probabilities(self, state: Tensor, done: Tensor) -> Tensor:
        """Return the probabilities, with zeros at terminal nodes, where `chance` is undefined."""
        probabilities = self.call_method("chance", state)
        shape = (len(state), self.game.outcomes)
        if isinstance(probabilities, Tensor) and probabilities.shape == shape:
            probabilities = probabilities.float().masked_fill(done[:, None], 0)
        total = self.check_tensor("chance", probabilities, shape).sum(1)
        self.require(
            (probabilities >= 0).all() and ((total == 0) | ((total - 1).abs() < 1e-3)).all(),
            "chance must give probabilities that sum to 1, or zeros where a player decides",
        )
        return probabilities

    def check_chance_nodes(
        self, state: Tensor, done: Tensor, repeat_count: int
    ) -> tuple[Tensor, Tensor]:
        """Sample outcomes until no chance node is left, and return the new `state` and `done`."""
        if not self.game.outcomes:
            return state, done
        state, done = state.clone(), done.clone()
        for _ in range(MAX_CHANCE_STEPS):
            rng_state = _serialize_global_rng_state()
            probabilities = self.check_chance_probabilities(state, done)
            self.require(
                torch.equal(probabilities, self.check_chance_probabilities(state, done))
                and rng_state == _serialize_global_rng_state(),
                "chance is random: it must return probabilities, which lzapp samples",
            )
            is_chance = probabilities.any(1)
            if not is_chance.any():
                return state, done
            self.check_player(state[is_chance])
            outcome = sample_outcomes(probabilities[is_chance], self.generator)
            state[is_chance], _, done[is_chance] = self.check_step(
                state[is_chance], outcome, repeat_count
            )
        raise self.create_error(CHANCE_LOOP_MESSAGE)

    def check_step(
        self, state: Tensor, action: Tensor, repeat_count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        result = self.call_method("step", state, action)
        self.require(isinstance(result, tuple) and len(result) == 3, "step must return 3 tensors")
        next_state, reward, done = result
        self.check_tensor("step's state", next_state, state.shape, state.dtype)
        self.check_tensor("step's reward", reward, (len(state),))
        self.require(reward.dtype != torch.bool, "step's reward is torch.bool, not a number")
        self.check_tensor("step's done", done, (len(state),), torch.bool)
        last_row = self.call_method("step", state[-1:], action[-1:])
        self.require(
            all(torch.equal(row, batch[-1:]) for row, batch in zip(last_row, result, strict=True)),
            "step is random, or lets one row of the batch affect another",
        )
        if self.game.win is not None:
            self.require(
                (reward.abs() <= self.game.win * done).all(),
                "win is set, but step returns a reward before the end, or more than win",
            )
        self.check_determinism(state, action, repeat_count)
        return result

    def check_determinism(self, state: Tensor, action: Tensor, repeat_count: int) -> None:
        """Repeat a step. The global RNG state reveals randomness too rare to change a repeat."""
        rng_state = _serialize_global_rng_state()
        first, *repeats = (self.call_method("step", state, action) for _ in range(repeat_count + 1))
        self.require(
            all(all(map(torch.equal, first, repeat)) for repeat in repeats)
            and rng_state == _serialize_global_rng_state(),
            "step is random: return the probabilities from chance instead",
        )

    def check_tactics(
        self, state: Tensor, action: Tensor, next_state: Tensor, reward: Tensor, done: Tensor
    ) -> None:
        tactics = self.call_method("tactics", state)
        if not tactics:
            return
        self.require(self.game.win is not None, "tactics needs win to be set")
        shape = (len(state), self.game.actions)
        is_win, is_blunder = (
            self.check_tensor("tactics", mask, shape, torch.bool)[range(len(state)), action]
            for mask in tactics
        )
        assert self.game.win is not None
        self.require(
            reward[is_win].eq(self.game.win).all(), "tactics names a win that does not win"
        )
        opponent_wins = self.call_method("tactics", next_state).wins.any(1) & ~done
        self.require(opponent_wins[is_blunder].all(), "tactics names a blunder that allows no win")

    def check_symmetries(
        self, state: Tensor, legal: Tensor, action: Tensor, next_state: Tensor
    ) -> None:
        """A symmetry that fixes the initial position must commute with the first move."""
        game = self.game
        observation = game.observe(state)
        for index, (cells, actions) in enumerate(self.call_method("symmetries")):
            for name, order, size in (
                ("cells", cells, len(cells)),
                ("actions", actions, game.actions),
            ):
                self.require(
                    order.sort().values.tolist() == list(range(size))
                    and observation[0].numel() % len(cells) == 0,
                    f"symmetries[{index}].{name} is not a permutation of the right length",
                )
            cells = cells.expand(len(state), -1)
            if not torch.equal(permute_cells(observation, cells), observation):
                continue
            message = f"symmetries[{index}] permutes the cells and the actions in different ways"
            self.require(torch.equal(legal[:, actions], legal), message)
            if game.outcomes and self.call_method("chance", next_state).any():
                continue  # a chance node has no observation, and outcomes have no permutation
            actual = game.observe(game.step(state, actions.argsort()[action])[0])
            expected = permute_cells(game.observe(next_state), cells)
            self.require(torch.equal(actual, expected), message)
