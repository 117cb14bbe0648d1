"""The explorer as a replaceable component."""

from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    assert_identical,
    create_trainer,
    load_replay,
    load_training_state,
    run_command,
    train_module,
)

import lzapp
from lzapp.datamodules.exploration.count_based import CountBasedExplorer


class PredictionErrorExplorer(lzapp.Explorer):
    """Learns to predict a coordinate, and adds the prediction error to the action."""

    saved = ("predictor", "optimizer", "error")

    def __init__(self, blueprint):
        self.predictor = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.Adam(self.predictor.parameters(), 0.1)
        self.error = torch.zeros(blueprint.lanes, 1)

    def choose(self, proposal):
        return (proposal.action + self.error).tanh()

    def observe(self, outcome):
        observation = outcome.final.observation[0][:, -1]
        error = self.predictor(observation[:, :2]) - observation[:, 2:]
        self.optimizer.zero_grad()
        error.square().mean().backward()
        self.optimizer.step()
        self.error = error.detach()


def define_explorer(function, **attributes):
    """Return an explorer class whose `choose` is `function`, and which saves `attributes`."""
    methods = {"choose": lambda _, proposal: function(proposal), "saved": tuple(attributes)}
    return type("CustomExplorer", (lzapp.Explorer,), methods | attributes)


def test_default_explorer_equals_explicit_count_based_explorer():
    data = SHORT_RUN_SETTINGS | {"random_share": 0.5}
    explicit = train_module("Pendulum-v1", explorer=CountBasedExplorer, **data)
    assert_identical(explicit.state_dict(), train_module("Pendulum-v1", **data).state_dict())


def test_an_explorer_that_learns_resumes_bit_identically():
    uninterrupted = train_module(
        "Pendulum-v1", explorer=PredictionErrorExplorer, **SHORT_RUN_SETTINGS
    )
    trainer = create_trainer(max_steps=3)
    train_module(
        "Pendulum-v1", trainer=trainer, explorer=PredictionErrorExplorer, **SHORT_RUN_SETTINGS
    )
    trainer.save_checkpoint("early.ckpt")
    module = lzapp.EfficientZero()
    data = lzapp.SelfPlayDataModule(
        "Pendulum-v1", explorer=PredictionErrorExplorer, **SHORT_RUN_SETTINGS
    )
    create_trainer(max_epochs=-1).fit(module, datamodule=data, ckpt_path="early.ckpt")
    assert_identical(module.state_dict(), uninterrupted.state_dict())
    assert_identical(module.loop.replay.get_arrays(), uninterrupted.loop.replay.get_arrays())


def test_checkpoint_imports_its_explorer_only_if_allowed(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("user_explorer.py").write_text("from toys import CountingExplorer\n")
    command = (
        f"fit --config cartpole {TINY_RUN_OPTIONS} --data.explorer user_explorer.CountingExplorer"
    )
    uninterrupted = run_command(f"{command} --data.explorer_kwargs.every 2")
    resumed = run_command(f"{command} --data.explorer_kwargs.every 2 --trainer.max_steps 7")
    monkeypatch.setattr("user_explorer.CountingExplorer", None)
    with pytest.raises(SystemExit, match=r"--parts user_explorer\.CountingExplorer"):
        run_command(f"fit --ckpt_path {resumed}/last.ckpt")
    assert lzapp.evaluate(resumed / "last.ckpt", episodes=1)["return"]
    options = "--parts toys.CountingExplorer --trainer.accelerator cpu"
    run_command(f"fit --ckpt_path {resumed}/last.ckpt {options}")
    assert_identical(load_training_state(resumed), load_training_state(uninterrupted))


def test_run_resumes_with_another_explorer():
    run_directory = run_command(f"fit --config cartpole {TINY_RUN_OPTIONS} --trainer.max_steps 7")
    step_count = (load_replay(run_directory)[0]["arrays"]["step_type"] == 0).sum()
    run_command(f"fit --ckpt_path {run_directory}/last.ckpt --data.explorer toys.CountingExplorer")
    assert (
        sum(torch.load(next(run_directory.glob("replay*")))[0]["explorer"]["taken"])
        == 40 - step_count
    )


def test_custom_explorer_applies_to_games():
    first_legal = define_explorer(lambda proposal: proposal.situation.legal.byte().argmax(1))
    model = {"search": {"simulations": 2}, "arena": {"games": 2}}
    data = SHORT_RUN_SETTINGS | {"explorer": first_legal, "val_episodes": 0}
    arrays = train_module("tictactoe", model, **data).loop.replay.get_arrays()
    is_step = (arrays["insert_step"] > 0) & (arrays["step_type"] == 0)
    assert is_step.sum() == 64
    assert_identical(arrays["action"][is_step], arrays["legal"][is_step].byte().argmax(1))


@pytest.mark.parametrize(
    ("env", "explorer", "message"),
    [
        ("CartPole-v1", "nowhere.Explorer", "cannot be imported"),
        ("CartPole-v1", toys.Nim, "must be an lzapp.Explorer"),
        ("CartPole-v1", define_explorer(lambda x: 1 / 0), "failed in choose: ZeroDivisionError"),
        ("CartPole-v1", define_explorer(lambda x: None), "failed in choose"),
        ("CartPole-v1", define_explorer(lambda x: x.action[:1]), r"must return \[4\] integers"),
        ("CartPole-v1", define_explorer(lambda x: x.action / 2), r"must return \[4\] integers"),
        ("CartPole-v1", define_explorer(lambda x: x.action + 2), "not from 0 to 1"),
        ("Pendulum-v1", define_explorer(lambda x: x.action * torch.nan), "not from -1 to 1"),
        ("tictactoe", define_explorer(lambda x: x.action * 0), "illegal action"),
        ("CartPole-v1", define_explorer(None, count=0), "saves 'count'.* each of 4 environments"),
        ("CartPole-v1", define_explorer(None, kinds=np.full(4, range)), "nothing but numbers"),
    ],
)
def test_invalid_explorer_raises_an_error_that_names_the_setting(env, explorer, message):
    with pytest.raises(lzapp.LzappError, match=rf"data\.explorer \(.*\) .*{message}"):
        train_module(env, explorer=explorer, **SHORT_RUN_SETTINGS)
