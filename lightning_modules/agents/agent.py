"""The public interface of all agents, implemented on top of `select_actions`. B rows."""

from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor

from lzapp.datamodules.games.game import Game
from lzapp.datamodules.policy import AgentInput, PolicyOutput, RecurrentState
from lzapp.datamodules.spaces.spaces import Spaces, find_action_mask
from lzapp.errors import require
from lzapp.kernels.execution.locks import ForkSafeLock
from lzapp.lightning_modules.agents.episode_state import (
    EpisodeState,
    EpisodeStore,
    ThreadLocalEpisodeStore,
)
from lzapp.lightning_modules.agents.input_parsing import parse_action_mask, parse_positions

# Set within `select_interactively`. It reaches the members of a team and a subclass's callees.
is_interactive = ContextVar("is_interactive", default=False)


class Agent:
    """The base class of agents. It keeps the frame stack and memory of one episode per thread.

    For a game, an observation is the position itself. Methods raise LzappError for an observation,
    mask or action that does not match the spaces.
    """

    memory_size = 0  # `select_actions` takes and returns the memory, but does not store it

    def __init__(self, spaces: Spaces, game: Game | None) -> None:
        self.spaces = spaces
        self.game = game
        self.data_config: dict[str, Any] = {}  # the run's `data` settings; untrusted built-in types
        self.lock = ForkSafeLock()  # guards the state that `select_actions` modifies
        self._episode_store: EpisodeStore = ThreadLocalEpisodeStore()
        self._example_position = game.initial(1, torch.Generator())[0].numpy() if game else None

    def select_actions(
        self,
        agent_input: AgentInput,
        explore: bool = False,
        generator: torch.Generator | None = None,
    ) -> PolicyOutput:
        """Return the actions and search results for a batch, without recording an episode step.

        Args:
            agent_input: The encoded observations, masks and recurrent states.
            explore: Whether to add exploration noise.
            generator: The source of that noise.
        """
        raise NotImplementedError

    def select_interactively(self, agent_input: AgentInput, explore: bool = False) -> PolicyOutput:
        """Call `select_actions` for a user who waits. A single row is searched for low latency."""
        token = is_interactive.set(agent_input.batch_size == 1)
        try:
            return self.select_actions(agent_input, explore)
        finally:
            is_interactive.reset(token)

    def update_recurrent_state(self, agent_input: AgentInput) -> Tensor:
        """Return the memory [B, memory_size] that `select_actions` would, without a search."""
        raise NotImplementedError

    def create_initial_recurrent_state(
        self, row_count: int, device: torch.device | None = None
    ) -> RecurrentState:
        """Return the recurrent state at the start of an episode."""
        action = self.spaces.actions.create_zeros(row_count).to(device)
        return RecurrentState(torch.zeros(row_count, self.memory_size, device=device), action)

    @property
    def is_stateful(self) -> bool:
        """Whether the agent must receive every step of an episode, in order."""
        return self.spaces.frame_stack > 1 or self.memory_size > 0

    def session(self) -> Self:
        """Return an agent that shares these networks and has a separate episode, on any thread."""
        session = object.__new__(type(self))
        vars(session).update(vars(self), _episode_store=EpisodeStore())
        return session

    def __copy__(self) -> Self:
        return self.session()

    def reset(self, finished: Any = None) -> None:
        """Start a new episode, or with a mask `finished` [B] only in those rows of the batch."""
        if finished is None:
            self._episode_store.start_episode()
        elif episode := self._get_episode():
            episode.reset_rows(finished)

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """Return the best action for one observation, in the environment's action space."""
        output = self._plan_and_record(self.prepare_input(observation, action_mask, batched=False))
        return self.spaces.actions.decode_first(output.action)

    def plan(
        self, observations: Any, action_mask: Any = None, explore: bool = False
    ) -> PolicyOutput:
        """Search from a batch of observations. The result's `action` is in the environment's
        space.
        """
        output = self._plan_and_record(self.prepare_input(observations, action_mask), explore)
        return output._replace(action=self.spaces.actions.decode(output.action))  # type: ignore[arg-type]

    def took(self, action: Any) -> None:
        """Record the executed action, or batch of them, if it differs from the agent's choice.

        Only an agent with memory uses it.
        """
        if self.memory_size and (episode := self._get_episode()):
            episode.record_action(self.spaces.actions.encode(action))

    def perceive(
        self, observation: Any, action_mask: Any = None, batched: bool = True
    ) -> AgentInput:
        """Add observations to the episode without a search, and return the encoded input."""
        agent_input = self.prepare_input(observation, action_mask, batched)
        memory = self.update_recurrent_state(agent_input) if self.memory_size else None
        self._record_step(agent_input, memory)
        return agent_input

    def prepare_input(
        self, observation: Any, action_mask: Any = None, batched: bool = True
    ) -> AgentInput:
        """Return the input for `select_actions`, without modifying the episode."""
        if self.game and self._example_position is not None:
            agent_input = parse_positions(self.game, self._example_position, observation, batched)
        else:
            frames = self.spaces.encode(observation, batched)
            episode = self._get_episode()
            require(frames[0].shape[0], "The batch of observations is empty.")
            if episode:
                agent_input = episode.create_agent_input(frames, self.spaces.frame_stack)
            else:
                agent_input = AgentInput(tuple(frame[:, None] for frame in frames))
            if action_mask is None and not self.spaces.actions.continuous:
                action_mask = find_action_mask(observation)
        if action_mask is None:
            return agent_input
        legal = parse_action_mask(self.spaces.actions, action_mask, agent_input.batch_size)
        return agent_input._replace(
            legal=legal if agent_input.legal is None else legal & agent_input.legal
        )

    def _plan_and_record(self, agent_input: AgentInput, explore: bool = False) -> PolicyOutput:
        output = self.select_interactively(agent_input, explore)
        # Record after the search, so that a call that raises leaves the episode unchanged.
        self._record_step(agent_input, output.memory, output.action)
        return output

    def _record_step(
        self, agent_input: AgentInput, memory: Tensor | None, action: Tensor | None = None
    ) -> None:
        if episode := self._get_episode():
            episode.frame_stacks = agent_input.observation
            episode.reset_mask = None
            if memory is not None:  # clone, since the caller may modify the output
                episode.memory = memory.clone()
                episode.action = None if action is None else action.clone()

    def _get_episode(self) -> EpisodeState | None:
        """Return the caller's episode, or None if the agent is stateless."""
        return self._episode_store.acquire_episode() if self.is_stateful else None
