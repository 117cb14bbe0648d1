"""The fraction of the GPU's time that the tree's kernels take, in searches of the `atari` preset.

    python benchmarks/tree_share.py [--roots 4 512] [--device cpu]

`--device cpu` is a dry run. There the tree is Numba's, which PyTorch's profiler does not see.
"""

import argparse
import dataclasses

import gymnasium as gym
import torch
from search import measure_seconds

from lzapp.configs.model_settings import ModelSettings
from lzapp.configs.nested import read_yaml
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.lightning_modules.learner import Learner
from lzapp.run_config import find_presets

TREE_KERNELS = ("advance_trees", "move_states")
FRAME_SHAPE, FRAME_STACK = (96, 96, 3), 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--roots", type=int, nargs="+", default=[4, 512], help="as in acting and in reanalysis"
    )
    options = parser.parse_args()
    device = torch.device(options.device)
    spaces = Spaces.from_gym_spaces(
        gym.spaces.Box(0, 255, FRAME_SHAPE, "uint8"), gym.spaces.Discrete(18)
    )
    spaces = dataclasses.replace(spaces, frame_stack=FRAME_STACK)
    settings = ModelSettings.resolve(read_yaml(find_presets()["atari"])["model"], spaces.traits)
    learner = Learner(spaces, settings, None).to(device)
    for layer in learner.modules():  # heads start at zero, which would make every tree alike
        if isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()
    for root_count in options.roots:
        frames = torch.randint(
            256, (root_count, FRAME_STACK, *FRAME_SHAPE), dtype=torch.uint8, device=device
        )
        agent_input = AgentInput((frames,))
        seconds = measure_seconds(
            lambda s=agent_input: learner.actor.select_actions(s, True), device
        )
        with torch.profiler.profile() as profile:
            learner.actor.select_actions(agent_input, True)
        cuda_events = [x for x in profile.key_averages() if x.device_type.name == "CUDA"]
        times = {event.key: event.self_device_time_total for event in cuda_events}
        fractions = [
            f"{x} {times[x] / sum(times.values()):.1%}" for x in TREE_KERNELS if x in times
        ]
        summary = ", ".join(fractions) or "no tree kernel seen"
        print(f"{root_count} roots: {1000 * seconds:.2f} ms; {summary}")


if __name__ == "__main__":
    main()
