"""DDP with real processes, over gloo on loopback."""

import os
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest
import torch
from bandits import POLICY_BIAS, make_bias
from run_helpers import (
    TINY_RUN_OPTIONS,
    assert_identical,
    find_latest_run,
    fork_process,
    load_checkpoint,
    load_replay,
    load_training_state,
    read_metric_column,
    run_command,
    start_process,
    wait_for_checkpoint,
    wait_for_process,
)

TWO_RANKS = "--trainer.devices 2 --trainer.strategy ddp --trainer.accelerator cpu"
SAVE_RANK_STATE = "--trainer.callbacks+ run_helpers.SaveRankState"
POSITIONS = Path(__file__).parents[1] / "datamodules" / "connect4_positions.jsonl"


def load_rank_state():
    """Return the state that SaveRankState wrote, after asserting that both ranks have the same."""
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert_identical(first, second)
    return first


def test_uneven_episodes_and_an_unused_weight_on_two_ranks():
    env = "--data.env toys:UnevenLengths --data.env_kwargs '{short: 5, long: 500}'"
    component = "--model.network.prediction toys.HeadsWithUnusedParameter"
    validation = "--data.val_episodes 5 --data.val_share 2"
    output = wait_for_process(
        start_process(
            f"fit {env} {TINY_RUN_OPTIONS} {TWO_RANKS} {SAVE_RANK_STATE} {component} {validation}"
        )
    )
    assert (load_rank_state()["weights"]["members.agent.network.prediction.unused"] == 1).all()
    assert load_rank_state()["counts"]["return"] == 5
    assert read_metric_column(find_latest_run(), "val/return")[-1] == pytest.approx(
        (3 * 5 + 2 * 20) / 5
    )
    assert load_checkpoint(find_latest_run())["global_step"] == 20  # as on one rank
    _, returns = load_checkpoint(find_latest_run(), "best.ckpt")["lzapp"]["best_history"][-1]
    assert returns[:10] == [5, 20, 5, 20, 5] * 2  # additional episodes, in seed order
    assert output.count("best.ckpt scores") == output.count("Finished after 160") == 1
    assert len(os.listdir("runs")) == 1


def test_ranks_select_the_same_final_weights():
    callback = "{class_path: bandits.ForcedPolicies, init_args: {actions: [[0, 1]]}}"
    options = f"--trainer.callbacks+ '{callback}' {SAVE_RANK_STATE}"
    wait_for_process(
        fork_process(f"fit --data.env bandits:Bandit {TINY_RUN_OPTIONS} {TWO_RANKS} {options}")
    )
    weights = load_rank_state()["weights"]
    assert_identical(weights[f"members.agent.network.{POLICY_BIAS}"], make_bias(1))
    assert_identical(load_checkpoint(find_latest_run())["state_dict"], weights)
    assert read_metric_column(find_latest_run(), "val/return")[-1] == 3


def test_two_torchrun_nodes_train_one_game():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"--master_addr=127.0.0.1 --master_port={probe.getsockname()[1]}"
    game = f"--config connect4 --model.network.channels 4 --data.positions {POSITIONS}"
    options = (
        f"--trainer.num_nodes 2 --trainer.strategy ddp --model.arena.gate 0.5 {SAVE_RANK_STATE}"
    )
    unseeded_options = TINY_RUN_OPTIONS.replace("--seed_everything 0", "")
    command = f"fit {game} {unseeded_options} {options} --model.arena.games 5"
    launcher = f"-m torch.distributed.run --nnodes=2 --nproc_per_node=1 {address} --node_rank="
    for node in [start_process(command, f"{launcher}{rank}".split()) for rank in (0, 1)]:
        wait_for_process(node)
    assert load_rank_state()["counts"]["good_moves"] == 200
    results = [
        read_metric_column(find_latest_run(), f"arena/{name}")[0]
        for name in ("wins", "draws", "losses")
    ]
    assert sum(results) == 5


def test_run_stopped_by_sigterm_to_one_rank_resumes_with_any_world_size():
    command = (
        f"fit --config cartpole {TINY_RUN_OPTIONS} {TWO_RANKS} --data.env_steps 400 "
        "--data.capacity 1000 --data.explorer toys.CountingExplorer"
    )
    parts = "--parts toys.CountingExplorer"
    process = fork_process(command)
    run_directory = wait_for_checkpoint(process)
    psutil.Process(process.pid).children()[0].terminate()
    wait_for_process(process, 128 + signal.SIGTERM)
    saved_replay = load_replay(run_directory)
    assert (
        len(list(run_directory.glob("replay*"))) == 2
        and load_checkpoint(run_directory)["global_step"] < 50
    )
    assert not torch.equal(
        saved_replay[0]["arrays"]["frames.0"][0], saved_replay[1]["arrays"]["frames.0"][0]
    )

    single_rank_directory = run_command(
        f"fit --ckpt_path {run_directory}/last.ckpt {parts} --trainer.default_root_dir elsewhere"
    )
    for env_id, state in saved_replay.items():
        frames = state["arrays"]["frames.0"]
        assert torch.equal(
            load_replay(single_rank_directory)[env_id]["arrays"]["frames.0"][: len(frames)], frames
        )
    for state in torch.load(
        next(single_rank_directory.glob("replay*"))
    ).values():  # counts are per environment
        arrays = state["replay"]["arrays"]
        taken = arrays["action"][arrays["step_type"] == 0].bincount(minlength=2)
        assert state["explorer"]["taken"] == taken.tolist()

    # With worker threads on each rank, the result equals that of a run without them.
    threads = "--trainer.callbacks+ run_helpers.AssertWorkerThreads"
    wait_for_process(
        start_process(
            f"fit --ckpt_path {run_directory}/last.ckpt {parts} {TWO_RANKS} {threads}",
            OMP_NUM_THREADS="2",
        )
    )
    wait_for_process(fork_process(command))
    assert find_latest_run() != run_directory
    assert_identical(load_training_state(run_directory), load_training_state(find_latest_run()))


def test_a_killed_rank_ends_the_job_with_an_error():
    budget = "--data.env_steps 100000 --data.warmup_steps 40"
    process = fork_process(f"fit --config cartpole {TINY_RUN_OPTIONS} {TWO_RANKS} {budget}")
    run_directory = wait_for_checkpoint(process)
    time.sleep(0.2)
    psutil.Process(process.pid).children()[0].kill()
    assert "Traceback" not in wait_for_process(process, None)
    assert load_checkpoint(run_directory)["global_step"] >= 1
