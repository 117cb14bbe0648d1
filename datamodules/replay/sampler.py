"""Samples the batches of each update from replay, and prepares them for the learners."""

import torch

from lzapp.datamodules.games.game import Game
from lzapp.datamodules.replay.augmentation import SymmetryAugmentation
from lzapp.datamodules.replay.buffer import Batch, ReplayBuffer
from lzapp.datamodules.replay.imitation import ImitationTargets
from lzapp.datamodules.seeding import make_generator


class BatchSampler:
    """Samples by priority, moves to `device`, and applies imitation and `game`'s symmetries."""

    def __init__(
        self,
        replay: ReplayBuffer,
        batch_size: int,
        game: Game | None,
        seed: int,
        device: torch.device,
        imitation: ImitationTargets | None = None,
    ) -> None:
        self.replay = replay
        self.batch_size = batch_size
        self.seed = seed
        self.device = device
        self.augmentation = SymmetryAugmentation.from_game(game, device)
        self.imitation = imitation
        self._has_sampled = False

    def sample_batches(self, update: int, progress: float, env_steps: int) -> list[Batch]:
        """Return one batch for each learner, drawn by that learner's priorities.

        Args:
            update: The index of the update, which seeds the draws.
            progress: The completed fraction of the run, which anneals `priority_beta` to 1.
            env_steps: The environment steps so far, from which sample ages are computed.
        """
        storage = self.replay.storage
        generator = make_generator(self.seed, "sample", update, device=storage.device)
        batches = []
        for targets in self.replay.target_buffers:
            if not (self._has_sampled or targets.priorities.leaves.any()):
                # The warm-up was shorter than the TD horizon.
                targets.mark_sampleable(0, ignore_td_horizon=True)
            beta = targets.spec.priority_beta + (1 - targets.spec.priority_beta) * progress
            batch = targets.sample_batch(self.batch_size, beta, env_steps, generator)
            batch = storage.move_to_device(batch, self.device)
            if self.imitation:
                batch = self.imitation.apply_to_batch(batch, storage, env_steps)
            if self.augmentation:
                batch = self.augmentation.augment_batch(batch, generator)
            batches.append(batch)
        self._has_sampled = True
        return batches
