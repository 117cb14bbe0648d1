"""An action mask is applied in any layer and layout, or else rejected."""

import gymnasium as gym
import numpy as np
import pytest
import real_envs as real
import toys
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv
from minari_datasets import make_env_class
from run_helpers import SHORT_RUN_SETTINGS, train_module

from lzapp import LzappError, hierarchy
from lzapp.datamodules.spaces.actions import ActionSpec

from .env_variants import (
    create_env_factory,
    create_mask_variant,
    create_subclass,
    create_wrapped_vector_factory,
    evaluate_random_policy,
)


class DropInfo(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {}

    def reset(self, **options):
        return self.env.reset(**options)[0], {}


MASKED_ENVS = {
    "method": real.MaskByMethod,
    "undeclared": real.MaskUndeclared,
    "flattened": real.MaskFlattened,
    "plural key": create_mask_variant(
        get_info=lambda self: {"action_masks": self.get_legal_flags().tolist()}
    ),
    "property": create_mask_variant(action_mask=property(real.IllegalActionEnv.get_legal_flags)),
    "nested": create_mask_variant(
        observation_space=spaces.Dict(me=spaces.Dict(time=spaces.Discrete(9))),
        get_observation=lambda self: {
            "me": {"time": self.time, "action_mask": 1.0 * self.get_legal_flags()}
        },
    ),
    "method beneath": lambda: wrappers.TimeLimit(toys.ScaledReward(real.MaskByMethod()), 9),
    "info dropped": lambda: DropInfo(real.MaskUnderRepeat()),
    "stacked": lambda: wrappers.FrameStackObservation(real.MaskFlattened.Inner(), 3),
    "lower agent": lambda: hierarchy.ChooseSkill(
        real.MaskByMethod(), [lambda observation: (round(observation[1] * 10) + 1) % 4] * 3
    ),
    "vector": lambda num_envs: SyncVectorEnv([real.MaskFlattened] * num_envs),
    "wrapped vector": create_wrapped_vector_factory(real.MaskByMethod),
}


@pytest.mark.parametrize("env", MASKED_ENVS.values(), ids=MASKED_ENVS)
def test_mask_is_applied_from_any_source(env):
    assert evaluate_random_policy(env)["return"] == [0] * 12


@pytest.mark.parametrize("env", [real.MaskUnderRepeat, real.MaskByMethod, real.MaskFlattened])
def test_action_repeat_stops_at_illegal_action(env):
    scores = evaluate_random_policy(lambda: wrappers.TimeLimit(env(), 5), action_repeat=2)
    assert scores["return"] == [0] * 12 and min(scores["length"]) == 3 < max(scores["length"])


def test_training_never_plays_a_masked_action():
    replay = train_module(real.MaskByMethod, **SHORT_RUN_SETTINGS).loop.replay.get_arrays()
    assert replay["legal"].any() and not replay["reward"].any()


def get_legal_actions(sizes, mask):
    actions = ActionSpec.from_space(spaces.MultiDiscrete(sizes))
    legal = actions.encode_mask(actions.flatten_mask(mask, 1), 1)
    return np.argwhere(legal.numpy().reshape(sizes)).tolist()


@pytest.mark.parametrize(
    ("sizes", "mask", "expected"),
    [
        ([2, 2], ([1, 0], [0, 1]), [[0, 1]]),
        ([2, 3], [1, 0, 0, 1, 1], [[0, 1], [0, 2]]),
        ([2, 3], [[1, 0], [0, 1, 1]], [[0, 1], [0, 2]]),
        ([2, 3], [[0, 0, 1], [1, 0, 0]], [[0, 2], [1, 0]]),
        ([3, 3], np.int8([[0, 0, 1], [1, 0, 0]]), [[2, 0]]),
        ([3, 3], np.eye(3)[None], [[0, 0], [1, 1], [2, 2]]),
        ([2, 2, 2], np.arange(8).reshape(4, 2) == 5, [[1, 0, 1]]),
        ([4], np.eye(2), [[0], [3]]),
    ],
)
def test_mask_layout_follows_from_its_shape(sizes, mask, expected):
    assert get_legal_actions(sizes, mask) == expected


@pytest.mark.parametrize(
    ("sizes", "mask", "message"),
    [
        ([2, 2], np.eye(2), "4 flags is ambiguous"),
        ([2, 2], [1, 0, 0, 1], "4 flags is ambiguous"),
        ([1, 2, 3], np.ones(6), "6 flags is ambiguous"),
        ([5, 2], np.int8([[1, 0, 1, 0, 0], [1, 1, 0, 0, 0]]), r"shape \(2, 5\)"),
        ([5, 2], ([1, 0, 1, 0, 0], [1, 1, 0, 0, 0]), r"sizes \[5, 5\], not \[5, 2\]"),
        ([2, 3], ([1, 0, 1], [1, 1]), r"sizes \[3, 2\], not \[2, 3\]"),
        ([3, 4], np.ones((4, 3)), r"shape \(4, 3\)"),
        ([3, 3], np.ones((3, 2)), r"shape \(3, 2\)"),
        ([2, 2, 2, 2], np.ones(4), "need 8 flags.*or 16 flags"),
    ],
)
def test_mask_with_wrong_or_ambiguous_layout_is_refused(sizes, mask, message):
    with pytest.raises(LzappError, match=message):
        get_legal_actions(sizes, mask)


def test_padded_rows_with_the_shape_of_a_joint_mask_are_refused():
    def make_env(first_row):
        info = {"action_mask": np.array([first_row, [0, 1, 1]])}
        return make_env_class(spaces.MultiDiscrete([2, 3]), info=info)

    with pytest.raises(LzappError, match=r"shape \(2, 3\) is ambiguous"):
        train_module(make_env([1, 0, 0]), **SHORT_RUN_SETTINGS)
    assert evaluate_random_policy(make_env([1, 0, 1]))["return"] == [5] * 12


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("valid_actions", np.int8([1, 0, 0, 1])),
        ("mask", [True, False, False, True]),
        ("illegal_moves", {1, 2}),
        ("availableActions", [0, 3]),
    ],
)
def test_mask_under_an_unlisted_key_is_refused(key, value):
    with pytest.raises(LzappError, match=rf"info\['{key}'\] looks like an action mask"):
        evaluate_random_policy(create_mask_variant(get_info=lambda self: {key: value}))
    with pytest.raises(LzappError, match=rf"observation\['{key}'\] looks like an action mask"):
        evaluate_random_policy(
            create_subclass(
                real.MaskUndeclared,
                get_observation=lambda self: {"observation": [0, 0], key: value},
            )
        )


def test_unlisted_key_is_allowed_beside_a_mask_or_when_declared_irrelevant():
    info = {"get_info": lambda self: {"valid_actions": np.ones(4)}}
    assert (
        evaluate_random_policy(
            create_mask_variant(action_masks=real.IllegalActionEnv.get_legal_flags, **info)
        )["return"]
        == [0] * 12
    )
    assert (
        len(evaluate_random_policy(create_mask_variant(hides_action_mask=True, **info))["return"])
        == 12
    )


def create_padded_mask_env(get_mask, **members):
    return create_subclass(
        action_space=spaces.MultiDiscrete([2, 3]),
        get_info=lambda self: {"action_mask": np.int8(get_mask(self))},
        **members,
    )


def test_padded_mask_is_refused_at_start_up_before_any_illegal_action():
    actions = set()
    env = create_padded_mask_env(
        lambda _: [[1, 1, 0], [0, 1, 1]],
        get_reward=lambda _, action: actions.add(tuple(action)) or 0,
    )
    with pytest.raises(LzappError, match="is ambiguous"):
        create_env_factory(env)
    assert actions == {(0, 1), (1, 1), (1, 2)}
    with pytest.raises(LzappError, match="is ambiguous"):
        evaluate_random_policy(create_wrapped_vector_factory(env), val_max_steps=1)


def test_joint_mask_that_looks_padded_only_at_reset_is_applied():
    def get_mask(env):
        return [[1, 0, env.time > 0], [0, 1, 1]] if env.time else [[1, 1, 0], [1, 0, 0]]

    env = create_padded_mask_env(
        get_mask, get_reward=lambda self, action: get_mask(self)[action[0]][action[1]]
    )
    assert evaluate_random_policy(env)["return"] == [5] * 12


@pytest.mark.parametrize(
    ("name", "member"),
    [
        ("legal_moves", lambda self: np.flatnonzero(self.get_legal_flags())),
        ("get_valid_actions", real.IllegalActionEnv.get_legal_flags),
        ("getLegalMoves", lambda _: iter([(0, 0), (1, 1)])),
        ("available_actions", property(lambda _: {0, 2})),
        ("illegal_actions", lambda self: [1] if self.time == 30 else []),
        ("get_mask", real.IllegalActionEnv.get_legal_flags),
    ],
)
@pytest.mark.parametrize("is_vector", [False, True])
def test_mask_under_an_unlisted_member_is_refused(name, member, is_vector):
    env = create_mask_variant(**{name: member}, is_terminated=lambda self: self.time == 40)
    with pytest.raises(LzappError, match=rf"Variant\.{name} looks like an action mask"):
        evaluate_random_policy(create_wrapped_vector_factory(env) if is_vector else env)


@pytest.mark.parametrize(
    "members",
    [
        {"possible_actions": [0, 1, 3, 4]},
        {"legal_moves": lambda _: range(4)},
        {"legal_moves": lambda _, state: [0]},
        {"sample_legal_actions": lambda _: pytest.fail("It may have side effects.")},
        {"legal_moves": lambda _: [0], "hides_action_mask": True},
        {"legal_moves": lambda _: [0], "action_masks": real.IllegalActionEnv.get_legal_flags},
    ],
)
def test_unlisted_member_that_hides_no_mask_is_allowed(members):
    assert len(evaluate_random_policy(create_mask_variant(**members))["return"]) == 12
