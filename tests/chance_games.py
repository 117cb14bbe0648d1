"""Small games with chance nodes. `Bet` asserts that only decision nodes are observed."""

import torch

import lzapp


class Bet(lzapp.Game):
    """Each turn, take `sure` points, or throw two coins: a head has probability 1/4 and reward 2.

    The chance nodes belong to the next player. A position is [turn, remaining coins].
    """

    actions, outcomes = 2, 3  # outcome 1 has probability 0

    def __init__(self, sure=0.5, turns=1, players=1, first_coins=0):
        self.sure = sure
        self.max_moves = turns
        self.players = players
        self.first_coins = first_coins

    def initial(self, count, generator):
        return torch.tensor([[0, self.first_coins]]).repeat(count, 1)

    def legal(self, state):
        assert len(state) and not state[:, 1].any()
        return torch.ones(len(state), 2, dtype=torch.bool)

    def chance(self, state):
        return (state[:, 1:] > 0) * torch.tensor([0.75, 0, 0.25])

    def step(self, state, action):
        turn, coins = state.T
        is_chance = coins > 0
        heads_reward = 2.0 if self.players == 1 else -2.0
        reward = torch.where(is_chance, heads_reward * (action == 2), self.sure * (action == 0))
        turn = turn + ~is_chance
        coins = torch.where(is_chance, coins - 1, 2 * action)
        return torch.stack([turn, coins], 1), reward, (turn == self.max_moves) & (coins == 0)

    def player(self, state):
        return state[:, 0] % self.players

    def observe(self, state):
        assert len(state) and not state[:, 1].any()
        return state[:, :1] == torch.arange(self.max_moves + 1)

    def action_name(self, state, action):
        return ["take", "throw"][action]

    def outcome_name(self, state, outcome):
        return ["tails", "edge", "heads"][outcome]


class Lottery(Bet):
    """Take `sure`, or draw one of 40 tickets, of which ticket i has reward i."""

    outcomes = 40

    def chance(self, state):
        return (state[:, 1:] > 0) * torch.full((40,), 1 / 40)

    def step(self, state, action):
        is_chance = state[:, 1] > 0
        coins = torch.where(is_chance, 0, action)
        reward = torch.where(is_chance, action, self.sure * (action == 0))
        return torch.stack([coins * 0 + 1, coins], 1), reward, coins == 0


class Jackpot(lzapp.Game):
    """Action 0 has reward 1. Action 1 has mean 2, and is nonzero only if every outcome is the last.

    A position is [rolls left, misses]. With `keeps_history`, `misses` encodes the whole sequence of
    outcomes, so that no two sequences lead to the same position.
    """

    players = 1
    actions = 2
    max_moves = 1

    def __init__(self, probabilities, roll_count=1, keeps_history=False):
        self.probabilities = torch.tensor(probabilities)
        self.outcomes = len(probabilities)
        self.roll_count = roll_count
        self.keeps_history = keeps_history
        self.payout = 2 / probabilities[-1] ** roll_count

    def initial(self, count, generator):
        return torch.zeros(count, 2, dtype=torch.int64)

    def legal(self, state):
        return torch.ones(len(state), 2, dtype=torch.bool)

    def chance(self, state):
        return (state[:, :1] > 0) * self.probabilities

    def step(self, state, action):
        rolls_left, misses = state.T
        is_chance = rolls_left > 0
        distance = self.outcomes - 1 - action
        misses = (
            misses * self.outcomes + distance if self.keeps_history else misses + (distance > 0)
        )
        rolls_left = torch.where(is_chance, rolls_left - 1, self.roll_count * action)
        has_won = (rolls_left == 0) & (misses == 0)
        reward = torch.where(is_chance, self.payout * has_won, 1.0 * (action == 0))
        return torch.stack([rolls_left, misses * is_chance], 1), reward, rolls_left == 0

    def observe(self, state):
        return state.float()
