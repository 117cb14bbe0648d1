"""Custom components. The dynamics and the loss are those of docs/extending.md."""

import re
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
import toys
from networks import (
    CONTINUOUS_ACTIONS,
    IMAGE_SPACE,
    create_learner,
    randomize_weights,
    sample_observations,
)
from replays import create_episode, create_replay, gather_batch
from run_helpers import (
    TINY_RUN_OPTIONS,
    assert_identical,
    get_mean_score,
    load_checkpoint,
    load_training_state,
    read_metric_column,
    run_command,
    train_module,
)
from torch import nn
from torch.testing import assert_close

import lzapp
from lzapp.commands.export import export_agent
from lzapp.datamodules.games.in_a_row import TicTacToe
from lzapp.datamodules.policy import AgentInput
from lzapp.kernels.execution.cpu_runner import CpuRunner
from lzapp.kernels.execution.llvm_backend import LlvmBackend
from lzapp.kernels.execution.runner import Runner
from lzapp.lightning_modules.networks.dynamics import VectorDynamics

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
GRU, RECONSTRUCTION, HEADS = "gru.GruDynamics", "reconstruction.Reconstruction", "toys.Heads"
CUSTOM_COMPONENTS = {
    "network": {"dynamics": GRU, "prediction": HEADS},
    "loss": {"extra": {"drawing": RECONSTRUCTION}},
}
OPTIONS = (
    f"--model.network.dynamics {GRU} --model.network.dynamics_kwargs.hidden 24 "
    f"--model.network.prediction {HEADS} --model.loss.extra.drawing {RECONSTRUCTION} "
    "--model.loss.extra_weights.drawing 2 --model.loss.extra_kwargs.drawing '{hidden: 5}'"
)
COUNTER = (toys.Counter.observation_space, toys.Counter.action_space)


@pytest.fixture(autouse=True)
def write_documented_components(monkeypatch):
    for name, text in re.findall(r"# file: (\w+)\.py\n(.*?)```", PAGE, re.DOTALL):
        Path(f"{name}.py").write_text(text)
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.syspath_prepend(Path.cwd())


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def create_module_factory(function):
    return lambda: FunctionModule(function)


def test_custom_components_learn_a_task_that_needs_planning():
    model = CUSTOM_COMPONENTS | {"network": CUSTOM_COMPONENTS["network"] | {"prefix_horizon": 2}}
    model["targets"] = {"unroll": 2, "target_every": 20, "acting_every": 20, "reanalyse": 32}
    module = train_module(
        "toys:CombinationLock", model, env_steps=2400, warmup_steps=300, batch_size=32
    )
    assert get_mean_score(module) == 1
    assert module.trainer.callback_metrics["loss/drawing"] < 0.1
    assert type(module.learners["agent"].actor.run_search_step.backend) is LlvmBackend


def test_custom_components_train_resume_load_and_export():
    fit = f"fit --data.env CartPole-v1 {TINY_RUN_OPTIONS} {OPTIONS}"
    uninterrupted = run_command(f"{fit} --trainer.default_root_dir whole")
    resumed = run_command(f"{fit} --trainer.default_root_dir parted --trainer.max_steps 7")
    early, last = load_checkpoint(resumed)["state_dict"], resumed / "last.ckpt"
    with pytest.raises(SystemExit, match=f"--parts {GRU},{HEADS},{RECONSTRUCTION} "):
        run_command(f"fit --ckpt_path {last}")
    run_command(
        f"fit --ckpt_path {last} --parts {HEADS},{RECONSTRUCTION} --model.network.dynamics {GRU}"
    )
    assert_identical(load_training_state(resumed), load_training_state(uninterrupted))

    late = load_checkpoint(uninterrupted)["state_dict"]
    custom_keys = [
        key for key in late if re.search(r"network\.(dynamics|prediction|drawing)\.", key)
    ]
    assert len(custom_keys) == 16 and not any(
        torch.equal(early[key], late[key]) for key in custom_keys
    )
    assert late["members.agent.network.drawing.decoder.0.bias"].shape == (5,)
    assert late["members.agent.network.dynamics.read.0.bias"].shape == (24,)
    assert read_metric_column(uninterrupted, "loss/drawing")

    Path("reconstruction.py").unlink()  # an agent does not need it
    del sys.modules["reconstruction"]
    Path("gru.py").rename("moved.py")
    with pytest.raises(lzapp.LzappError, match=re.escape(f"parts=['{GRU}']")):
        lzapp.load(last, parts=toys.Heads)
    agent = lzapp.load(last, parts=[toys.Heads, "moved.GruDynamics"])
    assert type(agent.network.dynamics).__module__ == "moved"
    for command in ("explain", "export"):
        run_command(f"{command} {last} --parts moved:GruDynamics,{HEADS}")
    observation, actions = torch.randn(7, 4), torch.randint(2, (7, 1))
    _, initial, recurrent = map(onnxruntime.InferenceSession, sorted(Path("onnx").glob("*.onnx")))
    _, _, *state = initial.run(None, {"observation": observation.numpy()})
    names = [entry.name for entry in recurrent.get_inputs()]
    outputs = recurrent.run(None, dict(zip(names, [actions[:, 0].numpy(), *state], strict=True)))
    rewards, values = agent.rollout_model(AgentInput((observation[:, None],)), actions)
    expected = [values[:, 1].numpy(), rewards[:, 0].numpy()]
    assert_close(outputs[1:3], expected, atol=1e-4, rtol=1e-3)


def test_team_members_have_separate_components():
    members = f"{{a: {{network: {{dynamics: {GRU}}}}}, b: {{network: {{prediction: {HEADS}}}}}}}"
    last = (
        run_command(f"fit --data.env CartPole-v1 {TINY_RUN_OPTIONS} --model.members '{members}'")
        / "last.ckpt"
    )
    assert read_metric_column(
        run_command(f"validate --ckpt_path {last} --parts {GRU},{HEADS}"), "val/return"
    )
    networks = [member.network for member in lzapp.load(last, parts=[HEADS, GRU]).members.values()]
    names = [type(part).__name__ for n in networks for part in (n.dynamics, n.prediction)]
    assert names == ["GruDynamics", "Prediction", "VectorDynamics", "Heads"]
    Path("team.yaml").write_text(f"members: {{one: {last}}}")
    assert read_metric_column(
        run_command(f"validate --ckpt_path team.yaml --parts {GRU},{HEADS}"), "val/return"
    )


@pytest.mark.parametrize(
    "problem",
    [
        {},
        {"actions": CONTINUOUS_ACTIONS},
        {"algorithm": "MuZero", "observations": IMAGE_SPACE},
        {"game": TicTacToe(), "network": {"prediction": HEADS, "spatial": False}},
    ],
    ids=["discrete", "continuous", "images", "alphazero"],
)
def test_custom_components_compile_to_llvm_and_match_pytorch(problem, monkeypatch):
    learner = randomize_weights(create_learner(**CUSTOM_COMPONENTS | problem))
    game, agent = learner.game, learner.create_agent()
    agent_input = AgentInput(sample_observations(learner.spaces, 3))
    agent_input = game.create_agent_input(game.initial(3, None)) if game else agent_input
    plan = agent.select_actions(agent_input)
    assert type((agent.run_network if game else agent.run_search_step).backend) is LlvmBackend
    monkeypatch.setattr(CpuRunner, "backend_classes", ())
    assert_close(plan, learner.create_agent().select_actions(agent_input), atol=1e-3, rtol=1e-3)


def test_data_dependent_component_searches_in_pytorch_and_is_not_exported():
    def step(latent, action):
        return latent * (2 if action[:, 0].any() else 1), action

    agent = create_learner(network={"dynamics": create_module_factory(step)}).create_agent()
    agent.select_actions(AgentInput(sample_observations(agent.spaces, 2)))
    assert type(agent.run_search_step.backend) is Runner
    with pytest.raises(lzapp.LzappError, match="only the branch"):
        export_agent(agent, Path("onnx"))


def test_component_that_calls_len_exports_for_any_batch_size():
    def step(latent, action):
        halves = latent.view(2 * len(latent), -1).flip(1).reshape(len(action), -1)
        return halves + action[:, :1], torch.cat([halves, torch.ones(len(latent), 2)], 1)

    export_agent(
        randomize_weights(create_learner(**create_dynamics_settings(step))).create_agent(),
        Path("onnx"),
    )
    session = onnxruntime.InferenceSession("onnx/recurrent.onnx")
    feed = {x.name: torch.rand(9, *x.shape[1:]).numpy() for x in session.get_inputs()}
    feed["action"] = torch.ones(9, dtype=torch.int64).numpy()
    (latent,) = session.run(["next_latent"], feed)
    assert_close(torch.tensor(latent), step(torch.tensor(feed["latent"]), torch.zeros(9, 3))[0])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, a: (x + torch.randn_like(x), a), "draws random numbers"),
        (
            lambda x, a: (x + torch.tensor([[row] for row in range(len(x))]), a),
            "cannot be written as ONNX",
        ),
    ],
)
def test_unexportable_component_is_refused(step, message):
    with pytest.raises(lzapp.LzappError, match=message):
        export_agent(create_learner(**create_dynamics_settings(step)).create_agent(), Path("onnx"))


class NoisyDynamics(VectorDynamics):
    def forward(self, latent, action):
        next_latent, features = super().forward(latent, action)
        return next_latent + torch.randn_like(next_latent), features


def test_stochastic_component_resumes_and_evaluates_deterministically():
    path = f"{__name__}.NoisyDynamics"
    fit = f"fit --data.env CartPole-v1 {TINY_RUN_OPTIONS} --model.network.dynamics {path}"
    uninterrupted, resumed = run_command(fit), run_command(f"{fit} --trainer.max_steps 7")
    resume_options = f"--ckpt_path {resumed}/last.ckpt --parts {path}"
    run_command(f"fit {resume_options}")
    assert_identical(load_training_state(resumed), load_training_state(uninterrupted))
    validated = run_command(f"validate {resume_options} --data.val_episodes 16 --seed_everything 3")
    scores = lzapp.evaluate(resumed / "last.ckpt", episodes=16, seed=3, parts=NoisyDynamics)
    assert read_metric_column(validated, "val/return") == [sum(scores["return"]) / 16]


def test_an_encoder_may_change_its_input():
    agent = create_learner(
        network={"encoder": create_module_factory(lambda x: x.div_(2))}
    ).create_agent()
    observation = sample_observations(agent.spaces, 2)
    before = observation[0].clone()
    agent.select_actions(AgentInput(observation))
    assert torch.equal(observation[0], before) and before.any()


def test_auxiliary_loss_gets_next_observations_and_is_masked_and_weighted():
    batch = gather_batch(
        create_replay(create_episode([1, 2], "truncated"), unroll=3, td_steps=10), [0]
    )
    counts = create_module_factory(
        lambda inputs: inputs.observations()[0].flatten(2)[..., 0] + 10.0
    )

    def compute_losses(weight):
        loss = {"consistency": 0, "extra": {"count": counts}, "extra_weights": {"count": weight}}
        learner = randomize_weights(create_learner(*COUNTER, loss=loss))
        assert learner.replay_spec.future_frames == (3 if weight else 0)
        return learner(batch, 0.0)

    first, second = batch.frames[0][0, :2, 0].tolist()  # the two states with an action
    assert first != second
    assert compute_losses(5).terms["count"] == pytest.approx((first + second + 20) / 3)
    assert_close(
        compute_losses(5).total - compute_losses(0).total, 5 * compute_losses(5).terms["count"]
    )


class UncapturableDynamics(VectorDynamics):
    pass


@pytest.mark.parametrize(
    ("settings", "update", "search"),
    [
        ({}, True, True),
        (
            {"network": {"dynamics": GRU}, "loss": {"extra": {"drawing": RECONSTRUCTION}}},
            True,
            True,
        ),
        ({"network": {"dynamics": UncapturableDynamics}}, False, False),
        ({"network": {"prediction": HEADS}}, False, False),
        ({"network": {"encoder": nn.Flatten}}, False, True),
        (
            {"loss": {"extra": {"x": create_module_factory(lambda x: x.targets.value.T)}}},
            False,
            True,
        ),
        ({"game": TicTacToe()}, True, True),
        ({"game": TicTacToe(), "network": {"encoder": nn.Flatten, "spatial": False}}, False, False),
    ],
)
def test_only_capturable_components_run_in_cuda_graphs(settings, update, search):
    learner = create_learner(**settings)
    assert learner.supports_cuda_graph == update
    assert learner.create_agent().get_tree_search().searcher.cuda_graph == search


def test_update_with_custom_components_stays_on_its_device():
    learner = create_learner(*COUNTER, **CUSTOM_COMPONENTS).to("meta")
    on_meta = create_replay(
        create_episode([1] * 3), unroll=3, td_steps=10, device="meta"
    ).target_buffers[0]
    learner(on_meta.sample_batch(4, 0.5, 0, None), 0.0).total.backward()
    assert all(weight.grad.is_meta for weight in learner.parameters())


def create_dynamics_settings(function):
    return {"network": {"dynamics": create_module_factory(function), "width": 8}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": {"dynamics": "gru.Lstm"}}, r"dynamics \(gru.Lstm\) cannot be imported"),
        ({"network": {"dynamics": GRU, "dynamics_kwargs": {"size": 1}}}, "built: TypeError.*size"),
        ({"network": {"prediction": lambda: 3}}, "must make a torch.nn.Module, not int"),
        (
            create_dynamics_settings(lambda x, a: x),
            r"latent \[3, 8\] and features \[3, any\].*not \[3, 8\]\.$",
        ),
        (create_dynamics_settings(lambda x, a: (a, a)), r"not \(\[3, 3\], \[3, 3\]\)"),
        (create_dynamics_settings(lambda x, a: (x.double(), a)), "of torch.float64"),
        (create_dynamics_settings(lambda x, a: (x.relu_(), a)), "changes its input"),
        (
            create_dynamics_settings(lambda x, a: x + a),
            r"failed on latent states \[3, 8\].*RuntimeError",
        ),
        (
            {"network": {"prediction": create_module_factory(lambda x: (x, x[:, 0]))}},
            r"policy \[3, 3\] and",
        ),
        (
            {"network": {"encoder": create_module_factory(lambda x: x.sum(1))}},
            r"features \[3, any\]",
        ),
        (
            {"loss": {"extra": {"x": create_module_factory(lambda _: torch.ones(()))}}},
            r"\[4, 3\] or \[3, 3\]",
        ),
        (
            {"loss": {"extra": {"x": create_module_factory(lambda x: x.frames)}}},
            "extra.x .*AttributeError",
        ),
        ({"loss": {"extra": {"value": RECONSTRUCTION}}}, "another name"),
        ({"loss": {"extra": {"dynamics": RECONSTRUCTION}}}, "another name"),
        (
            {"loss": {"extra": {"draw": RECONSTRUCTION}, "extra_weights": {"drew": 1}}},
            "mean 'draw'",
        ),
        ({"loss": {"extra": {"x": RECONSTRUCTION}, "extra_weights": {"x": -1}}}, "at least 0"),
        ({"game": TicTacToe(), "network": {"dynamics": GRU}}, "needs a learned model"),
    ],
)
def test_invalid_component_is_refused_in_one_line(settings, message):
    with pytest.raises(lzapp.LzappError, match=message) as error:
        create_learner(**settings)
    assert "\n" not in str(error.value)
