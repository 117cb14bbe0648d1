"""Shared layers. A latent state is a vector [B, width] or a grid [B, channels, height, width]."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

Shape = Sequence[int]


def create_zero_linear(input_size: int, output_size: int) -> nn.Linear:
    """Return a zero-initialized output layer: it predicts a uniform policy, or a value of 0."""
    layer = nn.Linear(input_size, output_size)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def create_dense_layer(
    input_size: int, output_size: int, batch_norm: bool = False
) -> nn.Sequential:
    """Return Linear, an optional BatchNorm1d, and ReLU."""
    norm = [nn.BatchNorm1d(output_size)] if batch_norm else []
    return nn.Sequential(nn.Linear(input_size, output_size), *norm, nn.ReLU())


class AlignedConv2d(nn.Conv2d):
    """A convolution that pads its input channels to a multiple of 8 on CUDA.

    Tensor cores need that alignment, and cuDNN would otherwise pad in a slow separate pass.
    """

    def forward(self, grid: Tensor) -> Tensor:
        if not (grid.is_cuda and (missing_channels := -self.in_channels % 8)):
            return super().forward(grid)
        grid, weight = (
            functional.pad(x, (0, 0, 0, 0, 0, missing_channels)) for x in (grid, self.weight)
        )
        return functional.conv2d(grid, weight, self.bias, self.stride, self.padding)


def create_conv_layer(
    input_size: int, output_size: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Return a padded convolution with channels-last weights, followed by BatchNorm2d."""
    conv = AlignedConv2d(
        input_size, output_size, kernel_size, stride, (kernel_size - 1) // 2, bias=False
    )
    # the outputs inherit the memory format of the weights
    conv.weight.data = conv.weight.data.to(memory_format=torch.channels_last)
    return nn.Sequential(conv, nn.BatchNorm2d(output_size))


class ConvResidualBlock(nn.Module):
    """Two convolutions with a skip connection, which is a convolution if `stride` > 1."""

    def __init__(self, input_size: int, output_size: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(
            create_conv_layer(input_size, output_size, stride=stride),
            nn.ReLU(),
            create_conv_layer(output_size, output_size),
        )
        self.skip = (
            nn.Conv2d(input_size, output_size, 3, stride, 1, bias=False) if stride > 1 else None
        )

    def forward(self, grid: Tensor) -> Tensor:
        return (self.body(grid) + (grid if self.skip is None else self.skip(grid))).relu()


class Downsample(nn.Module):
    """Average pooling that halves both sides.

    It pads explicitly: CUDA's channels-last pooling has a wrong gradient if it pads
    (pytorch#188344).
    """

    def forward(self, grid: Tensor) -> Tensor:
        return functional.avg_pool2d(functional.pad(grid, (1, 1, 1, 1)), 3, 2)


class MlpResidualBlock(nn.Module):
    """A pre-norm MLP with one hidden layer and a skip connection."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.LayerNorm(width), create_dense_layer(width, hidden), nn.Linear(hidden, width)
        )

    def forward(self, vector: Tensor) -> Tensor:
        return vector + self.body(vector)


def create_residual_blocks(latent: Shape, hidden: int, count: int) -> nn.Sequential:
    """Return `count` blocks for states of shape `latent`. `hidden` applies only to vectors."""
    size = latent[0]
    return nn.Sequential(
        *(
            ConvResidualBlock(size, size) if latent[1:] else MlpResidualBlock(size, hidden)
            for _ in range(count)
        )
    )


def create_grid_reducer(latent: Shape, channels: int) -> tuple[nn.Module, int]:
    """Return a module that reduces a grid to `channels` and flattens it, and its output size."""
    reducer = nn.Sequential(create_conv_layer(latent[0], channels, 1), nn.ReLU(), nn.Flatten())
    return reducer, channels * latent[1] * latent[2]
