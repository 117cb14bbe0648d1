"""Converts one search into a tree of named moves, with values in the environment's units."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from lzapp.datamodules.games.game import Game
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.pytree import tree_map
from lzapp.lightning_modules.agents.muzero import MuZeroAgent
from lzapp.lightning_modules.agents.search_agent import SearchAgent


@dataclass
class ExplainedNode:
    """A search node and the edge into it.

    `q` and `reward` are from the perspective of the player who moved. For a chance outcome, that
    is the player whom the game reports at the chance node.
    """

    move: str
    visits: int
    prior: float
    reward: float
    q: float
    is_terminal: bool
    is_chance_outcome: bool = False  # the edge is an outcome, and `prior` its probability
    parent: "ExplainedNode | None" = field(default=None, repr=False)
    children: list["ExplainedNode"] = field(default_factory=list, repr=False)  # most visited first
    is_principal: bool = False  # on the principal variation

    def get_move_path(self) -> list[str]:
        """Return the moves from the root to this node."""
        return [*self.parent.get_move_path(), self.move] if self.parent else []

    def format_prior(self) -> str:
        """Return the labelled prior, or the labelled probability of a chance outcome."""
        return f"{'chance' if self.is_chance_outcome else 'prior'} {self.prior:.2f}"

    def format_statistics(self) -> str:
        """Return the visit count and the edge's statistics, or the value at the root."""
        edge = f"{self.format_prior()}  Q {self.q:+.4g}  reward {self.reward:+.3g}"
        return f"visits {self.visits}  " + (edge if self.parent else f"value {self.q:+.4g}")

    def get_visible_children(self, depth: int, width: int) -> list["ExplainedNode"]:
        """Return the `width` most visited children and the principal one, down to `depth`.

        Off the principal variation, only the root's children are expanded.
        """
        level = len(self.get_move_path())
        if level >= depth or not (self.is_principal or level == 1):
            return []
        return [
            child for rank, child in enumerate(self.children) if child.is_principal or rank < width
        ]

    def iterate_principal_variation(self) -> Iterator[str]:
        """Yield the moves of the principal variation below this node."""
        for child in self.children:
            if child.is_principal:
                yield child.move
                yield from child.iterate_principal_variation()


def explain_search(agent: SearchAgent, agent_input: AgentInput) -> list[ExplainedNode]:
    """Search from `agent_input`, a batch of one, without exploration noise.

    Returns:
        The root, followed by the node at which each simulation stopped.
    """
    with agent.lock:
        search = agent.get_tree_search()
        _, result = search.run_search(agent_input, False, None, None, keep_tree=True)
    assert result.tree is not None
    tree = tree_map(lambda array: array[0].cpu(), result.tree)
    return_scale = float(agent.network.value_support.return_scale)
    q_values = (tree.reward + tree.discount * tree.value) * return_scale
    rewards = tree.reward
    is_terminal = tree.discount == 0
    candidates = is_afterstate = None
    if isinstance(agent, MuZeroAgent):
        (_, _, candidates), is_afterstate = agent.search_step.unpack_state(tree.state)
        # With `trust` below 1 the tree's rewards include a fraction of the values, so recompute.
        step = agent.search_step_class(agent.network, agent.settings.with_overrides({"trust": 1.0}))
        inputs = tree.action[1:].long(), *(tensor[tree.parent[1:]] for tensor in tree.state)
        predicted_rewards = step(*(tensor.to(agent.device) for tensor in inputs))[2].cpu()
        rewards = torch.cat([rewards[:1], predicted_rewards])
        is_terminal = torch.zeros_like(is_terminal)
    columns = (tree.visits, tree.prior, rewards * return_scale, q_values, is_terminal)
    rows = list(zip(*(column.tolist() for column in columns), strict=True))

    nodes = [ExplainedNode("now", *rows[0])]
    positions = [agent_input.position]  # of each node; None where the true position is unknown
    edges: dict[tuple[int, int], ExplainedNode] = {}
    game = agent.game if agent.settings.mpc_horizon == 1 else None
    for index in range(1, len(rows)):
        parent = int(tree.parent[index])
        action = int(tree.action[index])
        actions = torch.tensor([action])
        position = positions[parent]
        is_outcome = _is_chance_node(game, position)
        if is_afterstate is not None and is_afterstate[parent]:
            move = f"code {action}"
            is_outcome = True
        # A learned model may expand illegal moves and moves after the end, and its chance codes
        # are not the game's outcomes.
        elif game and position is not None and (is_outcome or game.legal(position)[0, action]):
            move = (game.outcome_name if is_outcome else game.action_name)(position[0], action)
            position, _, done = game.step(position, actions)
            if done or (isinstance(agent, MuZeroAgent) and _is_chance_node(game, position)):
                position = None
        else:
            if candidates:
                actions = candidates.actions[parent, actions]
            move = format_action(agent, actions)
            position = None
        positions.append(position)
        if (parent, action) not in edges:
            child = edges[parent, action] = ExplainedNode(move, *rows[index])
            child.is_chance_outcome = is_outcome
            child.parent = nodes[parent]
            nodes[parent].children.append(child)
        nodes.append(edges[parent, action])

    for node in nodes:
        node.children.sort(key=lambda child: (-child.visits, -child.q))
    nodes[0].is_principal = True
    principal: ExplainedNode | None = edges[0, int(result.action)]
    while principal:
        principal.is_principal = True
        principal = next(iter(principal.children), None)
    return nodes


def _is_chance_node(game: Game | None, position: torch.Tensor | None) -> bool:
    return bool(game and game.outcomes and position is not None and game.chance(position).any())


def format_action(agent: SearchAgent, action: torch.Tensor) -> str:
    """Return an encoded action, [1] or [1, D], as text in the environment's action space."""
    env_action = agent.spaces.actions.decode(action)[0]
    with np.printoptions(precision=2, suppress=True, legacy="1.25"):  # scalars without their types
        if agent.spaces.actions.container:
            text = str(env_action)
        else:
            text = np.array2string(np.asarray(env_action))
    return f"#{text}" if agent.game else text
