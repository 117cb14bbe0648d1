"""The LightningModules: their hooks run the stages of `TrainingLoop` under a Trainer."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from lzapp.configs.import_policy import Components
from lzapp.datamodules.replay.buffer import Batch
from lzapp.errors import LzappError, require
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.checkpointing import (
    adapt_optimizer_states,
    load_module,
    restore_module_state,
    save_module_state,
)
from lzapp.lightning_modules.compatibility import (
    require_compatible_spaces,
)
from lzapp.lightning_modules.final_weights import can_select_final_weights, select_final_weights
from lzapp.lightning_modules.hook_chaining import HookChainingMixin
from lzapp.lightning_modules.learner_module import LearnerModule
from lzapp.lightning_modules.metrics import TrainingMetrics
from lzapp.lightning_modules.optimizer import create_optimizer
from lzapp.lightning_modules.step_extension import extend_step
from lzapp.lightning_modules.step_hooks import has_batch_hooks, has_step_hooks
from lzapp.lightning_modules.training_loop import TrainingLoop
from lzapp.lightning_modules.update_step import CompiledUpdateStep

DEFAULT_LOG_INTERVAL = 1000  # updates between checks of the metrics, if the Trainer logs nothing


class PlanningModule(HookChainingMixin, LearnerModule):
    """Builds its networks from the DataModule's spaces, and learns from its own play there.

    Args:
        settings: Fields of `ModelSettings`. A group may be a dict: `search={"simulations": 50}`.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._training_metrics: TrainingMetrics | None = None
        self._compiled_update: CompiledUpdateStep | None = None
        self._may_extend_steps = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # Lightning sets it fifty times in each step
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    # Start of training

    def configure_optimizers(self) -> Optimizer:
        """Return one optimiser, with a parameter group for each member."""
        member_parameters = set(self.members.parameters())
        added_parameters = [
            parameter for parameter in self.parameters() if parameter not in member_parameters
        ]
        return create_optimizer(list(self.learners.values()), added_parameters, self.trainer)

    def on_fit_start(self) -> None:
        """Refuse a target without validation, and a new run with an irreproducible component."""
        require(
            self.data.settings.target_return is None or can_select_final_weights(self),
            "data.target_return needs validation episodes, but data.env is not set, or "
            "data.val_episodes or trainer.limit_val_batches is 0.",
        )
        for learner in self.learners.values():
            guards = learner.network.component_guards
            if guards and guards.initial_error and not self.saved_training_states:
                raise LzappError(guards.initial_error)

    def create_loop(self) -> TrainingLoop:
        """Create the training loop, which the DataModule returns as its training data."""
        data = self.data
        assert data.seed is not None
        self._training_metrics = TrainingMetrics(self, is_team=bool(self.settings.members))
        teacher = data.create_teacher(self._load_teacher)
        loop = TrainingLoop(
            data.env_factory,
            self.learners,
            self.decision_rule,
            self._training_metrics,
            data.seed,
            data.rank_info,
            self.trainer.strategy.root_device,
            data.dataset,
        )
        loop.collector.teacher = teacher
        loop.collector.has_warm_start = bool(
            data.settings.teacher or data.dataset or data.init_from
        )
        return loop

    def _load_teacher(self, agent: Agent | str, components: Components) -> Agent:
        if not isinstance(agent, Agent):
            device = self.trainer.strategy.root_device
            agent = PlanningModule.load_from_checkpoint(
                agent, device, env=self.data.env_factory.game, parts=components
            ).agent()
        # Each agent computes its own sketch, so the two may differ in it.
        require_compatible_spaces(
            agent.spaces, dataclasses.replace(self.spaces, sketch=agent.spaces.sketch)
        )
        return agent.session()

    def on_train_start(self) -> None:
        """Create or restore the frozen agents, select the update's path, and start the loop."""
        for name, learner in self.learners.items():
            learner.get_frozen_agents()  # creates them from the initial weights
            if self.saved_training_states:
                learner.load_training_state(self.saved_training_states[name])
        self.saved_training_states = None
        optimizer = self.trainer.optimizers[0]
        require(
            len(optimizer.param_groups) == len(self.members)
            and not self.trainer.lr_scheduler_configs,
            "configure_optimizers must give one group of parameters for each member, and no "
            "scheduler: model.optimizer sets each group's rate and weight decay.",
        )
        self._compiled_update = None
        if not has_step_hooks(self, PlanningModule):
            self._compiled_update = CompiledUpdateStep(list(self.learners.values()), optimizer)
        self._may_extend_steps = not has_batch_hooks(self, PlanningModule)
        self.loop.start_training(optimizer)
        self.trainer.should_stop |= self.loop.is_finished

    # One update

    @property
    def compiled_update(self) -> CompiledUpdateStep | None:
        """The run's compiled update, or None if a hook must run between an update's stages."""
        return self._compiled_update

    @property
    def _is_update_applied(self) -> bool:
        return self._compiled_update is not None and self._compiled_update.was_applied

    @property
    def _log_interval(self) -> int:
        return self.trainer.log_every_n_steps or DEFAULT_LOG_INTERVAL  # type: ignore[attr-defined]

    def training_step(self, batches: list[Batch], batch_idx: int) -> Tensor:
        """Return the sum of the learners' losses, each on its own batch."""
        return self.loop.compute_loss(batches, self._compiled_update)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Set the gradients to None, unless the compiled update has just computed them."""
        if self._is_update_applied:
            return
        for group in optimizer.param_groups:  # `zero_grad` takes ten times as long, in its hooks
            for parameter in group["params"]:
                parameter.grad = None

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass, unless the compiled update has."""
        if not self._is_update_applied:
            super().backward(loss, *args, **kwargs)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Clip the gradients."""
        self.loop.clip_gradients(optimizer)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        """Step the optimiser and finish the update, before any callback's `on_train_batch_end`."""
        if self._compiled_update is None:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        else:
            loss = optimizer_closure()
            if not self._compiled_update.was_applied:
                super().optimizer_step(epoch, batch_idx, optimizer, lambda: loss)
        promoted_names = self.loop.finish_update(self.trainer.optimizers[0])
        if self._compiled_update and self._may_extend_steps and not promoted_names:
            promoted_names = extend_step(
                self.trainer, self.loop, self._compiled_update, self._log_interval
            )
        self.record_promotions(promoted_names)
        if self.loop.is_finished and not can_select_final_weights(self):
            for learner in self.learners.values():
                learner.averager.clear()

    def on_train_batch_end(self, *_: Any) -> None:
        """Stop the Trainer after the last update, and log the metrics when they are due."""
        trainer = self.trainer
        # Unlike max_steps alone, should_stop triggers a final validation.
        trainer.should_stop |= self.loop.is_finished or self.global_step == trainer.max_steps
        if self.global_step % self._log_interval and not trainer.should_stop:
            return
        metrics = self.loop.collect_metrics()
        # `log_dict` would repeat each key's last value, and iterate over all keys at every step.
        for name, value in metrics.items():
            trainer.callback_metrics[name] = torch.tensor(value)
        if trainer.log_every_n_steps or trainer.should_stop:  # type: ignore[attr-defined]
            for logger in self.loggers:
                logger.log_metrics(metrics, self.global_step - 1)

    def require_finite(self) -> None:
        """Raise an LzappError if a loss or a weight has become NaN or infinite in training."""
        if self._training_metrics:
            self._training_metrics.require_finite()

    # Validation and end of training

    def on_validation_start(self) -> None:
        """Wait for the workers and, after the last update, select the final weights."""
        self.data.settle()
        self.require_finite()
        for learner in self.learners.values():
            learner.broadcast_buffers()
        self.cached_scores.clear()
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            select_final_weights(self)

    def on_validation_epoch_end(self) -> None:
        """Check `data.target_return`, before any callback saves this validation's checkpoint."""
        trainer = self.trainer
        # A run that stops at max_steps also validates, which must not change how it resumes.
        is_scheduled = self.global_step % (trainer.val_check_batch or 1) == 0
        if trainer.state.fn == "fit" and not trainer.sanity_checking and is_scheduled:
            self.loop.check_target_return(self.scores.get("return", []))

    def on_train_end(self) -> None:
        """Select the final weights if no validation has, and stop the workers."""
        # Lightning does not validate a run that resumes from a checkpoint of its last update.
        select_final_weights(self)
        self.loop.stop_workers()

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the configuration, replay and the frozen agents. A diverged run is not saved."""
        self.require_finite()
        save_module_state(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Migrate and check `checkpoint`, and restore what `on_save_checkpoint` added."""
        restore_module_state(self, checkpoint)
        if type(self).configure_optimizers is PlanningModule.configure_optimizers:
            adapt_optimizer_states(self, checkpoint)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: torch.device | str | None = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = None,
        env: Any = None,
        parts: Components = (),
        **overrides: Any,
    ) -> Self:
        """Return the saved module. It imports only the user's code that the caller names.

        Args:
            checkpoint_path: A checkpoint of any format.
            map_location: The module's device; by default the CPU.
            strict: False permits missing and unexpected weights.
            weights_only: Ignored, since only plain data is ever read.
            env: Your own game, as in `lzapp.load`.
            parts: Your own components and extra losses; and your subclass, unless it is `cls`.
            overrides: Settings that replace the saved ones, and arguments of a subclass.

        Raises:
            LzappError: The file is unreadable, needs code that is not named, or does not fit.
        """
        module = load_module(cls, checkpoint_path, env, parts, overrides, strict is not False)
        return module.to(map_location or "cpu")


class EfficientZero(PlanningModule):
    """A learned model with a value-prefix LSTM and a consistency loss. V1 and V2 are settings."""

    algorithm = "EfficientZero"


class MuZero(PlanningModule):
    """EfficientZero with plain rewards and no consistency loss."""

    algorithm = "MuZero"


class StochasticMuZero(PlanningModule):
    """MuZero with afterstates, and with chance codes that are learned without labels."""

    algorithm = "StochasticMuZero"


class AlphaZero(PlanningModule):
    """A policy and value network, with search on a game's true rules."""

    algorithm = "AlphaZero"
