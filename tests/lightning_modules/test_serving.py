"""An agent in a server: threads, forks, copies and invalid input."""

import copy
import dataclasses
import multiprocessing
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from networks import (
    CONTINUOUS_ACTIONS,
    DISCRETE_ACTIONS,
    IMAGE_SPACE,
    VECTOR_SPACE,
    create_learner,
    randomize_weights,
)

import lzapp
from lzapp.configs.model_settings import ModelSettings
from lzapp.datamodules.games.game import sample_openings
from lzapp.datamodules.games.in_a_row import ConnectFour, TicTacToe
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.lightning_modules.agents import search_agent
from lzapp.lightning_modules.learner import Learner


def create_agent_and_batches(kind):
    random = np.random.default_rng(0)
    if kind == "game":
        game, generator = ConnectFour(), torch.Generator().manual_seed(0)
        agent = randomize_weights(
            create_learner(game=game, search={"val_simulations": 8})
        ).create_agent()
        return agent, [sample_openings(game, 2, 12, generator).numpy() for _ in range(4)]
    if kind == "pixels":
        agent = randomize_weights(
            create_learner(IMAGE_SPACE, network={"spatial": True, "channels": 4})
        ).create_agent()
        return agent, random.integers(0, 255, (4, 6, *IMAGE_SPACE.shape), np.uint8)
    a, b = (
        randomize_weights(create_learner(actions=CONTINUOUS_ACTIONS), seed).create_agent()
        for seed in (0, 1)
    )
    agent = lzapp.Composite({"a": a, "b": b}, "mean") if kind == "team" else a
    return agent, random.normal(size=(4, 20, 4)).astype(np.float32)


def compute_values(agent, batches):
    return [agent.plan(batch).search_value.tolist() for batch in batches]


def create_frame_stack_agent():
    spaces = dataclasses.replace(
        Spaces.from_gym_spaces(VECTOR_SPACE, DISCRETE_ACTIONS), frame_stack=3
    )
    return randomize_weights(
        Learner(spaces, ModelSettings.resolve({}, spaces.traits), None)
    ).create_agent()


def call_on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.mark.parametrize("kind", ["vector", "pixels", "game", "team"])
def test_threads_and_copies_compute_the_same_values(kind):
    agent, batches = create_agent_and_batches(kind)
    with ThreadPoolExecutor(4) as pool:  # the first calls are concurrent too
        concurrent_values = list(
            pool.map(lambda batch: compute_values(agent, [batch] * 6), batches)
        )
    expected = compute_values(agent, batches)
    assert concurrent_values == [[values] * 6 for values in expected]
    for agent_copy in (copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))):
        assert compute_values(agent_copy, batches) == expected


def test_agent_can_be_sent_to_a_spawned_process(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)  # from where it imports this module
    agent, batches = create_agent_and_batches("team")
    expected = compute_values(agent, batches)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(compute_values, agent, batches).result() == expected
    assert compute_values(agent, batches) == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", ["vector", "pixels"])
def test_a_fork_in_the_middle_of_threaded_searches(kind, monkeypatch):
    monkeypatch.setattr(search_agent.SearchAgent, "_count_shards", lambda *_: 2)
    (agent, batches), stop = create_agent_and_batches(kind), threading.Event()
    expected = compute_values(agent, batches)

    def serve():
        while not stop.is_set():
            assert compute_values(agent, batches) == expected

    def check_child():
        torch.ones(10**6).exp()
        assert (
            compute_values(agent, batches)
            == compute_values(copy.deepcopy(agent), batches)
            == expected
        )

    torch.set_num_threads(2)
    torch.ones(10**6).exp()  # starts OpenMP's threads
    with ThreadPoolExecutor(1) as pool:
        serving, process = (
            pool.submit(serve),
            multiprocessing.get_context("fork").Process(None, check_child),
        )
        process.start()
        stop.set()
    torch.set_num_threads(1)
    process.join(60)
    process.kill()
    serving.result()
    assert process.exitcode == 0


def test_a_process_forked_after_onnx_runtime_has_run_can_exit(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    program = """
import os, signal, torch
from lzapp.kernels.execution.onnx_backend import OnnxBackend
class Twice(torch.nn.Module):
    def forward(self, x):
        return (x * 2,)
(backend := OnnxBackend(Twice())).prepare([torch.ones(2)])
assert backend(torch.ones(2))[0].tolist() == [2, 2]
if os.fork():
    assert os.wait()[1] == 0
else:
    signal.alarm(30)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_search_works_after_executor_shutdown(monkeypatch):
    monkeypatch.setattr(search_agent.SearchAgent, "_count_shards", lambda *_: 2)
    agent, batches = create_agent_and_batches("vector")
    expected = compute_values(agent, batches)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # as at the main thread's end
    assert compute_values(agent, batches) == expected


def test_threads_and_sessions_have_separate_frame_stacks():
    agent, episodes = create_frame_stack_agent(), np.random.default_rng(0).normal(size=(2, 4, 1, 4))
    expected = [compute_values(agent.session(), frames) for frames in episodes]
    assert expected[0][-1] != compute_values(agent.session(), episodes[0][-1:])[0]
    barrier = threading.Barrier(2, timeout=60)

    def run_episode(frames):
        agent.reset()
        return [(barrier.wait(), compute_values(agent, [frame]))[1][0] for frame in frames]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_episode, episodes)) == expected
    session = agent.session()
    assert [
        call_on_new_thread(compute_values, session, [frame])[0] for frame in episodes[0]
    ] == expected[0]

    agent.reset()
    compute_values(agent, episodes[0][:2])
    with pytest.raises(lzapp.LzappError, match="another thread's episode"):
        call_on_new_thread(agent.plan, episodes[1][0])
    with pytest.raises(lzapp.LzappError, match="No legal action"):
        agent.plan(episodes[1][0], [[0, 0, 0]])
    agent_copy = pickle.loads(pickle.dumps(agent))
    assert (
        compute_values(agent, episodes[0][2:])
        == compute_values(agent_copy, episodes[0][2:])
        == expected[0][2:]
    )
    with pytest.raises(lzapp.LzappError, match="has 1 rows"):
        agent.reset([True, False])


@pytest.mark.parametrize(
    ("game", "cells", "message"),
    [
        (TicTacToe(), [1, 2], "from_board"),
        (TicTacToe(), [77], "from_board"),
        (TicTacToe(), [-128], "from_board"),
        (TicTacToe(), [257], "int8 numbers, and not 257"),
        (TicTacToe(), [0.5], "not 0.5"),
        (TicTacToe(), [np.nan], "not nan"),
        (TicTacToe(), ["X"], "must hold numbers"),
        (TicTacToe(), [[0, 0]], "Cannot read"),
        (TicTacToe(), [1, 1], "taking turns"),
        (TicTacToe(), [1, 1, 1, -1, -1], "already over"),
        (TicTacToe(), [1, -1, 1, 1, -1, -1, -1, 1, 1], "already over"),
        (ConnectFour(), [1], "floats"),
        (toys.Nim(), [], "already over"),
        (toys.Nim(), [2.5], "not 2.5"),
    ],
)
def test_impossible_positions_are_refused(game, cells, message):
    agent, start = (
        create_learner(game=game).create_agent(),
        game.initial(1, torch.Generator())[0].tolist(),
    )
    position = cells + [0] * (len(start) - len(cells))
    with pytest.raises(lzapp.LzappError, match=message):
        agent.act(position)
    with pytest.raises(lzapp.LzappError, match=message):
        agent.plan([start, position])


def test_a_position_may_come_in_any_type_that_holds_it():
    agent, board = create_learner(game=TicTacToe()).create_agent(), [1, 1, 0, -1, -1, 0, 0, 0, 0]
    forms = (board, np.float64(board[::-1])[::-1], torch.tensor(board).float())
    assert [agent.act(form) for form in forms] == [2, 2, 2]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([[0, 1, 2]] * 2, "not 2"),
        ([[0.0, -np.inf, 0.0]] * 2, "not -inf"),
        ([[1, np.nan, 0]] * 2, "not nan"),
        ([["1", "0", "0"]] * 2, "must hold numbers"),
        ([[1, 0], [0, 1], [0, 0]], "has 2 rows"),
        ([1, 0, 1], "has 2 rows"),
        ([[1, 0, 1], [1]], "Cannot read"),
        ([[1, 0]] * 2, "3 actions"),
        ([[1, 0, 0], [0, 0, 0]], "No legal action at root 1"),
    ],
)
def test_bad_masks_are_refused(mask, message):
    with pytest.raises(lzapp.LzappError, match=message):
        create_learner().create_agent().plan(np.zeros((2, 4), np.float32), mask)


def test_masks_are_read_by_row_or_by_entry():
    observations, rows = np.zeros((3, 4), np.float32), ((0, 1, 0), (0, 0, 1), (1, 0, 0))
    assert create_learner().create_agent().plan(observations, rows).action.tolist() == [1, 2, 0]
    agent = create_learner(actions=gym.spaces.MultiDiscrete([2, 3])).create_agent()
    assert agent.plan(observations, ([[0, 1]] * 3, rows)).action.tolist() == [
        [1, 1],
        [1, 2],
        [1, 0],
    ]
    assert agent.act(observations[0], ([1, 0], [0, 0, 1])).tolist() == [0, 2]
    with pytest.raises(lzapp.LzappError, match="whole numbers"):
        agent.estimate_value(observations[0], [[0.5, 1]])


def test_wins_are_proved_whatever_the_return_scale():
    game, board = TicTacToe(), [[1, -1, 0, 0, 0, 0, 0, 0, 0]]  # the first player wins in three
    search = {"val_simulations": 300, "val_rule": "puct", "value": "mean"}
    wide = create_learner(game=game, search=search, network={"min_return": 4})
    reloaded = create_learner(game=game, search=search).create_agent()
    values = [reloaded.plan(board).search_value.item()]
    reloaded.load_weights(wide.network.state_dict())
    values += [agent.plan(board).search_value.item() for agent in (wide.create_agent(), reloaded)]
    assert values == pytest.approx([1, 1, 1], abs=1e-5)
