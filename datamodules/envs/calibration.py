"""Chooses the encoding of each observation part from a sample of its values.

N is the number of samples.
"""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Generator, Sequence

import numpy as np
import torch

from lzapp.datamodules.envs.env_errors import wrap_env_errors
from lzapp.datamodules.envs.env_factory import EnvFactory
from lzapp.datamodules.envs.rng import use_fixed_seed
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.spaces.observations import MIN_CAMERA_SIDE, ObservationPart
from lzapp.errors import LzappError
from lzapp.kernels.execution.devices import CPU

SAMPLE_COUNT, MAX_EPISODE_SAMPLES = 32, 8
# At this ratio of magnitude to deviation, float32 resolves fewer than 256 levels of a feature.
MAX_MAGNITUDE_RATIO = 2**16
MAX_CONSTANT_MAGNITUDE = 2**20  # for a feature that did not vary in the sample
PIXEL_SCALE_TOLERANCE = 8  # the factor by which an image's values may differ from its `peak`


def sample_agent_inputs(env_factory: EnvFactory) -> Generator[AgentInput, None, None]:
    """Yield up to `SAMPLE_COUNT` non-terminal inputs from random play in a new environment.

    The batch size is 1, and float32 parts are read as float64 without an offset. The sample ends
    early at an error of the environment, which training then reports with its step number.
    """
    parts = [
        dataclasses.replace(part, dtype="float64", offset=None) if part.dtype == "float32" else part
        for part in env_factory.spaces.parts
    ]
    env_factory = copy.copy(env_factory)
    env_factory.spaces = dataclasses.replace(env_factory.spaces, parts=parts)
    env_factory.info_metrics = copy.deepcopy(env_factory.info_metrics)
    actions = env_factory.spaces.actions
    generator = torch.Generator().manual_seed(0)
    with (
        contextlib.suppress(LzappError),
        wrap_env_errors(),
        use_fixed_seed(),
        contextlib.closing(env_factory.create_vec_env([0], 0, True, CPU)) as vec_env,
    ):
        vec_env.reset()
        for _ in range(SAMPLE_COUNT):
            yield vec_env.agent_input
            scores = torch.rand(1, actions.count, generator=generator)
            if vec_env.agent_input.legal is not None:
                scores += vec_env.agent_input.legal
            vec_env.step(2 * scores - 1 if actions.continuous else scores.argmax(1))
            if vec_env.episode_lengths[0] >= MAX_EPISODE_SAMPLES:
                vec_env.start_next_episodes(np.ones(1, bool))


def stack_frames(agent_inputs: Sequence[AgentInput]) -> list[np.ndarray]:
    """Return the newest frames of `agent_inputs`: one array [N, ...] for each part."""
    stacks = zip(*(agent_input.observation for agent_input in agent_inputs), strict=True)
    return [torch.cat(part_stacks)[:, -1].numpy() for part_stacks in stacks]


def calibrate_spaces(env_factory: EnvFactory) -> None:
    """Replace the parts of `env_factory.spaces` by those that `calibrate_part` derives."""
    parts = env_factory.spaces.parts
    if env_factory.game or all(part.dtype != "float32" for part in parts):
        return
    with contextlib.closing(sample_agent_inputs(env_factory)) as sample:
        agent_inputs = list(itertools.islice(sample, 1))
        if not agent_inputs or not any(map(_needs_sample, parts, stack_frames(agent_inputs))):
            return
        agent_inputs += sample
    parts = list(map(calibrate_part, parts, stack_frames(agent_inputs)))
    env_factory.spaces = dataclasses.replace(env_factory.spaces, parts=parts)


def calibrate_part(part: ObservationPart, values: np.ndarray) -> ObservationPart:
    """Return `part` with the `kind` and the `offset` that its `values`, [N, ...], require."""
    if not _needs_sample(part, values):
        return part
    if part.kind == "image":
        is_table = _has_feature_scales(values, part.peak)
        return dataclasses.replace(part, kind="vector", is_table=True) if is_table else part
    rows = values.reshape(len(values), -1).astype(np.float64)
    median = np.quantile(rows, 0.5, axis=0, method="lower")
    deviation = np.ma.median(np.ma.masked_equal(abs(rows - median), 0), axis=0)
    needs_offset = abs(median) > (MAX_MAGNITUDE_RATIO * deviation).filled(MAX_CONSTANT_MAGNITUDE)
    if not needs_offset.any():
        return part
    return dataclasses.replace(part, offset=np.where(needs_offset, median, 0).tolist())


def _needs_sample(part: ObservationPart, values: np.ndarray) -> bool:
    """Whether the part may be a table, or may have more precision than float32 holds."""
    if part.dtype != "float32":
        return False
    if part.kind == "image":
        return min(part.sides) < MIN_CAMERA_SIDE
    is_exact = (values.astype(np.float32) == values).all()
    return not (is_exact and np.can_cast(part.source_dtype, np.float32))


def _has_feature_scales(values: np.ndarray, peak: float) -> bool:
    """Whether values far exceed `peak`, or a row, column or channel varies on a far lower scale.

    Only continuous variation counts, so that an image with a faint colour remains an image.
    """
    if abs(values).max() > PIXEL_SCALE_TOLERANCE * peak:
        return True
    return any(
        np.ptp(line, axis=0).max() < peak / PIXEL_SCALE_TOLERANCE
        and len(np.unique(line - line[0])) > max(line.size // 8, SAMPLE_COUNT)
        for axis in range(1, values.ndim)
        for line in np.moveaxis(values, axis, 0)
    )
