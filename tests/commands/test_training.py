"""`fit` and `validate`, from the command line."""

import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import toys
import yaml
from run_helpers import (
    TINY_RUN_OPTIONS,
    assert_identical,
    find_latest_run,
    load_checkpoint,
    read_metric_column,
    run_command,
    start_process,
    wait_for_process,
)

import lzapp
from lzapp.cli import COMMANDS
from lzapp.datamodules.games.in_a_row import ConnectFour
from lzapp.datamodules.games.solved_positions import read_positions
from lzapp.datamodules.seeding import derive_seed
from lzapp.run_config import find_presets

POSITIONS = Path(__file__).parents[1] / "datamodules" / "connect4_positions.jsonl"


def test_fit_custom_environment_end_to_end():
    Path("mine.py").write_text(
        "import gymnasium, toys\ngymnasium.register('Mine-v0', toys.CombinationLock)"
    )
    output = wait_for_process(
        start_process(
            f"fit --data.env mine:Mine-v0 {TINY_RUN_OPTIONS.replace('--seed_everything 0', '')}"
        )
    )
    directory = find_latest_run()
    config = yaml.safe_load((directory / "config.yaml").read_text())
    assert f"seed         {config['seed_everything']}" in output
    assert "filling replay" in output and "steps 160/160" in output and "val/is_success" in output
    assert output.startswith("environment") and "lzapp:" not in output and "\x1b" not in output
    assert {"best.ckpt", "last.ckpt", "metrics.csv"} <= set(os.listdir(directory))
    assert (
        read_metric_column(directory, "env_steps")[-1] == 160
        and len(read_metric_column(directory, "val/return")) == 2
    )

    validation_directory = run_command(output.rpartition("next         lzapp")[2].splitlines()[0])
    assert (
        validation_directory != directory
        and len(read_metric_column(validation_directory, "val/return")) == 1
    )
    repeated = run_command(f"fit --config {directory / 'config.yaml'}")
    assert_identical(
        load_checkpoint(repeated)["state_dict"], load_checkpoint(directory)["state_dict"]
    )


@pytest.mark.parametrize("preset", find_presets())
def test_every_preset_runs(preset):
    budget = "--data.env_steps 24 --data.batch_size 2 --data.val_max_steps 3 --data.validations 1"
    if preset == "dmc_pixels":  # in a separate process, since MuJoCo selects its renderer once
        probe = [
            sys.executable,
            "-c",
            "from dm_control import suite; suite.load('cartpole', 'swingup').physics.render()",
        ]
        if subprocess.run(
            probe, env=os.environ | {"MUJOCO_GL": "osmesa"}, capture_output=True
        ).returncode:
            pytest.skip("needs OSMesa")
        output = wait_for_process(
            start_process(f"fit --config {preset} {TINY_RUN_OPTIONS} {budget}", MUJOCO_GL="osmesa")
        )
        assert "deprecated" not in output
    else:
        run_command(f"fit --config {preset} {TINY_RUN_OPTIONS} {budget}")
    assert load_checkpoint(find_latest_run())["global_step"] == 3
    assert torch.tensor(read_metric_column(find_latest_run(), "loss/value")).isfinite().all()


def test_custom_convolutions_keep_their_memory_layout():
    directory = run_command(
        f"fit --data.env toys:BrightHalf --model.network.encoder toys.FlatteningEncoder "
        f"{TINY_RUN_OPTIONS}"
    )
    trained = load_checkpoint(directory)["state_dict"][
        "members.agent.network.representation.encoder.weight"
    ]
    agent = lzapp.load(directory / "last.ckpt", parts=toys.FlatteningEncoder)
    loaded = agent.network.representation.encoder.weight
    assert trained.stride() == loaded.stride() == toys.FlatteningEncoder().weight.stride()
    assert torch.equal(trained, loaded)


def test_mujoco_trains_by_id():
    assert read_metric_column(
        run_command(f"fit --data.env Hopper-v5 {TINY_RUN_OPTIONS}"), "val/return"
    )


def print_config(options, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"^0$"):
        run_command(f"{options} --print_config")
    return yaml.safe_load(capsys.readouterr().out)


def test_later_config_sources_take_precedence(capsys):
    Path("mine.yaml").write_bytes(
        "\ufeffdata:\r\n  env_steps: 2e4\r\n  envs: '16'\r\n  action_repeat:\r\n".encode()
    )
    options = "--data.envs 2 --config cartpole --config mine.yaml --data.capacity=100_000"
    config = print_config(f"fit {options} --model MuZero --trainer.max_steps 1e3", capsys)
    data, network = config["data"], config["model"]["network"]
    assert data["action_repeat"] == 1
    assert (data["env"], data["env_steps"], data["envs"]) == ("CartPole-v1", 20_000, 2)
    assert (data["capacity"], config["trainer"]["max_steps"], network["prefix_horizon"]) == (
        100_000,
        1000,
        1,
    )
    assert print_config("fit --data.env connect4", capsys)["model"]["algorithm"] == "AlphaZero"
    assert print_config("fit", capsys)["data"]["env"] is None


def test_validate_merges_options_with_stored_settings():
    directory = run_command(
        f"fit --config connect4 {TINY_RUN_OPTIONS} --model.network.channels 4 "
        "--model.search.c_init 2"
    )
    options = f"--model.search.simulations 9 --data.positions {POSITIONS} --data.val_episodes 0"
    result = run_command(f"validate --ckpt_path {directory}/best.ckpt {options}")
    search = yaml.safe_load((result / "config.yaml").read_text())["model"]["search"]
    assert (search["simulations"], search["val_simulations"], search["c_init"]) == (9, 9, 2)

    states, scores = read_positions(POSITIONS, ConnectFour())
    actions = lzapp.load(directory / "best.ckpt", simulations=9).plan(states).action
    perfect = (scores[range(200), actions] == scores.amax(1)).float().mean().item()
    assert read_metric_column(result, "val/perfect_moves") == [pytest.approx(perfect)]
    assert read_metric_column(result, "val/good_moves")[0] > perfect


def test_gymnasium_loop_scores_the_same_as_validate():
    directory = run_command(
        f"fit --config cartpole {TINY_RUN_OPTIONS} --data.frame_stack 3 --data.val_max_steps 500"
    )
    result = run_command(
        f"validate --ckpt_path {directory}/last.ckpt --data.val_episodes 5 --seed_everything 7"
    )
    agent = lzapp.load(directory / "last.ckpt")
    env = gym.make("CartPole-v1")
    total = 0
    for env_index in range(5):
        agent.reset()
        observation, _ = env.reset(seed=derive_seed(derive_seed(7, "validation"), env_index, 0))
        is_done = False
        while not is_done:
            observation, reward, *ends, _ = env.step(agent.act(observation))
            total += reward
            is_done = any(ends)
    assert read_metric_column(result, "val/return") == [pytest.approx(total / 5)]


def test_custom_encoder_logger_and_callback():
    encoder_options = (
        "--model.network.encoder toys.Encoder --model.network.encoder_kwargs.features 5"
    )
    extras = "--trainer.logger CSVLogger --trainer.logger.save_dir logs"
    extras += " --trainer.callbacks+ LearningRateMonitor --trainer.callbacks+ ModelCheckpoint"
    extras += " --trainer.callbacks.monitor loss/value --trainer.callbacks.dirpath lowest"
    directory = run_command(
        f"fit --data.env toys:CombinationLock {encoder_options} {extras} {TINY_RUN_OPTIONS}"
    )
    assert load_checkpoint(directory)["state_dict"][
        "members.agent.network.representation.encoder.weight"
    ].shape == (5, 2)
    assert "lr-AdamW" in next(Path("logs").rglob("metrics.csv")).read_text()
    assert any(Path("lowest").glob("*.ckpt"))
    with pytest.raises(lzapp.LzappError, match="name it again"):
        lzapp.load(directory / "best.ckpt")
    assert lzapp.load(directory / "best.ckpt", parts="toys.Encoder").act([5, 0]) in (0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("fti", "Did you mean 'fit'"),
        ("fit", "--data.env"),
        ("fit --config cartpol", "Did you mean 'cartpole'"),
        ("fit --config cartpole --model.search.simulation 3", "'model.search.simulations'"),
        ("fit --config cartpole --trainer.max_step 3", "'trainer.max_steps'"),
        ("fit --config typo.yaml", "'model.search.simulations'"),
        ("fit --config broken.yaml", "broken.yaml"),
        ("fit --config twice.yaml", "twice"),
        ("fit --config cartpole --model Muzero", "MuZero"),
        ("fit --config cartpole --model AlphaZero", "needs a game"),
        ("fit --config cartpole --data.envs many", "data.envs"),
        ("fit --config cartpole --data.envs 0", "data.envs must be at least 1"),
        ("fit --config cartpole --data.env_steps 3", "twice data.envs"),
        ("fit --config cartpole --data.capacity 9", "data.capacity must be at least"),
        ("fit --config cartpole --data.capacity 1e13 --data.env_steps 1e13", "lower data.capacity"),
        ("fit --config cartpole --model.search.simulations 1e10", "fewer simulations"),
        ("fit --config cartpole --model.search.discount 2", "from 0 to 1"),
        ("fit --config cartpole --model.targets.unroll 2", "prefix_horizon"),
        ("fit --config cartpole --model.arena.gate 0.6", "two-player"),
        ("fit --config cartpole --trainer.accelerator gpuu", "accelerator"),
        ("fit --config cartpole --data.env_kwargs.gravity 1", "gravity"),
        ("fit --config cartpole --trainer.default_root_dir typo.yaml", "run directory"),
        ("fit --data.env CartPol-v1", "CartPole"),
        ("fit --data.env conect4", "connect4"),
        ("fit --data.env nowhere:Thing-v0", "nowhere"),
        ("fit --data.env toys:Unseedable", "raised TypeError"),
        ("fit --config cartpole --model.members '{a: {search: 3}}'", "members.a.search"),
        ("validate", "--ckpt_path"),
        ("validate --ckpt_path none.ckpt", "no checkpoint at none.ckpt"),
    ],
)
def test_invalid_input_gives_a_one_line_error(options, message):
    Path("typo.yaml").write_text("model:\n  search:\n    simulatons: 3\n")
    Path("broken.yaml").write_text("data:\n\tenv: [")
    Path("twice.yaml").write_text("data: {envs: 2}\ndata: {env: CartPole-v1, env_steps: 32}")
    with pytest.raises(SystemExit) as exit_info:
        run_command(options)
    assert (
        message in exit_info.value.code
        and "\n" not in exit_info.value.code
        and len(exit_info.value.code) < 300
    )


@pytest.mark.parametrize(
    ("module", "env", "install"),
    [
        ("ale_py", "ALE/Pong-v5", r'".\[atari\]"'),
        ("pyspiel", "openspiel:go", r'".\[openspiel\]"'),
        ("dm_control", "dm_control/walker-walk-v0", r'".\[dmc\]".* --no-deps dm_control'),
    ],
)
def test_missing_extra_error_gives_the_install_command(module, env, install, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=f"pip install {install}"):
        run_command(f"fit --data.env {env}")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "the robot fell over"),
        ("die", "has died"),
        ("reward", "reward is NaN"),
        ("seen", "NaN"),
    ],
)
def test_environment_failure_stops_the_run_and_leaves_a_checkpoint(fault, cause):
    env = f"--data.env toys:Counter --data.env_kwargs '{{fault: {fault}, fault_after: 25}}'"
    with pytest.raises(SystemExit, match=f"step 100: .*{cause}"):
        run_command(f"fit {env} --data.subprocess {fault == 'die'} {TINY_RUN_OPTIONS}")
    assert lzapp.load(find_latest_run() / "last.ckpt").act([0]) in (0, 1)


def test_nan_loss_stops_the_run_and_leaves_finite_weights():
    with pytest.raises(SystemExit, match=r"At update \d.*NaN"):
        run_command(
            f"fit --config cartpole {TINY_RUN_OPTIONS} --model.optimizer.lr 1e30 "
            "--model.optimizer.name sgd"
        )
    assert all(
        weight.isfinite().all()
        for weight in load_checkpoint(find_latest_run())["state_dict"].values()
    )


def test_searching_acting_and_evaluating_never_import_lightning():
    directory = run_command(f"fit --config cartpole {TINY_RUN_OPTIONS}")
    script = (
        f"import sys, lzapp; lzapp.search; lzapp.load('{directory}/best.ckpt').act([0, 0, 0, 0]);"
        f"lzapp.evaluate('{directory}/best.ckpt', episodes=1);"
        "assert not [name for name in sys.modules if 'lightning' in name.split('.')[0]]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--help", "usage: lzapp COMMAND"),
        ("fit --help", "Samples per update.*Peak learning rate."),
        ("validate --trainer.devices 1 -h", "Score a checkpoint.*--trainer.help"),
        ("fit --data.evn CartPole-v1", "Did you mean 'data.env'"),
        ("fit --config cartpole --trainer.max_step 3", "Did you mean 'trainer.max_steps'"),
        ("fit --sead 3", "Unknown setting 'sead'"),
        ("fit --config search.yaml", "Did you mean 'model.search.simulations'"),
        ("fit --config trainer.yaml", "Did you mean 'trainer.devices'"),
        ("fit --config cartpol", "Did you mean 'cartpole'"),
        ("export best.ckpt --outptu onnx", "unrecognized arguments: --outptu"),
        *((f"{name} --help", f"usage: lzapp {name}") for name in list(COMMANDS)[2:]),
    ],
)
def test_help_and_unknown_options_import_no_torch(command, expected):
    Path("search.yaml").write_text("model: {search: {simulatons: 3}}")
    Path("trainer.yaml").write_text("trainer: {device: 1}")
    script = "import sys, lzapp.cli; sys.modules['torch'] = None; lzapp.cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", script, *command.split()], capture_output=True, text=True
    )
    assert re.search(expected, " ".join((result.stdout + result.stderr).split()))
    assert "Traceback" not in result.stderr
