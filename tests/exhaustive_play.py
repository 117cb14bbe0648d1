"""Plays a deterministic policy against every sequence of opponent moves."""

import torch


def count_lost_positions(agent, game):
    """Return the number of distinct final positions that the agent loses, over both seats."""
    loss_count = 0
    for seat in (0, 1):
        states = game.initial(1, torch.Generator())
        while len(states):
            is_agent_turn = int(game.player(states[:1])) == seat
            if is_agent_turn:
                actions = agent.select_actions(game.create_agent_input(states)).action
            else:
                rows, actions = game.legal(states).nonzero().T
                states = states[rows]
            states, reward, done = game.step(states, actions)
            if not is_agent_turn:
                loss_count += len(states[reward > 0].unique(dim=0))
            states = states[~done].unique(dim=0)
    return loss_count
