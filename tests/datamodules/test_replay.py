"""The replay buffer: priorities, frame stacks, reanalysis and checkpoints."""

import dataclasses
import types

import gymnasium as gym
import pytest
import torch
from replays import add_segment, create_episode, create_replay, gather_batch, sample_batch
from torch.testing import assert_close

from lzapp.datamodules.policy import PolicyOutput
from lzapp.datamodules.pytree import tree_index, tree_map
from lzapp.datamodules.replay.buffer import ReplayBuffer, ReplaySpec
from lzapp.datamodules.replay.reanalysis import Reanalysis
from lzapp.datamodules.replay.storage import RingStorage, Segment, Transitions
from lzapp.datamodules.replay.sum_tree import SumTree
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.kernels.execution import jit_function
from lzapp.kernels.execution.workers import Worker


def test_priorities_determine_probabilities_and_importance_weights():
    replay = create_replay(create_episode([0, 0]))
    replay.target_buffers[0].update_priorities(
        gather_batch(replay, [0, 1]), torch.tensor([1.0, 3.0])
    )
    batch = sample_batch(replay)
    assert batch.indices.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert_close(batch.weight, torch.where(batch.indices == 0, 1, 1 / 3))


def test_sampling_works_when_every_error_is_zero():
    replay = create_replay(create_episode([0, 0, 0]))
    replay.target_buffers[0].update_priorities(gather_batch(replay, [0, 1, 2]), torch.zeros(3))
    batch = sample_batch(replay)
    assert set(batch.indices.tolist()) == {0, 1, 2} and (batch.weight == 1).all()


def test_priority_update_skips_overwritten_rows():
    replay = create_replay(create_episode([0] * 9), length=10)
    batch = gather_batch(replay, [0, 5])
    add_segment(replay, create_episode([0, 0]))
    replay.target_buffers[0].update_priorities(batch, torch.tensor([50.0, 50.0]))
    assert replay.target_buffers[0].priorities.leaves[[0, 5]].tolist() == pytest.approx([1, 50])


@pytest.mark.parametrize("segment_length", [1, 4, 100])
def test_only_steps_with_targets_are_sampled(segment_length):
    replay = create_replay(
        create_episode([0] * 3), create_episode([0] * 8, None), segment_length=segment_length
    )
    assert set(sample_batch(replay).indices.tolist()) == {0, 1, 2, 4, 5, 6, 7}


def test_stacks_repeat_the_first_frame_and_stop_at_the_last():
    replay = create_replay(
        create_episode([0] * 2), create_episode([0] * 3, first_observation=10), frame_stack=3
    )
    frames = gather_batch(replay, [0, 3, 5]).frames[0][..., 0]
    assert frames.tolist() == [[0, 0, 0, 1, 2], [10, 10, 10, 11, 12], [10, 11, 12, 13, 13]]


def test_full_ring_never_samples_an_incomplete_frame_stack():
    replay = create_replay(
        create_episode([0] * 50, None), length=16, frame_stack=4, segment_length=3
    )
    frames = sample_batch(replay).frames[0][..., 0]
    assert (frames.diff() == 1).all()
    assert set(frames[:, 3].tolist()) == set(range(38, 46))


def test_delayed_reanalysis_skips_overwritten_rows():
    replay = create_replay(create_episode([0] * 15, None), length=16)
    targets = replay.target_buffers[0]

    def select_actions(agent_input, *_):
        observation = agent_input.observation[0].flatten()
        return PolicyOutput(
            observation.long(),
            torch.full((len(observation), 2), 0.5),
            100 + observation,
            observation,
        )

    targets.spec = dataclasses.replace(targets.spec, reanalyse=512)
    reanalysis = Reanalysis(replay, 0, 1, torch.device("cpu"), 2, Worker("", threaded=False))
    reanalysis.submit_searches(
        0, types.SimpleNamespace(select_actions=select_actions), 5, 0, 0, False
    )
    add_segment(replay, create_episode([0] * 3, None))
    reanalysis.write_due_results(1)
    assert not targets.rows.search_value.any()
    reanalysis.write_due_results(2)
    assert targets.rows.search_value.tolist() == [0] * 4 + [*range(104, 116)]
    assert targets.rows.weight_version.tolist() == [0] * 4 + [5] * 12


def test_reanalysis_takes_the_stalest_and_never_repeats():
    replay = create_replay(create_episode([0] * 2))
    add_segment(replay, create_episode([0] * 2, "truncated"), version=5)
    targets = replay.target_buffers[0]
    assert sorted(targets.find_stalest_indices(2, 10).tolist()) == [0, 1]
    policy = torch.tensor([[0.2, 0.8]] * 2)
    targets.rows.weight_version[:2] = 10
    output = PolicyOutput(None, policy, torch.ones(2), torch.ones(2))
    targets.write_targets(torch.tensor([0, 1]), output)
    assert sorted(targets.find_stalest_indices(9, 10).tolist()) == [3, 4, 5]
    assert targets.find_stalest_indices(9, 5).tolist() == []
    assert_close(gather_batch(replay, [0]).policy[0, :2], policy)


@pytest.mark.parametrize("length", [12, 16, 40])
def test_saved_replay_loads_under_any_capacity(length):
    replay = create_replay(create_episode([0] * 29), length=16, frame_stack=2, segment_length=2)
    loaded = create_replay(create_episode([0]), length=length, frame_stack=2)
    loaded.load_state_dict(replay.state_dict())
    add_segment(loaded, create_episode([0], first_observation=100))
    frames = sample_batch(loaded).frames[0][..., 0]
    assert set(frames.diff().flatten().tolist()) == {0, 1}
    assert set(frames[:, 1].tolist()) == {100, *range(max(33 - length, 15), 29)}


def test_only_present_rows_are_written_with_their_version():
    template = create_replay(create_episode([0]))
    example = tree_index(create_episode([0]).transitions, 0)
    storage = RingStorage(template.storage.spaces, example, 3, 10, torch.device("cpu"))
    replay = ReplayBuffer(storage, [template.target_buffers[0].spec])
    for env_index, version, first_observation in ((2, 7, 50), (0, 9, 60), (2, 8, 70)):
        segment = create_episode([0] * 2, first_observation=first_observation)
        fields = tree_map(lambda field: field.expand(-1, 3, *field.shape[2:]), segment[:2])
        is_present = segment.is_present & (torch.arange(3) == env_index)
        replay.add_segment(Segment(*fields, is_present, (version,)), 0)
    batch = sample_batch(replay)
    samples = zip(
        batch.indices.tolist(),
        batch.frames[0][:, 0, 0].tolist(),
        batch.weight_version.tolist(),
        strict=True,
    )
    starts = [(0, 60, 9), (20, 50, 7), (23, 70, 8)]
    assert set(samples) == {
        (index + offset, frame + offset, version)
        for index, frame, version in starts
        for offset in (0, 1)
    }


def test_large_sum_tree_never_samples_a_zero_priority():
    tree, indices = SumTree(1_000_000, torch.device("cpu")), torch.tensor([5, 77_777, 999_999])
    tree.set_priorities(indices, torch.tensor([1e30, 1e30, 1.0]))
    tree.set_priorities(indices, torch.tensor([1e-6, 0, 3e-6]))
    samples = tree.sample_indices(
        torch.rand(len(tree.levels), 4000, generator=torch.Generator().manual_seed(0))
    )
    assert set(samples.tolist()) == {5, 999_999}
    assert (samples == 5).float().mean().item() == pytest.approx(0.25, abs=0.02)


def run_random_replay(is_continuous, frame_dtype, **spec_fields):
    """Add, sample and reprioritise random steps, and return every batch and array."""
    generator, env_count = torch.Generator().manual_seed(0), 19
    actions = gym.spaces.Box(-1, 1, (2,)) if is_continuous else gym.spaces.Discrete(3)
    spaces = Spaces.from_gym_spaces(gym.spaces.Box(0, 1, (20,)), actions)
    spaces = Spaces(spaces.parts, spaces.actions, frame_stack=2)
    spec = dataclasses.replace(ReplaySpec(3, 2, 4, 2, 0.6, 0.4, 0), **spec_fields)

    def draw(*shape):
        return torch.rand(2, env_count, *shape, generator=generator)

    def create_segment():
        action = draw(2) if is_continuous else (draw() * 3).long()
        transitions = Transitions(
            frames=((draw(20) * 200).to(frame_dtype),),
            legal=None if is_continuous else draw(3) < 0.8,
            position=None,
            player=(draw() * 2).long(),
            step=(draw() * 4).long(),
            action=action,
            reward=draw(),
            step_type=(draw() ** 9 * 3).byte(),
        )
        candidates = draw(3, 2) if is_continuous else None
        memory = draw(spec.memory_size) if spec.memory_size else None
        output = PolicyOutput(action, draw(3), draw(), draw(), candidates, memory)
        return Segment(transitions, (output,), draw() < 0.8, (0,))

    example = tree_index(create_segment().transitions, 0)
    replay = ReplayBuffer(RingStorage(spaces, example, env_count, 24, torch.device("cpu")), [spec])
    targets, batches = replay.target_buffers[0], []
    for step in range(30):
        replay.add_segment(create_segment(), step)
        if step > 3:
            batches.append(targets.sample_batch(35, 0.5, step, generator))
            targets.update_priorities(batches[-1], torch.rand(35, generator=generator) ** 4)
    sums = [level.clone() for level in targets.priorities.levels]
    targets.priorities.rebuild_sums()
    assert_close(targets.priorities.levels, sums, rtol=0, atol=0)
    return batches, replay.get_arrays(), sums


@pytest.mark.parametrize(
    ("is_continuous", "frame_dtype", "spec_fields"),
    [
        (False, torch.uint8, {"unroll": 0, "future_frames": 0, "needs_last_frame": True}),
        (True, torch.float32, {"memory_size": 5, "sequence": 70, "sequence_samples": 4}),
        (False, torch.float16, {}),  # the compiler leaves this dtype to PyTorch
    ],
)
def test_compiled_replay_is_bit_identical(is_continuous, frame_dtype, spec_fields, monkeypatch):
    results = []
    for eager_calls in (2, 1000):
        monkeypatch.setattr(jit_function, "EAGER_CALLS", eager_calls)
        results.append(run_random_replay(is_continuous, frame_dtype, **spec_fields))
    assert_close(*results, rtol=0, atol=0)
