"""The Q-gradient policy, the reconstruction loss, and the defaults that enable them."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium.spaces import Box, Discrete
from networks import randomize_weights
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    create_trainer,
    get_mean_score,
    run_command,
    train_module,
)

import lzapp
from lzapp.configs.nested import read_yaml
from lzapp.lightning_modules.losses.policy import compute_policy_losses
from lzapp.lightning_modules.losses.total import compute_losses

DATA_SETTINGS = {"env_steps": 1000, "warmup_steps": 300, "batch_size": 32, "val_episodes": 40}


class Glide(gym.Env):
    """The action moves a point, and the next step rewards its position, so the policy needs the
    value.
    """

    observation_space, action_space = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (2,))
    spec = gym.envs.registration.EnvSpec("Glide-v0", max_episode_steps=1000)

    def __init__(self, scale=1.0, steps=2, falls=True, sparse=False):
        self.scale, self.steps, self.falls, self.sparse = scale, steps, falls, sparse

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = self.np_random.uniform(-0.7, 0.7, 2), 0
        return np.float32([*self.position, 0]), {}

    def step(self, action):
        reward = -self.scale * np.abs(self.position).sum() * (self.time > 0 and not self.sparse)
        self.position, self.time = self.position + action, self.time + 1
        ended = self.falls and self.time == self.steps
        return np.float32([*self.position, self.time]), reward, ended, False, {}


class Drift(gym.Env):
    """A dot that moves left or right, and never pays."""

    observation_space, action_space = Box(0, 1, (10, 10, 1), bool), Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.column = self.np_random.integers(10)
        return self.step(0)[0], {}

    def step(self, action):
        self.column, picture = (self.column + 2 * action - 1) % 10, np.zeros((10, 10, 1), bool)
        picture[5, self.column] = True
        return picture, 0.0, False, False, {}


def test_q_gradient_learns_through_the_dynamics_with_tiny_rewards():
    module = train_module(Glide, env_kwargs={"scale": 1e-3}, **DATA_SETTINGS)
    assert module.settings.loss.continuous_policy == "gradient"
    assert get_mean_score(module) / 1e-3 > -0.3  # -0.7 without a push


def test_the_policys_loss_trains_nothing_but_the_policy():
    module = train_module(Glide, trainer=create_trainer(max_steps=1), **SHORT_RUN_SETTINGS)
    (batch,), network = (
        module.loop.get_next_batches(),
        randomize_weights(module.learners["agent"]).network,
    )
    unrolled = network([frames[:, :1] for frames in batch.frames], batch.action.transpose(0, 1))
    network.zero_grad()
    compute_policy_losses(network, batch, unrolled, module.settings.loss)["policy"].sum().backward()
    trained = {k for k, x in network.named_parameters() if x.grad is not None and x.grad.any()}
    assert trained and all(name.startswith("prediction.policy.") for name in trained)


def test_policy_imitates_a_teacher_before_using_the_q_gradient():
    data = DATA_SETTINGS | {"env_steps": 4000, "lag": 0, "val_episodes": 0}
    module = train_module(
        Glide, trainer=create_trainer(max_steps=150), teacher=lambda _: [0.5, -0.5], **data
    )
    assert module.agent().act([0.5, -0.5, 0]) == pytest.approx([0.5, -0.5], abs=0.2)


@pytest.mark.parametrize(
    ("options", "discount"),
    [({"steps": 50}, 0.997), ({"falls": False}, 0.98), ({"falls": False, "sparse": True}, 0.997)],
    ids=["a fall", "steady rewards", "rare rewards"],
)
def test_horizon_is_long_unless_rewards_are_dense_and_episodes_never_terminate(options, discount):
    data = SHORT_RUN_SETTINGS | {"max_episode_steps": 1000, "val_episodes": 0}
    module = train_module(Glide, trainer=create_trainer(max_steps=1), env_kwargs=options, **data)
    assert module.settings.search.discount == discount


def test_non_terminating_episodes_grow_to_their_limit():
    data = lzapp.SelfPlayDataModule(Glide, env_kwargs={"falls": False}, max_episode_steps=1000)
    for training, lengths in ((True, [250, 500, 1000, 1000]), (False, [1000, 1000])):
        vec_env = data.env_factory.create_vec_env([0], 0, training, torch.device("cpu"))
        vec_env.reset()
        outcomes = [vec_env.step(vec_env.get_default_actions()) for _ in range(2750)]
        assert [x.episode_metrics[0]["length"] for x in outcomes if x.episode_metrics] == lengths
        assert vec_env.cap_doublings == 2 * training


def test_model_of_boolean_images_learns_dynamics_without_rewards():
    data = DATA_SETTINGS | {"envs": 8, "updates_per_step": 0.5, "val_episodes": 0}
    module = train_module(Drift, {"optimizer": {"decay_from": 1.0, "lr": 0.004}}, **data)
    learner, generator = module.learners["agent"], torch.Generator().manual_seed(0)
    batch = module.loop.replay.target_buffers[0].sample_batch(64, 1.0, 1000, generator)
    targets, loss = learner._prepare_targets(batch, 1.0), module.settings.loss

    def compute_terms(action):
        taken = batch._replace(action=action)
        return compute_losses(learner.network, taken, targets, loss, ["observation"]).terms

    assert (
        compute_terms(batch.action)["observation"]
        < compute_terms(1 - batch.action)["observation"] / 4
    )


@pytest.mark.parametrize(
    ("env", "loss", "cause"),
    [
        (toys.BrightHalf, {"observation": 1.0}, "no images but boolean ones"),
        (Glide, {"behaviour": 1.0}, "continuous_policy to simple"),
    ],
)
def test_incompatible_losses_are_refused(env, loss, cause):
    with pytest.raises(lzapp.LzappError, match=cause):
        train_module(env, {"loss": loss}, **SHORT_RUN_SETTINGS)


@pytest.mark.parametrize("env", [Glide, Drift])
@pytest.mark.parametrize(
    "model",
    [
        {"algorithm": "MuZero"},
        {"algorithm": "StochasticMuZero"},
        {"network": {"memory": True}},
        {"network": {"encoder": "torch.nn.Flatten"}},
    ],
    ids=str,
)
def test_the_defaults_suit_every_kind_of_learner(env, model):
    module = train_module(
        env, model, **SHORT_RUN_SETTINGS | {"val_max_steps": 10, "updates_per_step": 0.1}
    )
    assert env.action_space.contains(module.agent().act(env().reset()[0]))


def test_policy_trains_in_mixed_precision():
    module = train_module(
        Glide, trainer=create_trainer(precision="bf16-mixed", max_steps=4), **SHORT_RUN_SETTINGS
    )
    assert module.learners["agent"].network.prediction.policy[-1].weight.abs().sum() > 0


@pytest.mark.parametrize(
    ("options", "decodes"),
    [("", True), ("--model MuZero", False), ("--model.network.encoder torch.nn.Flatten", False)],
)
def test_the_dmc_preset_predicts_observations_only_where_that_applies(options, decodes):
    run_directory = run_command(
        f"fit --config dmc --data.env Pendulum-v1 {TINY_RUN_OPTIONS} "
        f"--trainer.max_steps 1 {options}"
    )
    assert bool(read_yaml(run_directory / "config.yaml")["model"]["loss"]["observation"]) == decodes
