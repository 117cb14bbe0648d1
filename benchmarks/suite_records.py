"""What the suite keeps of a run: its learning curve while it trains, and then a row of a CSV."""

import csv
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, get_type_hints

from task_table import PASS_THRESHOLD, Task

LZAPP_AGENT = "lzapp"
STOCHASTIC_AGENT = "StochasticMuZero"  # lzapp with this as its only option
CPU_SECONDS_LIMITS = {"PPO": 60, "DQN": 30, "SAC": 90}  # of training, for Stable-Baselines3
FIRST_STEPS, GROWTH = 250, 1.25  # where the curve is measured
CURVE_EPISODE_FRACTION = 0.2  # of a task's episodes, played at each point

Evaluator = Callable[[int, int], Sequence[float]]  # from a number of episodes and a seed to returns


class Point(NamedTuple):
    """The cost of a run so far."""

    steps: float
    cpu_seconds: float
    seconds: float


NEVER = Point(math.inf, math.inf, math.inf)


class ResultRow(NamedTuple):
    """One run of the suite, as a row of the CSV file."""

    task: str
    agent: str
    seed: int
    mean_return: float  # of the final agent
    standard_error: float
    steps: float  # of the whole run, with lzapp's own validations
    cpu_seconds: float
    seconds: float
    threshold_steps: float  # without any evaluation; infinite if it was never confirmed
    threshold_cpu_seconds: float
    threshold_seconds: float


class Stopwatch:
    """Accumulates CPU time and wall time between `start` and `stop`."""

    def __init__(self) -> None:
        self.cpu_seconds = self.seconds = 0.0

    def start(self) -> None:
        self._cpu_start, self._start = time.process_time(), time.monotonic()

    def stop(self) -> None:
        self.cpu_seconds += time.process_time() - self._cpu_start
        self.seconds += time.monotonic() - self._start


class LearningCurve:
    """Finds the first of two evaluations in a row that reach the threshold."""

    def __init__(self, task: Task, seed: int) -> None:
        self.task, self.seed, self.next_evaluation_step = task, seed, float(FIRST_STEPS)
        self.threshold_point, self.is_confirmed = NEVER, False
        self.evaluation_timer, self.validation_timer = (
            Stopwatch(),
            Stopwatch(),
        )  # by the suite, and by lzapp
        self._cpu_start, self._start = time.process_time(), time.monotonic()

    def get_point(self, steps: int, *excluded: Stopwatch) -> Point:
        """Return the cost so far, without the suite's evaluations and the `excluded` timers."""
        pauses = (self.evaluation_timer, *excluded)
        cpu_seconds = time.process_time() - self._cpu_start - sum(x.cpu_seconds for x in pauses)
        seconds = time.monotonic() - self._start - sum(x.seconds for x in pauses)
        return Point(steps, cpu_seconds, seconds)

    def after_update(self, steps: int, evaluate: Evaluator) -> None:
        """Evaluate the agent, if that is due after `steps` environment steps."""
        if self.is_confirmed or steps < self.next_evaluation_step:
            return
        point, self.next_evaluation_step = (
            self.get_point(steps, self.validation_timer),
            steps * GROWTH,
        )
        self.evaluation_timer.start()
        self._update_threshold(
            point,
            evaluate(
                math.ceil(self.task.episodes * CURVE_EPISODE_FRACTION),
                self._get_evaluation_seed(steps),
            ),
        )
        self.evaluation_timer.stop()

    def finish(self, agent: str, steps: int, evaluate: Evaluator) -> ResultRow:
        """Score the final agent on all episodes, with no confirmation, and return the row."""
        total, point = self.get_point(steps), self.get_point(steps, self.validation_timer)
        returns = evaluate(self.task.episodes, self._get_evaluation_seed(0))
        if not self.is_confirmed:
            self._update_threshold(point, returns)
        error = statistics.pstdev(returns) / math.sqrt(len(returns))
        run = (self.task.name, agent, self.seed)
        return ResultRow(*run, statistics.fmean(returns), error, *total, *self.threshold_point)

    def _update_threshold(self, point: Point, returns: Sequence[float]) -> None:
        passes = self.task.score(statistics.fmean(returns)) >= PASS_THRESHOLD
        self.is_confirmed = passes and self.threshold_point != NEVER
        self.threshold_point = min(self.threshold_point, point) if passes else NEVER

    def _get_evaluation_seed(self, steps: int) -> int:
        """Return a seed for episodes that neither training nor another evaluation plays."""
        return hash((self.seed, steps)) % 2**31


def read_rows(path: Path) -> list[ResultRow]:
    """Return the rows of the CSV file `path`, or none if it does not exist."""
    if not path.exists():
        return []
    column_types = get_type_hints(ResultRow)
    with path.open(newline="", encoding="utf-8") as file:
        return [
            ResultRow(**{k: column_types[k](x) for k, x in row.items()})
            for row in csv.DictReader(file)
        ]


def append_row(path: Path, row: ResultRow) -> None:
    """Append `row` to the CSV file `path`, after a header if the file is empty."""
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(ResultRow._fields)
        writer.writerow(f"{x:.7g}" if isinstance(x, float) else x for x in row)
