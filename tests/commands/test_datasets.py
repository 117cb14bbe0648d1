"""Learning from Minari datasets."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
import toys
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.vector import SyncVectorEnv
from minari_datasets import (
    CliffCost,
    MaskedActionEnv,
    collect_episodes,
    create_dataset,
    make_env_class,
)
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    assert_identical,
    create_trainer,
    find_latest_run,
    fork_process,
    load_checkpoint,
    load_training_state,
    read_metric_column,
    run_command,
    train_module,
    wait_for_process,
)

import lzapp
from lzapp.datamodules.offline import dataset
from lzapp.datamodules.replay.storage import TERMINATED, TRUNCATED

ENTRY_MASKS = (np.int8([1, 1]), np.int8([0, 1, 1]))
DATASET_OPTIONS = "--data.dataset logs-v0 --data.dataset_lanes 8"
OFFLINE_OPTIONS = f"{TINY_RUN_OPTIONS} {DATASET_OPTIONS} --data.env_steps 0 --data.final_updates 12"
OFFLINE_SETTINGS = {
    "env_steps": 0,
    "final_updates": 2,
    "batch_size": 8,
    "dataset_lanes": 4,
    "val_episodes": 2,
}


def load_transitions(name="logs-v0", env=None, **data):
    module = lzapp.SelfPlayDataModule(env, dataset=name, **data)
    module.dataset.load_episodes()
    return module.dataset.storage.transitions


def edit_metadata(**changes):
    path = Path("datasets/logs-v0/data/metadata.json")
    metadata = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in metadata.items() if v is not None}))


def test_episodes_are_concatenated_by_id_or_by_path(monkeypatch):
    monkeypatch.setattr(dataset, "CHUNK_BYTES", 150)
    episodes = [
        *collect_episodes(toys.Counter(2), 1, lambda _: 1),
        *collect_episodes(toys.Counter(1, "truncated"), 1, lambda _: 0),
        *collect_episodes(toys.Counter(1, "both"), 1, lambda _: 1),
        *collect_episodes(toys.Counter(9), 1, lambda _: 1, max_steps=2),  # no final flag
    ]
    steps = load_transitions(create_dataset(toys.Counter(), episodes))
    assert steps.frames[0][:, 0].tolist() == steps.step.tolist() == [0, 1, 2, 0, 1, 0, 1, 0, 1, 2]
    assert steps.reward.tolist() == [1, 2, 0, 1, 0, 1, 0, 1, 2, 0]
    assert steps.action.tolist() == [1, 1, 0, 0, 0, 1, 0, 1, 1, 0]
    expected = [0, 0, TERMINATED, 0, TRUNCATED, 0, TERMINATED, 0, 0, TRUNCATED]
    assert steps.step_type.tolist() == expected
    shutil.move("datasets/logs-v0", "moved")
    for path in ("moved", Path("moved/data")):
        assert_identical(load_transitions(path), steps)


@pytest.mark.parametrize("name", ["shifted", "multi", "tuple", "scalar", "mixed"])
def test_spaces_are_read_as_in_play_and_learned_from(name):
    env = toys.RandomObservations(name)
    episodes = collect_episodes(env, 2)
    create_dataset(env, episodes, jpeg_encoding=False)
    data = {"env_kwargs": {"kind": name}, "frame_stack": 2, "dataset": "logs-v0"}
    module = train_module(toys.RandomObservations, **data, **OFFLINE_SETTINGS)
    steps = module.data.dataset.storage.transitions
    spaces = module.spaces
    first = episodes[0]
    count = len(first["rewards"])
    frames = tuple(x[: count + 1] for x in steps.frames)
    assert_identical(frames, spaces.encode(first["observations"]))
    np.testing.assert_allclose(
        spaces.actions.decode(steps.action[:count]), first["actions"], 0, 1e-6
    )
    assert module.loop.update_count == 2 and module.data.env_steps == 0


def test_dict_actions_and_jpeg_images_are_read():
    env = toys.RandomObservations("mixed")
    env.action_space = gym.spaces.Dict(gear=gym.spaces.Discrete(2), steering=gym.spaces.Discrete(3))
    (episode,) = collect_episodes(env, 1)
    steps = load_transitions(create_dataset(env, [episode]))
    assert steps.action[:-1].tolist() == [
        *3 * episode["actions"]["gear"] + episode["actions"]["steering"]
    ]
    assert steps.frames[0].shape[1:] == (64, 64, 3)


def test_masks_restrict_the_search_of_logged_steps():
    module = train_module(
        MaskedActionEnv,
        dataset=create_dataset(MaskedActionEnv()),
        dataset_lanes=4,
        **SHORT_RUN_SETTINGS,
    )
    arrays = module.loop.pipeline.offline_replay.replay.get_arrays()
    is_written = arrays["legal"].any(1)
    illegal_action = arrays["frames.0"][is_written, None]
    policy = arrays["0.policy"][is_written]
    assert len(illegal_action) > 50 and not policy.gather(1, illegal_action).any()


def test_the_exported_policy_takes_the_masks_of_the_logs():
    create_dataset(MaskedActionEnv())
    run_command(f"export {run_command(f'fit {OFFLINE_OPTIONS}')}/best.ckpt -o shipped")
    assert "action_mask" in [entry.name for entry in onnx.load("shipped/agent.onnx").graph.input]


@pytest.mark.parametrize(
    "env",
    [
        MaskedActionEnv,
        lambda num_envs: gym.vector.VectorWrapper(SyncVectorEnv([MaskedActionEnv] * num_envs)),
    ],
)
def test_masked_environment_requires_masks_in_every_episode(env):
    episodes = collect_episodes(MaskedActionEnv(), 2)
    episodes[1]["infos"] = None
    with pytest.raises(lzapp.LzappError, match="episode 1: It has no action masks"):
        load_transitions(create_dataset(MaskedActionEnv(), episodes), env)


def test_tuple_of_masks_is_read_from_infos():
    env = make_env_class(MultiDiscrete([2, 3]), info={"action_mask": ENTRY_MASKS})
    (episode,) = collect_episodes(
        make_env_class(MultiDiscrete([2, 3]))(), 1, lambda _: np.array([0, 1])
    )
    episode["infos"] = {"action_mask": tuple(np.tile(x, (6, 1)) for x in ENTRY_MASKS)}
    assert (
        load_transitions(create_dataset(env(), [episode]), env).legal.tolist()
        == [[0, 1, 1, 0, 1, 1]] * 6
    )


@pytest.mark.parametrize("has_env", [True, False])
def test_label_grids_must_be_stored_without_loss(has_env):
    class Labels(make_env_class(Discrete(2), Box(0, 255, (32, 32), np.uint8))):
        def sample_observation(self):
            labels = self.np_random.integers(6, size=(32, 32), dtype=np.uint8)
            labels[0, 0] = 255 * has_env  # a wide range hides the labels from the dataset alone
            return labels

    env = Labels if has_env else None
    (episode,) = collect_episodes(Labels(), 1)
    with pytest.raises(lzapp.LzappError, match=r"stored as JPEG.*jpeg_encoding=False"):
        load_transitions(create_dataset(Labels(), [episode]), env)
    steps = load_transitions(
        create_dataset(Labels(), [episode], "exact-v0", jpeg_encoding=False), env
    )
    np.testing.assert_array_equal(steps.frames[0], episode["observations"])


def test_actions_may_exceed_bounds_by_rounding_only():
    env = make_env_class(Box(-0.7, 0.7, (2,)))
    (episode,) = collect_episodes(env(), 1)
    episode["actions"] = np.tile([0.7, -0.7], (5, 1))
    assert (
        load_transitions(create_dataset(env(), [episode]), env).action[:5].tolist() == [[1, -1]] * 5
    )
    episode["actions"][3, 0] = 0.71
    with pytest.raises(lzapp.LzappError, match=r"lies outside.*it holds 0\.71"):
        load_transitions(create_dataset(env(), [episode], "outside-v0"), env)


def test_observations_are_cast_to_the_environment_dtype():
    logged, env = (make_env_class(Discrete(3), Box(0, 9, (3,), x)) for x in (np.int64, np.uint8))
    (episode,) = collect_episodes(logged(), 1)
    (frames,) = load_transitions(create_dataset(logged(), [episode]), env).frames
    assert frames.dtype == torch.uint8 and frames.tolist() == episode["observations"].tolist()


def test_mismatch_error_names_the_difference():
    create_dataset(make_env_class(MultiDiscrete([2, 3]))())
    with pytest.raises(lzapp.LzappError, match=r"action high: \[1, 2\] versus \[2, 1\]"):
        load_transitions(env=make_env_class(MultiDiscrete([3, 2])))


def create_corruption(name, index, value):
    def corrupt_episode(episode):
        episode[name] = episode[name].astype(type(value))
        episode[name][index] = value

    return corrupt_episode


FAULTS = {
    "'observation' holds NaN": create_corruption("observations", 1, np.nan),
    "A reward is NaN": create_corruption("rewards", 0, np.inf),
    "An action is NaN": create_corruption("actions", 0, np.nan),
    "An action lies outside": create_corruption("actions", 2, 2),
    "It continues after": create_corruption("terminations", 0, True),
    "Its 3 rewards need 4 observations": lambda x: x.update(observations=x["observations"][1:]),
    "Its 3 rewards need 3 actions": lambda x: x.update(actions=x["actions"][1:]),
    "'observation' has shape": lambda x: x.update(observations=np.zeros((4, 2))),
    "Its actions have shape": lambda x: x.update(actions=np.zeros((3, 2))),
    "Its mask forbids": lambda x: x.update(infos={"action_mask": np.zeros((4, 2))}),
    "It needs an action mask for each": lambda x: x.update(infos={"action_mask": np.ones((3, 2))}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_error_names_the_invalid_episode(fault):
    episodes = collect_episodes(toys.Counter(), 4)
    FAULTS[fault](episodes[2])
    with pytest.raises(lzapp.LzappError, match=f"logs-v0., episode 2: {fault}"):
        load_transitions(create_dataset(toys.Counter(), episodes))


def test_unusable_dataset_is_refused_without_creating_a_run_directory():
    create_dataset(toys.Counter())
    for message, env, data in [
        ("but the environment has", "CartPole-v1", {}),
        ("positions of a game", "tictactoe", {}),
        ("Name the environment to take", None, {"env_steps": 100}),
        ("needs data.env_steps to play in", None, {"teacher": "minari_datasets:balance_cartpole"}),
        ("final_updates is the whole budget", None, {"final_updates": 0}),
        ("minari download absent-v0", None, {"dataset": "absent-v0"}),
    ]:
        with pytest.raises(lzapp.LzappError, match=message):
            lzapp.fit(env, data={"dataset": "logs-v0"} | data)
    for message, metadata in [
        ("episode 4: It cannot be read", {"total_episodes": 5}),
        ("does not hold the 11 steps", {"total_episodes": 4, "total_steps": 11}),
    ]:
        edit_metadata(**metadata)
        with pytest.raises(lzapp.LzappError, match=message):
            lzapp.fit(data={"dataset": "logs-v0"})
    assert not list(Path().glob("runs/*"))


def test_oversized_dataset_is_refused_before_it_is_read():
    create_dataset(toys.Counter())
    edit_metadata(total_steps=10**13)
    Path("datasets/logs-v0/data/main_data.hdf5").write_bytes(b"")
    with pytest.raises(lzapp.LzappError, match="10,000,000,000,000 steps need"):
        load_transitions()


def test_the_environment_in_the_metadata_is_never_imported(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("planted.py").write_text("open('imported', 'w')")
    create_dataset(toys.Counter())
    edit_metadata(env_spec=gym.envs.registration.EnvSpec("P-v0", "planted:Env").to_json())
    assert len(load_transitions().step) == 16
    edit_metadata(action_space=None)
    with pytest.raises(lzapp.LzappError, match="must list observation_space and action_space"):
        load_transitions()
    assert not Path("imported").exists()


@pytest.mark.parametrize("continuous", [False, True])
def test_offline_agent_improves_within_the_support_of_the_dataset(continuous):
    """The logged actions are all below 2.5, and within them the reward rises with the action."""
    env = CliffCost(continuous)
    rng = np.random.default_rng(0)
    sample_action = (lambda _: rng.uniform(0, 2, 1)) if continuous else (lambda _: rng.integers(3))
    create_dataset(env, collect_episodes(env, 200, sample_action))
    data = OFFLINE_SETTINGS | {
        "final_updates": 300,
        "batch_size": 64,
        "dataset_lanes": 32,
        "val_episodes": 20,
    }
    small = {"network": {"width": 16, "hidden": 32}, "optimizer": {"lr": 0.01}}
    options = {"dataset": "logs-v0", "env_kwargs": {"continuous": continuous}}
    module = train_module(CliffCost, small, **options, **data)
    assert min(module.scores["return"]) > -7.5  # the logs average -8
    assert continuous or module.agent().plan([[0.0]]).policy[0, 3:].sum() < 1e-9


def test_logs_stay_in_every_batch_while_play_overwrites_its_replay():
    create_dataset(
        toys.Counter(),
        [x | {"rewards": -x["rewards"]} for x in collect_episodes(toys.Counter(), 3)],
    )
    data = SHORT_RUN_SETTINGS | {"env_steps": 320, "capacity": 80, "updates_per_step": 0.05}
    module = train_module(
        toys.Counter, dataset="logs-v0", dataset_lanes=4, dataset_share=0.25, **data
    )
    assert module.loop.get_next_batches()[0].reward[:, 0].sign().tolist() == [1] * 6 + [-1] * 2


def test_sample_indices_are_remapped_in_concatenated_sequences():
    model = {"network": {"memory": True}, "targets": {"sequence": 8, "sequence_samples": 2}}
    data = {
        "dataset": create_dataset(gym.make("CartPole-v1")),
        "dataset_lanes": 4,
        "dataset_share": 0.25,
    }
    (batch,) = train_module(
        "CartPole-v1", model, **data, **SHORT_RUN_SETTINGS
    ).loop.get_next_batches()
    assert_identical(
        batch.sequences.frames[0].flatten(0, 1)[batch.sequences.sample_indices, 0],
        batch.frames[0][:, 0],
    )


def test_an_agent_with_memory_learns_from_logs_alone():
    model = {"network": {"memory": True}, "targets": {"sequence": 8, "reanalyse": 512}}
    assert (
        train_module(
            None, model, dataset=create_dataset(toys.Counter()), **OFFLINE_SETTINGS
        ).loop.update_count
        == 2
    )


@pytest.mark.parametrize(
    "options",
    [OFFLINE_OPTIONS, f"{TINY_RUN_OPTIONS} {DATASET_OPTIONS} --model.network.memory true"],
    ids=["alone", "with_play"],
)
def test_a_resumed_run_ends_bit_identical(options, cores):
    create_dataset(gym.make("CartPole-v1"))
    uninterrupted = run_command(f"fit --data.env CartPole-v1 {options}")
    cores(2)
    resumed = run_command(f"fit --data.env CartPole-v1 {options} --trainer.max_steps 7")
    run_command(f"fit --ckpt_path {resumed}/last.ckpt --trainer.accelerator cpu")
    assert_identical(load_training_state(resumed), load_training_state(uninterrupted))


def test_offline_run_without_an_environment(capsys):
    create_dataset(gym.make("CartPole-v1"))
    directory = run_command(f"fit {OFFLINE_OPTIONS}")
    assert "cannot validate" in capsys.readouterr().out and directory.name.startswith("logs-v0")
    assert not read_metric_column(directory, "val/return") and set(
        read_metric_column(directory, "env_steps")
    ) == {0}
    run_command(f"fit --ckpt_path {directory}/last.ckpt --data.final_updates 15")
    assert load_checkpoint(directory, "best.ckpt")["global_step"] == 15
    run_command("compare runs --metric loss/value")
    assert "unfinished" not in capsys.readouterr().out
    with pytest.raises(lzapp.LzappError, match="Give the checkpoint as init_from"):
        lzapp.fit("CartPole-v1", ckpt_path=directory / "last.ckpt", data={"env_steps": 100})

    shutil.rmtree("datasets")
    scored = run_command(f"validate --ckpt_path {directory}/best.ckpt --data.env CartPole-v1")
    assert read_metric_column(scored, "val/return")[0] > 5
    online = run_command(
        f"fit --init_from {directory}/best.ckpt --data.env CartPole-v1 {TINY_RUN_OPTIONS}"
    )
    assert not any("behaviour" in name for name in load_checkpoint(online)["state_dict"])


@pytest.mark.parametrize("has_reward", [False, True])
def test_offline_diagnosis_uses_the_dataset_and_suggests_no_teacher(has_reward, capsys):
    episodes = collect_episodes(env := gym.make("MountainCar-v0"), 2)
    episodes[0]["rewards"][-1] += has_reward
    create_dataset(env, episodes)
    run_command(f"fit --data.env MountainCar-v0 {OFFLINE_OPTIONS} --data.final_updates 2")
    diagnosis = capsys.readouterr().out.partition("\ndiagnosis")[2]
    assert ("more varied actions" if has_reward else "No reward was seen") in diagnosis
    assert "teacher" not in diagnosis


def test_two_ranks_stay_identical_and_resume_on_one():
    create_dataset(gym.make("Pendulum-v1"))
    ddp_options = (
        "--trainer.devices 2 --trainer.strategy ddp --trainer.callbacks+ run_helpers.SaveRankState"
    )
    wait_for_process(
        fork_process(
            f"fit --data.env Pendulum-v1 {OFFLINE_OPTIONS} {ddp_options} --trainer.max_steps 6"
        )
    )
    assert_identical(*(torch.load(f"rank{rank}.pt") for rank in (0, 1)))
    directory = find_latest_run()
    shards = [torch.load(path).values() for path in directory.glob("replay-*")]
    starts = [
        x["offline_replay"]["layout"][1] for shard in shards for x in shard if "offline_replay" in x
    ]
    assert len({*starts[0], *starts[1]}) == 8
    run_command(f"fit --ckpt_path {directory}/last.ckpt --trainer.accelerator cpu")
    assert load_checkpoint(directory)["global_step"] == 12


def test_a_plain_trainer_needs_no_environment_either():
    data = lzapp.SelfPlayDataModule(dataset=create_dataset(toys.Counter()), **OFFLINE_SETTINGS)
    create_trainer().fit(module := lzapp.MuZero(), datamodule=data)
    assert module.agent().act([0]) in (0, 1) and not module.scores
