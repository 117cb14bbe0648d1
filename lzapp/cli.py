"""The `lzapp` command. A subcommand is imported only once its options have been parsed."""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from lzapp.errors import LzappError, disable_warning_errors, format_suggestion, require

COMMANDS = {
    "fit": "train an agent, or resume a run",
    "validate": "score a checkpoint on fresh episodes or solved positions",
    "play": "play a board game against an agent",
    "arena": "play a match between two agents or opponents",
    "explain": "show the statistics of a search",
    "record": "write a GIF or MP4 of an agent",
    "compare": "print final scores by setting, over seeds",
    "plot": "draw learning curves",
    "export": "write an agent's networks as ONNX",
}
USAGE = """\
usage: lzapp COMMAND [options]

Train agents that plan: EfficientZero, MuZero, StochasticMuZero and AlphaZero.

{commands}

  lzapp fit --config cartpole
  lzapp fit --data.env LunarLander-v3
  lzapp COMMAND --help"""


def _import_command(name: str) -> ModuleType:
    """Import a command's module, and freeze the objects of PyTorch so that GC never scans them."""
    if "torch" in sys.modules:
        return importlib.import_module(f"lzapp.commands.{name}")
    atexit.register(_silence_extension_stderr)  # registered first, so that it runs last
    gc.disable()
    module = importlib.import_module(f"lzapp.commands.{name}")
    gc.freeze()
    gc.enable()
    return module


def _silence_extension_stderr() -> None:
    """Hide Triton's leak reports about frozen objects at exit. Unfreezing would take seconds."""
    if "triton" in sys.modules and sys.__stderr__ and sys.stderr is sys.__stderr__:
        sys.__stderr__.flush()
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, by default those of the process.

    Raises:
        SystemExit: With a one-line message for an `LzappError` or `OSError`, unless
            LZAPP_TRACEBACK is set, or with status 130 after a keyboard interrupt.
    """
    command, *options = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE.format(commands="\n".join(f"  {k:<10}{v}" for k, v in COMMANDS.items())))
        return
    try:
        require(
            command in COMMANDS,
            f"Unknown command '{command}'.{format_suggestion(command, COMMANDS)}",
        )
        is_training = command in ("fit", "validate")
        parser, module = ("run_options", "training") if is_training else ("parser", command)
        with disable_warning_errors():
            parse = getattr(importlib.import_module(f"lzapp.commands.{parser}"), f"parse_{command}")
            parsed = parse(options)  # help and errors need not wait for the slow imports
            getattr(_import_command(module), f"run_{command}")(parsed)
    except (LzappError, OSError) as error:
        if os.environ.get("LZAPP_TRACEBACK"):
            raise
        sys.exit(f"lzapp: error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
