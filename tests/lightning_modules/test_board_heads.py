"""The ownership loss and the per-cell policy head."""

import pytest
import torch
from networks import create_learner, randomize_weights
from run_helpers import SHORT_RUN_SETTINGS, TINY_RUN_OPTIONS, run_command, train_module

import lzapp
from lzapp.datamodules.games.in_a_row import ConnectFour, Gomoku
from lzapp.datamodules.replay.augmentation import SymmetryAugmentation
from lzapp.datamodules.seeding import make_generator
from lzapp.lightning_modules.losses.inputs import LossInputs


@pytest.fixture(scope="module")
def learner_and_batch():
    """A learner, and samples whose windows reach the end of a game of three in a row."""
    model = {
        "loss": {"ending": 1.0},
        "search": {"simulations": 2},
        "arena": {"games": 2, "matches": 1},
    }
    data = SHORT_RUN_SETTINGS | {"env_steps": 240, "val_episodes": 0, "opening_moves": 0}
    module = train_module("gomoku", model, env_kwargs={"size": 5, "connect": 3}, **data)
    batch = module.loop.replay.target_buffers[0].sample_batch(64, 1.0, 0, make_generator(0))
    augmentation = SymmetryAugmentation.from_game(Gomoku(5, 3), "cpu")
    return module.members["agent"], augmentation.augment_batch(batch, make_generator(1))


def test_final_position_extends_the_sample_under_any_symmetry(learner_and_batch):
    _, batch = learner_and_batch
    first = batch.frames[0][:, 0, :2]
    last = batch.last_frame[:, :2]
    same_perspective = batch.player_sign.prod(1)
    assert {*same_perspective.tolist()} == {-1, 1}
    last = last.where(same_perspective.view(-1, 1, 1, 1) > 0, last.flip(1))
    assert (last >= first).all()
    assert torch.equal((last ^ first).sum((1, 2, 3)), batch.length)


def test_each_perspective_has_separate_ownership_outputs(learner_and_batch):
    learner, batch = learner_and_batch
    network, same_perspective = learner.network, batch.player_sign.prod(1) > 0
    unrolled = network([batch.frames[0]], batch.action.T)
    (loss,) = network.ending(LossInputs(network, batch, None, unrolled, None))
    for rows, half in ((same_perspective, 0), (~same_perspective, 1)):
        (gradient,) = torch.autograd.grad(
            loss[rows].sum(), network.ending.head.bias, retain_graph=True
        )
        assert gradient.view(2, -1)[half].all() and not gradient.view(2, -1)[1 - half].any()


def test_cell_features_change_only_that_cells_logit():
    learner = randomize_weights(create_learner(game=Gomoku(5, 3), network={"cell_policy": True}))
    prediction = learner.network.prediction.eval()
    torch.nn.init.zeros_(prediction.policy[-1].weight)
    latent = torch.zeros(2, *learner.network.representation.latent_shape)
    latent[1, :, 1, 3] = 1
    before, after = prediction(latent)[0]
    assert (before != after).nonzero().tolist() == [[8]]


def test_fewer_actions_than_cells_have_no_logits_by_cell():
    learner = create_learner(game=ConnectFour(), network={"cell_policy": True})
    assert learner.network.prediction.cell_policy_head is None


def test_ownership_loss_requires_a_board_game():
    with pytest.raises(lzapp.LzappError, match="needs a board game"):
        create_learner(loss={"ending": 1.0})


def test_ownership_loss_can_be_added_to_a_vector_network():
    fit = f"fit --data.env gomoku {TINY_RUN_OPTIONS}"
    first_run = run_command(f"{fit} --model.network.spatial false --model.loss.ending 0")
    second_run = run_command(f"{fit} --init_from {first_run}/last.ckpt --model.loss.ending 1")
    assert "loss/ending" in (second_run / "metrics.csv").read_text()
