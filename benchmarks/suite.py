"""Trains lzapp with no config on each task, beside Stable-Baselines3, and checks the targets.

    python benchmarks/suite.py --jobs 2
    python benchmarks/suite.py --tasks Inventory exploration --seeds 7 --csv trial.csv
    python benchmarks/suite.py --report

Each finished run is added to the CSV, and a run that is already there is not repeated. Every run
has one thread. The exit status is 1 if a target is missed, or a run is missing.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import gymnasium as gym
from suite_records import (
    CPU_SECONDS_LIMITS,
    LZAPP_AGENT,
    STOCHASTIC_AGENT,
    ResultRow,
    append_row,
    read_rows,
)
from suite_report import Comparison, find_missed_targets, format_report
from task_table import TASKS, Task, create_env
from tasks import RareEventWrapper

Job = tuple[str, str, int]  # task, agent, seed
SEEDS = [1, 2, 3]


def is_supported(agent: str, task: Task) -> bool:
    """Return whether `agent` supports the task's action space and memory requirement."""
    if agent not in CPU_SECONDS_LIMITS:
        return True
    if task.group == "memory":  # Stable-Baselines3 has no recurrent policy
        return False
    discrete = isinstance(create_env(task.scored_env).action_space, gym.spaces.Discrete)
    return agent != ("SAC" if discrete else "DQN")


def run_job(job: Job, output_directory: Path | None) -> ResultRow:
    """Train and score one job in a worker process, importing only the library that it needs."""
    name, agent, seed = job
    RareEventWrapper.instances.clear()  # a run that failed may have left some open
    if agent not in CPU_SECONDS_LIMITS:
        import suite_lzapp

        return suite_lzapp.run_lzapp(TASKS[name], agent, seed, output_directory)
    import suite_baselines

    return suite_baselines.run_baseline(TASKS[name], agent, seed)


def run_all(jobs: list[Job], options: argparse.Namespace) -> None:
    """Run `jobs` and append their rows. Only idle workers get one, so Ctrl-C starts no more."""
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    pending_jobs, running = iter(jobs), {}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for count in range(1, len(jobs) + 1):
            for job in itertools.islice(pending_jobs, options.jobs - len(running)):
                running[pool.submit(run_job, job, options.keep)] = job
            future = next(as_completed(running))
            name, agent, seed = running.pop(future)
            if error := future.exception():
                result = "".join(traceback.format_exception(error))
            else:
                append_row(options.csv, row := future.result())
                score = TASKS[name].score(row.mean_return)
                result = f"return {row.mean_return:g}, score {score:.2f}"
            print(f"{count}/{len(jobs)} {name}, {agent}, seed {seed}: {result}", file=sys.stderr)


def parse_options() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*TASKS, *dict.fromkeys(x for task in TASKS.values() for x in (task.kind, task.group))]
    add, agents = parser.add_argument, [LZAPP_AGENT, *CPU_SECONDS_LIMITS, STOCHASTIC_AGENT]
    add("--tasks", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--agents", nargs="+", choices=agents, default=agents, help="to run, in this order")
    add("--seeds", nargs="+", type=int, help=f"of lzapp: {SEEDS}, or for --report all in the CSV")
    add("--baseline-seeds", nargs="+", type=int, default=[1], help="of the other agents")
    add("--jobs", type=int, default=1, help="concurrent runs")
    add("--csv", type=Path, default=Path(__file__).parents[1] / "docs" / "suite.csv")
    add("--keep", type=Path, help="a directory to keep lzapp's runs in")
    add("--report", action="store_true", help="run nothing")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    tasks = [x for x in TASKS.values() if {x.name, x.kind, x.group} & {*options.tasks}]
    recorded_jobs = {row[:3] for row in read_rows(options.csv)}
    if unknown_tasks := sorted({name for name, *_ in recorded_jobs} - TASKS.keys()):
        sys.exit(f"{options.csv} has runs of tasks that TASKS lacks: {', '.join(unknown_tasks)}.")
    recorded_seeds = sorted({seed for _, agent, seed in recorded_jobs if agent == LZAPP_AGENT})
    seeds = options.seeds or (options.report and recorded_seeds) or SEEDS
    if not options.report:
        options.csv.touch()  # a wrong path fails before anything trains
        jobs = [
            (task.name, agent, seed)
            for agent in options.agents
            for seed in (seeds if agent == LZAPP_AGENT else options.baseline_seeds)
            for task in tasks
            if (task.name, agent, seed) not in recorded_jobs and is_supported(agent, task)
        ]
        try:
            run_all(list(dict.fromkeys(jobs)), options)
        except KeyboardInterrupt:
            sys.exit("Stopped. The same command resumes.")
    rows = [row for row in read_rows(options.csv) if row.agent != LZAPP_AGENT or row.seed in seeds]
    comparisons = [Comparison.from_rows(task, rows) for task in tasks]
    print(format_report(comparisons))
    if missed_targets := find_missed_targets(comparisons, seeds):
        print("\n### Targets missed\n", *[f"- {line}" for line in missed_targets], sep="\n")
        sys.exit(1)


if __name__ == "__main__":
    main()
