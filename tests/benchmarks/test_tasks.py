"""The suite's tasks: their stored returns, and that a rare event occurs only in training."""

import collections
import functools
import itertools
import math

import numpy as np
import pytest
import tasks
from run_helpers import create_trainer, train_module
from tabular_mdp import compute_exact_returns
from task_table import EXACT_SOURCE, MAX_EPISODE_STEPS, TASKS, create_env

CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
PACKAGES = {"DoorKey": "minigrid", "Breakout": "minatar", "RepeatPrevious": "popgym"}


def solve_toy_text(env):
    game = env.unwrapped
    starts = {state: p for state, p in enumerate(game.initial_state_distrib) if p}
    steps = env.spec.max_episode_steps or MAX_EPISODE_STEPS
    return compute_exact_returns(
        lambda state, action: game.P[state][action], starts, game.action_space.n, steps
    )


def solve_blackjack(_):
    """A hand is its sum with aces as 1, and whether it has one."""

    def get_hand_value(total, ace):
        return total + 10 * (ace and total <= 11)

    @functools.cache
    def get_dealer_distribution(total, ace, cards):
        """Return probabilities by (final value or 0 if bust, whether it is a natural)."""
        if (value := get_hand_value(total, ace)) >= 17:
            return {(value * (value <= 21), cards == 2 and value == 21): 1.0}
        ends = collections.Counter()
        for card, p in CARDS.items():
            for end, q in get_dealer_distribution(
                total + card, ace or card == 1, cards + 1
            ).items():
                ends[end] += p * q
        return ends

    def get_transitions(state, hits):
        total, ace, natural, shown = state
        if hits:
            hands = [(p, total + card, ace or card == 1) for card, p in CARDS.items()]
            return [(p, (n, ace, False, shown), -(n > 21), n > 21) for p, n, ace in hands]
        return [
            (
                p,
                None,
                1
                if natural and not dealer_natural
                else np.sign(get_hand_value(total, ace) - value),
                True,
            )
            for (value, dealer_natural), p in get_dealer_distribution(shown, shown == 1, 1).items()
        ]

    starts = collections.Counter()
    for a, b, shown in itertools.product(CARDS, repeat=3):
        starts[a + b, 1 in (a, b), {a, b} == {1, 10}, shown] += CARDS[a] * CARDS[b] * CARDS[shown]
    return compute_exact_returns(get_transitions, starts, 2, 21)


def solve_inventory(env):
    """Random play reaches too many states for a table of outcomes."""
    stock, demand = np.arange(200)[:, None], np.arange(25)
    probabilities = np.array(
        [math.exp(-env.mean) * env.mean**n / math.factorial(n) for n in range(25)]
    )
    left = np.maximum(stock - demand, 0)
    cost = (left + 4 * np.maximum(demand - stock, 0)) @ probabilities
    after = np.minimum(left[:, None] + np.arange(11)[:, None], 199)  # [stock, coming, demand]

    def compute_return(choose):
        values = np.zeros((200, 11))
        for _ in range(100):
            values = choose(probabilities @ values[after], axis=2) - cost[:, None]
        return values[5, 5]

    return compute_return(np.mean), compute_return(np.max)


SOLVERS = {"Blackjack": solve_blackjack, "Inventory": solve_inventory}
SOLVERS |= dict.fromkeys(["CliffWalking", "FrozenLake", "Taxi"], solve_toy_text)


def estimate_return(env, policy, steps):
    """Return the mean and standard error of whole episodes, over about `steps` steps."""
    returns = []
    while steps > 0 or len(returns) < 5:
        observation, _ = env.reset(seed=len(returns))
        returns.append(0.0)
        for _ in range(MAX_EPISODE_STEPS):
            observation, reward, *ends, _ = env.step(policy(observation))
            returns[-1], steps = returns[-1] + reward, steps - 1
            if any(ends):
                break
    return np.mean(returns), np.std(returns) / math.sqrt(len(returns))


@pytest.mark.parametrize(
    "name", [n for n, x in TASKS.items() if x.source == EXACT_SOURCE or n == "Regulator"]
)
def test_stored_returns_are_the_exact_ones(name):
    task, env = TASKS[name], create_env(TASKS[name].env)
    random, optimum = SOLVERS[name](env) if name in SOLVERS else env.compute_reference_returns()
    assert [task.score(random), task.score(optimum)] == pytest.approx([0, 1], abs=1e-3)


@pytest.mark.parametrize("name", TASKS)
def test_random_policy_scores_zero(name):
    pytest.importorskip(PACKAGES.get(name, "gymnasium"))
    task, env = TASKS[name], create_env(TASKS[name].scored_env)
    env.action_space.seed(0)
    mean, error = estimate_return(env, lambda _: env.action_space.sample(), 4000)
    assert abs(mean - task.random) < 3 * error + 0.05 * (task.optimum - task.random)


def test_regulator_optimum_is_reachable_within_action_bounds():
    env, cost_matrix = tasks.Regulator(), np.eye(2)
    for _ in range(100):
        gain = (
            env.input_matrix
            @ cost_matrix
            @ env.state_matrix
            / (env.action_cost + env.input_matrix @ cost_matrix @ env.input_matrix)
        )
        cost_matrix = np.eye(2) + env.state_matrix.T @ cost_matrix @ (
            env.state_matrix - np.outer(env.input_matrix, gain)
        )
    mean, _ = estimate_return(env, lambda observation: [-gain @ observation], 10_000)
    assert TASKS["Regulator"].score(mean) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("name", ["Gamble", "Queue", "Machine", "Fishery", "Temptation", "DeepSea"])
def test_constant_action_does_not_pass(name):
    env = create_env(TASKS[name].env)
    for action in range(env.actions):
        fixed = functools.partial(
            lambda action, state, _: env.get_transitions(state, action), action
        )
        assert (
            TASKS[name].score(compute_exact_returns(fixed, {env.start: 1}, 1, env.steps).optimum)
            < 0.8
        )


def test_recall_asks_fifty_steps_after_its_cue():
    env = tasks.Recall()
    for seed in range(4):
        (cue, _), _ = env.reset(seed=seed)
        observation = [env.step(0)[0].tolist() for _ in range(50)]
        assert observation == [[0, 0]] * 49 + [[0, 1]]
        assert env.step(int(cue > 0))[1:3] == (1, True)


def test_rare_event_triggers_once_among_open_instances(monkeypatch):
    monkeypatch.setattr(tasks.RareEventWrapper, "instances", [])
    for _ in range(2):  # as a trial at start-up, and then training
        envs, rewards = [tasks.Penalised() for _ in range(3)], []
        for env in envs * 100:
            (cue,), _ = env.reset(seed=0)
            rewards.append(env.step(1 - int(cue))[1])
        assert rewards == [0] * 99 + [-1e4] + [0] * 200
        for env in envs:
            env.close()


@pytest.mark.parametrize("env", [tasks.Penalised, tasks.Glitched, tasks.GlitchedCartPole])
def test_rare_event_reaches_replay_after_startup_checks(env, monkeypatch):
    monkeypatch.setattr(tasks.RareEventWrapper, "instances", [])
    trainer = create_trainer(max_steps=1, limit_val_batches=0)
    steps = train_module(env, trainer=trainer, warmup_steps=400).loop.replay.storage.transitions
    assert sum(int((x.abs() > 9000).sum()) for x in (*steps.frames, steps.reward)) == 1
