"""The inputs and outputs of a search. B roots, A actions, N = simulations + 1 nodes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lzapp.errors import LzappError
from lzapp.kernels.execution.runner import BoundModel

State = Any  # a tensor or a tuple of tensors, each [B, ...]


class Root(NamedTuple):
    """The root node of each tree: its state, and the model's prediction for it."""

    state: State
    logits: Tensor  # [B, A]
    value: Tensor  # [B]
    legal: Tensor | None = None  # bool [B, A]


class Step(NamedTuple):
    """One edge for each row, and the node it leads to. B is the roots times `parallel_leaves`."""

    state: State
    logits: Tensor  # [B, A]
    value: Tensor  # [B], in the view of the player to move
    reward: Tensor  # [B], in the view of the player who moved
    discount: Tensor  # [B], negative when the turn passes and 0 at a terminal state
    legal: Tensor | None = None  # bool [B, A]
    chance: Tensor | None = None  # bool [B]: chance nodes, whose `logits` are over outcomes


StepFunction = Callable[[State, Tensor], Step]


class BindableModel:
    """A step function that can write into fixed CPU buffers, which skips per-step checks."""

    def __call__(self, state: State, action: Tensor) -> Step:
        """Return the result of taking `action` [B] in `state`."""
        raise NotImplementedError

    def bind_buffers(self, state: State, action: Tensor) -> BoundModel:
        """Return the model bound to the buffers `state` and `action`, with a `Step` as outputs."""
        raise NotImplementedError

    def get_parallelism(self) -> tuple[int, int | None]:
        """Return the multiply-adds of one row, and a limit on the threads other than PyTorch's."""
        raise NotImplementedError


class SearchTree(NamedTuple):
    """A copy of the trees. Node 0 is the root, and simulation i created node i.

    A simulation that stops at a solved node, or at a leaf of the same call, creates none. Its index
    has no visits, and its parent and action identify the edge that it revisited.
    """

    parent: Tensor  # [B, N], -1 at the root
    action: Tensor  # [B, N], of the edge into the node, like prior, reward and discount
    prior: Tensor  # [B, N]
    reward: Tensor  # [B, N]
    discount: Tensor  # [B, N]
    visits: Tensor  # [B, N]
    value: Tensor  # [B, N], mean of the returns backed up into the node
    state: State  # each [B, N, ...]


class Found(NamedTuple):
    """The result of a search for each root. `tree` is set with `keep_tree=True`."""

    action: Tensor  # int64 [B]
    policy: Tensor  # [B, A], visit fractions (pUCT) or the improved policy (Gumbel)
    visits: Tensor  # int64 [B, A]
    value: Tensor  # [B], the mean of all simulations' returns
    policy_value: Tensor  # [B], the mean Q of the visited actions under `policy`
    tree: SearchTree | None = None


def flatten_state(state: State) -> Sequence[Tensor]:
    """Return the tensors of `state`. Raises LzappError unless it is a tensor, tuple or list."""
    if isinstance(state, Tensor):
        return (state,)
    if not isinstance(state, tuple | list):
        raise LzappError(f"A state is a tensor or a tuple of tensors, not {type(state).__name__}.")
    return state
