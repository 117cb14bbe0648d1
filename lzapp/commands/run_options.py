"""Parses the options of `fit` and `validate`, except the Trainer's. It must not import PyTorch."""

import ast
import functools
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace, set_parsing_settings

from lzapp.commands.parser_mode import PARSER_MODE, to_builtin_strings
from lzapp.configs.data_settings import DataSettings
from lzapp.configs.migration import get_replacement_hint
from lzapp.configs.model_settings import ModelSettings
from lzapp.configs.nested import iterate_leaves
from lzapp.errors import LzappError, format_suggestion, require
from lzapp.run_config import CommandLine, find_presets

PARSER_OPTIONS: dict[str, Any] = {
    "exit_on_error": False,
    "parser_mode": PARSER_MODE,
    "allow_abbrev": False,
    "prog": "lzapp",
}
DESCRIPTIONS = {
    "fit": "Train an agent, or resume a run.",
    "validate": "Score a checkpoint on fresh episodes or solved positions.",
}
SETTINGS_HELP = (
    "Many data and model defaults depend on the environment; --print_config shows each value and "
    "its source. --config takes a preset ({presets}) or a YAML file, which can run code. "
    "--trainer.help lists Lightning's options."
)


class RunOptions:
    """The parsed options of a run. `TrainerCLI` parses the values in its `trainer` section.

    Args:
        command: "fit" or "validate".
        command_line: The config files and the arguments.
        prints_config: Whether to print the configuration instead of running.

    Attributes:
        overrides: Only the options that the user set, in the sections of a config file.

    Raises:
        LzappError: If an option is unknown or has the wrong type.
        SystemExit: After printing the help.
    """

    def __init__(
        self, command: str, command_line: CommandLine, prints_config: bool = False
    ) -> None:
        self.command_line = command_line
        self.prints_config = prints_config
        arguments = command_line.to_parser_arguments(for_trainer=False)
        parser = _create_parser(command, shows_help=bool({"-h", "--help"} & set(arguments)))
        parsed = parse_arguments(parser, arguments).as_dict()
        self.overrides = command_line.add_format_versions(to_builtin_strings(parsed))
        for key in command_line.get_trainer_keys():
            name = ".".join(key.split(".")[:2]).rstrip("+")
            if name not in ("trainer.help", *_read_trainer_keys()):
                raise LzappError(_describe_unknown_key(parser, key))


def parse_fit(arguments: Sequence[str], command: str = "fit") -> RunOptions:
    """Return the options in the command-line `arguments`. Raises as `RunOptions` does."""
    words = [word for word in arguments if word != "--print_config"]
    return RunOptions(command, CommandLine.from_arguments(words), "--print_config" in arguments)


def parse_validate(arguments: Sequence[str]) -> RunOptions:
    """Return the options in `arguments`, which must name a checkpoint. Raises as `RunOptions`."""
    options = parse_fit(arguments, "validate")
    require(
        options.overrides.get("ckpt_path")
        or options.prints_config
        or "--trainer.help" in arguments,
        "Name the checkpoint to validate with --ckpt_path.",
    )
    return options


@functools.cache
def _create_parser(command: str, shows_help: bool) -> ArgumentParser:
    settings_help = SETTINGS_HELP.format(presets=", ".join(find_presets()))
    parser = ArgumentParser(
        description=f"{DESCRIPTIONS[command]} {settings_help}",
        usage=f"lzapp {command} [--config PRESET_OR_FILE] [--SETTING VALUE ...]",
        **PARSER_OPTIONS,
    )
    parser.add_argument("-c", "--config", action="config", help="A preset or a YAML file.")
    parser.add_argument(
        "--seed_everything",
        type=bool | int,
        default=True,
        help="The run's seed, or true for a random one.",
    )
    parser.add_argument(
        "--name",
        type=str | None,
        help="Name of the run's directory and of its curve in a plot.",
    )
    parser.add_argument(
        "--ckpt_path",
        type=str | None,
        help="A run's last.ckpt to resume, or the checkpoint or team file to validate.",
    )
    parser.add_argument(
        "--init_from",
        type=str | None,
        help="A checkpoint whose weights initialise a new run.",
    )
    parser.add_argument(
        "--checkpoint_every",
        type=float | None,
        help="Seconds between saves of last.ckpt. By default 60, or more if saving is slow.",
    )
    parser.add_argument(
        "--parts",
        type=str | None,
        help="Comma-separated class paths of the checkpoint's custom components, named again.",
    )
    set_parsing_settings(docstring_parse_attribute_docstrings=shows_help)  # slow
    parser.add_class_arguments(DataSettings, "data", instantiate=False)
    parser.add_class_arguments(ModelSettings, "model", instantiate=False)
    set_parsing_settings(docstring_parse_attribute_docstrings=False)
    return parser


@functools.cache
def _read_trainer_keys() -> list[str]:
    """Return `trainer.NAME` for each parameter of the Trainer, from its source code."""
    package: Any = find_spec("pytorch_lightning")
    source = Path(package.origin).with_name("trainer").joinpath("trainer.py").read_bytes()
    nodes = ast.walk(ast.parse(source))
    constructor = next(x for x in nodes if isinstance(x, ast.FunctionDef) and x.name == "__init__")
    return [f"trainer.{parameter.arg}" for parameter in constructor.args.kwonlyargs]


def parse_arguments(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    """Return only the options that `arguments` set. Raises `LzappError` for an invalid one."""
    try:
        parsed = parser.parse_args(arguments, defaults=False)
    except (ArgumentError, UnicodeError) as error:
        raise LzappError(_format_parser_error(parser, str(error))) from error
    parsed.pop("config", None)
    return parsed


def _format_parser_error(parser: ArgumentParser, message: str) -> str:
    """Return a short form of jsonargparse's `message`, with a suggestion for an unknown key."""
    unknown = re.search(r"[Uu]nrecognized arguments: (\S+)|(?:accept|expected).* '(.+?)'", message)
    if unknown and not re.search("Expected a|Failed to parse", message):
        group = re.search(r"[Gg]roup '(.+?)'", message)
        key = (unknown[1] or unknown[2]).lstrip("-")
        return _describe_unknown_key(parser, f"{group[1]}.{key}" if group else key)
    message = re.sub(r"(?s)Does not validate against any.*Given value:", "cannot be", message)
    return message.replace("Parser key", "Setting").replace("typing.", "")


def _describe_unknown_key(parser: ArgumentParser, key: str) -> str:
    known = [*dict(iterate_leaves(parser.get_defaults().as_dict())), *_read_trainer_keys()]
    return f"Unknown setting '{key}'.{get_replacement_hint(key) or format_suggestion(key, known)}"
