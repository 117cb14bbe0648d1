"""Converts a CSV file of logged steps into a Minari dataset. N rows."""

import csv
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from lzapp.datamodules.spaces.spaces import MASK_KEY, ActionSpec, Spaces
from lzapp.errors import LzappError, format_suggestion, import_extra, require

BOOLEANS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
# How R, NumPy, databases and spreadsheets write an empty cell, in lowercase.
MISSING_VALUES = ("", "na", "nan", "null", "none", "n/a", "#n/a")
SKIPROWS_HINT = " If the header is not the first line, pass skiprows=."


def import_csv(
    path: str | Path,
    dataset_id: str,
    *,
    observation_space: gym.Space,
    action_space: gym.Space,
    observation: str | Sequence[str],
    action: str | Sequence[str] = "action",
    reward: str = "reward",
    terminated: str = "terminated",
    episode: str = "episode",
    step: str | None = None,
    action_mask: Sequence[str] = (),
    **read_options: Any,
) -> str:
    """Store the episodes of a CSV file as a Minari dataset, for `data.dataset`.

    Each row holds an observation, the action taken on it, and that action's reward and
    termination flag. Each episode has a last row with only its final observation. Rows of
    different episodes may be interleaved. Column names ignore case and surrounding spaces.

    Args:
        path: The file, whose first row names the columns. Other columns are ignored.
        dataset_id: A new Minari id, such as `cart/logs-v0`.
        observation_space, action_space: Each a Box, Discrete, MultiDiscrete or MultiBinary.
        observation, action: The columns of each, in the order of the flattened space.
        reward, terminated, episode: The columns of the reward, the flag and the episode id.
        step: A numeric column that orders each episode's rows. By default it is `step` if that
            column exists, and otherwise the rows are in file order.
        action_mask: The columns of the action mask, if the environment has one.
        read_options: Arguments of `pandas.read_csv`, such as `encoding`, `decimal` or `skiprows`.

    Returns:
        `dataset_id`.

    Raises:
        LzappError: The file cannot be read, or a row is invalid. Nothing is stored then.
    """
    minari = import_extra("minari", "minari", "lzapp.import_csv")
    require(
        observation_space.shape is not None and action_space.shape is not None,
        "lzapp.import_csv needs Box, Discrete, MultiDiscrete or MultiBinary spaces.",
    )
    spaces = Spaces.from_gym_spaces(observation_space, action_space)
    try:
        table = _CsvTable(path, read_options)
        is_final = table.get_cells(action).map(str.lower).isin(MISSING_VALUES).to_numpy().all(1)
        columns = {
            "observations": table.parse_space(observation, observation_space),
            "actions": table.parse_space(action, action_space, is_final),
            "rewards": table.parse_numbers(reward, is_final)[:, 0],
            "terminations": table.parse_flags(terminated, is_final)[:, 0],
        }
        columns["truncations"] = np.zeros_like(is_final)
        if "truncated" in table.cells:
            columns["truncations"] = table.parse_flags("truncated", is_final)[:, 0]
        masks = table.parse_flags(action_mask, is_final) if action_mask else None
        if masks is not None:
            spaces.actions.flatten_mask(masks, len(masks))
        _require_valid_actions(table, spaces.actions, columns["actions"], is_final)
        is_ended = columns["terminations"] | columns["truncations"]
        buffers = []
        for rows in table.group_rows(episode, step):
            _require_complete_episode(table, rows, is_final, is_ended)
            table.require_rows(
                columns["rewards"][rows[-1:]] == 0,
                rows[-1:],
                "a row without an action has a reward. Put each reward in the row of the action "
                "that earned it.",
            )
            fields = {name: values[rows[:-1]] for name, values in columns.items()}
            fields["observations"] = columns["observations"][rows]
            infos = {} if masks is None else {MASK_KEY: masks[rows]}
            buffers.append(minari.data_collector.EpisodeBuffer(**fields, infos=infos))
    except LzappError as error:
        raise LzappError(f"{path}: {error}") from error
    try:
        # Minari warns about optional metadata, such as the author.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            minari.create_dataset_from_buffers(
                dataset_id,
                buffers,
                observation_space=observation_space,
                action_space=action_space,
                jpeg_encoding=False,
            )
    except (TypeError, ValueError) as error:
        raise LzappError(f"The dataset {dataset_id} cannot be created: {error}") from error
    return dataset_id


class _CsvTable:
    """The non-empty rows of a CSV file as text, indexed by their line numbers."""

    def __init__(self, path: str | Path, read_options: dict[str, Any]) -> None:
        self.pandas = import_extra("pandas", "minari", "lzapp.import_csv")
        options = {"engine": "python", "encoding": "utf-8-sig"} | read_options
        if "delimiter" not in options:  # an alias of `sep`; None detects it
            options.setdefault("sep", None)
        self.decimal = str(options.pop("decimal", "."))
        try:
            cells = self.pandas.read_csv(
                path, header=None, dtype=str, na_filter=False, skip_blank_lines=False, **options
            )
        except (OSError, TypeError, ValueError, csv.Error) as error:
            raise LzappError(
                f"It cannot be read: {' '.join(str(error).split())}. If it is not UTF-8, pass "
                f"encoding=.{SKIPROWS_HINT}"
            ) from error
        cells = cells.fillna("").apply(lambda column: column.str.strip())
        skipped = options.get("skiprows")
        cells.index += 1 + (skipped if isinstance(skipped, int) else 0)
        cells = cells[(cells != "").any(axis=1)]
        require(len(cells) > 1, "It has no rows below its header.")
        self.cells = cells[1:].set_axis(list(cells.iloc[0].str.lower()), axis=1)

    def get_cells(self, names: str | Sequence[str]) -> Any:
        """Return the DataFrame of the columns `names`."""
        names = [name.strip().lower() for name in ([names] if isinstance(names, str) else names)]
        header = list(self.cells.columns)
        for name in names:
            require(
                header.count(name) == 1,
                f"It has {header.count(name)} columns named '{name}' among {header!r:.200}."
                + (format_suggestion(name, set(header) - {name}) or SKIPROWS_HINT),
            )
        return self.cells[names]

    def require_rows(self, is_valid: np.ndarray, rows: np.ndarray, message: str) -> None:
        """Raise `message` with the line of the first of `rows` that is not valid."""
        if not is_valid.all():
            raise LzappError(f"Line {self.cells.index[rows[is_valid.argmin()]]}: {message}")

    def _require_cells(self, names: str | Sequence[str], is_valid: np.ndarray, kind: str) -> None:
        if not is_valid.all():
            cells = self.get_cells(names)
            row, column = np.argwhere(~is_valid)[0]
            value = cells.iloc[row, column]
            name = cells.columns[column]
            hint = ' For decimal commas, pass decimal=",".' if "," in value else ""
            raise LzappError(f"Line {cells.index[row]}: {name} is {value!r}, not {kind}.{hint}")

    def parse_numbers(
        self, names: str | Sequence[str], skipped: np.ndarray | bool = False
    ) -> np.ndarray:
        """Return int64 or float64 [N, columns]. Empty cells in `skipped` rows, bool [N], are 0."""

        def parse_column(texts: Any) -> Any:
            texts = texts.str.lower()
            texts = texts.mask(texts.isin(MISSING_VALUES) & skipped, "0").replace(BOOLEANS)
            swapped = str.maketrans(self.decimal + ".", "." + self.decimal)
            return self.pandas.to_numeric(texts.str.translate(swapped), errors="coerce")

        numbers = self.get_cells(names).apply(parse_column).to_numpy()
        self._require_cells(names, np.isfinite(numbers), "a finite number")
        return numbers

    def parse_flags(self, names: str | Sequence[str], skipped: np.ndarray) -> np.ndarray:
        """Return bool [N, columns]."""
        numbers = self.parse_numbers(names, skipped)
        self._require_cells(names, np.isin(numbers, (0, 1)), "0, 1, true or false")
        return numbers == 1

    def parse_space(
        self, names: str | Sequence[str], space: gym.Space, skipped: np.ndarray | bool = False
    ) -> np.ndarray:
        """Return [N, *space.shape], without a cast that would lose precision."""
        numbers = self.parse_numbers(names, skipped)
        shape = space.shape or ()
        require(
            numbers.shape[1] == np.prod(shape),
            f"{space} needs {int(np.prod(shape))} columns, but {names!r:.200} are named.",
        )
        is_float = np.issubdtype(space.dtype, np.floating)
        if not is_float:
            self._require_cells(names, numbers % 1 == 0, "an integer")
        return numbers.astype(np.float64 if is_float else np.int64).reshape(-1, *shape)

    def group_rows(self, episode: str, step: str | None) -> list[np.ndarray]:
        """Return each episode's row indices, with episodes in order of first appearance."""
        ids = self.get_cells(episode).to_numpy()
        self._require_cells(episode, ids != "", "an episode id")
        codes = self.pandas.factorize(ids[:, 0])[0]
        step = step or ("step" if "step" in self.cells else None)
        times = self.parse_numbers(step)[:, 0] if step else np.arange(len(codes))
        order = np.lexsort((times, codes))
        is_start = np.diff(codes[order]) > 0
        is_later = is_start | (np.diff(times[order]) > 0)
        self.require_rows(is_later, order[1:], f"its episode has another row with this {step}.")
        return np.split(order, np.flatnonzero(is_start) + 1)


def _require_valid_actions(
    table: _CsvTable, actions: ActionSpec, values: np.ndarray, is_final: np.ndarray
) -> None:
    try:
        actions.encode(values[~is_final])
    except LzappError:
        for row in np.flatnonzero(~is_final):  # one by one, to name the line
            try:
                actions.encode(values[row : row + 1])
            except LzappError as error:
                raise LzappError(f"Line {table.cells.index[row]}: {error}") from error


def _require_complete_episode(
    table: _CsvTable, rows: np.ndarray, is_final: np.ndarray, is_ended: np.ndarray
) -> None:
    table.require_rows(
        is_final[rows[-1:]],
        rows[-1:],
        "the episode's last row has an action. Add a row with the observation that followed it, "
        "and leave that row's action, reward and terminated empty.",
    )
    table.require_rows(
        ~is_final[rows[:-1]], rows, "the action is empty, but the episode has later rows."
    )
    table.require_rows(np.array([len(rows) > 1]), rows, "the episode has no row with an action.")
    table.require_rows(
        ~is_ended[rows[:-2]], rows, "the episode ends here, but has later rows with actions."
    )
    table.require_rows(
        ~is_ended[rows[-1:]] | is_ended[rows[-2]],
        rows[-1:],
        "the episode's end is flagged on a row without an action. Flag the row of the action that "
        "ended it.",
    )
