"""Print digests of short seeded runs, to show that a refactoring changes no result.

    python benchmarks/digests.py [NAME...] > before.txt

A digest covers the values of the final weights and of the logged validation returns, but no
names, so renames keep it. It depends on the processor and on the libraries' versions.
"""

import contextlib
import hashlib
import io
import sys
import tempfile
from typing import Any

import numpy as np
import torch

import lzapp

BUDGET = {
    "env_steps": 240,
    "envs": 4,
    "warmup_steps": 80,
    "batch_size": 16,
    "updates_per_step": 0.25,
    "final_updates": 0,
    "capacity": 1000,
    "validations": 2,
    "val_episodes": 4,
    "val_share": 0.0,
    "val_max_steps": 30,
}
SEARCH = {"simulations": 4, "val_simulations": 4}
GAME = {"val_opponent": "random"}
ARENA = {"arena": {"games": 2, "matches": 2}}


def push_toward_pole(observation: np.ndarray) -> int:
    """Return CartPole's action that moves the cart under the pole."""
    return int(observation[2] + observation[3] > 0)


RUNS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {  # environment, data, model
    "efficientzero": ("CartPole-v1", {}, {}),
    "compiled_update": ("CartPole-v1", {"updates_per_step": 2.0}, {}),
    "muzero": ("Acrobot-v1", {}, {"algorithm": "MuZero", "search": {"rule": "puct"}}),
    "stochastic_muzero": ("FrozenLake-v1", {}, {"algorithm": "StochasticMuZero"}),
    "continuous": ("Pendulum-v1", {}, {}),
    "policy_gradient": ("Pendulum-v1", {}, {"loss": {"continuous_policy": "gradient"}}),
    "memory": ("CartPole-v1", {}, {"network": {"memory": True}}),
    "explorer": ("MountainCar-v0", {"env_steps": 800}, {}),
    "teacher": ("CartPole-v1", {"teacher": push_toward_pole}, {}),
    "team": ("CartPole-v1", {}, {"members": {"first": {}, "second": {"algorithm": "MuZero"}}}),
    "sketch": ("ALE/Pong-v5", {"val_episodes": 1}, {}),
    "convolutions": ("minatar:MinAtar/Breakout-v1", {}, {}),
    "alphazero": ("tictactoe", GAME, ARENA),
    "muzero_game": ("tictactoe", GAME, ARENA | {"algorithm": "MuZero"}),
    "chance_game": ("2048", {}, {}),
}


def compute_digest(name: str) -> str:
    """Train the run `name` of `RUNS` in the working directory, and return its digest."""
    env, data, model = RUNS[name]
    model = model | {"search": SEARCH | model.get("search", {})}
    with contextlib.redirect_stdout(io.StringIO()):
        run = lzapp.fit(env, seed=0, data=BUDGET | data, model=model)
    weights = torch.load(run.folder / "last.ckpt", weights_only=True)["state_dict"].values()
    returns = [row["val/return"] for row in run.metrics if "val/return" in row]
    digest = hashlib.sha256(repr(returns).encode())
    for weight in weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()[:16]


def main() -> None:
    with tempfile.TemporaryDirectory() as output_directory, contextlib.chdir(output_directory):
        for name in sys.argv[1:] or RUNS:
            print(name, compute_digest(name), flush=True)


if __name__ == "__main__":
    main()
