"""Trains on pig with no config, and computes exactly how often it beats perfect play.

    python benchmarks/pig.py --seeds 1 2

Time is that of the whole `lzapp fit` command. Perfect play wins 50% over both seats. To 20 it
never holds before it has won, so a larger --winscore is the harder test.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from cli_process import find_single_run, run_command
from torch import Tensor

import lzapp
from lzapp.datamodules.games.chance import apply_action, get_chance_probabilities

SWEEP_COUNT = 300  # of value iteration; after so many moves, no game with a perfect player goes on


class GameGraph(NamedTuple):
    """S decisions, the first of them the start, and E edges from one to the next."""

    state: Tensor  # [S, ...]
    choice: Tensor  # int64 [E]: decision * actions + action
    target: Tensor  # int64 [E]
    reward: Tensor  # [E], times the edge's probability
    weight: Tensor  # [E]: that probability, negative where the turn passes and 0 at the end


def build_graph(game: lzapp.Game) -> GameGraph:
    """Enumerate `game`, assuming that observations identify positions and rolls never chain."""
    states = [*game.initial(1, torch.Generator())]
    index_by_observation, edges = {game.observe(states[0][None]).numpy().tobytes(): 0}, []
    expanded_count = 0
    while expanded_count < len(states):
        frontier = torch.stack(states[expanded_count:])
        rows, actions = game.legal(frontier).nonzero().T
        choices, expanded_count = (expanded_count + rows) * game.actions + actions, len(states)
        moved = apply_action(game, frontier[rows], actions)
        probabilities = get_chance_probabilities(game, moved)
        is_deterministic, (chance_rows, outcomes) = ~probabilities.any(1), probabilities.nonzero().T
        after_chance, chance = (
            apply_action(game, moved.state[chance_rows], outcomes),
            probabilities[chance_rows, outcomes],
        )
        for choice, (after, reward, done, sign), probability in (
            (choices[is_deterministic], (field[is_deterministic] for field in moved), 1.0),
            (choices[chance_rows], after_chance, chance * moved.sign[chance_rows]),
        ):
            targets = []
            for position, observation, is_terminal in zip(
                after, game.observe(after).numpy(), done, strict=True
            ):
                targets.append(
                    0
                    if is_terminal
                    else index_by_observation.setdefault(observation.tobytes(), len(states))
                )
                if targets[-1] == len(states):
                    states.append(position)
            edges.append(
                (
                    choice,
                    torch.tensor(targets).long(),
                    probability * reward,
                    probability * sign * ~done,
                )
            )
    return GameGraph(torch.stack(states), *map(torch.cat, zip(*edges, strict=True)))


def compute_q_values(graph: GameGraph, allowed: Tensor) -> Tensor:
    """Return Q [S, A] when each player takes the best of the `allowed` actions."""
    value = torch.zeros(len(allowed), dtype=torch.float64)
    for _ in range(SWEEP_COUNT):
        returns = graph.reward + graph.weight * value[graph.target]
        q = (
            value.new_zeros(allowed.numel())
            .index_add_(0, graph.choice, returns)
            .view(allowed.shape)
        )
        q = q.masked_fill(~allowed, -torch.inf)
        value = q.amax(1)
    return q


def compute_win_rate(agent: lzapp.Agent) -> float:
    """Return the agent's exact win rate against perfect play, averaged over both seats."""
    game = agent.game
    assert game is not None
    graph = build_graph(game)
    legal, player = game.legal(graph.state), game.player(graph.state)
    perfect, total = compute_q_values(graph, legal).argmax(1), 0.0
    for seat, sign in ((0, 1), (1, -1)):
        policy, reached = perfect.clone(), torch.zeros(len(legal), dtype=torch.bool)
        frontier = torch.zeros(1).long()
        while len(frontier):  # query the agent only in reachable positions
            reached[frontier] = True
            if len(agent_turns := frontier[player[frontier] == seat]):
                policy[agent_turns] = agent.select_actions(
                    game.create_agent_input(graph.state[agent_turns])
                ).action
            targets = graph.target[
                torch.isin(graph.choice, frontier * game.actions + policy[frontier])
            ]
            frontier = targets[~reached[targets]].unique()
        total += sign * float(
            compute_q_values(graph, policy[:, None] == torch.arange(game.actions))[0].max()
        )
    return (1 + total / 2) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", required=True)
    parser.add_argument("--winscore", type=int, default=20)
    parser.add_argument("--threads", type=int, help="by default, every core")
    parser.add_argument("--keep", type=Path, help="a directory to keep the runs in")
    parser.add_argument(
        "--at-least", dest="min_win_rate", type=float, default=0.49, help="fail if a seed wins less"
    )
    options = parser.parse_args()
    game = f"--data.env openspiel:pig --data.env_kwargs.winscore {options.winscore}"
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as temporary_directory:
            root = (options.keep or Path(temporary_directory)) / str(seed)
            run_options = f"--seed_everything {seed} --trainer.default_root_dir {root}"
            cost = run_command(f"fit {game} {run_options}", options.threads)
            wins = compute_win_rate(lzapp.load(find_single_run(root) / "best.ckpt"))
        print(f"seed {seed}: wins {wins:.2%} after {cost.seconds:.0f} s of training", flush=True)
        if wins < options.min_win_rate:
            sys.exit(f"The win rate is less than {options.min_win_rate:.0%}.")


if __name__ == "__main__":
    main()
