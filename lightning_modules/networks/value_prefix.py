"""The reward head, which predicts the sum of rewards since its last reset. B rows, K steps."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lzapp.configs.model_settings import NetworkSettings
from lzapp.lightning_modules.networks.layers import (
    Shape,
    create_dense_layer,
    create_grid_reducer,
    create_zero_linear,
)

LstmState = tuple[Tensor, Tensor]  # the LSTM's hidden state and cell, each [B, lstm_width]


class PrefixState(NamedTuple):
    """The state of `ValuePrefix` at a search node."""

    hidden: Tensor  # [B, lstm_width]
    cell: Tensor  # [B, lstm_width]
    prefix: Tensor  # [B], the predicted sum of rewards since the last reset
    age: Tensor  # [B, 1], steps since the last reset


class ValuePrefix(nn.Module):
    """EfficientZero's value prefix: an LSTM that resets every `prefix_horizon` steps.

    With a horizon of 1 it has no LSTM and no state. `features` is the shape of one row of the
    dynamics' reward features.
    """

    def __init__(self, features: Shape, settings: NetworkSettings) -> None:
        super().__init__()
        self.horizon = settings.prefix_horizon
        self.width = settings.lstm_width
        self.has_state = self.horizon > 1
        self.input_layers = nn.Sequential()
        self.head = nn.Sequential()
        is_grid = len(features) > 1
        size = features[0]
        if is_grid:
            reducer, size = create_grid_reducer(features, settings.head_channels)
            self.input_layers.append(reducer)
        if self.has_state:
            # An explicit cell, since ONNX Runtime's LSTM operator is slow for a single step.
            self.input_layers.append(nn.Linear(size, 4 * self.width))
            self.recurrent_layer = nn.Linear(self.width, 4 * self.width, bias=False)
            size = self.width
            # The LSTM's output starts small; unnormalised, it learns rewards far more slowly.
            self.head.extend([nn.BatchNorm1d(size), nn.ReLU()] if is_grid else [nn.LayerNorm(size)])
        hidden = settings.reward_hidden or settings.hidden
        self.head.extend(
            [create_dense_layer(size, hidden, is_grid), create_zero_linear(hidden, settings.bins)]
        )

    def _apply_lstm_cell(self, gate_inputs: Tensor, lstm_state: LstmState | None) -> LstmState:
        if lstm_state is not None:
            gate_inputs = gate_inputs + self.recurrent_layer(lstm_state[0])
        gates, cell_input = gate_inputs.split([3 * self.width, self.width], 1)
        input_gate, forget_gate, output_gate = gates.sigmoid().split([self.width] * 3, 1)
        cell = input_gate * cell_input.tanh()
        if lstm_state is not None:
            cell = cell + forget_gate * lstm_state[1]
        return output_gate * cell.tanh(), cell

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits [K, B, bins] for the `features` [K, B, ...] of a training unroll."""
        hidden_features = self.input_layers(features.flatten(0, 1))
        if self.has_state:
            lstm_state = None
            outputs = []
            for step, gate_inputs in enumerate(hidden_features.chunk(len(features))):
                lstm_state = self._apply_lstm_cell(
                    gate_inputs, lstm_state if step % self.horizon else None
                )
                outputs.append(lstm_state[0])
            hidden_features = torch.cat(outputs)
        return self.head(hidden_features).unflatten(0, features.shape[:2])

    def create_initial_state(self, latent: Tensor) -> PrefixState | None:
        """Return the zero state for the rows of `latent`, or None if there is no LSTM."""
        row_count = latent.shape[0]
        shapes = [(row_count, self.width), (row_count, self.width), (row_count,), (row_count, 1)]
        return PrefixState(*[latent.new_zeros(s) for s in shapes]) if self.has_state else None

    def step(
        self, features: Tensor, state: PrefixState | None, decode: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, PrefixState | None]:
        """Return the reward [B] of one search step, and the next state.

        Args:
            features: The reward features [B, ...].
            state: The parent node's state.
            decode: Maps logits [B, bins] to scalars [B].
        """
        if state is None:
            return decode(self.head(self.input_layers(features))), None
        hidden, cell = self._apply_lstm_cell(
            self.input_layers(features), (state.hidden, state.cell)
        )
        prefix = decode(self.head(hidden))
        keep = (state.age < self.horizon - 1).float()
        age = (state.age + 1) * keep
        # A node at the horizon keeps its reward, and passes a zero state to its children.
        next_state = PrefixState(hidden * keep, cell * keep, prefix * keep.squeeze(1), age)
        return prefix - state.prefix, next_state
