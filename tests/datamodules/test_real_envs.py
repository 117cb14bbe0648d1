"""Typical user environments: each trains correctly, or raises an error that names the cause."""

import gymnasium as gym
import numpy as np
import pytest
import real_envs as real
import torch
import toys
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    get_mean_score,
    run_command,
    train_module,
)

import lzapp
from lzapp.kernels.execution.devices import CPU

from .env_variants import (
    create_env_factory,
    create_mask_variant,
    create_step_variant,
    create_subclass,
    create_wrapped_vector_factory,
    evaluate_factory,
    evaluate_random_policy,
)


def create_step_counter(end, **members):
    defaults = {"observation_space": spaces.Discrete(5), "get_observation": lambda self: self.time}
    return create_subclass(**defaults | members | {"is_terminated": lambda self: self.time >= end})


VALID_ENVS = {
    "lengths": real.InfoOfVaryingLength,
    "none": real.InfoNumberOrNone,
    "any info": create_subclass(
        get_info=lambda self: {1: self, "final_obs": lambda: 0, "success": "no"}
    ),
    "no info": create_subclass(get_info=lambda self: None),
    "reward array": real.RewardOfShapeOne,
    "flags": create_step_variant(
        lambda o, r, terminated, _, i: [o, torch.tensor(r), np.int8([terminated]), None, i]
    ),
    "last outside": real.LastObservationOutside,
    "last missing": create_step_variant(
        lambda o, r, terminated, *rest: (None if terminated else o, r, terminated, *rest)
    ),
    "last outside, vector": create_wrapped_vector_factory(real.LastObservationOutside),
    "no shared memory": create_wrapped_vector_factory(
        real.UnevenCueEnv, AsyncVectorEnv, shared_memory=False, context="fork"
    ),
    "whole numbers": real.Int64Image,
    "marks": create_subclass(
        real.Int64Image, get_observation=lambda self: np.eye(8)[..., None] * [1, 0, 1]
    ),
    "extra axis": create_subclass(get_observation=lambda self: [[self.cue, 0.5]]),
    "category as array": create_step_counter(
        5, get_observation=lambda self: np.float64([self.time])
    ),
    "tensor": create_subclass(get_observation=lambda self: torch.ones(2, dtype=torch.float64)),
    "seed only": create_subclass(reset=lambda self, seed: real.CueEnv.reset(self, seed)),
    "clipped": real.ClippedActions,
}


@pytest.mark.parametrize("env", VALID_ENVS.values(), ids=VALID_ENVS)
def test_valid_env_is_evaluated(env):
    assert len(evaluate_random_policy(env)["return"]) == 12


def test_observation_may_leave_its_space_at_the_limit():
    assert (
        evaluate_random_policy(create_step_counter(99), max_episode_steps=5)["length"] == [5] * 12
    )


def test_bounds_may_differ_by_instance():
    class Sized(real.CueEnv):
        made = 0

        def __init__(self):
            Sized.made += 1
            self.observation_space = spaces.Box(0, Sized.made, (2,))
            self.action_space = spaces.Box(0, 1 / Sized.made, (1,))

        def get_reward(self, action):
            return float(self.action_space.contains(action))

    assert evaluate_random_policy(Sized)["return"] == [5] * 12


CHOICE = spaces.Discrete(3, start=-1)
FINITE_SPACES = [
    spaces.Box(-2, 2, (2,), np.int64),
    spaces.Box(0, 1, (2, 2), bool),
    spaces.Tuple([CHOICE, spaces.MultiBinary(2)]),
    spaces.Dict(move=CHOICE, hand=spaces.Tuple([CHOICE, spaces.Box(1, 2, (), np.uint8)])),
    spaces.OneOf([CHOICE, spaces.Dict(a=CHOICE, b=CHOICE)]),
]


@pytest.mark.parametrize(
    "space", [*FINITE_SPACES, spaces.Dict(a=spaces.Box(0, 1), b=spaces.Box(2, 3))]
)
def test_actions_belong_to_action_space(space):
    env = create_subclass(
        action_space=space, get_reward=lambda self, action: float(action in space)
    )
    assert evaluate_random_policy(env, action_repeat=2)["return"] == [5] * 12


@pytest.mark.parametrize(
    ("space", "count"), [*zip(FINITE_SPACES, [25, 16, 12, 18, 12], strict=True)]
)
def test_every_member_of_a_finite_set_has_one_index(space, count):
    actions = create_env_factory(
        create_subclass(action_space=space, get_reward=lambda *_: 0)
    ).spaces.actions
    assert actions.count == count
    assert actions.encode(actions.decode(torch.arange(count))).tolist() == list(range(count))


def test_dict_of_actions_trains_under_a_dict_of_masks_and_is_saved():
    env = create_subclass(
        action_space=spaces.Dict(turn=CHOICE, fire=spaces.Discrete(2)),
        get_info=lambda self: {"action_mask": {"fire": [self.cue, 1], "turn": [1, 0, 1]}},
        get_reward=lambda self, action: float(
            action["turn"] != 0 and action["fire"] + self.cue > 0
        ),
    )
    module = train_module(env, **SHORT_RUN_SETTINGS)
    assert module.scores["return"] == [5] * 4
    assert (
        type(module.spaces).from_dict(module.get_checkpoint_metadata()["spaces"]) == module.spaces
    )
    action = module.agent().act([0, 0], {"fire": [0, 1], "turn": [1, 0, 0]})
    assert action == {"turn": -1, "fire": 1}


def test_text_is_learned():
    module = train_module(
        real.TextPart, **SHORT_RUN_SETTINGS | {"env_steps": 2400, "batch_size": 64}
    )
    agent = module.agent()
    assert get_mean_score(module) == 5
    assert [agent.act({"time": [0], "mission": f"go {way}"}) for way in ("left", "right")] == [0, 1]


class Centred(gym.ObservationWrapper):
    centre = 0

    def observation(self, observation):
        self.centre = 0.99 * self.centre + 0.01 * observation
        return observation - self.centre


class Shifted(gym.ActionWrapper):
    def action(self, action):
        return (action + 1) % 4


class SharedSimulator(gym.Env):
    observation_space, action_space = toys.Counter.observation_space, toys.Counter.action_space
    simulator = toys.Counter(5)
    reset, step = simulator.reset, simulator.step


INVALID_ENVS = [
    (real.WrongShape, r"reset: 'observation' has shape \(3,\), not \(2,\)"),
    (real.FourValueStep, "step returned 4 values.*terminated, truncated"),
    (lambda: wrappers.TimeLimit(real.FourValueStep(), 9), "step returned 4.*terminated, truncated"),
    (
        create_subclass(reset=lambda self, seed: np.zeros(2)),
        r"reset returned one ndarray.*\(observation, ",
    ),
    (
        create_step_variant(lambda o, r, *rest: (o, [r, r], *rest)),
        r"one number as its reward, not \[.*,",
    ),
    (create_step_variant(lambda o, r, _, *rest: (o, r, [0, 0], *rest)), "one bool as terminated"),
    (create_step_counter(9), "step: 'observation' is out of range: it holds 5, not 0 to 4"),
    (
        create_subclass(real.MaskUndeclared, get_observation=lambda self: {"obs": 0}),
        r"no 'observation'.*\['obs'\]",
    ),
    (
        create_subclass(real.Int64Image, get_observation=lambda _: np.full((8, 8, 3), 0.5)),
        "Do not scale",
    ),
    (create_subclass(observation_space=None), "observation_space must be a Gymnasium space"),
    (create_subclass(action_space=spaces.Tuple([CHOICE, spaces.Box(0, 1)])), "mixes discrete"),
    (real.LargestFloatBounds, "unbounded"),
    (create_mask_variant(action_masks=lambda self: [0, 2]), "2 entries, but there are 4 actions"),
    (create_mask_variant(action_masks=lambda self: [0, 0, 0, -np.inf]), "1 where legal"),
    (
        create_mask_variant(
            get_info=lambda self: {"action_mask": self.get_legal_flags()} if not self.time else {}
        ),
        "never from",
    ),
    (lambda: Shifted(real.MaskByMethod()), "Shifted changes the actions"),
    (create_wrapped_vector_factory(real.MaskFlattened), "hides the observation's action_mask"),
    (create_wrapped_vector_factory(real.SharedInstance), "same environment object"),
    (real.SharedInstance, "same environment object"),
    (lambda: toys.ScaledReward(real.SharedInstance()), "same environment object"),
    (SharedSimulator, "share state.*--data.envs 1"),
    (real.OncePerProcess, "--data.subprocess true"),
    (real.NormalisedObservations, "NormalisedObservations depend on earlier episodes"),
    (lambda: Centred(real.CueEnv()), "Centred depend on earlier episodes"),
    (create_wrapped_vector_factory(real.NormalisedRewards), "depend on earlier episodes"),
]


@pytest.mark.parametrize(
    ("env", "message"), INVALID_ENVS, ids=[message for _, message in INVALID_ENVS]
)
def test_invalid_env_error_names_cause(env, message, monkeypatch):
    monkeypatch.setattr(real.OncePerProcess, "made", False)
    with pytest.raises(lzapp.LzappError, match=message):
        env_factory = create_env_factory(env, val_episodes=4)
        env_factory.create_vec_env([0, 1], 0, True, CPU).close()
        evaluate_factory(env_factory)


@pytest.mark.parametrize("env", ["toys:Counter", "toys:Lock-v0", "toys:NoRender"])
def test_recording_without_render_raises_one_line_error(env):
    pytest.importorskip("imageio")
    run_directory = run_command(f"fit --data.env {env} {TINY_RUN_OPTIONS} --trainer.max_steps 1")
    with pytest.raises(SystemExit, match=r"cannot be drawn.*render_mode='rgb_array'"):
        run_command(f"record {run_directory}/last.ckpt --env {env}")
