"""Replaces policy targets by the actions that a teacher took."""

import torch

from lzapp.configs.data_settings import DataSettings
from lzapp.datamodules.replay.buffer import Batch
from lzapp.datamodules.replay.storage import RingStorage
from lzapp.datamodules.schedule import UpdateSchedule


class ImitationTargets:
    """Behaviour cloning on a fraction of each batch, which falls from 1 to 0.

    It keeps the agent as good as its teacher while the value estimates are too inaccurate for
    search to improve on the policy.

    Attributes:
        teacher_steps: The environment steps that the teacher plays at the start of the run.
        end_step: The environment step at which the fraction reaches 0.
    """

    def __init__(self, settings: DataSettings) -> None:
        self.teacher_steps = UpdateSchedule(settings).warmup_vector_steps * settings.envs
        self.end_step = min(
            self.teacher_steps + settings.imitation_steps,
            settings.capacity,
            (self.teacher_steps + settings.env_steps) // 2,
        )

    def apply_to_batch(self, batch: Batch, storage: RingStorage, env_steps: int) -> Batch:
        """Overwrite the policy targets of the first rows of `batch` in place.

        In those rows the target is one-hot on the teacher's action, and all zeros at the steps
        that the teacher did not play.

        Returns:
            `batch` with `is_imitation` set.
        """
        fraction = 2 * (self.end_step - env_steps) / max(self.end_step - self.teacher_steps, 1)
        row_count = round(min(fraction, 1) * len(batch.indices))
        rows = torch.arange(len(batch.indices), device=batch.indices.device)
        batch = batch._replace(is_imitation=rows < row_count)
        if row_count <= 0:
            return batch
        indices = batch.indices[:row_count].to(storage.device)
        offsets = torch.arange(batch.policy.shape[1], device=indices.device)
        window = storage.get_window_indices(indices, offsets)
        action, is_teacher_step = storage.move_to_device(
            (storage.transitions.action[window], storage.insert_step[window] <= self.teacher_steps),
            batch.indices.device,
        )
        policy = batch.policy[:row_count].zero_()
        if batch.candidates is None or batch.best_candidate is None:
            policy.scatter_(2, action[..., None], is_teacher_step[..., None].float())
        else:
            batch.best_candidate[:row_count] = batch.candidates[:row_count, :, 0] = action
            policy[:, :, 0] = is_teacher_step
        return batch
