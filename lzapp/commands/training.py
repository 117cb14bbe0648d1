"""`lzapp fit` and `lzapp validate`, with a LightningCLI for the Trainer's options."""

import re
import sys
from enum import Enum
from typing import Any

from jsonargparse import Namespace
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from lzapp.commands.parser_mode import to_builtin_strings
from lzapp.commands.print_config import print_config
from lzapp.commands.run_options import PARSER_OPTIONS, RunOptions, parse_arguments
from lzapp.configs.nested import parse_yaml
from lzapp.errors import LzappError
from lzapp.run import TRAINER_DEFAULTS, Run, translate_errors
from lzapp.run_config import Config


def run_fit(options: RunOptions) -> None:
    """Run `lzapp fit` with the options from `parse_fit`."""
    with translate_errors():
        _prepare_run(options, is_training=True).fit()


def run_validate(options: RunOptions) -> None:
    """Run `lzapp validate` with the options from `parse_validate`."""
    with translate_errors():
        _prepare_run(options, is_training=False).validate()


def _prepare_run(options: RunOptions, is_training: bool) -> Run:
    cli = TrainerCLI(options)
    run = Run(cli.overrides, is_training)
    if options.prints_config:
        print_config(run, cli.get_all_trainer_options(), options.command_line)
        sys.exit(0)
    run.prepare_trainer(cli.get_all_trainer_options(), cli.instantiate_trainer_arguments())
    return run


class TrainerCLI(LightningCLI):
    """Parses the Trainer's options, and leaves seeding, instantiation and checkpoints to `Run`.

    A checkpoint's settings thus never pass through the parser, which imports any class path.

    Attributes:
        overrides: Those of `options`, and the Trainer options that the user set.

    Raises:
        LzappError: If an option is invalid.
    """

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        super().__init__(
            save_config_callback=None,
            parser_kwargs=PARSER_OPTIONS | {"usage": "lzapp fit [--trainer.OPTION VALUE ...]"},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the `trainer` section."""
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse the command line's `trainer` section into `overrides`."""
        words = self.options.command_line.to_parser_arguments(for_trainer=True)
        parsed = parse_arguments(parser, ["--help"] if "--trainer.help" in words else words)
        self.overrides = self.options.overrides | to_builtin_strings(parsed.as_dict())
        self._trainer_options = Namespace(trainer=parsed.get("trainer") or Namespace())
        self.config = Namespace(seed_everything=False)  # the only key that LightningCLI reads

    def instantiate_classes(self) -> None:
        """Do nothing: `Run` instantiates them after merging the options with a checkpoint's."""

    def get_all_trainer_options(self) -> Config:
        """Return every Trainer option as plain data, for config.yaml."""
        options = self.parser.get_defaults().trainer.as_dict()
        dumped = self.parser.dump(_replace_enums(self._trainer_options), skip_unset=False)
        return options | (parse_yaml(dumped).get("trainer") or {})

    def instantiate_trainer_arguments(self) -> Config:
        """Return the user's Trainer options, with loggers, callbacks and plugins instantiated."""
        try:
            return vars(
                self.parser.instantiate(self._trainer_options).get("trainer") or Namespace()
            )
        except (ValueError, TypeError, ImportError, RuntimeError) as error:
            cause = re.search(r"(?s)Problem with given class_path (.*?)\n +- ", str(error))
            raise LzappError(cause[1] if cause else str(error)) from error


def _replace_enums(value: Any) -> Any:
    """Replace string enums, such as Timer's default interval, by values that YAML can write."""
    if isinstance(value, Namespace):
        return Namespace(**{key: _replace_enums(item) for key, item in vars(value).items()})
    if isinstance(value, list):
        return [_replace_enums(item) for item in value]
    return value.value if isinstance(value, Enum) and isinstance(value, str) else value
