"""Builds a LightningModule's learners and agents from its settings and the environment."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from lzapp.configs.data_settings import to_builtin_types
from lzapp.configs.import_policy import find_component_paths
from lzapp.configs.imports import import_object
from lzapp.configs.migration import FORMAT_VERSION, add_format_version, migrate_section
from lzapp.configs.model_settings import Algorithm, ModelSettings
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.errors import LzappError, require
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.agents.composite import DecisionRule
from lzapp.lightning_modules.compatibility import (
    apply_image_settings,
    apply_trained_encoding,
    combine_agents,
)
from lzapp.lightning_modules.learner import Learner
from lzapp.lightning_modules.memory_estimate import (
    INFERENCE_WEIGHT_COPIES,
    TRAINING_WEIGHT_COPIES,
    limit_parameter_memory,
    require_training_memory,
)
from lzapp.lightning_modules.settings_checks import (
    require_supported_turn_order,
)
from lzapp.lightning_modules.trainer_checks import AUTOCAST_DTYPES, allow_unused_parameters
from lzapp.lightning_modules.training_loop import TrainingLoop
from lzapp.lightning_modules.validation import AgentModule


class LearnerModule(AgentModule):
    """The state of a `PlanningModule`: its settings, its learners and its promotion record.

    Args:
        settings: Fields of `ModelSettings`.

    Attributes:
        settings: Set by `resolve_settings`, once the environment's traits are known.
        members: The learners by name. A single one is named "agent".
        data_config: The `data` settings, which agents keep.
        trainer_options: The Trainer options that a resumed run keeps.
        best_score: The score by which the best checkpoint was selected.
        promotion_count: The number of promotion matches that any member has won.
        promoted_members: The names of the members that have won one.
        saved_training_states: A loaded checkpoint's `Learner.get_training_state` for each
            member, until training starts.

    Raises:
        LzappError: A setting is unknown or invalid.
    """

    algorithm: ClassVar[Algorithm | None] = None
    settings: ModelSettings

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        subclass = type(self) if is_user_subclass(type(self)) else None
        require(
            subclass or not settings.get("subclass"),
            f"These settings are for the class {to_builtin_types(settings.get('subclass'))}: "
            "pass them to it.",
        )
        overrides = {"algorithm": self.algorithm, **settings, "subclass": subclass}
        self._overrides = migrate_section("model", overrides)
        ModelSettings.resolve(self._overrides)  # reports an invalid setting immediately
        self.members = nn.ModuleDict()
        self.data_config: dict[str, Any] = {}
        self.trainer_options: dict[str, Any] = {}
        self.run_name: str | None = None
        self.best_score = -torch.inf
        self.promotion_count = 0
        self.promoted_members: set[str] = set()
        self.saved_training_states: dict[str, Any] | None = None
        self._spaces_and_game: tuple[Spaces, Game | None] | None = None

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Create an instance of this class, or of the user's class `settings["subclass"]`.

        Raises:
            LzappError: That class is of another algorithm, or rejects its arguments.
        """
        module_class = import_object(settings.get("subclass") or cls)
        name = to_builtin_types(settings.get("subclass"))
        require(
            isinstance(module_class, type) and issubclass(module_class, LearnerModule),
            f"{name} is not a subclass of lzapp.EfficientZero, or of another algorithm.",
        )
        algorithm = settings.get("algorithm") or module_class.algorithm
        require(
            not name or module_class.algorithm in (None, algorithm),
            f"{name} is a {module_class.algorithm}, but model.algorithm is {algorithm}.",
        )
        arguments = {**settings, "algorithm": algorithm, "subclass": None}
        try:
            return module_class(**(settings.get("subclass_kwargs") or {}) | arguments)
        except TypeError as error:
            raise LzappError(
                f"Cannot make {to_builtin_types(module_class)} from its settings: {error}"
            ) from error

    @property
    def learners(self) -> dict[str, Learner]:
        """`members`, as a typed dict."""
        return dict(self.members.items())  # type: ignore[arg-type]

    @property
    def loop(self) -> TrainingLoop:
        """The training loop, which the DataModule creates at first use."""
        return cast(TrainingLoop, self.data.loop)

    def get_observation_settings(self) -> dict[str, int]:
        """Return the `data` settings that the model determines, unless the user sets them."""
        if self.members:
            return self.spaces.observation_settings
        members = ModelSettings.resolve(self._overrides).get_member_settings().values()
        needs_full_images = any(member.needs_full_images or member.loss.extra for member in members)
        return {"sketch": 0} if needs_full_images else {}

    def resolve_settings(self, traits: set[str]) -> set[str]:
        """Resolve `settings` by the environment's `traits`, once. Return the algorithm's traits."""
        if not hasattr(self, "settings"):
            self.settings = ModelSettings.resolve(self._overrides, traits)
        return self.settings.traits

    def get_config(self) -> dict[str, Any]:
        """Return the run's resolved configuration, as plain data."""
        return {
            "name": self.run_name,
            "seed_everything": self.data.seed,
            "init_from": self.data.init_from,
            **to_builtin_types({"model": self.settings, "data": self.data.settings}),
            "trainer": self.trainer_options,
        }

    def get_checkpoint_metadata(self) -> dict[str, Any]:
        """Return the plain data from which the agent and the run can be rebuilt."""
        changes_agent = self.overrides_agent or self._get_structure() != self._initial_structure
        return {
            "format": FORMAT_VERSION,
            "config": add_format_version(self.get_config()),
            "spaces": dataclasses.asdict(self.spaces),
            "subclass_acts": bool(self.settings.subclass) and changes_agent,
        }

    def agent(self) -> Agent:
        """Return an agent with a copy of the current weights."""
        agents = {name: learner.create_agent() for name, learner in self.learners.items()}
        return combine_agents(agents, self.settings, self.data_config)

    def get_validation_agent(self) -> Agent:
        """Return the equivalent of `agent()`, from cached agents unless a subclass overrides it."""
        if self.overrides_agent and isinstance(agent := self.agent(), Agent):
            return agent
        agents = {name: learner.get_validation_agent() for name, learner in self.learners.items()}
        return combine_agents(agents, self.settings, self.data_config)

    @property
    def overrides_agent(self) -> bool:
        """Whether a subclass defines `agent`."""
        return type(self).agent is not LearnerModule.agent

    def record_promotions(self, names: set[str]) -> None:
        """Count a won promotion match for each of the members `names`."""
        if names:
            self.promotion_count += len(names)
            self.promoted_members |= names

    def get_best_weights(self) -> dict[str, Tensor]:
        """Return `state_dict()`, with the weights of `best_agent` for each promoted member."""
        weights = self.state_dict()
        for name, learner in self.learners.items():
            if name in self.promoted_members:
                weights |= learner.best_agent.network.state_dict(prefix=f"members.{name}.network.")
        return weights

    def setup_without_trainer(self, spaces: Spaces, game: Game | None) -> None:
        """Build the learners through `setup("fit")`, in which a subclass may add modules."""
        self._spaces_and_game = spaces, game
        self.setup("fit")

    def setup(self, stage: str) -> None:
        """Build the learners for the DataModule's environment, or check that they fit it."""
        if spaces_and_game := self._spaces_and_game:
            self._spaces_and_game = None
            self._build_learners(*spaces_and_game)
            return
        if stage == "fit" or not self.members:
            require_supported_turn_order(self.data.env_factory, self.settings)
        if stage == "fit" or not self.data_config:
            self.data_config = add_format_version(self.get_config())["data"]
        if self.members:
            apply_trained_encoding(self.data.env_factory, self.spaces)
        else:
            apply_image_settings(self.data.env_factory, self.settings)
            self._build_with_memory_check(is_training=stage == "fit")
        for learner in self.learners.values():
            learner.autocast = AUTOCAST_DTYPES.get(self.trainer.precision)
        if find_component_paths({"data": {}, "model": to_builtin_types(self.settings)}):
            allow_unused_parameters(self.trainer)
        if self.trainer.enable_autolog_hparams:
            for logger in self.loggers:
                logger.log_hyperparams(self.get_config())

    def _build_with_memory_check(self, is_training: bool) -> None:
        env_factory = self.data.env_factory
        device = self.trainer.strategy.root_device
        copy_count = TRAINING_WEIGHT_COPIES if is_training else INFERENCE_WEIGHT_COPIES
        with limit_parameter_memory(device, copy_count) as free_bytes:
            self._build_learners(env_factory.spaces, env_factory.game)
        if device.type == "mps":  # see MEMORY_FORMATS
            self.to(memory_format=torch.contiguous_format)
        if is_training:
            batch_size = self.data.settings.batch_size // self.trainer.world_size
            require_training_memory(list(self.learners.values()), batch_size, free_bytes)

    def _build_learners(self, spaces: Spaces, game: Game | None) -> None:
        settings = self.settings
        self.spaces = spaces
        for name, member_settings in settings.get_member_settings().items():
            self.members[name] = Learner(spaces, member_settings, game)
        self._initial_structure = self._get_structure()
        self.decision_rule = DecisionRule(
            list(self.members),
            spaces.actions,
            settings.decision,
            settings.decider,
            settings.observers,
        )

    def _get_structure(self) -> tuple[list[nn.Module], list[str]]:
        """Return the layers and the weight names. If a subclass changes them, loading needs it."""
        layers = [
            layer for learner in self.learners.values() for layer in learner.network.modules()
        ]
        return layers, list(self.members.state_dict())


def is_user_subclass(module_class: type[LearnerModule]) -> bool:
    """Return whether `module_class` is defined outside this package."""
    return not module_class.__module__.startswith("lzapp.lightning_modules.")
