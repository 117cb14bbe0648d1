"""Search speed: lzapp beside mctx, with the same weights on the same cores.

    python benchmarks/search.py [--device cuda] [--models mlp lstm] [--roots 8 256] [--csv FILE]

Models: `plain` is a four-layer MLP called as an ordinary PyTorch `step` through `lzapp.search`,
and `compiled` is the same `step` in a `Searcher` with `compile=True`.
`mlp`, `lstm` and `conv` are agents' networks, searched as agents search them. The floor makes the
same network calls with no tree, on the fastest of PyTorch, ONNX Runtime and XLA. Every search
starts from latent states and explores. Figures are thousands of simulations per second.
"""

import argparse
import csv
import functools
import importlib.util
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

import lzapp
from lzapp.configs.model_settings import ModelSettings
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.kernels.execution.cuda_graphs import CudaGraph
from lzapp.kernels.execution.onnx_backend import OnnxBackend, embed_weights, trace_onnx
from lzapp.kernels.execution.runner import BoundModel, Runner
from lzapp.lightning_modules.agents.muzero import MuZeroAgent
from lzapp.lightning_modules.networks.network import Network

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

DISCOUNT, CANDIDATES, MIN_RANGE = 0.99, 16, 0.01
ATARI = {"spatial": True, "channels": 64, "blocks": 1, "head_blocks": 1, "hidden": 32}
NETWORKS = {
    "mlp": {"prefix_horizon": 1},
    "lstm": {"prefix_horizon": 5},
    "conv": ATARI | {"lstm_width": 512, "prefix_horizon": 5, "bins": 601, "action_width": 16},
    "lightzero": {"width": 128, "hidden": 256, "lstm_width": 128, "bins": 41},
}
CUSTOM_STEP_MODELS = ("plain", "compiled")
Run = Callable[[], object]


class PlainModel(nn.Module):
    def __init__(self, action_count: int, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(action_count, width))
        self.layers = nn.ModuleList(
            nn.Linear(width, n) for n in (width, width, width, action_count)
        )
        self.value, self.reward = (nn.Parameter(torch.randn(width) / 8) for _ in range(2))
        layers = [(layer.weight, layer.bias) for layer in self.layers]
        self.weights = (self.embedding, *layers, self.value, self.reward)

    def forward(self, action: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        embedding, first, second, third, policy, value, reward = self.weights
        state = linear(state, *first) + embedding.index_select(0, action)
        state = linear(state.relu(), *second).tanh()
        hidden = linear(state, *third).relu()
        return linear(hidden, *policy), hidden @ value, hidden @ reward, state


class IdentityEncoder(nn.Module):
    def forward(self, observation: Sequence[Tensor]) -> Tensor:
        return observation[0]


def create_network(model: str, action_count: int) -> tuple[Network, ModelSettings]:
    shape = (64, 6, 6) if model == "conv" else (4,)
    spaces = Spaces.from_gym_spaces(gym.spaces.Box(0, 1, shape), gym.spaces.Discrete(action_count))
    search = {"discount": DISCOUNT, "candidates": CANDIDATES, "min_range": MIN_RANGE}
    settings = ModelSettings.resolve(
        {"network": NETWORKS[model] | {"min_return": 1.0}, "search": search}
    )
    network = Network(spaces, settings).eval()
    for layer in network.modules():  # heads start at zero, which would make every tree alike
        if isinstance(layer, nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    return network, settings


class SearchBenchmark:
    """One model, number of actions and number of roots."""

    def __init__(
        self, model: str, action_count: int, root_count: int, device: torch.device, fuse: bool
    ) -> None:
        torch.manual_seed(0)
        self.model, self.root_count, self.device, self.fuse = model, root_count, device, fuse
        if model in CUSTOM_STEP_MODELS:
            self.step_module: nn.Module = PlainModel(action_count).to(device).eval()
            self.state: tuple[Tensor, ...] = (torch.randn(root_count, 64, device=device).tanh(),)
        else:
            self.network, self.settings = create_network(model, action_count)
            agent = MuZeroAgent(self.network.to(device), self.settings.search)
            latent = torch.randn(
                root_count, *self.network.representation.latent_shape, device=device
            )
            if latent.ndim == 4 and latent.is_cuda:  # as the encoder gives it
                latent = latent.contiguous(memory_format=torch.channels_last)
            self.step_module = agent.search_step
            self.state = agent.search_step.recurrent.create_initial_state(latent).to_tensors()
        self.action = torch.zeros(root_count, dtype=torch.int64, device=device)
        self.logits, self.value, *_ = Runner(self.step_module)(self.action, *self.state)
        self.forward = torch.compile(self.step_module) if fuse else self.step_module.forward

    def create_lzapp_search(self, rule: str, simulations: int) -> Run:
        if self.model not in CUSTOM_STEP_MODELS:
            overrides = {"rule": rule, "simulations": simulations, "compile": self.fuse}
            agent = MuZeroAgent(self.network, self.settings.search.with_overrides(overrides))
            agent.network.representation = IdentityEncoder()  # type: ignore[assignment]
            return functools.partial(agent.select_actions, AgentInput(self.state[:1]), True)
        discount, run_model = torch.full_like(self.value, DISCOUNT), self.forward

        def step(state: Tensor, action: Tensor) -> lzapp.Step:
            logits, value, reward, state = run_model(action, state)
            return lzapp.Step(state, logits, value, reward, discount)

        rule_class = lzapp.Puct if rule == "puct" else lzapp.Gumbel
        root = lzapp.Root(self.state[0], self.logits, self.value)
        if self.model == "compiled" or self.device.type == "cuda":
            searcher = lzapp.Searcher(step, rule_class(simulations=simulations), compile=True)
            return functools.partial(searcher, root)
        return functools.partial(lzapp.search, root, step, rule_class(simulations=simulations))

    @functools.cached_property
    def jax_model(self) -> tuple[Callable[..., Any], Any, Any]:
        import jax
        from onnx_to_jax import convert_to_jax

        def convert(tensor: Tensor) -> Any:
            tensor = tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor
            return jax.device_put(tensor.cpu().numpy(), jax.devices(self.device.type)[0])

        inputs = (self.action, *self.state)
        expected = Runner(self.step_module)(*inputs)
        names = [
            [f"{side}{i}" for i in range(len(x))] for side, x in (("i", inputs), ("o", expected))
        ]
        function = convert_to_jax(
            embed_weights(trace_onnx(self.step_module, inputs, *names), self.step_module)
        )
        action, *state = map(convert, inputs)
        for lzapp_result, jax_result in zip(expected, function(action, *state), strict=True):
            np.testing.assert_allclose(jax_result, convert(lzapp_result), atol=0.02)
        return function, action, tuple(state)

    def create_mctx_search(self, rule: str, simulations: int) -> Run:
        import jax
        import mctx

        function, action, state = self.jax_model

        def step(_weights: Any, _key: Any, action: Any, state: Any) -> Any:
            logits, value, reward, *state = function(action, *state)
            discount = jax.numpy.full_like(value, DISCOUNT)
            step_fields = {
                "reward": reward,
                "discount": discount,
                "prior_logits": logits,
                "value": value,
            }
            return mctx.RecurrentFnOutput(**step_fields), tuple(state)

        policy, transform = mctx.muzero_policy, mctx.qtransform_by_parent_and_siblings
        if rule == "gumbel":
            policy, transform = mctx.gumbel_muzero_policy, mctx.qtransform_completed_by_mix_value

        @jax.jit
        def search(key: Any, root: Any) -> Any:
            qtransform = functools.partial(transform, epsilon=MIN_RANGE)
            found = policy((), key, root, step, simulations, qtransform=qtransform)
            return found.action, found.action_weights, found.search_tree.node_values[:, 0]

        logits, value, *_ = function(action, *state)
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state)
        key = jax.random.key(0)
        return lambda: jax.block_until_ready(search(key, root))

    def create_floors(self, call_count: int, with_jax: bool) -> dict[str, Run]:
        """Return, by back end, a function that calls the network `call_count` times."""
        inputs = (self.action, *self.state)

        @torch.inference_mode()
        def run_in_torch() -> None:
            for _ in range(call_count):
                self.forward(*inputs)

        floors: dict[str, Run] = {}
        if self.device.type == "cuda":
            floors["CUDA graph"] = CudaGraph(run_in_torch, (), self.device)
        else:
            floors["PyTorch"], runner = run_in_torch, OnnxBackend(self.step_module)
            runner.prepare(inputs)
            for threads in {1, min(torch.get_num_threads(), self.root_count)}:
                shards = zip(*(tensor.chunk(threads) for tensor in inputs), strict=True)
                runs = [runner.bind_inputs(*shard) for shard in shards]
                floors[f"ONNX Runtime x{threads}"] = functools.partial(
                    run_in_threads, runs, call_count
                )
        if with_jax:
            import jax

            function, action, state = self.jax_model

            def advance(state: Any, action: Any) -> Any:
                logits, value, reward, *state = function(action, *state)
                return tuple(state), (logits, value, reward)

            actions = jax.numpy.tile(action, (call_count, 1))
            loop = jax.jit(functools.partial(jax.lax.scan, advance))
            floors["XLA"] = lambda: jax.block_until_ready(loop(state, actions))
        return floors


POOL = ThreadPoolExecutor()


def run_in_threads(runs: Sequence[BoundModel], call_count: int) -> None:
    def repeat(binding: BoundModel) -> None:
        for _ in range(call_count):
            binding.run()

    list((POOL.map if runs[1:] else map)(repeat, runs))


def measure_seconds(run: Run, device: torch.device, min_seconds: float = 0.15) -> float:
    """Return the median time of at least three warm runs, which take `min_seconds` in total."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < min_seconds:
        started = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def measure_rates(options: argparse.Namespace) -> list[dict[str, Any]]:
    device, rows, with_jax = torch.device(options.device), [], has_mctx(options.device)
    print("model     roots actions  sims rule      lzapp     mctx    floor  vs mctx  of floor  by")
    for model, action_count, root_count in itertools.product(
        options.models, options.actions, options.roots
    ):
        torch.compiler.reset()
        benchmark = SearchBenchmark(model, action_count, root_count, device, options.compile)
        call_count = 4 if model == "conv" and device.type == "cpu" else 50
        floors = {
            k: measure_seconds(run, device) / call_count
            for k, run in benchmark.create_floors(call_count, with_jax).items()
        }
        fastest = min(floors, key=floors.__getitem__)
        for rule in options.rules:
            per_simulation = floors[fastest]
            for simulations in options.simulations:
                cell = f"{model:<9}{root_count:>6}{action_count:>8}{simulations:>6} {rule:<7}"
                if per_simulation * simulations > options.slowest:
                    print(f"{cell}  left out: one search would take over {options.slowest} s")
                    continue
                lzapp_seconds = measure_seconds(
                    benchmark.create_lzapp_search(rule, simulations), device
                )
                mctx_seconds = (
                    measure_seconds(benchmark.create_mctx_search(rule, simulations), device)
                    if with_jax
                    else np.nan
                )
                per_simulation = np.nanmax([lzapp_seconds, mctx_seconds]) / simulations
                floor = floors[fastest] * simulations
                rates = [
                    root_count * simulations / seconds / 1000
                    for seconds in (lzapp_seconds, mctx_seconds, floor)
                ]
                print(
                    cell + "".join(f"{rate:>9.1f}" for rate in rates),
                    f"{mctx_seconds / lzapp_seconds:>7.2f}x",
                    f"{lzapp_seconds / floor:>8.2f}x  {fastest}",
                    flush=True,
                )
                names = (
                    "model",
                    "roots",
                    "actions",
                    "simulations",
                    "rule",
                    "lzapp",
                    "mctx",
                    "floor",
                )
                values = (
                    model,
                    root_count,
                    action_count,
                    simulations,
                    rule,
                    *np.round(rates, 2).tolist(),
                )
                rows.append(dict(zip(names, values, strict=True)) | {"floor_by": fastest})
    return rows


def has_mctx(device: str) -> bool:
    if importlib.util.find_spec("mctx"):
        import jax

        if device == "cpu" or jax.default_backend() == "gpu":
            return True
    print(f"mctx is skipped: it is not installed, or its JAX cannot use {device}.")
    return False


def print_summary(rows: list[dict[str, Any]]) -> None:
    groups = {
        "8+ roots, up to 18 actions": lambda r: r["roots"] >= 8 and r["actions"] <= 18,
        "8+ roots, 362 actions": lambda r: r["roots"] >= 8 and r["actions"] == 362,
        "every size": lambda r: True,
    }
    for model, (name, is_selected) in itertools.product(CUSTOM_STEP_MODELS, groups.items()):
        if ratios := [
            r["lzapp"] / r["mctx"] for r in rows if r["model"] == model and is_selected(r)
        ]:
            print(
                f"{model}, {name}: {np.exp(np.log(ratios).mean()):.2f}x mctx "
                f"over {len(ratios)} cells, at worst {min(ratios):.2f}x"
            )
    for model in NETWORKS:
        if cells := [row for row in rows if row["model"] == model]:
            ratios = [row["lzapp"] / row["mctx"] for row in cells]
            meets_target = [
                r["lzapp"] >= 2 * r["mctx"] or r["lzapp"] * 1.15 >= r["floor"] for r in cells
            ]
            print(
                f"{model}: {np.exp(np.log(ratios).mean()):.2f}x mctx, at worst {min(ratios):.2f}x; "
                f"{sum(meets_target)} of {len(cells)} cells at 2x mctx or within 15% of the floor"
            )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", default=[*CUSTOM_STEP_MODELS, "mlp", "lstm", "conv"])
    parser.add_argument("--roots", nargs="+", type=int, default=[1, 8, 256, 1536])
    parser.add_argument("--actions", nargs="+", type=int, default=[2, 18, 362])
    parser.add_argument("--simulations", nargs="+", type=int, default=[16, 50, 200])
    parser.add_argument("--rules", nargs="+", default=["puct", "gumbel"])
    parser.add_argument("--slowest", type=float, default=1.0, help="seconds for one search")
    parser.add_argument("--compile", action="store_true", help="on CUDA, fuse lzapp's networks")
    parser.add_argument("--csv")
    options = parser.parse_args(arguments)
    rows = measure_rates(options)
    print_summary(rows)
    if options.csv:
        with open(options.csv, "w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
