"""Tests that need a CUDA device. `make gpu-check` runs them."""

import contextlib
import copy
import gc
import pickle

import gymnasium as gym
import pytest
import torch
import toys
from networks import AGENT_SETTINGS, create_agent_input, create_learner, randomize_weights
from pytorch_lightning.callbacks import LambdaCallback
from run_helpers import SHORT_RUN_SETTINGS, create_trainer, train_module
from torch.testing import assert_close

from lzapp.configs.nested import merge_nested, read_yaml
from lzapp.datamodules.pytree import tree_map
from lzapp.kernels.execution.cuda_graphs import CudaGraph
from lzapp.kernels.execution.side_stream import SideStream
from lzapp.lightning_modules.module import PlanningModule
from lzapp.lightning_modules.training_loop import TrainingLoop
from lzapp.run_config import find_presets

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def full_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


class NoiseEnv(gym.Env):
    """Replaces DeepMind Control, which a GPU machine may not be able to render."""

    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, pixels):
        box = (0, 255, (96, 96, 3), "uint8") if pixels else (-1, 1, (9,))
        self.observation_space = gym.spaces.Box(*box, seed=0)

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), False, False, {}


def create_learner_and_batches(preset, **optimizer):
    """Return the preset's learner on the CPU, and two batches from its self-play."""
    config = read_yaml(find_presets()[preset])
    data = config["data"] | SHORT_RUN_SETTINGS | {"val_episodes": 0, "final_updates": 0}
    if preset.startswith("dmc"):
        data |= {"env": NoiseEnv, "env_kwargs": {"pixels": "pixels" in preset}, "wrappers": []}
    for package in {"ALE": ["ale_py"], "Lun": ["Box2D", "pygame"]}.get(str(data["env"])[:3], []):
        pytest.importorskip(package)
    changes = {"search": {"simulations": 2}, "targets": {"reanalyse": 0}}
    changes["optimizer"] = {"bfloat16": False, "compile": False} | optimizer
    module = PlanningModule(**merge_nested(config.get("model", {}), changes))
    train_module(model=module, trainer=create_trainer(max_steps=1, limit_val_batches=0), **data)
    generator = torch.Generator().manual_seed(0)
    buffer = module.loop.replay.target_buffers[0]
    batches = [buffer.sample_batch(16, 1.0, 64, generator) for _ in range(2)]
    learner = module.learners["agent"]
    new_learner = type(learner)(learner.spaces, learner.settings, learner.game)
    return randomize_weights(new_learner), batches


def use_device_independent_samples(monkeypatch):
    def create_samples(shape, device):
        shape = shape if isinstance(shape, tuple) else (shape,)
        return torch.arange(torch.Size(shape).numel(), device=device).view(shape).sin()

    monkeypatch.setattr(torch, "randn", create_samples)
    monkeypatch.setattr(
        torch,
        "randint",
        lambda _, high, shape, device: (create_samples(shape, device) * high).long(),
    )


def use_smooth_activations(monkeypatch):
    """Smooth the ReLUs: rounding flips some, which changes deep gradients by percents."""
    for owner in (torch.Tensor, torch.nn.functional):
        monkeypatch.setattr(owner, "relu", lambda x, inplace=False: (x + x * x.tanh()) / 2)


def compute_gradients(learner, batch):
    learner.zero_grad()
    losses = learner(tree_map(lambda tensor: tensor.to(learner.device), batch), 0.0)
    (3 * losses.total).backward()
    return losses, {name: weight.grad.cpu() for name, weight in learner.named_parameters()}


@pytest.mark.parametrize("preset", find_presets())
def test_preset_gradients_equal_those_on_the_cpu(preset, full_float32, monkeypatch):
    on_cpu, batches = create_learner_and_batches(preset)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    on_gpu.may_compile = True
    use_device_independent_samples(monkeypatch)
    use_smooth_activations(monkeypatch)
    for batch in batches:  # the first is captured, and the second only replayed
        expected_losses, expected_gradients = compute_gradients(on_cpu, batch)
        losses, actual_gradients = compute_gradients(on_gpu, batch)
        assert_close(losses, expected_losses, check_device=False, atol=1e-3, rtol=1e-3)
        # Biases before a norm have no true gradient, only rounding.
        floor = 1e-5 * max(gradient.norm() for gradient in expected_gradients.values())
        for name, gradient in expected_gradients.items():
            error = (actual_gradients[name] - gradient).norm()
            assert error <= 0.01 * gradient.norm() + floor, name
    assert_close(on_gpu.state_dict(), on_cpu.state_dict(), check_device=False, atol=1e-3, rtol=1e-3)
    assert (
        on_gpu._compiled_loss.compiler.compiled
        and on_gpu._compiled_loss.compiler.compilation_count == 1
    )


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_captured_update_is_one_graph_and_equals_eager_training(name, precision, monkeypatch):
    def run_training():
        model = {"optimizer": {"name": name}, "targets": {"priority_alpha": 0.0}}
        trainer = create_trainer(accelerator="cuda", precision=precision, max_steps=6)
        return train_module(toys.Counter, model, trainer=trainer, **SHORT_RUN_SETTINGS)

    captured = run_training()
    assert captured._is_update_applied and captured._compiled_update.compiler.compilation_count == 1
    monkeypatch.setattr("lzapp.kernels.execution.cuda_graphs.GRAPH_DEVICE_TYPES", ())
    assert_close(captured.state_dict(), run_training().state_dict(), atol=1e-4, rtol=1e-2)


def test_ordinary_update_does_not_synchronize(monkeypatch):
    @contextlib.contextmanager
    def allow_synchronization(side_stream, use_stream=SideStream.use_stream):
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("default")
        with use_stream(side_stream):
            yield
        torch.cuda.set_sync_debug_mode(before)

    def set_sync_debug_mode(trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 3 <= trainer.global_step < 7 else "default")

    monkeypatch.setattr(SideStream, "use_stream", allow_synchronization)
    hooks = LambdaCallback(on_train_batch_end=set_sync_debug_mode)
    model = {"targets": {"acting_every": 2}}
    trainer = create_trainer(accelerator="cuda", callbacks=[hooks])
    try:
        module = train_module(toys.Counter, model, trainer=trainer, **SHORT_RUN_SETTINGS)
        assert module.loop.update_count == 8
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_failed_capture_leaves_the_device_usable():
    x = torch.ones(3, device="cuda")
    # The first function synchronises with the host, so its capture fails.
    for run in (lambda: x * x.sum().item(), lambda: x * x.sum()):
        graph = CudaGraph(run, (), x.device)
        x.uniform_()
        assert_close(graph(), run())
    assert isinstance(graph.graph, torch.cuda.CUDAGraph)


@pytest.mark.parametrize("kind", AGENT_SETTINGS)
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "compiled"])
def test_graphs_stay_correct_after_weight_and_batch_changes(kind, fused, full_float32):
    learner = create_learner(**AGENT_SETTINGS[kind])
    on_gpu = learner.cuda().create_agent(
        learner.settings.search.for_evaluation().with_overrides({"compile": fused})
    )
    for seed, rows in enumerate([4, 3, 16, 4]):
        on_gpu.load_weights(randomize_weights(learner.cpu(), seed).network.state_dict())
        agent_input = create_agent_input(learner, rows, "cpu")
        assert_close(
            on_gpu.select_actions(agent_input),
            learner.create_agent().select_actions(agent_input),
            atol=0.02,
            rtol=0.02,
        )
    assert all(
        workspace.graph for workspace in on_gpu.get_tree_search().searcher._workspaces.values()
    )
    assert_close(
        pickle.loads(pickle.dumps(on_gpu)).select_actions(agent_input),
        on_gpu.select_actions(agent_input),
        atol=0.02,
        rtol=0.02,
    )


def test_graph_stays_valid_after_forty_other_agents_are_freed():
    # Wide enough for cuBLAS to use its workspace; more agents than PyTorch has streams.
    learner = randomize_weights(create_learner(network={"width": 64, "hidden": 4096})).cuda()
    agent = learner.create_agent()
    agent_input = create_agent_input(learner, 16, "cuda")
    expected = agent.select_actions(agent_input)
    for _ in range(40):
        learner.create_agent().select_actions(agent_input)
        gc.collect()
        torch.cuda.empty_cache()
        canary = torch.ones(2**24, device="cuda")
        assert_close(agent.select_actions(agent_input), expected, atol=0, rtol=0)
        assert canary.eq(1).all()


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_training_keeps_replay_on_the_gpu(precision):
    module = train_module(
        toys.BrightHalf,
        trainer=create_trainer(accelerator="cuda", precision=precision),
        **SHORT_RUN_SETTINGS,
    )
    assert all(array.is_cuda for array in module.loop.replay.get_arrays().values())


def test_side_stream_does_not_change_results(monkeypatch):
    def run_training():
        model = {"targets": {"acting_every": 3, "target_every": 5, "reanalyse": 512}}
        trainer = create_trainer(accelerator="cuda")
        data = SHORT_RUN_SETTINGS | {"env_steps": 400}
        module = train_module("Pendulum-v1", model, trainer=trainer, **data)
        return module.state_dict(), module.loop.replay.get_arrays()

    def compute_loss_slowly(loop, *arguments, loss=TrainingLoop.compute_loss):
        torch.cuda._sleep(20_000_000)  # so that the searches get ahead wherever they can
        return loss(loop, *arguments)

    # One sample twice in a batch has two priorities, and CUDA may write either.
    monkeypatch.setattr(
        "lzapp.datamodules.replay.buffer.TargetBuffer.update_priorities", lambda *_: None
    )
    monkeypatch.setattr(TrainingLoop, "compute_loss", compute_loss_slowly)
    with_side_stream = run_training()
    monkeypatch.setattr("lzapp.lightning_modules.training_loop.SideStream", lambda _: None)
    assert_close(with_side_stream, run_training(), atol=0, rtol=0)


def test_without_triton_the_tree_runs_on_the_cpu(monkeypatch, full_float32):
    monkeypatch.setattr("lzapp.kernels.execution.devices._is_triton_available", lambda: False)
    learner = randomize_weights(create_learner(**AGENT_SETTINGS["grid"]))
    agent_input = create_agent_input(learner, 4, "cpu")
    expected = learner.create_agent().select_actions(agent_input)
    on_gpu = learner.cuda().create_agent()
    assert_close(on_gpu.select_actions(agent_input), expected, atol=0.02, rtol=0.02)
    assert [
        workspace.device.type
        for workspace in on_gpu.get_tree_search().searcher._workspaces.values()
    ] == ["cpu"]
