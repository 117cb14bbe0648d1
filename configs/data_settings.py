"""The `data` settings, and the base class that resolves any group of settings."""

import dataclasses
import enum
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from lzapp.configs.fields import bounded_field, is_optional, validate_fields
from lzapp.configs.migration import SECTIONS, get_replacement_hint
from lzapp.configs.resolution import get_derived_values
from lzapp.errors import LzappError, format_suggestion, require

MIN_CAPACITY_PER_ENV = 72  # slightly more than the longest default window of a sample
OBSERVATION_SETTINGS = ("frame_stack", "sketch")  # data settings that the networks depend on
# Scores are comparable only between runs that agree on these `data` settings.
TASK_SETTINGS = (
    "env",
    "env_kwargs",
    "wrappers",
    "action_repeat",
    "max_episode_steps",
    "opponent",
    "val_max_steps",
    "val_opponent",
)


class ImportPurpose(enum.Enum):
    """What a user's code is imported for.

    A field with `metadata={ImportPurpose: ...}` holds a component's class path, or a dict of them.
    A checkpoint's value for it is imported only if the user names it again.
    """

    ENVIRONMENT = enum.auto()
    ACTING = enum.auto()
    TRAINING = enum.auto()
    TEACHING = enum.auto()


@dataclass(frozen=True)
class Settings:
    """A validated group of settings, in which every field has its final value.

    Attributes:
        section: The group's dotted path in a config file.
    """

    section: ClassVar[str]

    def __post_init__(self) -> None:
        validate_fields(self, f"{self.section}.")

    @classmethod
    def resolve(cls, overrides: Any, traits: Collection[str] = (), is_stored: bool = False) -> Self:
        """Return the defaults, overridden by derived.yaml and then by `overrides`.

        Args:
            overrides: A mapping of field names to values, an instance of this class, or None.
            traits: The traits that select the rules of derived.yaml.
            is_stored: See `get_explicit_values`.

        Raises:
            LzappError: If a key is unknown or a value is invalid.
        """
        return cls(**cls.get_derived_values(traits) | cls.get_explicit_values(overrides, is_stored))

    @classmethod
    def get_derived_values(cls, traits: Collection[str]) -> dict[str, Any]:
        """Return the values that derived.yaml sets in this group for `traits`."""
        return get_derived_values(cls.section, [x.name for x in dataclasses.fields(cls)], traits)

    @classmethod
    def get_explicit_values(cls, overrides: Any, is_stored: bool = False) -> dict[str, Any]:
        """Return the entries of `overrides` that replace a default or derived value.

        None requests the default, so it is dropped. In a stored run's settings it is the actual
        value of an optional field, and is kept. A top-level section marks those with a "format"
        key; for its groups, the caller passes `is_stored`.

        Raises:
            LzappError: If `overrides` is not a mapping or has an unknown key.
        """
        if isinstance(overrides, cls):
            overrides = vars(overrides)
        elif overrides is None:
            overrides = {}
        require(
            isinstance(overrides, Mapping), f"{cls.section} must hold settings, not {overrides!r}."
        )
        if cls.section in SECTIONS:
            overrides = dict(overrides)
            is_stored = overrides.pop("format", None) is not None
        known = {entry.name: entry for entry in dataclasses.fields(cls)}
        for key in overrides:
            if key not in known:
                name = f"{cls.section}.{key}"
                hint = get_replacement_hint(name) or format_suggestion(str(key), known)
                raise LzappError(f"Unknown setting {name}.{hint}")
        return {
            key: value
            for key, value in overrides.items()
            if value is not None or (is_stored and is_optional(known[key]))
        }


def is_checkpoint_path(value: Any) -> bool:
    """Return whether a setting's value is the path of a checkpoint, and not of code."""
    return isinstance(value, str | os.PathLike) and str(value).endswith(".ckpt")


def get_import_path(target: Callable[..., Any]) -> str:
    """Return `module:qualified_name` of a class or function, or of a callable object's class."""
    name = getattr(target, "__qualname__", type(target).__qualname__)
    return f"{target.__module__}:{name}"


def to_builtin_types(value: Any) -> Any:
    """Return `value` as data that `torch.load(weights_only=True)` accepts.

    Classes and functions become their import paths, and other unknown objects their `repr`.
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {to_builtin_types(key): to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_builtin_types(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    return get_import_path(value) if callable(value) else repr(value)


@dataclass(frozen=True)
class DataSettings(Settings):
    """Environments, datasets, replay and validation. Counts are totals over all ranks."""

    section = "data"

    env: str | None = None
    """A Gymnasium id, `module:Id`, a built-in game, `openspiel:NAME`, or a class path."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the environment or game."""
    wrappers: list[str | dict[str, dict[str, Any]]] = field(default_factory=list)
    """Wrapper class paths, innermost first; `{path: {name: value}}` passes arguments."""
    frame_stack: int = bounded_field(1, 1)
    """Number of consecutive observations in the agent's input."""
    sketch: int = bounded_field(0, 0)
    """If above 0, replace each image by blurred thumbnails of it and its motion, this wide."""
    action_repeat: int = bounded_field(1, 1)
    """Simulator steps per decision, or fewer if the action becomes illegal."""
    max_episode_steps: int | None = bounded_field(None, 1)
    """Decisions after which an episode is truncated. It replaces any TimeLimit."""
    episode_cap: int = bounded_field(250, 0)
    """Step limit of non-terminating training episodes; each truncation doubles it. 0 is none."""
    subprocess: bool = False
    """Run each environment in a separate process, for slow simulators."""
    info_metrics: list[str] = field(default_factory=lambda: ["is_success", "success"])
    """Keys of an episode's last `info` to report as metrics. A missing flag counts as 0."""
    dataset: str | None = None
    """Offline episodes to learn from: the id or directory of a local Minari dataset."""
    dataset_share: float = bounded_field(0.5, 0, 1)
    """Fraction of each batch sampled from the dataset, in a run that also collects steps."""
    dataset_lanes: int = bounded_field(128, 1, 2**16)
    """Dataset steps that are searched and added to replay per update."""
    teacher: str | None = field(default=None, metadata={ImportPurpose: ImportPurpose.TEACHING})
    """The warm-up policy: a `module:function` from an observation to an action, or a .ckpt."""
    imitation_steps: int = bounded_field(10_000, 0)
    """Steps after the warm-up in which the policy imitates the teacher; at most half the rest."""
    env_steps: int = bounded_field(60_000, 0)
    """The budget in decisions, which schedules scale with. 0 trains on data.dataset alone."""
    target_return: float | None = bounded_field(None, -math.inf)
    """Finish before the budget is spent, once validation confirms this mean return."""
    envs: int = bounded_field(8, 1)
    """Number of parallel environments or games."""
    segment_steps: int = bounded_field(1, 1)
    """Steps per environment that are collected between updates and stored together."""
    lag: int = bounded_field(3, 0, 1024)
    """On a CPU, the number of updates by which acting, reanalysis and sampling run ahead."""
    warmup_steps: int = bounded_field(2000, 0)
    """Steps before the first update; at most half the budget."""
    random_share: float = bounded_field(0.5, 0, 1)
    """Largest fraction of explorer steps after the warm-up, unless returns stall; decays to 0."""
    explorer: str | None = field(default=None, metadata={ImportPurpose: ImportPurpose.TRAINING})
    """Class path of a custom `lzapp.Explorer`, which replaces the built-in one."""
    explorer_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the custom explorer."""
    updates_per_step: float = bounded_field(0.25, 1e-6)
    """Gradient updates per environment step."""
    final_updates: int = bounded_field(0, 0)
    """Additional updates after the last environment step."""
    batch_size: int = bounded_field(128, 2)
    """Samples per update."""
    capacity: int = bounded_field(200_000, 1)
    """Replay capacity in steps. The default increases if data.envs requires more."""
    opponent: str | None = None
    """Train against `random` or `mcts[:N]` instead of by self-play."""
    opening_moves: int = bounded_field(0, 0)
    """Maximum number of random moves at the start of a game."""
    validations: int = bounded_field(10, 1)
    """Validations per run, unless trainer.val_check_interval is set."""
    val_episodes: int = bounded_field(20, 0)
    """Episodes or games per validation. Training plays fewer if they exceed 1,000 steps."""
    val_share: float = bounded_field(0.25, 0)
    """Budget, as a fraction of env_steps, for extra episodes that select best.ckpt under noise."""
    val_max_steps: int | None = bounded_field(None, 1)
    """Step limit of a validation episode. By default only non-terminating ones are truncated."""
    val_opponent: str | None = None
    """The validation opponent: `random` or `mcts[:N]`. By default data.opponent, or mcts:16."""
    positions: str | None = None
    """A JSON Lines file of solved positions to score in validation."""

    def with_min_capacity(self, overrides: Any) -> Self:
        """Return a copy whose capacity suffices for `envs`, unless `overrides` sets a capacity."""
        if "capacity" in self.get_explicit_values(overrides):
            return self
        return dataclasses.replace(
            self, capacity=max(self.capacity, MIN_CAPACITY_PER_ENV * self.envs)
        )
