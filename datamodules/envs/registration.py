"""Finds the package or user module that registers an id which Gymnasium's registry lacks."""

import contextlib
import importlib.metadata
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import gymnasium as gym

ENTRY_POINT_GROUP = "gymnasium.envs"  # entry points that Gymnasium no longer loads by itself
IMPORT_TIMEOUT = 60  # seconds
REGISTRATION_CHECK_SCRIPT = f"""
import importlib, importlib.metadata, sys
module, name, *sys.path = sys.argv[1:]
import gymnasium
importlib.import_module(module)
for entry in importlib.metadata.entry_points(group="{ENTRY_POINT_GROUP}"):
    if name not in gymnasium.registry and entry.module.split(".")[0] == module:
        entry.load()()
sys.exit(name not in gymnasium.registry)
"""


def register_plugins(module: str, name: str) -> None:
    """If the id `name` is unregistered, run the Gymnasium entry points of `module`'s package."""
    if name not in gym.registry and re.search(r"-v\d+$", name):
        for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
            is_same_package = entry.module.split(".")[0] == module.split(".")[0]
            if is_same_package and callable(register := entry.load()):
                register()


def find_registering_module(name: str) -> str | None:
    """Return the module that registers the id `name`, or None. This process imports nothing."""
    for module in _find_candidate_packages(name):
        with contextlib.suppress(subprocess.TimeoutExpired):
            command = [sys.executable, "-c", REGISTRATION_CHECK_SCRIPT, module, name, *sys.path]
            if not subprocess.run(command, capture_output=True, timeout=IMPORT_TIMEOUT).returncode:
                return module
    return next(_find_user_modules(name), None)


def _find_candidate_packages(name: str) -> Iterator[str]:
    """Yield dependants of Gymnasium that mention a prefix of `name`: ids are often computed."""
    prefixes = re.findall(r"^[A-Za-z\d]+", name) + re.findall(r"^[A-Z][a-z]+", name)
    pattern = re.compile(rf"(?<![a-z])({'|'.join(prefixes)})(?![a-z])".lower())
    for package in importlib.metadata.distributions():
        requires_gym = any(entry.lower().startswith("gym") for entry in package.requires or ())
        has_entry_point = package.entry_points.select(group=ENTRY_POINT_GROUP)
        if package.name == "lzapp" or not (requires_gym or has_entry_point):
            continue
        files = [file for file in package.files or () if file.suffix == ".py"]
        for module in sorted({Path(file.parts[0]).stem for file in files}):
            paths = (Path(file.locate()) for file in files if Path(file.parts[0]).stem == module)
            if module.isidentifier() and any(
                pattern.search(x.lower()) for _, x in _read_registering_files(paths)
            ):
                yield module


def _find_user_modules(name: str) -> Iterator[str]:
    """Yield modules whose source registers `name`. Importing a script may have side effects."""
    pattern = re.compile(rf"register\(\s*(id\s*=\s*)?['\"]{re.escape(name)}['\"]")
    stdlib_directory = Path(sysconfig.get_path("stdlib"))
    for directory in dict.fromkeys([Path.cwd(), *map(Path, sys.path)]):
        if directory == stdlib_directory:
            continue
        files = [*directory.glob("*.py"), *directory.glob("*/__init__.py")]
        for file, text in _read_registering_files(files):
            if pattern.search(text):
                yield file.parent.name if file.name == "__init__.py" else file.stem


def _read_registering_files(files: Iterable[Path]) -> Iterator[tuple[Path, str]]:
    for file in files:
        with contextlib.suppress(OSError):
            if "register" in (text := file.read_text(errors="replace")):
                yield file, text
