"""The encoding of observations with a large offset, and of tables of features."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from minari_datasets import collect_episodes, create_dataset, make_env_class
from pytorch_lightning.callbacks import LambdaCallback
from run_helpers import SHORT_RUN_SETTINGS, create_trainer, run_command, train_module

import lzapp
from lzapp.callbacks.warm_start import WarmStartCallback
from lzapp.checkpoint_io import LoadedCheckpoint
from lzapp.datamodules import datamodule
from lzapp.datamodules.spaces import observations as parts
from lzapp.lightning_modules.networks.inference import PolicyValueInference

DATA = {"env_steps": 1000, "warmup_steps": 200, "batch_size": 32, "validations": 1, "val_share": 0}
MODEL = {
    "optimizer": {"lr": 0.01},
    "targets": {"unroll": 1, "td_steps": 1, "reanalyse": 32},
    "network": {"width": 16, "hidden": 32, "prefix_horizon": 1},
}


class Clock(gym.Env):
    """The observation is a time in seconds. The action must say which half of the minute it is."""

    action_space = Discrete(2)

    def __init__(self, origin=1_700_000_000, dtype="float64"):
        self.origin, self.dtype = origin, dtype
        self.observation_space = Box(0, np.inf, (1,), dtype)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.second = int(self.np_random.integers(60))
        return np.array([self.origin + self.second], self.dtype), {}

    def step(self, action):
        return np.zeros(1, self.dtype), float(action == (self.second >= 30)), True, False, {}


class Assets(make_env_class(Discrete(2), Box(-1, 1, (3, 8, 6)))):
    """Three features vary by 0.01, and three over the whole range."""

    def sample_observation(self):
        return super().sample_observation() * np.float32([0.01] * 3 + [1] * 3)


def get_spaces(env, **data):
    return lzapp.SelfPlayDataModule(env, **data).env_factory.spaces


@pytest.mark.parametrize(
    ("origin", "dtype"), [(1.7e9, "float64"), (10**8, "int32"), (17 * 10**17, "int64")]
)
def test_offset_is_removed_before_the_cast(origin, dtype):
    times = np.arange(60, dtype=dtype)[:, None] + origin
    spaces = get_spaces(Clock, env_kwargs={"origin": origin, "dtype": dtype})
    (frames,) = spaces.encode(times)
    assert frames.dtype == torch.float32 and (frames - frames[0]).flatten().tolist() == [*range(60)]
    np.testing.assert_array_equal(spaces.parts[0].restore_offset(frames.numpy()), times)


def test_values_that_float32_resolves_get_no_offset():
    assert get_spaces(Clock, env_kwargs={"origin": 1000.1}).parts[0].offset is None


@pytest.mark.parametrize("env", [Clock, None])
def test_dataset_keeps_the_precision_of_timestamps(env):
    episodes = collect_episodes(Clock(17 * 10**17, "int64"), 8)
    options = {"env_kwargs": {"origin": 17 * 10**17, "dtype": "int64"}} if env else {}
    data = lzapp.SelfPlayDataModule(
        env, dataset=create_dataset(Clock(0, "int64"), episodes), **options
    )
    data.dataset.load_episodes()
    frames = data.dataset.storage.transitions.frames[0][::2].numpy()
    restored = data.env_factory.spaces.parts[0].restore_offset(frames)
    assert restored.tolist() == [episode["observations"][0].tolist() for episode in episodes]


def test_timestamps_are_learned_by_the_saved_and_the_exported_agent():
    run_directory = lzapp.fit(Clock, seed=0, data=DATA, model=MODEL).folder
    agent, times = lzapp.load(run_directory / "best.ckpt"), 1.7e9 + np.arange(60.0)[:, None]
    assert (agent.plan(times).action == (np.arange(60) >= 30)).mean() > 0.85
    run_command(f"export {run_directory}/best.ckpt --episodes 0")
    (action,) = onnxruntime.InferenceSession("onnx/agent.onnx").run(None, {"observation": times})
    logits = PolicyValueInference(agent.network)(agent.spaces.encode(times)[0][:, None])[0]
    assert action.tolist() == logits.argmax(1).tolist() and 0 < action.mean() < 1

    # As a teacher, it gets observations that were encoded with another offset.
    later = {"env_kwargs": {"origin": 1_700_001_000}}
    steps = train_module(
        Clock, teacher=agent, **SHORT_RUN_SETTINGS, **later
    ).loop.replay.storage.transitions
    assert steps.action[:16:2].tolist() == [agent.act([1_700_001_030])] * 8


def test_fine_tuning_starts_from_the_same_function_with_new_offsets():
    parent, agents = train_module(Clock, **SHORT_RUN_SETTINGS), []
    parent.trainer.save_checkpoint("parent.ckpt")
    capture = LambdaCallback(on_train_start=lambda _, module: agents.append(module.agent()))
    callbacks = [WarmStartCallback(LoadedCheckpoint.from_path(Path("parent.ckpt"))), capture]
    trainer = create_trainer(max_steps=1, callbacks=callbacks)
    train_module(Clock, trainer=trainer, env_kwargs={"origin": 1_700_001_000}, **SHORT_RUN_SETTINGS)
    times = 1.7e9 + np.arange(60.0)[:, None]
    child_latent, parent_latent = (
        agent.network.representation([agent.spaces.encode(times)[0][:, None]])
        for agent in (agents[0], parent.agent())
    )
    assert agents[0].spaces != parent.spaces
    torch.testing.assert_close(child_latent, parent_latent, atol=1e-3, rtol=0)


def test_grid_with_features_of_different_scales_is_a_table():
    assert get_spaces(Assets).parts[0].kind == "vector"
    assert get_spaces(make_env_class(Discrete(2), Box(-1, 1, (3, 8, 6)))).parts[0].kind == "image"
    spatial = train_module(
        Assets, {"network": {"spatial": True, "channels": 4}}, **SHORT_RUN_SETTINGS
    )
    assert spatial.spaces.parts[0].kind == "image"


def test_resumed_run_keeps_the_encoding_of_its_checkpoint(monkeypatch):
    def make_env(upper_bound):
        return make_env_class(Discrete(2), Box(0, upper_bound, (3, 8, 6)))

    with monkeypatch.context() as patch:  # as in format 2, where every such grid was an image
        patch.setattr(parts, "_is_image_space", lambda *_: True)
        patch.setattr(datamodule, "calibrate_spaces", lambda _: None)
        module = train_module(
            make_env(151.5), trainer=create_trainer(max_steps=2), **SHORT_RUN_SETTINGS
        )
    module.trainer.save_checkpoint("old.ckpt")
    config = torch.load("old.ckpt")["lzapp"]["config"]
    resumed = lzapp.EfficientZero(**config["model"])
    data = lzapp.SelfPlayDataModule(**config["data"] | {"env": make_env(163.25)})
    assert data.env_factory.spaces.parts[0].kind == "vector"
    create_trainer(max_epochs=-1, max_steps=4).fit(resumed, datamodule=data, ckpt_path="old.ckpt")
    assert resumed.spaces == module.spaces and resumed.loop.update_count == 4
