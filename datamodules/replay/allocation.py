"""Chooses the capacity and the device of the replay buffer."""

from collections.abc import Sequence

import torch

from lzapp.configs.data_settings import DataSettings
from lzapp.datamodules.envs.vec_env import VecEnv
from lzapp.datamodules.replay.buffer import ReplayBuffer, ReplaySpec
from lzapp.datamodules.replay.storage import RingStorage, create_transitions
from lzapp.datamodules.spaces.sketch import get_sketch_spaces
from lzapp.errors import require
from lzapp.kernels.execution.devices import CPU, get_free_bytes

# A smaller buffer keeps its full capacity, so that extending its run does not change its layout.
MAX_UNTRIMMED_BYTES = 2**28


def allocate_replay(
    envs: VecEnv, specs: Sequence[ReplaySpec], settings: DataSettings
) -> ReplayBuffer:
    """Create an empty buffer for `envs`, on their GPU if it takes under half of the free memory.

    A large buffer gets only the rows that `settings.env_steps` can fill. When the run is
    extended, its saved contents are loaded into a larger one.

    Raises:
        LzappError: `settings.capacity` is too small for a sample, or too large for the memory.
    """
    capacity_per_env = settings.capacity // settings.envs
    window_length = max(spec.unroll + spec.td_steps for spec in specs)
    min_capacity = window_length + settings.frame_stack + 2 * settings.segment_steps
    require(
        capacity_per_env >= min_capacity,
        f"data.capacity must be at least {min_capacity * settings.envs:,}: each of {settings.envs} "
        f"environments needs {min_capacity} steps for one sample.",
    )
    env_count = len(envs.env_ids)
    action = envs.spaces.actions.create_zeros(env_count)
    reward = torch.zeros(env_count)
    example = create_transitions(envs.spaces, envs.agent_input, envs.player, action, reward)
    spaces = get_sketch_spaces(envs.spaces)

    def create_buffer(device: torch.device) -> ReplayBuffer:
        storage = RingStorage(spaces, example, env_count, capacity_per_env, device)
        return ReplayBuffer(storage, specs)

    if create_buffer(torch.device("meta")).nbytes > MAX_UNTRIMMED_BYTES:
        # A step that ends its episode takes a second row, for the final observation.
        max_rows = 2 * (settings.env_steps // settings.envs)
        margin = min_capacity + max(spec.sequence for spec in specs)
        capacity_per_env = min(capacity_per_env, max_rows + margin)
    required_bytes = create_buffer(torch.device("meta")).nbytes
    if envs.device.type == "cuda" and required_bytes < get_free_bytes(envs.device) / 2:
        return create_buffer(envs.device)
    free_bytes = get_free_bytes(CPU)
    require(
        required_bytes < free_bytes,
        f"Replay needs {required_bytes / 1e9:.1f} GB and {free_bytes / 1e9:.1f} GB are free: "
        "lower data.capacity.",
    )
    return create_buffer(CPU)
