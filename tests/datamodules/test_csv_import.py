"""CSV files, as spreadsheets and data frames save them, become the same dataset or an error."""

from pathlib import Path

import gymnasium as gym
import pytest

import lzapp
from lzapp.datamodules.replay.storage import TERMINATED, TRUNCATED

HEADER = "episode,x,speed,action,reward,terminated"
ROWS = ["0,0.5,-1,1,1.5,0", "0,0.25,2,0,2,1", "0,1,3,,,", "1,4,5,1,-1,0", "1,6,7,,,"]
SAMPLE = "\n".join([HEADER, *ROWS]) + "\n"


def join_rows(rows, header=HEADER):
    return "\n".join([header, *rows])


def read_steps(text, file_encoding="utf-8", **options):
    Path("steps.csv").write_bytes(text.encode(file_encoding))
    spaces = {
        "observation_space": gym.spaces.Box(-9, 9, (2,)),
        "action_space": gym.spaces.Discrete(2),
    }
    name = lzapp.import_csv(
        "steps.csv", "cart/logs-v0", observation=["x", "speed"], **spaces, **options
    )
    dataset = lzapp.SelfPlayDataModule(dataset=name).dataset
    dataset.load_episodes()
    return dataset.storage.transitions


EQUIVALENT = {
    "plain": (SAMPLE, {}),
    "booleans": (SAMPLE.replace(",0\n", ",False\n").replace(",1\n", ",TRUE\n"), {}),
    "interleaved": (join_rows([ROWS[index] for index in (0, 3, 1, 4, 2)]), {}),
    "BOM and CRLF": (SAMPLE.replace("\n", "\r\n"), {"file_encoding": "utf-8-sig"}),
    "index column": (join_rows([f"{i},{row}" for i, row in enumerate(ROWS)], f",{HEADER}"), {}),
    "text ids": (SAMPLE.replace("\n0,", '\n"run, b",').replace("\n1,", "\nNA,"), {}),
    "semicolons": (SAMPLE.replace(",", ";"), {}),
    "delimiter option": (SAMPLE.replace(",", "|"), {"delimiter": "|"}),
    "R's missing values": (SAMPLE.replace(",,,", ",NA,NA,NA"), {}),
    "NumPy's missing values": (SAMPLE.replace(",,,", ",nan,nan,nan"), {}),
    "tabs": (SAMPLE.replace(",", "\t"), {}),
    "decimal commas": (SAMPLE.replace(",", ";").replace(".", ","), {"decimal": ","}),
    "float actions": (SAMPLE.replace(",1,1.5", ",1.0,1.5"), {}),
    "empty rows": (SAMPLE.replace("\n1,4", "\n\n,,,,,\n1,4") + ",,,,,\n", {}),
    "header case": (join_rows(ROWS, HEADER.title().replace(",", ", ")), {}),
    "title": (f"Cart logs\n{SAMPLE}", {"skiprows": 1}),
    "UTF-16": (SAMPLE, {"file_encoding": "utf-16", "encoding": "utf-16"}),
    "step column": (join_rows([f"{i},{ROWS[i]}" for i in (2, 4, 0, 3, 1)], f"step,{HEADER}"), {}),
}


@pytest.mark.parametrize(("text", "options"), EQUIVALENT.values(), ids=EQUIVALENT)
def test_equivalent_files_give_the_same_dataset(text, options):
    steps = read_steps(text, **options)
    assert steps.frames[0].tolist() == [[0.5, -1], [0.25, 2], [1, 3], [4, 5], [6, 7]]
    assert steps.action.tolist() == [1, 0, 0, 1, 0]
    assert steps.reward.tolist() == [1.5, 2, 0, -1, 0]
    assert steps.step_type.tolist() == [0, 0, TERMINATED, 0, TRUNCATED]


INVALID = {
    "Line 3: the episode's last row has an action": join_rows(ROWS[:2] + ROWS[3:]),
    "Line 2: action is '0.9', not an integer": SAMPLE.replace(",1,1.5", ",0.9,1.5"),
    "Line 2: An action lies outside.*holds 2": SAMPLE.replace(",1,1.5", ",2,1.5"),
    "Line 2: reward is '', not a finite number": SAMPLE.replace("1.5", ""),
    "Line 2: x is '0,5'.*decimal=": SAMPLE.replace(",", ";").replace(".", ","),
    "Line 3: terminated is '2'": SAMPLE.replace(",2,1\n", ",2,2\n"),
    "Line 2: the episode ends here": SAMPLE.replace("1.5,0", "1.5,1"),
    "Line 4: the action is empty, but": SAMPLE.replace("\n1,", "\n0,").replace("2,1\n", "2,0\n"),
    "Line 2: reward is 'NA', not a finite number": SAMPLE.replace("1.5", "NA"),
    "Line 6: a row without an action has a reward": SAMPLE.replace("7,,,", "7,,3,"),
    "Line 5: episode is ''": SAMPLE.replace("\n1,4", "\n,4"),
    "Line 6: the episode's end is flagged on a row without": SAMPLE.replace("7,,,", "7,,,1"),
    "0 columns named 'reward'.*Did you mean 'rewards'": SAMPLE.replace("reward", "rewards"),
    "Expected 6 fields in line 2": SAMPLE.replace("0.5", "0,5"),
    "no rows below its header": HEADER,
}


@pytest.mark.parametrize("message", INVALID)
def test_invalid_file_is_refused_with_its_line_and_cause(message):
    with pytest.raises(lzapp.LzappError, match=f"steps.csv: .*{message}"):
        read_steps(INVALID[message])
    assert not list(Path().glob("datasets/cart/*"))


def test_mask_columns_become_action_masks():
    rows = [f"{row},{index == 1},1" for index, row in enumerate(ROWS)]
    steps = read_steps(join_rows(rows, f"{HEADER},left,right"), action_mask=["left", "right"])
    assert steps.legal.tolist() == [[0, 1], [1, 1], [0, 1], [0, 1], [0, 1]]
