"""Replay takes memory in proportion to the run's budget."""

import minari_datasets
from run_helpers import assert_identical, load_replay

import lzapp


def test_huge_capacity_is_trimmed_to_the_budget_and_the_run_can_be_extended():
    data = {"env_steps": 64, "envs": 4, "batch_size": 8, "capacity": 10**11, "val_episodes": 0}
    run = lzapp.fit(minari_datasets.CliffCost, seed=0, data=data)  # every step takes two rows
    before = load_replay(run.folder)[0]
    run = lzapp.fit(
        minari_datasets.CliffCost, ckpt_path=run.folder / "last.ckpt", data={"env_steps": 256}
    )
    after = load_replay(run.folder)[0]
    assert len(before["arrays"]["reward"]) == before["write_count"] == 32
    assert len(after["arrays"]["reward"]) == after["write_count"] == 128
    assert_identical(after["arrays"]["frames.0"][:32], before["arrays"]["frames.0"])
