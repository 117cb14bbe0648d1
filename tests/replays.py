"""Replay buffers with one environment, filled with hand-written episodes."""

import gymnasium as gym
import torch

from lzapp.datamodules.policy import PolicyOutput
from lzapp.datamodules.pytree import tree_index
from lzapp.datamodules.replay.buffer import ReplayBuffer, ReplaySpec
from lzapp.datamodules.replay.storage import (
    RUNNING,
    TERMINATED,
    TRUNCATED,
    RingStorage,
    Segment,
    Transitions,
)
from lzapp.datamodules.spaces.spaces import Spaces

STEP_TYPES = {"terminated": TERMINATED, "truncated": TRUNCATED, None: RUNNING}


def create_episode(
    rewards, ending="terminated", values=None, search_values=None, players=None, first_observation=0
):
    """Return a segment of one episode, whose observations count up from `first_observation`.

    `values`, `search_values` and `players` include an entry for the final observation.
    `ending` is a key of `STEP_TYPES`.
    """
    row_count = len(rewards) + 1

    def create_column(entries, dtype=torch.float32):
        return torch.tensor(list(entries), dtype=dtype)[:, None]

    values = create_column(values or [0] * row_count)
    transitions = Transitions(
        frames=(create_column(range(first_observation, first_observation + row_count))[..., None],),
        legal=None,
        position=None,
        player=create_column(players, torch.int64) if players else None,
        step=create_column(range(row_count), torch.int64),
        action=create_column([0] * row_count, torch.int64),
        reward=create_column([*rewards, 0]),
        step_type=create_column([RUNNING] * len(rewards) + [STEP_TYPES[ending]], torch.uint8),
    )
    search_values = create_column(search_values) if search_values else values
    policy = torch.full((row_count, 1, 2), 0.5)
    output = PolicyOutput(transitions.action, policy, search_values, values)
    is_present = torch.ones(row_count, 1, dtype=torch.bool)
    return Segment(transitions, (output,), is_present, (0,))


def create_replay(
    *episodes,
    unroll=2,
    td_steps=5,
    length=100,
    frame_stack=1,
    segment_length=1000,
    device="cpu",
    reanalyse=0,
):
    """Return a buffer of capacity `length`. It holds `episodes` only if `device` is the CPU."""
    spaces = Spaces.from_gym_spaces(gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2))
    spaces = Spaces(spaces.parts, spaces.actions, frame_stack=frame_stack)
    example = tree_index(episodes[0].transitions, 0)
    storage = RingStorage(spaces, example, 1, length, torch.device(device))
    replay = ReplayBuffer(storage, [ReplaySpec(2, unroll, td_steps, unroll, 1.0, 1.0, reanalyse)])
    if device != "cpu":
        return replay
    for episode in episodes:
        for start in range(0, len(episode.is_present), segment_length):
            rows = tree_index(episode[:3], slice(start, start + segment_length))
            add_segment(replay, Segment(*rows, *episode[3:]))
    return replay


def add_segment(replay, segment, version=0):
    """Append `segment`, with targets from the weights of `version`."""
    env_steps = int(replay.storage.write_counts)
    replay.add_segment(segment._replace(weight_versions=(version,)), env_steps)


def gather_batch(replay, indices, age=0):
    """Return the samples at `indices`, with importance weights of 1."""
    indices = torch.as_tensor(indices)
    targets = replay.target_buffers[0]
    generator = torch.Generator().manual_seed(0)
    random_action = torch.randint(2, (len(indices), targets.spec.unroll), generator=generator)
    batch = targets.gather_batch(indices, random_action)
    return batch._replace(weight=torch.ones(len(indices)), age=torch.full_like(indices, age))


def sample_batch(replay, count=4000):
    """Return `count` samples drawn by priority, with a fixed seed."""
    return replay.target_buffers[0].sample_batch(count, 1.0, 0, torch.Generator().manual_seed(0))
