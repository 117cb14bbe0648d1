"""Write an agent's policy and networks as ONNX, with preprocessing and a dynamic batch axis."""

import argparse
import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from lzapp.checkpoint_io import open_atomic
from lzapp.commands.agent_options import (
    create_env_factory_from_options,
    load_agent,
)
from lzapp.commands.export_models import AGENT_FILE, ONNX_FILE_NAMES, AgentExporter, Observations
from lzapp.commands.export_scores import compare_scores
from lzapp.configs.data_settings import to_builtin_types
from lzapp.datamodules.envs.env_errors import wrap_env_errors
from lzapp.datamodules.envs.rollout import run_episodes
from lzapp.datamodules.pytree import tree_concatenate
from lzapp.errors import LzappError, require
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.agents.composite import Composite
from lzapp.lightning_modules.agents.muzero import MuZeroAgent
from lzapp.lightning_modules.agents.search_agent import SearchAgent
from lzapp.loading import read_checkpoint_metadata

MAX_REAL_ROWS = 32  # observations from the environment on which each file is verified
PATH_METADATA_KEY = "lzapp.path"  # a model's path relative to the directory of its export


def run_export(options: argparse.Namespace) -> None:
    """Run `lzapp export` with the options from `parse_export`."""
    options.device = "cpu"
    require((options.episodes or 0) >= 0, "--episodes must not be negative.")
    agent = load_agent(options.checkpoint, options)
    directory = Path(options.output).expanduser()
    masked = read_checkpoint_metadata(options.checkpoint)["masked"]
    if masked is None:  # older checkpoints do not record it
        masked = _may_have_masks(agent, options)
    if options.episodes == 0:
        return export_agent(agent, directory, masked)
    export_agent(agent, directory, masked, _collect_observations(agent, options))
    try:
        for member_directory, member in _iterate_members(agent, directory):
            print(compare_scores(member, member_directory / AGENT_FILE, options))
    except LzappError as error:  # the files need no environment
        print(f"Not scored: {error}")


@contextlib.contextmanager
def _open_env(agent: Agent, options: argparse.Namespace) -> Iterator[Any]:
    factory = create_env_factory_from_options(agent, options)
    env = factory.create_single_episode_env(options.seed, render=False)
    with contextlib.closing(env), wrap_env_errors():
        yield env


def _may_have_masks(agent: Agent, options: argparse.Namespace) -> bool:
    try:
        with _open_env(agent, options) as env:
            env.reset()
            return env.agent_input.legal is not None
    except LzappError:
        return True


def _collect_observations(agent: Agent, options: argparse.Namespace) -> Observations | None:
    """Return the first observations of an episode, or None if the environment is unavailable."""
    try:
        with _open_env(agent, options) as env:
            env.episode_quota[:] = MAX_REAL_ROWS
            env.reset()
            steps = itertools.islice(run_episodes(agent.session(), env), MAX_REAL_ROWS)
            rows = [tuple(x.clone() for x in step.agent_input.observation) for step in steps]
            return tree_concatenate(rows)
    except LzappError:  # scoring reports the cause
        return None


def export_agent(
    agent: Agent, directory: Path, masked: bool = False, observations: Observations | None = None
) -> None:
    """Replace any earlier export in `directory`, once every model has passed verification.

    Args:
        agent: An agent or a team.
        directory: The output directory.
        masked: Whether agent.onnx takes an action mask.
        observations: Real observations to verify on, each part [rows, frame_stack, ...].

    Raises:
        LzappError: If a file would not compute the same function as the agent's network.
    """
    exported = {}
    for member_directory, member in _iterate_members(agent, Path()):
        metadata = _create_metadata(member, agent.data_config)
        for result in AgentExporter(member, member_directory, observations).convert_models(masked):
            path_entry = {PATH_METADATA_KEY: result.path.as_posix()}
            onnx.helper.set_model_props(result.model, metadata | path_entry)
            exported[result.path] = result
    existing = [x.relative_to(directory) for name in ONNX_FILE_NAMES for x in directory.rglob(name)]
    for path, result in exported.items():
        with open_atomic(directory / path) as file:
            file.write(result.model.SerializeToString())
        print(f"Wrote {directory / path}: {result.summary}.")
    used_directories = {parent for path in exported for parent in path.parents}
    for path in existing:
        if path not in exported and _is_stale(directory, path, path.parent in used_directories):
            (directory / path).unlink()
            print(f"Removed {directory / path}, which was part of an earlier export.")


def _is_stale(directory: Path, path: Path, is_among_new_files: bool) -> bool:
    """Return whether `path` belongs to an earlier export to `directory`.

    A file of an export to a subdirectory counts only if it could be mistaken for one of the new.
    """
    try:
        model = onnx.load(directory / path, load_external_data=False)
    except DecodeError:
        return False
    recorded_path = {x.key: x.value for x in model.metadata_props}.get(PATH_METADATA_KEY)
    return recorded_path is not None and (is_among_new_files or recorded_path == path.as_posix())


def _create_metadata(agent: SearchAgent, data_config: dict[str, Any]) -> dict[str, str]:
    """Return the settings needed to search with the files and to play as `agent` did, as JSON."""
    search = to_builtin_types(agent.settings)
    if isinstance(agent, MuZeroAgent):
        # With chance codes, recurrent.onnx follows one outcome as if it were certain.
        trust = 0.0 if agent.network.chance_model else agent.settings.trust
        search["trust"] = float(agent.network.stochasticity.get_rollout_weight(trust))
    entries = {"discount": agent.settings.discount, "search": search}
    entries |= {"players": agent.spaces.players, "frame_stack": agent.spaces.frame_stack}
    entries |= {x: data_config[x] for x in ("action_repeat", "wrappers") if x in data_config}
    return {key: json.dumps(value) for key, value in entries.items()}


def _iterate_members(agent: Agent, directory: Path) -> Iterator[tuple[Path, SearchAgent]]:
    if not isinstance(agent, Composite):
        assert isinstance(agent, SearchAgent)
        yield directory, agent
        return
    for name, member in agent.members.items():
        require(str(name).replace("-", "_").isidentifier(), f"'{name}' cannot name a directory.")
        yield from _iterate_members(member, directory / name)
