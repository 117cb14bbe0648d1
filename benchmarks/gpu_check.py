"""Runs what needs a real GPU, in under ten minutes, and writes one report.

    python benchmarks/gpu_check.py [--report gpu-report.md] [--jobs 4] [--device cpu] [--only WORD]

It works from a bare checkout. What cannot run, or does not fit in the time, is named as skipped.
`--device cpu` rehearses the same steps without a card, with Gloo and Triton's interpreter.
"""

import argparse
import importlib.util
import itertools
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

CHECKOUT = Path(__file__).resolve().parents[1]
TIME_LIMIT = 570  # seconds
PRESET_MODULES = {"atari": ("ale_py",), "dmc": ("dm_control",), "lunarlander": ("Box2D", "pygame")}
DERIVED_CONFIGS = {  # that no preset has, or only one that needs MuJoCo
    "sketches": ("--data.env ALE/Pong-v5", ("ale_py",)),
    "a Q-gradient policy": ("--data.env Pendulum-v1 --model.loss.continuous_policy gradient", ()),
    "chance nodes": ("--data.env 2048", ()),
}


class Check(NamedTuple):
    """One command of the report."""

    name: str
    arguments: str  # for python
    seconds: int  # at most
    required_modules: tuple[str, ...] = ()


def list_checks(output_directory: str, device: str) -> list[Check]:
    """Return all checks. The last one measures speed and must run alone."""
    train = f"--trainer.accelerator {device}"
    fit = (
        f"-m lzapp fit {train} --trainer.default_root_dir {output_directory} "
        "--trainer.max_steps 30 --data.warmup_steps 256 "
        "--data.val_episodes 2 --data.val_max_steps 20 "
        "--data.val_opponent random --model.search.val_simulations 16 --data.capacity 20000"
    )
    pytest = "-m pytest -q -rs -p no:cacheprovider --tb=short --show-capture=no tests"
    search = f"{pytest}/kernels/test_search.py tests/kernels/test_chance_nodes.py"
    networks = f"{pytest}/lightning_modules/test_cuda.py"
    if device == "cpu":  # what would take a CPU minutes
        fit += " --data.batch_size 4 --trainer.max_steps 2 --model.search.simulations 2"
        search += " --deselect tests/kernels/test_search.py::test_reproduces_mctx"
    learning_command = (
        f"benchmarks/learning.py --seeds 301 --at-least 475 -- --config cartpole {train}"
    )
    grid = "--roots 8 256 --actions 18 --simulations 16 --rules gumbel --models lstm conv"
    all_checks = [
        Check("the search's tests", search, 300, ("pytest",)),
        Check("gradients against the CPU's", f"{networks} -k gradients", 300, ("pytest",)),
        Check("graphs and streams", f"{networks} -k 'not gradients'", 400, ("pytest",)),
        Check("cartpole reaches 475", learning_command, 300),
        Check("one-rank DDP fit", f"{fit} --config cartpole --trainer.strategy ddp", 120),
    ]
    for path in sorted(CHECKOUT.glob("configs/*.yaml")):
        if path.stem != "derived":
            required_modules = PRESET_MODULES.get(path.stem.partition("_")[0], ())
            all_checks.append(
                Check(f"fit {path.stem}", f"{fit} --config {path.stem}", 300, required_modules)
            )
    for name, (options, required_modules) in DERIVED_CONFIGS.items():
        all_checks.append(Check(f"fit {name}", f"{fit} {options}", 300, required_modules))
    return [
        *all_checks,
        Check("search benchmark", f"benchmarks/search.py --device {device} {grid}", 120),
    ]


def run_check(check: Check, deadline: float) -> tuple[str, str]:
    """Run `check` before the monotonic time `deadline`, and return its status and output."""
    seconds = min(check.seconds, deadline - time.monotonic())
    if missing := [name for name in check.required_modules if not importlib.util.find_spec(name)]:
        return f"skipped: needs {', '.join(missing)}", ""
    if seconds < 15:
        return "skipped: out of time", ""
    path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    start_time = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, *shlex.split(check.arguments)],
        cwd=CHECKOUT,
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return f"FAILED: not done in {seconds:.0f} s", process.communicate()[0]
    return (
        f"{'FAILED' if process.returncode else 'passed'} in {time.monotonic() - start_time:.0f} s",
        output,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--jobs", type=int, default=4, help="checks that run at once")
    parser.add_argument("--only", nargs="+", default=[""], help="words in the checks' names")
    options, deadline = parser.parse_args(), time.monotonic() + TIME_LIMIT
    report, available = options.report, options.device == "cpu" or torch.cuda.is_available()
    device_name = (
        torch.cuda.get_device_name() if available and options.device == "cuda" else "No GPU"
    )
    triton = metadata.version("triton") if importlib.util.find_spec("triton") else "absent"
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton}"
    summary, details = (
        [f"# GPU check\n\n{device_name}; {versions}\n\n| Check | Result |\n|---|---|"],
        [],
    )

    def run_if_available(check: Check) -> tuple[Check, str, str]:
        return check, *(run_check(check, deadline) if available else ("skipped: no GPU", ""))

    with (
        tempfile.TemporaryDirectory() as output_directory,
        ThreadPoolExecutor(options.jobs) as pool,
    ):
        selected = [
            x
            for x in list_checks(output_directory, options.device)
            if any(w in x.name for w in options.only)
        ]
        concurrent_checks, timed_checks = selected[:-1], selected[-1:]
        results = itertools.chain(
            pool.map(run_if_available, concurrent_checks), map(run_if_available, timed_checks)
        )
        for check, verdict, output in results:
            print(f"{check.name}: {verdict}", flush=True)
            summary.append(f"| {check.name} | {verdict} |")
            if output:
                details.append(f"\n## {check.name}\n\n```\n{output[-6000:]}```")
            report.write_text("\n".join(summary + details) + "\n", encoding="utf-8")
    print(f"Wrote {report}.")
    sys.exit(any("FAILED" in row for row in summary) or not available)


if __name__ == "__main__":
    main()
