"""Trains with each seed, then scores the final checkpoint on 100 fresh episodes.

    python benchmarks/learning.py --seeds 101 102 -- --config cartpole

Time and memory are those of the whole `lzapp fit` command.
"""

import argparse
import itertools
import shlex
import sys
import tempfile
from pathlib import Path

from cli_process import TIMED_PHASES, find_single_run, read_last_metrics, run_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", required=True)
    parser.add_argument("--threads", type=int, help="by default, every core")
    parser.add_argument("--keep", type=Path, help="a directory to keep the runs in")
    parser.add_argument(
        "--at-least", dest="min_return", type=float, help="fail if a seed scores less"
    )
    parser.add_argument("fit", nargs="+", help="options of lzapp fit")
    options = parser.parse_args()
    # A checkpoint imports no module by itself.
    pairs = itertools.pairwise(options.fit)
    env_options = shlex.join(word for pair in pairs if pair[0] == "--data.env" for word in pair)
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as temporary_directory:
            root = (options.keep or Path(temporary_directory)) / str(seed)
            validation_root = Path(temporary_directory) / "validation"
            run_options = f"--seed_everything {seed} --trainer.default_root_dir {root}"
            cost = run_command(f"fit {shlex.join(options.fit)} {run_options}", options.threads)
            run_command(
                f"validate --ckpt_path {find_single_run(root)}/last.ckpt --data.val_episodes 100 "
                f"--seed_everything {seed + 10_000} --trainer.default_root_dir {validation_root} "
                f"{env_options}",
                options.threads,
            )
            metrics = read_last_metrics(find_single_run(root))
            score = read_last_metrics(find_single_run(validation_root))
        phase_fractions = [
            f"{p} {metrics.get(f'time/{p}', 0) / metrics['time/total']:.0%}" for p in TIMED_PHASES
        ]
        print(
            f"seed {seed}: return {score['val/return']:.4g} after {metrics['env_steps']:,.0f} "
            f"steps, {cost.seconds:.0f} s ({cost.cpu_seconds:.0f} of CPU), "
            f"{cost.megabytes:.0f} MB; {', '.join(phase_fractions)}",
            flush=True,
        )
        if options.min_return is not None and score["val/return"] < options.min_return:
            sys.exit(f"The return is less than {options.min_return:g}.")


if __name__ == "__main__":
    main()
