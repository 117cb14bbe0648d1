"""Play a board game against a trained agent, in the terminal."""

import argparse

import torch
from rich.console import Console
from rich.text import Text
from torch import Tensor

from lzapp.commands.agent_options import load_agent
from lzapp.commands.parser import SIMULATIONS_BY_STRENGTH
from lzapp.datamodules.games.chance import sample_initial_states, sample_outcomes
from lzapp.datamodules.games.game import Game, find_move, get_legal_moves
from lzapp.datamodules.seeding import make_generator
from lzapp.errors import LzappError, format_suggestion
from lzapp.lightning_modules.agents.agent import Agent

HELP_TEXT = "Type a move, or hint, undo or quit."


def run_play(options: argparse.Namespace) -> None:
    """Run `lzapp play` with the options from `parse_play`."""
    if options.simulations is None:
        options.simulations = SIMULATIONS_BY_STRENGTH[options.strength]
    agent = load_agent(options.checkpoint, options)
    if agent.game is None:
        raise LzappError(
            "lzapp play needs an agent for a board game. To watch this one: lzapp record."
        )
    InteractiveGame(agent, agent.game, int(options.side == "second"), options.seed).play_game()


def colorize_board(board: str) -> Text:
    """Return a game's text with its X and O pieces coloured and its empty cells dimmed."""
    text = Text(board)
    text.highlight_regex(r"\b[Xx]+\b|(?<=[.xo])x|x(?=[.xo])", "bold red")
    text.highlight_regex(r"\b[Oo]+\b|(?<=[.xo])o|o(?=[.xo])", "bold yellow")
    text.highlight_regex(r"\.", "dim")
    return text


class InteractiveGame:
    """A terminal game between the user, as player `human_player` (0 or 1), and `agent`."""

    def __init__(self, agent: Agent, game: Game, human_player: int, seed: int) -> None:
        self.agent = agent
        self.game = game
        self.human_player = human_player
        self.seed = seed
        self.console = Console(markup=False, highlight=False)
        self.state = sample_initial_states(game, 1, make_generator(seed))
        self.score = 0.0  # the return so far; with two players, the user's
        self.move_count = 0
        self.is_over = False
        self.is_truncated = False
        # The state, score and move count before each of the user's moves, for undo.
        self.history: list[tuple[Tensor, float, int]] = []

    def play_game(self) -> None:
        """Alternate the agent's moves and the user's prompts until the user quits."""
        self.console.print(f"You move {('first', 'second')[self.human_player]}. {HELP_TEXT}")
        while True:
            while not self.is_over and int(self.game.player(self.state)) != self.human_player:
                self._apply_move(self._search_and_print("The agent plays"))
            self.console.print("", colorize_board(self.game.render(self.state[0])), "", sep="\n")
            if self.is_over:
                self.console.print(self._format_result(), style="bold")
            if not self._prompt_user():
                return

    def _format_result(self) -> str:
        if self.is_truncated:
            return f"The game was cut at the limit of {self.game.max_moves:,} moves."
        if self.game.players == 1:
            return f"The game is over, with a return of {self.score:g}."
        if self.score == 0:
            return "A draw."
        return "You win." if self.score > 0 else "The agent wins."

    def _search_and_print(self, prefix: str) -> int:
        output = self.agent.select_interactively(self.game.create_agent_input(self.state))
        names = {action: name for name, action in get_legal_moves(self.game, self.state[0]).items()}
        ranked = sorted(names, key=lambda action: -output.policy[0, action])[:7]
        policy = "  ".join(f"{names[action]}: {output.policy[0, action]:.0%}" for action in ranked)
        value = float(output.search_value)
        self.console.print(
            f"{prefix} {names[int(output.action)]}, and values that at {value:+.2f}."
        )
        self.console.print(f"  {policy}", style="dim")
        return int(output.action)

    def _apply_move(self, action: int) -> None:
        """Play `action` and the chance outcomes after it.

        Their RNG is seeded by the move count, so undoing a move does not change them.
        """
        game = self.game
        generator = make_generator(self.seed, "dice", self.move_count)
        self._step(action)
        while game.outcomes and not self.is_over:
            probabilities = game.chance(self.state)
            if not probabilities.any():
                break
            outcome = int(sample_outcomes(probabilities.float(), generator))
            self.console.print(f"Chance: {game.outcome_name(self.state[0], outcome)}")
            self._step(outcome)
        self.move_count += 1
        if self.is_over:
            self.is_truncated = bool(game.is_truncated(self.state))
        else:
            self.is_over = self.is_truncated = self.move_count >= game.max_moves

    def _step(self, action: int) -> None:
        game = self.game
        is_opponent = game.players == 2 and int(game.player(self.state)) != self.human_player
        self.state, reward, done = game.step(self.state, torch.tensor([action]))
        self.score += -float(reward) if is_opponent else float(reward)
        self.is_over = bool(done)

    def _prompt_user(self) -> bool:
        """Prompt until the position changes. Return False if the user quits instead."""
        moves = {} if self.is_over else get_legal_moves(self.game, self.state[0])
        while True:
            try:
                line = self.console.input("undo or quit> " if self.is_over else "your move> ")
            except EOFError:
                return False
            command = "".join(line.lower().split())
            if (move := find_move(moves, line)) is not None:
                self.history.append((self.state, self.score, self.move_count))
                self._apply_move(move)
                return True
            if command in ("q", "quit", "exit") or (self.is_over and not command):
                return False
            if command in ("u", "undo") and self.history:
                self.state, self.score, self.move_count = self.history.pop()
                self.is_over = False
                return True
            if command in ("u", "undo"):
                self.console.print("There is nothing to undo.")
            elif command in ("h", "hint") and moves:
                self._search_and_print("The agent would play")
            else:
                hint = format_suggestion(command, [*moves, "hint", "undo", "quit"])
                legal_moves = f" Legal moves: {' '.join(moves)}" if moves else ""
                self.console.print(f"'{line.strip()}' is not a move here.{hint}{legal_moves}")
