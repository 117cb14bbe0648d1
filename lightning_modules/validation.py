"""Validation under a Trainer, of the agent that is being trained or of a loaded one."""

from collections.abc import Callable

import torch
from pytorch_lightning import Callback, LightningModule
from torchmetrics import MeanMetric

from lzapp.datamodules.datamodule import SelfPlayDataModule
from lzapp.datamodules.envs.rng import fork_global_rng
from lzapp.datamodules.evaluation import Evaluator, Scores
from lzapp.errors import LzappError
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.compatibility import apply_trained_encoding
from lzapp.lightning_modules.trainer_checks import require_supported_trainer


def compute_means(samples: Scores) -> dict[str, float]:
    """Return the mean of each metric. `samples` must already hold those of all ranks."""
    metric = MeanMetric(sync_on_compute=False, nan_strategy="disable")
    means = {}
    for name, values in samples.items():
        metric.update(torch.tensor(values))
        means[name] = float(metric.compute())
        metric.reset()
    return means


class AgentModule(LightningModule):
    """A LightningModule whose validation plays episodes with an agent.

    Attributes:
        scores: The result of the latest validation; empty if it was skipped or interrupted.
        cached_scores: By `hash_weights`, the scores of episodes that the current validation has
            already played, to select the final weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scores: Scores = {}
        self.cached_scores: dict[int, Scores] = {}

    def hash_weights(self) -> int:
        """Return a hash of the values of all parameters and buffers."""
        tensors = (*self.parameters(), *self.buffers())
        return hash(tuple(x.float().numpy(force=True).tobytes() for x in tensors))

    def agent(self) -> Agent:
        """Return the module's agent."""
        raise NotImplementedError

    def get_validation_agent(self) -> Agent:
        """Return the agent that validation scores."""
        return self.agent()

    def configure_callbacks(self) -> list[Callback]:
        """Check the Trainer's options. This is the first hook, so no callback has run yet."""
        require_supported_trainer(self.trainer)
        return []

    @property
    def data(self) -> SelfPlayDataModule:
        """The Trainer's DataModule. An LzappError is raised if it has none of this type."""
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, SelfPlayDataModule):
            raise LzappError("Pass datamodule=lzapp.SelfPlayDataModule(...) to the Trainer.")
        return data

    def _get_progress(self) -> float:
        """Return the completed fraction of training; 1 if it is ending or not running."""
        if self.trainer.state.fn != "fit" or self.trainer.should_stop:
            return 1.0
        return self.global_step / self.trainer.num_training_batches

    def validation_step(self, evaluator: Evaluator, batch_idx: int) -> None:
        """Set `scores` and log their means, unless validation has exceeded its step budget."""
        if self.trainer.sanity_checking:
            return
        progress = self._get_progress()
        if progress < 1 and evaluator.is_over_budget(progress):
            self.scores = {}
            return
        with fork_global_rng(evaluator.seed, evaluator.rank_info.rank):
            played = self.cached_scores.get(self.hash_weights()) if self.cached_scores else None
            self.scores = evaluator(self.get_validation_agent(), self.device, played)
        metrics = {f"val/{name}": mean for name, mean in compute_means(self.scores).items()}
        metrics["env_steps"] = float(self.data.env_steps)
        self.log_dict(metrics, batch_size=1, sync_dist=True)


class Validation(AgentModule):
    """Lets `trainer.validate` score an agent or a team.

    Args:
        agent: The agent, or a function that loads it on the Trainer's device.
    """

    def __init__(self, agent: Agent | Callable[[torch.device], Agent]) -> None:
        super().__init__()
        self._agent_or_loader = agent

    def agent(self) -> Agent:
        """Return the agent, which is available after `setup`."""
        return self._agent

    def get_observation_settings(self) -> dict[str, int]:
        """Return the `data` settings that the agent requires, if it is already loaded."""
        if isinstance(self._agent_or_loader, Agent):
            return self._agent_or_loader.spaces.observation_settings
        return {}

    def resolve_settings(self, traits: set[str]) -> set[str]:
        """Return no traits: a trained agent has no settings to resolve."""
        return set()

    def setup(self, stage: str) -> None:
        """Load the agent if necessary, and make the environment use its encoding."""
        agent = self._agent_or_loader
        if not isinstance(agent, Agent):
            agent = agent(self.trainer.strategy.root_device)
        self._agent = agent
        apply_trained_encoding(self.data.env_factory, agent.spaces)
