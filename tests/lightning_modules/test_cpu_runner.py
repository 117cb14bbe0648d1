"""Whatever a module does, a CPU runner gives PyTorch's results."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from networks import create_learner, randomize_weights, sample_observations
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from lzapp.datamodules.policy import AgentInput
from lzapp.kernels import jit
from lzapp.kernels.compiler.errors import UnsupportedError
from lzapp.kernels.execution.cpu_runner import CpuRunner
from lzapp.kernels.execution.llvm_backend import LlvmBackend
from lzapp.kernels.execution.onnx_backend import OnnxBackend
from lzapp.kernels.execution.runner import Runner


class FormulaModule(nn.Module):
    def __init__(self, formula):
        super().__init__()
        torch.manual_seed(0)
        self.formula, self.layer, self.table = formula, nn.Linear(4, 4), nn.Embedding(3, 4)
        self.gru, self.lstm = nn.GRUCell(4, 4), nn.LSTMCell(4, 4, bias=False)

    def forward(self, action, x):
        return (self.formula(self, action, self.layer(x)),)


def sample_inputs(row_count, scale=1):
    return torch.randint(3, (row_count,)), scale * torch.randn(row_count, 4)


def mutate_view(m, a, x):
    x[:, :2].mul_(3)
    return x


def assign_column(m, a, x):
    x[:, 0] = 1
    return x


def mutate_constant_after_use(m, a, x):
    constant = torch.ones(4)
    x = x + constant
    return x * constant.mul_(5)


LLVM_FORMULAS = {
    "gru": lambda m, a, x: m.gru(m.table(a), x),
    "lstm": lambda m, a, x: torch.cat(m.lstm(m.table(a), (x, x * 2)), 1),
    "constant in cat": lambda m, a, x: torch.cat([x, torch.full((len(x), 2), 70.0)], 1),
    "constant in stack": lambda m, a, x: torch.stack([torch.ones(x.shape), x], 1),
    "constant changed later": mutate_constant_after_use,
    "plain norm": lambda m, a, x: functional.layer_norm(x, [4]),
    "gate": lambda m, a, x: (1 - functional.silu(x)) * -functional.dropout(x, 0.5, False),
    "keyword bias": lambda m, a, x: functional.linear(x, m.layer.weight, bias=m.layer.bias),
    "alpha": lambda m, a, x: torch.add(x, x.tanh(), alpha=3),
    "beta": lambda m, a, x: functional.softplus(x, beta=4),
    "keyword operand": lambda m, a, x: torch.mul(torch.ones(4), other=x),
    "floor": lambda m, a, x: x.div(0.37, rounding_mode="floor"),
    "large exp": lambda m, a, x: (x + 90).exp(),
    "in place": mutate_view,
    "relu in place": lambda m, a, x: functional.relu(x, inplace=True) + x,
    "assignment": assign_column,
    "varying index": lambda m, a, x: m.layer.weight[a] + x,
    "two gathers": lambda m, a, x: x.view(-1, 2, 2).gather(
        1, torch.stack([a * 0, a * 0 + 1], 1)[:, None]
    ),
    "booleans": lambda m, a, x: ((x < 0) + (x < 1)).float(),
    "bits": lambda m, a, x: x.view(torch.int32).float(),
    "double": lambda m, a, x: x.double(),
    "rows of weights": lambda m, a, x: x + m.layer(torch.ones(len(x), 4)),
}
UNSUPPORTED_FORMULAS = {
    "sine": lambda m, a, x: x.sin(),
    "varying matrix": lambda m, a, x: (x[:, None] @ x[:, :, None])[:, 0],
    "softmax over rows": lambda m, a, x: x.softmax(0),
    "first row": lambda m, a, x: x - x[:1],
    "rare change in another row": lambda m, a, x: x + (x.abs() > 40).any(),
    "rare branch": lambda m, a, x: x * 2 if x.abs().max() > 40 else x,
    "rare item": lambda m, a, x: x * max(x.abs().max().item(), 40),
}
BATCH_SIZE_FORMULAS = {
    "batch size": lambda m, a, x: x / len(x),
    "large batches": lambda m, a, x: x * 2 if len(x) > 30 else x,
}


@pytest.mark.parametrize("name", LLVM_FORMULAS | UNSUPPORTED_FORMULAS | BATCH_SIZE_FORMULAS)
def test_runner_matches_pytorch(name):
    module = FormulaModule((LLVM_FORMULAS | UNSUPPORTED_FORMULAS | BATCH_SIZE_FORMULAS)[name])
    runner = CpuRunner(module)
    for row_count, scale in [(1, 1), (3, 1), (2, 200), (37, 1)]:
        inputs = sample_inputs(row_count, scale)
        expected = Runner(module)(*inputs)
        (binding := runner.bind_inputs(*inputs)).run()
        for outputs in (runner(*inputs), binding.outputs):
            assert_close(outputs, expected, atol=1e-4 * scale, rtol=1e-4)
    assert isinstance(runner.backend, LlvmBackend) == (name in LLVM_FORMULAS)
    if name in ("sine", "varying matrix", "first row"):  # which also ignore an input
        assert isinstance(runner.backend, OnnxBackend)


@pytest.mark.parametrize("name", UNSUPPORTED_FORMULAS)
def test_unsupported_module_is_rejected_before_verification(name):
    with pytest.raises(UnsupportedError):
        LlvmBackend(FormulaModule(UNSUPPORTED_FORMULAS[name])).prepare(sample_inputs(1))


def test_mismatch_hidden_by_zero_weights_is_found_after_weight_change():
    module = FormulaModule(lambda m, a, x: x / len(x))
    weights = {name: weight.clone() for name, weight in module.state_dict().items()}
    module.load_state_dict({name: 0 * weight for name, weight in weights.items()})
    runner, inputs = CpuRunner(module), sample_inputs(3)
    runner(*inputs)
    assert isinstance(runner.backend, LlvmBackend)
    module.load_state_dict(weights)
    runner.on_weights_changed()
    assert_close(runner(*inputs), Runner(module)(*inputs))


def test_reused_code_follows_every_change_of_weights_and_is_verified_periodically():
    class CountingLinear(nn.Linear):
        def forward(self, x):
            eager_calls.append(version)
            return (super().forward(x),)

    module, x, eager_calls = CountingLinear(3, 3).requires_grad_(False), torch.randn(4, 3), []
    runner = CpuRunner(module)
    for version in range(34):
        module.bias.fill_(version)
        runner.on_weights_changed()
        bindings = runner.bind_inputs(x), runner.bind_inputs(-x)
        for binding in bindings:
            binding.run()
            assert_close(binding.outputs[0], binding.inputs[0] @ module.weight.T + version)
    assert set(eager_calls) == {0, 1, 2, 3, 4, 16, 32}


@pytest.mark.parametrize("noise", [0, 1])
def test_verification_preserves_rng_state_and_randomness(noise):
    module = FormulaModule(lambda m, a, x: x + torch.randn(x.shape) if noise else x)
    inputs, results = sample_inputs(3), []
    for runner in (CpuRunner(module), Runner(module)):
        torch.manual_seed(1)
        results.append((runner(*inputs), runner(*inputs), torch.rand(3)))
    assert_close(*results)


def test_invalid_input_does_not_disable_a_backend():
    runner = CpuRunner(FormulaModule(LLVM_FORMULAS["gru"]))
    with pytest.raises(RuntimeError):
        runner(torch.zeros(2).long(), torch.zeros(2, 5))
    runner(*sample_inputs(2))
    assert isinstance(runner.backend, LlvmBackend)


class GruDynamics(nn.Module):
    def __init__(self, default_dynamics):
        super().__init__()
        self.prepare_actions = default_dynamics.embed
        self.cell = nn.GRUCell(
            default_dynamics.input_layer.out_features, default_dynamics.input_layer.in_features
        )

    def forward(self, latent, embedded):
        next_latent = self.cell(embedded, latent)
        return next_latent, torch.cat([next_latent, embedded], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_custom_dynamics_give_the_same_search_on_every_backend(dtype, monkeypatch):
    learner = create_learner()
    learner.network.dynamics = GruDynamics(learner.network.dynamics)
    randomize_weights(learner)
    agent_input, outputs_by_backend, selected_classes = (
        AgentInput(sample_observations(learner.spaces, 3)),
        [],
        [],
    )
    for backend_classes, has_exporter in [
        ((LlvmBackend,), True),
        ((OnnxBackend,), True),
        ((OnnxBackend,), False),
    ]:
        monkeypatch.setattr(CpuRunner, "backend_classes", backend_classes)
        if not has_exporter:
            monkeypatch.delattr(torch.onnx, "export")
        agent = learner.create_agent()
        if selected_classes:  # as from a head that computes in another precision
            agent.search_step.register_forward_hook(
                lambda _, __, out: tuple(x.to(dtype) for x in out)
            )
        outputs_by_backend.append(agent.select_actions(agent_input))
        selected_classes.append(type(agent.run_search_step.backend))
    assert selected_classes == [LlvmBackend, OnnxBackend, Runner]
    for policy_output in outputs_by_backend[:2]:
        assert_close(policy_output, outputs_by_backend[2], atol=1e-3, rtol=1e-3)


def test_numba_cache_is_invalidated_by_an_edit_to_another_file():
    shutil.copy(jit.__file__, "jit.py")
    Path("kernel.py").write_text(
        "from jit import jit_kernel\nfrom layout import SIZE\n"
        "size = jit_kernel(lambda: SIZE)\nprint(size(), len(size.stats.cache_hits))"
    )
    output = []
    for size in (1, 22, 22):
        Path("layout.py").write_text(f"SIZE = {size}")
        output.append(subprocess.check_output([sys.executable, "kernel.py"], text=True).strip())
    assert output == ["1 0", "22 0", "22 1"]


def test_numba_cache_is_invalidated_by_a_callees_constant():
    shutil.copy(jit.__file__, "jit.py")
    Path("callee.py").write_text(
        "import sys\nfrom jit import jit_kernel\nTILE = int(sys.argv[1])\n"
        "get_tile = jit_kernel(lambda: TILE)"
    )
    Path("caller.py").write_text(
        "from jit import jit_kernel\nfrom callee import get_tile\n"
        "print(jit_kernel(lambda: get_tile())())"
    )
    for tile in ("8", "4"):
        output = subprocess.check_output([sys.executable, "caller.py", tile], text=True)
        assert output.strip() == tile
