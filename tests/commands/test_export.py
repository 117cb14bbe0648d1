import dataclasses
import importlib.metadata
import json
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Tuple
from networks import VECTOR_SPACE, create_learner, randomize_weights, sample_observations
from run_helpers import TINY_RUN_OPTIONS, run_command

import lzapp
from lzapp.commands.export import export_agent
from lzapp.commands.export_models import AgentExporter
from lzapp.commands.export_scores import ExportedAgent
from lzapp.configs.model_settings import ModelSettings
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.lightning_modules.learner import Learner
from lzapp.lightning_modules.networks.export_policy import assemble_action
from lzapp.lightning_modules.networks.gaussian import SquashedGaussian
from lzapp.lightning_modules.networks.inference import PolicyValueInference

CHECKOUT, ROW_COUNT = Path(__file__).parents[2], 40
TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))
ACTIONS = [
    Discrete(4, start=-2),
    MultiDiscrete([[2, 3], [2, 2]], np.uint16, start=[[1, 0], [5, 7]]),
    MultiBinary(3),
    Box(np.array([[-3.0, 0.1]]), np.array([[1e3, 0.7]]), dtype=np.float64),
    Dict(turn=Box(-2, 2, (1,)), push=Tuple([Box(0, 1, (2,), np.float16)])),
    Tuple([Discrete(2, start=3), OneOf([Discrete(3), MultiBinary(2)])]),
]


def export_learner(learner, masked=False, all_files=False):
    """Write agent.onnx, and the other files only with `all_files`, since each takes seconds."""
    agent = randomize_weights(learner).create_agent()
    if all_files:
        export_agent(agent, Path("onnx"), masked)
    else:
        Path("onnx").mkdir()
        (result,) = AgentExporter(agent, Path()).convert_models(masked, ["agent.onnx"])
        onnx.save(result.model, "onnx/agent.onnx")
    return agent, onnxruntime.InferenceSession("onnx/agent.onnx")


def get_greedy_action(agent, observation, legal=None):
    policy = PolicyValueInference(agent.network)(*observation)[0]
    if agent.spaces.actions.continuous:
        return SquashedGaussian.from_outputs(policy).mode()
    return (policy if legal is None else policy.masked_fill(~legal, -torch.inf)).argmax(1)


def sample_mask(width):
    return torch.rand(ROW_COUNT, width) > 0.4


@pytest.mark.parametrize("space", ACTIONS, ids=lambda space: type(space).__name__)
def test_exported_actions_belong_to_the_action_space(space):
    all_files = isinstance(space, Discrete | Box)  # the other two see only these kinds of action
    agent, session = export_learner(create_learner(actions=space), True, all_files)
    actions, observation = agent.spaces.actions, sample_observations(agent.spaces, ROW_COUNT)
    legal = None if actions.continuous else sample_mask(actions.count)
    feed = {"observation": observation[0][:, 0].numpy()}
    feed |= {} if legal is None else {"action_mask": legal.numpy()}
    outputs = dict(
        zip([x.name for x in session.get_outputs()], session.run(None, feed), strict=True)
    )
    for row, expected in enumerate(actions.decode(get_greedy_action(agent, observation, legal))):
        action = assemble_action(actions, outputs, row)
        assert action in space
        flat = (gym.spaces.flatten(space, x) for x in (action, expected))
        np.testing.assert_allclose(*flat, rtol=1e-3, atol=1e-3)
    assert actions.container or outputs["action"].dtype == space.dtype
    exported_action = (
        ExportedAgent(Path("onnx/agent.onnx"), agent)
        .select_actions(AgentInput(observation, legal))
        .action
    )
    torch.testing.assert_close(
        exported_action, get_greedy_action(agent, observation, legal), atol=2e-3, rtol=0
    )


def test_mask_may_have_a_column_for_each_choice():
    agent, session = export_learner(create_learner(actions=MultiDiscrete([2, 3])), masked=True)
    actions, observation, mask = (
        agent.spaces.actions,
        sample_observations(agent.spaces, ROW_COUNT),
        sample_mask(5),
    )
    (action,) = session.run(
        None, {"observation": observation[0][:, 0].numpy(), "action_mask": mask.numpy()}
    )
    assert torch.equal(
        actions.encode(action),
        get_greedy_action(agent, observation, actions.encode_mask(mask, ROW_COUNT)),
    )


def test_mask_in_the_observation_is_read_from_the_newest_frame():
    space = Dict(a=Discrete(3, start=1), action_mask=MultiBinary(5), action=VECTOR_SPACE)
    spaces = dataclasses.replace(Spaces.from_gym_spaces(space, Discrete(5)), frame_stack=3)
    agent, session = export_learner(Learner(spaces, ModelSettings.resolve({}), None), masked=True)
    observation, names = (
        sample_observations(spaces, ROW_COUNT),
        [entry.name for entry in session.get_inputs()],
    )
    assert names == ["a", "action_in", "action_mask"]
    (action,) = session.run(
        None, {name: x.numpy() for name, x in zip(names, observation, strict=True)}
    )
    assert action.tolist() == get_greedy_action(agent, observation, observation[2][:, -1]).tolist()


def get_input_names():
    return [entry.name for entry in onnxruntime.InferenceSession("onnx/agent.onnx").get_inputs()]


@pytest.mark.parametrize("env", [TAXI, "tictactoe"])
def test_masked_run_exports_a_mask_input_and_is_scored(env, capsys):
    best_path = (
        run_command(f"fit --data.env {env} {TINY_RUN_OPTIONS} --trainer.max_steps 1") / "best.ckpt"
    )
    run_command(f"export {best_path} --episodes 3")
    search_return = np.mean(lzapp.evaluate(best_path, episodes=3)["return"])
    assert re.search(
        f"agent.onnx scores .* with search {search_return:.4g}", capsys.readouterr().out
    )
    assert get_input_names() == ["observation", "action_mask"]


def test_old_checkpoint_has_no_mask_input_if_its_environment_has_none():
    run_command(f"export {CHECKOUT}/tests/commands/format_1/MuZero/last.ckpt --episodes 0")
    assert get_input_names() == ["observation"]


def test_files_are_written_without_the_environment(capsys):
    directory = run_command(f"fit --data.env toys:Counter {TINY_RUN_OPTIONS} --trainer.max_steps 1")
    run_command(f"export {directory}/best.ckpt")
    assert re.search("Not scored: .*--data.env toys:Counter", capsys.readouterr().out)
    assert get_input_names() == ["observation"]


def create_minimal_python(*packages):
    venv.create("bare", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": "bare"}))
    for package in map(importlib.metadata.distribution, packages):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / name).symlink_to(package.locate_file(name))
    return ["bare/bin/python", "-I"]


def test_documented_example_needs_neither_torch_nor_lzapp(capsys):
    run_directory = run_command(
        f"fit --config cartpole {TINY_RUN_OPTIONS} --model.search.discount 0.9"
    )
    run_command(f"export {run_directory}/best.ckpt")
    for name in ("initial", "recurrent"):
        session = onnxruntime.InferenceSession(f"onnx/{name}.onnx")
        metadata = session.get_modelmeta().custom_metadata_map
        assert float(metadata["discount"]) == 0.9
        assert json.loads(metadata["search"])["simulations"] == 4
    manual = (CHECKOUT / "docs/agents.md").read_text(encoding="utf-8").partition("## Export")[2]
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    absence_check = (
        "import importlib.util as u; assert not u.find_spec('torch') and not u.find_spec('lzapp')"
    )
    dependencies = ("numpy", "typing_extensions", "cloudpickle", "farama_notifications")
    python = create_minimal_python("onnxruntime", "gymnasium", *dependencies)
    output = subprocess.check_output([*python, "-c", f"{absence_check}\n{example}"])

    agent, env, total = lzapp.load(run_directory / "best.ckpt"), gym.make("CartPole-v1"), 0
    (observation, _), is_done = env.reset(seed=0), False
    while not is_done:
        action = int(
            get_greedy_action(agent, agent.prepare_input(observation, batched=False).observation)
        )
        observation, reward, *done_flags, _ = env.step(action)
        total, is_done = total + reward, any(done_flags)
    assert float(output) == total
