"""Each value of a config file or an option is parsed once."""

from pathlib import Path

import pytest
import yaml
from run_helpers import TINY_RUN_OPTIONS, assert_identical, load_checkpoint, run_command

from lzapp.commands.run_options import parse_fit
from lzapp.commands.training import TrainerCLI
from lzapp.configs.nested import dump_yaml, parse_yaml, read_yaml

STRINGS = ["NO", "on", "1.10", "null", "~", "", "007", "09", "1e5", "0x1F", "[a]", "a: 1", "10:30"]


def parse_options(*arguments):
    return TrainerCLI(parse_fit(arguments))


def test_quoted_strings_keep_their_type_at_any_depth():
    kwargs = {"list": STRINGS, "nested": {"dict": dict(zip(STRINGS, STRINGS, strict=True))}}
    kwargs |= {f"key{index}": text for index, text in enumerate(STRINGS)}
    config = {
        "name": "null",
        "data": {"env_kwargs": kwargs, "wrappers": [{"a.B": kwargs}], "info_metrics": ["null"]},
        "model": {"members": {"a": {"network": {"encoder_kwargs": kwargs}}}},
    }
    Path("mine.yaml").write_text(dump_yaml(config))
    overrides = parse_options("--config", "mine.yaml", "--data.env_kwargs.key0", "'NO'").overrides
    assert overrides == config and yaml.safe_load(yaml.safe_dump(overrides)) == config
    inline = parse_options("--data.env_kwargs", dump_yaml(kwargs, default_flow_style=True))
    assert inline.overrides == {"data": {"env_kwargs": kwargs}}


def test_logger_arguments_keep_their_strings():
    Path("mine.yaml").write_text(
        "trainer: {logger: {class_path: CSVLogger, init_args: {save_dir: logs, name: 'null', "
        "version: '1.10'}}}"
    )
    options = parse_options("--config", "mine.yaml")
    logger = options.instantiate_trainer_arguments()["logger"]
    assert (logger.name, logger.version) == ("null", "1.10")
    listed = yaml.safe_load(dump_yaml(options.get_all_trainer_options()))["logger"]["init_args"]
    assert (listed["name"], listed["version"]) == ("null", "1.10")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("020000", 20_000),
        ("090000", 90_000),
        ("1.5E+5", 150_000),
        ("+2e4", 20_000),
        ("1_000", 1000),
    ],
)
def test_counts_are_decimal_in_files_and_options(text, expected):
    Path("mine.yaml").write_text(f"data: {{env_steps: {text}}}")
    for arguments in (["--config", "mine.yaml"], ["--data.env_steps", text]):
        actual = parse_options(*arguments).overrides["data"]["env_steps"]
        assert actual == expected and type(actual) is int


def test_scalars_have_their_usual_meaning():
    actual = parse_yaml("[1e-3, 1.0, 1.0e+20, 1e-100, -.inf, 0x1F, 0o17, 1:00:00, yes, null]")
    expected = [0.001, 1.0, 1e20, 1e-100, -float("inf"), 31, 15, "1:00:00", True, None]
    assert repr(actual) == repr(expected)


def test_released_config_yaml_keeps_unquoted_strings_with_leading_zeros():
    config = read_yaml(Path(__file__).with_name("format_2") / "team" / "config.yaml")
    config["data"]["env_kwargs"] = {"zip": "09123"}
    assert "zip: 09123" in yaml.safe_dump(config)
    assert parse_yaml(yaml.safe_dump(config)) == config


def test_config_yaml_repeats_a_run_with_ambiguous_strings():
    Path("labelled.py").write_text(
        "import toys\ndef make(**labels):\n"
        "    assert labels == {'country': 'NO', 'version': '1.10', 'label': 'null'}, labels\n"
        "    return toys.Counter()\n"
    )
    Path("mine.yaml").write_text(
        "data: {env: labelled:make, env_kwargs: {country: 'NO', version: '1.10', label: 'null'}}"
    )
    first = run_command(f"fit --config mine.yaml {TINY_RUN_OPTIONS} --trainer.max_steps 2")
    second = run_command(f"fit --config {first}/config.yaml")
    assert (
        first != second
        and load_checkpoint(first)["lzapp"]["config"] == load_checkpoint(second)["lzapp"]["config"]
    )
    assert_identical(load_checkpoint(first)["state_dict"], load_checkpoint(second)["state_dict"])


def test_syntax_error_in_an_option_is_not_reported_as_an_unknown_setting():
    with pytest.raises(SystemExit, match=r"data\.env_kwargs.*expected ',' or '\]'"):
        run_command("fit --data.env_kwargs '{a: [1'")
