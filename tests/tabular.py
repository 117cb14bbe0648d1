"""Tabular models for testing search without a network. S states, A actions, B roots."""

import dataclasses
import threading
from typing import NamedTuple

import torch

import lzapp


class TabularModel(NamedTuple):
    """A deterministic MDP with a prior and a value estimate for each state."""

    next_state: torch.Tensor  # [S, A]
    reward: torch.Tensor  # [S, A]
    discount: torch.Tensor  # [S, A]
    logits: torch.Tensor  # [S, A]
    value: torch.Tensor  # [S]
    legal: torch.Tensor | None = None  # [S, A]
    chance: torch.Tensor | None = None  # [S]

    def to(self, device):
        return TabularModel(*(None if array is None else array.to(device) for array in self))

    def create_root(self, states, legal=None):
        states = torch.as_tensor(states, device=self.value.device).to(self.next_state.dtype)
        if legal is None and self.legal is not None:
            legal = self.legal[states]
        legal = None if legal is None else torch.as_tensor(legal, device=states.device).bool()
        return lzapp.Root(states, self.logits[states], self.value[states], legal)

    def step(self, state, action):
        child = self.next_state[state, action]
        edge = self.reward[state, action], self.discount[state, action]
        masks = (None if mask is None else mask[child] for mask in (self.legal, self.chance))
        return lzapp.Step(child, self.logits[child], self.value[child], *edge, *masks)


def create_random_model(seed, actions, discounts=(0.9,), states=40, masked=False):
    """Return a random model. Each edge draws one of `discounts`."""
    generator = torch.Generator().manual_seed(seed)
    edges = (states, actions)
    legal = torch.rand(edges, generator=generator) < 0.6
    legal[range(states), torch.randint(actions, (states,), generator=generator)] = True
    return TabularModel(
        next_state=torch.randint(states, edges, generator=generator),
        reward=torch.randn(edges, generator=generator),
        discount=torch.tensor(discounts)[torch.randint(len(discounts), edges, generator=generator)],
        logits=torch.randn(edges, generator=generator),
        value=torch.randn(states, generator=generator),
        legal=legal if masked else None,
    )


def create_bandit(rewards, logits=None, discount=0.0):
    """One state, in which each action gives its entry of `rewards`."""
    reward = torch.tensor([rewards], dtype=torch.float32)
    logits = torch.zeros_like(reward) if logits is None else torch.tensor([logits]).float()
    return TabularModel(reward.long() * 0, reward, reward * 0 + discount, logits, torch.zeros(1))


def use_interpreter(monkeypatch):
    """Send CPU tensors to the Triton kernel, with a searcher cache that Numba has not used."""
    monkeypatch.setattr("lzapp.kernels.search.workspace.uses_triton", lambda device: True)
    monkeypatch.setattr("lzapp.kernels.search.api._searcher_cache", threading.local())

    import triton.language as tl
    from triton.runtime import interpreter

    def patch_once(function, patch=interpreter._patch_lang):
        """Patching the language again at each call within a kernel takes half of the time."""
        if tl.core.is_builtin(tl.where) or tl.core.is_builtin(tl.core.where):
            return patch(function)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    # The overflow check computes each integer operation again, and asserts only in debug mode.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)

    def get_numpy_dtype(dtype, lookup=interpreter._get_np_dtype, cache={}):  # noqa: B006
        """The interpreter builds its table of all dtypes again in each lookup."""
        name = dtype.scalar.name
        return cache[name] if name in cache else cache.setdefault(name, lookup(dtype))

    monkeypatch.setattr(interpreter, "_get_np_dtype", get_numpy_dtype)
