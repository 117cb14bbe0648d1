"""Stacks of an observation's latest S frames: [B, S, ...], oldest first."""

import torch
from torch import Tensor


def push_frame(stack: Tensor, frame: Tensor) -> Tensor:
    """Return `stack` without its oldest frame, and with `frame`, [B, ...], as its newest."""
    newest = frame.unsqueeze(1)
    return torch.cat([stack[:, 1:], newest], 1) if stack.shape[1] > 1 else newest


def create_initial_stack(frame: Tensor, frame_count: int) -> Tensor:
    """Return an episode's first stack: a view that repeats `frame`, [B, ...], S times."""
    return frame[:, None].expand(-1, frame_count, *frame.shape[1:])
