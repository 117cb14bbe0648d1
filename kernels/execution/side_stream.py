"""A CUDA stream on which acting and reanalysis overlap with the learner's update."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class SideStream:
    """A high-priority stream for searches, whose small kernels fit between the learner's.

    Synchronising with this stream does not wait for the learner's work, or leave the GPU idle.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device, priority=-1)

    def wait_for_main_stream(self) -> None:
        """Order the side stream's later work after all work queued on the current stream."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Run the block on the side stream, and make the current stream wait for it."""
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream(self.device).wait_stream(self.stream)
