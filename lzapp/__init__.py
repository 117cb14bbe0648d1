"""The public API. Names are imported on first use, so search and acting never import Lightning."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lzapp.api import fit
    from lzapp.datamodules.datamodule import SelfPlayDataModule
    from lzapp.datamodules.exploration.explorer import Explorer
    from lzapp.datamodules.games.arena import play_match
    from lzapp.datamodules.games.checker import check_game
    from lzapp.datamodules.games.game import Game, Symmetry, Tactics
    from lzapp.datamodules.offline.csv_import import import_csv
    from lzapp.errors import LzappError
    from lzapp.evaluation import evaluate
    from lzapp.kernels.search.api import Searcher, search
    from lzapp.kernels.search.records import Found, Root, Step
    from lzapp.kernels.search.rules import Gumbel, Puct
    from lzapp.lightning_modules.agents.agent import Agent
    from lzapp.lightning_modules.agents.composite import Composite
    from lzapp.lightning_modules.module import AlphaZero, EfficientZero, MuZero, StochasticMuZero
    from lzapp.lightning_modules.validation import Validation
    from lzapp.loading import load

# In a checkout without symlinks, the subpackages are found in the repository root.
if not (Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

_EXPORT_MODULES = {
    "Agent": "lightning_modules.agents.agent",
    "AlphaZero": "lightning_modules.module",
    "Composite": "lightning_modules.agents.composite",
    "EfficientZero": "lightning_modules.module",
    "Explorer": "datamodules.exploration.explorer",
    "Found": "kernels.search.records",
    "Game": "datamodules.games.game",
    "Gumbel": "kernels.search.rules",
    "LzappError": "errors",
    "MuZero": "lightning_modules.module",
    "Puct": "kernels.search.rules",
    "Root": "kernels.search.records",
    "Searcher": "kernels.search.api",
    "SelfPlayDataModule": "datamodules.datamodule",
    "Step": "kernels.search.records",
    "StochasticMuZero": "lightning_modules.module",
    "Symmetry": "datamodules.games.game",
    "Tactics": "datamodules.games.game",
    "Validation": "lightning_modules.validation",
    "check_game": "datamodules.games.checker",
    "evaluate": "evaluation",
    "fit": "api",
    "import_csv": "datamodules.offline.csv_import",
    "load": "loading",
    "play_match": "datamodules.games.arena",
    "search": "kernels.search.api",
}
__all__ = [
    "Agent",
    "AlphaZero",
    "Composite",
    "EfficientZero",
    "Explorer",
    "Found",
    "Game",
    "Gumbel",
    "LzappError",
    "MuZero",
    "Puct",
    "Root",
    "Searcher",
    "SelfPlayDataModule",
    "Step",
    "StochasticMuZero",
    "Symmetry",
    "Tactics",
    "Validation",
    "check_game",
    "evaluate",
    "fit",
    "import_csv",
    "load",
    "play_match",
    "search",
]


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'lzapp' has no attribute '{name}'")
    globals()[name] = getattr(importlib.import_module(f"lzapp.{_EXPORT_MODULES[name]}"), name)
    return globals()[name]
