"""The recurrent network that carries an agent's memory through an episode.

Each unit is a moving average whose gate depends on the observation. The recurrence is linear in the
state, so training scans T steps of N sequences in log T passes. Units form P pairs. Half of the
pairs are static and store what was observed; the others rotate at fixed rates, and so encode when.
B is the number of rows, and K that of unroll steps.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lzapp.configs.model_settings import NetworkSettings
from lzapp.datamodules.policy import RecurrentState
from lzapp.datamodules.replay.sequences import SequenceBatch
from lzapp.datamodules.spaces.spaces import ActionSpec
from lzapp.lightning_modules.networks.dynamics import create_action_embedding
from lzapp.lightning_modules.networks.images import Augmentation
from lzapp.lightning_modules.networks.interfaces import RepresentationComponent
from lzapp.lightning_modules.networks.representation import create_latent_projection

# The ranges of the pairs' initial time constants, in steps.
STATIC_TIMESCALES = (1.2, 1000)
ROTATING_TIMESCALES = (2, 16)
NORM_EMA_RATE = 0.05
VARIANCE_EPSILON = 1e-2
ACTION_EMBEDDING_STD = 0.5  # relative to the standardized features, to which it is added
GOLDEN_RATIO = (1 + 5**0.5) / 2


class EMANorm(nn.Module):
    """Standardizes by running statistics, which amplifies rare or small features.

    Unlike batch norm, training uses the same statistics as inference, and not those of the few
    episodes in one batch.
    """

    mean: Tensor
    variance: Tensor
    batch_count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("batch_count", torch.zeros(()))

    def forward(self, rows: Tensor) -> Tensor:
        center = self.mean
        if self.training:
            batch_mean = rows.mean(0)
            with torch.no_grad():
                rate = self.batch_count.add_(1).reciprocal().clamp_min(NORM_EMA_RATE)
                self.mean.lerp_(batch_mean, rate)
                self.variance.lerp_((rows - self.mean).square().mean(0), rate)
            # the gradient is that of subtracting the batch mean
            center = batch_mean + (self.mean - batch_mean).detach()
        return (rows - center) / (self.variance + VARIANCE_EPSILON).sqrt()


class GatedLinearRNN(nn.Module):
    """A gated linear recurrence over the representation's features and the previous action.

    A memory [B, 2P + 1] holds the pairs' first units, their second units, and a flag that is 1
    after the first step. It is all zeros at the start of an episode.
    """

    gate_bias: Tensor  # [P], a buffer, since weight decay would shrink a parameter
    static_mask: Tensor  # [P]
    angle: Tensor  # [P], the rotation per step

    def __init__(self, actions: ActionSpec, settings: NetworkSettings) -> None:
        super().__init__()
        self.actions = actions
        self.pair_count = settings.memory_width // 2
        self.state_size = 2 * self.pair_count + 1
        self.input_projection = nn.Linear(settings.width, 3 * self.pair_count)
        self.embed = create_action_embedding(actions, settings.width, 0, ACTION_EMBEDDING_STD)
        self.input_norm = EMANorm(settings.width)
        self.output_norm = EMANorm(2 * self.pair_count)
        rotating_count = self.pair_count // 2
        static_count = self.pair_count - rotating_count
        skip_count = min(settings.width // 3, static_count)
        self.skip_slice = slice(static_count - skip_count, static_count)
        merge_settings = dataclasses.replace(settings, width=settings.width - skip_count)
        self.merge = create_latent_projection(settings.width + 2 * self.pair_count, merge_settings)
        static_fractions = torch.linspace(0, 1, static_count)
        rotating_indices = torch.arange(rotating_count) + 0.5
        # A low-discrepancy sequence, so that similar rotation rates get all timescales.
        rotating_fractions = rotating_indices * GOLDEN_RATIO % 1
        timescales = torch.cat(
            [
                _interpolate_geometric(STATIC_TIMESCALES, static_fractions),
                _interpolate_geometric(ROTATING_TIMESCALES, rotating_fractions),
            ]
        )
        is_static = torch.arange(self.pair_count) < static_count
        self.register_buffer("gate_bias", (timescales - 1).log())
        self.register_buffer("static_mask", is_static.float())
        self.register_buffer(
            "angle",
            torch.cat([static_fractions * 0, rotating_indices * math.pi / max(rotating_count, 1)]),
        )

    def _compute_gates(
        self, normalized: Tensor, action: Tensor, has_history: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the fraction of each pair that is kept, and the increments of its two units."""
        projected = self.input_projection(normalized + self.embed(action) * has_history).float()
        gate, first, second = projected.split([self.pair_count] * 3, -1)
        gate = (gate + self.gate_bias).sigmoid()
        keep = gate * has_history
        # An episode's first step initializes the static pairs, as it does a frame stack.
        write = (gate - keep) * self.static_mask - gate + 1
        return keep, first * write, second * write

    def step(self, features: Tensor, state: RecurrentState) -> tuple[Tensor, Tensor]:
        """Return the latent state and the next memory, for one step's `features` [B, width]."""
        first, second, has_history = state.memory.split([self.pair_count, self.pair_count, 1], 1)
        keep, *increments = self._compute_gates(
            self.input_norm(features), state.action, has_history
        )
        rotated = _rotate_pairs(first, second, self.angle.cos(), self.angle.sin())
        units = torch.cat(
            [keep * old + new for old, new in zip(rotated, increments, strict=True)], 1
        )
        latent = self.compute_latent(features, self.output_norm(units))
        return latent, torch.cat([units, has_history * 0 + 1], 1)

    def compute_latent(self, features: Tensor, units: Tensor) -> Tensor:
        """Return the latent state [B, width] for `features` and normalized `units` [B, 2P].

        The slowest units bypass the layers, which would discard them before they become useful.
        """
        return torch.cat(
            [self.merge(torch.cat([features, units], 1)), units[:, self.skip_slice]], 1
        )

    def create_initial_sequence(self, observation: Sequence[Tensor]) -> SequenceBatch:
        """Return one sequence of length 1 for each row of `observation`, as an episode's start."""
        indices = torch.arange(len(observation[0]), device=self.angle.device)
        memory = self.angle.new_zeros(len(indices), self.state_size)
        action = self.actions.create_zeros(1, len(indices)).to(indices.device)
        frames = tuple(part[None] for part in observation)
        return SequenceBatch(frames, action, indices[None] < 0, memory, indices)

    def forward(
        self,
        representation: RepresentationComponent,
        sequences: SequenceBatch,
        augmentation: Augmentation | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the features at each step and the units after it, each [T * N, ...]."""
        step_count, sequence_count = sequences.not_first_step.shape
        if augmentation:  # constant within a sequence, since varying shifts would look like motion
            offsets, gain, max_shift = augmentation
            augmentation = Augmentation(
                offsets[:sequence_count], gain[:sequence_count], max_shift
            ).repeat_rows(step_count)
        features = representation([part.flatten(0, 1) for part in sequences.frames], augmentation)
        normalized = self.input_norm(features.float()).view(step_count, sequence_count, -1)
        *start, has_history = sequences.memory.split([self.pair_count, self.pair_count, 1], 1)
        has_history = torch.cat([has_history[None], sequences.not_first_step[1:, :, None].float()])
        keep, *increments = self._compute_gates(normalized, sequences.action, has_history)
        # In its rotating frame of reference, every pair is static.
        angles = torch.arange(1, step_count + 1, device=keep.device).view(-1, 1, 1) * self.angle
        cos, sin = angles.cos(), angles.sin()
        unrotated = torch.stack(_rotate_pairs(increments[0], increments[1], cos, -sin), 2)
        first, second = _scan_linear_recurrence(
            keep[:, :, None], unrotated, torch.stack(start, 1)[None]
        ).unbind(2)
        return features, torch.cat(_rotate_pairs(first, second, cos, sin), 2).flatten(0, 1)

    def compute_training_latents(
        self,
        representation: RepresentationComponent,
        sequences: SequenceBatch,
        augmentation: Augmentation | None,
        unroll: int,
    ) -> tuple[Tensor, Tensor]:
        """Return the samples' latent states [B, ...] and, detached, the next `unroll` [K, B,
        ...].
        """
        features, units = self(representation, sequences, augmentation)
        inputs = (features, self.output_norm(units))
        indices = sequences.sample_indices
        with torch.no_grad():
            offsets = torch.arange(1, unroll + 1, device=indices.device) * len(sequences.memory)
            target_indices = (indices + offsets[:, None]).flatten().clamp_max(len(features) - 1)
            target_latent = self.compute_latent(
                *(x.index_select(0, target_indices) for x in inputs)
            )
        latent = self.compute_latent(*(x.index_select(0, indices) for x in inputs))
        return latent, target_latent.view(unroll, *latent.shape)

    def compute_recurrent_states(
        self, representation: RepresentationComponent, sequences: SequenceBatch
    ) -> RecurrentState:
        """Return the state that `step` takes at each of the T * N steps."""
        _, units = self(representation, sequences)
        has_history = sequences.not_first_step.flatten()[:, None]
        next_memory = torch.cat([units, torch.ones_like(units[:, :1])], 1)
        previous_memory = torch.cat([sequences.memory, next_memory[: -len(sequences.memory)]])
        return RecurrentState(previous_memory * has_history, sequences.action.flatten(0, 1))


def _interpolate_geometric(bounds: tuple[float, float], fractions: Tensor) -> Tensor:
    return bounds[0] * (bounds[1] / bounds[0]) ** fractions


def _rotate_pairs(first: Tensor, second: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return first * cos - second * sin, first * sin + second * cos


def _scan_linear_recurrence(keep: Tensor, increments: Tensor, start: Tensor) -> Tensor:
    """Return x[t] = keep[t] * x[t - 1] + increments[t], with x[-1] = start[0], by a parallel
    scan.
    """
    if len(keep) % 2:
        first = keep[:1] * start + increments[:1]
        if len(keep) == 1:
            return first
        return torch.cat([first, _scan_linear_recurrence(keep[1:], increments[1:], first)])
    keep_even, keep_odd = keep.unflatten(0, (-1, 2)).unbind(1)
    even, odd = increments.unflatten(0, (-1, 2)).unbind(1)
    odd = _scan_linear_recurrence(keep_odd * keep_even, keep_odd * even + odd, start)
    even = keep_even * torch.cat([start, odd[:-1]]) + even
    return torch.stack([even, odd], 1).flatten(0, 1)
