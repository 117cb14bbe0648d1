import threading

import gymnasium as gym
import pytest
import torch
from networks import (
    CONTINUOUS_ACTIONS,
    IMAGE_SPACE,
    VECTOR_SPACE,
    create_learner,
    randomize_weights,
    sample_observations,
)
from torch.testing import assert_close

from lzapp.kernels.execution.cpu_runner import CpuRunner
from lzapp.kernels.execution.llvm_backend import LlvmBackend
from lzapp.kernels.execution.onnx_backend import OnnxBackend
from lzapp.kernels.execution.runner import Runner
from lzapp.kernels.execution.workers import Worker
from lzapp.lightning_modules.networks.inference import InitialInference, SearchStep

MIXED = gym.spaces.Tuple([VECTOR_SPACE, gym.spaces.MultiDiscrete([3, 2], start=[-1, 5])])
VARIANTS = {
    "lstm": {},
    "muzero": {"algorithm": "MuZero", "observations": gym.spaces.MultiBinary(5)},
    "deep": {"observations": MIXED, "network": {"blocks": 2, "width": 37, "action_width": 5}},
    "continuous": {
        "actions": CONTINUOUS_ACTIONS,
        "search": {"mpc_horizon": 2, "mpc_policy": "greedy"},
    },
    "greedy": {"search": {"mpc_horizon": 2, "mpc_policy": "greedy"}},
    "grid": {"observations": IMAGE_SPACE, "network": {"spatial": True, "channels": 4, "blocks": 1}},
}


def create_step_inputs(learner, row_count):
    search_step = SearchStep(learner.network, learner.settings.search)
    state = search_step.recurrent.create_initial_state(
        torch.randn(row_count, *learner.network.representation.latent_shape)
    ).to_tensors()
    state = [torch.randn_like(tensor) for tensor in state]
    if state[1:]:
        state[4] = torch.randint(3, (row_count, 1)).float()
    if learner.spaces.actions.continuous:
        state += [torch.rand(row_count, 8, 2), torch.randn(row_count, 8, 2)]
    return search_step, (torch.randint(3, (row_count,)), *state)


@pytest.mark.parametrize("backend", [LlvmBackend, OnnxBackend])
@pytest.mark.parametrize("variant", VARIANTS)
def test_backends_match_pytorch_after_weight_changes(backend, variant, monkeypatch):
    monkeypatch.setattr(CpuRunner, "backend_classes", (backend, OnnxBackend))
    # Traced while the heads are still all zero, as in training.
    learner = create_learner(**VARIANTS[variant]).eval()
    initial, search_step = (
        CpuRunner(InitialInference(learner.network)),
        CpuRunner(create_step_inputs(learner, 1)[0]),
    )
    for seed, row_count in enumerate([2, 1, 5, 35]):
        observation, inputs = (
            sample_observations(learner.spaces, row_count),
            create_step_inputs(learner, row_count)[1],
        )
        assert_close(
            initial(*observation), Runner(initial.module)(*observation), atol=1e-4, rtol=1e-4
        )
        (binding := search_step.bind_inputs(*inputs)).run()
        assert_close(binding.outputs, Runner(search_step.module)(*inputs), atol=1e-4, rtol=1e-4)
        randomize_weights(learner, seed)
        initial.on_weights_changed()
        search_step.on_weights_changed()
    expected_class = OnnxBackend if variant == "grid" else backend
    assert type(initial.backend) is type(search_step.backend) is expected_class


@pytest.mark.parametrize(
    ("gain", "reuses_program"),
    [
        (lambda weight: weight.T[0].exp() * 2, True),
        (lambda weight: weight.sort(0).values[0], True),
        (lambda weight: weight[0].clone().add_(1), True),
        (lambda weight: weight.sum().item(), False),
    ],
)
def test_reloaded_weights_give_the_same_bits_as_a_new_program(gain, reuses_program):
    class ScaledLinear(torch.nn.Linear):
        def forward(self, x):
            return (super().forward(x) * gain(self.weight),)

    module, x = ScaledLinear(3, 3).requires_grad_(False), torch.randn(4, 3)
    runner = CpuRunner(module)
    runner(x)
    first = runner.backend.program
    module.weight *= 1.0001  # too little for verification to detect
    runner.on_weights_changed()
    assert torch.equal(runner(x)[0], CpuRunner(module)(x)[0])
    assert (runner.backend.program is first) == reuses_program


def test_binding_on_a_worker_does_not_undo_the_main_threads_draws():
    is_inside_forward, has_drawn = threading.Event(), threading.Event()

    class BlockingModule(torch.nn.Module):
        def forward(self, x):
            is_inside_forward.set()
            assert has_drawn.wait(10)
            return (x,)

    worker = Worker("test", threaded=True)
    job = worker.submit(lambda: Runner(BlockingModule()).bind_inputs(torch.ones(1)))
    assert is_inside_forward.wait(10)
    first = torch.rand(4)
    has_drawn.set()
    job.result()
    worker.close()
    assert not torch.equal(torch.rand(4), first)


def test_row_has_the_same_bits_in_any_batch():
    search_step, inputs = create_step_inputs(randomize_weights(create_learner()), 21)
    runner = CpuRunner(search_step)
    batch_outputs, row_outputs = runner(*inputs), runner(*(tensor[7:8] for tensor in inputs))
    assert all(
        torch.equal(batch[7:8], row) for batch, row in zip(batch_outputs, row_outputs, strict=True)
    )


def test_nan_propagates_within_its_row():
    search_step, inputs = create_step_inputs(randomize_weights(create_learner()), 2)
    inputs[1][1, 0] = torch.nan
    for output in CpuRunner(search_step)(*inputs)[:3]:
        assert output[0].isfinite().all() and output[1].isnan().all()
