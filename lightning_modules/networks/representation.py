"""The representation networks, which map observations to latent states. B rows."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from lzapp.configs.model_settings import NetworkSettings
from lzapp.datamodules.spaces.spaces import ObservationPart, Spaces
from lzapp.errors import require
from lzapp.lightning_modules.networks.components import (
    DRY_RUN_BATCH_SIZE,
    ComponentFactory,
    NetworkSpec,
    are_capturable,
)
from lzapp.lightning_modules.networks.images import Augmentation, preprocess_image, to_image_planes
from lzapp.lightning_modules.networks.interfaces import EncoderComponent
from lzapp.lightning_modules.networks.layers import (
    ConvResidualBlock,
    Downsample,
    create_conv_layer,
    create_dense_layer,
    create_residual_blocks,
)
from lzapp.lightning_modules.networks.normalization import (
    MotionWeightedNormalizer,
    RunningMeanImage,
    RunningNormalizer,
)

MAX_GRID_SIDE = 10  # images are halved until no side is longer
MAX_ONE_HOT_SIZE = 2**21  # of a part, over all stacked frames


class VectorPreprocessor(nn.Module):
    """Flattens `stack` frames of a non-image part: standardized numbers or one-hot categories.

    Raises:
        LzappError: If a one-hot encoding would exceed `MAX_ONE_HOT_SIZE`.
    """

    category_values: Tensor
    category_columns: Tensor

    def __init__(self, part: ObservationPart, stack: int) -> None:
        super().__init__()
        self.normalizer: RunningNormalizer | None = None
        self.output_size = stack * (sum(part.sizes) if part.sizes else math.prod(part.shape))
        if part.sizes and part.starts:
            require(
                self.output_size <= MAX_ONE_HOT_SIZE,
                f"The one-hot encoding of '{part.name}' would have {self.output_size:,} entries, "
                f"and the limit is {MAX_ONE_HOT_SIZE:,}. Declare it as a Box or split it into a "
                "MultiDiscrete, or set model.network.encoder.",
            )
            starts = torch.tensor(part.starts * stack)
            sizes = torch.tensor(part.sizes * stack)
            columns = torch.repeat_interleave(sizes)
            first_indices = sizes.cumsum(0) - sizes
            self.register_buffer("category_columns", columns)
            values = torch.arange(self.output_size) + (starts - first_indices)[columns]
            self.register_buffer("category_values", values)
        elif part.is_sketch:
            self.normalizer = MotionWeightedNormalizer(self.output_size, stack)
        elif part.dtype != "bool":
            self.normalizer = RunningNormalizer(self.output_size)

    def forward(self, frames: Tensor) -> Tensor:
        rows = frames.flatten(1)
        if hasattr(self, "category_values"):
            return (rows.index_select(1, self.category_columns) == self.category_values).float()
        return rows.float() if self.normalizer is None else self.normalizer(rows.float())


def create_image_encoder(
    input_channels: int, halving_count: int, settings: NetworkSettings
) -> nn.Sequential:
    """Return a convolutional network that halves each side of an image `halving_count` times."""
    channels = settings.channels
    first_channels = channels // 2 if halving_count > 1 else channels
    if not settings.spatial:  # plain strided convolutions, a tenth of the cost
        strides = [4] + [2] * (halving_count - 2) if halving_count > 3 else [2] * halving_count
        if len(strides) < 3:
            strides.append(1)
        sizes = [input_channels, first_channels] + [channels] * len(strides)
        layers = [
            nn.Sequential(
                create_conv_layer(input_size, output_size, max(3, stride + 1), stride), nn.ReLU()
            )
            for input_size, output_size, stride in zip(sizes, sizes[1:], strides, strict=False)
        ]
        return nn.Sequential(*layers)
    tower = nn.Sequential(
        create_conv_layer(input_channels, first_channels, stride=2 if halving_count else 1),
        nn.ReLU(),
    )
    if halving_count > 1:
        tower.extend(
            [
                ConvResidualBlock(first_channels, first_channels),
                ConvResidualBlock(first_channels, channels, 2),
            ]
        )
    for _ in range(halving_count - 2):
        tower.extend([ConvResidualBlock(channels, channels), Downsample()])
    return tower.extend(ConvResidualBlock(channels, channels) for _ in range(settings.blocks))


def create_zero_observation(spaces: Spaces, row_count: int = 2) -> tuple[Tensor, ...]:
    """Return zeros [row_count, frame_stack, ...] for each observation part."""
    return tuple(
        torch.zeros(row_count, spaces.frame_stack, *part.shape, dtype=getattr(torch, part.dtype))
        for part in spaces.parts
    )


class Representation(nn.Module):
    """The built-in representation: one encoder for each observation part, merged into one state.

    Raises:
        LzappError: If `settings.spatial` is set and no part is an image.
    """

    capturable = True

    def __init__(self, spaces: Spaces, settings: NetworkSettings) -> None:
        super().__init__()
        self.parts = spaces.parts
        self.is_spatial = settings.spatial
        self.part_encoders = nn.ModuleList()
        self.mean_images = nn.ModuleList()
        for part, frames in zip(self.parts, create_zero_observation(spaces), strict=True):
            if part.kind != "image":
                self.mean_images.append(nn.Identity())
                self.part_encoders.append(VectorPreprocessor(part, spaces.frame_stack))
                continue
            shape = to_image_planes(part, frames).shape[1:]
            self.mean_images.append(
                RunningMeanImage(shape) if settings.centre_images else nn.Identity()
            )
            halving_count = max(0, math.ceil(math.log2(max(part.sides) / MAX_GRID_SIDE)))
            self.part_encoders.append(
                create_image_encoder(shape[0], 0 if spaces.is_game else halving_count, settings)
            )
        with torch.no_grad():
            examples = self.eval()._encode_parts(create_zero_observation(spaces), None)
        self.train()
        grids = [example for example in examples if example.ndim == 4]
        require(grids or not self.is_spatial, "model.network.spatial needs an image observation.")
        if self.is_spatial:
            self.latent_shape = tuple(grids[0].shape[1:])
            vector_size = sum(example.shape[1] for example in examples if example.ndim == 2)
            self.merge: nn.Module | None = (
                nn.Linear(vector_size, self.latent_shape[0]) if vector_size else None
            )
        else:
            self.latent_shape = (settings.width,)
            self.merge = create_latent_projection(
                sum(example[0].numel() for example in examples), settings
            )

    def update_statistics(self, observation: Sequence[Tensor]) -> None:
        """Update the normalizers and mean images with a training batch."""
        for part, mean_image, encoder, frames in self._zip_parts(observation):
            if isinstance(mean_image, RunningMeanImage):
                mean_image.update_statistics(to_image_planes(part, frames))
            elif isinstance(encoder, VectorPreprocessor) and encoder.normalizer is not None:
                encoder.normalizer.update_statistics(frames.flatten(1))

    def _zip_parts(
        self, observation: Sequence[Tensor]
    ) -> Iterator[tuple[ObservationPart, nn.Module, nn.Module, Tensor]]:
        return zip(self.parts, self.mean_images, self.part_encoders, observation, strict=True)

    def _encode_parts(
        self, observation: Sequence[Tensor], augmentation: Augmentation | None
    ) -> list[Tensor]:
        return [
            encoder(
                preprocess_image(part, mean_image, frames, augmentation)
                if part.kind == "image"
                else frames
            )
            for part, mean_image, encoder, frames in self._zip_parts(observation)
        ]

    def forward(
        self, observation: Sequence[Tensor], augmentation: Augmentation | None = None
    ) -> Tensor:
        encoded = self._encode_parts(observation, augmentation)
        vectors = [entry.flatten(1) for entry in encoded if entry.ndim == 2 or not self.is_spatial]
        merged = None if self.merge is None else self.merge(torch.cat(vectors, 1))
        if not self.is_spatial:
            return merged  # type: ignore[return-value]
        latent, *other_grids = (entry for entry in encoded if entry.ndim == 4)
        for grid in other_grids:
            latent = latent + functional.interpolate(grid, self.latent_shape[1:])
        return latent if merged is None else latent + merged[:, :, None, None]


def create_latent_projection(feature_count: int, settings: NetworkSettings) -> nn.Sequential:
    """Return a residual MLP from `feature_count` features to a normalized latent vector."""
    width, hidden = settings.width, settings.hidden
    tower = create_residual_blocks([width], hidden, settings.blocks)
    return nn.Sequential(
        create_dense_layer(feature_count, hidden),
        nn.Linear(hidden, width),
        tower,
        nn.LayerNorm(width),
    )


class CustomRepresentation(nn.Module):
    """The user's encoder, followed by a projection to the latent state.

    The encoder receives raw observations: one tensor, or a dict of the parts by name.

    Raises:
        LzappError: If the encoder cannot be built or fails its dry run.
    """

    def __init__(self, spaces: Spaces, settings: NetworkSettings) -> None:
        super().__init__()
        self.spaces = spaces
        self.latent_shape: tuple[int, ...] = (settings.width,)
        require(not settings.spatial, "model.network.encoder needs model.network.spatial false.")
        factory = ComponentFactory(
            "model.network.encoder", settings.encoder or "", settings.encoder_kwargs
        )
        encoder = factory.build_module(NetworkSpec(spaces, self.latent_shape, settings))
        self.encoder: EncoderComponent = encoder
        self.capturable = are_capturable(encoder)
        with factory.dry_run(encoder, str(spaces)):
            features = self._apply_encoder(create_zero_observation(spaces, DRY_RUN_BATCH_SIZE))
            if isinstance(features, Tensor) and features.ndim > 2:
                features = features.flatten(1)
            factory.require_output_shapes(features, features=[(DRY_RUN_BATCH_SIZE, -1)])
        self.merge = create_latent_projection(features.shape[1], settings)

    def update_statistics(self, observation: Sequence[Tensor]) -> None:
        """Do nothing: the user's encoder receives unnormalized observations."""

    def _apply_encoder(
        self, observation: Sequence[Tensor], augmentation: Augmentation | None = None
    ) -> Tensor:
        if augmentation:
            observation = list(map(augmentation.augment_raw_frames, self.spaces.parts, observation))
        parts = [
            (frames if self.spaces.frame_stack > 1 else frames[:, 0])
            .to(torch.int64 if part.sizes else torch.float32)
            .clone()  # the encoder may modify its input in place
            for part, frames in zip(self.spaces.parts, observation, strict=True)
        ]
        named = {part.name: frames for part, frames in zip(self.spaces.parts, parts, strict=True)}
        return self.encoder(named if self.spaces.parts[0].path else parts[0])

    def forward(
        self, observation: Sequence[Tensor], augmentation: Augmentation | None = None
    ) -> Tensor:
        return self.merge(self._apply_encoder(observation, augmentation).flatten(1))
