"""Gymnasium wrappers for hierarchical control: each action directs a fixed low-level policy.

A low-level policy is an `lzapp.Agent`, the path of a checkpoint, or a function from an observation
to an action. The high-level agent trains with plain `fit`; its action is called a directive.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import gymnasium as gym
import numpy as np

from lzapp.datamodules.envs.action_masks import MaskFinder
from lzapp.datamodules.spaces.spaces import MASK_KEYS, ActionSpec
from lzapp.errors import LzappError, require
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.agents.composite import Composite
from lzapp.loading import load

LowLevelPolicy = Agent | str | Path | Callable[[Any], Any]
RewardPolicy = Literal["native", "goal", "accumulated"]
DISTANCES: dict[str, Callable[[np.ndarray, np.ndarray], Any]] = {
    "euclidean": lambda a, b: np.linalg.norm(a - b),
    "manhattan": lambda a, b: np.abs(a - b).sum(),
    "cosine": lambda a, b: 1 - a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-12),
}


class Skill:
    """A low-level policy with its own episode state, even if environments share the agent."""

    def __init__(self, policy: LowLevelPolicy) -> None:
        policy = load(policy) if isinstance(policy, str | Path) else policy
        self.policy = policy.session() if isinstance(policy, Agent) else policy

    def reset_episode(self) -> None:
        """Clear the agent's frame stack and recurrent state."""
        if isinstance(self.policy, Agent):
            self.policy.reset()

    def record_step(self, observation: Any, action: Any) -> None:
        """Advance the agent's episode state by a step in which another skill acted."""
        if isinstance(self.policy, Agent) and self.policy.is_stateful:
            self.policy.perceive(observation, batched=False)
            self.policy.took(action)

    def act(self, observation: Any, mask: Any) -> Any:
        """Return the action for `observation`. Only an `Agent` receives the action mask."""
        if isinstance(self.policy, Agent):
            return self.policy.act(observation, mask)
        return self.policy(observation)


def _rename_mask_keys(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the action mask, so that the high-level agent sees it but is not restricted."""
    return {f"lower_{key}" if key in MASK_KEYS else key: entry for key, entry in entries.items()}


class HierarchicalWrapper(gym.Wrapper):
    """Base class: one step runs a low-level policy for up to `steps` environment steps.

    Args:
        env: The environment in which the low-level policy acts.
        steps: The maximum length of a directive.
        reward: The reward of a directive: its last reward (`native`), the sum of its rewards
            (`accumulated`), or 0 if its goal was reached and otherwise -1 (`goal`).

    Raises:
        LzappError: If `steps` is below 1, or `reward` is not supported by the wrapper.
    """

    hides_action_mask = True  # the environment's mask applies to the low-level policy only

    def __init__(self, env: gym.Env, steps: int, reward: RewardPolicy) -> None:
        super().__init__(env)
        require(steps >= 1, f"A directive lasts at least 1 step, not {steps}.")
        choices = get_args(RewardPolicy)
        require(reward in choices, f"Unknown reward policy '{reward}': use {', '.join(choices)}.")
        require(reward != "goal" or isinstance(self, SetGoal), "The reward 'goal' needs SetGoal.")
        self.max_directive_steps = steps
        self.reward_policy = reward
        self.skills: list[Skill] = []
        self.previous_directive: Any = None  # the directive of the last step in this episode
        self.find_mask: Callable[[Any, Any], Any] = lambda observation, info: None
        with contextlib.suppress(LzappError):  # a function may act in any space
            self.find_mask = MaskFinder(env, ActionSpec.from_space(env.action_space))
        if isinstance(env.observation_space, gym.spaces.Dict):
            self.observation_space = gym.spaces.Dict(
                _rename_mask_keys(env.observation_space.spaces)
            )

    def get_low_level_action(self, directive: Any) -> Any:
        """Return the environment action for the current observation under `directive`."""
        raise NotImplementedError

    def activate_skill(self, directive: Any) -> Skill:
        """Return the only skill, after resetting its episode state if `directive` is new."""
        if not np.array_equal(directive, self.previous_directive):
            self.skills[0].reset_episode()
        return self.skills[0]

    def is_goal_reached(self, directive: Any) -> bool:
        """Return whether the current observation ends `directive` early."""
        return False

    def _record_observation(
        self, observation: Any, info: Any, is_done: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        self.observation = observation
        self.mask = None if is_done else self.find_mask(observation, info)
        info = {key: value for key, value in (info or {}).items() if key not in MASK_KEYS}
        if isinstance(observation, Mapping):
            observation = _rename_mask_keys(observation)
        return observation, info

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        """Reset the skills and the environment."""
        self.previous_directive = None
        for skill in self.skills:
            skill.reset_episode()
        return self._record_observation(*self.env.reset(**options))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Run the directive `action`. `info` gains `directive_steps` and `goal_reached`."""
        rewards = []
        for _ in range(self.max_directive_steps):
            low_level_action = self.get_low_level_action(action)
            self.previous_directive = np.copy(action)
            observation, reward, terminated, truncated, info = self.env.step(low_level_action)
            observation, info = self._record_observation(observation, info, terminated or truncated)
            rewards.append(float(np.asarray(reward).item()))
            reached = self.is_goal_reached(action)
            if reached or terminated or truncated:
                break
        reward_by_policy = {
            "native": rewards[-1],
            "accumulated": sum(rewards),
            "goal": float(reached) - 1,
        }
        info |= {"directive_steps": len(rewards), "goal_reached": reached}
        return observation, reward_by_policy[self.reward_policy], terminated, truncated, info


class ChooseSkill(HierarchicalWrapper):
    """Action i runs the i-th of `members`. A Composite supplies its non-observer members.

    See `HierarchicalWrapper` for the other arguments.
    """

    def __init__(
        self,
        env: gym.Env,
        members: Sequence[LowLevelPolicy] | Mapping[str, LowLevelPolicy] | Composite,
        steps: int = 1,
        reward: RewardPolicy = "accumulated",
    ) -> None:
        super().__init__(env, steps, reward)
        if isinstance(members, Composite):
            members = {
                name: member
                for name, member in members.members.items()
                if name not in members.observers
            }
        policies = members.values() if isinstance(members, Mapping) else members
        self.skills = [Skill(policy) for policy in policies]
        require(self.skills, "ChooseSkill needs at least one member.")
        self.action_space = gym.spaces.Discrete(len(self.skills))

    def get_low_level_action(self, directive: Any) -> Any:
        """Return the selected skill's action, and record the step in the other skills."""
        action = self.skills[int(directive)].act(self.observation, self.mask)
        for index, skill in enumerate(self.skills):
            if index != directive:
                skill.record_step(self.observation, action)
        return action


class GoalSpec:
    """The space of goals for a part of the observation, and the test for reaching one.

    Args:
        env: The environment whose observations are compared with goals.
        part: A key of a Dict observation, indices into a flattened Box, or None for all of it.
        low: The lower bound of goals. By default that of the observation space.
        high: The upper bound of goals, likewise.
        threshold: The maximum distance at which a goal counts as reached.
        distance: A key of `DISTANCES`, or a function of the achieved and the desired goal.

    Raises:
        LzappError: If `distance` is unknown, or `part` is not a Box or has no finite bounds.
    """

    def __init__(
        self,
        env: gym.Env,
        part: str | Sequence[int] | None = None,
        low: Any = None,
        high: Any = None,
        threshold: float = 0.1,
        distance: str | Callable[[np.ndarray, np.ndarray], float] = "euclidean",
    ) -> None:
        choices = ", ".join(DISTANCES)
        require(callable(distance) or distance in DISTANCES, f"A distance is one of {choices}.")
        self.distance = distance if callable(distance) else DISTANCES[distance]
        self.threshold = threshold
        self.key = part if isinstance(part, str) else ""
        self.indices = ... if part is None or isinstance(part, str) else part
        space: gym.Space | None = env.observation_space
        if isinstance(space, gym.spaces.Dict):
            space = space.get(self.key)
        if not isinstance(space, gym.spaces.Box):
            raise LzappError("A goal's part of the observation must be a Box.")
        self.space = gym.spaces.Box(
            self._get_bound(space.low, low), self._get_bound(space.high, high)
        )
        require(self.space.is_bounded(), "This part is unbounded: give goals a low and a high.")

    def _get_bound(self, observation_bound: np.ndarray, override: Any) -> np.ndarray:
        bound = np.ravel(observation_bound)[self.indices]
        if override is not None:
            bound = np.full_like(bound, override)
        return bound.astype(np.float32)

    def is_reached(self, observation: Any, goal: np.ndarray) -> bool:
        """Return whether the selected part of `observation` is within `threshold` of `goal`."""
        achieved = np.ravel(observation[self.key] if self.key else observation)[self.indices]
        return bool(self.distance(achieved, goal) <= self.threshold)


class SetGoal(HierarchicalWrapper):
    """The action is a goal, which ends the directive when it is reached.

    The low-level policy `member` observes {"observation": ..., "goal": ...}, as in `ReachGoal`.
    `goals` are the arguments of `GoalSpec`. See `HierarchicalWrapper` for the others.
    """

    def __init__(
        self,
        env: gym.Env,
        member: LowLevelPolicy,
        steps: int = 10,
        reward: RewardPolicy = "accumulated",
        **goals: Any,
    ) -> None:
        super().__init__(env, steps, reward)
        self.skills = [Skill(member)]
        self.goals = GoalSpec(env, **goals)
        self.action_space = self.goals.space

    def get_low_level_action(self, directive: Any) -> Any:
        """Return the skill's action for the current observation and the goal `directive`."""
        goal_observation = {"observation": self.observation, "goal": directive}
        return self.activate_skill(directive).act(goal_observation, self.mask)

    def is_goal_reached(self, directive: Any) -> bool:
        """Return whether the current observation has reached the goal `directive`."""
        return self.goals.is_reached(self.observation, directive)


class ReachGoal(gym.Wrapper):
    """Trains a low-level policy for `SetGoal`: a random goal, and -1 a step until it is reached.

    `goals` are the arguments of `GoalSpec`.
    """

    def __init__(self, env: gym.Env, **goals: Any) -> None:
        super().__init__(env)
        self.goals = GoalSpec(env, **goals)
        self.observation_space = gym.spaces.Dict(
            observation=env.observation_space, goal=self.goals.space
        )

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        """Reset the environment, and sample a goal uniformly."""
        observation, info = self.env.reset(**options)
        space = self.goals.space
        self.goal = self.np_random.uniform(space.low, space.high).astype(np.float32)
        return {"observation": observation, "goal": self.goal}, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Step the environment. The episode terminates only when the goal is reached."""
        observation, _, terminated, truncated, info = self.env.step(action)
        reached = self.goals.is_reached(observation, self.goal)
        # Any other ending is a truncation, so that it does not stop the penalty per step.
        is_truncated = (terminated or truncated) and not reached
        goal_observation = {"observation": observation, "goal": self.goal}
        return (
            goal_observation,
            float(reached) - 1,
            reached,
            is_truncated,
            info | {"is_success": reached},
        )


class Attend(HierarchicalWrapper):
    """The action positions a box of `size` on the observation's leading axes.

    The low-level policy `member` observes that crop, and acts in [0, size]. The environment's
    action is a point in the observation: the sum of that action and the box's corner. See
    `HierarchicalWrapper` for the other arguments.

    Raises:
        LzappError: If the box does not fit, or the environment's actions are not such points.
    """

    def __init__(
        self,
        env: gym.Env,
        member: LowLevelPolicy,
        size: Sequence[int],
        steps: int = 1,
        reward: RewardPolicy = "accumulated",
    ) -> None:
        super().__init__(env, steps, reward)
        self.skills = [Skill(member)]
        self.size = np.array(size)
        side_lengths = np.array((env.observation_space.shape or ())[: len(size)])
        require(
            len(side_lengths) == len(size)
            and ((self.size >= 1) & (self.size <= side_lengths)).all(),
            f"A box of {list(size)} does not fit in observations of {env.observation_space}.",
        )
        require(
            env.action_space.shape == (len(size),),
            f"Attend needs actions that are points with {len(size)} coordinates.",
        )
        self.action_space = gym.spaces.MultiDiscrete(side_lengths - self.size + 1)

    def get_low_level_action(self, directive: Any) -> Any:
        """Return the skill's action in the crop at corner `directive`, in full coordinates."""
        crop = self.observation[tuple(map(slice, directive, directive + self.size))]
        action = self.activate_skill(directive).act(crop, None)
        space = self.env.action_space
        max_offset = self.size if isinstance(space, gym.spaces.Box) else self.size - 1
        return (directive + np.clip(action, 0, max_offset)).astype(space.dtype)
