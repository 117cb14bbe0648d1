"""Show the search tree at one step of an episode, or at one position of a game."""

import argparse
import html
import itertools
import textwrap
from collections.abc import Iterator, Sequence

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from lzapp.commands.agent_options import load_agent
from lzapp.commands.episodes import EpisodeStep, play_episode
from lzapp.commands.parser import prepare_output_path
from lzapp.datamodules.games.chance import advance_to_decision
from lzapp.datamodules.games.game import find_move, get_legal_moves
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.seeding import make_generator
from lzapp.errors import LzappError, require
from lzapp.explanation import ExplainedNode, explain_search, format_action
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.agents.composite import Composite
from lzapp.lightning_modules.agents.muzero import MuZeroAgent
from lzapp.lightning_modules.agents.search_agent import SearchAgent

COLUMN_WIDTH, ROW_HEIGHT = 176, 52  # pixels
BOX_WIDTH, BOX_HEIGHT = 140, 44  # pixels
ACCENT_COLOR = "#c2410c"
MUTED_COLOR = "#94a3b8"

console = Console(markup=False, highlight=False, emoji=False)


def run_explain(options: argparse.Namespace) -> None:
    """Run `lzapp explain` with the options from `parse_explain`."""
    require(min(options.step, options.imagine) >= 0, "--step and --imagine must not be negative.")
    path = options.output and prepare_output_path(options.output, (".svg", ".html"))
    team = load_agent(options.checkpoint, options)
    agent = _select_member(team, options.member)

    steps: list[EpisodeStep] = []
    if options.moves is None:
        episode = play_episode(team, options)
        rollout_length = options.imagine if isinstance(agent, MuZeroAgent) else 0
        steps = list(itertools.islice(episode, options.step, options.step + rollout_length + 1))
        require(
            steps and steps[0].action is not None,
            f"The episode ends before step {options.step}.",
        )
        steps = [
            step._replace(agent_input=_get_member_input(team, options.member, step.agent_input))
            for step in steps
        ]
    agent_input = steps[0].agent_input if steps else _apply_moves(agent, options)
    if agent.game and agent_input.position is not None:
        console.print(agent.game.render(agent_input.position[0]), end="\n\n")
    root, *simulations = explain_search(agent, agent_input)
    if options.log:
        for number, leaf in enumerate(simulations, 1):
            moves = " > ".join(leaf.get_move_path())
            console.print(f"simulation {number}: {moves}  reward {leaf.reward:+.3g}")
    console.print(render_text_tree(root, options.depth, options.width))
    console.print(f"best line: {' '.join(root.iterate_principal_variation())}")
    if isinstance(agent, MuZeroAgent) and steps[1:]:
        console.print(create_rollout_table(agent, steps, options.step))
    if path:
        markup = render_svg_tree(root, options.depth, options.width)
        if path.suffix.lower() == ".html":
            markup = f'<!doctype html><meta charset="utf-8"><title>lzapp search</title>\n{markup}'
        path.write_text(markup, encoding="utf-8")
        console.print(f"Wrote {path}.")


def _select_member(agent: Agent, member: str | None) -> SearchAgent:
    """Return the member of a nested team at the dotted path `member`, or `agent` itself."""
    for name in (member or "").split("."):
        if isinstance(agent, Composite) and name in agent.members:
            agent = agent.members[name]
        else:
            require(not name, f"There is no member '{name}'.")
    if isinstance(agent, Composite):
        raise LzappError(f"Choose whose search to show with --member: {', '.join(agent.members)}.")
    assert isinstance(agent, SearchAgent)
    return agent


def _get_member_input(agent: Agent, member: str | None, agent_input: AgentInput) -> AgentInput:
    for name in (member or "").split("."):
        if isinstance(agent, Composite):
            agent_input = agent.get_member_input(name, agent_input)
            agent = agent.members[name]
    return agent_input


def _apply_moves(agent: Agent, options: argparse.Namespace) -> AgentInput:
    """Return the input at the position after `options.moves`, with chance nodes resolved."""
    if (game := agent.game) is None:
        raise LzappError("--moves needs a board game. In an environment, use --step.")
    generator = make_generator(options.seed)
    state = game.initial(1, generator)
    for number, name in enumerate(options.moves.replace(",", " ").split(), 1):
        moves = get_legal_moves(game, state[0])
        move = find_move(moves, name)
        legal_names = textwrap.shorten(
            " ".join("".join(move_name.split()) for move_name in moves), 500
        )
        require(move is not None, f"Move {number}, '{name}', is not one of {legal_names}.")
        state, _, done = game.step(state, torch.tensor([move]))
        require(not done, f"The game is over after move {number}.")
    state, _, done, _ = advance_to_decision(game, state, generator)
    require(not done, "The sampled chance outcome ends the game. Append another one to --moves.")
    return game.create_agent_input(state)


def render_text_tree(node: ExplainedNode, depth: int, width: int) -> Tree:
    """Return the subtree of `node`, limited as in `ExplainedNode.get_visible_children`."""
    label = f"{node.move}  {node.format_statistics()}"
    if node.is_terminal:
        label += "  (the end)"
    tree = Tree(Text(label, "bold" if node.is_principal else ""))
    tree.children = [
        render_text_tree(child, depth, width) for child in node.get_visible_children(depth, width)
    ]
    return tree


def create_rollout_table(
    agent: MuZeroAgent, steps: Sequence[EpisodeStep], first_index: int
) -> Table:
    """Return a table that compares an open-loop model rollout with the real episode.

    Args:
        agent: The agent whose model is unrolled from the first observation, on the real actions.
        steps: At least two consecutive steps of the episode.
        first_index: The index of `steps[0]` in the episode.
    """
    actions = [step.action for step in steps[:-1] if step.action is not None]
    rewards, values = agent.rollout_model(steps[0].agent_input, torch.stack(actions, 1))
    headings = ("reward", "imagined reward", "value of the real next state", "imagined value")
    table = Table("step", "action", *headings, title="The model beside the real episode")
    for index, (step, next_step) in enumerate(itertools.pairwise(steps)):
        next_value = agent.rollout_model(next_step.agent_input, actions[index][:, None][:, :0])[1]
        numbers = (step.reward, rewards[0, index], next_value[0, 0], values[0, index + 1])
        cells = [f"{float(number):+.4g}" for number in numbers]
        table.add_row(str(first_index + index), Text(format_action(agent, actions[index])), *cells)
    return table


def render_svg_tree(root: ExplainedNode, depth: int, width: int) -> str:
    """Return the visible tree as SVG: one row per leaf, a parent level with its first child."""
    rows = itertools.count()
    columns = {0}
    shapes = []

    def draw_subtree(node: ExplainedNode, column: int) -> int:
        children = node.get_visible_children(depth, width)
        child_ys = [draw_subtree(child, column + 1) for child in children]
        x = 12 + column * COLUMN_WIDTH
        y = child_ys[0] if child_ys else 12 + next(rows) * ROW_HEIGHT
        start_y = y + BOX_HEIGHT / 2
        control_x = x + (BOX_WIDTH + COLUMN_WIDTH) / 2
        for child, child_y in zip(children, child_ys, strict=True):
            end_y = child_y + BOX_HEIGHT / 2
            shapes.append(
                f'<path d="M{x + BOX_WIDTH} {start_y}C{control_x} {start_y} {control_x} {end_y} '
                f'{x + COLUMN_WIDTH} {end_y}" '
                f'fill="none" stroke="{ACCENT_COLOR if child.is_principal else MUTED_COLOR}" '
                f'stroke-width="{1 + 6 * child.visits / root.visits:.1f}"/>'
            )
        shapes.extend(_render_node(node, x, y))
        columns.add(column)
        return y

    draw_subtree(root, 0)
    size = (max(columns) * COLUMN_WIDTH + BOX_WIDTH + 24, next(rows) * ROW_HEIGHT + 16)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{size[0]}" height="{size[1]}" '
        f'viewBox="0 0 {size[0]} {size[1]}" font-family="sans-serif" font-size="10">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _render_node(node: ExplainedNode, x: int, y: int) -> Iterator[str]:
    fill, stroke = ("#fff7ed", ACCENT_COLOR) if node.is_principal else ("#f8fafc", MUTED_COLOR)
    paint = f'fill="{fill}" stroke="{stroke}"'
    move = node.move if len(node.move) <= 10 else f"{node.move[:9]}…"
    yield f'<g transform="translate({x} {y})">'
    yield f"<title>{html.escape(node.move)}: {node.format_statistics()}</title>"
    yield f'<rect width="{BOX_WIDTH}" height="{BOX_HEIGHT}" rx="6" {paint}/>'
    yield f'<text x="7" y="14" font-size="12" font-weight="bold">{html.escape(move)}</text>'
    yield f'<text x="{BOX_WIDTH - 7}" y="14" text-anchor="end">visits {node.visits}</text>'
    yield f'<text x="7" y="27">{"Q" if node.parent else "value"} {node.q:+.4g}</text>'
    if node.parent:
        edge = f"{node.format_prior()}, reward {node.reward:+.2g}"
        yield f'<text x="7" y="39" fill="#475569">{edge}</text>'
    yield "</g>"
