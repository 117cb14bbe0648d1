"""An unknown id is traced to the package or the script that registers it."""

import sys
from pathlib import Path

import gymnasium as gym
import pytest

import lzapp

from .env_variants import create_env_factory, evaluate_random_policy


@pytest.fixture
def registering_modules(monkeypatch):
    """A package that registers its ids through an entry point, and a script of the user's."""
    files = {
        "site/mazes/__init__.py": "import gymnasium\ndef load():\n"
        "    gymnasium.register('Mazes/' + 'Big-v0', 'toys:Counter')\n",
        "site/mazes-1.dist-info/METADATA": "Name: mazes\nVersion: 1\nRequires-Dist: gymnasium\n",
        "site/mazes-1.dist-info/RECORD": "mazes/__init__.py,,\n",
        "site/mazes-1.dist-info/entry_points.txt": "[gymnasium.envs]\nMazes = mazes:load\n",
        "shop.py": "import gymnasium as gym\ngym.register('Shop-v1', 'toys:Counter')\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend("site")
    yield
    for module, name in (("mazes", "Mazes/Big-v0"), ("shop", "Shop-v1")):
        sys.modules.pop(module, None)
        gym.registry.pop(name, None)


@pytest.mark.parametrize(("module", "name"), [("mazes", "Mazes/Big-v0"), ("shop", "Shop-v1")])
def test_unknown_id_error_names_registering_module(module, name, registering_modules):
    with pytest.raises(lzapp.LzappError, match=f"use {module}:{name}"):
        create_env_factory(name)
    assert module not in sys.modules
    assert evaluate_random_policy(f"{module}:{name}")["return"] == [6] * 12
