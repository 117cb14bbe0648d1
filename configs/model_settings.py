"""The `model` settings. Some defaults depend on the environment: see derived.yaml."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from lzapp.configs.data_settings import ImportPurpose, Settings, to_builtin_types
from lzapp.configs.fields import bounded_field
from lzapp.errors import format_suggestion, require

Algorithm = Literal["EfficientZero", "MuZero", "StochasticMuZero", "AlphaZero"]
Decision = Literal["single", "round_robin", "vote", "mean"]

MAX_WIDTH = 2**16  # above it, one layer or one tree node takes gigabytes
MAX_DEPTH = 1000  # blocks or steps, which are built one by one before their total size is known
MIN_BIN_LOG_RANGE = 18.0  # fixed bins must span 1,000 typical rewards on either side of 0
EVALUATION_SETTINGS = ("rule", "simulations", "min_range")  # each has a val_ counterpart


def get_evaluation_overrides(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `val_` counterparts of `changes`, so that they also apply in evaluation."""
    return {f"val_{name}": changes[name] for name in EVALUATION_SETTINGS if name in changes}


@dataclass(frozen=True)
class SearchSettings(Settings):
    """Tree search."""

    section = "model.search"

    rule: Literal["puct", "gumbel"] = "gumbel"
    """The action selection rule in the tree."""
    simulations: int = bounded_field(8, 1)
    """Leaf expansions per decision."""
    val_rule: Literal["puct", "gumbel"] | None = None
    """The rule in evaluation, if it differs."""
    val_simulations: int | None = bounded_field(None, 1)
    """Simulations in evaluation, if they differ."""
    parallel_leaves: int | None = bounded_field(None, 1, MAX_WIDTH)
    """Leaves of a tree per model call. By default 1, but more when AlphaZero plays one position."""
    discount: float = bounded_field(0.99, 0, 1)
    """Discount per decision, in search and in value targets."""
    min_range: float = bounded_field(0.001, 1e-12)
    """Lower bound of the range that normalises Q, as a fraction of the return scale."""
    val_min_range: float | None = bounded_field(0.05, 1e-12)
    """min_range in evaluation. It is larger, so that noise in Q cannot override the policy."""
    max_range: float = bounded_field(0.05, 1e-12)
    """Gumbel: upper bound of that range, so that an outlier does not shrink other gaps in Q."""
    c_init: float = bounded_field(1.25, 0)
    """pUCT: weight of the prior."""
    c_base: float = bounded_field(19652.0, 1e-6)
    """pUCT: the visit count over which the weight of the prior grows."""
    dirichlet_alpha: float = bounded_field(0.3, 1e-6)
    """pUCT: concentration of the Dirichlet noise at the root."""
    dirichlet_fraction: float = bounded_field(0.25, 0, 1)
    """pUCT: weight of that noise in the root's prior."""
    candidates: int = bounded_field(8, 1, MAX_WIDTH)
    """Gumbel: actions considered at the root. Continuous actions: samples at the root."""
    c_visit: float = bounded_field(50.0, 0)
    """Gumbel: normalised Q is scaled by (c_visit + max visit count) * c_scale."""
    c_scale: float = bounded_field(0.1, 0)
    """Gumbel: see c_visit."""
    noise_scale: float = bounded_field(1.0, 0)
    """Gumbel: scale of the Gumbel noise at the root."""
    temperature: float = bounded_field(1.0, 0)
    """Sampling temperature of self-play actions at the start of training."""
    final_temperature: float | None = bounded_field(None, 0)
    """The temperature from 75% of training. From 50% it is the geometric mean of the two."""
    temperature_moves: int | None = bounded_field(None, 0)
    """Steps of an episode after which the temperature is 0."""
    inner_candidates: int = bounded_field(2, 1, MAX_WIDTH)
    """Continuous actions: samples at nodes below the root."""
    std_magnification: float = bounded_field(3.0, 0)
    """Continuous actions: factor on the standard deviation of 3/4 of self-play's root samples."""
    blind_share: float = bounded_field(0.25, 0, 0.75)
    """Continuous actions: fraction of self-play's root samples that ignore the policy."""
    value: Literal["mean", "policy", "wary"] = "wary"
    """The root value: the mean over simulations, expected Q under the search policy, or between."""
    prior_weight: float = bounded_field(0.7, 0, 1)
    """Factor on a learned model's root logits in training. Below 1, rare actions are retried."""
    trust: float | None = bounded_field(None, 0, 1)
    """Weight of model steps after the first. By default estimated, and low if steps are random."""
    mpc_horizon: int = bounded_field(1, 1, MAX_DEPTH)
    """Model steps per edge of the tree."""
    mpc_policy: Literal["repeat", "greedy"] = "repeat"
    """After an edge's first step: repeat its action, or follow the policy."""
    compile: bool = False
    """On CUDA, compile the search's networks with torch.compile."""

    @property
    def effective_horizon(self) -> float:
        """1 / (1 - discount), or 0 if the discount is 1."""
        return 1 / (1 - self.discount) if self.discount < 1 else 0.0

    def with_overrides(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes`, which also replace their `val_` counterparts."""
        changes = self.get_explicit_values(changes, is_stored=True)
        return dataclasses.replace(self, **get_evaluation_overrides(changes) | changes)

    def for_evaluation(self) -> Self:
        """Return a copy in which each `val_` setting that is set replaces its counterpart."""
        values = {name: getattr(self, f"val_{name}") for name in EVALUATION_SETTINGS}
        return self.with_overrides({k: v for k, v in values.items() if v is not None})


@dataclass(frozen=True)
class NetworkSettings(Settings):
    """Network architecture."""

    section = "model.network"

    spatial: bool = False
    """Keep the latent state of images as a grid, with convolutional dynamics and heads."""
    centre_images: bool = False
    """Subtract the running mean image, which removes a static background."""
    memory: bool = False
    """Keep a recurrent state during each episode, for partially observable environments."""
    memory_width: int = bounded_field(128, 2, MAX_WIDTH)
    """Size of the recurrent state."""
    width: int = bounded_field(64, 2, MAX_WIDTH)
    """Size of a vector latent state."""
    channels: int = bounded_field(32, 2, MAX_WIDTH)
    """Channels of the image encoder and of a grid latent state."""
    hidden: int = bounded_field(64, 1, MAX_WIDTH)
    """Size of hidden layers."""
    blocks: int = bounded_field(0, 0, MAX_DEPTH)
    """Residual blocks in the encoder and in the dynamics."""
    head_blocks: int = bounded_field(0, 0, MAX_DEPTH)
    """Residual blocks before the value and policy heads."""
    head_channels: int = bounded_field(16, 1, MAX_WIDTH)
    """Channels to which each head reduces a grid."""
    policy_hidden: int = bounded_field(0, 0, MAX_WIDTH)
    """Vector latent states: size of two separate policy layers that only the policy loss trains."""
    reward_hidden: int = bounded_field(0, 0, MAX_WIDTH)
    """Size of the reward head's hidden layer; 0 means `hidden`."""
    cell_policy: bool = False
    """Grids: add per-cell logits, for actions that are indexed by cell."""
    action_width: int = bounded_field(0, 0, MAX_WIDTH)
    """Size of the action embedding; 0 adds the action directly to the dynamics' first layer."""
    lstm_width: int = bounded_field(32, 1, MAX_WIDTH)
    """Size of the value-prefix LSTM."""
    prefix_horizon: int = bounded_field(3, 1)
    """Steps after which the LSTM resets; 1 predicts plain rewards with no LSTM."""
    codes: int = bounded_field(0, 0, 1024)
    """Number of discrete chance outcomes that the model learns; 0 makes it deterministic."""
    projection_width: int = bounded_field(0, 0, MAX_WIDTH)
    """Size of the consistency loss's projector; 0 compares latent states directly."""
    bins: int = bounded_field(81, 2, MAX_WIDTH)
    """Number of bins of the value and reward heads."""
    spacing: float = bounded_field(0.3, 0)
    """Log ratio of adjacent fixed bins. 0, few `bins` or a `curvature` select square-root bins."""
    curvature: float = bounded_field(10.0, 1e-3)
    """Square-root bins, as in the papers: the largest return is scaled to this beforehand."""
    min_return: float = bounded_field(0.0, 0)
    """Lower bound of the return scale. Square-root bins span at least this."""
    min_support: float = bounded_field(0.05, 1e-9, 1)
    """With model.loss.behaviour, search penalises actions below this times uniform probability."""
    encoder: str | None = field(default=None, metadata={ImportPurpose: ImportPurpose.ACTING})
    """Class path of a custom module from observations to [batch, features]."""
    encoder_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the custom encoder."""
    dynamics: str | None = field(default=None, metadata={ImportPurpose: ImportPurpose.ACTING})
    """Class path of a custom module from a latent state and an action to the next latent state."""
    dynamics_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the custom dynamics."""
    prediction: str | None = field(default=None, metadata={ImportPurpose: ImportPurpose.ACTING})
    """Class path of a custom module from a latent state to the policy and the value."""
    prediction_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the custom prediction module."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.spacing or self._has_sufficient_range(self.bins, self.spacing),
            f"{self.bins} bins at a spacing of {self.spacing} cannot hold a return. Raise "
            "model.network.bins or model.network.spacing, or set the spacing to 0.",
        )

    @classmethod
    def resolve(cls, overrides: Any, traits: Collection[str] = (), is_stored: bool = False) -> Self:
        """Resolve as `Settings` does. `curvature` or too few `bins` make `spacing` default to 0."""
        overrides = cls.get_explicit_values(overrides, is_stored)
        sqrt_bins = super().resolve({"spacing": 0.0} | overrides, traits, is_stored)
        if "curvature" in overrides or not cls._has_sufficient_range(sqrt_bins.bins, cls.spacing):
            return sqrt_bins
        return super().resolve(overrides, traits, is_stored)

    @staticmethod
    def _has_sufficient_range(bins: int, spacing: float) -> bool:
        return (bins - 1) * spacing >= MIN_BIN_LOG_RANGE


@dataclass(frozen=True)
class TargetSettings(Settings):
    """Training targets, reanalysis and replay sampling."""

    section = "model.targets"

    unroll: int = bounded_field(3, 0, MAX_DEPTH)
    """Model steps unrolled from each sample."""
    sequence: int = bounded_field(128, 2, 4096)
    """With memory: length of training sequences. Longer dependencies are hard to learn."""
    sequence_samples: int = bounded_field(16, 1, MAX_WIDTH)
    """With memory: samples of a batch that share one sequence."""
    td_steps: int = bounded_field(10, 1)
    """Observed rewards in a value target before it bootstraps."""
    td_lambda: float = bounded_field(1.0, 0, 1)
    """Below 1, value targets are lambda-returns over at most td_steps."""
    bootstrap: Literal["network", "search"] = "search"
    """The source of the value that a target bootstraps from."""
    cut_traces: bool = True
    """Cut the trace of a return where the latest search disagrees with the stored action."""
    off_policy_steps: int | None = bounded_field(None, 1)
    """V1's off-policy correction: td_steps decreases by one per this many steps of sample age."""
    value: Literal["td", "search", "mixed"] = "td"
    """The value target: temporal difference, V2's search value, or V2's mix of both."""
    mixed_after: float = bounded_field(0.3, 0, 1)
    """Mixed value targets: fraction of the run before which all are temporal difference."""
    mixed_age: int = bounded_field(5000, 0)
    """Mixed value targets: samples younger than this many steps use temporal difference."""
    target_every: int = bounded_field(25, 1)
    """Updates between weight copies to the target network, which reanalysis uses."""
    acting_every: int = bounded_field(25, 1)
    """Updates between weight copies to the actor network."""
    reanalyse: int = bounded_field(128, 0)
    """Stored steps that are searched again per update, stalest first."""
    priority_alpha: float = bounded_field(0.6, 0)
    """Exponent of replay priorities; 0 samples uniformly."""
    priority_beta: float = bounded_field(0.4, 0, 1)
    """Initial exponent of importance weights; it is annealed to 1."""


@dataclass(frozen=True)
class LossSettings(Settings):
    """Loss weights and image augmentation."""

    section = "model.loss"

    policy: float = bounded_field(1.0, 0)
    """Weight of the policy loss."""
    value: float = bounded_field(0.5, 0)
    """Weight of the value loss."""
    reward: float = bounded_field(1.0, 0)
    """Weight of the value-prefix loss."""
    chance: float = bounded_field(1.0, 0)
    """With model.network.codes, weight of the loss that predicts the chance outcome."""
    consistency: float = bounded_field(2.0, 0)
    """Weight of the self-supervised consistency loss."""
    sameness: float = bounded_field(1.0, 0)
    """Weight of a penalty on the similarity of different states' latents, against collapse."""
    motion: float = bounded_field(0.0, 0)
    """Weight of predicting how much each row and column of an image changed in the last step."""
    observation: float = bounded_field(0.0, 0)
    """Weight of reconstructing the observation from each encoded and predicted latent state."""
    ending: float = bounded_field(0.0, 0)
    """Games: weight of predicting the final board, or the one td_steps later if that is sooner."""
    behaviour: float = bounded_field(0.0, 0)
    """Weight of modelling the data's behaviour policy. Search is then limited to its support."""
    entropy: float = bounded_field(0.0, 0)
    """Weight of the entropy bonus."""
    continuous_policy: Literal["full", "simple", "fitted", "gradient"] = "fitted"
    """Fit all candidates (full) or the best (simple), full only in 1-D (fitted), or ascend Q."""
    shift: int = bounded_field(0, 0)
    """Maximum random shift of images, in pixels."""
    intensity: float = bounded_field(0.0, 0)
    """Standard deviation of a random factor on images."""
    extra: dict[str, str] = field(
        default_factory=dict, metadata={ImportPurpose: ImportPurpose.TRAINING}
    )
    """Custom losses: a class path for each name."""
    extra_weights: dict[str, float] = field(default_factory=dict)
    """Weights of custom losses by name. The default is 1, and 0 disables a loss."""
    extra_kwargs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Keyword arguments for custom losses by name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in ("extra", "extra_weights", "extra_kwargs"):
            for name in getattr(self, setting):
                require(
                    name in self.extra,
                    f"model.loss.{setting}.{name} belongs to no loss in model.loss.extra."
                    + format_suggestion(name, self.extra),
                )
        for name, weight in self.extra_weights.items():
            require(
                isinstance(weight, int | float) and 0 <= weight < math.inf,
                f"model.loss.extra_weights.{name} must be at least 0, not {weight!r}.",
            )

    @property
    def uses_q_gradient(self) -> bool:
        """Whether a continuous policy is trained by gradient ascent on Q."""
        return self.continuous_policy == "gradient"

    def get_weight(self, term: str) -> float:
        """Return the factor of `term` in the total loss. It is negative for the entropy bonus."""
        if term in self.extra:
            return self.extra_weights.get(term, 1.0)
        return -self.entropy if term == "entropy" else getattr(self, term)


@dataclass(frozen=True)
class OptimizerSettings(Settings):
    """The optimiser and its learning rate schedule."""

    section = "model.optimizer"

    name: Literal["adamw", "sgd"] = "adamw"
    """AdamW, or SGD with momentum 0.9."""
    lr: float = bounded_field(0.002, 0)
    """Peak learning rate."""
    weight_decay: float = bounded_field(0.1, 0)
    """Decoupled for AdamW, L2 for SGD."""
    warmup: float = bounded_field(0.01, 0, 1)
    """Fraction of the run over which the learning rate rises from 0."""
    decay_from: float = bounded_field(0.5, 0, 1)
    """Fraction of the run after which the learning rate decays."""
    decay: Literal["linear", "step"] = "linear"
    """Decay linearly to 0, or in one step to a tenth."""
    averaged: float = bounded_field(0.4, 0, 1)
    """Final fraction of the run whose averaged weights are kept, if they validate no worse."""
    max_grad_norm: float = bounded_field(5.0, 0)
    """Gradients are clipped to this norm."""
    bfloat16: bool = False
    """Use bfloat16 on devices that have instructions for it. Compiled CPU updates keep float32."""
    compile: bool | Literal["cuda"] = False
    """Compile the learner's unroll with torch.compile: on all devices, or only on CUDA."""


@dataclass(frozen=True)
class ArenaSettings(Settings):
    """In two-player self-play, matches of the latest weights against the best so far."""

    section = "model.arena"

    matches: int = bounded_field(8, 1)
    """Matches per run."""
    games: int = bounded_field(64, 2, 100_000)
    """Games per match."""
    gate: float | None = bounded_field(None, 0, 1)
    """If set, self-play uses the best weights, replaced at this win rate in decisive games."""


@dataclass(frozen=True)
class ModelSettings(Settings):
    """One agent, or a team of agents."""

    section = "model"

    algorithm: str = "EfficientZero"
    """EfficientZero, MuZero, StochasticMuZero or AlphaZero. `--model NAME` sets it too."""
    subclass: str | None = field(default=None, metadata={ImportPurpose: ImportPurpose.TRAINING})
    """Class path of a custom subclass of an algorithm. `--model PATH` sets it too."""
    subclass_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the subclass, in addition to the settings."""
    search: SearchSettings = field(default_factory=SearchSettings)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    targets: TargetSettings = field(default_factory=TargetSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    arena: ArenaSettings = field(default_factory=ArenaSettings)
    members: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """A team: for each member's name, the settings that override the shared ones."""
    decision: Decision = "round_robin"
    """How a team combines its members' actions."""
    decider: str | None = None
    """The member that acts under the decision `single`."""
    observers: list[str] = field(default_factory=list)
    """Members that are trained but never act."""

    def __post_init__(self) -> None:
        super().__post_init__()
        known = get_args(Algorithm)
        require(
            self.algorithm in known,
            f"Unknown algorithm '{self.algorithm}'.{format_suggestion(str(self.algorithm), known)}",
        )
        # They are merged with the settings, where one could bypass the import policy.
        for name in self.subclass_kwargs:
            require(
                name not in vars(self),
                f"model.subclass_kwargs.{name} is a setting: give it as model.{name}.",
            )

    @classmethod
    def resolve(cls, overrides: Any, traits: Collection[str] = (), is_stored: bool = False) -> Self:
        """Resolve every group as `Settings` does, for the shared settings and for each member.

        `members` keeps only the differences, so that a later change to a shared setting applies.
        """
        has_format = isinstance(overrides, Mapping) and "format" in overrides
        is_stored = is_stored or has_format or isinstance(overrides, cls)
        overrides = cls.get_explicit_values(overrides)
        values = cls.get_derived_values(traits) | overrides
        base = cls(**{key: value for key, value in values.items() if key not in SETTINGS_GROUPS})
        shared_values = {
            name: group.get_explicit_values(overrides.get(name), is_stored)
            for name, group in SETTINGS_GROUPS.items()
        }

        def resolve_member(changes: Mapping[str, Any]) -> Any:
            def resolve_group(name: str, group_traits: Collection[str] = ()) -> Any:
                group_values = shared_values[name] | changes.get(name, {})
                return SETTINGS_GROUPS[name].resolve(group_values, group_traits, is_stored)

            # The member's traits depend on these three settings, before any rule applies to them.
            member = dataclasses.replace(
                base,
                algorithm=changes.get("algorithm") or base.algorithm,
                network=resolve_group("network"),
                loss=resolve_group("loss"),
            )
            member_traits = {*traits, *member.traits}
            groups = {name: resolve_group(name, member_traits) for name in SETTINGS_GROUPS}
            return dataclasses.replace(member, **groups)

        shared = resolve_member({})
        members: dict[str, dict[str, Any] | None] = {}
        for name, changes in base.members.items():
            _require_valid_member(name, changes or {})
            members[name] = _diff_settings(resolve_member(changes or {}), shared)
        return dataclasses.replace(shared, members=members)

    @property
    def learns_model(self) -> bool:
        """Whether search uses learned dynamics instead of a game's rules."""
        return self.algorithm != "AlphaZero"

    @property
    def needs_full_images(self) -> bool:
        """Whether a setting requires full images, which rules out `data.sketch`."""
        network, loss = self.network, self.loss
        has_image_layers = network.encoder or network.spatial or network.centre_images
        return bool(has_image_layers or loss.motion or loss.shift or loss.intensity)

    @property
    def traits(self) -> set[str]:
        """The traits for derived.yaml that these settings determine."""
        conditions = {
            "learned_model": self.learns_model,
            "memory": self.network.memory,
            "custom_encoder": self.network.encoder,
            "q_gradient": self.loss.uses_q_gradient,
        }
        return {self.algorithm, *(trait for trait, applies in conditions.items() if applies)}

    def get_member_settings(self) -> dict[str, "ModelSettings"]:
        """Return each member's complete settings by name. A single agent is named "agent"."""
        members = {}
        for name, changes in (self.members or {"agent": {}}).items():
            replacements = {
                key: dataclasses.replace(getattr(self, key), **value)
                if key in SETTINGS_GROUPS
                else value
                for key, value in (changes or {}).items()
            }
            members[name] = dataclasses.replace(self, **replacements, members={})
        return members


SETTINGS_GROUPS: dict[str, type[Settings]] = {
    "search": SearchSettings,
    "network": NetworkSettings,
    "targets": TargetSettings,
    "loss": LossSettings,
    "optimizer": OptimizerSettings,
    "arena": ArenaSettings,
}


def _require_valid_member(name: Any, changes: Any) -> None:
    from torch import nn  # the command line parses these settings without PyTorch

    require(str(name).isidentifier(), f"A member's name must be one plain word, not '{name}'.")
    require(
        not hasattr(nn.ModuleDict(), name),
        f"A member cannot be named '{name}', which is an attribute of nn.ModuleDict.",
    )
    require(isinstance(changes, dict), f"model.members.{name} must hold settings.")
    for key, value in changes.items():
        require(
            key in (*SETTINGS_GROUPS, "algorithm"),
            f"Unknown setting model.members.{name}.{key}."
            + format_suggestion(str(key), SETTINGS_GROUPS),
        )
        require(
            key == "algorithm" or isinstance(value, dict),
            f"model.members.{name}.{key} must hold settings.",
        )


def _diff_settings(settings: Settings, base: Settings) -> dict[str, Any]:
    """Return the values of `settings` that differ from `base`, as nested dicts."""
    return {
        key: _diff_settings(value, vars(base)[key]) if key in SETTINGS_GROUPS else value
        for key, value in vars(settings).items()
        if to_builtin_types(value) != to_builtin_types(vars(base)[key])
    }
