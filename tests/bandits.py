"""Environments and a callback that fix the returns of the trained and the averaged weights."""

import gymnasium as gym
import numpy as np
import pytorch_lightning as pl
import torch

POLICY_BIAS = "prediction.policy.0.bias"


class Bandit(gym.Env):
    """The reward of each of 3 steps is the action, 0 or 1."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.np_random.uniform(-1, 1, 4).astype(np.float32), {}

    def step(self, action):
        self.step_count += 1
        observation = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return observation, float(action), self.step_count == 3, False, {}


class ConstantReward(Bandit):
    """All policies have the same return, so the averaged weights are always accepted."""

    def step(self, action):
        return super().step(1)


def make_bias(action):
    """Return a bias of the policy logits that forces `action`."""
    return 1000 * torch.eye(2)[action]


class ForcedPolicies(pl.Callback):
    """After the last update, sets each member's (trained, averaged) policy to one action."""

    def __init__(self, actions: list):
        self.actions = actions

    def on_train_batch_end(self, trainer, module, *_):
        if module.loop.update_count == len(module.loop):
            for learner, (trained, averaged) in zip(
                module.learners.values(), self.actions, strict=True
            ):
                learner.network.get_parameter(POLICY_BIAS).data.copy_(make_bias(trained))
                learner.averager.weights[POLICY_BIAS] = make_bias(averaged)
