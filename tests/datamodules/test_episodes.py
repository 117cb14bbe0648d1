"""lzapp's returns and lengths equal those of a plain Gymnasium loop."""

import functools
import itertools
import multiprocessing
import random
import sys
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit
from run_helpers import SHORT_RUN_SETTINGS, create_trainer, train_module

import lzapp
from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.evaluation import Evaluator
from lzapp.datamodules.policy import PolicyOutput
from lzapp.datamodules.replay.storage import RUNNING
from lzapp.datamodules.seeding import derive_seed
from lzapp.kernels.execution.devices import CPU

from .env_variants import create_env_factory, create_subclass, evaluate_random_policy

NUM_ENVS, EPISODES_PER_ENV = 3, 3


class Walk(gym.Env):
    """The seed sets the episode's length and ending. A reward depends on the step and action."""

    observation_space, action_space = Box(0, 1e6, (1,)), Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.length = 0, self.np_random.integers(1, 16)
        self.is_truncating = self.np_random.random() < 0.3
        return np.float32([0]), {}

    def step(self, action):
        self.step_count += 1
        is_last, reward = self.step_count >= self.length, self.step_count * (1 + int(action))
        flags = is_last and not self.is_truncating, is_last and self.is_truncating
        return np.float32([self.step_count]), float(reward), *flags, {}


class SlowerSteps(gym.Wrapper):
    """The inner environment steps on every third call, as when an action is chosen in parts."""

    def reset(self, **options):
        self.call_count, (self.observation, info) = 0, self.env.reset(**options)
        return self.observation, info

    def step(self, action):
        self.call_count += 1
        if self.call_count % 3:
            return self.observation, 0.0, False, False, {}
        self.observation, *result = self.env.step(action)
        return self.observation, *result


class FasterSteps(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        return result if result[2] or result[3] else self.env.step(action)


class TruncationBonus(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward + 100 * truncated, terminated, truncated, info


class NativeVector(VectorEnv):
    """It takes one integer seed, and reads `reset_mask` only if `uses_mask`."""

    def __init__(self, makers, autoreset_mode, uses_mask):
        self.inner = SyncVectorEnv(makers, autoreset_mode=autoreset_mode)
        self.num_envs, self.uses_mask = len(makers), uses_mask
        self.metadata = {"autoreset_mode": autoreset_mode}
        for name in ("observation_space", "action_space"):
            setattr(self, f"single_{name}", getattr(self.inner, f"single_{name}"))
            setattr(self, name, getattr(self.inner, name))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        has_mask = self.uses_mask and options
        return self.inner.reset(
            seed=seed, options={"reset_mask": options["reset_mask"]} if has_mask else None
        )

    def step(self, actions):
        if self.metadata["autoreset_mode"] == AutoresetMode.DISABLED:
            self.inner._autoreset_envs[:] = False  # finished sub-environments may be stepped
        return self.inner.step(actions)


class StateClearingWrapper(VectorWrapper):
    """Any reset clears the state of all sub-environments, which would show in the rewards."""

    def reset(self, *, seed=None, options=None):
        self.offset = 1000 * (options is not None)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions):
        observation, reward, *rest = self.env.step(actions)
        return observation, reward + self.offset, *rest


class ParityPolicy:
    def select_actions(self, agent_input, explore=False, generator=None):
        action = agent_input.observation[0][:, -1, 0].long() % 2
        return PolicyOutput(action, action, action, action)


class FixedSeed(gym.Wrapper):
    """Every episode has the same seed, even after an autoreset."""

    def __init__(self, env, seed):
        super().__init__(env)
        self.fixed_seed = seed

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=self.fixed_seed)


def play_plain_episode(env, seed, max_steps=None):
    observation, total = env.reset(seed=seed)[0], 0.0
    for length in itertools.count(1):
        observation, reward, terminated, truncated, _ = env.step(int(observation[0]) % 2)
        total += reward
        if terminated or truncated or length == max_steps:
            return total, length


def sample_factory(rng):
    """Return a factory of `Walk` under a random stack of wrappers."""
    choices = [SlowerSteps, FasterSteps, TruncationBonus, gym.wrappers.RecordEpisodeStatistics]
    choices += [functools.partial(TimeLimit, max_episode_steps=rng.randint(1, 12)) for _ in "ab"]
    wrappers = rng.sample(choices, rng.randint(0, 4))
    return lambda: functools.reduce(lambda env, wrapper: wrapper(env), wrappers, Walk())


def play_training_episodes(env_factory, episode_count):
    """Return each env's first episodes as (return, length), checked against their steps."""
    vec_env = env_factory.create_vec_env(range(NUM_ENVS), 0, True, CPU)
    vec_env.reset()
    episodes, rewards = [[] for _ in vec_env.env_ids], [[] for _ in vec_env.env_ids]
    while min(map(len, episodes)) < episode_count:
        result = vec_env.step(ParityPolicy().select_actions(vec_env.agent_input).action)
        for env_index in np.flatnonzero(~result.is_idle):
            rewards[env_index].append(result.reward[env_index])
        for env_index, episode in result.episode_metrics.items():
            assert (sum(rewards[env_index]), len(rewards[env_index])) == (
                episode["return"],
                episode["length"],
            )
            episodes[env_index].append((episode["return"], episode["length"]))
            rewards[env_index] = []
    vec_env.close()
    return [env_episodes[:episode_count] for env_episodes in episodes]


def play_validation_episodes(env_factory):
    scores = Evaluator(env_factory, 0, RankInfo()).compute_scores(
        ParityPolicy(), CPU, NUM_ENVS * EPISODES_PER_ENV
    )
    assert "cut" not in scores
    pairs = list(zip(scores["return"], scores["length"], strict=True))
    return [pairs[env_index::NUM_ENVS] for env_index in range(NUM_ENVS)]


@pytest.mark.parametrize("seed", range(30))
def test_episodes_equal_plain_loop_under_random_wrappers(seed):
    rng = random.Random(seed)
    make, mode = sample_factory(rng), rng.choice(list(AutoresetMode))
    env = rng.choice(
        [
            make,
            lambda num_envs: SyncVectorEnv([make] * num_envs, autoreset_mode=mode),
            lambda num_envs: VectorWrapper(
                SyncVectorEnv([make] * num_envs, autoreset_mode="Disabled")
            ),
        ]
    )
    env_factory = create_env_factory(env, val_episodes=NUM_ENVS)

    def play_plain_episodes(run_seed):
        return [
            [
                play_plain_episode(make(), derive_seed(run_seed, env_index, i))
                for i in range(EPISODES_PER_ENV)
            ]
            for env_index in range(NUM_ENVS)
        ]

    assert play_training_episodes(env_factory, EPISODES_PER_ENV) == play_plain_episodes(0)
    assert play_validation_episodes(env_factory) == play_plain_episodes(
        derive_seed(0, "validation")
    )


VECTOR_CLASSES = {
    "native": functools.partial(NativeVector, uses_mask=True),
    "ignores reset_mask": functools.partial(NativeVector, uses_mask=False),
    "wrapped": lambda makers, mode: VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode)),
    "forgetful": lambda makers, mode: StateClearingWrapper(
        SyncVectorEnv(makers, autoreset_mode=mode)
    ),
}
VECTOR_CASES = [
    case
    for case in itertools.product(VECTOR_CLASSES, AutoresetMode)
    if case != ("forgetful", AutoresetMode.DISABLED)  # that mode's contract is a partial reset
]


@pytest.mark.parametrize(("name", "mode"), VECTOR_CASES)
@pytest.mark.parametrize("seed", range(4))
def test_episodes_equal_plain_loop_in_vector_environments(name, mode, seed):
    rng = random.Random(f"{name}{mode}{seed}")
    make, max_steps = sample_factory(rng), rng.choice([None, rng.randint(1, 10)])
    env_seeds = [rng.getrandbits(30) for _ in range(NUM_ENVS)]

    def make_vector(num_envs):
        makers = [lambda x=x: FixedSeed(make(), x) for x in env_seeds[:num_envs]]
        return VECTOR_CLASSES[name](makers, mode)

    def play_plain_episodes(max_steps):
        return [[play_plain_episode(make(), x, max_steps)] * EPISODES_PER_ENV for x in env_seeds]

    env_factory = create_env_factory(make_vector, val_episodes=NUM_ENVS, val_max_steps=max_steps)
    assert play_training_episodes(env_factory, EPISODES_PER_ENV) == play_plain_episodes(None)
    assert play_validation_episodes(env_factory) == play_plain_episodes(max_steps)


@pytest.mark.parametrize("num_envs", [1, 4])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_replay_holds_only_real_steps_of_native_vector_environment(mode, num_envs):
    def make_vector(num_envs):
        makers = [functools.partial(toys.Counter, 2 + env_index) for env_index in range(num_envs)]
        return NativeVector(makers, mode, uses_mask=False)

    module = train_module(make_vector, **SHORT_RUN_SETTINGS | {"envs": num_envs, "env_steps": 120})
    arrays = module.loop.replay.get_arrays()
    assert arrays["frames.0"][:9].flatten().tolist() == [0, 1, 2] * 3
    assert arrays["reward"][:9].tolist() == [1, 2, 0] * 3
    assert (arrays["step_type"][:9] == RUNNING).tolist() == [True, True, False] * 3
    assert module.scores["return"] == [3, 6, 10, 15]


def test_native_cartpole_trains_and_resumes():
    def make_vector(num_envs):
        return gym.make_vec("CartPole-v1", num_envs)

    data = SHORT_RUN_SETTINGS | {"env_steps": 240}
    train_module(make_vector, trainer=(trainer := create_trainer(max_steps=9)), **data)
    trainer.save_checkpoint("saved.ckpt")
    module, datamodule = lzapp.EfficientZero(), lzapp.SelfPlayDataModule(make_vector, **data)
    create_trainer(max_epochs=-1).fit(module, datamodule=datamodule, ckpt_path="saved.ckpt")
    assert module.scores["return"] == module.scores["length"] and min(module.scores["length"]) >= 8
    with pytest.raises(lzapp.LzappError, match="cannot raise the limit of 500"):
        evaluate_random_policy(make_vector, max_episode_steps=600)


def test_native_atari_plays_whole_episodes():
    ale_py = pytest.importorskip("ale_py")
    gym.register_envs(ale_py)
    options = {"max_num_frames_per_episode": 40, "noop_max": 0, "use_fire_reset": False}
    scores = evaluate_random_policy(
        lambda num_envs: gym.make_vec("ALE/Pong-v5", num_envs, **options), val_episodes=2
    )
    assert scores == {"return": [0, 0], "length": [10, 10]}


def test_undeclared_same_step_autoreset_is_refused():
    def make_vector(num_envs):
        envs = NativeVector([toys.Counter] * num_envs, AutoresetMode.SAME_STEP, uses_mask=False)
        envs.metadata = {"autoreset_mode": None}
        return envs

    with pytest.raises(lzapp.LzappError, match="autoreset_mode"):
        train_module(make_vector, **SHORT_RUN_SETTINGS)


@pytest.mark.parametrize(
    ("make", "expected_return"),
    [
        (lambda: gym.make("MountainCar-v0"), -300),
        (lambda: TruncationBonus(gym.make("MountainCar-v0")), -200),
        (lambda: FasterSteps(gym.make("MountainCar-v0")), -300),
        (lambda: SlowerSteps(gym.make("MountainCar-v0", max_episode_steps=5)), -100),
        (lambda num_envs: VectorWrapper(gym.make_vec("MountainCar-v0", num_envs)), -300),
    ],
)
def test_max_episode_steps_replaces_limit_of_factory(make, expected_return):
    scores = evaluate_random_policy(make, max_episode_steps=300, val_episodes=1)
    assert scores == {"return": [expected_return], "length": [300]}


def test_action_space_is_read_after_reset():
    actions = set()

    def reset(self, seed):
        self.action_space = Discrete(5)
        return Walk.reset(self, seed)

    def step(self, action):
        actions.add(int(action))
        return Walk.step(self, action)

    evaluate_random_policy(create_subclass(Walk, reset=reset, step=step))
    assert actions == set(range(5))


def test_action_space_that_varies_by_episode_is_refused():
    def reset(self, seed):
        self.action_space = Discrete(2 + seed % 3)
        return Walk.reset(self, seed)

    with pytest.raises(lzapp.LzappError, match="action_space has 2 discrete"):
        evaluate_random_policy(create_subclass(Walk, reset=reset))


def test_long_episode_without_limit_is_scored_whole():
    scores = evaluate_random_policy(lambda: toys.Counter(2500), val_episodes=1)
    assert scores == {"return": [2500 * 2501 / 2], "length": [2500]}


def test_non_terminating_episode_is_reported_as_cut(monkeypatch, capsys):
    monkeypatch.setattr("lzapp.datamodules.envs.env_factory.NON_TERMINATING_STEPS", 30)
    run = lzapp.fit(
        lambda: toys.Counter(-1), data=SHORT_RUN_SETTINGS | {"episode_cap": 4, "validations": 1}
    )
    metrics = {name: value for row in run.metrics for name, value in row.items()}
    assert (metrics["val/length"], metrics["val/cut"], metrics["train/cut"]) == (30, 1, 1)
    assert metrics["train/cut_length"] == 6 and "train/return" not in metrics
    assert "4 of 4 episodes in the last validation did not end" in capsys.readouterr().out


def test_validation_steps_are_proportional_to_training(monkeypatch):
    monkeypatch.setattr("lzapp.datamodules.evaluation.MIN_EVALUATION_STEPS", 1)
    monkeypatch.setattr("lzapp.datamodules.evaluation.MIN_EPISODE_STEPS", 1)
    step_counts = itertools.count()
    env = create_subclass(
        is_terminated=lambda self: self.time == 100, get_reward=lambda *_: next(step_counts) * 0 + 1
    )
    data = SHORT_RUN_SETTINGS | {"env_steps": 200, "val_episodes": 20, "val_max_steps": 100}
    module = train_module(env, trainer=create_trainer(val_check_interval=2), **data)
    assert module.scores["length"] == [100]
    assert next(step_counts) < 7 * 200  # 12 validations of 20 episodes would take 120 * 200
    assert lzapp.evaluate(module.agent(), env, episodes=3)["length"] == [100] * 3


def test_step_budget_keeps_first_episodes_whatever_their_length(monkeypatch):
    monkeypatch.setattr("lzapp.datamodules.evaluation.MIN_EVALUATION_STEPS", 40)
    monkeypatch.setattr("lzapp.datamodules.evaluation.MIN_EPISODE_STEPS", 1)
    env_factory = create_env_factory(Walk, val_episodes=4)
    expected, actual = (
        Evaluator(env_factory, 0, RankInfo(), is_budgeted).compute_scores(ParityPolicy(), CPU, 20)[
            "length"
        ]
        for is_budgeted in (False, True)
    )
    assert actual == expected[: len(actual)] and sum(actual[:-1]) < 40 <= sum(actual)


class DropoutEncoder(torch.nn.Sequential):
    """With it, the learner samples from torch's global generator too."""

    def __init__(self):
        super().__init__(torch.nn.Linear(1, 8), torch.nn.Dropout())


SAMPLERS = {
    "torch": lambda: float(torch.rand(())),
    "numpy": np.random.random,
    "random": random.random,
}


@pytest.mark.parametrize("sample", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("is_late", [False, True])
def test_global_generators_give_same_run_on_any_thread_count(sample, is_late, cores):
    class Noisy(toys.Counter):
        step_count = 0

        def reset(self, **options):
            self.bonus = 0 if is_late else sample()
            return super().reset(**options)

        def step(self, action):
            self.step_count += 1
            observation, reward, *rest = super().step(action)
            noise = sample() if is_late and self.step_count > 22 else 0
            return observation, reward + self.bonus + noise, *rest

    results = []
    for thread_count, interval in ((1, 1.0), (2, 3)):
        cores(thread_count)
        trainer = create_trainer(val_check_interval=interval)
        model = {"network": {"encoder": DropoutEncoder}, "search": {"simulations": 2}}
        module = train_module(
            Noisy, model, trainer=trainer, **SHORT_RUN_SETTINGS | {"env_steps": 128, "lag": 8}
        )
        results.append((module.state_dict(), module.loop.replay.get_arrays()["reward"]))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=0, rtol=0)


def test_episode_that_seeds_global_generators_equals_plain_loop():
    class GloballySeeded(Walk):
        def reset(self, seed=None, options=None):
            np.random.seed(seed)
            torch.manual_seed(seed)
            return super().reset(seed=seed)

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.random.random() + float(torch.rand(())), *rest

    actual = play_training_episodes(create_env_factory(GloballySeeded), 1)
    seeds = [derive_seed(0, env_index, 0) for env_index in range(NUM_ENVS)]
    assert actual == [[pytest.approx(play_plain_episode(GloballySeeded(), x))] for x in seeds]


def test_spawned_process_names_missing_main_guard(monkeypatch, tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text("import multiprocessing\nmultiprocessing.Process().start()\n")
    main_module = types.ModuleType("__main__")
    main_module.__file__ = str(script)
    monkeypatch.setitem(sys.modules, "__main__", main_module)
    monkeypatch.setattr(
        "lzapp.datamodules.envs.env_worker.PROCESS_CONTEXT", multiprocessing.get_context("spawn")
    )
    with pytest.raises(lzapp.LzappError, match="if __name__ == '__main__'"):
        lzapp.SelfPlayDataModule("CartPole-v1", subprocess=True)
