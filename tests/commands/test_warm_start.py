"""Runs that start from a teacher or from a checkpoint's weights."""

from pathlib import Path

import gymnasium as gym
import minari_datasets
import numpy as np
import pytest
import torch
import toys
import yaml
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    assert_identical,
    create_trainer,
    load_checkpoint,
    load_replay,
    read_metric_column,
    run_command,
    run_tiny_fit,
    train_module,
)

import lzapp
from lzapp.datamodules.exploration.policy_scheduler import NOVELTY_POLICY, SEARCH_POLICY

TEACHER = "minari_datasets:balance_cartpole"
ZERO_LR_OPTION = "--model.optimizer.lr 0"


def get_warmup_steps(module):
    """Return the observations and actions among each environment's first eight steps."""
    storage = module.loop.replay.storage
    transitions = storage.transitions
    indices = (storage.env_offsets[:, None] + torch.arange(8)).flatten()
    indices = indices[transitions.step_type[indices] == 0]
    return transitions.frames[0][indices].numpy(), transitions.action[indices].tolist()


def test_function_teacher_acts_during_warmup():
    inputs, actions = get_warmup_steps(
        train_module("CartPole-v1", teacher=TEACHER, **SHORT_RUN_SETTINGS)
    )
    assert actions == list(map(minari_datasets.balance_cartpole, inputs)) and len(actions) == 32


@pytest.mark.parametrize("env", [toys.Counter, toys.TargetAction])
def test_policy_imitates_the_teacher_only_early(env):
    teacher_action = 1 if env is toys.Counter else np.float32([1, 2])

    def get_imitation_fraction(updates):
        trainer = create_trainer(max_steps=updates)
        data = SHORT_RUN_SETTINGS | {
            "env_steps": 400,
            "warmup_steps": 100,
            "lag": 0,
            "updates_per_step": 0.25,
        }
        module = train_module(env, trainer=trainer, teacher=lambda _: teacher_action, **data)
        (batch,) = module.loop.get_next_batches()
        action = module.spaces.actions.encode([teacher_action])[0]
        if batch.best_candidate is None:
            return (batch.policy[:, 0, action] == 1).float().mean()
        return (batch.best_candidate[:, 0] == action).all(1).float().mean()

    assert get_imitation_fraction(1) > 0.7 and get_imitation_fraction(40) == 0


def test_search_policy_acts_after_a_teacher_without_rewards():
    data = SHORT_RUN_SETTINGS | {"env_steps": 160, "max_episode_steps": 5, "random_share": 0.1}
    module = train_module("MountainCar-v0", teacher=lambda _: 2, **data)
    rollout_counts = module.loop.collector.explorer.explorer.scheduler.rollout_counts
    assert rollout_counts[SEARCH_POLICY] > rollout_counts[NOVELTY_POLICY]


def test_checkpoint_teacher_acts_during_warmup():
    path = run_command(f"fit --config cartpole {TINY_RUN_OPTIONS}") / "best.ckpt"
    for teacher in (path, agent := lzapp.load(path)):
        inputs, actions = get_warmup_steps(
            train_module("CartPole-v1", teacher=teacher, **SHORT_RUN_SETTINGS)
        )
        assert actions == agent.plan(inputs).action.tolist()
    with pytest.raises(lzapp.LzappError, match=r"data\.teacher: The agent was trained on"):
        train_module(toys.Counter, teacher=str(path), **SHORT_RUN_SETTINGS)


def test_recurrent_teacher_keeps_its_state_within_episodes():
    agent = train_module(toys.Counter, {"network": {"memory": True}}, **SHORT_RUN_SETTINGS).agent()
    select_actions = agent.select_actions
    states = []

    def record_state(agent_input):
        states.append(agent_input.recurrent_state)
        return select_actions(agent_input)

    agent.select_actions = record_state
    train_module(toys.Counter, teacher=agent, **SHORT_RUN_SETTINGS)
    has_memory = [bool(state and state.memory.any()) for state in states[:5]]
    assert has_memory == [False, True, True, False, True]


@pytest.mark.parametrize("name", ["shifted", "tuple", "scalar", "mixed", "text"])
def test_teacher_uses_the_environments_spaces(name):
    observations, actions = toys.SPACES[name]
    actions.seed(0)
    inputs = []
    teacher_action = actions.sample()

    def teacher(observation):
        inputs.append(observation)
        return teacher_action

    module = train_module(
        toys.RandomObservations, teacher=teacher, env_kwargs={"kind": name}, **SHORT_RUN_SETTINGS
    )
    assert inputs and all(
        observations.contains(np.float32(x) if name == "scalar" else x) for x in inputs
    )
    stored_action = module.spaces.actions.decode(module.loop.replay.storage.transitions.action[:1])[
        0
    ]
    np.testing.assert_allclose(stored_action, teacher_action, atol=1e-6)


@pytest.mark.parametrize("env", [minari_datasets.MaskedActionEnv, "tictactoe"])
def test_teacher_can_take_the_action_mask(env):
    def select_first_legal(observation, action_mask):
        return action_mask.argmax()

    steps = train_module(
        env, teacher=select_first_legal, **SHORT_RUN_SETTINGS
    ).loop.replay.storage.transitions
    assert steps.action[0] == steps.legal[0].byte().argmax()


def choose_from_entry_masks(observation, action_mask):
    """Like MaskablePPO.predict, it needs the flags of each entry in turn."""
    return [flags.argmax() for flags in np.split(action_mask.reshape(7), [3])]


@pytest.mark.parametrize(
    "teacher",
    [
        choose_from_entry_masks,
        lambda _, action_masks=None: [action_masks[:3].argmax(), action_masks[3:].argmax()],
        lambda _, action_mask: np.unravel_index(action_mask.reshape(12).argmax(), (3, 4)),
    ],
)
def test_teacher_gets_the_mask_layout_that_it_requires(teacher):
    info = {"action_mask": np.array([0, 1, 1, 0, 0, 1, 1], bool)}
    env = minari_datasets.make_env_class(gym.spaces.MultiDiscrete([3, 4]), info=info)
    assert set(get_warmup_steps(train_module(env, teacher=teacher, **SHORT_RUN_SETTINGS))[1]) == {
        1 * 4 + 2
    }


def test_teacher_actions_are_clipped_inside_a_dict():
    space = gym.spaces.Dict(steering=gym.spaces.Box(-1, 1), throttle=gym.spaces.Box(0, 4))
    teacher_action = {"steering": torch.tensor([-7.0]), "throttle": 5}
    _, actions = get_warmup_steps(
        train_module(
            minari_datasets.make_env_class(space),
            teacher=lambda _: teacher_action,
            **SHORT_RUN_SETTINGS,
        )
    )
    assert {*map(tuple, actions)} == {(-1, 1)}


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (lambda observation: observation, "which the action mask forbids"),
        (lambda _: 7, "returned 7, which is none of 3 discrete actions"),
        (lambda _: None, "returned None"),
        (lambda _: 1 / 0, "failed: ZeroDivisionError"),
        ("minari_datasets:absent", "cannot be imported"),
        ("minari_datasets:CliffCost", "must be a function"),
        ("absent.ckpt", "There is no checkpoint"),
    ],
)
def test_teacher_error_raises_lzapp_error(teacher, message):
    with pytest.raises(lzapp.LzappError, match=f"data.teacher.*{message}"):
        train_module(minari_datasets.MaskedActionEnv, teacher=teacher, **SHORT_RUN_SETTINGS)


def test_a_checkpoint_never_imports_its_teacher(capsys):
    uninterrupted = run_command(
        f"fit --config cartpole {TINY_RUN_OPTIONS} --data.teacher {TEACHER}"
    )
    assert "--parts" not in capsys.readouterr().out
    directory = run_command(
        f"fit --config cartpole {TINY_RUN_OPTIONS} --data.teacher {TEACHER} --trainer.max_steps 7"
    )
    assert f"--parts {TEACHER}" in capsys.readouterr().out
    with pytest.raises(lzapp.LzappError, match=f"name it again: add --parts {TEACHER}"):
        lzapp.fit(ckpt_path=directory / "last.ckpt")
    run_command(
        f"fit --ckpt_path {directory}/last.ckpt --parts {TEACHER} --trainer.accelerator cpu"
    )
    assert_identical(
        load_checkpoint(directory)["state_dict"], load_checkpoint(uninterrupted)["state_dict"]
    )
    run_command(f"validate --ckpt_path {directory}/best.ckpt")
    lzapp.EfficientZero.load_from_checkpoint(directory / "best.ckpt")


def test_run_with_an_agent_teacher_resumes_without_it():
    data = {"teacher": train_module("CartPole-v1", **SHORT_RUN_SETTINGS).agent()}
    directory = run_tiny_fit(lzapp.fit, "CartPole-v1", data=data, trainer={"max_steps": 1}).folder
    lzapp.fit(ckpt_path=directory / "last.ckpt", trainer={"max_steps": 2, "accelerator": "cpu"})
    assert load_checkpoint(directory)["global_step"] == 2


def load_weights(path):
    return dict(lzapp.load(path).network.named_parameters())


def test_init_from_loads_only_the_weights(capsys):
    model = "--model MuZero --model.network.width 24 --data.frame_stack 2"
    parent = run_command(
        f"fit --data.env CartPole-v1 {TINY_RUN_OPTIONS} {model} --name old --data.teacher {TEACHER}"
    )
    before = {path: path.read_bytes() for path in parent.iterdir()}
    child = run_command(
        f"fit --init_from {parent}/last.ckpt {TINY_RUN_OPTIONS} {ZERO_LR_OPTION} "
        "--trainer.max_steps 7"
    )
    assert_identical(load_weights(child / "best.ckpt"), load_weights(parent / "last.ckpt"))
    assert load_checkpoint(child)["global_step"] == 7 and read_metric_column(child, "step")[0] < 7
    assert before == {path: path.read_bytes() for path in parent.iterdir()}

    (parent / "last.ckpt").unlink()
    run_command(f"fit --ckpt_path {child}/last.ckpt --trainer.accelerator cpu")
    config = yaml.safe_load((child / "config.yaml").read_text())
    assert (
        load_checkpoint(child)["global_step"] == 20 and config["init_from"] == f"{parent}/last.ckpt"
    )
    assert (config["name"], config["data"]["teacher"]) == (None, None)

    run_command(f"fit --data.env CartPole-v1 {TINY_RUN_OPTIONS} {model} {ZERO_LR_OPTION}")
    capsys.readouterr()
    run_command("compare runs --csv")
    assert "init_from" in capsys.readouterr().out.splitlines()[0]


@pytest.mark.parametrize("env", [minari_datasets.MaskedActionEnv, toys.TargetAction])
def test_init_from_warmup_explores_within_the_mask(env):
    parent = run_tiny_fit(lzapp.fit, env, trainer={"max_steps": 1}).folder
    child = run_tiny_fit(lzapp.fit, env, init_from=parent / "best.ckpt", trainer={"max_steps": 1})
    actions = load_replay(child.folder)[0]["arrays"]["action"]
    assert len(actions.unique()) >= 3  # and the environments assert that each is allowed


@pytest.mark.parametrize(("scale", "offset"), [(2, 0), (1e-3, 0), (1e3, 0), (1, 1e3)])
def test_init_from_rescales_values_to_a_different_reward_scale(scale, offset):
    def train_one_update(scale, offset, **options):
        def make_env():
            env = toys.Counter(3, "truncated")
            return gym.wrappers.TransformReward(env, lambda reward: reward * scale + offset)

        result = run_tiny_fit(lzapp.fit, make_env, trainer={"max_steps": 1}, **options)
        return result.folder, result.agent.network.value_support

    parent, old = train_one_update(1, 0)
    child, new = train_one_update(scale, offset, init_from=parent / "last.ckpt")
    expected = old if scale == 2 else train_one_update(scale, offset)[1]
    assert new.bin_scale.item() == pytest.approx(expected.bin_scale.item(), rel=0.5)
    assert new.baseline == (offset and offset + 1)  # the lowest reward, as all were positive
    stored = load_replay(child)[0]["arrays"]["0.value"]
    assert (stored - new.baseline_return).abs().max() < 100 * new.bin_scale


@pytest.mark.parametrize("name", ["team", "AlphaZero", "continuous"])
def test_init_from_accepts_format_1_checkpoints(name):
    path = Path(__file__).parent / "format_1" / name / "last.ckpt"
    child = run_tiny_fit(lzapp.fit, init_from=path, trainer={"max_steps": 1})
    assert child.agent.spaces == lzapp.load(path).spaces


def test_init_from_rejects_incompatible_settings():
    env = "--data.env toys:Counter --data.env_kwargs.length 5"
    path = run_command(f"fit {env} {TINY_RUN_OPTIONS} --model.network.blocks 1") / "last.ckpt"
    for message, options in [
        ("name it again: add --data.env toys:Counter", {}),
        ("The agent was trained on", {"env": "CartPole-v1"}),
        ("do not fit these settings", {"env": toys.Counter, "model": {"network": {"width": 8}}}),
        ("do not fit these settings", {"env": toys.Counter, "model": {"network": {"blocks": 0}}}),
        ("give only one", {"env": toys.Counter, "ckpt_path": path}),
    ]:
        with pytest.raises(lzapp.LzappError, match=message):
            lzapp.fit(init_from=path, **options)
    assert len(list(Path("runs").iterdir())) == 1
    other = run_tiny_fit(lzapp.fit, lambda: gym.Wrapper(toys.Counter()), init_from=path)
    assert other.agent.data_config["env_kwargs"] == {}
