"""Networks and agents with random weights, for tests that need no training."""

import gymnasium as gym
import torch
from torch import nn

from lzapp.configs.model_settings import ModelSettings
from lzapp.datamodules.games.in_a_row import ConnectFour
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.pytree import tree_map
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.lightning_modules.learner import Learner
from lzapp.lightning_modules.networks.components import sample_observation_part

VECTOR_SPACE = gym.spaces.Box(-1, 1, (4,))
IMAGE_SPACE = gym.spaces.Box(0, 255, (24, 20, 3), "uint8")
DISCRETE_ACTIONS = gym.spaces.Discrete(3)
CONTINUOUS_ACTIONS = gym.spaces.Box(-1, 1, (2,))


def count_search_threads(tree_searches):
    """Return the threads of the largest batch: one for each search, or for each kernel's shard."""
    workspaces = tree_searches[0].searcher._workspaces.values()
    return max(len(tree_searches), *(len(workspace._shards) for workspace in workspaces))


def create_learner(observations=VECTOR_SPACE, actions=DISCRETE_ACTIONS, game=None, **settings):
    spaces = game.get_spaces() if game else Spaces.from_gym_spaces(observations, actions)
    return Learner(spaces, ModelSettings.resolve(settings, spaces.traits), game)


@torch.no_grad()
def randomize_weights(learner, seed=0):
    """Randomize `learner` in place: zero-initialized heads and unset scales would hide errors."""
    torch.manual_seed(seed)
    for layer in learner.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding):
            layer.reset_parameters()
    for name, tensor in learner.state_dict().items():
        if name.endswith(("scale", "gain", "running_var", "bin_scale")) and not learner.game:
            tensor.uniform_(1, 3)
        elif name.endswith("target_range"):
            tensor.uniform_(4, 12)
        elif name.endswith(("mean", "bias")):
            tensor.normal_(0, 0.3)
    return learner


def sample_observations(spaces, row_count):
    return tuple(
        sample_observation_part(part, [row_count, spaces.frame_stack], None)
        for part in spaces.parts
    )


AGENT_SETTINGS = {
    "vector": {},
    "puct": {"search": {"rule": "puct", "temperature_moves": 3, "mpc_horizon": 2}},
    "continuous": {"actions": CONTINUOUS_ACTIONS},
    "grid": {"observations": IMAGE_SPACE, "network": {"spatial": True, "blocks": 1}},
    "stochastic": {"algorithm": "StochasticMuZero", "actions": CONTINUOUS_ACTIONS},
    "alphazero": {"game": ConnectFour(), "search": {"val_simulations": 8}},
}


def create_agent_input(learner, row_count, device):
    steps = torch.zeros(row_count).long()
    if learner.game:
        agent_input = learner.game.create_agent_input(learner.game.initial(row_count, None), steps)
    else:
        agent_input = AgentInput(sample_observations(learner.spaces, row_count), step=steps)
    return tree_map(lambda tensor: tensor.to(device), agent_input)
