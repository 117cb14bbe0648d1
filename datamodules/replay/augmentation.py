"""Data augmentation by the symmetries of a game."""

from typing import Self

import torch
from torch import Tensor

from lzapp.datamodules.games.game import Game, permute_cells
from lzapp.datamodules.replay.buffer import Batch


class SymmetryAugmentation:
    """Applies a random symmetry to each sample of a batch.

    Args:
        cell_permutations: int64 [symmetries, board cells], including the identity.
        action_permutations: int64 [symmetries, actions], in the same order.
    """

    def __init__(self, cell_permutations: Tensor, action_permutations: Tensor) -> None:
        self.cell_permutations = cell_permutations
        self.action_permutations = action_permutations
        self.inverse_action_permutations = action_permutations.argsort(1)

    @classmethod
    def from_game(cls, game: Game | None, device: torch.device) -> Self | None:
        """Return the augmentation for `game`, or None if there is no game or no symmetry."""
        if not game or not game.symmetries():
            return None
        cell_permutations, action_permutations = (
            torch.stack([torch.arange(len(permutations[0])), *permutations]).to(device)
            for permutations in zip(*game.symmetries(), strict=True)
        )
        return cls(cell_permutations, action_permutations)

    def augment_batch(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Return `batch` with its frames, masks, policies and actions permuted consistently."""
        symmetry = torch.randint(
            len(self.cell_permutations),
            batch.weight.shape,
            generator=generator,
            device=generator.device,
        ).to(self.cell_permutations.device)
        cells = self.cell_permutations[symmetry]
        actions = self.action_permutations[symmetry]
        return batch._replace(
            frames=(permute_cells(batch.frames[0], cells),),
            last_frame=None if batch.last_frame is None else permute_cells(batch.last_frame, cells),
            legal=None if batch.legal is None else batch.legal.gather(1, actions),
            policy=permute_cells(batch.policy, actions),
            action=self.inverse_action_permutations[symmetry].gather(1, batch.action),
        )
