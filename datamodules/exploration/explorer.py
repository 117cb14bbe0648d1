"""The interface of explorers, which may override the searched actions during data collection.

Axes: E environments, D action dimensions.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from lzapp.datamodules.envs.vec_env import StepResult
from lzapp.datamodules.policy import AgentInput, PolicyOutput
from lzapp.datamodules.spaces.spaces import Spaces


@dataclass(frozen=True)
class ExplorerSpec:
    """The sizes of the problem. An explorer's constructor gets it as its parameter `blueprint`."""

    spaces: Spaces
    lanes: int  # E, the number of environments on this rank


class ExplorationContext(NamedTuple):
    """The input of `Explorer.choose` for one vector step."""

    action: Tensor  # int64 [E], or [E, D] in [-1, 1]: the action that search chose
    situation: AgentInput  # the observations and action masks
    plans: tuple[PolicyOutput, ...]  # each learner's search results
    share: float  # the exploration rate: 1 in the warm-up, then `random_share` decaying to 0
    progress: float  # the completed fraction of the run
    seed: int  # for this step's random draws
    head_start: bool = False  # whether the run warm-starts from a teacher, a dataset or weights


class Stateful(Protocol):
    """An attribute in `Explorer.saved` that is saved once for each rank, such as a network."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state, which may hold only numbers, text, tensors and their containers."""

    def load_state_dict(self, state: dict[str, Any], /) -> object:
        """Restore the result of `state_dict`."""


class Explorer:
    """The base class of explorers. It leaves every action unchanged.

    Each rank has one explorer. At each vector step `choose` is called, then the environments
    step, and then `observe` is called. A custom explorer gets its tensors as copies on the CPU.
    """

    saved: tuple[str, ...] = ()
    """The names of the attributes that a checkpoint keeps. Each is an array or a tensor [E, ...]
    with a row for each environment, or is `Stateful`."""

    def choose(self, proposal: ExplorationContext) -> Tensor:
        """Return the actions to take: legal ones, with the shape and range of `proposal.action`."""
        return proposal.action

    def observe(self, outcome: StepResult) -> None:
        """Receive the result of the actions that `choose` returned."""
