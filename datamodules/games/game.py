"""The interface of a game whose rules search can call directly. B positions, A actions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lzapp.datamodules.games.chance import sample_initial_states, step_to_decision
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.spaces.observations import MIN_IMAGE_SIDE
from lzapp.datamodules.spaces.spaces import ActionSpec, ObservationPart, Spaces
from lzapp.errors import LzappError


class Symmetry(NamedTuple):
    """Two permutations: entry i of the result is entry `cells[i]` or `actions[i]` of the input."""

    cells: Tensor  # over the flattened observation, or over each of its planes
    actions: Tensor  # [A]


class Tactics(NamedTuple):
    """The result of a one-move lookahead for each action."""

    wins: Tensor  # bool [B, A]: legal actions that win immediately
    blunders: Tensor  # bool [B, A]: other actions, after which the opponent can win immediately


class Game:
    """Rules over a batch of positions, each of which is one row of a tensor.

    Methods must not modify their arguments, and only `initial` may draw random numbers. `legal`,
    `observe` and `tactics` are never called on a chance node.
    """

    actions: int
    """The number of actions, A."""
    outcomes: int = 0
    """The number of outcomes of a chance node, in a game that implements `chance`."""
    players: int = 2
    """The number of players: 1 or 2."""
    max_moves: int = 500
    """The number of decisions after which a game is truncated."""
    win: float | None = None
    """The reward for winning, in a game with only a terminal reward. Search then proves wins."""
    runs_on_device: bool = False
    """Whether the methods work on GPU tensors without synchronizing with the host."""
    least_board_side: int = MIN_IMAGE_SIDE
    """The minimum side of a board that gets convolutions. A smaller one is flattened."""

    @property
    def is_traceable(self) -> bool:
        """Whether the rules are pure tensor operations on each row, which may be compiled."""
        return False

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        """Return `count` initial positions, [count, ...], on the CPU."""
        raise NotImplementedError

    def legal(self, state: Tensor) -> Tensor:
        """Return the action mask, bool [B, A]."""
        raise NotImplementedError

    def chance(self, state: Tensor) -> Tensor:
        """Return the outcome probabilities, [B, outcomes], with zeros at decision nodes."""
        raise NotImplementedError

    def step(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Apply `action`, int64 [B], which at a chance node is the outcome.

        Returns:
            The next positions, the reward [B] of the player who moved, and `done`, bool [B].
        """
        raise NotImplementedError

    def player(self, state: Tensor) -> Tensor:
        """Return the player to move, [B] of 0 or 1; at a chance node, the reward's recipient."""
        if self.players == 2:
            raise NotImplementedError
        return torch.zeros(len(state), dtype=torch.int64, device=state.device)

    def observe(self, state: Tensor) -> Tensor:
        """Return [B, features] or [B, planes, rows, columns], as the player to move sees it."""
        raise NotImplementedError

    def symmetries(self) -> Sequence[Symmetry]:
        """Return the transformations, other than the identity, that leave the rules invariant."""
        return ()

    def tactics(self, state: Tensor) -> Tactics | None:
        """Return a cheap one-move lookahead that prunes search, or None. Requires `win`."""
        return None

    def is_truncated(self, state: Tensor) -> Tensor:
        """Return bool [B]: where `step` set `done` because a position can store no more moves."""
        return torch.zeros(len(state), dtype=torch.bool, device=state.device)

    def random_returns(self, state: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return [B]: the mover's return in one random rollout from each decision node."""
        returns = torch.zeros(len(state), device=state.device)
        root_player = self.player(state)
        rows = torch.arange(len(state), device=state.device)
        for _ in range(self.max_moves):
            if not len(rows):
                break
            sign = torch.where(self.player(state) == root_player[rows], 1.0, -1.0)
            action = sample_legal_actions(self.legal(state), generator)
            state, reward, done = step_to_decision(self, state, action, generator)
            returns[rows] += sign * reward
            state, rows = state[~done], rows[~done]
        return returns

    def render(self, state: Tensor) -> str:
        """Return one position, without a batch axis, as text."""
        return str(state.tolist())

    def action_name(self, state: Tensor, action: int) -> str:
        """Return the text that a user types to take `action` in one position."""
        return str(action)

    def outcome_name(self, state: Tensor, outcome: int) -> str:
        """Return the name of a chance `outcome` in one position."""
        return str(outcome)

    def require_playable(self, state: Tensor) -> None:
        """Raise a ValueError if a position that a caller gave an agent is invalid or terminal.

        `state` is a batch on the CPU, whose shape and dtype are already validated.
        """

    def from_board(self, board: Sequence[int]) -> Tensor:
        """Parse one board of a solved-positions file: 0 empty, 1 first player, 2 second player."""
        raise LzappError(f"{type(self).__name__} has no from_board method to read positions with.")

    def get_spaces(self) -> Spaces:
        """Infer the observation and action spaces from an initial position."""
        observation = self.observe(sample_initial_states(self, 1, torch.Generator())).numpy()
        shape = list(observation.shape[1:])
        is_board = len(shape) == 3 and min(shape[1:]) >= self.least_board_side
        part = ObservationPart([], "image" if is_board else "vector", shape, observation.dtype.name)
        actions = ActionSpec([], "int64", [0], [self.actions - 1])
        return Spaces([part], actions, players=self.players, is_game=True)

    def create_agent_input(self, state: Tensor, step: Tensor | None = None) -> AgentInput:
        """Return a policy's input for the decision nodes `state`, after `step`, [B], moves."""
        return AgentInput((self.observe(state)[:, None],), self.legal(state), state, step)

    def get_rules_device(self, device: torch.device) -> torch.device:
        """Return the device on which the rules run when the network is on `device`."""
        # Resolving chance nodes synchronizes with the host.
        if self.runs_on_device and not self.outcomes and device.type != "mps":
            return device
        return torch.device("cpu")


def sample_legal_actions(legal: Tensor, generator: torch.Generator | None) -> Tensor:
    """Return one uniformly random legal action, int64 [B], for the mask `legal`, bool [B, A]."""
    device = generator.device if generator else legal.device
    noise = torch.rand(legal.shape, generator=generator, device=device)
    return (noise.to(legal.device) + 2 * legal).argmax(1)


def restrict_to_preferred(legal: Tensor, preferred: Tensor) -> Tensor:
    """Return `legal & preferred`, bool [B, A], or `legal` in the rows where that is empty."""
    restricted = legal & preferred
    return torch.where(restricted.any(1, keepdim=True), restricted, legal)


def sample_openings(game: Game, count: int, max_moves: int, generator: torch.Generator) -> Tensor:
    """Return `count` non-terminal CPU positions, each after 0 to `max_moves` random moves."""
    state = sample_initial_states(game, count, generator)
    lengths = torch.randint(max_moves + 1, (count,), generator=generator)
    for move_index in range(max_moves):
        rows = (lengths > move_index).nonzero()[:, 0]
        if not len(rows):
            break
        legal = game.legal(state[rows])
        if tactics := game.tactics(state[rows]):  # a decided position is poor training data
            legal = restrict_to_preferred(legal, ~tactics.blunders)
        action = sample_legal_actions(legal, generator)
        next_state, _, done = step_to_decision(game, state[rows], action, generator)
        state[rows[~done]] = next_state[~done]
    return state


def get_legal_moves(game: Game, state: Tensor) -> dict[str, int]:
    """Map names to the legal actions of one position, or to the outcomes of a chance node."""
    if game.outcomes and (outcomes := game.chance(state[None])[0].nonzero()[:, 0].tolist()):
        return {game.outcome_name(state, outcome): outcome for outcome in outcomes}
    actions = game.legal(state[None])[0].nonzero()[:, 0].tolist()
    return {game.action_name(state, action): action for action in actions}


def find_move(moves: Mapping[str, int], text: str) -> int | None:
    """Return the move named `text`, or its only match ignoring case and spaces, or None."""

    def normalize_name(name: str) -> str:
        return "".join(name.lower().split())

    matches = [move for name, move in moves.items() if normalize_name(name) == normalize_name(text)]
    return moves.get(text.strip(), matches[0] if len(matches) == 1 else None)


def permute_cells(frames: Tensor, cells: Tensor) -> Tensor:
    """Permute each plane of C cells in `frames`, [B, ...], by its row of `cells`, int64 [B, C]."""
    planes = frames.reshape(len(frames), -1, cells.shape[1])
    return planes.gather(2, cells[:, None].expand_as(planes)).view(frames.shape)
