"""Using a trained agent: teams, hierarchy, and the small commands."""

import io
import shutil
from pathlib import Path
from xml.etree import ElementTree

import chance_games
import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import toys
from networks import (
    CONTINUOUS_ACTIONS,
    DISCRETE_ACTIONS,
    VECTOR_SPACE,
    create_learner,
    randomize_weights,
)
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    get_mean_score,
    load_checkpoint,
    read_metric_column,
    run_command,
    train_module,
)

import lzapp
from lzapp import hierarchy
from lzapp.commands.explain import render_svg_tree
from lzapp.commands.play import InteractiveGame
from lzapp.configs.checkpoint_files import read_checkpoint
from lzapp.datamodules.policy import AgentInput, PolicyOutput
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.explanation import ExplainedNode, explain_search

FIXTURES = Path(__file__).with_name("format_1")
GAME, CARTPOLE, PENDULUM = (
    FIXTURES / name / "last.ckpt" for name in ("AlphaZero", "MuZero", "EfficientZero")
)


class ConstantAgent(lzapp.Agent):
    def __init__(self, actions):
        self.actions = torch.tensor(actions)
        super().__init__(
            Spaces.from_gym_spaces(
                VECTOR_SPACE, CONTINUOUS_ACTIONS if self.actions.ndim == 2 else DISCRETE_ACTIONS
            ),
            None,
        )

    def select_actions(self, agent_input, explore=False, generator=None):
        rows = len(self.actions)
        return PolicyOutput(
            self.actions, torch.ones(rows, 1), *torch.zeros(2, rows), self.actions[:, None]
        )


def get_actions(team, rows=2):
    return team.plan(np.zeros((rows, 4))).action.tolist()


def test_decision_policies():
    members = {
        "a": ConstantAgent([2, 2]),
        "b": ConstantAgent([1, 0]),
        "c": ConstantAgent([1, 1]),
        "d": ConstantAgent([2, 2]),
    }
    assert get_actions(lzapp.Composite(members, "vote", observers=["d"])) == [1, 0]
    assert get_actions(lzapp.Composite(members, "single", decider="b")) == [1, 0]
    rotating_team = lzapp.Composite(members, observers=["c", "d"])
    history = []
    for _ in range(3):
        history.append(get_actions(rotating_team))
        rotating_team.reset()
    assert history == [[2, 2], [1, 0], [2, 2]]
    inner = lzapp.Composite(
        {"a": ConstantAgent([[1.0, 0]]), "b": ConstantAgent([[0.0, -1]])}, "mean"
    )
    assert get_actions(
        lzapp.Composite({"team": inner, "c": ConstantAgent([[0.0, 0]])}, "mean"), 1
    ) == [[0.25, -0.25]]


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ([[0], [0]], {"decision": "mean"}, "needs continuous"),
        ([[[0.0, 0]]], {"decision": "vote"}, "needs discrete"),
        ([[0]], {"decision": "single", "decider": "m9"}, "no member 'm9'"),
        ([[0], [0]], {"decision": "single"}, "needs a decider"),
        ([[0]], {"observers": ["m0"]}, "not an observer"),
        ([[0]], {"decision": "majority"}, "Unknown decision"),
        ([[0], [[0.0, 0]]], {}, "but 'm1' is for"),
    ],
)
def test_invalid_teams_are_rejected(members, options, message):
    with pytest.raises(lzapp.LzappError, match=message):
        lzapp.Composite(
            {f"m{index}": ConstantAgent(x) for index, x in enumerate(members)}, **options
        )


def test_an_observer_learns_from_the_executed_actions():
    frozen = {"optimizer": {"lr": 0}}
    team = {
        "members": {"frozen": frozen, "observer": {"algorithm": "MuZero"}},
        "observers": ["observer"],
    }
    module = train_module(
        toys.CombinationLock, team, env_steps=2000, warmup_steps=200, batch_size=32
    )
    assert get_mean_score(module) < 0.5
    observer = module.agent().members["observer"]
    assert (
        observer.plan([[5 + cue, time] for cue in (0, 1) for time in range(3)]).action.tolist()
        == [0] * 3 + [1] * 3
    )


def test_a_trained_team_is_one_checkpoint():
    Path("team.yaml").write_text(
        "model:\n  decision: vote\n  members:\n    a:\n    b: {algorithm: MuZero}\n"
    )
    directory = run_command(f"fit --config cartpole --config team.yaml {TINY_RUN_OPTIONS}")
    team = lzapp.load(directory / "best.ckpt", simulations=7)
    assert [member.settings.simulations for member in team.members.values()] == [7, 7]
    assert [member.network.prefix.horizon for member in team.members.values()] == [3, 1]
    assert read_metric_column(directory, "loss/a/value") != read_metric_column(
        directory, "loss/b/value"
    )
    assert load_checkpoint(directory)["lzapp"]["training_states"].keys() == {"a", "b"}


def test_commands_accept_a_team_file(capsys, monkeypatch):
    Path("teams").mkdir()
    shutil.copy(GAME, "teams/one.ckpt")
    Path("teams/inner.yaml").write_text("members: {x: one.ckpt, y: one.ckpt}")
    Path("teams/team.yaml").write_text("decision: vote\nmembers: {a: one.ckpt, b: inner.yaml}")
    results = [
        run_command(f"validate --ckpt_path {path} --data.val_episodes 20 --seed_everything 1")
        for path in ("teams/team.yaml", GAME)
    ]
    assert read_metric_column(results[0], "val/return") == read_metric_column(
        results[1], "val/return"
    )
    run_command(f"arena teams/team.yaml {GAME} --games 20")
    assert "50.0%" in capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.StringIO("quit\n"))
    for command in ("play {} --side second", "record {}", "explain {} --member b.x", "export {}"):
        run_command(command.format("teams/team.yaml"))
    assert Path("episode.gif").exists() and Path("onnx/b/y/initial.onnx").exists()


def test_an_agent_keeps_a_frame_stack_for_each_row():
    agent = train_module(toys.Counter, frame_stack=3, **SHORT_RUN_SETTINGS).agent()
    agent.plan([[1], [10]])
    agent.plan([[2], [20]])
    agent.reset([False, True])
    assert agent.perceive([[3], [30]]).observation[0][..., 0].tolist() == [[1, 2, 3], [30, 30, 30]]
    agent.reset()
    assert [agent.act([0], mask) for mask in ([1, 0], [0, 1])] == [0, 1]
    with pytest.raises(lzapp.LzappError, match="has shape"):
        agent.act([0, 0])


def test_high_level_agent_learns_to_choose_between_two_skills():
    skills = {"left": lambda observation: 0, "right": lambda observation: 1}
    for skill in skills.values():
        baseline = train_module(
            lambda skill=skill: hierarchy.ChooseSkill(toys.Corridor(), [skill], 2),
            **SHORT_RUN_SETTINGS,
        )
        assert get_mean_score(baseline) == 0
    wrappers = [{"lzapp.hierarchy.ChooseSkill": {"members": skills, "steps": 2}}]
    module = train_module(
        toys.Corridor, wrappers=wrappers, env_steps=2000, warmup_steps=800, batch_size=32
    )
    assert get_mean_score(module) == 1


@pytest.mark.parametrize(
    ("policy", "expected_reward"), [("accumulated", 3), ("native", 2), ("goal", 0)]
)
def test_a_goal_ends_its_directive(policy, expected_reward):
    def low_level_policy(observation):
        assert observation.keys() == {"observation", "goal"}
        return 0

    env = hierarchy.SetGoal(toys.Counter(9), low_level_policy, steps=4, reward=policy)
    env.reset()
    observation, reward, *_, info = env.step(np.float32([2]))
    assert (observation, reward, info["goal_reached"]) == ([2], expected_reward, True)
    observation, reward, *_ = env.step(np.float32([0]))
    assert (observation, reward) == ([6], {"accumulated": 18, "native": 6, "goal": -1}[policy])


def test_inactive_skills_record_steps_and_keep_their_masks(monkeypatch):
    skill = train_module(toys.Counter, frame_stack=3, **SHORT_RUN_SETTINGS).agent()
    select_actions = skill.select_actions
    history = []

    def record_input(agent_input, *_):
        history.append(agent_input)
        return select_actions(agent_input)

    monkeypatch.setattr(skill, "select_actions", record_input)
    env = hierarchy.ChooseSkill(toys.Counter(9), [skill, lambda _: 0])
    env.reset()
    for choice in (0, 1, 0, 0):
        env.step(choice)
    assert history[-1].observation[0].flatten().tolist() == [1, 2, 3]

    def select_first_legal(observation):
        return int(observation["action_mask"].argmax()) - 1

    masked = train_module(
        lambda: hierarchy.ChooseSkill(
            toys.RandomObservations(mask="observation"), [select_first_legal] * 2
        ),
        **SHORT_RUN_SETTINGS,
    )
    assert masked.loop.collector.vec_env.agent_input.legal is None


def test_policy_trained_in_reach_goal_works_in_set_goal():
    goals = {"part": [0], "low": -3, "high": 3, "threshold": 0.5}
    low_level_policy = train_module(
        lambda: hierarchy.ReachGoal(toys.Corridor(), **goals), **SHORT_RUN_SETTINGS
    ).agent()
    high_level_module = train_module(
        lambda: hierarchy.SetGoal(toys.Corridor(), low_level_policy, 3, "goal", **goals),
        **SHORT_RUN_SETTINGS,
    )
    assert (high_level_module.spaces.actions.low, high_level_module.spaces.actions.high) == (
        [-3],
        [3],
    )
    assert -16 <= get_mean_score(high_level_module) < 0


def test_attention_crops_the_observation_and_confines_the_action():
    class PointerEnv(gym.Env):
        observation_space = gym.spaces.Box(0, 99, (6, 8))
        action_space = gym.spaces.MultiDiscrete([6, 8])
        image = np.arange(48.0).reshape(6, 8)

        def reset(self, **_):
            return self.image, {}

        def step(self, action):
            return self.image, self.image[tuple(action)], False, False, {}

    def record_crop(crop):
        crops.append(crop)
        return [1, 99]

    crops = []
    env = hierarchy.Attend(PointerEnv(), record_crop, size=[2, 3])
    env.reset()
    assert env.action_space.nvec.tolist() == [5, 6]
    assert env.step(np.array([4, 1]))[1] == 43
    assert crops[0].tolist() == [[33, 34, 35], [41, 42, 43]]


def test_play_handles_invalid_input_and_undo(capsys, monkeypatch):
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("undo\n[/z9\n B 2\nb2\nhint\nundo\na1\nc3\nundo\n")
    )
    run_command(f"play {GAME} --strength medium")
    output = capsys.readouterr().out
    assert (
        "nothing to undo" in output
        and output.count("is not a move") >= 2
        and "would play" in output
    )
    assert output.count(" 1 . . .\n 2 . . .\n 3 . . .") == 2
    assert " 2 . X ." in output and "The agent plays" in output and "%" in output


def test_play_reports_the_return_of_a_single_player_game(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("quit\n"))
    monkeypatch.setattr(InteractiveGame, "_search_and_print", lambda *_: 0)
    InteractiveGame(
        ConstantAgent([0]), chance_games.Bet(sure=0.5), human_player=1, seed=0
    ).play_game()
    assert "a return of 0.5." in capsys.readouterr().out


def test_arena_rejects_an_offline_agent_without_a_game():
    checkpoint = read_checkpoint(CARTPOLE)
    checkpoint["lzapp"]["config"]["data"]["env"] = None
    torch.save(checkpoint, "offline.ckpt")
    with pytest.raises(SystemExit, match="two-player"):
        run_command("arena offline.ckpt random --env tictactoe")


def test_arena_takes_opponent_names(capsys):
    run_command("arena mcts:30 random --env tictactoe --games 30")
    wins, draws, losses = map(int, capsys.readouterr().out.splitlines()[-2].split("│")[1:4])
    assert wins + draws + losses == 30 and wins > 3 * losses
    with pytest.raises(SystemExit, match="two-player"):
        run_command(f"arena {CARTPOLE} random")


@pytest.mark.parametrize("trust", [0, 0.5])
def test_explain_shows_model_rewards_when_trust_is_below_one(trust):
    agent = randomize_weights(create_learner(search={"trust": trust})).create_agent()
    agent_input = AgentInput((torch.ones(1, 1, 4),))
    for child in explain_search(agent, agent_input)[0].children:
        reward = agent.rollout_model(agent_input, torch.tensor([[int(child.move)]]))[0]
        assert child.reward == pytest.approx(float(reward), abs=1e-4) and not child.is_terminal


def test_explain_shows_the_search_that_chose_the_action(capsys):
    agent = randomize_weights(create_learner(search={"value": "mean"})).create_agent()
    agent_input = AgentInput((torch.ones(1, 1, 4),))
    root, *simulations = explain_search(agent, agent_input)
    plan = agent.select_actions(agent_input)
    assert next(root.iterate_principal_variation()) == str(int(plan.action))
    assert root.q == pytest.approx(float(plan.search_value))
    assert sum(child.visits for child in root.children) == len(simulations) == 8

    run_command(f"explain {PENDULUM} --step 3 --log --imagine 4 -o tree.svg")
    output = capsys.readouterr().out
    assert output.count("simulation ") == 4 and "imagined" in output and "│ 6 " in output
    assert ElementTree.parse("tree.svg").getroot().tag.endswith("svg")
    run_command(f"explain {GAME} --moves 'a1 a2 b1 b2' -o tree.html")
    assert "best line: c1" in capsys.readouterr().out and "<svg" in Path("tree.html").read_text()
    with pytest.raises(SystemExit, match="Move 2, 'a1'"):
        run_command(f"explain {GAME} --moves 'a1 a1'")


def test_move_names_are_escaped_in_svg():
    root = ElementTree.fromstring(render_svg_tree(ExplainedNode("<b>&", 1, 1, 0, 0, False), 2, 2))
    assert "<b>&" in "".join(root.itertext())


@pytest.mark.parametrize(
    ("checkpoint", "name"), [(CARTPOLE, "a.gif"), (PENDULUM, "a.mp4"), (GAME, "a.gif")]
)
def test_record_writes_distinct_frames(checkpoint, name):
    imageio = pytest.importorskip("imageio.v2")
    run_command(f"record {checkpoint} -o {name} --steps 8")
    frames = imageio.mimread(name)
    assert len(frames) >= 5 and not np.array_equal(frames[0][..., :3], frames[-1][..., :3])


def test_plot_aggregates_seeds_into_a_band():
    pytest.importorskip("matplotlib")
    for options in ("--seed_everything 1", "--seed_everything 2", "--model.optimizer.lr 0.01"):
        run_command(f"fit --config cartpole {TINY_RUN_OPTIONS} {options}")
    with pytest.importorskip("matplotlib").rc_context({"svg.fonttype": "none"}):
        run_command("plot runs --x time -o curves.svg")
    text = Path("curves.svg").read_text()
    assert "optimizer.lr=0.002 (2 seeds)" in text and "optimizer.lr=0.01<" in text
    with pytest.raises(SystemExit, match="Did you mean 'val/return'"):
        run_command("plot runs --metric val/retrun")


def test_an_export_removes_only_what_an_earlier_one_wrote():
    recurrent = Path("onnx/recurrent.onnx")
    run_command(f"export {CARTPOLE} --episodes 0")
    foreign = onnx.load(recurrent)
    run_command(f"export {GAME} --episodes 0")
    assert not recurrent.exists()
    del foreign.metadata_props[:]
    onnx.save(foreign, recurrent)
    run_command(f"export {GAME} --episodes 0")
    assert recurrent.exists()


@pytest.mark.parametrize("kind", ["tuple", "mixed", "scalar"])
def test_exported_networks_take_raw_observations(kind):
    env_option = "--data.env toys:RandomObservations"
    directory = run_command(f"fit {env_option} --data.env_kwargs.kind {kind} {TINY_RUN_OPTIONS}")
    run_command(f"export {directory}/last.ckpt")
    agent, env = lzapp.load(directory / "last.ckpt"), toys.RandomObservations(kind)
    observation, action = env.reset(seed=0)[0], env.action_space.sample()
    initial, recurrent = (
        onnxruntime.InferenceSession(f"onnx/{name}.onnx") for name in ("initial", "recurrent")
    )
    parts = zip(agent.spaces.parts, agent.spaces.encode(observation, batched=False), strict=True)
    _, value, *state = initial.run(
        None, {part.name: np.repeat(x.numpy(), 3, 0) for part, x in parts}
    )
    feed = [np.repeat(agent.spaces.actions.encode(action).numpy(), 3, 0), *state]
    _, after, reward, *_ = recurrent.run(
        None, {entry.name: x for entry, x in zip(recurrent.get_inputs(), feed, strict=True)}
    )
    assert value == pytest.approx([agent.estimate_value(observation, [])] * 3, abs=1e-4)
    assert reward + 0.99 * after == pytest.approx(
        [agent.estimate_value(observation, [action])] * 3, abs=1e-4
    )
