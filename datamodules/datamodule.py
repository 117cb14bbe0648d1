"""The LightningDataModule: it holds a run's environment, seed and saved replay."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from pytorch_lightning import LightningDataModule, seed_everything

from lzapp.configs.checkpoint_files import read_archive
from lzapp.configs.data_settings import OBSERVATION_SETTINGS, DataSettings, is_checkpoint_path
from lzapp.configs.import_policy import Components
from lzapp.configs.migration import FORMAT_VERSION, migrate_env_state, migrate_section
from lzapp.configs.resolution import get_warm_start_traits
from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.envs.calibration import calibrate_spaces
from lzapp.datamodules.envs.factories import EnvFactory, create_env_factory
from lzapp.datamodules.evaluation import Evaluator
from lzapp.datamodules.offline.dataset import OfflineDataset
from lzapp.datamodules.offline.teacher import (
    AgentTeacher,
    FunctionTeacher,
    Teacher,
    select_epsilon_greedy,
)
from lzapp.datamodules.pipeline import ReplayShard
from lzapp.datamodules.policy import Policy
from lzapp.datamodules.schedule import require_same_env_count
from lzapp.datamodules.spaces.sketch import MIN_SKETCH_FRAME_STACK
from lzapp.errors import LzappError, require
from lzapp.kernels.execution.host_memory import get_free_host_bytes

MAX_ENVS_PER_RANK = 2**14  # unlike a game, each is an object that is created and stepped separately
MAX_GAMES_PER_RANK = 2**18
MIN_PROCESS_BYTES = 20e6  # a lower bound for Python with NumPy


class TrainingLoopProtocol(Protocol):
    """The methods of `TrainingLoop` with which the DataModule iterates, saves and closes it."""

    is_closed: bool

    @property
    def env_steps(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def get_shard(self) -> ReplayShard: ...
    def restore_state(self, state: dict[str, Any], env_states: ReplayShard) -> str: ...
    def wait_until_idle(self) -> None: ...
    def close(self) -> None: ...


class ModuleProtocol(Protocol):
    """The methods of the LightningModule that the DataModule calls."""

    def get_observation_settings(self) -> dict[str, int]: ...
    def resolve_settings(self, traits: set[str]) -> set[str]: ...
    def create_loop(self) -> TrainingLoopProtocol: ...


class SelfPlayDataModule(LightningDataModule):
    """Streams segments of self-play into prioritised replay, and batches out of it.

    Args:
        env: A Gymnasium id, a game, or a class or function that makes either. With a `dataset`
            it may be left out.
        settings: Any other field of `DataSettings`.

    Raises:
        LzappError: A setting is invalid, or the environment or the dataset cannot be used.
    """

    def __init__(self, env: Any = None, **settings: Any) -> None:
        super().__init__()
        self._overrides = migrate_section("data", {"env": env, **settings})
        # Provisional until `resolve_settings`, but sufficient to create the environment.
        self.settings = DataSettings.resolve(self._overrides)
        self.dataset = OfflineDataset(self.settings) if self.settings.dataset else None
        self.env_factory: EnvFactory = self._create_env_factory()
        self.traits: set[str] | None = None  # by which the settings were resolved
        self.seed: int | None = None  # by default the checkpoint's, or else PyTorch's
        self.saved_env_steps = 0  # `env_steps` while there is no training loop
        self.run_id: str | None = None  # ties checkpoints and replay files to their run
        self.init_from: str | None = None  # the checkpoint with the run's initial weights
        self.allowed_components: Components = ()  # that a teacher's checkpoint may import
        self._loop: TrainingLoopProtocol | None = None
        self._saved_state: dict[str, Any] | None = None  # until the loop has restored it

    def _create_env_factory(self) -> EnvFactory:
        if self.dataset and not self.settings.env:
            require(
                not self._overrides.get("env_steps"),
                "Name the environment to take data.env_steps in, with --data.env.",
            )
            return self.dataset
        env_factory = create_env_factory(self.settings)
        calibrate_spaces(env_factory)
        if self.dataset:
            self.dataset.require_compatible(env_factory)
        return env_factory

    def resolve_settings(self, model: ModuleProtocol) -> None:
        """Derive the defaults, also `model`'s, from the environment and the algorithm.

        Only the first call changes the `data` settings.
        """
        warm_start_traits = get_warm_start_traits(vars(self.settings), self.init_from)
        traits = self.env_factory.traits | warm_start_traits
        require(
            not {"offline", "teacher"} <= traits, "data.teacher needs data.env_steps to play in."
        )
        explicit: dict[str, Any] = model.get_observation_settings()
        explicit = explicit | DataSettings.get_explicit_values(self._overrides)
        can_sketch = explicit.get("frame_stack", MIN_SKETCH_FRAME_STACK) >= MIN_SKETCH_FRAME_STACK
        if explicit.get("sketch", "atari" in traits and can_sketch):
            traits.add("sketch")
        algorithm_traits = model.resolve_settings(traits)
        if self.traits is not None:
            return
        self.traits = traits | algorithm_traits
        settings = DataSettings.resolve(self._overrides, self.traits)
        self.settings = dataclasses.replace(
            settings.with_min_capacity(self._overrides),
            **{key: explicit[key] for key in OBSERVATION_SETTINGS if key in explicit},
        )
        self.env_factory.apply_settings(self.settings)
        if self.dataset:
            self.dataset.apply_settings(self.settings)

    def create_teacher(self, load_agent: Callable[[Any, Components], Policy]) -> Teacher | None:
        """Return the policy that acts during the warm-up, or None if the explorer does.

        Args:
            load_agent: Maps an agent or a checkpoint path, and `allowed_components`, to a policy.
        """
        teacher: Any = self.settings.teacher
        if self._saved_state:  # a resumed run is past its warm-up
            return None
        if not teacher:
            # Initial weights act in the warm-up, except in a game or with a user's explorer.
            uses_actor = self.init_from and not (self.env_factory.game or self.settings.explorer)
            return select_epsilon_greedy if uses_actor else None
        if not (is_checkpoint_path(teacher) or hasattr(teacher, "select_actions")):
            return FunctionTeacher(teacher)
        try:
            return AgentTeacher(load_agent(teacher, self.allowed_components))
        except LzappError as error:
            raise LzappError(f"data.teacher: {error}") from error

    def setup(self, stage: str) -> None:
        """Resolve the settings, and give all ranks rank 0's spaces and seed."""
        assert self.trainer is not None
        self.resolve_settings(cast(ModuleProtocol, self.trainer.lightning_module))
        self.rank_info = RankInfo(self.trainer.global_rank, self.trainer.world_size)
        # An observation offset may depend on when each rank sampled its environment.
        self.env_factory.spaces = self.trainer.strategy.broadcast(self.env_factory.spaces)
        self._has_explicit_seed = self.seed is not None
        local_seed = torch.initial_seed() if self.seed is None else self.seed
        self.seed = self.trainer.strategy.broadcast(local_seed)
        if self.seed != local_seed:  # ranks that a launcher started have different random seeds
            seed_everything(self.seed % 2**32, verbose=False)
        self.evaluator = Evaluator(self.env_factory, self.seed, self.rank_info, stage == "fit")
        if stage != "fit":
            return
        if self.dataset:
            self.dataset.load_episodes(self.trainer.num_devices)
        if self._loop is not None and self._loop.is_closed:  # a second `fit` resumes the first
            self._saved_state = self.state_dict() | {"shards": [self.get_shard()]}
            self.close()

    @property
    def env_steps(self) -> int:
        """The run's environment steps so far, over all ranks."""
        return self.saved_env_steps if self._loop is None else self._loop.env_steps

    @property
    def loop(self) -> TrainingLoopProtocol:
        """The training loop.

        It is created at first use, when the model is on its device and any checkpoint is loaded.
        """
        if self._loop is None:
            assert self.trainer is not None
            self._validate_env_count()
            self._loop = cast(ModuleProtocol, self.trainer.lightning_module).create_loop()
        if (state := self._saved_state) is not None:
            self._saved_state = None
            message = self._loop.restore_state(state, self._read_shards(state))
            if message and self.rank_info.rank == 0:
                print(message, file=sys.stderr)
            torch.set_rng_state(state["random"][self.rank_info.rank % len(state["random"])])
        return self._loop

    def _validate_env_count(self) -> None:
        """Check `data.envs` before any is created: too many take minutes, or all memory."""
        max_count = MAX_ENVS_PER_RANK
        if self.env_factory.game:
            max_count = MAX_GAMES_PER_RANK
        elif self.settings.subprocess:
            max_count = min(max_count, int(get_free_host_bytes() / MIN_PROCESS_BYTES))
        require(
            len(self.rank_info.get_shard_indices(self.settings.envs)) <= max_count,
            f"data.envs is too large: at most {max_count:,} fit on a rank.",
        )

    def _read_shards(self, state: dict[str, Any]) -> ReplayShard:
        """Merge all ranks' shards, which `state` holds directly or as file names."""
        env_states: ReplayShard = {}
        for shard in state["shards"]:
            if isinstance(shard, str):
                shard = self._read_shard_file(shard, state.get("run"))
            for env_id, env_state in shard.items():
                env_states[env_id] = migrate_env_state(env_state, state["format"])
        return env_states

    def _read_shard_file(self, file_name: str, run_id: str | None) -> ReplayShard:
        assert self.trainer is not None
        path = Path(str(self.trainer.ckpt_path)).with_name(Path(file_name).name)
        try:
            shard = read_archive(path, mmap=True) if path.exists() else {}
        except Exception as error:
            raise LzappError(
                f"{path} is damaged. Remove it to resume with an empty replay."
            ) from error
        require(
            all(env_state.get("run") == run_id for env_state in shard.values()),
            f"{path} is another run's. Move it away to resume with an empty replay.",
        )
        return shard

    def train_dataloader(self) -> TrainingLoopProtocol:
        """Return the training loop, which yields one list of batches for each update."""
        return self.loop

    def val_dataloader(self) -> Iterable[Evaluator]:
        """Return a loader whose only batch is the evaluator."""
        return dict.fromkeys([self.evaluator]).keys()  # Lightning takes a list for many loaders

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Return `batch` unchanged: the sampler has already moved it."""
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Return the seed, the counters and the RNG states. `attach_replay` adds replay."""
        return {
            "format": FORMAT_VERSION,
            "run": self.run_id,
            "seed": self.seed,
            "envs": self.settings.envs,
            "validation_steps": self.evaluator.spent_steps,
            **self.loop.state_dict(),
            "random": self.rank_info.all_gather(torch.get_rng_state()),
        }

    def get_shard(self) -> ReplayShard:
        """Return the state of this rank's environments, with their replay and the run's id."""
        shard = self.loop.get_shard()
        return {env_id: state | {"run": self.run_id} for env_id, state in shard.items()}

    def attach_replay(self, checkpoint: dict[str, Any], file_name: str | None = None) -> None:
        """Add each rank's shard, or the `file_name` that holds it, to a checkpoint with none."""
        state = checkpoint[type(self).__qualname__]
        if "shards" not in state:
            state["shards"] = self.rank_info.all_gather(file_name or self.get_shard())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep `state_dict` for the next use of `loop`, if the Trainer is fitting."""
        if self.trainer is None or self.trainer.state.fn != "fit":
            return  # validation needs no replay, and has its own seed
        require_same_env_count(self.settings, state_dict)
        self.close()
        self._saved_state = state_dict
        if not self._has_explicit_seed:
            self.seed = state_dict["seed"]
            self.evaluator = Evaluator(self.env_factory, state_dict["seed"], self.rank_info, True)
        self.evaluator.spent_steps = state_dict["validation_steps"]

    def settle(self) -> None:
        """Block until no environment is stepping and no worker is changing replay."""
        if self._loop is not None:
            self._loop.wait_until_idle()

    def close(self) -> None:
        """Close the training environments and the workers, and discard replay."""
        if self._loop is not None:
            self.saved_env_steps = self._loop.env_steps
            self._loop.close()
            self._loop = None

    def on_exception(self, exception: BaseException) -> None:
        """Close the training loop."""
        self.close()
