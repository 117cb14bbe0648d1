"""The update's path on CUDA, with a fake graph, and `meta` tensors instead of a GPU."""

import contextlib
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import toys
from replays import create_episode, create_replay
from run_helpers import SHORT_RUN_SETTINGS, assert_identical, create_trainer, train_module
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lzapp
from lzapp.datamodules.policy import PolicyOutput
from lzapp.datamodules.pytree import move_to_device
from lzapp.datamodules.replay.reanalysis import Reanalysis
from lzapp.kernels.compiler.buffers import list_tensors
from lzapp.kernels.execution import cuda_graphs
from lzapp.kernels.execution.deferred_checks import defer_checks
from lzapp.kernels.execution.workers import Worker
from lzapp.lightning_modules.update_step import CompiledUpdateStep

META = torch.device("meta")


class FakeGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats operators on the same memory, with the same Python numbers."""

    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        if not (function.is_view or function.namespace == "profiler"):
            self.calls.append((function, args, kwargs or {}, list_tensors(results)))
        return results

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for function, args, kwargs, outputs in self.calls:
            for output, result in zip(
                outputs, list_tensors(function(*args, **kwargs)), strict=True
            ):
                output.data.copy_(result)


@pytest.fixture
def enable_fake_graphs(monkeypatch):
    def enable(fails=False):
        def capture(run, device, check_syncs):
            run()
            with FakeGraph() as graph:
                results = run()
            graphs.append(graph)
            if fails:
                raise RuntimeError("operation not permitted when stream is capturing")
            return graph, results

        graphs = []
        monkeypatch.setattr(cuda_graphs, "GRAPH_DEVICE_TYPES", ("cpu", "meta"))
        monkeypatch.setattr(cuda_graphs, "_capture", capture)
        return graphs

    return enable


def train_and_get_state(model, env=toys.Counter, **options):
    module = train_module(
        env, model, trainer=create_trainer(limit_val_batches=0, **options), **SHORT_RUN_SETTINGS
    )
    return module.state_dict(), module.trainer.optimizers[0].state_dict()


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"optimizer": {"warmup": 0.5, "max_grad_norm": 0.1}}, {}),
        ({"optimizer": {"name": "sgd"}, "network": {"projection_width": 8}}, {}),
        ({"network": {"projection_width": 8}}, {"gradient_clip_val": 0.1}),
    ],
    ids=["full", "sgd and batch norm", "loss only"],
)
def test_captured_update_matches_pytorch(model, options, enable_fake_graphs):
    (weights, optimizer), graphs = train_and_get_state(model, **options), enable_fake_graphs()
    actual_weights, actual_optimizer = train_and_get_state(model, **options)
    assert_close((actual_weights, actual_optimizer["state"]), (weights, optimizer["state"]))
    assert actual_optimizer["param_groups"] == optimizer["param_groups"]
    (graph,) = graphs
    steps = any("_fused_" in call[0].__name__ for call in graph.calls)
    assert graph.replay_count == 7 and steps == (not options)


def test_failed_capture_has_no_side_effects(enable_fake_graphs):
    model = {"network": {"projection_width": 8}, "loss": {"shift": 1}}
    (weights, optimizer), graphs = (
        train_and_get_state(model, toys.BrightHalf),
        enable_fake_graphs(fails=True),
    )
    actual_weights, actual_optimizer = train_and_get_state(model, toys.BrightHalf)
    assert_identical((actual_weights, actual_optimizer["state"]), (weights, optimizer["state"]))
    assert len(graphs) == 2  # the whole update, then the loss, and neither again


def test_uncapturable_function_runs_eagerly(monkeypatch):
    def run():
        return x * 2, None

    @contextlib.contextmanager
    def fail_capture(*_, **__):
        yield
        raise RuntimeError("operation failed due to a previous error during capture")

    cuda, release, x = mock.MagicMock(graph=fail_capture), mock.Mock(), torch.ones(2)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", bool, raising=False)
        patch.setattr(torch._C, "_cuda_endAllocateToPool", release, raising=False)
        graph = cuda_graphs.CudaGraph(run, (), META)
    x += 1
    assert graph()[0].tolist() == [4, 4] and not cuda_graphs.is_capturing()
    generator = cuda.default_generators[0]
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state())
    release.assert_called_once_with(cuda.Stream().device_index, cuda.graph_pool_handle())
    cuda.current_stream().wait_stream.assert_called_once_with(cuda.Stream())


class RowIndexPlanner:
    """Returns a distinct policy and value for each row."""

    calls = 0

    def select_actions(self, agent_input, *_):
        self.calls += 1
        rows = torch.arange(agent_input.batch_size, device=agent_input.step.device)
        return PolicyOutput(rows * 0, torch.stack([rows + 1.0] * 2, 1), rows + 1.0, rows + 1.0)


@pytest.mark.parametrize("is_full_update", [True, False])
def test_update_never_synchronizes_with_the_device(is_full_update, enable_fake_graphs, monkeypatch):
    model = {"targets": {"unroll": 3, "td_steps": 10}, "network": {"prefix_horizon": 3}}
    module = train_module(
        toys.Counter, model, trainer=create_trainer(max_steps=1), **SHORT_RUN_SETTINGS
    )
    state = module.trainer.optimizers[0].state_dict()
    optimizer, graphs = module.to(META).configure_optimizers(), enable_fake_graphs()
    optimizer.load_state_dict(state)
    module._compiled_update = (
        CompiledUpdateStep([*module.learners.values()], optimizer) if is_full_update else None
    )
    segment = create_episode([1] * 3)
    replay = create_replay(
        segment, unroll=3, td_steps=10, frame_stack=2, reanalyse=512, device="meta"
    )
    monkeypatch.setattr("lzapp.datamodules.replay.reanalysis.make_generator", lambda *_, **__: None)
    reanalysis, planner = Reanalysis(replay, 0, 1, META, 0, Worker("", False)), RowIndexPlanner()
    module.loop.replay, step = replay, torch._fused_adamw_
    # `meta` has no kernel for a rate that is a tensor.
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *x, lr, **rest: step(*x, lr=0.1, **rest))

    replay.add_segment(segment._replace(transitions=move_to_device(segment.transitions, META)), 4)
    reanalysis.submit_searches(0, planner, 1, 0, 4, True)
    reanalysis.write_due_results(0)
    batch = replay.target_buffers[0].sample_batch(4, 0.5, 0, None)
    loss = module.training_step([batch._replace(frames=(batch.frames[0][:, 1:],))], 0)
    if not is_full_update:
        loss.backward()
        module.loop.clip_gradients(optimizer)
        optimizer.step()
    module.loop.finish_update(optimizer)
    assert module.loop.update_count == 2 and all(
        weight.grad.is_meta for weight in module.parameters()
    )
    assert (module._is_update_applied, graphs[0].replay_count, planner.calls) == (
        is_full_update,
        1,
        1,
    )


class NonCpuTensor(torch.Tensor):
    is_cpu = False


def test_replay_bookkeeping_is_the_same_on_a_device():
    host, device = (
        create_replay(create_episode([1]), length=12, frame_stack=3, reanalyse=512)
        for _ in range(2)
    )
    learner_replay, planner = device.target_buffers[0], RowIndexPlanner()
    versions = learner_replay.rows.weight_version.as_subclass(NonCpuTensor)
    learner_replay.rows = learner_replay.rows._replace(weight_version=versions)
    learner_replay.priorities.leaves = learner_replay.priorities.leaves.as_subclass(NonCpuTensor)
    for step_type in ("terminated", "truncated", None):
        for replay in (host, device):
            replay.add_segment(create_episode([1] * 6, step_type), 0)
        assert torch.equal(
            learner_replay.priorities.leaves, host.target_buffers[0].priorities.leaves
        )

    stale = host.target_buffers[0].find_stalest_indices(512, 1)
    reanalysis = Reanalysis(device, 0, 1, torch.device("cpu"), 0, Worker("", False))
    for update in range(3):  # all are fresh after the first
        reanalysis.submit_searches(0, planner, 1, update, 20, True)
        reanalysis.write_due_results(update)
    assert 0 < len(stale) < 12 and planner.calls == 1
    assert (versions == 1).nonzero()[:, 0].tolist() == sorted(stale.tolist())
    assert sorted(learner_replay.rows.value[stale].tolist()) == list(range(1, len(stale) + 1))


def test_error_check_of_a_device_search_can_be_deferred(device, interpreted):
    root = lzapp.Root(*(torch.zeros(shape, device=device) for shape in [(1, 1), (1, 2), (1,)]))

    ones = torch.ones(1, device=device)

    def search():
        def step(state, _):
            return lzapp.Step(state, root.logits, root.value + torch.nan, root.value, ones)

        return lzapp.search(root, step, lzapp.Puct(simulations=1))

    checks = []
    with pytest.raises(lzapp.LzappError, match="NaN"), defer_checks(checks):
        search()
        checks[0]()
    assert len(checks) == (interpreted or device.type == "cuda")


def test_deferred_check_runs_before_the_next_log():
    def defer_check(_, module, *__):
        module.loop.metrics.deferred_checks.append(lambda: 1 / 0)

    hooks = pl.callbacks.LambdaCallback(on_train_batch_start=defer_check)
    trainer = create_trainer(callbacks=[hooks], log_every_n_steps=3)
    with pytest.raises(ZeroDivisionError):
        train_module(toys.Counter, trainer=trainer, **SHORT_RUN_SETTINGS)
    assert trainer.global_step == 3
