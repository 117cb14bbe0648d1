"""Deterministic games: their rules, the checker, matches and solved positions."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
import real_envs
import torch
import toys
from networks import create_learner, randomize_weights
from replays import create_episode, create_replay, gather_batch
from run_helpers import SHORT_RUN_SETTINGS, TINY_RUN_OPTIONS, load_replay, run_command, train_module

import lzapp
from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.games.arena import MatchResult, play_match
from lzapp.datamodules.games.game import Game, permute_cells, sample_legal_actions, sample_openings
from lzapp.datamodules.games.in_a_row import ConnectFour, Gomoku, TicTacToe
from lzapp.datamodules.games.openspiel import OpenSpielGame
from lzapp.datamodules.games.opponents import RandomOpponent, make_opponent
from lzapp.datamodules.games.solved_positions import read_positions, score_positions
from lzapp.datamodules.policy import PolicyOutput
from lzapp.datamodules.replay.augmentation import SymmetryAugmentation
from lzapp.datamodules.seeding import make_generator

POSITIONS = Path(__file__).with_name("connect4_positions.jsonl")
CPU = torch.device("cpu")
RULES = {
    "tic_tac_toe": TicTacToe(),
    "connect_four": ConnectFour(),
    "connect_four(rows=5,columns=8,x_in_row=3)": ConnectFour(5, 8, 3),
    "mnk(m=7,n=7,k=5)": Gomoku(7),
}


def play_moves(game, moves):
    state = game.initial(1, None)
    for move in moves:
        state = game.step(state, torch.tensor([move]))[0]
    return state


@pytest.mark.parametrize("name", RULES)
def test_rules_agree_with_openspiel(name):
    pyspiel = pytest.importorskip("pyspiel")
    game = RULES[name]
    generator = make_generator(0)
    rules = pyspiel.load_game(name)
    state = game.initial(1000, generator)
    native_states = [rules.new_initial_state() for _ in range(1000)]
    while native_states:
        legal = game.legal(state)
        tactics = game.tactics(state)
        players = game.player(state).tolist()
        assert legal.int().tolist() == [other.legal_actions_mask() for other in native_states]
        assert players == [other.current_player() for other in native_states]
        action = sample_legal_actions(legal, generator)
        state, reward, done = game.step(state, action)
        native_states = [
            other.child(move) for other, move in zip(native_states, action.tolist(), strict=True)
        ]
        assert reward.tolist() == [
            other.returns()[p] for other, p in zip(native_states, players, strict=True)
        ]
        assert done.tolist() == [other.is_terminal() for other in native_states]
        assert torch.equal(tactics.wins[range(len(action)), action], reward > 0)
        opponent_wins = game.tactics(state).wins.any(1) & ~done
        assert torch.equal(tactics.blunders[range(len(action)), action], opponent_wins)
        state = state[~done]
        native_states = [other for other in native_states if not other.is_terminal()]


@pytest.mark.parametrize("game", RULES.values(), ids=RULES)
def test_symmetries_keep_a_batch_consistent(game):
    assert lzapp.check_game(game).has_alternating_turns
    state = sample_openings(game, 200, 4, make_generator(1))
    action = sample_legal_actions(game.legal(state), make_generator(2))
    frames = torch.stack([game.observe(state), game.observe(game.step(state, action)[0])], 1)
    batch = gather_batch(create_replay(create_episode([0])), [0] * 200)._replace(
        frames=(frames,),
        legal=game.legal(state),
        action=action[:, None],
        policy=torch.eye(game.actions)[action][:, None],
    )
    augmented = SymmetryAugmentation.from_game(game, CPU).augment_batch(batch, make_generator(3))
    planes = augmented.frames[0][:, 0].flatten(2).to(torch.int8)
    state = (planes[:, 0] - planes[:, 1]) * (1 - 2 * game.player(state)[:, None]).to(torch.int8)
    assert not torch.equal(augmented.frames[0], frames)
    assert torch.equal(augmented.legal, game.legal(state))
    assert torch.equal(augmented.policy[:, 0].argmax(1), augmented.action[:, 0])
    assert torch.equal(
        augmented.frames[0][:, 1], game.observe(game.step(state, augmented.action[:, 0])[0])
    )
    assert permute_cells(frames, torch.arange(state.shape[1]).expand(200, -1)).equal(frames)


def create_game_variant(base=toys.Nim, **overrides):
    return type("CustomGame", (base,), overrides)()


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (create_game_variant(actions=3), r"CustomGame.legal has shape \[16, 2\], not \[16, 3\]"),
        (
            create_game_variant(legal=lambda self, state: toys.Nim.legal(self, state).int()),
            "not torch.bool",
        ),
        (
            create_game_variant(legal=lambda self, state: state[:, :1] > torch.tensor([5, 9])),
            "offers no move",
        ),
        (create_game_variant(player=lzapp.Game.player), "player is missing"),
        (
            create_game_variant(observe=lambda self, state: state.mul_(2)),
            "observe changes its arguments",
        ),
        (
            create_game_variant(observe=lambda self, state: 1 / 0),
            "observe raised ZeroDivisionError",
        ),
        (create_game_variant(win=0.5), "more than win"),
        (
            create_game_variant(step=lambda self, s, a: (s, torch.rand(len(s)), a < 0)),
            "step is random",
        ),
        (
            create_game_variant(
                TicTacToe, symmetries=lambda self: [(torch.arange(9).flip(0), torch.arange(9))]
            ),
            "in different ways",
        ),
    ],
)
def test_checker_names_the_invalid_method(game, message):
    with pytest.raises(lzapp.LzappError, match=message):
        lzapp.check_game(game)


@pytest.mark.parametrize("rule", ["puct", "gumbel"])
@pytest.mark.parametrize(
    "game", [TicTacToe(), create_game_variant(TicTacToe, tactics=lambda *_: None, win=None)]
)
def test_either_side_takes_a_win_and_blocks_a_loss(rule, game):
    agent = create_learner(
        game=game, search={"val_rule": rule, "val_simulations": 300}
    ).create_agent()
    for moves, best in [([0, 3, 1, 4], 2), ([0, 3, 1, 4, 8], 5), ([0, 4, 1], 2), ([0, 4, 8, 1], 7)]:
        assert agent.act(play_moves(game, moves)[0]) == best


def test_an_extra_turn_keeps_the_sign_or_is_refused():
    game = toys.Nim(again=True)
    plan = create_learner(game=game, search={"parallel_leaves": 1}).create_agent().plan([[3, 0]])
    assert (plan.action.item(), plan.search_value.item()) == (1, pytest.approx(1, abs=0.01))
    with pytest.raises(lzapp.LzappError, match="twice running"):
        train_module(game, {"algorithm": "MuZero"}, **SHORT_RUN_SETTINGS)


def test_the_cache_changes_no_result():
    game = ConnectFour()
    learner = randomize_weights(create_learner(game=game, search={"val_simulations": 30}))
    cached, direct = learner.create_agent(), learner.create_agent()
    direct.get_tree_search().cache = None
    agent_input = game.create_agent_input(sample_openings(game, 12, 20, make_generator(0)))
    for seed in (1, 2):
        torch.testing.assert_close(
            cached.select_actions(agent_input), direct.select_actions(agent_input)
        )
        assert cached.get_tree_search().cache.row_by_key
        for agent in (cached, direct):
            agent.load_weights(randomize_weights(learner, seed).network.state_dict())


class OpeningRecorder(RandomOpponent):
    def __init__(self):
        self.openings = []

    def select_actions(self, agent_input, *options):
        self.openings += agent_input.position[agent_input.step == 0].tolist()
        return super().select_actions(agent_input, *options)


def test_a_match_plays_each_varied_opening_from_both_seats():
    first, second = OpeningRecorder(), OpeningRecorder()
    match = lzapp.play_match(ConnectFour(), first, second, 40, seed=0)
    assert match.wins + match.draws + match.losses == 40
    assert len(first.openings) == 20 and sorted(first.openings) == sorted(second.openings)
    assert len(set(map(tuple, first.openings))) > 10
    assert match == lzapp.play_match(ConnectFour(), first, second, 40, seed=0)


def test_rollout_search_beats_random_play():
    game = TicTacToe()
    match = lzapp.play_match(game, make_opponent("mcts:100", game), RandomOpponent(), 40, seed=0)
    assert match.wins >= 30 and match.losses <= 2


@pytest.mark.parametrize("name", ["tic_tac_toe", "einstein_wurfelt_nicht", "catch"])
def test_native_openspiel_rollouts_match_stepped_rollouts(name):
    pytest.importorskip("pyspiel")
    game = OpenSpielGame(name)
    openings = sample_openings(game, 6, 5, make_generator(0))
    state = openings.repeat_interleave(400, 0)
    native = game.random_returns(state, make_generator(1))
    stepped = Game.random_returns(game, state, make_generator(1))
    assert torch.equal(native, game.random_returns(state, make_generator(1)))
    assert not torch.equal(native, stepped)
    means = [returns.view(6, -1).mean(1) for returns in (native, stepped)]
    torch.testing.assert_close(*means, atol=0.22, rtol=0)


@pytest.mark.parametrize("game_class", [ConnectFour, Gomoku, TicTacToe])
def test_without_hints_a_game_shows_only_stones_and_turn(game_class):
    plain = game_class(hints=False)
    state = sample_openings(plain, 20, 8, make_generator(0))
    assert plain.tactics(state) is None
    assert torch.equal(plain.observe(state), game_class().observe(state)[:, [0, 1, 4]])
    assert lzapp.check_game(plain).has_alternating_turns


def test_elo_interval_counts_only_distinct_games():
    game = real_envs.FewOpenings()
    agent = create_learner(game=game, search={"val_simulations": 4}).create_agent()
    few, many = (lzapp.play_match(game, agent, agent, games, seed=0) for games in (60, 600))
    assert few.distinct_game_count == many.distinct_game_count == 6 and len(many.returns) == 600
    assert many.compute_elo() == MatchResult([1, -1] * 3).compute_elo()


@pytest.mark.parametrize(
    ("game", "other"), [(ConnectFour(), ConnectFour(connect=3)), (toys.Nim(), toys.Nim(again=True))]
)
def test_match_refuses_an_agent_for_different_rules(game, other):
    agent = create_learner(game=other, search={"val_simulations": 4}).create_agent()
    for opponent in (agent, lzapp.Composite({"only": agent})):
        with pytest.raises(lzapp.LzappError, match="other rules"):
            lzapp.play_match(game, RandomOpponent(), opponent, 2, seed=0)
    assert len(lzapp.play_match(copy.deepcopy(other), RandomOpponent(), agent, 2, 0).returns) == 2


def test_arena_command_refuses_checkpoints_of_different_games():
    games = ("toys:Nim", "real_envs:FewOpenings")
    runs = [
        run_command(f"fit --data.env {game} {TINY_RUN_OPTIONS} --trainer.max_steps 1")
        for game in games
    ]
    with pytest.raises(SystemExit, match="different rules: toys:Nim and real_envs:FewOpenings"):
        run_command(f"arena {runs[0]}/last.ckpt {runs[1]}/last.ckpt --env toys:Nim")


def test_checker_detects_a_random_step_for_every_seed():
    def step_with_private_rng(self, state, action):
        extra = torch.from_numpy(rng.random(len(state)) < 0.05) & (state[:, 0] > action + 1)
        return toys.Nim.step(self, state, action + extra)

    for seed in range(20):
        torch.manual_seed(seed)
        rng = np.random.default_rng(seed)
        for game in (real_envs.RandomStepGame(), create_game_variant(step=step_with_private_rng)):
            with pytest.raises(lzapp.LzappError, match="step is random"):
                lzapp.check_game(game)


def test_elo_difference_and_interval():
    elo, low, high = MatchResult([1] * 70 + [0] * 10 + [-1] * 20).compute_elo()
    assert (elo, low, high) == pytest.approx((190.8, 113.0, 268.7), abs=0.5)
    elo, low, _ = MatchResult([1] * 10).compute_elo()
    assert elo == math.inf > low > 0


@pytest.mark.parametrize(
    ("wins", "losses", "promoted"), [(6, 4, True), (5, 4, False), (0, 0, False)]
)
def test_gate_promotes_the_candidate_only_at_its_win_rate(wins, losses, promoted, monkeypatch):
    result = MatchResult([1] * wins + [-1] * losses + [0] * 5)
    monkeypatch.setattr("lzapp.lightning_modules.learner.play_match", lambda *_: result)
    learner = create_learner(game=TicTacToe(), arena={"gate": 0.6})
    actor = learner.actor
    assert actor not in randomize_weights(learner).claim_stale_agents(1000)
    assert learner.play_promotion_match(1000, 0, RankInfo()) == (result, promoted)
    weights = [network.prediction.policy[-1].weight for network in (actor.network, learner.network)]
    assert torch.equal(*weights) == promoted


def test_openspiel_games_train_and_unsuitable_ones_are_refused():
    pytest.importorskip("pyspiel")
    model = {
        "search": {"simulations": 4, "val_simulations": 4},
        "arena": {"games": 2, "matches": 1},
    }
    module = train_module("openspiel:othello", model, **SHORT_RUN_SETTINGS, val_opponent="random")
    assert len(module.scores["wins"]) == 4
    assert not lzapp.check_game(OpenSpielGame("mancala")).has_alternating_turns
    with pytest.raises(lzapp.LzappError, match="hidden information"):
        OpenSpielGame("kuhn_poker")


@pytest.mark.parametrize(
    ("name", "steps"), [("connect4", 200_000), ("gomoku", 300_000), ("2048", 2_500_000)]
)
def test_the_budget_follows_the_length_of_a_game(name, steps):
    data = lzapp.SelfPlayDataModule(name)
    data.resolve_settings(lzapp.AlphaZero())
    assert data.settings.env_steps == steps


def test_too_many_games_are_refused_before_any_is_made():
    with pytest.raises(lzapp.LzappError, match=r"data\.envs is too large"):
        train_module("tictactoe", lzapp.AlphaZero(), envs=10**12, env_steps=10**13)


def test_default_replay_capacity_grows_with_the_env_count():
    data = lzapp.SelfPlayDataModule("gomoku", envs=2048)
    module = lzapp.AlphaZero()
    data.resolve_settings(module)
    assert data.settings.capacity > 2048 * (module.settings.targets.td_steps + 3)


class ScriptedPolicy:
    def __init__(self, actions):
        self.actions = actions

    def select_actions(self, agent_input):
        return PolicyOutput(self.actions, *[None] * 3)


def test_positions_are_scored_by_sign_and_by_best_score():
    game = ConnectFour()
    positions = read_positions(POSITIONS, game)
    scores = positions.move_scores
    assert torch.equal(game.legal(positions.state), scores != -99)

    def score_actions(actions):
        results = score_positions(positions, game, ScriptedPolicy(actions), RankInfo(), CPU)
        return torch.tensor(results["good_moves"]), torch.tensor(results["perfect_moves"])

    assert all(flags.all() for flags in score_actions(scores.argmax(1)))
    good, perfect = score_actions(scores.argmin(1))
    lost_with_a_full_column = (scores.amax(1) < 0) & (scores.amin(1) == -99)
    assert lost_with_a_full_column.any() and not good[lost_with_a_full_column].any()
    assert good.sum() > perfect.sum()


def test_position_file_may_have_bom_crlf_and_blank_lines():
    lines = POSITIONS.read_text().splitlines()[:3]
    Path("saved.jsonl").write_bytes(("\ufeff" + "\r\n \r\n".join(lines) + "\r\n\r\n").encode())
    expected = read_positions(POSITIONS, ConnectFour())
    torch.testing.assert_close(read_positions("saved.jsonl", ConnectFour())[1], expected[1][:3])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"board": [0] * 41}, "41 cells"),
        ({"board": [1] + [0] * 41}, "floats"),
        ({"board": [0] * 41 + [2]}, "taking turns"),
        ({"move score": None}, "move score"),
        (None, "not JSON"),
    ],
)
def test_a_bad_position_is_reported_with_its_line(change, cause):
    good = POSITIONS.read_text().splitlines()[0]
    bad = json.dumps(json.loads(good) | change) if change else good[:-5]
    Path("bad.jsonl").write_text(f"{good}\n\n{bad}\n")
    with pytest.raises(lzapp.LzappError, match=f"line 3: .*{cause}"):
        read_positions("bad.jsonl", ConnectFour())


def test_openspiel_game_past_512_moves_keeps_its_length_and_score():
    pytest.importorskip("pyspiel")
    game = OpenSpielGame("go", board_size=19, komi=7.5)
    match = play_match(game, RandomOpponent(), RandomOpponent(), 4, 0, opening_moves=0)
    assert (
        max(match.lengths) > 512 and set(match.returns) <= {-1, 1} and not match.truncated_indices
    )


def test_truncated_games_are_not_draws(monkeypatch):
    pytest.importorskip("pyspiel")
    monkeypatch.setattr("lzapp.datamodules.games.openspiel.MAX_HISTORY_LENGTH", 6)
    short = toys.Nim()
    short.max_moves = 1
    for game in (OpenSpielGame("othello"), OpenSpielGame("pig"), short):
        match = play_match(game, RandomOpponent(), RandomOpponent(), 2, 0, opening_moves=0)
        assert (match.wins, match.draws, match.losses) == (0, 0, 0)
        assert [(x["cut"], x["draws"]) for x in match.get_episode_metrics()] == [(1, 0)] * 2


def test_openspiel_replay_resumes_with_longer_positions(monkeypatch):
    pytest.importorskip("pyspiel")
    with monkeypatch.context() as patch:
        patch.setattr("lzapp.datamodules.games.openspiel.MAX_HISTORY_LENGTH", 50)
        options = "--data.env openspiel:othello --data.opening_moves 0 --trainer.max_steps 2"
        directory = run_command(f"fit {TINY_RUN_OPTIONS} {options}")
    before = load_replay(directory)[0]["arrays"]["position"]
    run_command(f"fit --ckpt_path {directory}/last.ckpt --trainer.max_steps 4")
    after = load_replay(directory)[0]["arrays"]["position"]
    assert after.shape[1] > 50 and torch.equal(after[: len(before), :50], before)
