"""The base class of agents that search with a network: frozen weights, threads, temperature."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from lzapp.configs.model_settings import SearchSettings
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.policy import AgentInput, PolicyOutput
from lzapp.datamodules.pytree import tree_concatenate, tree_index, tree_map
from lzapp.kernels.execution.cpu_runner import CpuRunner
from lzapp.kernels.execution.cuda_graphs import CudaRunner
from lzapp.kernels.execution.devices import uses_triton
from lzapp.kernels.execution.locks import ForkSafeLock
from lzapp.kernels.execution.runner import Runner
from lzapp.kernels.execution.threads import count_shards, run_in_threads, split_rows
from lzapp.kernels.search.records import Found
from lzapp.kernels.search.rules import Temperature
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.networks.component_guard import copy_extra_state
from lzapp.lightning_modules.networks.components import are_capturable
from lzapp.lightning_modules.networks.network import Network
from lzapp.lightning_modules.networks.python_state import PythonState, has_user_code

MAX_PESSIMISM = 0.25  # the largest fraction by which exploration may lower a positive value


class TreeSearch:
    """One thread's search: a `Searcher`, its step function and its buffers."""

    def run_search(
        self,
        agent_input: AgentInput,
        explore: bool,
        generator: torch.Generator | None,
        temperature: Temperature,
        keep_tree: bool = False,
    ) -> tuple[PolicyOutput, Found]:
        """Search from each row of `agent_input`. All values are in units of the return scale."""
        raise NotImplementedError

    def on_weights_changed(self) -> None:
        """Discard or update whatever was computed from the agent's previous weights."""
        raise NotImplementedError


class SearchAgent(Agent):
    """An agent that searches with a frozen copy of a network.

    Args:
        network: The network to copy.
        settings: The search settings.
        game: The rules, for an agent of a `Game`.
        autocast: The dtype for mixed precision on a GPU, if any.
    """

    def __init__(
        self,
        network: Network,
        settings: SearchSettings,
        game: Game | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        super().__init__(network.env_spaces, game)
        self.network = network.create_frozen_copy()
        # The discount of `settings` may differ from that of training.
        self.network.value_support.horizon = settings.effective_horizon
        self.settings, self.autocast = settings, autocast
        self.device = self.network.value_support.scale.device
        self.is_cpu = self.device.type == "cpu"
        self.return_scale = self.network.value_support.return_scale
        self.pessimism = self.compute_pessimism()
        if autocast and self.device.type == "cuda":  # cast once, not in every simulation
            for layer in self.network.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    layer.to(autocast)
        # Without user code, these tensors are the network's whole state and are never replaced.
        self._weights = (
            {} if has_user_code(self.network) else self.network.state_dict(keep_vars=True)
        )
        self.progress = 0.0  # of training, for the temperature schedule
        self.thread_count: int | None = None  # for a large batch; by default PyTorch's
        self._runners: list[Runner] = []
        self._tree_searches: list[TreeSearch] = []
        self._clone_searches: list[TreeSearch] = []
        self._clone_lock = ForkSafeLock()
        self.multiply_adds = 0  # multiply-adds of one model call for one root
        # Whether the kernel splits a batch among threads. Without convolutions the roots are cheap.
        self.has_threaded_kernel = False

    def __getstate__(self) -> dict[str, Any]:
        # Searches hold addresses, and are created on demand.
        return vars(self) | {"_tree_searches": [], "_clone_searches": []}

    def clone_for_thread(self, thread_count: int) -> Self:
        """Return an agent that shares these weights and can search at the same time as this one.

        It splits large batches among `thread_count` threads.
        """
        clone = self.session()
        clone.lock, clone._tree_searches = self._clone_lock, self._clone_searches
        clone.thread_count = thread_count
        return clone

    def _create_tree_search(self) -> TreeSearch:
        raise NotImplementedError

    def _create_runner(self, module: nn.Module, *components: nn.Module) -> Runner:
        """Return a runner for `module`, which calls the replaceable `components`."""
        if self.is_cpu:
            # The user's encoder may be too large to convert for each new set of weights.
            encoder = self.network.representation
            is_eager = encoder in components and not are_capturable(encoder)
            reason = "the encoder does not set capturable = True"
            self._runners.append(Runner(module, None, reason) if is_eager else CpuRunner(module))
        elif self.device.type == "cuda" and are_capturable(*components):
            fuse = self.settings.compile and uses_triton(self.device)
            self._runners.append(CudaRunner(module, self.autocast, fuse))
        else:
            is_cuda = self.device.type == "cuda"
            reason = "a component does not set capturable = True" if is_cuda else ""
            self._runners.append(Runner(module, self.autocast, reason))
        return self._runners[-1]

    def describe_backend(self) -> str:
        """Return the back ends of the tree and of each network function that search has called."""
        tree = "Triton" if uses_triton(self.device) else "Numba"
        names = {
            "InitialInference": "root",
            "SearchStep": "model",
            "StochasticSearchStep": "model",
            "PolicyValueInference": "network",
        }
        runners = [
            f"{names[module_name]}: {backend}"
            for runner in self._runners
            if (module_name := type(runner.module).__name__) in names
            and (backend := runner.describe_backend())
        ]
        return "; ".join([f"tree: {tree}", *runners])

    def _count_multiply_adds(self, *modules: nn.Module) -> None:
        latent = self.network.representation.latent_shape
        cell_count = latent[1] * latent[2] if len(latent) == 3 else 1
        weights = [weight for module in modules for weight in module.parameters()]
        self.multiply_adds = sum(w.numel() * (cell_count if w.ndim == 4 else 1) for w in weights)

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Load a state_dict of the network, including any extra state, between two searches."""
        network = self.network
        with self._clone_lock, self.lock:
            state = None
            if self._weights.keys() == weights.keys():  # many times faster than `load_state_dict`
                sources = [weights[name] for name in self._weights]
                with torch.no_grad():
                    torch._foreach_copy_(list(self._weights.values()), sources)
            else:
                state = PythonState(network, "network") if has_user_code(network) else None
                network.load_state_dict(copy_extra_state(weights))  # in place, for CUDA graphs
            if state and not state.is_unchanged():  # traces hold Python values as constants
                for runner in self._runners:
                    runner.discard_traces()
                if not self.is_cpu:  # they hold CUDA graphs of whole searches
                    self._tree_searches.clear()
                    self._clone_searches.clear()
            self.return_scale.copy_(self.network.value_support.return_scale)
            self.pessimism.copy_(self.compute_pessimism())
            listeners: list[Runner | TreeSearch] = [*self._runners, *self._tree_searches]
            for listener in [*listeners, *self._clone_searches]:
                listener.on_weights_changed()

    def get_search_value(self, found: Found) -> Tensor:
        """Return the value [B] of each root, as `settings.value` defines it.

        The mean over simulations includes exploratory actions, so it is lower near terminal states.
        That keeps an agent away from them where values are otherwise flat. Where every step has a
        cost, it would only cause detours, so "wary" limits the penalty to a part of a positive
        value.
        """
        if self.settings.value == "wary":
            max_penalty = self.pessimism * found.policy_value.relu()
            return found.value.maximum(found.policy_value - max_penalty)
        return found.value if self.settings.value == "mean" else found.policy_value

    def compute_pessimism(self) -> Tensor:
        """Return the largest fraction by which the "wary" value may be below the policy's."""
        return MAX_PESSIMISM * self.network.value_support.has_terminated

    def get_tree_search(self, index: int = 0) -> TreeSearch:
        """Return the search of the shard `index`, and create it if necessary."""
        while len(self._tree_searches) <= index:
            self._tree_searches.append(self._create_tree_search())
        return self._tree_searches[index]

    def select_actions(
        self,
        agent_input: AgentInput,
        explore: bool = False,
        generator: torch.Generator | None = None,
    ) -> PolicyOutput:
        """Search from each row of `agent_input`. With `explore`, `generator` draws the noise."""
        with self.lock:  # searches share their buffers
            return self._search_batch(agent_input, explore, generator)

    def _search_batch(
        self, agent_input: AgentInput, explore: bool, generator: torch.Generator | None
    ) -> PolicyOutput:
        row_count = agent_input.batch_size
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self._search_batch(agent_input, explore, generator)
        if self.is_cpu and (shard_count := self._count_shards(row_count)) > 1:
            output = self._search_in_threads(shard_count, agent_input, explore, generator)
        elif self.device.type == "cuda" and row_count & (row_count - 1):
            # Powers of two bound the number of graphs to capture.
            padded = tree_index(
                agent_input,
                torch.arange(1 << row_count.bit_length(), device=agent_input.observation[0].device)
                % row_count,
            )
            output = tree_index(self._search_shard(0, padded, explore, generator), slice(row_count))
        else:
            output = self._search_shard(0, agent_input, explore, generator)
        scale = self.return_scale if self.is_cpu else self.return_scale.to(output.value.device)
        output = PolicyOutput(
            *output[:2], output.search_value * scale, output.value * scale, *output[4:]
        )
        input_device = agent_input.observation[0].device
        return (
            output
            if output.value.device == input_device
            else tree_map(lambda t: t.to(input_device), output)
        )

    def _count_shards(self, row_count: int) -> int:
        if self.has_threaded_kernel:
            return 1
        return count_shards(row_count, self.multiply_adds, self.thread_count)

    def _search_in_threads(
        self,
        shard_count: int,
        agent_input: AgentInput,
        explore: bool,
        generator: torch.Generator | None,
    ) -> PolicyOutput:
        self.get_tree_search(shard_count - 1)
        seeds = (
            torch.randint(2**31, (shard_count,), generator=generator).tolist() if explore else []
        )
        shard_rows = split_rows(agent_input.batch_size, shard_count)

        def search(index: int) -> PolicyOutput:
            shard_generator = torch.Generator().manual_seed(seeds[index]) if explore else None
            return self._search_shard(
                index, tree_index(agent_input, shard_rows[index]), explore, shard_generator
            )

        return tree_concatenate(run_in_threads(search, shard_count))

    def _search_shard(
        self, index: int, agent_input: AgentInput, explore: bool, generator: torch.Generator | None
    ) -> PolicyOutput:
        temperature = self._get_temperature(agent_input) if explore else None
        return self.get_tree_search(index).run_search(agent_input, explore, generator, temperature)[
            0
        ]

    def _get_temperature(self, agent_input: AgentInput) -> Temperature:
        settings = self.settings
        temperature, final_temperature = settings.temperature, settings.final_temperature
        if final_temperature is not None and self.progress >= 0.5:
            temperature = (
                final_temperature
                if self.progress >= 0.75
                else (temperature * final_temperature) ** 0.5
            )
        if settings.temperature_moves is None or agent_input.step is None:
            return temperature
        return temperature * (agent_input.step < settings.temperature_moves)
