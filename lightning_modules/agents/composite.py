"""Teams: a named group of agents that is itself an agent. M controllers, B rows."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self, get_args

import torch
from torch import Tensor

from lzapp.configs.model_settings import Decision
from lzapp.datamodules.policy import AgentInput, PolicyOutput, RecurrentState
from lzapp.datamodules.spaces.spaces import ActionSpec
from lzapp.errors import format_suggestion, require
from lzapp.lightning_modules.agents.agent import Agent

# The data settings that define the environment. `Spaces` covers frame_stack and sketch.
ENVIRONMENT_SETTINGS = ("env", "env_kwargs", "wrappers", "action_repeat", "max_episode_steps")


class DecisionRule:
    """Merges the actions that a team's controllers propose into one action.

    Args:
        members: The names of all members.
        actions: The action space.
        decision: How proposals are merged: one of `Decision`.
        decider: The member that acts if `decision` is "single".
        observers: The members that never act.

    Raises:
        LzappError: If the arguments are inconsistent.
    """

    def __init__(
        self,
        members: Sequence[str],
        actions: ActionSpec,
        decision: str,
        decider: str | None,
        observers: Collection[str],
    ) -> None:
        decisions = get_args(Decision)
        require(
            decision in decisions, f"Unknown decision '{decision}': use {', '.join(decisions)}."
        )
        for name in (*observers, decider):
            require(
                name is None or name in members,
                f"The team has no member '{name}'.{format_suggestion(str(name), members)}",
            )
        self.decision = decision
        self.controllers = [name for name in members if name not in observers]
        require(self.controllers, "A team needs at least one member who is not an observer.")
        require(decider not in observers, f"'{decider}' is an observer, and so cannot decide.")
        require(not decider or decision == "single", "A decider needs the decision 'single'.")
        if decision == "single":
            require(decider or len(self.controllers) == 1, "The decision 'single' needs a decider.")
            self.controllers = [decider] if decider else self.controllers
        require(decision != "vote" or not actions.continuous, "A vote needs discrete actions.")
        require(decision != "mean" or actions.continuous, "A mean needs continuous actions.")

    def get_active_members(self, turn: int) -> list[str]:
        """Return the members whose proposals are used on `turn`."""
        if self.decision == "round_robin":
            return [self.controllers[turn % len(self.controllers)]]
        return self.controllers

    def merge_actions(self, proposals: Sequence[Tensor]) -> Tensor:
        """Return the mean or the plurality vote of the active members' `proposals`, each [B,
        ...].
        """
        if len(proposals) == 1:
            return proposals[0]
        stacked = torch.stack(list(proposals))  # [M, B, ...]
        if self.decision == "mean":
            return stacked.mean(0)
        votes = (stacked[:, None] == stacked).sum(0)
        # Break ties by the lowest action.
        return stacked.masked_fill(votes < votes.amax(0), torch.iinfo(stacked.dtype).max).amin(0)


class Composite(Agent):
    """An agent that merges the decisions of `members`, which may be composites themselves.

    The other arguments are those of `DecisionRule`. Observers never search.

    Raises:
        LzappError: If the members differ in their spaces or environment, or the rule is invalid.
    """

    def __init__(
        self,
        members: Mapping[str, Agent],
        decision: Decision = "round_robin",
        decider: str | None = None,
        observers: Collection[str] = (),
    ) -> None:
        require(members, "A team needs at least one member.")
        (first_name, first), *others = members.items()
        for name, member in others:
            require(
                member.spaces == first.spaces,
                f"'{first_name}' is for {first.spaces}, but '{name}' is for {member.spaces}.",
            )
        super().__init__(first.spaces, first.game)
        self.data_config = _get_common_data_settings(members)
        self.members = dict(members)
        self.observers = tuple(observers)
        self.decision_rule = DecisionRule(
            list(members), first.spaces.actions, decision, decider, observers
        )
        self.turn_index = 0  # carries across episodes
        # The team's memory is the concatenation of its members' memories.
        self.memory_size = sum(member.memory_size for member in members.values())

    def session(self) -> Self:
        session = super().session()
        session.members = {name: member.session() for name, member in self.members.items()}
        session.turn_index = 0
        return session

    def get_member_input(self, name: str, agent_input: AgentInput) -> AgentInput:
        """Return `agent_input` with only the slice of the memory that belongs to member `name`."""
        if agent_input.recurrent_state is None:
            return agent_input
        sizes = [member.memory_size for member in self.members.values()]
        memory = agent_input.recurrent_state.memory.split(sizes, 1)[list(self.members).index(name)]
        state = RecurrentState(memory.contiguous(), agent_input.recurrent_state.action)
        return agent_input._replace(recurrent_state=state if memory.numel() else None)

    def update_recurrent_state(self, agent_input: AgentInput) -> Tensor:
        return self._concatenate_memories(agent_input, {})

    def _concatenate_memories(
        self, agent_input: AgentInput, outputs: Mapping[str, PolicyOutput]
    ) -> Tensor:
        """Return all members' next memories, updating those of members that are not in
        `outputs`.
        """
        memories = []
        for name, member in self.members.items():
            if name in outputs and (memory := outputs[name].memory) is not None:
                memories.append(memory)
            elif member.memory_size:
                memories.append(
                    member.update_recurrent_state(self.get_member_input(name, agent_input))
                )
        return torch.cat(memories, 1)

    def select_actions(
        self,
        agent_input: AgentInput,
        explore: bool = False,
        generator: torch.Generator | None = None,
    ) -> PolicyOutput:
        with self.lock:
            names = self.decision_rule.get_active_members(self.turn_index)
            self.turn_index += 1
        outputs = {
            name: self.members[name].select_actions(
                self.get_member_input(name, agent_input), explore, generator
            )
            for name in names
        }
        output = self._merge_outputs(list(outputs.values()))
        if not self.memory_size:
            return output
        return output._replace(memory=self._concatenate_memories(agent_input, outputs))

    def _merge_outputs(self, outputs: Sequence[PolicyOutput]) -> PolicyOutput:
        if len(outputs) == 1:
            return outputs[0]
        policy = [output.policy / len(outputs) for output in outputs]
        candidates = None
        if self.spaces.actions.continuous:
            candidates = torch.cat([output.candidates for output in outputs], 1)  # type: ignore[misc]
        return PolicyOutput(
            action=self.decision_rule.merge_actions([output.action for output in outputs]),
            policy=torch.stack(policy).sum(0) if candidates is None else torch.cat(policy, 1),
            search_value=torch.stack([output.search_value for output in outputs]).mean(0),
            value=torch.stack([output.value for output in outputs]).mean(0),
            candidates=candidates,
        )


def _get_common_data_settings(members: Mapping[str, Agent]) -> dict[str, Any]:
    """Return the data settings for a team. Raise LzappError if its members' environments differ."""
    trained = {name: member.data_config for name, member in members.items() if member.data_config}
    # A member that has learned from a dataset alone names no environment, so it comes last.
    names = sorted(trained, key=lambda name: not trained[name].get("env"))
    for name, key in itertools.product(names[1:], ENVIRONMENT_SETTINGS):
        expected, actual = trained[names[0]].get(key), trained[name].get(key)
        require(
            _normalize_setting(actual) == _normalize_setting(expected)
            or (key != "action_repeat" and not trained[name].get("env")),
            f"A team's members need the same environment, but '{names[0]}' was trained with "
            f"data.{key}={expected!r} and '{name}' with data.{key}={actual!r}.",
        )
    return trained[names[0]] if names else {}


def _normalize_setting(value: Any) -> Any:
    """Remove what does not affect the environment: `:` or `.` in a path, and object addresses."""
    if isinstance(value, dict):
        return {_normalize_setting(key): _normalize_setting(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalize_setting(item) for item in value]
    return re.sub(r" at 0x\w+", "", value).replace(":", ".") if isinstance(value, str) else value
