"""Applies the rules of derived.yaml, which derive settings from environment and model traits."""

import functools
from collections.abc import Collection, Mapping
from importlib.resources import files
from typing import Any

import yaml

from lzapp.configs.nested import iterate_leaves
from lzapp.errors import LzappError, format_suggestion, require

WARM_START_TRAITS = ("dataset", "offline", "teacher", "init_from")
SPACE_TRAITS = (
    "discrete",
    "continuous",
    "few_actions",
    "multi_dim_actions",
    "pixels",
    "small_pixels",
    "boolean_images",
    "one_player",
    "two_players",
)
GAME_TRAITS = ("game", "small_game", "long_game", "board", "chance_nodes", "opponent")
ENV_TRAITS = ("environment", "atari", "long_episodes", "non_terminating", "sketch")
ALGORITHM_TRAITS = ("EfficientZero", "MuZero", "StochasticMuZero", "AlphaZero")
MODEL_TRAITS = ("learned_model", "memory", "custom_encoder", "q_gradient")
TRAITS = (
    WARM_START_TRAITS + SPACE_TRAITS + GAME_TRAITS + ENV_TRAITS + ALGORITHM_TRAITS + MODEL_TRAITS
)


def get_derived_values(
    section: str, known: Collection[str], traits: Collection[str]
) -> dict[str, Any]:
    """Return the values that the rules for `traits` set in the dotted group `section`.

    Raises:
        LzappError: If a trait is unknown, or any rule's `section` has a key outside `known`.
    """
    _require_known(traits, TRAITS, "Unknown trait")
    values: dict[str, Any] = {}
    for rule in load_rules():
        entry = rule
        for name in section.split("."):
            entry = entry.get(name, {})
        _require_known(entry, known, f"derived.yaml has under {section} the unknown key")
        if _is_applicable(rule, traits):
            values |= entry
    return values


def get_deciding_rules(traits: Collection[str] = TRAITS) -> dict[str, list[str]]:
    """Return, for each dotted setting derived for `traits`, the `when` of its last rule."""
    rules = [rule for rule in load_rules() if _is_applicable(rule, traits)]
    return {key: rule["when"] for rule in rules for key, _ in iterate_leaves(rule) if key != "when"}


def get_warm_start_traits(data: Mapping[str, Any], init_from: object) -> set[str]:
    """Return those `WARM_START_TRAITS` that hold for these `data` settings and `init_from`."""
    collects_steps = data.get("env") and data.get("env_steps") != 0
    conditions = {
        "dataset": data.get("dataset"),
        "offline": data.get("dataset") and not collects_steps,
        "teacher": data.get("teacher"),
        "init_from": init_from,
    }
    return {trait for trait, applies in conditions.items() if applies}


def get_warm_start_settings(warm_start_traits: Collection[str]) -> set[str]:
    """Return the dotted settings that a rule may derive from any of `warm_start_traits`."""
    rules = get_deciding_rules(set(TRAITS).difference(WARM_START_TRAITS).union(warm_start_traits))
    return {key for key, when in rules.items() if set(when).intersection(warm_start_traits)}


@functools.cache
def load_rules() -> list[dict[str, Any]]:
    """Return the rules of derived.yaml. Raises `LzappError` for an unknown trait or section."""
    rules = yaml.safe_load((files("lzapp.configs") / "derived.yaml").read_text(encoding="utf-8"))
    for rule in rules:
        _require_known(rule, ("when", "data", "model"), "derived.yaml has the unknown key")
        require(rule.get("when"), "Each rule in derived.yaml needs traits under 'when'.")
        _require_known(rule["when"], TRAITS, "derived.yaml has the unknown trait")
    return rules


def _is_applicable(rule: dict[str, Any], traits: Collection[str]) -> bool:
    return set(rule["when"]) <= set(traits)


def _require_known(names: Collection[str], known: Collection[str], message: str) -> None:
    for name in names:
        if name not in known:
            raise LzappError(f"{message} '{name}'.{format_suggestion(str(name), known)}")
