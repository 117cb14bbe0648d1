"""Stochastic MuZero: learned chance codes, and search over them."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
import toys
from networks import create_learner, randomize_weights, sample_observations
from run_helpers import SHORT_RUN_SETTINGS, TINY_RUN_OPTIONS, run_command, train_module
from torch.testing import assert_close

import lzapp
from lzapp.datamodules.policy import AgentInput
from lzapp.explanation import explain_search
from lzapp.kernels.execution.llvm_backend import LlvmBackend

STOCHASTIC = {"algorithm": "StochasticMuZero"}
FACE_PROBABILITIES = np.array([[0.35, 0.25, 0.2, 0.1, 0.05, 0.05], [0, 0, 0, 0, 0.3, 0.7]])


class LoadedDice(gym.Env):
    """Throw one of two loaded dice. Calling the face that shows then pays 1."""

    observation_space, action_space = gym.spaces.Discrete(7), gym.spaces.Discrete(6)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.face = 6
        return self.face, {}

    def step(self, action):
        if self.face < 6:
            return self.face, float(action == self.face), True, False, {}
        self.face = int(self.np_random.choice(6, p=FACE_PROBABILITIES[action % 2]))
        return self.face, 0.0, False, False, {}


def test_codes_learn_dice_probabilities_and_search_conditions_on_the_outcome():
    network = {"width": 32, "hidden": 32, "bins": 21}
    model = STOCHASTIC | {"network": network, "targets": {"unroll": 2, "reanalyse": 8}}
    data = {"env_steps": 24000, "warmup_steps": 12000, "envs": 64, "updates_per_step": 0.55}
    agent = train_module(LoadedDice, model, **data, val_episodes=0).agent()

    # Average the three actions of each die: one has too few samples for this tolerance.
    found = torch.stack([predict_face_probabilities(agent, action) for action in range(6)])
    assert_close(
        found.view(3, 2, 6).mean(0), torch.tensor(FACE_PROBABILITIES).float(), atol=0.04, rtol=0
    )

    root, *_ = explain_search(agent, agent.prepare_input(6, batched=False))
    # ignoring the face returns at most 0.7
    assert root.children[0].q == pytest.approx(0.99, abs=0.1)
    assert all(
        code.is_chance_outcome and code.move.startswith("code")
        for code in root.children[0].children
    )
    assert [agent.act(face) for face in range(6)] == [*range(6)]


def predict_face_probabilities(agent, action):
    network, faces = agent.network, torch.arange(7)[:, None]
    *face_latents, start = agent.run_initial_inference(AgentInput((faces,)))[0]
    recurrent, action = agent.search_step.recurrent, torch.tensor([action])
    afterstate = recurrent.apply_dynamics(
        recurrent.create_initial_state(start[None]), network.prepare_actions(action)
    )[1]
    probabilities = network.chance_model.prior_head(afterstate.latent).softmax(1)[0]
    predicted = network.chance_model(
        afterstate.latent.repeat(len(probabilities), 1), network.chance_model.codes
    )
    nearest_faces = torch.cosine_similarity(
        predicted[:, None], torch.stack(face_latents), 2
    ).argmax(1)
    return nearest_faces.bincount(probabilities, 6)


VARIANTS = {
    "few actions": {},
    "few codes": {"actions": gym.spaces.Discrete(9), "network": {"codes": 4}},
    "continuous": {"actions": gym.spaces.Box(-1, 1, (2,))},
    "prefix": {"network": {"prefix_horizon": 2}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_tree_matches_the_models_afterstates_priors_and_outcomes(variant):
    search = {"search": {"simulations": 48, "trust": 1.0}}
    agent = randomize_weights(
        create_learner(**STOCHASTIC | search | VARIANTS[variant])
    ).create_agent()
    agent_input, recurrent = (
        AgentInput(sample_observations(agent.spaces, 1)),
        agent.search_step.recurrent,
    )
    plan, found = agent.get_tree_search().run_search(agent_input, False, None, None, keep_tree=True)
    tree, chance_model, depths = found.tree, agent.network.chance_model, [0]
    assert type(agent.run_search_step.backend) is LlvmBackend and float(
        plan.policy.sum()
    ) == pytest.approx(1)

    def get_state(node):
        return agent.search_step.unpack_state([part[:, node] for part in tree.state])[0]

    for node in range(1, 49):
        parent, index = int(tree.parent[0, node]), tree.action[:, node].long()
        before = get_state(parent)
        depths.append(depths[parent] + 1)
        if depths[parent] % 2:
            expected = chance_model(before.latent, index), 0.0, 1.0
            probabilities = chance_model.prior_head(before.latent).softmax(1)
            assert_close(tree.prior[:, node], probabilities[0, index], atol=1e-4, rtol=1e-3)
            assert_close(get_state(node).prefix, before.prefix)
        else:
            action = before.candidates.actions[0, index] if before.candidates else index
            reward, after = recurrent.apply_dynamics(before, agent.network.prepare_actions(action))
            expected = after.latent, float(reward), agent.settings.discount
        edge = get_state(node).latent, float(tree.reward[0, node]), float(tree.discount[0, node])
        assert_close(edge, expected, atol=1e-3, rtol=1e-3)
    assert max(depths) >= 3


@pytest.mark.parametrize(
    ("env", "network"),
    [
        (toys.TargetAction, {}),
        (toys.Counter, {"memory": True}),
        (toys.BrightHalf, {"spatial": True, "codes": 3}),
        ("tictactoe", {}),
    ],
)
def test_training_supports_every_kind_of_env(env, network):
    module = train_module(env, STOCHASTIC | {"network": network}, **SHORT_RUN_SETTINGS)
    assert module.learners["agent"].network.chance_model.prior_head[-1].weight.any()


def test_runs_resume_validate_explain_and_export(capsys):
    run_directory = run_command(
        f"fit --data.env 2048 --model StochasticMuZero {TINY_RUN_OPTIONS} --trainer.max_steps 10"
    )
    checkpoint = run_directory / "last.ckpt"
    run_command(f"fit --ckpt_path {checkpoint} --trainer.max_steps 20")
    run_command(f"explain {checkpoint} --simulations 32")
    run_command(f"export {checkpoint} --episodes 0")
    printed = capsys.readouterr().out
    assert "code " in printed and "recurrent.onnx" in printed
    metadata = onnx.load(next(Path().rglob("recurrent.onnx"))).metadata_props
    assert json.loads({entry.key: entry.value for entry in metadata}["search"])["trust"] == 0
    with pytest.raises(lzapp.LzappError, match="mpc_horizon of 1"):
        lzapp.load(checkpoint, mpc_horizon=2)


def test_mpc_horizon_above_1_is_refused_before_training():
    with pytest.raises(SystemExit, match="mpc_horizon of 1"):
        run_command(
            "fit --config cartpole --model StochasticMuZero "
            f"--model.search.mpc_horizon 2 {TINY_RUN_OPTIONS}"
        )
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"network": {"codes": 0}}, "codes of at least 2"),
        ({"loss": {"consistency": 0.0}}, "consistency above 0"),
        ({"network": {"projection_width": 16}}, "projection_width to 0"),
    ],
)
def test_settings_that_codes_cannot_work_with_are_refused(settings, cause):
    with pytest.raises(lzapp.LzappError, match=cause):
        create_learner(**STOCHASTIC | settings)
