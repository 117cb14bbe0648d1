"""Whatever a step function does, a compiled Searcher gives the results of `lzapp.search`."""

import math
import random
from typing import NamedTuple

import pytest
import torch
from tabular import create_random_model
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import lzapp
from lzapp.kernels.execution.llvm_backend import LlvmBackend
from lzapp.kernels.execution.onnx_backend import OnnxBackend

ACTION_COUNT = WIDTH = 4  # and often the number of roots, so that shapes do not tell the axes apart
RULE = lzapp.Gumbel(simulations=6)


def get_backend_class(searcher):
    *_, workspace = searcher._workspaces.values()
    return workspace.compiled_step.backend and type(workspace.compiled_step.backend)


def assert_matches_eager(searcher, root):
    results = []
    for search in (searcher, lzapp.Searcher(searcher.step, searcher.rule)):
        torch.manual_seed(1)
        results.append(search(root, keep_tree=True))
    assert_close(*results, atol=1e-3, rtol=1e-3)


def create_root(state):
    root_count = len(state if isinstance(state, torch.Tensor) else state[0])
    return lzapp.Root(state, torch.randn(root_count, ACTION_COUNT), torch.zeros(root_count))


class Model(nn.Module):
    def __init__(self, formula, root_count=4):
        super().__init__()
        torch.manual_seed(0)
        self.formula, self.root_count, self.discount = formula, root_count, 0.9
        self.layer, self.wide = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH + ACTION_COUNT, WIDTH)
        self.head, self.table = (
            nn.Linear(WIDTH, ACTION_COUNT + 2),
            nn.Embedding(ACTION_COUNT, WIDTH),
        )
        self.gru, self.conv = nn.GRUCell(WIDTH, WIDTH), nn.Conv2d(1, 1, 3, padding=1)
        self.norm, self.goals = nn.BatchNorm1d(WIDTH).eval(), torch.randn(root_count, WIDTH)
        self.order = torch.tensor([2, 0, 3, 1])
        self.root = create_root(torch.randn(root_count, WIDTH))

    def forward(self, state, action):
        state = self.formula(self, self.layer(state), action).tanh()
        outputs, discount = self.head(state), torch.full((self.root_count,), self.discount)
        return lzapp.Step(
            state, outputs[:, :ACTION_COUNT], outputs[:, ACTION_COUNT], outputs[:, -1], discount
        )


def add_action_marker(m, x, a):
    markers = torch.zeros(m.root_count, ACTION_COUNT)
    markers[torch.arange(m.root_count), a] = 1
    return x + markers


def mutate_state(m, x, a):
    half = x[:, :2]
    x += m.table(a)
    half.mul_(3)
    x[:, 3] = 0.5
    x[x < -1] = 2
    return functional.relu(x, inplace=True) + x


def rescale_rows(m, x, a):
    x = x + m.table(a)
    low = x.min(1, keepdim=True).values
    return (x - low) / (x.max(1, keepdim=True)[0] - low).clamp_min(1e-5)


def decode_value(m, x, a):
    y = (functional.softmax(x, -1) * torch.linspace(-2, 2, WIDTH)).sum(-1, keepdim=True)
    return x + y.sign() * (torch.exp(y.abs()) - 1) + functional.log_softmax(x, 1) / (1 + x**2)


LLVM_FORMULAS = {
    "eye": lambda m, x, a: m.wide(torch.cat([x, torch.eye(ACTION_COUNT)[a]], 1)),
    "one hot": lambda m, x, a: m.wide(
        torch.cat((x, functional.one_hot(a, ACTION_COUNT).to(x)), dim=-1)
    ),
    "scatter": lambda m, x, a: x + x.new_zeros(len(x), ACTION_COUNT).scatter_(1, a[:, None], 1.0),
    "marked": add_action_marker,
    "gru": lambda m, x, a: m.gru(m.table(a), x),
    "goal of each root": lambda m, x, a: x * m.goals + m.table.weight.index_select(0, a),
    "entry per root": lambda m, x, a: x + x[torch.arange(len(x)), a].view(m.root_count, 1),
    "goal entry per root": lambda m, x, a: x + m.goals[torch.arange(m.root_count), a].unsqueeze(1),
    "columns": lambda m, x, a: x[:, m.order] + a.float().view_as(x[:, :1]) / ACTION_COUNT,
    "derived weights": lambda m, x, a: (
        x @ functional.normalize(m.layer.weight).T * m.layer.bias[0].item()
    ),
    "in place": mutate_state,
    "rescaled": rescale_rows,
    "decoded": decode_value,
    "activations": lambda m, x, a: (
        functional.gelu(x)
        + functional.elu(x) * functional.leaky_relu(x)
        - functional.mish(x)
        + functional.silu(x)
    ),
    "more activations": lambda m, x, a: (
        functional.gelu(x, approximate="tanh") + x.abs().log1p() * functional.hardtanh(x)
    ),
    "norms": lambda m, x, a: (
        functional.layer_norm(m.norm(x), [WIDTH]) + functional.normalize(x) + x.mean(1, True)
    ),
    "more norms": lambda m, x, a: functional.rms_norm(
        functional.relu6(x) + functional.softsign(x), [WIDTH], m.layer.bias
    ),
    "products": lambda m, x, a: torch.addmm(m.layer.bias, x, m.layer.weight).mm(m.table.weight),
    "inference mode": torch.inference_mode()(mutate_state),
    "squeeze": lambda m, x, a: x + x.view(-1, 1, WIDTH, 1).squeeze(),
    "masks": lambda m, x, a: torch.where((x > 0) & ~(x >= 1), x, 0.3).masked_fill(x <= -1, 2),
    "method where": lambda m, x, a: x.where((x > 0).any(1, True) ^ (x < 1).all(1, True), -x),
    "integers": lambda m, x, a: x + m.table.weight[(a * 7 - x.argmax(1)) % 5 // 2 - 2],
    "large integers": lambda m, x, a: x + ((a + 5000) * 9001 % 7)[:, None],
    "rearrangements": lambda m, x, a: x.flip(1) + x.roll(1, 1) * x[:, :2].repeat(1, 2),
    "casts": lambda m, x, a: (x * 3).long() + (x * 2).int().bool() * x + torch.minimum(x, -x),
}
ONNX_FORMULAS = {
    "convolution": lambda m, x, a: m.conv((x + m.table(a)).view(m.root_count, 1, 2, 2)).flatten(1),
    "sine": lambda m, x, a: (x * m.goals).sin() + m.table(a),
}


def bypass_function_modes(x):
    with torch._C.DisableTorchFunction():  # as an extension's own calls are
        return x.sin()


EAGER_FORMULAS = {
    "branch": lambda m, x, a: x * 2 if x.abs().max() > 40 else x,
    "numpy": lambda m, x, a: torch.from_numpy(x.numpy() * 2),
    "noise": lambda m, x, a: x + 1e-6 * torch.randn(x.shape),
    "rare change through a view": lambda m, x, a: (x[:, :2].clamp_(-40, 40), x.sin())[1],
    "not exported": lambda m, x, a: x.cummax(1).values,
    "torch.compile": torch.compile(lambda m, x, a: x * 2, backend="eager"),
    "selection": lambda m, x, a: x + x[x > -99].view_as(x),
    "python noise": lambda m, x, a: x + 1e-9 * random.random(),
    "extension": lambda m, x, a: x + 0 * bypass_function_modes(x),
}
CROSS_ROOT_FORMULAS = {
    "mean": lambda m, x, a: x - x.mean(0),
    "first": lambda m, x, a: x - x[:1],
    "rare": lambda m, x, a: x + (x.abs() > 40).roll(1, 0),
    "flip": lambda m, x, a: x.flip(0),
    "softmax": lambda m, x, a: x.softmax(0),
}
FORMULAS = LLVM_FORMULAS | ONNX_FORMULAS | EAGER_FORMULAS | CROSS_ROOT_FORMULAS


def perturb_weights(model):
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.3)


@pytest.mark.parametrize("root_count", [1, 4, 19])
@pytest.mark.parametrize("name", FORMULAS)
def test_results_match_eager_search(name, root_count, capfd):
    model = Model(FORMULAS[name], root_count)
    searcher = lzapp.Searcher(model, RULE, compile=True)
    assert_matches_eager(searcher, model.root)
    if name not in CROSS_ROOT_FORMULAS:
        assert get_backend_class(searcher) is (
            LlvmBackend if name in LLVM_FORMULAS else OnnxBackend if name in ONNX_FORMULAS else None
        )
    perturb_weights(model)
    model.goals.normal_()
    model.norm.running_var *= 2
    assert_matches_eager(searcher, model.root)
    assert capfd.readouterr() == ("", "")


def step_optimizer(model):
    model(model.root.state, model.order).value.sum().backward()
    torch.optim.SGD(model.parameters(), 0.3).step()


WEIGHT_CHANGES = {
    "optimiser": step_optimizer,
    "load": lambda m: m.load_state_dict({k: 2 * v for k, v in m.state_dict().items()}),
    "numpy": lambda m: m.head.weight.detach().numpy().fill(0.2),
    "new data": lambda m: setattr(m.layer.weight, "data", torch.randn(WIDTH, WIDTH).T),
    "new layer": lambda m: setattr(m, "layer", nn.Linear(WIDTH, WIDTH)),
    "discount": lambda m: setattr(m, "discount", -0.5),
}
CALL_CHANGES = {
    "formula": lambda m: setattr(m, "formula", LLVM_FORMULAS["gru"]),
    "hook": lambda m: m.layer.register_forward_hook(lambda _, __, outputs: outputs * 3),
    "mode": lambda m: m.norm.train(),
    "index": lambda m: m.order.copy_(m.order.flip(0)),
}


@pytest.mark.parametrize("activation", [torch.tanh, torch.sin])
@pytest.mark.parametrize("name", WEIGHT_CHANGES | CALL_CHANGES)
def test_change_between_searches_takes_effect(name, activation):
    model = Model(lambda m, x, a: activation(m.norm(x)[:, m.order] + m.table(a)))
    searcher = lzapp.Searcher(model, RULE, compile=True)
    searcher(model.root)
    (workspace,) = searcher._workspaces.values()
    backend = workspace.compiled_step.backend
    (WEIGHT_CHANGES | CALL_CHANGES)[name](model)
    for _ in range(10):  # until the weights count as stable
        assert_matches_eager(searcher, model.root)
    assert backend and (workspace.compiled_step.backend is backend) == (name in WEIGHT_CHANGES)


@pytest.mark.parametrize("name", CROSS_ROOT_FORMULAS)
def test_zero_weights_do_not_hide_cross_root_dependence(name):
    model = Model(lambda m, x, a: x + m.conv.bias * CROSS_ROOT_FORMULAS[name](m, x, a))
    model.conv.bias.data.zero_()
    searcher = lzapp.Searcher(model, RULE, compile=True)
    searcher(model.root)
    perturb_weights(model)
    assert_matches_eager(searcher, model.root._replace(state=model.root.state * 50))


def test_recompilation_backs_off_while_step_keeps_changing():
    model = Model(lambda m, x, a: x * m.discount)
    searcher, backend_classes = lzapp.Searcher(model, RULE, compile=True), []
    for search_index in range(70):
        model.discount = 1 / (1 + min(search_index, 30))
        assert_matches_eager(searcher, model.root)
        backend_classes.append(get_backend_class(searcher))
    assert backend_classes[:30].count(LlvmBackend) <= 4 and backend_classes[-1] is LlvmBackend


def test_compilation_is_deferred_after_cache_eviction():
    table = create_random_model(0, ACTION_COUNT)
    searcher, backend_classes = lzapp.Searcher(table.step, RULE, compile=True), []
    for root_count in [*range(1, 12), *[12] * 9]:
        assert_matches_eager(searcher, table.create_root(range(root_count)))
        backend_classes.append(get_backend_class(searcher))
    assert backend_classes == [LlvmBackend] * 8 + [None] * 11 + [LlvmBackend]


@pytest.mark.parametrize("rule", [lzapp.Puct, lzapp.Gumbel])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_tabular_step_with_masks_and_terminal_states(rule, dtype):
    table = create_random_model(0, 5, (0.9, -1.0, 0.0), masked=True)
    table = table._replace(next_state=table.next_state.to(dtype))
    searcher = lzapp.Searcher(table.step, rule(simulations=30), compile=True)
    for _ in range(2):
        assert_matches_eager(searcher, table.create_root(range(21)))
        table.next_state.copy_(table.next_state.flip(0))
    assert get_backend_class(searcher) is LlvmBackend


class WalkState(NamedTuple):
    position: torch.Tensor
    visited: torch.Tensor
    move_count: torch.Tensor


def step_walk(state, action):
    position, visited = (
        state.position + action,
        state.visited | functional.one_hot(action, ACTION_COUNT).bool(),
    )
    is_done, parity = visited.all(1), position % 2
    next_state = WalkState(position, visited, state.move_count + 1)
    return lzapp.Step(next_state, visited * 0.5, parity, action == 1, 0.9 * ~is_done, ~visited)


@pytest.mark.parametrize(("position", "move_count"), [(2**24 - 2, 0), (2**40 + 1, 0), (0, 255)])
def test_large_and_wrapping_integers_are_exact(position, move_count):
    start = WalkState(
        torch.arange(3), torch.zeros(3, ACTION_COUNT).bool(), torch.zeros(3, dtype=torch.uint8)
    )
    searcher = lzapp.Searcher(step_walk, lzapp.Puct(simulations=20), compile=True)
    assert_matches_eager(searcher, create_root(start))
    assert get_backend_class(searcher) is LlvmBackend
    large_root = create_root(
        WalkState(start.position + position, start.visited, start.move_count + move_count)
    )
    actual, expected = (
        search(large_root, False, keep_tree=True).tree.state
        for search in (searcher, lzapp.Searcher(step_walk, searcher.rule))
    )
    assert_close(actual, expected, atol=0, rtol=0)
    assert get_backend_class(searcher) is LlvmBackend


@pytest.mark.parametrize("activation", [torch.tanh, torch.sin])
def test_errors_match_eager_search(activation):
    model = Model(
        lambda m, x, a: activation(x + m.table.weight[a * (1 + 9 * (x[:, 0].abs() > 99))])
    )
    searcher = lzapp.Searcher(model, RULE, compile=True)
    searcher(model.root)
    backend_class = get_backend_class(searcher)
    with pytest.raises(IndexError):
        searcher(model.root._replace(state=model.root.state * 1e6))
    model.head.bias.data[ACTION_COUNT] = math.nan
    with pytest.raises(lzapp.LzappError, match="NaN"):
        searcher(model.root)
    assert backend_class and get_backend_class(searcher) is backend_class

    def step_with_narrow_logits(state, action):
        return model(state, action)._replace(logits=state[:, :2])

    with pytest.raises(lzapp.LzappError, match=r"Step\.logits must be"):
        lzapp.Searcher(step_with_narrow_logits, RULE, compile=True)(model.root)


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr("lzapp.kernels.execution.threads.MIN_SHARD_MULTIPLY_ADDS", 1)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("name", "shard_count"), [("goal of each root", 3), ("sine", 3), ("mean", 0)]
)
def test_only_independent_roots_are_sharded_across_threads(name, shard_count, three_threads):
    model = Model(FORMULAS[name], 50)
    searcher = lzapp.Searcher(model, RULE, compile=True)
    for _ in range(2):
        assert_matches_eager(searcher, model.root)
        perturb_weights(model)
    (workspace,) = searcher._workspaces.values()
    assert torch.get_num_threads() == 3
    assert len(workspace._shards) == shard_count
