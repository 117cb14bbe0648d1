"""The interface through which collection, reanalysis and evaluation call an agent.

Shapes: B is the batch size, S the number of stacked frames, M the size of the recurrent state,
A the number of actions or of sampled candidates, and D the dimension of a continuous action.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class RecurrentState(NamedTuple):
    """What an agent with memory carries from one step to the next."""

    memory: Tensor  # [B, M]: zeros at an episode's start, where `action` is ignored
    action: Tensor  # the action that was executed, which may differ from the agent's


class AgentInput(NamedTuple):
    """A batch of states in which an agent acts."""

    observation: tuple[Tensor, ...]  # each part [B, S, ...], oldest frame first
    legal: Tensor | None = None  # bool [B, A], the action mask
    position: Tensor | None = None  # [B, ...], the true state of a game
    step: Tensor | None = None  # int64 [B], the number of actions so far in the episode
    recurrent_state: RecurrentState | None = None  # None means that of an episode's start

    @property
    def batch_size(self) -> int:
        """B, the number of states."""
        return self.observation[0].shape[0]

    def with_recurrent_state(self, state: RecurrentState | None) -> "AgentInput":
        """Return a copy with the previous step's `state`, zeroed where an episode starts."""
        if state is None:
            return self
        assert self.step is not None
        memory = state.memory * (self.step > 0)[:, None]
        return self._replace(recurrent_state=state._replace(memory=memory))


class PolicyOutput(NamedTuple):
    """An agent's actions, and the results of its search."""

    action: Tensor  # int64 [B], or [B, D] in [-1, 1]
    policy: Tensor  # [B, A]
    search_value: Tensor  # [B], in the environment's reward units
    value: Tensor  # [B], the network's estimate before search
    candidates: Tensor | None = None  # [B, A, D]
    memory: Tensor | None = None  # [B, M], updated with the current observation

    def get_recurrent_state(self, action: Tensor) -> RecurrentState | None:
        """Return the state for the step after `action`, or None if the agent has no memory."""
        return None if self.memory is None else RecurrentState(self.memory, action)


class Policy(Protocol):
    """Anything that selects actions: an agent, a team, an opponent or a baseline."""

    def select_actions(
        self,
        agent_input: AgentInput,
        explore: bool = False,
        generator: torch.Generator | None = None,
    ) -> PolicyOutput:
        """Return an action for each state, with noise from `generator` if `explore` is set."""
        ...


class Actors(NamedTuple):
    """The policies that collect experience, one for each learner."""

    policies: tuple[Policy, ...]
    weight_versions: tuple[int, ...]
    # Maps the policies' outputs and the index of the vector step to one batch of actions.
    merge_actions: Callable[[Sequence[PolicyOutput], int], Tensor]

    def run_policies(
        self,
        agent_input: AgentInput,
        recurrent_states: Mapping[int, RecurrentState],
        generator: torch.Generator,
    ) -> tuple[PolicyOutput, ...]:
        """Return each policy's exploring output. `recurrent_states` is keyed by policy index."""
        outputs = []
        for index, policy in enumerate(self.policies):
            policy_input = agent_input.with_recurrent_state(recurrent_states.get(index))
            outputs.append(policy.select_actions(policy_input, True, generator))
        return tuple(outputs)
