"""Encoding and validation of observations, and comparison of spaces."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Text
from minari_datasets import make_env_class
from run_helpers import SHORT_RUN_SETTINGS, train_module

import lzapp
from lzapp.datamodules.spaces.observations import count_words
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.lightning_modules.compatibility import require_compatible_spaces

UINT8_IMAGE_SPACE = Box(0, 255, (8, 8), np.uint8)
FLOAT_IMAGE_SPACE = Box(0, 1, (8, 8, 3))
IMAGE = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)


def encode_value(space, value):
    return Spaces.from_gym_spaces(Dict(sensor=space), Discrete(2)).encode(
        {"sensor": value}, batched=False
    )[0]


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (UINT8_IMAGE_SPACE, IMAGE / 255, "Do not scale"),
        (UINT8_IMAGE_SPACE, np.eye(8), "Do not scale"),
        (UINT8_IMAGE_SPACE, IMAGE / 127.5, "whole numbers"),
        (UINT8_IMAGE_SPACE, IMAGE - 128.0, "holds -128, not 0 to 255"),
        (UINT8_IMAGE_SPACE, IMAGE.astype(int) * 2, "holds 256, not 0 to 255"),
        (UINT8_IMAGE_SPACE, np.where(IMAGE, IMAGE, np.nan), "NaN"),
        (FLOAT_IMAGE_SPACE, np.dstack([IMAGE] * 3), "floats up to 1"),
        (Box(0, 255, (2,), np.uint8), [0.5, 7], "whole numbers, but holds 0.5"),
        (Discrete(3), 1.5, "whole numbers, but holds 1.5"),
        (Discrete(3), "1", "must be numbers"),
        (MultiBinary(2), [0, 2], "holds 2, not 0 to 1"),
        (Box(0, 1, (2, 3)), np.zeros((3, 2)), r"shape \(3, 2\), not \(2, 3\)"),
        (Box(0, 1, (2,)), [None, 1], "NaN"),
        (Text(5), 3, "must be text"),
    ],
)
def test_invalid_observation_is_refused(space, value, message):
    with pytest.raises(lzapp.LzappError, match=f"'sensor' .*{message}"):
        encode_value(space, value)


@pytest.mark.parametrize(
    "value", [IMAGE.astype(float), IMAGE.tolist(), torch.tensor(IMAGE), IMAGE[..., None]]
)
def test_equivalent_dtypes_and_containers_are_accepted(value):
    torch.testing.assert_close(encode_value(UINT8_IMAGE_SPACE, value), torch.tensor(IMAGE)[None])


def test_saved_spaces_accept_the_image_dtype_of_the_environment():
    class FloatImageEnv(gym.Env):
        observation_space = UINT8_IMAGE_SPACE
        action_space = Discrete(2)

        def reset(self, seed=None):
            return np.eye(8), {}

    spaces = lzapp.SelfPlayDataModule(FloatImageEnv).env_factory.spaces
    saved = Spaces.from_dict(dataclasses.asdict(spaces))
    assert saved.encode([np.eye(8)])[0].sum() == 8
    assert saved == Spaces.from_gym_spaces(UINT8_IMAGE_SPACE, Discrete(2))


def test_text_encoding_is_stable_and_depends_on_word_order():
    assert count_words("go left").nonzero()[0].tolist() == [9, 68, 131, 186, 223]
    assert not torch.equal(*(encode_value(Text(20), x) for x in ("red on blue", "blue on red")))


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (Box(-np.inf, np.inf, (3, 8, 6)), "vector"),
        (Box(-np.inf, np.inf, (60, 40), np.float64), "vector"),
        (Box(-10, 10, (4, 8, 8)), "vector"),
        (Box(0, 10_000, (3, 8, 6), np.int64), "vector"),
        (UINT8_IMAGE_SPACE, "image"),
        (FLOAT_IMAGE_SPACE, "image"),
        (Box(0, 255, (3, 40, 50)), "image"),
        (Box(0, 9, (7, 12, 3), np.int64), "image"),
        (Box(-np.inf, np.inf, (3, 84, 84)), "image"),
    ],
)
def test_grid_is_an_image_only_with_pixel_bounds_or_camera_size(space, kind):
    assert Spaces.from_gym_spaces(space, Discrete(2)).parts[0].kind == kind


def test_oversized_category_is_refused_before_allocation():
    with pytest.raises(lzapp.LzappError, match="would have 1,000,000,000 entries"):
        train_module(make_env_class(Discrete(2), Discrete(10**9)), **SHORT_RUN_SETTINGS)


def test_agent_mismatch_error_names_the_difference():
    trained = Spaces.from_gym_spaces(Box(0, 9, (3,), np.int64), Discrete(2))
    with pytest.raises(lzapp.LzappError, match="observation dtype: float32 versus uint8"):
        require_compatible_spaces(
            trained, Spaces.from_gym_spaces(Box(0, 9, (3,), np.uint8), Discrete(2))
        )
    with pytest.raises(lzapp.LzappError, match="observation upper bound: 1 versus 255"):
        require_compatible_spaces(
            *(Spaces.from_gym_spaces(Box(0, x, (8, 8, 3)), Discrete(2)) for x in (1, 255))
        )
