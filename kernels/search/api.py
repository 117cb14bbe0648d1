"""Batched tree search over any PyTorch model."""

import threading
from typing import Any

import torch
from torch import Tensor

from lzapp.kernels.search.records import Found, Root, StepFunction, flatten_state
from lzapp.kernels.search.rules import SelectionRule
from lzapp.kernels.search.workspace import Workspace

MAX_CACHED_SHAPES = 8  # a Searcher evicts its oldest buffers beyond this many batch shapes
MAX_CACHED_BYTES = 2**26  # `search` keeps buffers up to this size for its next call
_searcher_cache = threading.local()


def search(
    root: Root,
    step: StepFunction,
    rule: SelectionRule,
    explore: bool = True,
    *,
    generator: torch.Generator | None = None,
    keep_tree: bool = False,
) -> Found:
    """Run one tree search from each of B roots.

    Args:
        root: The states, logits [B, A] and values [B] of the roots.
        step: Maps states and actions [B * L] to a `Step`, where L is `rule.parallel_leaves` and
            row i belongs to root i // L. Its arguments are reused buffers.
        rule: The selection rule and simulation count.
        explore: Whether to add the rule's noise at the root.
        generator: The source of that noise; by default PyTorch's global generator.
        keep_tree: Whether to return a copy of the trees.

    Raises:
        LzappError: For a wrong shape, NaN or infinity, or a node without a legal action.
    """
    # It is removed from the cache, since `step` may itself search.
    searcher = vars(_searcher_cache).pop("searcher", None)
    if searcher is None or searcher.rule != rule:
        searcher = Searcher(step, rule)
    searcher.step = step
    found = searcher(root, explore, generator=generator, keep_tree=keep_tree)
    if searcher.nbytes <= MAX_CACHED_BYTES:
        _searcher_cache.searcher, searcher.step = searcher, None
    return found


class Searcher:
    """A search that caches its buffers, and optionally a compiled `step`, for each batch shape.

    Args:
        step: As for `search`.
        rule: As for `search`.
        cuda_graph: Whether to capture each search on CUDA as a graph. `step` must then be pure and
            never synchronise with the host, and its weights must change in place.
        compile: Implies `cuda_graph`. On the CPU it compiles a pure `step` where possible.
    """

    def __init__(
        self,
        step: StepFunction,
        rule: SelectionRule,
        cuda_graph: bool = False,
        *,
        compile: bool = False,
    ) -> None:
        self.step, self.rule = step, rule
        self.cuda_graph, self.compile = cuda_graph or compile, compile
        self._workspaces: dict[Any, Workspace] = {}
        self._cache_evicted = False  # if so, a compilation may be evicted before it pays off

    @property
    def nbytes(self) -> int:
        """The size of the cached trees and states."""
        return sum(workspace.nbytes for workspace in self._workspaces.values())

    def __call__(
        self,
        root: Root,
        explore: bool = True,
        *,
        generator: torch.Generator | None = None,
        keep_tree: bool = False,
        temperature: Tensor | float | None = None,
    ) -> Found:
        """Search as `search` does. `temperature`, a number or [B], scales the sampling noise."""
        states = flatten_state(root.state)
        layouts = [(state.shape, state.dtype, state.device) for state in states]
        key = (root.logits.shape, root.logits.device, type(root.state), *layouts)
        if (workspace := self._workspaces.get(key)) is None:
            if len(self._workspaces) == MAX_CACHED_SHAPES:
                del self._workspaces[next(iter(self._workspaces))]
                self._cache_evicted = True
            workspace = self._workspaces[key] = Workspace(root, self.rule)
        with torch.inference_mode():
            root = Root(states, *workspace.convert_root(root))
            workspace.sample_noise(explore, generator, temperature)
            try:
                if self.cuda_graph and root.logits.is_cuda:
                    workspace.run_cuda_graph(root, self.step)
                elif self.compile and workspace.is_cpu:
                    workspace.run_compiled(root, self.step, keep_tree, self._cache_evicted)
                else:
                    workspace.run_simulations(root, self.step, keep_tree)
            except Exception as error:
                if (count := self.rule.parallel_leaves) > 1:
                    error.add_note(
                        f"With parallel_leaves={count}, step receives and returns {count} rows for "
                        f"each root. Expand per-root tensors with repeat_interleave({count}, 0)."
                    )
                raise
        return workspace.get_results(keep_tree)
