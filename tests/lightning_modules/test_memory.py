"""The recurrent state is the same in training, acting, replay and export."""

import copy
import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from networks import (
    CONTINUOUS_ACTIONS,
    DISCRETE_ACTIONS,
    IMAGE_SPACE,
    VECTOR_SPACE,
    create_learner,
    randomize_weights,
    sample_observations,
)
from replays import add_segment, create_episode
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    assert_identical,
    load_training_state,
    run_command,
    train_module,
)
from torch.testing import assert_close

import lzapp
from lzapp.commands.export import export_agent
from lzapp.commands.export_scores import ExportedAgent
from lzapp.configs.model_settings import ModelSettings
from lzapp.datamodules.games.in_a_row import ConnectFour
from lzapp.datamodules.policy import AgentInput, RecurrentState
from lzapp.datamodules.pytree import tree_index
from lzapp.datamodules.replay.buffer import ReplayBuffer, ReplaySpec
from lzapp.datamodules.replay.reanalysis import Reanalysis
from lzapp.datamodules.replay.sequences import SequenceBatch
from lzapp.datamodules.replay.storage import RUNNING, RingStorage
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.hierarchy import ChooseSkill
from lzapp.kernels.execution.devices import CPU
from lzapp.kernels.execution.llvm_backend import LlvmBackend
from lzapp.kernels.execution.onnx_backend import create_session
from lzapp.kernels.execution.workers import Worker
from lzapp.lightning_modules.networks.gaussian import SquashedGaussian

MEMORY = {"memory": True, "memory_width": 12}


class Recall(gym.Env):
    """The first observation is a cue, and naming it after `delay` steps pays 1."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, delay=6):
        self.delay = delay

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        asked, self.time = self.time == self.delay, self.time + 1
        observation = np.float32([0, self.time == self.delay])
        return observation, float(asked and action == self.cue), asked, False, {}


def create_memory_agent(seed=0, *spaces):
    return randomize_weights(create_learner(*spaces, network=MEMORY), seed).create_agent()


def sample_sequences(steps, rows):
    return np.random.default_rng(0).uniform(-1, 1, (steps, rows, 4)).astype(np.float32)


@pytest.mark.parametrize(
    ("observation", "actions", "steps"),
    [
        (VECTOR_SPACE, DISCRETE_ACTIONS, 16),
        (VECTOR_SPACE, CONTINUOUS_ACTIONS, 11),
        (IMAGE_SPACE, DISCRETE_ACTIONS, 5),
    ],
)
def test_sequence_scan_matches_stepwise_inference(observation, actions, steps):
    agent, rows = create_memory_agent(0, observation, actions), 3
    frames = tuple(
        x.unflatten(0, (steps, rows)) for x in sample_observations(agent.spaces, steps * rows)
    )
    executed_actions = (
        torch.rand(steps, rows, 2)
        if actions is CONTINUOUS_ACTIONS
        else torch.randint(3, (steps, rows))
    )
    not_first_step = torch.rand(steps, rows) > 0.2
    memory = torch.cat([torch.randn(rows, 12), torch.ones(rows, 1)], 1) * not_first_step[0, :, None]
    sequences = SequenceBatch(frames, executed_actions, not_first_step, memory, torch.arange(rows))
    latents, before = [], []
    for step in range(steps):
        before.append(memory * not_first_step[step, :, None])
        agent_input = AgentInput(
            tree_index(frames, step),
            recurrent_state=RecurrentState(before[-1], executed_actions[step]),
        )
        latent, _, _, memory = agent.run_initial_inference(agent_input)
        latents.append(latent)
    unrolled = agent.network(tree_index(frames, 0), executed_actions[1:], sequences=sequences)
    tolerances = {"atol": 1e-3, "rtol": 1e-3}
    assert_close(
        torch.cat([unrolled.latent[:1], unrolled.target_latent]), torch.stack(latents), **tolerances
    )
    assert_close(
        agent.recompute_recurrent_states(sequences),
        RecurrentState(torch.cat(before), executed_actions.flatten(0, 1)),
        **tolerances,
    )
    assert isinstance(agent.run_initial.backend, LlvmBackend) == (observation is VECTOR_SPACE)


def test_batch_rows_and_sessions_are_independent_episodes():
    agent, steps = create_memory_agent(), sample_sequences(6, 3)
    sessions = [agent.session() for _ in range(3)]
    for step, observation in enumerate(steps):
        if step == 3:
            agent.reset([False, True, False])
            sessions[1].reset()
        batched = agent.plan(observation)
        separate = [
            session.plan(row[None]) for session, row in zip(sessions, observation, strict=True)
        ]
        assert_close(batched.memory, torch.cat([plan.memory for plan in separate]))
        fresh = agent.session().plan(observation).memory
        assert (fresh == batched.memory).all(1).tolist() == [step == 0, step in (0, 3), step == 0]
        batched.memory.zero_()  # the caller may modify the output
    with pytest.raises(lzapp.LzappError, match="change the batch size"):
        agent.act(steps[0, 0])


def test_only_a_step_that_is_taken_changes_the_memory():
    agent, (first, second) = create_memory_agent(), sample_sequences(2, 1)
    action = agent.act(first[0])
    expected = copy.deepcopy(agent).plan(second).memory
    agent.estimate_value(second[0], [0, 1])
    with pytest.raises(lzapp.LzappError):
        agent.act(second[0], [0, 0, 0])
    assert copy.deepcopy(agent).plan(second).memory.equal(expected)
    agent.took((action + 1) % 3)
    assert not agent.plan(second).memory.equal(expected)

    agent.reset()
    with pytest.raises(lzapp.LzappError, match="an observation first"):
        agent.took(action)
    agent.perceive(first)
    with pytest.raises(lzapp.LzappError, match="call took"):
        agent.plan(second)
    with pytest.raises(lzapp.LzappError, match="2 actions for 1 rows"):
        agent.took([0, 1])
    agent.took(action)
    assert agent.plan(second).memory.equal(expected)


def test_members_follow_the_actions_of_their_team():
    first, second, plain = (
        create_memory_agent(1),
        create_memory_agent(2),
        create_learner().create_agent(),
    )
    inner = lzapp.Composite({"plain": plain, "second": second})
    team = lzapp.Composite({"first": first, "inner": inner})
    sessions = [first.session(), second.session()]
    for observation in sample_sequences(5, 2):
        plan = team.plan(observation)
        assert_close(
            plan.memory, torch.cat([member.plan(observation).memory for member in sessions], 1)
        )
        for member in sessions:
            member.took(plan.action)


def test_inactive_skill_updates_its_memory():
    spaces = Recall.observation_space, Recall.action_space
    agent, observation = create_memory_agent(0, *spaces), np.float32([[0, 0]])
    env = ChooseSkill(Recall(), [agent, lambda _: 1])
    agent.perceive(env.reset(seed=0)[0][None])
    agent.took(1)
    env.step(1)
    assert env.skills[0].policy.plan(observation).memory.equal(agent.plan(observation).memory)


class ActionSumEnv(Recall):
    """Episodes of two lengths, whose return is the sum of the actions."""

    action_space = CONTINUOUS_ACTIONS

    def reset(self, seed=None, options=None):
        self.delay = 3 + 6 * (seed % 2)
        return super().reset(seed=seed % 2)

    def step(self, action):
        observation, _, *rest = super().step(0)
        return observation, float(action.sum()), *rest


def test_evaluation_carries_memory_as_act_does():
    def run_episode(seed):
        env, total, done = ActionSumEnv(), 0, False
        observation, session = env.reset(seed)[0], agent.session()
        while not done:
            observation, reward, done, *_ = env.step(session.act(observation))
            total += reward
        return total

    agent = create_memory_agent(0, ActionSumEnv.observation_space, CONTINUOUS_ACTIONS)
    scores, expected = (
        lzapp.evaluate(agent, ActionSumEnv, 150),
        {4: run_episode(0), 10: run_episode(1)},
    )
    assert scores["return"] == pytest.approx([expected[x] for x in scores["length"]], abs=1e-4)


@pytest.mark.parametrize("actions", [DISCRETE_ACTIONS, CONTINUOUS_ACTIONS])
def test_exported_files_carry_the_memory(actions, tmp_path):
    agent = create_memory_agent(0, gym.spaces.Dict(memory=VECTOR_SPACE), actions)
    export_agent(agent, tmp_path, masked=True)
    exported = ExportedAgent(tmp_path / "agent.onnx", agent)
    initial, state = (
        create_session((tmp_path / "initial.onnx").read_bytes()),
        agent.create_initial_recurrent_state(3),
    )
    for observation in sample_sequences(4, 3):
        _, policy, _, memory = agent.run_initial_inference(
            AgentInput((torch.tensor(observation[:, None]),), recurrent_state=state)
        )
        feed = {
            "memory_in": observation,
            "memory": state[0].numpy(),
            "last_action": state[1].numpy(),
        }
        assert_close(torch.tensor(initial.run(["next_memory"], feed)[0]), memory)
        action = (
            SquashedGaussian.from_outputs(policy).mode()
            if actions is CONTINUOUS_ACTIONS
            else policy.argmax(1)
        )
        plan, state = exported.plan({"memory": observation}), RecurrentState(memory, action)
        assert_close((torch.tensor(plan.action), plan.memory[:, :13]), (action, memory))


def create_memory_buffer(length, *sizes):
    """Return a buffer in which each observation is its write index, and also its memory."""
    spaces = Spaces.from_gym_spaces(gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2))
    storage = RingStorage(spaces, tree_index(create_episode([0]).transitions, 0), 1, length, CPU)
    spec = ReplaySpec(2, 2, 1, 2, 1.0, 1.0, 0, memory_size=1, sequence=10, sequence_samples=4)
    replay = ReplayBuffer(storage, [spec])
    for size in sizes:
        segment = create_episode([0] * size, first_observation=int(storage.write_counts))
        plan = segment.policy_outputs[0]._replace(memory=segment.transitions.frames[0])
        add_segment(replay, segment._replace(policy_outputs=(plan,)))
    return replay.target_buffers[0]


def test_samples_are_in_contiguous_sequences_and_keep_their_probabilities():
    buffer = create_memory_buffer(30, 20, 4, 13)  # 40 rows; the first 10 are overwritten
    indices = buffer.priorities.leaves.nonzero()[:, 0]
    buffer.priorities.set_priorities(indices, 1 + 9.0 * (indices % 7 == 0))
    batch = buffer.sample_batch(39_999, 1.0, 0, torch.Generator().manual_seed(0))
    sequences, priorities = batch.sequences, buffer.priorities.leaves[:30]
    observation = sequences.frames[0][:, :, 0, 0]
    assert observation.min() == 11 and torch.equal(
        observation, (observation[0] + torch.arange(10)[:, None]).clamp(0, 39)
    )
    assert torch.equal(sequences.not_first_step, (observation != 21) & (observation != 26))
    assert torch.equal(sequences.memory[:, 0], (observation[0] - 1) * sequences.not_first_step[0])
    assert torch.equal(observation.flatten()[sequences.sample_indices], batch.frames[0][:, 0, 0])
    assert (
        sequences.sample_indices.max() < 8 * observation.shape[1]
    )  # the unroll's steps follow each sample
    assert_close(
        batch.indices.bincount(minlength=30) / 39_999,
        priorities / priorities.sum(),
        atol=6e-3,
        rtol=0.1,
    )


def test_reanalysis_replaces_stale_memories():
    module = train_module(Recall, {"network": MEMORY}, **SHORT_RUN_SETTINGS | {"env_steps": 120})
    replay, agent = module.loop.replay, randomize_weights(module.learners["agent"]).create_agent()
    (buffer,), steps = replay.target_buffers, replay.storage.transitions
    buffer.spec = dataclasses.replace(buffer.spec, reanalyse=512)
    reanalysis = Reanalysis(replay, 0, 1, CPU, 0, Worker("reanalysis", False))
    reanalysis.submit_searches(0, agent, 1000, 0, 120, True)
    reanalysis.write_due_results(0)
    for index in range(int(replay.storage.write_counts[0])):
        if steps.step_type[index] != RUNNING:
            agent.reset()
            continue
        plan = agent.plan(steps.frames[0][index][None])
        agent.took(steps.action[index].item())
        assert_close(
            (buffer.rows.memory[index], buffer.rows.value[index]),
            (plan.memory[0], plan.value[0]),
            atol=1e-3,
            rtol=0,
        )
    assert buffer.find_stalest_sequences(512, 1000) is None


def test_self_play_stores_the_memory_of_the_actions_that_were_taken():
    model = {"network": MEMORY, "targets": {"reanalyse": 0, "acting_every": 1000}}
    model["optimizer"] = {"averaged": 0.0}  # averaged final weights would reach the actor
    module = train_module(
        Recall, model, **SHORT_RUN_SETTINGS | {"env_steps": 120, "max_episode_steps": 5}
    )
    steps, agent = module.loop.replay.storage.transitions, module.learners["agent"].actor.session()
    for index in range(int(module.loop.replay.storage.write_counts[0])):
        if not steps.step[index]:
            agent.reset()
        memory = agent.plan(steps.frames[0][index][None]).memory[0]
        assert_close(module.loop.replay.target_buffers[0].rows.memory[index], memory)
        agent.took(steps.action[index].item())


RUNS = {
    "team": "--config cartpole --data.frame_stack 2 --data.capacity 100 "
    "--model.members '{a: {}, b: {network: {memory: false}}, c: {algorithm: MuZero}}'",
    "pixels": "--data.env toys:BrightHalf --model.loss.shift 1 --model.targets.sequence 8 "
    "--model.network.channels 4 --model.network.hidden 16",
}


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_ends_bit_identical(name, cores):
    options = "--model.targets.reanalyse 100 --model.network.memory true"
    command = f"fit {TINY_RUN_OPTIONS} {RUNS[name]} {options}"
    uninterrupted = run_command(command)
    cores(2 if name == "team" else 1)  # with pixels, two cores would change the learner's rounding
    resumed = run_command(f"{command} --trainer.max_steps 7")
    env_option = "--data.env toys:BrightHalf" if name == "pixels" else ""
    run_command(f"fit --ckpt_path {resumed}/last.ckpt --trainer.accelerator cpu {env_option}")
    assert_identical(load_training_state(resumed), load_training_state(uninterrupted))
    if name == "team":
        run_command(f"explain {uninterrupted}/last.ckpt --step 2 --member c")


def test_a_cue_is_learned():
    model = {"network": {"memory": True}, "targets": {"sequence": 16, "reanalyse": 32}}
    module = train_module(
        Recall, model, env_steps=2400, warmup_steps=800, batch_size=64, val_episodes=0
    )
    assert module._compiled_update.was_applied
    assert min(lzapp.evaluate(module.agent(), Recall, 20)["return"]) == 1


def test_the_rule_for_memory_applies_only_with_it():
    members = {"with": {"network": {"memory": True}}, "without": {}}
    team = ModelSettings.resolve({"members": members}, {"pixels"}).get_member_settings()
    assert team["with"].targets.sequence < team["without"].targets.sequence


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"game": ConnectFour(), "network": MEMORY}, "not board games"),
        ({"observations": IMAGE_SPACE, "network": MEMORY | {"spatial": True}}, "spatial false"),
        ({"network": MEMORY, "targets": {"sequence": 3}}, "longer than model.targets.unroll"),
    ],
)
def test_settings_incompatible_with_memory_are_refused(settings, cause):
    with pytest.raises(lzapp.LzappError, match=cause):
        create_learner(**settings)
