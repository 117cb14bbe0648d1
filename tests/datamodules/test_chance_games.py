"""Games with chance: their rules, search on them, self-play and the commands."""

import io
import pickle
import re
from pathlib import Path

import pytest
import torch
from chance_games import Bet, Jackpot, Lottery
from networks import create_learner, randomize_weights
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    assert_identical,
    get_mean_score,
    load_training_state,
    run_command,
    train_module,
)
from torch.testing import assert_close

import lzapp
from lzapp.datamodules.games.chance import sample_initial_states, sample_outcomes, step_to_decision
from lzapp.datamodules.games.checker import find_first_difference
from lzapp.datamodules.games.game import permute_cells, sample_legal_actions, sample_openings
from lzapp.datamodules.games.openspiel import OpenSpielGame
from lzapp.datamodules.games.opponents import RandomOpponent, make_opponent
from lzapp.datamodules.games.twenty_forty_eight import TwentyFortyEight
from lzapp.datamodules.seeding import make_generator


def create_bet_variant(**overrides):
    return type("CustomGame", (Bet,), overrides)(turns=3)


@pytest.mark.parametrize("players", [1, 2])
def test_step_to_decision_includes_following_chance_nodes(players):
    game = Bet(turns=2, players=players)
    state = game.initial(4000, None)
    throw = torch.ones(4000).long()
    next_state, reward, done = step_to_decision(game, state, throw, make_generator(0))
    assert next_state.unique(dim=0).tolist() == [[1, 0]] and not done.any()
    frequencies = reward.long().bincount() / 4000
    assert_close(frequencies, torch.tensor([9, 0, 6, 0, 1]) / 16, atol=0.02, rtol=0)
    assert torch.equal(reward, step_to_decision(game, state, throw, make_generator(0))[1])


def test_games_start_at_their_first_decision():
    assert not sample_initial_states(Bet(first_coins=3), 5, make_generator(0)).any()

    def terminate_on_heads(self, state, action):
        return state * 0, action * 0.0, action == 2

    game = create_bet_variant(step=terminate_on_heads)
    game.first_coins = 1
    assert sample_initial_states(game, 50, make_generator(0)).tolist() == [[0, 0]] * 50


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (create_bet_variant(outcomes=0), "outcomes must be the number"),
        (create_bet_variant(outcomes=4), r"chance has shape \[16, 3\], not \[16, 4\]"),
        (create_bet_variant(chance=lzapp.Game.chance), "chance is missing"),
        (create_bet_variant(chance=lambda self, s: Bet.chance(self, s) / 2), "sum to 1"),
        (create_bet_variant(chance=lambda self, s: Bet.chance(self, s) * 2 - 1 / 3), "sum to 1"),
        (
            create_bet_variant(chance=lambda self, s: Bet.chance(self, s)[:, torch.randperm(3)]),
            "is random",
        ),
        (create_bet_variant(step=lambda self, s, a: (s * 0 + 1, a * 0.0, a < 0)), "times in a row"),
        (create_bet_variant(player=lambda self, s: s[:, 1]), "player is not 0 or 1"),
    ],
)
def test_checker_names_the_invalid_method(game, message, monkeypatch):
    monkeypatch.setattr("lzapp.datamodules.games.checker.MAX_CHANCE_STEPS", 5)
    with pytest.raises(lzapp.LzappError, match=message):
        lzapp.check_game(game)


def test_games_with_different_probabilities_differ():
    assert find_first_difference(create_bet_variant(), Bet(turns=3)) is None
    biased = create_bet_variant(chance=lambda self, state: Bet.chance(self, state).flip(1))
    assert find_first_difference(biased, Bet(turns=3)) == "chance"


@pytest.mark.parametrize("rule", ["puct", "gumbel"])
@pytest.mark.parametrize(
    ("game", "action", "expected_value"),
    [
        (Bet(0.8), 1, 1.0),
        (Bet(1.2), 0, 1.2),
        (Bet(0.8, players=2), 1, 1.0),
        (Bet(1.2, players=2), 0, 1.2),
        (Lottery(17), 1, 19.5),
        (Lottery(22), 0, 22),
    ],
)
def test_search_maximizes_expectation_without_discounting_chance_nodes(
    rule, game, action, expected_value
):
    search = {"val_rule": rule, "val_simulations": 120, "discount": 0.5, "min_range": 0.01}
    agent = create_learner(game=game, search=search, network={"min_return": 4}).create_agent()
    plan = agent.plan(game.initial(1, None))
    assert (plan.action.item(), plan.policy.shape) == (action, (1, 2))
    assert plan.search_value.item() == pytest.approx(expected_value, rel=0.05)


def get_gamble_values(game, explore, row_count=1):
    agent = create_learner(game=game, search={"val_simulations": 1}).create_agent()
    agent_input = game.create_agent_input(game.initial(row_count, None))
    agent_input = agent_input._replace(legal=torch.tensor([[False, True]]).repeat(row_count, 1))
    return agent.select_actions(agent_input, explore, make_generator(0)).search_value


@pytest.mark.parametrize("explore", [False, True])
@pytest.mark.parametrize(
    ("game", "expected"),
    [
        (Lottery(0), 19.5),
        (Jackpot([1 / 36] * 36), 2),
        (Jackpot([1 / 1000] * 1000), 2),
        (Jackpot([1 - 1e-6, 1e-6]), 2),
        (Jackpot([1 / 6] * 6, roll_count=7), 2),
        (Jackpot([1 / 6] * 6, roll_count=3, keeps_history=True), 2),
        (Jackpot([1 / 6] * 6, roll_count=4, keeps_history=True), 2),
        (Jackpot([1 / 52] * 52, roll_count=2, keeps_history=True), 2),
    ],
)
def test_one_simulation_gives_the_exact_expectation(game, expected, explore):
    assert get_gamble_values(game, explore).item() == pytest.approx(expected, rel=1e-4)


def test_outcomes_beyond_the_branch_limit_are_sampled_without_bias(monkeypatch):
    monkeypatch.setattr("lzapp.datamodules.games.chance_search.MAX_BRANCHES", 2)
    values = get_gamble_values(Jackpot([0.5, 0.5], roll_count=2, keeps_history=True), True, 2000)
    assert values.std() > 0.5 and values.mean().item() == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("rule", ["puct", "gumbel"])
@pytest.mark.parametrize("simulations", [16, 200])
def test_search_prefers_a_rare_payout_with_the_higher_mean(rule, simulations):
    game = Jackpot([1 / 36] * 36)
    agent = create_learner(
        game=game, search={"val_rule": rule, "val_simulations": simulations}
    ).create_agent()
    assert agent.plan(game.initial(1, None)).action.item() == 1


def test_padding_for_a_gpu_changes_no_result():
    game = Bet(turns=5)
    agent = randomize_weights(
        create_learner(game=game, search={"val_simulations": 9})
    ).create_agent()
    agent_input = game.create_agent_input(sample_openings(game, 5, 3, make_generator(0)))
    expected = agent.select_actions(agent_input)
    agent.is_cpu = False
    assert_close(agent.select_actions(agent_input), expected)


def test_agent_refuses_to_act_at_a_chance_node():
    with pytest.raises(lzapp.LzappError, match="Chance moves in this position"):
        create_learner(game=Bet()).create_agent().act([1, 2])


def test_rollout_search_maximizes_expectation_in_a_seeded_match():
    game = Bet(sure=0.0, turns=6, players=2, first_coins=1)
    players = make_opponent("mcts:20", game), RandomOpponent()
    match = lzapp.play_match(game, *players, 200, seed=0, opening_moves=0)
    assert sum(match.returns) / 200 > 0.7 and match.distinct_game_count == 200  # at best 1.5
    assert match.lengths == [6] * 200
    assert match == lzapp.play_match(game, *players, 200, seed=0, opening_moves=0)


def test_self_play_learns_values_beyond_the_search_depth():
    model = {"search": {"simulations": 4, "val_simulations": 4, "discount": 1.0}}
    data = {"env_steps": 4000, "envs": 64, "warmup_steps": 256, "updates_per_step": 0.06}
    module = train_module(
        Bet(turns=6), model, **data, batch_size=64, val_episodes=100, validations=1
    )
    plan = module.agent().plan([[turn, 0] for turn in range(6)])
    assert plan.action.tolist() == [1] * 6 and get_mean_score(module) == pytest.approx(6, abs=0.8)
    assert_close(plan.value, torch.arange(6.0, 0, -1), atol=0.7, rtol=0)


def test_muzero_trains_against_a_fixed_opponent_with_chance():
    game = Bet(turns=4, players=2, first_coins=1)
    module = train_module(game, {"algorithm": "MuZero"}, **SHORT_RUN_SETTINGS, opponent="mcts:2")
    assert len(module.scores["return"]) == 4


def test_2048_resumes_bit_identical_and_the_commands_show_its_tiles(capsys, monkeypatch):
    fit = (
        f"fit --data.env 2048 {TINY_RUN_OPTIONS} --model.network.width 16 --model.network.hidden 16"
    )
    uninterrupted = run_command(fit)
    resumed = run_command(f"{fit} --trainer.max_steps 7")
    run_command(f"fit --ckpt_path {resumed}/last.ckpt --trainer.accelerator cpu")
    assert_identical(load_training_state(resumed), load_training_state(uninterrupted))

    monkeypatch.setattr("sys.stdin", io.StringIO("left\ndown\nundo\ndown\nquit\n"))
    run_command(f"play {uninterrupted}/last.ckpt --strength easy")
    tiles = re.findall(r"Chance: (\S+)", capsys.readouterr().out)
    assert len(tiles) == 3 and tiles[1] == tiles[2]  # undo does not change the chance outcome

    run_command(
        f"explain {uninterrupted}/last.ckpt --moves 'left 4@d4 up' --simulations 30 -o tree.svg"
    )
    assert re.search(r"2@[a-d][1-4]  visits \d+  chance 0\.0\d", capsys.readouterr().out)
    assert "chance 0.0" in Path("tree.svg").read_text()
    with pytest.raises(SystemExit, match=r"Move 2, 'up', is not one of 2@"):
        run_command(f"explain {uninterrupted}/last.ckpt --moves 'left up'")

    pytest.importorskip("imageio")
    run_command(f"record {uninterrupted}/last.ckpt --steps 3")
    assert "4 steps, return" in capsys.readouterr().out


def slide_line(line):
    tiles = [tile for tile in line if tile]
    merged = []
    points = 0
    while tiles:
        if (tile := tiles.pop(0)) in tiles[:1]:
            tile = tiles.pop(0) + 1
            points += 2**tile
        merged.append(tile)
    return merged + [0] * (4 - len(merged)), points


def test_2048_slides_merges_and_ends_by_the_rules():
    game = TwentyFortyEight()
    state = torch.randint(5, (300, 17), generator=make_generator(0), dtype=torch.int8)
    state[:150] += 12 * (state[:150] > 0)
    state[:, 16] = 0
    for action, turns in enumerate((1, 2, 3, 0)):  # the rotations that make the move a left slide
        next_state, reward, _ = game.step(state, torch.full((300,), action))
        boards = (
            x[:, :16].view(-1, 4, 4).rot90(turns, (1, 2)).tolist() for x in (state, next_state)
        )
        for old, new, points, legal in zip(
            *boards, reward, game.legal(state)[:, action], strict=True
        ):
            lines, gains = zip(*map(slide_line, old), strict=True)
            assert (new, points, legal) == ([*lines], sum(gains), [*lines] != old)

    nearly_full = torch.tensor([[0, 2, *range(3, 17), 1]] * 2, dtype=torch.int8)
    probabilities = game.chance(nearly_full)[0]
    assert (
        probabilities[[0, 16]].tolist() == pytest.approx([0.9, 0.1])
        and probabilities.count_nonzero() == 2
    )
    next_state, _, done = game.step(nearly_full, torch.tensor([0, 16]))
    assert next_state[:, 0].tolist() == [1, 2] and done.tolist() == [True, False]


def test_2048_observation_encodes_tile_sizes_and_equal_neighbors():
    game = TwentyFortyEight()
    state = torch.randint(6, (50, 17), generator=make_generator(0), dtype=torch.int8)
    planes = game.observe(state)
    boards = state[:, :16].view(-1, 4, 4)
    assert torch.equal(planes[:, :17].sum(1), boards.long())
    padded = torch.nn.functional.pad(boards, (1, 1, 1, 1))
    neighbors = [padded.roll(step, axis)[:, 1:-1, 1:-1] for step in (1, -1) for axis in (1, 2)]
    assert torch.equal(planes[:, 17], (torch.stack(neighbors) == boards).any(0) & (boards > 0))


def test_the_symmetries_of_2048_commute_with_its_moves():
    game = TwentyFortyEight()
    state = sample_openings(game, 50, 40, make_generator(0))
    action = sample_legal_actions(game.legal(state), make_generator(1))
    next_state = game.step(state, action)[0]
    assert len({tuple(cells.tolist()) for cells, _ in game.symmetries()}) == 7
    for cells, actions in game.symmetries():
        transformed = state[:, [*cells, 16]]
        assert torch.equal(
            game.observe(transformed), permute_cells(game.observe(state), cells.expand(50, -1))
        )
        assert torch.equal(game.legal(transformed), game.legal(state)[:, actions])
        assert torch.equal(
            game.step(transformed, actions.argsort()[action])[0], next_state[:, [*cells, 16]]
        )


@pytest.mark.parametrize(
    "name", ["pig(winscore=20)", "einstein_wurfelt_nicht", "backgammon", "2048", "othello"]
)
def test_openspiel_adapter_matches_native_states(name, monkeypatch):
    pytest.importorskip("pyspiel")
    monkeypatch.setattr("lzapp.datamodules.games.openspiel.STATE_CACHE_SIZE", 3)
    game = OpenSpielGame(name)
    generator = make_generator(0)
    state = game.initial(1, generator)
    native_state = game.pyspiel_game.new_initial_state()
    total = 0.0
    while not native_state.is_terminal():
        player = int(game.player(state))
        uncached = pickle.loads(pickle.dumps(game))
        assert int(uncached.player(state)) == player
        if native_state.is_chance_node():
            probabilities = game.chance(state)
            actual = {
                outcome: probabilities[0, outcome].item()
                for outcome in probabilities[0].nonzero()[:, 0].tolist()
            }
            assert actual == pytest.approx(dict(native_state.chance_outcomes()))
            action = sample_outcomes(probabilities, generator)
        else:
            assert player == native_state.current_player() and not game.chance(state).any()
            observation = uncached.observe(state).flatten().tolist()
            expected = native_state.observation_tensor(player)
            assert observation[: len(expected)] == expected and observation[-1] == player
            assert game.legal(state)[0].int().tolist() == native_state.legal_actions_mask()
            action = sample_legal_actions(game.legal(state), generator)
        state, reward, done = game.step(state, action)
        native_state.apply_action(int(action))
        total += float(reward) * (1 - 2 * player)
        assert bool(done) == native_state.is_terminal()
    assert total == native_state.returns()[0]


def test_a_game_that_opens_with_hundreds_of_outcomes_trains():
    pytest.importorskip("pyspiel")
    search = {"simulations": 2, "val_simulations": 2}
    model = {"search": search, "arena": {"games": 2, "matches": 1}}
    module = train_module(
        "openspiel:einstein_wurfelt_nicht", model, **SHORT_RUN_SETTINGS, val_opponent="random"
    )
    assert sum(module.scores["wins"]) + sum(module.scores["losses"]) == 4
