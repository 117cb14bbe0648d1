"""`lzapp compare` and `lzapp plot`: grouping, labels, intervals and bands."""

import csv
import io
import itertools
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from run_helpers import TINY_RUN_OPTIONS, read_metric_column, run_command

from lzapp.commands.compare import compute_t_critical_value
from lzapp.commands.plot import compute_band, draw_curves
from lzapp.commands.run_groups import find_groups
from lzapp.commands.run_labels import label_groups
from lzapp.configs.nested import iterate_leaves, merge_nested, read_yaml

FORMAT_1_CONFIG = read_yaml(
    Path(__file__).parent / "format_1/MuZero/config.yaml"
)  # 160 steps, 20 updates
NUMERIC_KEYS = [
    key
    for key, value in iterate_leaves({"model": FORMAT_1_CONFIG["model"]})
    if type(value) in (int, float)
][:20]
run_numbers = itertools.count(1)


def write_run(seed, scores, changes=None, metric="val/return"):
    """Write the directory of a run with two validations, or of a stopped run with one."""
    number = next(run_numbers)
    config = FORMAT_1_CONFIG | {"seed_everything": seed}
    for key, value in (changes or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        config = merge_nested(config, value)
    directory = Path("runs", str(number))
    directory.mkdir(parents=True)
    (directory / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    (directory / "run.json").write_text(json.dumps({"started": number}))
    lines = [f"step,env_steps,seconds,time/total,{metric}"]
    for half, score in enumerate(scores, 1):
        lines.append(f"{10 * half - 1},{80 + 40 * half},{half},{half + number / 1000},{score}")
    (directory / "metrics.csv").write_text("\n".join(lines) + "\n")
    return directory


@pytest.fixture
def run_compare(capsys):
    def get_columns(*names, paths="runs"):
        capsys.readouterr()
        run_command(f"compare {paths} --csv")
        out, get_columns.stderr = capsys.readouterr()
        return [tuple(row[name] for name in names) for row in csv.DictReader(io.StringIO(out))]

    return get_columns


def get_label_texts():
    return [label.text for label in label_groups(find_groups(["runs"], "val/return"))]


@pytest.mark.parametrize(
    ("degrees_of_freedom", "expected"),
    [(1, 12.706205), (2, 4.302653), (9, 2.262157), (1000, 1.962339)],
)
def test_t_critical_value_matches_tables(degrees_of_freedom, expected):
    assert compute_t_critical_value(degrees_of_freedom) == pytest.approx(expected, abs=1e-6)


def test_final_scores_with_an_interval(run_compare, capsys):
    for seed, score in enumerate((10, 20, 60)):
        write_run(seed, [99, score])
    write_run(0, [99, -5], {"model.optimizer.lr": 0.01})
    three, one = run_compare("seeds", "mean", "ci95_low", "ci95_high", "model.optimizer.lr")
    margin = 4.302653 * math.sqrt(700 / 3)
    assert list(map(float, three)) == pytest.approx([3, 30, 30 - margin, 30 + margin, 0.002])
    assert one == ("1", "-5.0", "", "", "0.01")
    run_command("compare runs -o out/scores.csv")
    assert "30  -35.72 to 95.72      3    160  CartPole-v1" in capsys.readouterr().out
    assert len(Path("out/scores.csv").read_text().splitlines()) == 3


def test_a_seed_counts_once(run_compare):
    first, repeated, _ = write_run(1, [0, 10]), write_run(1, [0, 20]), write_run(1, [90])
    write_run(2, [0, 40])
    shutil.copytree(repeated, "runs/deeper/copy")
    Path("runs/deeper/circle").symlink_to(Path("runs").absolute())
    equivalent_paths = f"runs {repeated.absolute()} runs/../{repeated}/metrics.csv"
    assert run_compare("seeds", "mean", paths=equivalent_paths) == [("2", "30.0")]
    assert f"{first} is left out" in run_compare.stderr and run_compare.stderr.count("\n") == 3


def test_unfinished_runs_get_separate_rows(run_compare):
    for seed, scores in enumerate(([0, 10], [1], [3])):
        write_run(seed, scores)
    write_run(0, [0, 7], {"data.final_updates": 10})
    with (write_run(3, [5]) / "metrics.csv").open("a") as file:
        file.write("19,160,2,2.0,\n19,160,2,,4")  # killed as it wrote its last validation
    assert run_compare("finished", "env_steps", "seeds", "mean") == [
        ("true", "160", "1", "10.0"),
        ("false", "120", "3", "3.0"),
        ("false", "160", "1", "7.0"),
    ]


@pytest.mark.parametrize("score", ["nan", "-inf"])
def test_non_finite_score_is_reported(run_compare, score):
    write_run(1, [5, 10])
    non_finite = write_run(2, [5, score])
    without_metric = write_run(3, [1, 2], {}, "x")
    empty = write_run(4, [])
    assert run_compare("seeds", "mean", "ci95_low") == [("2", "nan", "")]
    assert all(
        f"{directory} " in run_compare.stderr for directory in (non_finite, without_metric, empty)
    )


def test_only_settings_that_affect_the_score_split_groups(run_compare):
    neutral_changes = {
        "trainer.default_root_dir": "elsewhere",
        "trainer.logger": {"class_path": "pytorch_lightning.loggers.CSVLogger"},
        "trainer.callbacks": [{"class_path": "pytorch_lightning.callbacks.LearningRateMonitor"}],
        "trainer.precision": "32-true",
        "format": 1,
        "data.format": 1,
        "name": None,
        "model.search.compile": True,
        "model.network.added_since": None,
        "model.network.added_kwargs": {},
    }
    relevant_changes = {
        "trainer.precision": "bf16-mixed",
        "trainer.callbacks": [{"class_path": "mine.Pruning"}],
        "model.network.added_since": "mine:Gru",
        "data.env_kwargs": {"is_slippery": False},
        "model.members": {"a": {}},
        "name": "wide",
    }
    write_run(0, [0, 1])
    for seed, (key, value) in enumerate([*neutral_changes.items(), *relevant_changes.items()], 1):
        write_run(seed, [0, 1], {key: value})
    assert run_compare("seeds") == [
        (str(1 + len(neutral_changes)),),
        *[("1",)] * len(relevant_changes),
    ]


def test_equal_names_do_not_merge_different_settings():
    for name, rate in [("wide", 0.1), ("wide", 0.2), ("narrow", 0.2)]:
        write_run(1, [0, 1], {"name": name, "model.optimizer.lr": rate})
    assert get_label_texts() == ["wide, optimizer.lr=0.1", "wide, optimizer.lr=0.2", "narrow"]


def test_real_runs_branches_and_validations(run_compare):
    fit = f"fit --config cartpole {TINY_RUN_OPTIONS}"
    finished = run_command(fit)
    parent = run_command(f"{fit} --seed_everything 1 --trainer.max_steps 10")
    run_command(f"validate --ckpt_path {finished}/last.ckpt").rename("runs/renamed")
    branch = f"fit --ckpt_path {parent}/last.ckpt --trainer.default_root_dir"
    run_command(f"{branch} faster --model.optimizer.lr 0.01")
    run_command(f"{branch} first --seed_everything 2")
    last = run_command(f"{branch} second --seed_everything 3")
    mean = (
        read_metric_column(finished, "val/return")[-1] + read_metric_column(last, "val/return")[-1]
    ) / 2
    assert run_compare("seeds", "finished", "branch.from", paths="second first faster runs") == [
        ("2", "true", ""),
        ("1", "true", "{model.optimizer.lr: 0.002}"),
    ]
    assert run_compare.stderr.count("shares its past") == 2
    assert float(run_compare("mean", paths=".")[0][0]) == mean
    with pytest.raises(SystemExit, match="results of lzapp validate"):
        run_command("compare runs/renamed")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "no directory nowhere"),
        ("runs --metric val/retrun", "Did you mean 'val/return'"),
        ("runs -o scores.txt", "must end in .csv"),
        ("runs -o {}/metrics.csv", "holds a run's metrics"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_command(f"compare {arguments.format(write_run(1, [0, 1]))}")


def test_names_are_escaped_in_csv_table_and_plot(run_compare, capsys):
    names = ["=1+1", " @x", "_first", r"$\nonsense$", "[bold]a[/b]", "a\x1b[2J\nb"]
    for name in names:
        write_run(1, [0, 1], {"name": name})
    escaped = [*names[:-1], r"a\x1b[2J\nb"]
    assert run_compare("setting") == [("'=1+1",), ("' @x",), *zip(escaped[2:], strict=True)]
    run_command("compare runs")
    lines = capsys.readouterr().out.splitlines()[1:]
    assert all(itertools.starmap(str.endswith, zip(lines, escaped, strict=True)))
    with pytest.importorskip("matplotlib").rc_context({"svg.fonttype": "none"}):
        run_command("plot runs -o curves.svg")
    assert all(f">{name}<" in Path("curves.svg").read_text() for name in escaped)


def test_twenty_differences_keep_a_short_legend(capsys):
    pytest.importorskip("matplotlib")
    for values in np.random.default_rng(0).integers(1, 4, (12, 20)).tolist():
        write_run(1, [0, 1], dict(zip(NUMERIC_KEYS, values, strict=True)))
    texts = get_label_texts()
    assert len(set(texts)) == 12 and max(map(len, texts)) < 130
    axes = draw_curves(find_groups(["runs"], "val/return"), texts, "val/return", "steps").axes[0]
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines}) == 12
    assert axes.get_legend().get_window_extent().y1 < axes.get_window_extent().y0
    run_command("compare runs")
    assert capsys.readouterr().out.count("=") > 12 * 12


def test_an_ablation_names_what_each_run_changed():
    write_run(1, [0, 1])
    for key in NUMERIC_KEYS:
        write_run(1, [0, 1], {key: 7})
    changed = [f"{key.removeprefix('model.')}=7" for key in NUMERIC_KEYS]
    assert get_label_texts() == [f"CartPole-v1, MuZero, {text}" for text in ["baseline", *changed]]


def test_a_band_does_not_extend_a_stopped_run():
    for seed, scores in enumerate(([0, 10], [3, 20], [9])):
        write_run(seed, scores)
    (group,) = find_groups(["runs"], "val/return")
    x, *curves, has_all_seeds = compute_band(group, "env_steps", "val/return")
    assert np.array([x, *curves]).tolist() == [[120, 160], [0, 10], [4, 15], [9, 20]]
    assert has_all_seeds.tolist() == [True, False]


def test_comparing_and_plotting_import_no_torch():
    write_run(1, [0, 1])
    code = (
        "import sys, lzapp.commands.plot; from lzapp.cli import main;"
        "main(['compare', 'runs']); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)
