"""Downsampled images (`data.sketch`) in replay, agents and exports."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from minari_datasets import create_dataset
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    create_trainer,
    get_mean_score,
    run_command,
    train_module,
)

import lzapp
from lzapp.commands.export import export_agent
from lzapp.datamodules.spaces.sketch import compute_sketches, get_sketch_spaces
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.lightning_modules.module import PlanningModule
from lzapp.lightning_modules.networks.normalization import MotionWeightedNormalizer

SKETCH = {"sketch": 5, "frame_stack": 3}


class MovingDot(gym.Env):
    """A dot moves three steps left or right. The action that equals its direction is rewarded."""

    observation_space = Dict(picture=Box(0, 255, (36, 40, 3), np.uint8), time=Discrete(4))
    action_space = Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.start_column = self.np_random.integers(10, 30)
        self.direction = self.np_random.integers(2)
        self.time = 0
        return self.get_observation(), {}

    def get_observation(self):
        picture = np.full((36, 40, 3), 80, np.uint8)
        picture[18, self.start_column + self.time * (6 * self.direction - 3), 1] = 255
        return {"picture": picture, "time": self.time}

    def step(self, action):
        reward = float(self.time > 0 and action == self.direction)
        self.time += 1
        return self.get_observation(), reward, self.time == 3, False, {}


def create_image_spaces(shape, **observation_settings):
    spaces = Spaces.from_gym_spaces(Box(0, 255, shape, np.uint8), Discrete(2))
    return Spaces(spaces.parts, spaces.actions, **observation_settings)


@pytest.mark.parametrize("row", [3, 20, 41, 77])
def test_sketch_locates_a_brightened_pixel_within_one_pixel(row):
    frames = torch.full((1, 2, 84, 84), 90, dtype=torch.uint8)
    frames[0, 0, 50, 9], frames[0, 1, row, 60] = 255, 200
    (sketch,) = compute_sketches(create_image_spaces((84, 84), sketch=9, frame_stack=2), [frames])
    change = sketch.view(2, 9, 9)[1]
    coordinates = torch.linspace(0, 83, 9)
    center = [float(change.sum(axis) @ coordinates / change.sum()) for axis in (1, 0)]
    assert center == pytest.approx([row, 60], abs=1)


def test_neither_the_layout_nor_the_batch_changes_a_sketch():
    frames = torch.randint(256, (9, 3, 3, 40, 36), dtype=torch.uint8)
    first, last = (
        create_image_spaces((3, 40, 36), **SKETCH),
        create_image_spaces((40, 36, 3), **SKETCH),
    )
    (expected,) = compute_sketches(first, [frames])
    assert expected.shape == (
        9,
        get_sketch_spaces(first).frame_stack,
        *get_sketch_spaces(first).parts[0].shape,
    )
    assert torch.equal(compute_sketches(last, [frames[:1].movedim(2, -1)])[0], expected[:1])


def test_normalizer_attenuates_features_that_rarely_change():
    normalizer = MotionWeightedNormalizer(4, frame_count=2)
    for _ in range(300):
        frames = torch.randn(64, 2, 2) * 50
        frames[1:, 1, 0] = frames[1:, 0, 0]  # the first feature changes in one row of a batch
        normalizer.update_statistics(frames.flatten(1))
    static_std, changing_std = normalizer(frames.flatten(1)).std(0)[2:]
    assert static_std < 0.1 and changing_std == pytest.approx(1, abs=0.3)


def test_agent_and_export_detect_motion_from_raw_frames():
    data = {"env_steps": 1500, "warmup_steps": 300, "batch_size": 32, "val_episodes": 40}
    module = train_module(MovingDot, **SKETCH, **data)
    assert get_mean_score(module) > 1.7  # 1 at random
    agent = module.agent()
    env = MovingDot()
    is_correct = []
    export_agent(agent, Path("onnx"))
    session = onnxruntime.InferenceSession("onnx/agent.onnx")
    for seed in range(20):
        agent.reset()
        observations = [env.reset(seed=seed)[0], env.step(0)[0], env.step(0)[0]]
        feed = {key: np.array([[step[key] for step in observations]]) for key in observations[0]}
        *_, action = map(agent.act, observations)
        is_correct.append([action == env.direction, session.run(None, feed)[0][0] == env.direction])
    assert (np.mean(is_correct, 0) > 0.85).all()


def test_replay_stores_the_sketches_that_the_actor_computed():
    module = train_module(
        MovingDot, trainer=create_trainer(max_steps=1), **SKETCH, **SHORT_RUN_SETTINGS
    )
    module.loop.wait_until_idle()
    replay = module.loop.pipeline.replay
    indices = torch.arange(3)  # the first episode of the first environment
    stored = replay.storage.get_agent_input(indices).observation
    vec_env = module.data.env_factory.create_vec_env(
        [0], module.data.seed, True, torch.device("cpu")
    )
    vec_env.reset()
    for index in indices:
        for actual, expected in zip(
            stored, compute_sketches(module.spaces, vec_env.agent_input.observation), strict=True
        ):
            assert torch.equal(actual[index], expected[0])
        vec_env.step(torch.zeros(1, dtype=torch.int64))


def test_sketch_works_with_a_dataset_and_memory(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("datasets").resolve()))
    dataset = create_dataset(MovingDot(), 8, jpeg_encoding=False)
    model = {"network": {"memory": True}, "targets": {"sequence": 8}}
    module = train_module(
        MovingDot, model, dataset=dataset, dataset_lanes=4, **SKETCH, **SHORT_RUN_SETTINGS
    )
    assert module.global_step and np.isfinite(get_mean_score(module))


@pytest.mark.parametrize(
    ("data", "model", "sketch"),
    [
        ({}, {}, 11),
        ({"sketch": 0}, {}, 0),
        ({"frame_stack": 2}, {}, 0),
        ({}, {"network": {"spatial": True}}, 0),
        ({}, {"members": {"a": {}, "b": {"network": {"encoder": "torch.nn.Flatten"}}}}, 0),
        ({}, {"loss": {"shift": 2}}, 0),
        ({}, {"loss": {"extra": {"own": "torch.nn.Identity"}}}, 0),
    ],
)
def test_atari_is_sketched_unless_something_needs_whole_frames(data, model, sketch):
    module = PlanningModule(**model)
    datamodule = lzapp.SelfPlayDataModule("ALE/Pong-v5", **data)
    datamodule.resolve_settings(module)
    assert datamodule.settings.sketch == sketch
    assert bool(module.settings.loss.observation) == bool(sketch)


@pytest.mark.parametrize("observation_settings", [{}, {"sketch": 0}])
def test_validation_uses_the_observation_settings_of_the_agent(observation_settings):
    settings = SHORT_RUN_SETTINGS | {"val_max_steps": 5}
    module = train_module(
        "ALE/Pong-v5", trainer=create_trainer(max_steps=1), **observation_settings, **settings
    )
    for scored in (module, lzapp.Validation(module.agent())):
        datamodule = lzapp.SelfPlayDataModule("ALE/Pong-v5", **settings)
        (scores,) = create_trainer().validate(scored, datamodule=datamodule, verbose=False)
        assert scores["val/length"] == 5 and datamodule.env_factory.spaces == module.spaces


def test_a_sketched_agent_can_teach_one_that_has_whole_frames():
    teacher = train_module(
        MovingDot, trainer=create_trainer(max_steps=1), **SKETCH, **SHORT_RUN_SETTINGS
    ).agent()
    student = train_module(
        MovingDot,
        trainer=create_trainer(max_steps=1),
        teacher=teacher,
        frame_stack=3,
        **SHORT_RUN_SETTINGS,
    )
    assert student.global_step == 1 and not student.spaces.sketch


def test_sketched_run_resumes_and_initializes_another_run():
    # An untrained agent may never serve the ball, and would validate until the episode limit.
    options = f"{TINY_RUN_OPTIONS} --data.val_max_steps 5"
    directory = run_command(
        f"fit --data.env ALE/Breakout-v5 {options} --data.sketch 6 --trainer.max_steps 3"
    )
    run_command(f"fit --ckpt_path {directory}/last.ckpt --trainer.max_steps 6")
    assert torch.load(directory / "last.ckpt")["global_step"] == 6
    child = run_command(f"fit --init_from {directory}/last.ckpt {options}")
    assert lzapp.load(child / "last.ckpt").spaces.sketch == 6
    with pytest.raises(SystemExit, match="sketched at 6"):
        run_command(f"fit --ckpt_path {directory}/last.ckpt --data.sketch 7")


@pytest.mark.parametrize(
    ("env", "data", "network", "message"),
    [
        ("CartPole-v1", SKETCH, {}, "needs images"),
        (MovingDot, SKETCH | {"frame_stack": 2}, {}, "frame_stack of at least 3"),
        (MovingDot, SKETCH | {"sketch": 37}, {}, "shortest side, 36"),
        (MovingDot, SKETCH, {"spatial": True}, "set data.sketch to 0"),
    ],
)
def test_invalid_sketch_settings_are_refused(env, data, network, message):
    with pytest.raises(lzapp.LzappError, match=message):
        train_module(env, {"network": network}, **data, **SHORT_RUN_SETTINGS)
