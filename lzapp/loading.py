"""Loads an agent from a checkpoint, or a team from a YAML file of checkpoints."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lzapp.configs.checkpoint_files import read_checkpoint
from lzapp.configs.data_settings import ImportPurpose
from lzapp.configs.import_policy import Components, resolve_allowed_imports
from lzapp.configs.model_settings import ModelSettings, get_evaluation_overrides
from lzapp.configs.nested import read_yaml
from lzapp.errors import LzappError, format_suggestion, require
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.agents.composite import Composite
from lzapp.lightning_modules.compatibility import combine_agents, restore_spaces_and_game
from lzapp.lightning_modules.learner import Learner

TEAM_KEYS = ("members", "decision", "decider", "observers")
MAX_TEAM_DEPTH = 16


def load(
    path: str | Path,
    device: torch.device | str = "cpu",
    *,
    env: Any = None,
    parts: Components = (),
    **search: Any,
) -> Agent:
    """Return the agent in a checkpoint, or the team in a YAML file.

    Args:
        path: The checkpoint or team file.
        device: Where the networks run.
        env: The custom game, if the agent was trained on one. A file never imports it by itself.
        parts: Likewise the custom encoder, dynamics and prediction: classes or their paths.
        search: Search settings to override, such as `simulations=200`.

    Raises:
        LzappError: If a file is invalid, or needs code that `env` and `parts` do not name.
    """

    def build_agent(entry: Any) -> Agent:
        if isinstance(entry, Path):
            return _load_checkpoint(entry, torch.device(device), env, parts, search)
        members = {name: build_agent(member) for name, member in entry["members"].items()}
        return Composite(**{**entry, "members": members})

    return build_agent(_resolve_team_entry(str(path), Path()))


def is_team_file(path: str | Path) -> bool:
    """Return whether `path` has a YAML suffix."""
    return Path(path).suffix.lower() in (".yaml", ".yml")


def read_saved_config(path: str | Path) -> dict[str, Any]:
    """Return the untrusted configuration in a checkpoint, or in a team's first checkpoint."""
    return read_checkpoint_metadata(path)["config"]


def read_checkpoint_metadata(path: str | Path) -> dict[str, Any]:
    """Return the "lzapp" entry of a checkpoint, or of a team's first checkpoint."""
    entry = _resolve_team_entry(str(path), Path())
    while not isinstance(entry, Path):
        entry = next(iter(entry["members"].values()))
    return read_checkpoint(entry)["lzapp"]


def _resolve_team_entry(entry: Any, directory: Path, depth: int = 0) -> Any:
    """Return a checkpoint's path, or a team dict whose members are resolved recursively."""
    require(depth < MAX_TEAM_DEPTH, "A team file includes itself.")
    if isinstance(entry, str):
        path = directory / Path(entry).expanduser()
        if not is_team_file(path):
            return path
        entry, directory = read_yaml(path), path.parent
    require(
        isinstance(entry, dict) and isinstance(entry.get("members"), dict) and entry["members"],
        "A team needs 'members': a mapping from names to checkpoints or to further teams.",
    )
    for key in entry:
        require(
            key in TEAM_KEYS,
            f"Unknown key '{key}' in a team.{format_suggestion(str(key), TEAM_KEYS)}",
        )
    require(isinstance(entry.get("observers", []), list), "A team's observers must be a list.")
    members = {
        name: _resolve_team_entry(member, directory, depth + 1)
        for name, member in entry["members"].items()
    }
    return {**entry, "members": members}


def _load_checkpoint(
    path: Path,
    device: torch.device,
    env: Any,
    parts: Components,
    search: Mapping[str, Any],
) -> Agent:
    checkpoint = read_checkpoint(path)
    config = checkpoint["lzapp"]["config"]
    if checkpoint["lzapp"]["subclass_acts"]:
        return _load_through_subclass(path, device, env, parts, config, search)
    spaces, game = restore_spaces_and_game(checkpoint["lzapp"], env, path)
    config = resolve_allowed_imports(config, {}, parts, [ImportPurpose.ACTING])
    settings = ModelSettings.resolve(config["model"])
    agents = {}
    for name, member in settings.get_member_settings().items():
        # Custom losses are used only in training, so an agent needs neither code nor weights.
        prefix = f"members.{name}."
        loss_prefixes = tuple(f"{prefix}network.{loss}." for loss in member.loss.extra)
        weights = {
            key.removeprefix(prefix): weight
            for key, weight in checkpoint["state_dict"].items()
            if key.startswith(prefix) and not key.startswith(loss_prefixes)
        }
        loss = dataclasses.replace(member.loss, extra={}, extra_weights={}, extra_kwargs={})
        with torch.random.fork_rng(devices=[]):  # preserve the caller's RNG state
            learner = Learner(spaces, dataclasses.replace(member, loss=loss), game)
        try:
            learner.load_state_dict(weights)
        except RuntimeError as error:
            raise LzappError(f"The weights in {path} do not fit its networks: {error}") from error
        agents[name] = learner.to(device).create_agent(
            member.search.with_overrides(search).for_evaluation()
        )
    return combine_agents(agents, settings, checkpoint["lzapp"]["config"]["data"])


def _load_through_subclass(
    path: Path,
    device: torch.device,
    env: Any,
    parts: Components,
    config: Mapping[str, Any],
    search: Mapping[str, Any],
) -> Agent:
    """Load an agent whose networks or `agent` method a user's LightningModule has changed."""
    from lzapp.lightning_modules.module import PlanningModule

    changes: dict[str, Any] = {"search": get_evaluation_overrides(search) | dict(search)}
    members = dict.fromkeys(config["model"]["members"], changes)
    agent = PlanningModule.load_from_checkpoint(
        path, device, env=env, parts=parts, members=members, **changes
    ).agent()
    agent.data_config = config["data"]
    return agent
