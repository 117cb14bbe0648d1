"""Writes a module's state into a Lightning checkpoint, and restores or rebuilds it from one."""

from pathlib import Path
from typing import Any

import torch

from lzapp.configs.checkpoint_files import read_checkpoint
from lzapp.configs.data_settings import ImportPurpose, to_builtin_types
from lzapp.configs.import_policy import Components, resolve_allowed_imports
from lzapp.configs.migration import add_missing_parameters, migrate_checkpoint
from lzapp.configs.nested import iterate_leaves, merge_nested
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.errors import LzappError
from lzapp.lightning_modules.compatibility import (
    apply_trained_encoding,
    restore_spaces_and_game,
)
from lzapp.lightning_modules.learner_module import LearnerModule, is_user_subclass
from lzapp.lightning_modules.optimizer import adapt_saved_groups
from lzapp.lightning_modules.settings_checks import (
    require_same_baseline_return,
    require_same_shapes,
)


def save_module_state(module: LearnerModule, checkpoint: dict[str, Any]) -> None:
    """Add the entry "lzapp" to `checkpoint`, and replay unless it holds only weights."""
    data = module.data
    if "hyper_parameters" in checkpoint:  # a subclass's, which may hold classes
        checkpoint["hyper_parameters"] = to_builtin_types(checkpoint["hyper_parameters"])
    metadata = checkpoint["lzapp"] = module.get_checkpoint_metadata() | {
        "env_steps": data.env_steps,
        "promotions": module.promotion_count,
        "best_score": module.best_score,
        "masked": _has_action_masks(module),
        "run": data.run_id,
        "promoted": sorted(module.promoted_members),
    }
    if "optimizer_states" in checkpoint:
        data.attach_replay(checkpoint)
        metadata["training_states"] = module.saved_training_states or {
            name: learner.get_training_state() for name, learner in module.learners.items()
        }
    else:  # Lightning adds the DataModule's state even to a weights-only checkpoint
        checkpoint.pop(type(data).__qualname__, None)


def _has_action_masks(module: LearnerModule) -> bool | None:
    """Return whether replay has action masks, or None if the environment has not been stepped."""
    is_unknown = module.data.settings.env and not module.data.env_steps
    if "legal" in module.loop.replay.get_arrays():
        return True
    return None if is_unknown else False


def restore_module_state(module: LearnerModule, checkpoint: dict[str, Any]) -> None:
    """Migrate `checkpoint` in place, and restore all but the weights, which Lightning loads next.

    Raises:
        LzappError: The checkpoint does not fit the environment or the module's settings.
    """
    checkpoint.update(migrate_checkpoint(checkpoint))  # a user's own Trainer has not migrated it
    metadata = checkpoint["lzapp"]
    stage = module.trainer.state.fn
    apply_trained_encoding(module.data.env_factory, Spaces.from_dict(metadata["spaces"]))
    if module.spaces != module.data.env_factory.spaces:  # the networks depend on the encoding
        module.members.clear()
        module.setup(stage or "fit")
    require_same_shapes(checkpoint["state_dict"], module.state_dict())
    if stage == "fit":
        require_same_baseline_return(checkpoint, module.settings)
    module.promoted_members = set(metadata["promoted"])
    module.promotion_count = metadata["promotions"]
    module.saved_training_states = metadata.get("training_states")
    module.data.saved_env_steps = metadata["env_steps"]


def adapt_optimizer_states(module: LearnerModule, checkpoint: dict[str, Any]) -> None:
    """Make the checkpoint's optimiser states fit the optimiser of `create_optimizer`, in place."""
    for state in checkpoint.get("optimizer_states", ()):
        adapt_saved_groups(state["param_groups"], list(module.learners.values()), module.trainer)
        add_missing_parameters(state["param_groups"], len(list(module.parameters())))


def load_module[Module: LearnerModule](
    module_class: type[Module],
    path: str | Path,
    env: Any,
    components: Components,
    overrides: dict[str, Any],
    strict: bool,
) -> Module:
    """Build a checkpoint's module on the CPU: see `PlanningModule.load_from_checkpoint`."""
    checkpoint = read_checkpoint(path)
    metadata = checkpoint["lzapp"]
    if is_user_subclass(module_class):
        overrides = overrides | {"subclass": module_class}
    config = resolve_allowed_imports(
        metadata["config"],
        dict(iterate_leaves({"model": overrides})),
        components,
        [ImportPurpose.ACTING, ImportPurpose.TRAINING],
    )
    with torch.random.fork_rng(devices=[]):  # initialising weights must not advance the caller's
        module = module_class.from_settings(merge_nested(config["model"], overrides))
        module.resolve_settings(set())
        module.data_config = metadata["config"]["data"]
        module.setup_without_trainer(*restore_spaces_and_game(metadata, env, path))
    try:
        module.load_state_dict(checkpoint["state_dict"], strict)
    except RuntimeError as error:
        raise LzappError(f"The weights in {path} do not fit: {error}") from error
    return module
