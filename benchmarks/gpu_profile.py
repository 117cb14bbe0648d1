"""Measure the update rate of a warm training run, then profile its kernels and its host code.

    python benchmarks/gpu_profile.py [--config atari] [--device cpu] [--set KEY=VALUE ...]

The warm-up and the target period are set so that each update reanalyses as many steps as it does
at the end of a full run.
"""

import argparse
import collections
import cProfile
import pstats
import tempfile
import time
from typing import Any

import torch
import yaml
from pytorch_lightning import Callback, Trainer
from torch.profiler import DeviceType, profile

import lzapp

PROFILED_UPDATES = 20


class UpdateProfiler(Callback):
    """After `skipped` updates: time `timed` updates, then profile the host and the device."""

    def __init__(self, skipped: int, timed: int) -> None:
        self.timed = timed
        self.host_profile, self.device_profile = cProfile.Profile(), profile()
        self.last_update = skipped + timed + 2 * PROFILED_UPDATES
        self.actions = {
            skipped: self.start_timer,
            skipped + timed: self.report_rate,
            skipped + timed + PROFILED_UPDATES: self.report_host_profile,
            self.last_update: self.report_device_profile,
        }

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if action := self.actions.get(trainer.global_step):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            action()

    def start_timer(self) -> None:
        self.start_time = time.perf_counter()

    def report_rate(self) -> None:
        print(f"{self.timed / (time.perf_counter() - self.start_time):.1f} updates a second")
        self.host_profile.enable()

    def report_host_profile(self) -> None:
        self.host_profile.disable()
        print(f"Host time in {PROFILED_UPDATES} updates")
        statistics = pstats.Stats(self.host_profile).strip_dirs()
        statistics.sort_stats("cumulative").print_stats(70)
        statistics.sort_stats("tottime").print_stats(15)
        self.device_profile.start()

    def report_device_profile(self) -> None:
        self.device_profile.stop()
        streams: dict[int, dict[str, list[float]]] = collections.defaultdict(dict)
        for event in self.device_profile.events():
            if event.device_type == DeviceType.CUDA:
                durations = streams[event.device_resource_id].setdefault(event.name, [])
                durations.append(event.device_time / 1000 / PROFILED_UPDATES)
        for stream, kernels in streams.items():
            total = sum(map(sum, kernels.values()))
            count = sum(map(len, kernels.values())) / PROFILED_UPDATES
            print(f"Stream {stream}: {total:.2f} ms in {count:.0f} kernels for each update")
            for name, durations in sorted(kernels.items(), key=lambda item: -sum(item[1]))[:40]:
                count = len(durations) / PROFILED_UPDATES
                print(f"{sum(durations):8.3f} ms {count:6.1f}x  {name[:130]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="atari")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--skipped", type=int, default=100, help="updates before the timed ones")
    parser.add_argument("--timed", type=int, default=200, help="updates that are timed")
    parser.add_argument("--set", nargs="+", default=[], help="such as model.search.compile=false")
    options = parser.parse_args()
    profiler = UpdateProfiler(options.skipped, options.timed)
    sections: dict[str, Any] = {
        "data": {"warmup_steps": 10_000},
        "model": {"targets": {"target_every": 20}},
    }
    for assignment in options.set:
        key, _, value = assignment.partition("=")
        *groups, name = key.split(".")
        group = sections
        for group_name in groups:
            group = group.setdefault(group_name, {})
        group[name] = yaml.safe_load(value)
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = {
            "accelerator": options.device,
            "callbacks": [profiler],
            "default_root_dir": output_directory,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "limit_val_batches": 0,
            "max_steps": profiler.last_update,
        }
        lzapp.fit(config=options.config, seed=0, trainer=trainer, **sections)


if __name__ == "__main__":
    main()
